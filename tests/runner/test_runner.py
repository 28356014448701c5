"""What the runner makes of the files that it is given."""

import importlib
import json
import pickle
import sys
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, open_gate, starts, until

import picklesubmit as ps
from picklesubmit.picklerunner.assignment import NotedTasks
from picklesubmit.picklerunner.format import events, records
from picklesubmit.picklerunner.format.layout import SubmissionFolder, SweepFolder
from picklesubmit.picklerunner.format.protocol import EXIT_SETUP_FAILED, Ending, Marker

UNKNOWN = b"".join(records.encode("novelty", 0, [b"no pickle"], time="soon", tasks=[0, 1]))
AWAIT_GO = "until ls | grep -qx go; do sleep 0.05; done"


@pytest.mark.parametrize(
    "options", [{"requeue_on_exit_code": EXIT_SETUP_FAILED}, {"workers": 1}], ids=["lone", "packed"]
)
def test_a_cancel_note_bars_a_task_and_brings_no_further_attempt(submit, options):
    open_gate()
    sweep = submit(gated, ["a", "b"], retries=2, setup_commands=AWAIT_GO, **options)
    folder = SweepFolder(sweep.folder).submission(0)
    records.append(folder.notes_of("test"), records.encode(events.CANCEL, tasks=[0]))
    Path("go").touch()
    assert sweep[1].result(PATIENCE) == "b"
    ending = until(lambda: (marker := Marker.read(folder.marker(0, 0))) and marker.ending)
    assert (ending, starts("a")) == (Ending.FAILED, [])
    if "workers" not in options:
        assert not folder.outcomes(0, 0, 0).exists()
        assert (
            folder.stderr(0, 0).read_text() == "picklesubmit: task 0 was withdrawn from this job; not run\n"
        )


@pytest.mark.parametrize("options", [{}, {"workers": 1, "tasks_at_once": 2}], ids=["lone", "packed"])
def test_what_a_later_release_may_add_to_the_files_is_skipped(local, monkeypatch, options):
    Path("frozen_doubler.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "frozen_doubler", raising=False)
    double = importlib.import_module("frozen_doubler").double

    def task(x):
        return double(x) if ps.context().attempt else ps.context().requeue()

    sweep = local(task, [21], setup_commands=AWAIT_GO, **options)
    folder = SweepFolder(sweep.folder).submission(0)
    until(folder.marker(0, 0).exists)
    Path("frozen_doubler.py").unlink()
    for path in (folder.input(0), folder.function, folder.code):
        path.write_bytes(UNKNOWN + path.read_bytes() + UNKNOWN)
    folder.outcomes(0, 0, 0).write_bytes(UNKNOWN)
    settings = json.loads(folder.runner_settings.read_text())
    records.publish_json(folder.runner_settings, {**settings, "novelty": 1})
    Path("go").touch()
    # The files are read directly, since this test is about the node's side alone.
    assert until(lambda: (marker := Marker.read(folder.marker(0, 1))) and marker.ending) is Ending.DONE
    (value,) = records.read_all(folder.outcomes(0, 1, 0), events.DONE)
    assert pickle.loads(value.read()) == 42


@pytest.mark.parametrize(
    ("lines", "ending"),
    [
        ("exit 1 retry 9\nexit 1 novel 9\n", Ending.STOPPED),
        ("exit 1 novel 9\nexit 1 failed 9\n", Ending.FAILED),
    ],
)
def test_an_unknown_ending_leaves_the_verdict_to_the_scheduler(lines, ending):
    Path("marker").write_text(f"start 7_0\n{lines}")
    assert Marker.read(Path("marker")) == Marker("7_0", 1, ending, 9)


def test_only_a_cancel_note_cancels(tmp_path):
    folder = SubmissionFolder(tmp_path)
    folder.notes.mkdir()
    records.append(folder.notes_of("a"), [UNKNOWN, *records.encode(events.CANCEL, tasks=[2], novelty=1)])
    records.append(folder.notes_of("b"), records.encode(events.CANCEL, tasks=[3]))
    assert NotedTasks(folder, "cancel").tasks == {2, 3}
