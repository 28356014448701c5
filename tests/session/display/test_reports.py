"""Tables, failures, plots, HTML, progress and debugging."""

import contextlib
import dataclasses
import io
import os
import pickle
import pty
import re
import select
import signal
import subprocess
import sys
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import matplotlib
import pytest
from helpers import PATIENCE, REPOSITORY, gated, has_started, is_running, open_gate, until

import picklesubmit as ps
from picklesubmit.session.display import screens
from picklesubmit.session.display.progress import Progress

matplotlib.use("agg")


def test_the_table_has_arguments_results_and_facts_and_never_blocks(submit):
    @dataclasses.dataclass
    class Score:
        loss: float

    def task(kind, seed=0):
        time.sleep(0.1)
        return {"dict": lambda: {"loss": 0.5, "steps": 2**60 + 1}, "class": lambda: Score(0.25)}.get(
            kind, lambda: gated(kind) if kind else 1 / 0
        )()

    open_gate("plain")
    sweep = submit(task, [("dict", 1), {"kind": "class"}, "plain", "", "running"])
    has_started("running")
    until(lambda: all(task.done() for task in sweep[:4]))
    frame = sweep.to_frame()
    assert " ".join(frame) == "kind seed loss steps result state error seconds peak_memory_mb node attempts"
    assert list(frame.state) == ["done", "done", "done", "failed", "running"]
    assert (list(frame.loss[:2]), frame.steps[0], frame.result[2]) == ([0.5, 0.25], 2**60 + 1, "plain")
    assert frame.error[3] == "ZeroDivisionError: division by zero"
    assert (frame.seconds[:4] >= 0.1).all()
    assert frame.peak_memory_mb[:4].between(5, 500).all()
    assert set(frame.node) <= {os.uname().nodename, "cpu1", "cpu2"}
    assert set(frame.attempts) == {1}


def test_colliding_names_lose_nothing(local):
    def task(lr, state, *rest, result):
        return {"lr": "a", "error": "b", 1: "c", "1": "d", "result.lr": "e"}

    row = local(task, [ps.call("f", "g", "h", result="i")]).wait(PATIENCE).to_frame().iloc[0]
    assert set("abcdefghi") <= set(row)
    assert [row[name] for name in ("lr", "result.lr", "arg.state", "state")] == ["f", "a", "g", "done"]


def test_failures_are_grouped_by_cause(local):
    def task(x):
        if x % 3 == 0:
            raise ValueError(f"<b>bad {x}")
        if x == 1:
            raise ValueError("another place")
        return os._exit(7) if x in (2, 4) else x

    failures = local(task, range(7), workers=2).wait(PATIENCE).failures()
    assert [(group.type, group.indices) for group in failures] == [
        ("ValueError", [0, 3, 6]),
        ("TaskCrashed", [2, 4]),
        ("ValueError", [1]),
    ]
    assert 'raise ValueError(f"<b>bad {x}")' in failures[0].traceback
    assert repr(failures).startswith("3 tasks (0, 3, 6): ValueError: <b>bad 0\nTraceback")
    assert "&lt;b&gt;bad 0" in failures._repr_html_()
    assert "<b>bad" not in failures._repr_html_()


def test_a_syntax_error_is_summed_up_with_its_message_and_place(local):
    (group,) = local(compile, [("x = (", "mine.py", "exec")]).wait(PATIENCE).failures()
    assert group.cause == "SyntaxError: '(' was never closed (mine.py, line 1)"


def test_the_plot_has_a_wait_a_run_and_memory_for_each_task(local):
    figure = local(lambda x: 1 / x, range(3), mem="1G", name="$\\bad$").wait(PATIENCE).plot()
    figure.savefig("plot.png")
    drawn = {lines.get_label(): lines.get_segments() for axes in figure.axes for lines in axes.collections}
    counts = {label: len(segments) for label, segments in drawn.items()}
    assert counts == {"waiting": 3, "done": 2, "failed": 1, "memory used": 3, "memory asked": 3}
    assert drawn["memory asked"][0][0][0] == 1024


