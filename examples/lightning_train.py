"""A Lightning sweep that reports its metrics, is pruned, and outlasts its time limit.

pip install lightning
python examples/lightning_train.py
"""

import lightning
import torch

import picklesubmit as ps


class Regression(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch), batch.sum(dim=1, keepdim=True))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.loss(batch)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams["lr"])


def train(lr: float) -> str:
    lightning.seed_everything(0)
    training, validation = (torch.utils.data.DataLoader(torch.randn(n, 4), batch_size=16) for n in (256, 64))
    trainer = lightning.Trainer(
        max_epochs=9,
        enable_progress_bar=False,
        callbacks=[ps.lightning.SweepCallback()],  # This is the only line that knows of picklesubmit.
    )
    trainer.fit(Regression(lr), training, validation)
    return trainer.checkpoint_callback.best_model_path


if __name__ == "__main__":
    grid = ps.grid(lr=[0.03, 0.01, 0.003, 0.001])
    sweep = ps.submit_array(train, grid, name="lightning", time="10m", workers=2, prune=ps.ASHA("val_loss"))
    best = sweep.wait().best("val_loss")
    print(f"best: {best.kwargs}, saved in {best.result()}")
