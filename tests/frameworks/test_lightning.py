"""Real Lightning in tasks. A start takes seconds, so each test packs in as much as it can."""

import csv
import os
import pickle
from pathlib import Path

import pytest
import torch
from helpers import PATIENCE, REPOSITORY, run_python
from lightning_model import fit
from lightning_spawning import fit_on_two_devices

import picklesubmit as ps

# The weight, the optimiser's steps and the validations of a fit that was never interrupted.
WHOLE = (12, 12, 3)
pytestmark = pytest.mark.filterwarnings("ignore:Each task asks for .* cores")


def curve(task, metric):
    history = ps.load(task.workdir.parents[1]).history()
    history = history[history["task"] == task.index].dropna(subset=metric)
    return list(zip(history["step"], history[metric], strict=True))


@pytest.mark.parametrize("where", ["slurm", "dry run"])
def test_ddp_on_two_nodes_requeues_once_though_only_one_rank_is_warned(request, where):
    request.getfixturevalue("slurm" if where == "slurm" else "without_slurm")
    item = {"strategy": "ddp", "num_nodes": 2, "devices": 1, "signal_at": 5, "send": "URG"}
    (task,) = ps.submit_array(fit, [item], nodes=2, dry_run=where != "slurm")
    assert [(rank["end"], rank["began_at"]) for rank in task.rank_results(PATIENCE)] == [(WHOLE, 6)] * 2
    assert (task.attempts, curve(task, "val/weight")) == (2, [(1, 4), (2, 8), (3, 12)])


@pytest.mark.parametrize("warning", ["USR1", "URG"])
def test_lightnings_own_signal_requeues_that_element_once_from_its_own_checkpoint(slurm, wrap, warning):
    wrap("scontrol", f'[[ $1 == requeue ]] && echo "$@" >>{Path.cwd()}/requeues; exec "$REAL" "$@"')
    Path("hpc_ckpt_1.ckpt").write_text("Another job left this here.")
    items = [{"callback": False, "signal_at": at} for at in (None, 5)]
    sweep = ps.submit_array(fit, items, signal=warning)
    results = sweep.results(PATIENCE)
    assert [(each["end"], each["began_at"]) for each in results] == [(WHOLE, 0), (WHOLE, 6)]
    assert ([task.attempts for task in sweep], len(Path("requeues").read_text().splitlines())) == ([1, 2], 1)
    assert [path.name for path in Path().glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]


def test_a_trainer_outlasts_its_time_limit_with_the_callback(local):
    """On a busy machine the imports outlast the 20 s until the warning, and each attempt makes one step."""
    (task,) = local(fit, [{"signal_at": 1, "send": None}], time="90s", signal_delay=70, max_requeues=20)
    assert (task.result(4 * PATIENCE)["end"], task.attempts > 1) == (WHOLE, True)


def test_wherever_a_fit_is_interrupted_it_ends_as_a_whole_one_would(local):
    """It uses SIGUSR1, since our warning would end the process, and a new one imports torch again."""
    variants = [
        {},
        {"accumulate_grad_batches": 2},
        {"val_check_interval": 2},
        {"val_check_interval": 1},
        {"limit_val_batches": 0},
        {"check_val_every_n_epoch": 3},
        {"package": "pytorch_lightning"},
    ]
    positions = [None, 0, 1, 2, 3, 4, 11]
    items = [{**variant, "signal_at": at, "logger": "csv"} for variant in variants for at in positions]
    sweep = local(fit, items, workers=1, max_requeues=len(items))
    results = sweep.results(2 * PATIENCE)
    for task, result in zip(sweep, results, strict=True):
        whole = sweep[task.index - task.index % len(positions)]
        assert result["end"] == whole.result()["end"], task.kwargs
        assert bool(result["began_at"]) == (task.kwargs["signal_at"] not in (None, 11)), task.kwargs
        for metric in ("val/weight", "late", "tested"):
            assert curve(task, metric) == curve(whole, metric), (task.kwargs, metric)
        with Path(result["log_dir"], "metrics.csv").open() as file:
            logged = [float(row["val/weight"]) for row in csv.DictReader(file) if row.get("val/weight")]
        # The last row is that of trainer.validate, which the callback leaves out.
        assert logged[:-1] == [value for _, value in curve(task, "val/weight")], task.kwargs
    assert len(os.listdir("lightning_logs")) == len({each["log_dir"] for each in results}) == len(items)


def test_a_learning_rate_finder_does_not_start_a_resumed_fit_over(local):
    sweep = local(fit, [{"finder": finder, "signal_at": 5} for finder in ("callback", "tuner")], workers=1)
    assert [(each["began_at"], each["end"][:2]) for each in sweep.results(PATIENCE)] == [(6, WHOLE[:2])] * 2


def test_the_checkpoint_comes_before_the_callers_own_and_lasts_until_the_code_changes(slurm):
    start = fit(max_epochs=1, logger=False)["best"]
    torch.save(torch.load(start, weights_only=False) | {"settings": None}, start)
    item = {"signal_at": 5, "send": "URG", "ckpt_path": start, "callback": "the model's"}
    sweep = ps.submit_array(fit, [item], max_requeues=0)
    assert "max_requeues" in str(sweep[0].exception(PATIENCE))
    resumed = sweep.retry()[0].result(PATIENCE)
    assert (resumed["began_at"], Path(resumed["log_dir"]).name) == (6, f"version_{sweep.job_ids[0]}")
    assert sweep.retry(fit, only=0)[0].result(PATIENCE)["began_at"] == 4