def test_a_missing_extra_says_what_to_install(local, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        local(abs, []).to_frame()


def test_the_html_stays_small_and_escapes_the_name():
    ps.to_array_batch_script("dest", abs, range(100_000), workers=2, name="<script>")
    html = ps.load("dest")._repr_html_()
    assert (len(html) < 50_000, "<script>" in html, "100,000 pending" in html) == (True, False, True)


def test_a_log_gets_sparse_plain_lines_with_the_reason_and_an_estimate(submit, monkeypatch):
    monkeypatch.setattr(screens, "_FIRST_LINE_AFTER", 0.5)
    # However long the next task takes to start, it must not seem to hang.
    monkeypatch.setattr("picklesubmit.session.display.progress._SECONDS_OF_ANY_GAP", PATIENCE)
    sweep = submit(gated, list("abc"), name="tune", array_parallelism=1)
    has_started("a")
    estimate = re.compile(r"^tune: 1 done, 1 running, 1 pending \(\w+\); about \d.* left$", re.MULTILINE)
    with ThreadPoolExecutor() as pool, contextlib.redirect_stderr(log := io.StringIO()):
        waiting = pool.submit(sweep.results, PATIENCE)
        until(log.getvalue)
        open_gate("a")
        until(lambda: estimate.search(log.getvalue()))
        open_gate()
        waiting.result()
    *lines, last = log.getvalue().splitlines()
    assert (len(lines) < 8, last.startswith("tune: 3 done; waited")) == (True, True)


def test_the_estimate_gives_way_while_a_task_hangs():
    progress, notes = Progress(), []
    progress._left_at_first = 4
    for now, left in [(0, 4), (2, 3), (4, 2), (6, 1), (7, 1), (11, 1), (600, 1)]:
        overview = SimpleNamespace(left=left, counts={ps.State.RUNNING: 1})
        notes.append(progress._estimate(overview, now))
    assert notes[3:] == [
        "about 2s left",
        "about 3s left",
        "no task has ended for 5s",
        "no task has ended for 10m",
    ]


def test_progress_is_silent_when_off_or_when_there_is_no_wait(local, capsys):
    sweep = local(time.sleep, [0.3]).wait(PATIENCE, progress=False)
    assert (sweep.results(), capsys.readouterr().err) == ([None], "")


def test_a_terminal_gets_a_live_line_in_which_markup_stays_text():
    source = "import helpers, picklesubmit as ps\n"
    source += "ps.submit_array(helpers.gated, ['a'], name='[red]x[/b]', backend='local').wait()"
    environment = {**os.environ, "TERM": "xterm", "PYTHONPATH": str(REPOSITORY / "tests")}
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return text in screen

    client = subprocess.Popen([sys.executable, "-c", source], stderr=theirs, env=environment)
    until(lambda: shows(b"1 running"))
    open_gate()
    until(lambda: shows(b"\x1b[?25h"))  # The cursor is shown again at the end.
    assert client.wait(PATIENCE) == 0
    assert [shows(part) for part in (b"[red]x[/b]", b"1 done", b"\r\x1b[2K")] == [True] * 3


def test_debug_replays_the_call_here_and_stores_nothing(local):
    def task(x):
        depth = ps.context().index
        return depth / x

    sweep = local(task, [1, 0]).wait(PATIENCE)
    with pytest.raises(ZeroDivisionError) as caught:
        sweep[1].debug()
    frame, _ = list(traceback.walk_tb(caught.tb))[-1]
    assert (frame.f_locals, caught.traceback[-1].statement.lines[0].strip()) == (
        {"x": 0, "depth": 1},
        "return depth / x",
    )
    assert sweep[1].debug(lambda x: (x, os.getpid())) == (0, os.getpid())
    assert (ps.load(sweep.folder).status(), ps.context().index) == ({"done": 1, "failed": 1}, 0)


def test_errors_carry_their_place_and_give_a_terminal_no_commands(submit):
    def fail(how):
        print("\x1b[2Jcleared", file=sys.stderr, flush=True)
        if how == "crash":
            os._exit(3)
        raise ValueError("\x1b]0;title\x07 and \x9b1m")

    sweep = submit(fail, ["raise", "crash"])
    raised, crashed = sweep.results(PATIENCE, return_exceptions=True)
    assert (crashed.index, crashed.job_id, crashed.log.read_text()) == (1, sweep[1].job_id, sweep[1].stderr())
    assert vars(pickle.loads(pickle.dumps(crashed))) == vars(crashed)
    assert raised.args == ("\x1b]0;title\x07 and \x9b1m",)
    shown = [repr(sweep.failures()), str(raised.__cause__), str(crashed), *sweep.to_dict()["error"]]
    assert "".join(shown).replace("\n", "").isprintable()
    assert "ValueError: \\x1b]0;title\\x07" in shown[0]


def test_an_error_has_no_job_id_or_log_where_there_is_none(slurm):
    ps.to_array_batch_script("dest", abs, [1])
    (task,) = ps.load("dest")
    task.cancel()
    assert [getattr(task.exception(), name) for name in ("index", "job_id", "log")] == [0, None, None]


def test_a_programs_exit_codes_and_signals_are_different_causes(local):
    def solve(command, wraps):
        try:
            subprocess.run(command, shell=True, check=True)
        except subprocess.CalledProcessError as error:
            if wraps:
                raise RuntimeError("no solution") from error
            raise

    commands = ["exit 3", "exit 4", "kill -KILL $$", "kill -TERM $$", f": {'x' * 500} exit code 4; exit 3"]
    sweep = local(solve, [(command, wraps) for wraps in (False, True) for command in commands], workers=1)
    groups = sorted(group.indices for group in sweep.wait(PATIENCE).failures())
    assert groups == [[0, 4], [1], [2], [3], [5, 9], [6], [7], [8]]
    assert re.search(r"x \[\.\.\.\] x.*exit status 3", sweep.to_dict()["error"][4])


def test_the_table_keeps_all_but_what_cannot_be_loaded(local, monkeypatch):
    Path("vanishing.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Config: depth: int\nclass Table(dict): pass"
    )
    monkeypatch.syspath_prepend(os.getcwd())
    import vanishing

    earlier = local(abs, [1]).wait(PATIENCE)

    @dataclasses.dataclass
    class Pair:
        kept: int
        lost: object

    class Fussy:
        def __getstate__(self):
            return {"size": 7}

        def __setstate__(self, state):
            if not os.path.exists("vanishing.py"):
                raise ValueError("no more")

    def train(thing, lr):
        return {"loss": lr, "model": thing, "of": earlier.name}

    fussy, large = Fussy(), vanishing.Table(rows="x" * 10_000)
    things = [vanishing.Config(3), Pair(5, earlier[0]), [fussy, fussy], large, large, "plain"]
    sweep = local(train, [(thing, lr) for lr, thing in enumerate(things)], workers=1).wait(PATIENCE)
    earlier.delete()
    os.remove("vanishing.py")
    del sys.modules["vanishing"]
    table = sweep.to_dict()
    assert table["lr"] == table["loss"] == list(range(6))
    assert (table["thing.depth"][0], table["model.depth"][0], table["thing.kept"][1]) == (3, 3, 5)
    assert (len(table["thing.rows"][4]), table["thing"][5]) == (10_000, "plain")
    assert "No module named 'vanishing'" in repr(table["thing"][0])
    assert "has been deleted" in repr(table["thing.lost"][1])
    assert repr(table["thing"][2]).count("<cannot be loaded: ValueError: no more>") == 2
    assert [error is None for error in table["error"]] == [False] * 5 + [True]
    assert sweep.best("loss", "min").index == 0


def test_a_task_that_failed_or_was_cancelled_is_nowhere_the_best(local):
    def train(level):
        ps.context().report(loss=level, **({"early": 1} if level < 2 else {}))
        return gated("a") if level == 1 else 1 / level

    sweep = local(train, [0, *range(2, 11)], workers=1, prune=ps.ASHA("loss", first_step=9)).wait(PATIENCE)
    (late,) = sweep.extend(train, [1])
    until(lambda: sweep.best("loss") == late)
    late.cancel()
    assert sweep.wait(PATIENCE).best("loss").args == (2,)
    assert re.search(r"<tbody><tr><td[^>]*>(\d+)", sweep._repr_html_())[1] == "1"
    legend = sweep.plot("loss").axes[0].get_legend().get_texts()
    assert [text.get_text() for text in legend] == [f"{n}: level={n + 1}" for n in range(1, 9)]
    with pytest.raises(ps.OptionError, match="only from tasks that have failed"):
        sweep.best("early", "min")
    sweep.retry(only=0, setup_commands="until [ -e gate ]; do sleep 0.05; done")
    assert sweep.best("loss").args == (2,)


def test_best_goes_by_the_tables_column_and_holds_one_result_at_a_time(local, monkeypatch):
    class Model:
        def __reduce__(self):
            return weakref.WeakSet, ()

    def train(size, kind):
        ps.context().report(loss=size, size=-size, kind=size)
        return {"loss": -size, "error": size, "parts": {"model": Model()}}

    sweep = local(train, [(1, "a"), (3, "b"), (2, "c")], workers=1).wait(PATIENCE)
    alive, counts = weakref.WeakValueDictionary(), []

    class Counted:
        def __init__(self):
            alive[id(self)] = self
            counts.append(len(alive))

    with monkeypatch.context() as patch:
        patch.setattr("_weakrefset.WeakSet", Counted)
        assert (sweep.best("loss", "min").index, counts) == (1, [1, 1, 1])
    names = ["metric.loss", "result.loss", "error", "kind", "metric.size", "arg.size"]
    assert [sweep.best(name, "min").index for name in names] == [0, 1, 0, 0, 1, 0]
    with pytest.raises(ps.OptionError, match="Ask for 'metric.size', or else for 'arg.size'"):
        sweep.best("size", "min")


def test_a_wait_times_out_while_tasks_keep_ending(local):
    sweep = local(time.sleep, [0.004] * 10_000, workers=1)
    sweep[0].result(PATIENCE)
    for wait in (sweep.wait, sweep.results, lambda timeout: list(sweep.as_completed(timeout))):
        with pytest.raises(TimeoutError):
            wait(0.3)
    assert sweep.status()["done"] < 2000


@pytest.mark.parametrize(
    ("how", "then", "send", "states"),
    [
        ("dry_run=True", "time.sleep(200)", os.killpg, {"cancelled": 2}),
        ("dry_run=True", "sweep.results()", os.kill, {"cancelled": 2}),
        ("dry_run=True", "time.sleep(200)", lambda pid, _: os.killpg(pid, signal.SIGHUP), {"done": 2}),
        ("backend='local'", "sweep.results()", os.killpg, {"done": 2}),
    ],
    ids=["terminal", "editor", "logout", "real sweep"],
)
def test_ctrl_c_stops_only_a_dry_run(how, then, send, states):
    source = f"""if True:
        import signal, time, helpers, picklesubmit as ps
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        sweep = ps.submit_array(helpers.gated, ["a", "b"], name="trial", {how})
        print(flush=True)
        {then}"""
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY / "tests")}
    command = [sys.executable, "-c", source]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as client:
        client.stdout.readline()
        task = has_started("a")
        send(client.pid, signal.SIGINT)
    if "done" in states:
        open_gate()
    until(lambda: not is_running(task))
    assert ps.load("trial").wait(PATIENCE).status() == states
