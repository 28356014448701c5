"""Tables, failures, plots, HTML, progress and debugging."""

import contextlib
import dataclasses
import io
import os
import pickle
import pty
import re
import select
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import pytest
from helpers import PATIENCE, REPOSITORY, gated, has_started, open_gate, until

import picklesubmit as ps
from picklesubmit.session.display import screens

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
    assert (set(frame.node), set(frame.attempts)) == ({os.uname().nodename}, {1})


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
    assert "<b>bad" not in failures._repr_html_()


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
