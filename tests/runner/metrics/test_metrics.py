"""context.report, and all that shows the reports: history, table, display, command line and plots."""

import csv
import dataclasses
import io
import json
import math
import multiprocessing
import os
import resource
import signal
import struct
import threading
import time
from argparse import Namespace
from decimal import Decimal

import attrs
import matplotlib
import numpy
import omegaconf
import pydantic
import pytest
from helpers import PATIENCE, cli, gated, has_started, only_file, open_gate, until

import picklesubmit as ps

matplotlib.use("agg")

PACKED_OR_NOT = pytest.mark.parametrize("packing", [{}, {"workers": 1}], ids=["lone", "packed"])


def rows_of(sweep, *columns):
    return list(sweep.history()[list(columns)].itertuples(index=False, name=None))


def test_reports_show_everywhere_while_the_task_runs(submit):
    def task(lr):
        for step in range(300):
            ps.context().report(loss=lr / (step + 1))
        ps.context().report(300, **{"<val>\x1b": numpy.float32(0.5), "time": math.nan})
        return gated("a")

    began = time.time()
    sweep = submit(task, [3.0], name="live")
    has_started("a")
    until(lambda: "metric.time" in sweep.history())
    history = sweep.history()
    assert list(history) == ["task", "step", "time", "loss", "<val>\x1b", "metric.time"]
    assert rows_of(sweep, "task", "step", "loss") == [(0, step, 3 / step) for step in range(1, 301)]
    assert began - 1 < history.time[0].timestamp() <= history.time[299].timestamp() < time.time() + 1
    row = sweep.to_frame().iloc[0]
    assert (row.state, row.step, row.loss, row["<val>\x1b"], "pruned" in row) == (
        "running",
        300,
        0.01,
        0.5,
        False,
    )
    assert [text in sweep._repr_html_() for text in (">0.01<", "&lt;val&gt;", "<val>")] == [True, True, False]
    assert [line.split() for line in cli("status", "live", status=3).splitlines()[2:]] == [
        ["task", "state", "step", "loss", "<val>\\x1b", "time"],
        ["0", "running", "300", "0.01", "0.5", "nan"],
    ]
    (latest,) = json.loads(cli("status", "live", "--json", status=3))["latest"]
    assert (latest["step"], latest["metrics"]) == (300, {"loss": 0.01, "<val>\x1b": 0.5, "time": "nan"})
    assert next(csv.DictReader(io.StringIO(cli("export", "live"))))["loss"] == "0.01"
    open_gate()
    assert sweep.results(PATIENCE) == ["a"]


@PACKED_OR_NOT
def test_reports_and_their_count_survive_a_crash_a_requeue_and_a_retry(submit, packing):
    def task(_):
        context = ps.context()
        context.load_checkpoint()
        context.report(attempt=context.attempt)
        context.report(attempt=context.attempt)
        context.save_checkpoint("two more")
        if context.attempt == 0:
            os.kill(os.getpid(), signal.SIGSEGV)
        if context.attempt == 1:
            context.requeue()
        return 1 / (context.attempt - 2)

    sweep = submit(task, [0], retries=1, **packing).wait(2 * PATIENCE)
    assert isinstance(sweep[0].exception(), ZeroDivisionError)
    assert sweep.retry().results(PATIENCE) == [1]
    assert rows_of(ps.load(sweep.folder), "step", "attempt") == [(n + 1, n // 2) for n in range(8)]


@PACKED_OR_NOT
def test_a_step_that_is_reported_again_replaces_the_earlier_one(local, packing):
    def task(_):
        context = ps.context()
        if context.attempt == 0:
            for step in (1, 2, 3):
                context.report(step, loss=10 * step, old=step)
            raise RuntimeError
        context.report(2, loss=0)
        context.report(2, loss=2)
        context.report(1, loss=1)

    sweep = local(task, [0], retries=1, **packing).wait(PATIENCE)
    assert rows_of(sweep, "step", "loss", "old") == [(1, 1, 1), (2, 2, 2), (3, 30, 3)]
    # The second attempt has come only as far as step 2.
    assert sweep.plot("loss").axes[0].lines[0].get_xydata().tolist() == [[1, 1], [2, 2]]
    assert [sweep.to_dict()[name] for name in ("step", "loss", "old")] == [[2], [2], [3]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"loss": "0.5"}, "'loss' is '0.5'"),
        ({"loss": None}, "'loss' is None"),
        ({"loss": [1]}, "'loss' is this list"),
        ({"loss": 1j}, "'loss' is this complex"),
        ({"loss": numpy.str_("1")}, "'loss' is"),
        ({"loss": numpy.ones(3)}, r"'loss' is a ndarray of shape \(3,\)"),
        ({"step": {"loss": 1}}, r"report\(\*\*metrics\)"),
        *(({"step": step}, "as its step") for step in (0.5, -1, "1", math.nan, math.inf)),
    ],
)
def test_what_is_no_number_is_refused_even_outside_a_task(arguments, words):
    with pytest.raises(TypeError, match=words):
        ps.context().report(**arguments)


