"""prune=ASHA(...), sweep.prune and context.pruned."""

import concurrent.futures
import dataclasses
import math
import os
import random
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import PATIENCE, cli, gated, open_gate, until

import picklesubmit as ps
from picklesubmit.picklerunner.format import records
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.picklerunner.metrics import asha

ASHA = ps.ASHA("loss")


@pytest.fixture
def train():
    """It is made here so that it travels by value, and its tasks need not import pytest."""

    def train(level, steps=27, stride=1):
        context = ps.context()
        for step in range(stride, steps + 1, stride):
            context.report(step, loss=level + 1 / step)
            if context.pruned:
                break
        return step

    return train


def check_81_tasks(sweep, levels):
    steps = sweep.results(PATIENCE)
    assert (sum(steps) <= 81 * 27 / 4, set(steps) <= {1, 3, 9, 27}) == (True, True), Counter(steps)
    assert (sweep.best("loss").index, sweep.best("loss").result()) == (levels.index(0), 27)
    frame = sweep.to_frame()
    assert (frame.pruned[frame.result < 27].all(), frame.pruned[levels.index(0)]) == (True, False)
    assert len(sweep.history()) == sum(steps)
    assert len(list(sweep.folder.glob("rungs/*"))) <= 16


@pytest.mark.parametrize("levels", [range(81), range(80, -1, -1)], ids=["worsening", "improving"])
def test_a_quarter_of_the_steps_find_the_best_of_81_packed_tasks(local, train, levels):
    check_81_tasks(local(train, levels, workers=1, prune=ASHA), levels)


@pytest.mark.parametrize("packing", [{}, {"workers": 4}], ids=["lone", "packed"])
def test_the_same_holds_on_a_lagging_folder_with_no_client(custom_slurm, train, packing):
    slurm, levels = custom_slurm(lag=30), range(80, -1, -1)
    folder = ps.submit_array(train, levels, prune=ASHA, **packing).folder
    until(lambda: time.sleep(1) or not slurm.live_jobs(), timeout=2 * PATIENCE)
    check_81_tasks(ps.load(folder), levels)


def test_reports_and_a_prune_note_cross_a_lagging_folder_within_seconds(custom_slurm):
    def task():
        for step in range(100):
            ps.context().report(loss=step)
        until(lambda: ps.context().pruned)

    custom_slurm(lag=200)  # That is longer than any wait below.
    sweep = ps.submit_array(task, [()])
    until(lambda: len(sweep.history()) == 100)
    sweep.prune(0)
    assert sweep.results(PATIENCE / 2) == [None]


@pytest.mark.parametrize(
    ("rule", "items", "steps"),
    [
        (ASHA, [2, 3, 1, math.nan, 1, 9, 8, 7, 1.5], [27, 1, 27, 1, 27, 1, 1, 1, 3]),
        (ASHA, [math.nan, 5], [1, 27]),
        (ps.ASHA("loss", mode="max", first_step=2, factor=2), [5, 1, 2, 4, 6], [27, 2, 2, 4, 27]),
        (ASHA, [(1, 40, 10), (2, 40, 10), (0, 40, 10)], [40, 10, 40]),
    ],
    ids=["ties and NaN", "NaN alone", "other settings", "steps that skip the rungs"],
)
def test_who_goes_on(local, train, rule, items, steps):
    assert local(train, items, workers=1, prune=rule).results(PATIENCE) == steps


def test_tasks_that_enter_a_rung_at_once_lose_no_entry(tmp_path):
    folder = SweepFolder(tmp_path)
    settings = SimpleNamespace(
        prune=dataclasses.asdict(ASHA), earlier_rungs=None, retried_in=None, hidden=None
    )
    folder.submissions.mkdir()

    def must_stop(task, value):
        return asha.RungChecker(folder.submission(0), settings, task).must_stop(1, {"loss": value})

    values = random.Random(0).sample(range(118), 118)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(must_stop, range(118), values))
    # Of 119, the best 39 go on.
    assert [must_stop(118, 37.5), must_stop(118, 38.5), len(os.listdir("rungs")) <= 4] == [False, True, True]
    stored = [records.read_all(path)[0].facts["entries"] for path in Path("rungs").iterdir()]
    assert {entry[0] for entries in stored for entry in entries} == set(range(119))