def test_a_fit_resumes_only_from_its_own_checkpoint(local):
    def stages():
        return [fit(), fit(lr=2, signal_at=5)]

    def new_trial():
        return [fit(lr=1 + ps.context().attempt, signal_at=5)]

    def folds():
        return [fit(), fit(signal_at=5)]

    def skipping_a_finished_fold():
        last = fit(signal_at=5)
        if ps.context().attempt == 1:
            ps.context().requeue()
        return [last]

    items = [stages, new_trial, folds, skipping_a_finished_fold]
    sweep = local(lambda make_fits: make_fits(), items, workers=1, max_requeues=5)
    found = [[(each["end"][0], each["began_at"]) for each in fits] for fits in sweep.results(PATIENCE)]
    assert found == [[(12, 0), (24, 6)], [(24, 0)], [(12, 0), (12, 0)], [(12, 0)]]
    assert curve(sweep[0], "val/weight") == [(1, 4), (2, 8), (3, 12), (4, 8), (5, 16), (6, 24)]
    assert ("starts afresh" in sweep[1].stderr(), "takes no checkpoint" in sweep[2].stderr()) == (True, True)


def test_packed_tasks_that_start_together_have_a_version_folder_each(slurm):
    def task(logger):
        import lightning

        # Both loggers have their number before either has written anything.
        early = [lightning.pytorch.loggers.CSVLogger(".").version for _ in range(2)]
        return [*(f"version_{number}" for number in early), Path(fit(logger=logger)["log_dir"]).name]

    results = ps.submit_array(task, [True, True, True, "csv"], workers=2).results(PATIENCE)
    assert sorted(name for names in results for name in names) == sorted(f"version_{n}" for n in range(12))


def test_metrics_are_reported_at_their_own_steps_and_a_pruned_fit_stops(local):
    def task(**options):
        return fit(**options)["end"]

    items = [
        {"check_val_every_n_epoch": 2, "max_epochs": 4},
        {},
        {"limit_val_batches": 0},
        {"no_validation_data": True},
    ]
    sweep = local(task, items, workers=1).wait(PATIENCE)
    sparse, plain, *unvalidated = sweep
    by_epoch = [(1, 0), (2, 1), (3, 2)]
    for each in (plain, *unvalidated):
        assert (curve(each, "epoch_mean"), curve(each, "late")) == (by_epoch, by_epoch), each.kwargs
    assert (curve(sparse, "val/weight"), curve(sparse, "late")) == ([(1, 8), (2, 16)], [(1, 1), (2, 3)])
    assert curve(plain, "tested") == [(3, 12)]

    items = [{"accumulate_grad_batches": 2}, {}, {"min_epochs": 2}]
    sweep = local(task, items, workers=1, prune=ps.ASHA("val/weight"))
    assert sweep.results(PATIENCE) == [(6, 6, 3), (4, 4, 1), (8, 8, 2)]


def test_a_fit_that_is_cut_short_or_would_skip_data_is_no_result(local):
    sweep = local(fit, [{"signal_at": 1, "send": "TERM"}, {"devices": 2, "strategy": "ddp"}], workers=1)
    cut_short, skipping = sweep.results(PATIENCE, return_exceptions=True)
    assert isinstance(cut_short, ps.TaskError)
    assert "ntasks_per_node=2" in str(skipping)


def test_spawned_processes_share_one_fit_and_one_folder(local):
    sweep = local(fit_on_two_devices, ["fork", "spawn"], workers=1, environment={"GLOO_SOCKET_IFNAME": "lo"})
    assert sweep.results(2 * PATIENCE) == [["0-of-2", "1-of-2"]] * 2
    assert sorted(os.listdir("lightning_logs")) == ["version_0", "version_1"]


def test_devices_that_would_go_unused_are_refused_with_what_to_write(local):
    def task(how):
        import lightning

        if how == "fabric":
            return lightning.Fabric(accelerator="cpu", devices=2).launch()
        slurms = lightning.fabric.plugins.environments.SLURMEnvironment
        plugins = [slurms()] if how == "plugin" else []
        strategy = "auto" if how == "auto" else "ddp_spawn"
        return fit(devices=2, strategy=strategy, callback=how == "callback", plugins=plugins)

    sweep = local(task, ["fabric", "auto", "plugin", "callback"], workers=1)
    errors = sweep.results(PATIENCE, return_exceptions=True)
    assert ["ntasks_per_node=2" in str(error) for error in errors] == [True] * 4, errors


def test_without_the_callback_or_without_requeues_the_warning_changes_nothing(local):
    item = {"signal_at": 1, "send": "URG"}
    sweeps = [local(fit, [{**item, "callback": False}]), local(fit, [item], requeue=False)]
    assert [(sweep[0].result(PATIENCE)["end"], sweep[0].attempts) for sweep in sweeps] == [(WHOLE, 1)] * 2


def test_the_example_names_the_best_checkpoint(without_slurm):
    printed = run_python(REPOSITORY / "examples/lightning_train.py")
    assert ("{'lr': 0.03}" in printed, Path(printed.partition("saved in ")[2].split()[0]).is_file()) == (
        True,
        True,
    )


def test_the_callback_keeps_the_name_that_stored_pickles_have():
    assert isinstance(
        pickle.loads(b"cpicklesubmit.lightning\nSweepCallback\n)R."), ps.lightning.SweepCallback
    )
