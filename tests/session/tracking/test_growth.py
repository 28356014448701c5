"""What reading logs, metrics and results costs as they grow. Memory and bytes are counted, never time."""

import sys
import tracemalloc
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, open_gate

import picklesubmit as ps
from picklesubmit.cli import app, logs
from picklesubmit.session.store.output import Cursor, LogSlice

pytestmark = pytest.mark.one_python
MEGABYTE = 1 << 20


def run(*arguments):
    with pytest.raises(SystemExit, match="0"):
        app(list(map(str, arguments)))


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", ["\n", "\r"], ids=["lines", "one long line"])
def test_logs_holds_little_of_a_large_log_and_changes_nothing(local, monkeypatch, ending):
    line, count = "\u00e9" * 500 + ending, 30_000  # Blocks end in the middle of these characters.
    sweep = local(lambda: print(line * count, end=""), [()], environment={"PYTHONUTF8": 1}).wait(PATIENCE)
    monkeypatch.setattr(logs, "_LONGEST_LINE", 100_000)
    with open("printed", "w", encoding="utf-8") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        _, peak = peak_of(lambda: run("logs", sweep.folder))
    expected = f"[0] {line}" * count if ending == "\n" else f"[0] {line * count}\n"
    assert (Path("printed").read_bytes() == expected.encode(), peak < 10 * MEGABYTE) == (True, True), peak


@pytest.mark.parametrize("packing", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_a_follower_reads_each_byte_once(submit, monkeypatch, capsys, packing):
    sweep = submit(lambda name: print(gated(name), "ends"), ["a", "b"], array_parallelism=1, **packing)
    open_gate("b")
    has_started("a")
    blocks, looks, read = [], [], LogSlice.read

    def read_and_note(stretch, most=None):
        block = read(stretch, most)
        blocks.extend([block] * (stretch.path.suffix == ".out"))
        looks.extend([1] * bool(any(blocks)))
        if len(looks) == 4:
            open_gate("a")
        return block

    monkeypatch.setattr(LogSlice, "read", read_and_note)
    run("logs", sweep.folder, 0, "--follow")
    assert capsys.readouterr().out == b"".join(blocks).decode() == "a is waiting\na ends\n"


def test_a_log_that_is_begun_anew_is_followed_from_its_start():
    cursor, log = Cursor(), Path("log")
    for content in (b"the first attempt", b"the second"):
        log.write_bytes(content)
        assert list(cursor.new_blocks([LogSlice(log).closed()])) == [content]


def test_best_holds_one_result_at_a_time(local):
    sweep = local(lambda n: {"loss": -n, "weights": bytes(2 * MEGABYTE)}, range(10), workers=1).wait(PATIENCE)
    best, peak = peak_of(lambda: sweep.best("loss", "min"))
    assert (best.index, peak < 8 * MEGABYTE) == (9, True), peak


def test_a_new_metric_name_at_each_step_takes_no_square_of_memory(local):
    def task():
        for step in range(1000):
            ps.context().report(step, **{f"score/{step}": step})

    folder = local(task, [()]).wait(PATIENCE).folder
    table, peak = peak_of(ps.load(folder).to_dict)
    assert ([table[f"score/{step}"] for step in (0, 500, 999)], table["step"]) == ([[0], [500], [999]], [999])
    assert peak < 4 * MEGABYTE