@pytest.mark.parametrize("mode", ["min", "max"])
def test_many_tasks_are_judged_exactly_and_each_reads_few_entries(tmp_path, monkeypatch, mode):
    """Two processes alternate. Some tasks are hidden, some values tie or are NaN, and some are corrected."""
    folder, draw, count = SweepFolder(tmp_path), random.Random(0), 1500
    folder.submissions.mkdir()
    rule, hidden = dataclasses.asdict(ps.ASHA("loss", mode=mode)), range(0, count, 7)
    settings = SimpleNamespace(prune=rule, earlier_rungs=None, retried_in=None, hidden=hidden)
    read, make = [], asha.Entry._make
    monkeypatch.setattr(asha.Entry, "_make", lambda fields: read.append(1) or make(fields))
    caches, values, sign = [{}, {}], {}, 1 if mode == "min" else -1
    for turn in range(count):
        monkeypatch.setattr(asha, "_known_rungs", draw.choice(caches))
        task = draw.randrange(turn) if turn % 10 == 9 else turn
        value = values[task] = draw.choice([math.nan, math.inf, 0.5, draw.random(), draw.random()])
        rivals = [other for key, other in values.items() if key != task and key not in hidden]
        better = sum(sign * other < sign * value for other in rivals)
        must_stop = math.isnan(value) or better >= max(1, (len(rivals) + 1) // 3)
        assert (
            asha.RungChecker(folder.submission(0), settings, task).must_stop(1, {"loss": value}) == must_stop
        )
    assert count < len(read) < 30 * count


def test_a_rung_that_cannot_be_read_only_delays_the_pruning(local):
    def task(level):
        context = ps.context()
        folder = context.workdir.parents[1] / "rungs"
        for step in (1, 2, 3):
            if level and step == 1:
                (unreadable := Path(f"{next(folder.glob('*-1-*'))}x")).mkdir()
            elif level:
                unreadable.rmdir()
            context.report(loss=level)
            if context.pruned:
                return step

    assert local(task, [0, 1], workers=1, prune=ASHA).results(PATIENCE) == [None, 2]


@pytest.mark.parametrize("first", [{"prune": ASHA}, {}], ids=["pruned", "not pruned before"])
def test_a_resume_keeps_pruned_tasks_and_compares_new_ones_with_the_old(local, train, first):
    options = {"name": "tune", "resume": True, "workers": 1}
    before = local(train, [1, 2], **options, **first).results(PATIENCE)
    assert before == [27, 1 if first else 27]
    sweep = local(train, [3, 1, 0, 2], **options, prune=ASHA)
    assert sweep.results(PATIENCE) == [1, 27, 27, before[1]]
    assert (sweep.to_dict()["pruned"], sweep.to_dict()["attempts"]) == (
        [True, False, False, bool(first)],
        [1] * 4,
    )
    assert [task.result(PATIENCE) for task in sweep.extend(train, [9])] == [1]
    assert [line.split()[0] for line in cli("status", "tune").splitlines()[3:]] == [
        "2",
        "1",
        "3",
        "0",
        "4",
        "3" if first else "2",
    ]


@pytest.mark.parametrize("first", [{"prune": ASHA}, {}], ids=["pruned", "not pruned before"])
def test_what_tasks_reported_before_their_retry_prunes_nobody(local, train, first):
    def buggy(_):
        for step in range(1, 10):
            ps.context().report(step, loss=0)
        raise ValueError

    sweep = local(buggy, [3, 2, 1], workers=1, **first).wait(PATIENCE)
    assert sweep.retry(train, prune=ASHA).results(PATIENCE) == [27, 27, 27]
    assert [task.result(PATIENCE) for task in sweep.extend(train, [0, 9], prune=ASHA)] == [27, 1]


def test_a_resume_keeps_no_task_that_was_pruned_for_the_other_mode(local, train):
    options = {"name": "tune", "workers": 1}
    assert local(train, [1, 2], **options, prune=ASHA).results(PATIENCE) == [27, 1]
    options["prune"] = ps.ASHA("loss", mode="max")
    with pytest.raises(ps.OptionError, match=r"1 task has changed: prune \(was 'loss' with mode='min'"):
        local(train, [1, 2], **options, resume=True)
    sweep = local(train, [1, 2], **options, resume="changed")
    assert (sweep.results(PATIENCE), sweep.best("loss").index) == ([27, 27], 1)


def test_hidden_tasks_prune_nobody_until_they_are_back(local, train):
    def resume(levels):
        return local(train, levels, name="tune", resume=True, workers=1, prune=ASHA)

    assert [resume(levels).results(PATIENCE) for levels in ([0], [5], [0, 4])] == [[27], [27], [27, 1]]


def test_a_task_that_was_queued_before_a_resume_knows_what_it_has_hidden(local, train):
    def task(level):
        return train(gated(level) if level else level)

    def resume(levels):
        return local(task, levels, name="tune", resume=True, workers=1, prune=ASHA)

    resume([0, 5])[0].result(PATIENCE)
    sweep = resume([5])
    open_gate()
    assert sweep.results(PATIENCE) == [27]


@pytest.mark.parametrize("keeps", ["nothing", "a checkpoint", "a file in its workdir", "a file elsewhere"])
def test_an_attempt_counts_its_steps_from_where_it_really_goes_on(local, keeps):
    def task(level):
        context = ps.context()
        file = (context.workdir if "workdir" in keeps else Path()) / f"epoch-{level}"
        done = context.load_checkpoint(int(file.read_text()) if file.exists() else 0)
        for epoch in range(done + 1, 6):
            context.report(loss=level / epoch)
            if context.pruned:
                break
            if keeps == "a checkpoint" and epoch == 1:
                context.save_checkpoint(epoch)
            elif "file" in keeps:
                file.write_text(str(epoch))
            if (level, epoch, context.attempt) == (0.9, 2, 0):
                raise OSError("a passing fault")

    sweep = local(task, [1.0, 0.9], workers=1, retries=1, prune=ASHA).wait(PATIENCE)
    assert list(sweep.history().query("task == 1").loss) == [0.9 / epoch for epoch in range(1, 6)]


@pytest.mark.parametrize("first", [{"prune": ASHA}, {}], ids=["pruned", "not pruned before"])
def test_each_fold_is_compared_with_the_same_fold_of_the_others(local, first):
    def task(levels):
        context = ps.context()
        for fold in range(context.load_checkpoint(0), 3):
            for step in range(1, 5):
                context.report(step, loss=levels[fold] / step)
                if context.pruned:
                    return fold
            context.save_checkpoint(fold + 1)
            if levels[0] == 0.5:
                context.requeue()

    sweep = local(task, [[1, 3, 2]], workers=1, **first).wait(PATIENCE)
    later = [[0.9, 2.9, 1.9], [0.5, 2.5, 1.5], [0.1, 2.8, 0]]
    pruned_in = [sweep.extend(task, [levels], prune=ASHA)[0].result(PATIENCE) for levels in later]
    assert pruned_in == [None, None, 1]


def test_many_tasks_are_scattered_over_their_elements_unless_slurm_pairs_them(slurm):
    options = {"prune": ASHA, "hold": True}
    scattered = ps.submit_array(abs, range(17), **options)
    paired = ps.submit_array(abs, range(17), dependency=f"aftercorr:{scattered.job_ids[0]}", **options)
    elements = [[int(task.job_id.partition("_")[2]) for task in sweep] for sweep in (scattered, paired)]
    assert sorted(elements[0]) == elements[1] == list(range(17)) != elements[0]


def test_a_task_that_comes_back_is_still_pruned_and_is_not_judged_twice(local):
    def task(level):
        context = ps.context()
        if context.attempt == 0:
            context.report(3, loss=level)
            context.requeue()
        was_pruned = context.pruned
        context.report(4, loss=100)
        return was_pruned, context.pruned

    sweep = local(task, [1, 2], workers=1, prune=ASHA)
    assert sweep.results(PATIENCE) == [(False, False), (True, True)]


@pytest.mark.parametrize("where", ["slurm", "local", "ssh"])
def test_pruning_by_hand_reaches_running_and_pending_tasks_but_not_their_retry(request, where):
    if where != "local":
        cluster = request.getfixturevalue(where)
    options = {"slurm": {"array_parallelism": 1}, "local": {"backend": "local", "workers": 1}}.get(where)
    if where == "ssh":
        cluster.make_default()

    def task(waits):
        context = ps.context()
        context.report(loss=1)
        while waits and not (context.pruned or context.attempt):
            time.sleep(0.05)
        return context.pruned

    sweep = ps.submit_array(task, [False, True, True, False], **options or {"host": "cluster", "workers": 1})
    until(lambda: len(sweep.history()) == 2 and sweep[0].done())
    sweep.prune([0, sweep[1], 2])
    assert sweep.results(PATIENCE) == sweep.to_dict()["pruned"] == [False, True, True, False]
    assert (
        sweep.retry(only=[sweep[1]]).results(PATIENCE)
        == sweep.to_dict()["pruned"]
        == [False, False, True, False]
    )


@pytest.mark.parametrize("where", ["local", "slurm"])
def test_all_ranks_see_it_turn_at_the_same_step(request, where):
    """On Slurm the ranks are on two nodes, whose views of the folder lag."""
    if where == "slurm":
        request.getfixturevalue("custom_slurm")(lag=30)
    options = {"backend": where, "nodes": 2, "ntasks": 2, "array_parallelism": 1}

    def task(level):
        context = ps.context()
        for step in range(1, 100_000 if level < 0 else 6):
            # Each rank takes its turn at being the slow one, and only rank 0's loss counts.
            time.sleep(0.1 * (step % 2 == context.rank))
            context.report(loss=level if context.rank == 0 else -level)
            if context.pruned:
                break
        return step

    sweep = ps.submit_array(task, [1, 2, -1], **options, prune=ps.ASHA("loss", first_step=3))
    until(lambda: (sweep.history().task == 2).sum() > 4)
    sweep.prune(2)
    steps = [task.rank_results(PATIENCE) for task in sweep]
    assert steps == [[5, 5], [3, 3], [steps[2][0]] * 2]


def test_a_rank_does_not_wait_for_a_rank_0_that_has_ended(local):
    sweep = local(lambda: ps.context().rank and ps.context().pruned, [()], ntasks=2)
    assert sweep[0].rank_results(PATIENCE) == [0, False]


def test_a_rank_gives_up_on_a_rank_0_that_never_reads(local):
    def task():
        from picklesubmit.picklerunner.metrics import rank_sync

        rank_sync._SECONDS_FOR_RANK_0 = 1
        return ps.context().pruned if ps.context().rank else time.sleep(200)

    with pytest.raises(TimeoutError, match="equally often in every rank"):
        local(task, [()], ntasks=2).results(PATIENCE)


def test_a_first_task_that_returns_at_once_is_no_cause_for_a_warning(local):
    sweep = local(lambda x: x and gated(x) and ps.context().report(loss=1), ["", "a"], workers=1, prune=ASHA)
    assert sweep[0].result(PATIENCE) == ""
    open_gate()
    assert sweep.results(PATIENCE) == ["", None]


def test_a_metric_that_is_never_reported_is_warned_of(local, train):
    with pytest.warns(ps.PickleSubmitWarning, match="prunes by 'val_loss'.* only 'loss'") as caught:
        sweep = local(train, [1, 2], workers=1, prune=ps.ASHA("val_loss")).wait(PATIENCE)
    assert (len(caught), sweep.results()) == (1, [27, 27])
    assert "waits for the metric 'val_loss'" in sweep[0].stderr()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ps.ASHA(""), "metric='' is not valid"),
        (lambda: ps.ASHA("loss", mode="minimize"), "'min' if lower is better"),
        (lambda: ps.ASHA("loss", factor=1), "factor=1 is not valid"),
        (lambda: ps.ASHA("loss", first_step=0.5), "first_step=0.5 is not valid"),
        (lambda: ps.submit_array(abs, [1], prune="loss"), "Expected ps.ASHA"),
        (lambda: ps.submit_array(abs, [1], prune={"metric": "a", "eta": 3}), "Expected ps.ASHA"),
        (
            lambda: ps.submit_array(abs, [1], backend="local", resources=lambda _: {"prune": ASHA}),
            "whole sweep",
        ),
        (lambda: ps.submit_group({"a": ps.role(abs, 1)}, backend="local", prune=ASHA), "in a group"),
    ],
)
def test_bad_settings_are_refused(call, words):
    with pytest.raises(ps.OptionError, match=words):
        call()


def test_a_profile_can_give_the_rule():
    Path("picklesubmit.toml").write_text('[profiles.tune]\nprune = { metric = "acc", mode = "max" }\n')
    options = ps.plan(abs, [1], backend="local", profile="tune").options
    assert options["prune"] == {"metric": "acc", "mode": "max", "first_step": 1, "factor": 3}
