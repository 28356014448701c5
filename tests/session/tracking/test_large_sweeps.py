"""What a large sweep costs the file server and the client, in counts."""

import os
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, only_file, open_gate, run_script, until

import picklesubmit as ps
from picklesubmit.picklerunner.format import events, records
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.picklerunner.format.protocol import FINISHED, Ending, Marker
from picklesubmit.session.store.read_schedule import ReadSchedule

# It waits for two seconds, and on until it has opened or listed so many paths in the sweep's folder.
# It prints how long that took, and the paths.
WATCHER = """
    import contextlib, sys, time, picklesubmit as ps
    sweep, opened = ps.load(sys.argv[1]), []
    sweep.status()
    def note(event, args):
        if event in ("open", "os.listdir") and str(args[0]).startswith(str(sweep.folder)):
            opened.append(args[0])
    sys.addaudithook(note)
    began = time.monotonic()
    while len(opened) < int(sys.argv[2]):
        with contextlib.suppress(TimeoutError):
            sweep.wait(2, progress=False)
    print(time.monotonic() - began, *opened)
"""


def talk(n):
    print(n)
    return 1 / 0 if n % 700 == 699 else n


@pytest.fixture
def large(local, monkeypatch):
    monkeypatch.setattr("picklesubmit.session.store.attempt_log.MOST_TASKS_KEPT_WHOLE", 2000)
    sweep = local(talk, range(2100), workers=2).wait(PATIENCE)
    until(lambda: len(list(sweep.folder.glob("*/0/claims/tally.*.*.*"))) == 2)
    return sweep


def test_tasks_in_spans_have_all_that_others_have(large, monkeypatch):
    read, read_one = [], records.RecordReader._read_one
    monkeypatch.setattr(records.RecordReader, "_read_one", lambda *args: read.append(1) or read_one(*args))
    loaded = ps.load(large.folder)
    assert loaded.status() == {"done": 2097, "failed": 3}
    assert len(read) < 2 * 2100 * 0.7
    for sweep in (large, loaded):
        table = sweep.to_dict()
        assert table["result"] == [None if n % 700 == 699 else n for n in range(2100)]
        assert (set(table["attempts"]), None in table["seconds"]) == ({1}, False)
        assert [task.stdout() for task in sweep] == [f"{n}\n" for n in range(2100)]
    assert loaded.retry(lambda n: -n, only=[100, 699]).results(PATIENCE, True)[99:101] == [99, -100]


def test_damage_inside_a_span_costs_one_task(large):
    path = max(large.folder.glob("*/0/attempts/*.rec"), key=os.path.getsize)
    stored = records.read_all(path)
    task = next(each for each in stored if each.event == events.SUMMARY).facts["tasks"][5]
    value = next(each for each in stored if (each.event, each.number) == (events.DONE, task))
    with path.open("r+b") as file:
        file.seek(value.payload_offset)
        file.write(b"?")
    for sweep in (ps.load(large.folder), large):
        assert isinstance(sweep[task].exception(PATIENCE), ps.TaskLost)
    assert ps.load(large.folder).status() == {"done": 2096, "failed": 4}


def test_watching_many_elements_opens_few_files_and_sees_an_end_at_once(slurm, monkeypatch):
    """The cluster cannot run so many, so they are held, and the files of running elements are put there."""
    sweep = ps.submit_array(abs, range(300), hold=True)
    folder = SweepFolder(sweep.folder).submission(0)
    for element in range(300):
        Marker(f"{sweep.job_ids[0]}_{element}").write(folder.marker(element, 0))
        records.append(folder.outcomes(element, 0, 0), records.encode(events.START, element, time=0, host=""))
    seconds, *opened = run_script(WATCHER, sweep.folder, 50).split()
    assert len(opened) <= 100 * float(seconds)
    sweep.status()
    # Its clock stands still, so the element's turn never comes.
    monkeypatch.setattr(
        "picklesubmit.session.store.read_schedule.time", type("Clock", (), {"monotonic": lambda: 0})
    )
    records.append(folder.outcomes(299, 0, 0), [*records.encode(events.DONE, 299, [b"N."], time=0), FINISHED])
    Marker(f"{sweep.job_ids[0]}_299", 0, Ending.DONE).write(folder.marker(299, 0))
    folder.end_flag(299, 0).touch()
    until(lambda: sweep.status()["done"] == 1)


def test_a_client_notes_a_job_once_however_often_the_queue_lists_it(slurm):
    sweep = ps.submit_array(abs, range(3), hold=True)
    for client in (sweep, ps.load(sweep.folder)):
        with pytest.raises(TimeoutError):
            client.wait(1.5)
    notes = SweepFolder(sweep.folder).submission(0).notes.glob("*.rec")
    in_each_file = {sum(record.event == events.JOB for record in records.read_all(path)) for path in notes}
    assert in_each_file == {1}


def test_submissions_that_have_succeeded_are_not_looked_at(local):
    sweep = local(abs, [1]).wait(PATIENCE)
    sweep.extend(time.sleep, [99])
    _, *opened = run_script(WATCHER, sweep.folder, 1).split()
    looked_at = {Path(path).relative_to(sweep.folder).parts[:2] for path in opened}
    assert looked_at == {("submissions",), ("submissions", "1")}


def test_a_packer_beside_a_long_task_opens_next_to_nothing(local):
    Path("sitecustomize.py").write_text(
        "import os, sys\n"
        "pid, log = os.getpid(), os.open('opens', os.O_WRONLY | os.O_APPEND | os.O_CREAT)\n"
        "def note(event, _): event in ('open', 'os.listdir') and os.getpid() == pid and os.write(log, b'.')\n"
        "sys.addaudithook(note)\n"
    )
    sweep = local(gated, ["long"], workers=1, tasks_at_once=2, environment={"PYTHONPATH": os.getcwd()})
    has_started("long")
    until(only_file(sweep, "claims").joinpath("drained").exists)
    time.sleep(0.5)  # The packer lists the notes once more, since the first task has added one.
    before = os.path.getsize("opens")
    time.sleep(3)
    assert (before > 0, os.path.getsize("opens") - before <= 1) == (True, True)
    open_gate()


def test_a_read_schedule_keeps_to_its_rate_and_forgets_no_member(monkeypatch):
    clock = iter(n / 10 for n in range(1000))
    monkeypatch.setattr(
        "picklesubmit.session.store.read_schedule.time", type("Clock", (), {"monotonic": clock.__next__})
    )
    schedule = ReadSchedule(few=2, opens_a_second=20)
    for member in range(50):
        schedule.add(member)
    read = [member for _ in range(50) for member in schedule.due(lambda _: 2)]
    assert (read[:50], len(read) <= 51) == (list(range(50)), True)
