"""torch's settings, generators and tensors, as the script has left them."""

import ast
from pathlib import Path

from helpers import run_script

MODEL = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
def step():
    optimiser.zero_grad()
    model(torch.ones(1, 2, dtype=torch.float32))[0, 0].backward()
    optimiser.step()
    return [parameter.tolist() for parameter in model.parameters()], model.training
"""

SCRIPT = """
    import net, torch, picklesubmit as ps
    net.model.eval(); net.step()
    torch.set_default_dtype(torch.float64); torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.deterministic = True
    generator = torch.Generator().manual_seed(1)
    def work(n):
        settings = str(torch.ones(1).dtype), torch.get_float32_matmul_precision(), torch.is_grad_enabled()
        settings += (torch.backends.cudnn.deterministic,)
        stepped = net.step() if n == 0 else None
        numbers = torch.rand(1).item(), torch.rand(1, generator=generator).item()
        torch.set_default_dtype(torch.float16); torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("medium")
        return settings, stepped, numbers
    torch.manual_seed(0)
    print([ps.submit_array(work, [0, 1], backend="local", workers=1).results(300), work(0)])
"""


def test_tasks_have_the_scripts_settings_and_weights_and_numbers_of_their_own():
    Path("net.py").write_text(MODEL)
    (first, second), here = ast.literal_eval(run_script(SCRIPT))
    assert first[0] == second[0] == here[0] == ("torch.float64", "high", True, True)
    assert first[1] == here[1]
    assert len({*first[2], *second[2]}) == 4