def test_a_step_that_is_given_never_sets_the_count_back(local):
    def task():
        for epoch in (1, 2):
            for batch in range(3):
                ps.context().report(batch=batch)
            ps.context().report(epoch, epoch=epoch)

    assert list(local(task, [()]).wait(PATIENCE).history().batch) == [0, 1, 2, 0, 1, 2]


def test_outside_a_task_nothing_is_stored():
    context = ps.context()
    assert (context.report(loss=1), context.pruned, context.id, os.listdir()) == (None, False, 0, [])


def test_every_kind_of_number_and_name_is_kept(local):
    values = {"self": numpy.int64(2**62 + 1), "imported": Decimal("1.5"), "a b\n": numpy.array([2.0])}
    values |= {"children": True, "é/ü": -math.inf, "state": 10**30}
    sweep = local(lambda: ps.context().report(numpy.int8(0), **values), [()]).wait(PATIENCE)
    columns = sweep.to_dict()
    got = [columns[name][0] for name in ("step", *list(values)[:-1], "metric.state", "state")]
    assert got == [0, 2**62 + 1, 1.5, 2.0, 1, -math.inf, 1e30, "done"]


def test_reports_add_no_file_and_are_not_lost_in_a_large_sweep(local, monkeypatch):
    monkeypatch.setattr("picklesubmit.session.store.attempt_log.MOST_TASKS_KEPT_WHOLE", 0)

    def task(x, every):
        if x % every == 1:
            ps.context().report(x=x)

    sweeps = [local(task, ps.grid(x=range(1500), every=n), workers=1).wait(PATIENCE) for n in (1, 700)]
    assert rows_of(sweeps[1], "task", "step", "x") == [(x, 1, x) for x in (1, 701, 1401)]
    assert len(list(sweeps[0].folder.rglob("*"))) == len(list(sweeps[1].folder.rglob("*")))
    assert (len(sweeps[0].history()), list(sweeps[0].history())) == (0, ["task", "step", "time"])


def test_threads_may_report_but_other_ranks_and_child_processes_do_not_count(local):
    def count(first):
        for step in range(first, 400, 4):
            ps.context().report(step, rank=ps.context().rank)

    def task():
        workers = [threading.Thread(target=count, args=[first]) for first in range(4)]
        child = multiprocessing.get_context("fork").Process(target=ps.context().report, args=[999])
        for each in (child, *workers):
            each.start()
        for each in (child, *workers):
            each.join()
        return ps.context()

    sweep = local(task, [()], ntasks=2)
    assert sweep.results(PATIENCE)[0].pruned is False
    assert rows_of(sweep, "step", "rank") == [(step, 0) for step in range(400)]
    assert "have no effect in a child process" in sweep[0].stderr()


def test_a_full_disk_neither_ends_the_task_nor_loses_a_report(local):
    def task():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for step in range(1, 101):
            if step in (1, 80):
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if step == 1 else limits)
            ps.context().report(loss=step)
        return "trained"

    sweep = local(task, [()])
    assert sweep.results(PATIENCE) == ["trained"]
    assert rows_of(sweep, "step", "loss") == [(step, step) for step in range(1, 101)]
    assert sweep[0].stderr().count("cannot store reports") == 1


