"""A requeued fit goes on where it was, in its own folders, and no other fit takes its place."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import PATIENCE
from lightning_data import LOADERS, Model, fit_fold, fit_in_order, run

import picklesubmit as ps

pytestmark = pytest.mark.filterwarnings("ignore:Each task asks for .* cores")


def test_a_requeued_fit_has_the_batches_and_averages_of_a_whole_one(local):
    variants = [
        *({"loader": loader} for loader in LOADERS),
        {"loader": "shuffled", "accumulate_grad_batches": 2},
        {"loader": "shuffled", "val_check_interval": 2},
        {"loader": "shuffled", "limit_train_batches": 5},
        {"loader": "shuffled", "max_steps": 16, "limit_val_batches": 0},
        {"loader": "shuffled", "reload_dataloaders_every_n_epochs": 1},
    ]
    # In the first epoch, at its end, and twice in the second.
    items = [{**variant, "signal_at": at} for variant in variants for at in [(), (1, 5, 7, 9)]]
    sweep = local(fit_in_order, items, workers=1, max_requeues=4 * len(items))
    results = sweep.results(3 * PATIENCE)
    for variant, whole, requeued in zip(variants, results[::2], results[1::2], strict=True):
        assert requeued[:2] == (whole[0], 10), variant
    # Of the 10 batches before the last requeue, only one was read again.
    assert results[2 * list(LOADERS).index("counted") + 1][2] == 8 + 1


def test_each_rank_goes_on_in_its_own_data_and_all_know_another_fit(local):
    def task():
        options = {"num_nodes": 2, "devices": 1, "strategy": "ddp", "max_epochs": 2}
        context = ps.context()
        done = context.load_checkpoint({})
        for loader, at in [("shuffled", ()), ("shuffled", (3,)), ("stateful", ()), ("stateful", (7,))]:
            if (loader, at) not in done:
                done[loader, at] = fit_in_order(loader, at, **options)[:2]
                context.save_checkpoint(done)
        # Only the second rank's hyperparameter changes.
        kind = "wide" if context.rank and context.attempt == 2 else "deep"
        model = Model((1,) if context.attempt == 2 else (), kind=kind)
        run(model, LOADERS["shuffled"](), **options)
        return list(done.values()), model.began_at

    (ranks,) = local(task, [()], nodes=2)
    for (shuffled, requeued, stateful, requeued_stateful), began_at in ranks.rank_results(2 * PATIENCE):
        assert (requeued, requeued_stateful, began_at) == ((shuffled[0], 4), (stateful[0], 8), 0)


def test_another_fit_starts_afresh_and_each_fold_finds_its_own_checkpoint(local):
    def changed(name, first, second):
        return [fit_fold(**{"fold": 0, name: second if ps.context().attempt else first}, signal_at=(1,))]

    def folds(skipped, in_module=False):
        left = range(skipped * ps.context().attempt, 3)
        return [fit_fold(fold, (1,) * (fold == 1), in_module=in_module) for fold in left]

    def repeats():
        return [fit_fold(0, (1,) * seed, seed) for seed in range(2)]

    changes = [
        ("kind", "resnet18", "resnet50"),
        ("widths", [8, 8], [8, 16]),
        ("activation", abs, round),
        ("start", "runs/2020-01-01_10-00", "runs/2020-01-01_10-01"),
        ("rate", 0.1, 0.2),
        ("fold", 0, 1),
    ]
    items = [
        *((changed, *change) for change in changes),
        (folds, 0),
        (folds, 1),
        (folds, 1, True),
        (repeats,),
    ]
    sweep = local(lambda make_fits, *args: make_fits(*args), items, workers=1, max_requeues=len(items))
    *others, all_folds, later_folds, in_module, repeated = sweep.results(PATIENCE)
    assert others == [[(0, 1)]] * len(changes)
    assert (all_folds, later_folds) == ([(0, 0), (2, 1), (0, 2)], [(2, 1), (0, 2)])
    assert [began_at for began_at, _ in in_module] == [2, 0]
    assert repeated == [(0, 0), (2, 1)]


def test_tasks_without_a_logger_keep_a_checkpoint_folder_each(local):
    def task(signal_at, in_workdir=False):
        root = ps.context().workdir if in_workdir else None
        trainer = run(Model(signal_at), LOADERS["plain"](), default_root_dir=root)
        return Path(trainer.checkpoint_callback.best_model_path).parent

    sweep = local(task, [((),), ((7,),), ((), True)], workers=1)
    *shared, private = sweep.results(PATIENCE)
    assert sorted(shared) == sorted(Path.cwd().glob("checkpoints*"))
    assert ([len(os.listdir(folder)) for folder in shared], private) == (
        [1, 1],
        sweep[2].workdir / "checkpoints",
    )


def test_a_release_that_lacks_one_name_gets_no_patch(monkeypatch):
    import lightning.pytorch as package

    from picklesubmit.picklerunner.adapters.lightning import adapting

    connectors = package.trainer.connectors
    classes = [connectors.checkpoint_connector._CheckpointConnector, package.loops.fit_loop._FitLoop]
    monkeypatch.delattr(connectors.signal_connector._SignalConnector, "_slurm_sigusr_handler_fn")
    before = [dict(vars(cls)) for cls in classes]
    with pytest.raises(AttributeError, match="_slurm_sigusr_handler_fn"):
        adapting.adapt(package, SimpleNamespace(ranks=2))
    assert [dict(vars(cls)) for cls in classes] == before


def test_a_fit_that_resumes_under_an_old_release_says_so(monkeypatch, capfd):
    import lightning.pytorch

    from picklesubmit.picklerunner.adapters.lightning import resuming

    for release, is_old in ((lightning.__version__, False), ("2.10.0rc1", False), ("2.5.0.post0", True)):
        monkeypatch.setattr(lightning, "__version__", release)
        resuming.warn_of_old_release(lightning.pytorch)
        assert ("Install 2.6 or later" in capfd.readouterr().err) == is_old
