"""A fit whose processes Lightning starts. They meet through a file, so that none listens beyond loopback."""

import os
from pathlib import Path

import lightning
import torch


class OnFile(lightning.pytorch.strategies.DDPStrategy):
    def setup_distributed(self):
        self.set_world_ranks()
        meeting = f"file://{os.getcwd()}/meet-{self._start_method}"
        torch.distributed.init_process_group(
            "gloo", meeting, rank=self.global_rank, world_size=self.world_size
        )
        super().setup_distributed()


class Model(lightning.LightningModule):
    def __init__(self, start):
        super().__init__()
        self.start, self.layer = start, torch.nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        Path(self.start, f"{self.global_rank}-of-{self.trainer.world_size}").touch()
        return self.layer(batch).sum()


def fit_on_two_devices(start):
    """Returns the ranks that have trained."""
    os.mkdir(start)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=OnFile(start_method=start), max_epochs=1
    )
    trainer.fit(Model(start), torch.utils.data.DataLoader(torch.ones(4, 1)))
    return sorted(os.listdir(start))
