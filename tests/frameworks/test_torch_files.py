"""torch.save writes from compiled code, and a resume must still know its files for outputs."""

import glob
from pathlib import Path

from helpers import PATIENCE


def test_what_torch_saves_is_no_input(local):
    def train(number):
        import torch

        earlier = glob.glob("models/*.pt")
        torch.save(torch.rand(3), "models/latest.pt")
        torch.save(torch.rand(3), f"models/{number}.pt")
        return torch.load("models/latest.pt").shape[0], len(earlier)

    Path("models").mkdir()
    Path("models/latest.pt").write_text("of an earlier sweep")
    sweep = local(train, range(2), name="n", workers=1)
    assert sweep.results(PATIENCE) == [(3, 1), (3, 2)]
    assert [task.id for task in local(train, range(2), name="n", workers=1, resume=True)] == [0, 1]
