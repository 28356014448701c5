"""Fits that remember each batch in their checkpoint, so that their order can be compared."""

import os
import random
import signal
import time

import lightning
import numpy
import torch
import torchmetrics
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import picklesubmit as ps


class Stream(IterableDataset):
    def __init__(self):
        self.rng = numpy.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(random.sample(range(50), 6)))


class Counted(Dataset):
    reads = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        Counted.reads += 1
        return index


class Stateful:
    def __init__(self):
        self._next = 100 * ps.context().rank

    def __len__(self):
        return 6

    def __iter__(self):
        while True:
            self._next += 1
            yield torch.tensor([self._next])

    def state_dict(self):
        return {"next": self._next}

    def load_state_dict(self, state):
        self._next = state["next"]


LOADERS = {
    "plain": lambda: DataLoader(range(6)),
    "shuffled": lambda: DataLoader(range(12), batch_size=2, shuffle=True),
    "counted": lambda: DataLoader(Counted(), shuffle=True),
    "generator": lambda: DataLoader(range(6), shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(range(6), shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(range(6), shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream()),
    "pair": lambda: [DataLoader(range(6), shuffle=True), DataLoader(range(6), shuffle=True)],
    "stateful": Stateful,
}


class Model(lightning.LightningModule):
    """It sends itself Lightning's requeue signal at the batches in ``signal_at``, once each."""

    def __init__(self, signal_at=(), rate=1.0, **hyperparameters):
        super().__init__()
        self.save_hyperparameters(hyperparameters or {"none": None})
        self.weight = torch.nn.Parameter(torch.rand(()))
        self.total = torchmetrics.SumMetric()
        self.rate, self.signal_at, self.began_at = rate, signal_at, None
        self.seen, self.averages = [], []

    def on_save_checkpoint(self, checkpoint):
        ranks = range(self.trainer.world_size)
        checkpoint["seen"] = [
            self.trainer.strategy.broadcast((self.seen, self.averages), rank) for rank in ranks
        ]

    def on_load_checkpoint(self, checkpoint):
        self.seen, self.averages = checkpoint["seen"][self.global_rank]

    def on_train_start(self):
        self.began_at = len(self.seen)

    def training_step(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        if len(self.seen) in self.signal_at and self.global_rank == self.trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        self.seen.append((self.current_epoch, batch.tolist(), torch.rand(()).item()))
        self.total(value := batch.sum().float())
        self.log("total", self.total, on_step=False, on_epoch=True, batch_size=1)
        for reduction in ("mean", "max"):
            self.log(reduction, value, on_step=False, on_epoch=True, reduce_fx=reduction, batch_size=1)
        return self.weight

    def validation_step(self, _):
        pass

    def on_train_epoch_end(self):
        self.averages.append(
            [self.trainer.callback_metrics[name].item() for name in ("total", "mean", "max")]
        )

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.rate)
        # No epoch is good enough, so each halves the rate.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "mean"}}


class Folds(lightning.LightningDataModule):
    def __init__(self, fold):
        super().__init__()
        self._fold = fold

    def setup(self, stage):
        self.rows = numpy.delete(numpy.arange(10.0).reshape(5, 2), self._fold, axis=0)

    def train_dataloader(self):
        return DataLoader(self.rows)


def run(model, training, validation=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(**{"max_epochs": 3, "logger": False, **quiet, **options})
    trainer.fit(model, training, validation)
    return trainer


def fit_in_order(loader, signal_at=(), **options):
    lightning.seed_everything(ps.context().rank, verbose=False)
    Counted.reads = 0
    model = Model(signal_at, name=f"run of {time.strftime('%Y-%m-%d_%H-%M-%S')}", seed=ps.context().rank)
    run(model, LOADERS[loader](), LOADERS["persistent" if loader == "persistent" else "plain"](), **options)
    return (model.seen, model.averages, model.weight.item()), model.began_at, Counted.reads


def fit_fold(fold, signal_at=(), seed=0, rate=1.0, in_module=False, **hyperparameters):
    """Returns the batch at which it began, and its logger's version."""
    torch.manual_seed(seed)
    model = Model(signal_at if not ps.context().attempt else (), rate, **hyperparameters)
    data = DataLoader(Subset(range(5), [index for index in range(5) if index != fold]))
    logger = lightning.pytorch.loggers.CSVLogger(ps.context().workdir)
    run(model, Folds(fold) if in_module else data, logger=logger, max_epochs=1)
    return model.began_at, logger.version