def test_reports_whose_close_fails_are_written_again(local):
    """NFS reports a full quota only at the close, and then drops what was written."""

    def task():
        def close_and_fail(descriptor):
            os.close = close
            os.ftruncate(descriptor, size)
            close(descriptor)
            raise OSError("Disk quota exceeded")

        (path,) = ps.context().workdir.parents[1].glob("submissions/0/attempts/*.rec")
        close, os.close, size = os.close, close_and_fail, path.stat().st_size
        ps.context().report(loss=1)
        assert path.stat().st_size == size

    sweep = local(task, [()])
    assert (sweep.results(PATIENCE), rows_of(sweep, "step", "loss")) == ([None], [(1, 1)])


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_damaged_report_is_left_out_and_spares_the_rest(local, step):
    sweep = local(lambda: [ps.context().report(loss=n + 0.25) for n in (1, 2, 3)], [()]).wait(PATIENCE)
    until(lambda: "exit" in only_file(sweep, "attempts/*.marker").read_text())
    path = only_file(sweep, "attempts/*.rec")
    path.write_bytes(path.read_bytes().replace(struct.pack("<d", step + 0.25), struct.pack("<d", 7.25)))
    sweep = ps.load(sweep.folder)
    assert (sweep.status(), list(sweep.history().step)) == ({"done": 1}, sorted({1, 2, 3} - {step}))


def test_nested_configs_and_results_become_dotted_columns(local):
    @dataclasses.dataclass
    class Optimiser:
        lr: float

    def task(cfg):
        return {"val": {"acc": 0.9}, "val.acc": "flat", "weights": dict.fromkeys(range(101), 0)}

    loop = {"optim": {"lr": 7}}
    loop["self"] = loop
    configs = [
        {"optim": {"lr": 1}},
        {"optim": Optimiser(2)},
        Namespace(optim=Namespace(lr=3)),
        omegaconf.OmegaConf.create({"optim": {"lr": "${base}", "lacking": "???"}, "base": 4}),
        {"optim": attrs.make_class("Optimiser", ["lr"])(5)},
        {"optim": pydantic.create_model("Optimiser", lr=(int, 6))()},
        loop,
        None,
    ]
    columns = local(task, [(config,) for config in configs], workers=1).wait(PATIENCE).to_dict()
    assert list(columns)[:8] == [
        *("cfg", "cfg.optim.lr", "cfg.base", "cfg.self"),
        *("val", "result.val.acc", "val.acc", "weights"),
    ]
    assert (columns["cfg.optim.lr"], columns["cfg"][0]) == ([1, 2, 3, 4, 5, 6, 7, None], configs[0])
    assert (columns["result.val.acc"][0], columns["val.acc"][0], list(columns)[8]) == (0.9, "flat", "state")


def test_the_best_task_goes_by_the_latest_value_or_by_a_field_of_the_result(local):
    def task(losses):
        for loss in losses:
            ps.context().report(loss=loss, broken=math.nan)
        return {"loss": -len(losses), "val": {"acc": numpy.float32(len(losses))}, "note": "text"}

    sweep = local(task, [[math.nan], [0, 3], [9, 9, 2], [], [2]], workers=1).wait(PATIENCE)
    asked = [
        ("loss", "min"),
        ("loss", "max"),
        ("metric.loss", "min"),
        ("result.loss", "max"),
        ("val.acc", "max"),
    ]
    assert [sweep.best(name, mode=mode) for name, mode in asked] == [sweep[n] for n in (2, 3, 2, 3, 2)]
    assert local(abs, [-2, -1], workers=1).wait(PATIENCE).best("result", mode="min").index == 1
    for name, mode, words in [
        ("los", "min", "named 'los'. There are: loss, broken, val.acc"),
        ("note", "min", "a number named 'note'"),
        ("broken", "min", "NaN for all"),
        ("loss", None, "add mode='min'"),
        ("loss", "lowest", "mode='lowest' is not valid"),
        (["loss"], "min", "one name"),
    ]:
        with pytest.raises(ps.OptionError, match=words):
            sweep.best(name, mode=mode)


