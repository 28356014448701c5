"""A model whose one weight counts the optimiser's steps, so that a lost or repeated step shows."""

import importlib
import os
import signal
import time

import torch

import picklesubmit as ps

BATCHES = 4


class Settings:
    """A hyperparameter of a kind that torch does not load by default."""


def fit(
    package="lightning.pytorch",
    signal_at=None,
    send="USR1",
    callback=True,
    ckpt_path=None,
    lr=1,
    finder=None,
    no_validation_data=False,
    **options,
):
    """In its first attempt, the last rank sends itself a signal during batch number ``signal_at``."""
    lightning, context = importlib.import_module(package), ps.context()

    class Model(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters({"lr": lr, "name": f"run at {time.time()}"})
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.register_buffer("validations", torch.zeros(()))
            self.register_buffer("batches", torch.zeros(()))
            self.began_at = None

        def configure_callbacks(self):
            if finder == "callback":
                return [lightning.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False)]
            return [ps.lightning.SweepCallback()] if callback == "the model's" else []

        def on_save_checkpoint(self, checkpoint):
            if not finder:  # A finder could not load its own checkpoint.
                checkpoint["settings"] = Settings()

        def on_train_start(self):
            self.began_at = self.global_step

        def training_step(self, _, number):
            is_due = self.current_epoch * BATCHES + number == signal_at
            if is_due and not context.attempt and context.rank == context.world_size - 1:
                os.kill(os.getpid(), signal.Signals[f"SIG{send}"]) if send else await_warning()
            self.log("epoch_mean", float(self.current_epoch), on_step=False, on_epoch=True)
            return -self.weight

        def on_train_batch_end(self, *_):
            self.batches += 1

        def validation_step(self, *_):
            self.validations += self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
            self.log("val/weight", self.weight.detach().clone())

        def test_step(self, *_):
            self.log("tested", self.weight.detach().clone())

        def on_train_epoch_end(self):
            self.log_dict({"late": float(self.current_epoch), "step": float(self.current_epoch)})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)

    if options.get("logger") == "csv":
        options["logger"] = lightning.loggers.CSVLogger(".")
    trainer = lightning.Trainer(
        **{"max_epochs": 3, "enable_progress_bar": False, "enable_model_summary": False, **options},
        callbacks=[ps.lightning.SweepCallback()] if callback is True else [],
    )
    model, ranks = Model(lr), context.world_size
    training, validation = loader(BATCHES * ranks), [] if no_validation_data else loader(ranks)
    if finder == "tuner":
        lightning.tuner.Tuner(trainer).lr_find(model, training, num_training=2, update_attr=False)
        model.hparams.lr += context.attempt  # A search without a seed suggests another value each time.
    trainer.fit(model, training, validation, ckpt_path=ckpt_path)
    assert model.batches == trainer.fit_loop.total_batch_idx + 1
    trainer.validate(model, loader(ranks), verbose=False)
    trainer.test(model, loader(ranks), verbose=False)
    return {
        "end": (model.weight.item(), trainer.global_step, model.validations.item()),
        "began_at": model.began_at,
        "log_dir": trainer.log_dir,
        "best": trainer.checkpoint_callback.best_model_path,
    }


def loader(batches):
    return torch.utils.data.DataLoader(torch.zeros(batches))


def await_warning():
    while not ps.context().stop_requested:
        time.sleep(0.05)