@pytest.mark.parametrize("where", ["local", "ssh"])
def test_a_client_sees_the_workdir_and_the_checkpoint(request, where):
    options = {"backend": "local"}
    if where == "ssh":
        request.getfixturevalue("ssh").make_default()
        options = {"host": "cluster"}

    def task(saves):
        context = ps.context()
        context.report(attempt=context.attempt)
        if saves:
            context.save_checkpoint({"attempt": context.attempt})
            for old in context.workdir.glob("deep/*"):
                old.unlink()
            (context.workdir / "deep").mkdir(exist_ok=True)
            if context.attempt:
                (context.workdir / "log").unlink()
                (context.workdir / "log/now a folder").mkdir(parents=True)
            (context.workdir / ("log/now a folder/x" if context.attempt else "log")).touch()
            (context.workdir / "deep" / f"model {context.attempt}").write_bytes(b"m" * 3_000_000)
        return context.id

    sweep = ps.submit_array(task, [False, True], workers=1, **options)
    assert sweep.results(PATIENCE) == [task.id for task in sweep]
    assert (sweep[0].load_checkpoint("none"), list(sweep[0].workdir.iterdir())) == ("none", [])
    assert sweep[1].load_checkpoint() == {"attempt": 0}
    assert (sweep[1].workdir / "deep/model 0").read_bytes() == b"m" * 3_000_000
    (sweep[1].workdir / "mine").touch()
    best = sweep.retry(only=sweep[1]).wait(PATIENCE).best("attempt", mode="max")
    assert best.load_checkpoint() == {"attempt": 1}
    assert sorted(path.name for path in best.workdir.rglob("m*")) == ["mine", "model 1"]
    assert (best.workdir / "log/now a folder/x").is_file()


def test_a_damaged_checkpoint_is_named(local):
    (task,) = local(lambda: ps.context().save_checkpoint("weights"), [()]).wait(PATIENCE)
    (path,) = task.workdir.iterdir()
    path.write_bytes(path.read_bytes().replace(b"weights", b"wrights"))
    with pytest.raises(ps.SerializationError, match="Task 0 .* damaged checkpoint"):
        task.load_checkpoint()


def legend_of(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


@pytest.mark.one_python
def test_curves_are_labelled_by_the_arguments_that_vary(local):
    def task(cfg, fixed):
        for step in (1, 2):
            ps.context().report(**{"$\\loss$": cfg["optim"]["lr"] / step})

    items = [({"optim": {"lr": lr, "kind": f"$\\{lr > 1}$"}}, object()) for lr in (0.5, 100)]
    sweep = local(task, items, workers=1).wait(PATIENCE)
    figure = sweep.plot("$\\loss$")
    figure.savefig("curves.png")
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [
        [[1, 0.5], [2, 0.25]],
        [[1, 100], [2, 50]],
    ]
    assert legend_of(figure) == ["0: lr=0.5, kind=$\\False$", "1: lr=100, kind=$\\True$"]
    assert figure.axes[0].get_yscale() == "log"
    with pytest.raises(ps.OptionError, match="has reported 'loss'. There are: "):
        sweep.plot("loss")


def test_of_500_tasks_all_are_drawn_and_a_few_are_named(local):
    sweep = local(lambda x: ps.context().report(loss=x), range(500), workers=1).wait(PATIENCE)
    assert legend_of(figure := sweep.plot("loss")) == [f"{x}: x={x}" for x in (0, 1, 2, 3, *range(496, 500))]
    assert len(figure.axes[0].lines) == 500
    assert legend_of(sweep.plot("loss", mode="max")) == [f"{x}: x={x}" for x in range(499, 491, -1)]
    assert (sweep._repr_html_().count("<tr>"), "10 of 500 tasks" in sweep._repr_html_()) == (11, True)


def test_outside_a_notebook_watching_prints_lines_from_a_thread(local, capsys):
    sweep = local(gated, ["a"], name="seen")
    assert (sweep.watch(), sweep.watch(), sweep.is_live()) == (None, None, True)
    sweep.extend(gated, ["b"])
    open_gate()
    until(lambda: "picklesubmit-watch" not in [thread.name for thread in threading.enumerate()])
    printed = capsys.readouterr().err
    assert ("has taken over" in printed, printed.splitlines()[-1]) == (True, "seen: 2 done")
