"""Tasks among a task's arguments: it waits for just those, and their failure costs no other task."""

import dataclasses
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import PATIENCE, cli, gated, has_started, is_there, open_gate, run_script, unattended, until

import picklesubmit as ps

EXAMPLE = Path(__file__).parents[3] / "examples" / "stages.py"
LONE_OR_PACKED = [{}, {"workers": 2}]


def flaky(name):
    """A name in capitals fails at its first attempt."""
    gated(name)
    return name if name.islower() or ps.context().attempt else 1 / 0


def follow(earlier):
    """It would raise if it had to wait."""
    Path(f"followed-{earlier.index}").touch()
    return earlier.result(0) * 2


def merge(tasks):
    return [task.result(0) for task in tasks if task.state == "done"]


def test_a_follower_starts_while_the_rest_of_the_earlier_stage_runs(submit):
    first = submit(gated, ["a", "b"])
    later = submit(follow, first)
    open_gate("a")
    until(lambda: is_there("followed-0"))  # Nothing looks at the sweeps meanwhile.
    assert (later[0].result(PATIENCE), later[1].state, later[1].attempts) == ("aa", "pending", 0)
    open_gate()
    assert later.results(PATIENCE) == ["aa", "bb"]


@pytest.mark.parametrize("first_packing", LONE_OR_PACKED, ids=["lone", "packed"])
@pytest.mark.parametrize("later_packing", LONE_OR_PACKED, ids=["lone", "packed"])
def test_a_failure_costs_only_its_followers_and_retries_fill_the_gaps(submit, first_packing, later_packing):
    first = submit(flaky, ["a", "B", "c", "D"], name="first", **first_packing)
    later = submit(follow, first, name="later", **later_packing)
    merged = submit(merge, [list(later)], allow_failed=True)
    open_gate()
    assert merged.results(PATIENCE) == [["aa", "cc"]]
    assert later.to_dict()["attempts"] == [1, 0, 1, 0]
    with pytest.raises(ps.TaskCancelled, match="no result: Task 3 of sweep 'first' has failed"):
        later[3].result(0)
    assert [group.indices for group in later.failures()] == [[1, 3]]
    os.remove("gate")
    for sweep in (first, later, merged):
        sweep.retry()
    assert (later.status(), merged.status()) == ({"done": 2, "pending": 2}, {"pending": 1})
    open_gate()
    assert merged.results(PATIENCE) == [["aa", "BB", "cc", "DD"]]
    assert merged.retry()[0].attempts == 2


def test_a_failure_cancels_a_follower_whose_other_input_still_runs(submit):
    first = submit(flaky, ["A", "b"], name="first")
    later = submit(merge, [list(first)])
    open_gate("A")
    with pytest.raises(ps.TaskCancelled, match="Task 0 of sweep 'first' has failed"):
        later.results(PATIENCE)
    assert not first[1].done()


def test_an_input_that_is_cancelled_while_pending_cancels_its_follower(slurm):
    first = ps.submit_array(str, [1, 2], name="first", hold=True)
    later = ps.submit_array(follow, first)
    assert later[0].reason == "not queued yet: it waits for the tasks among its arguments"
    slurm.run("scancel", first[0].job_id)
    slurm.run("scontrol", "release", first[1].job_id)
    (error, value), _ = unattended(slurm, later)
    assert ("Task 0 of sweep 'first' was cancelled" in str(error), value) == (True, "22")


def test_inputs_that_have_ended_need_one_array_and_leave_no_keeper(slurm):
    first = ps.submit_array(lambda n: 1 // (n % 2), range(5), workers=1).wait(PATIENCE)
    later = ps.submit_array(follow, first).wait(PATIENCE)
    assert (later.status(), len(later.job_ids)) == ({"done": 2, "cancelled": 3}, 1)
    assert ps.load(later.folder).status() == {"done": 2, "cancelled": 3}
    assert later.retry().status() == {"done": 2, "cancelled": 3}
    assert later.retry(lambda task: task.state, allow_failed=True).results(PATIENCE)[::2] == ["failed"] * 3
    until(lambda: not slurm.live_jobs())


def test_waiting_followers_cost_one_sbatch_and_hold_no_place(slurm, wrap):
    first = ps.submit_array(str, range(300), hold=True)
    wrap("sbatch", 'echo >> "$CALLS"; exec "$REAL" "$@"'.replace("$CALLS", os.path.abspath("calls")))
    before = len(slurm.live_jobs())
    later = ps.submit_array(follow, first)
    assert (Path("calls").read_text(), len(slurm.live_jobs()) - before) == ("\n", 1)
    later.cancel()
    until(lambda: len(slurm.live_jobs()) == before)


def test_a_follower_waits_for_what_its_input_saves_at_exit(submit):
    def save_late():
        import atexit

        atexit.register(lambda: (time.sleep(1.5), Path("saved").write_text("whole")))

    first = submit(save_late, [()])
    assert submit(lambda _: Path("saved").read_text(), first).results(PATIENCE) == ["whole"]


def test_tasks_are_found_anywhere_in_the_arguments(local):
    @dataclasses.dataclass
    class Plan:
        parts: dict

    first = local(gated, ["a"])
    cycle = [Plan({"inner": ({first[0]},)})]
    cycle.append(cycle)
    later = local(lambda plans: merge(plans[0].parts["inner"][0]), [{"plans": cycle}])
    witness = local(abs, [-1])
    assert (witness.results(PATIENCE), later[0].attempts) == ([1], 0)
    open_gate()
    assert later.results(PATIENCE) == [["a"]]


def test_tasks_are_found_through_shared_cycles_and_in_a_partial(local):
    first = local(gated, ["a"])
    experiment = SimpleNamespace(task=first[0])
    experiment.runs = [SimpleNamespace(experiment=experiment) for _ in range(3)]
    through_cycle = local(lambda run: run.experiment.task.result(0), experiment.runs)
    bound = local(functools.partial(follow, first[0]), [()])
    assert local(abs, [-1]).results(PATIENCE) == [1]
    assert through_cycle.status() + bound.status() == {"pending": 4}
    open_gate()
    assert through_cycle.results(PATIENCE) + bound.results(PATIENCE) == ["a", "a", "a", "aa"]


def test_retrying_each_stage_in_order_reaches_the_last(local):
    open_gate()
    first = local(flaky, ["a", "B"])
    merged = local(merge, [list(first)], allow_failed=True)
    last = local(follow, merged)
    assert last.results(PATIENCE) == [["a", "a"]]
    assert [sweep.retry() for sweep in (first, merged, last)][-1].results(PATIENCE) == [["a", "B"] * 2]


def test_a_resume_stops_the_followers_of_what_it_replaces(submit):
    def read(name):
        return gated(Path(name).read_text())

    def write(tasks):
        with open("merges", "a") as file:
            print(merge(tasks), file=file)
        gated(f"merge-{''.join(merge(tasks))}")

    def stages(text):
        Path("data").write_text(text)
        first = submit(read, ["data"], name="first", resume=True)
        return submit(write, [list(first)], name="merge", resume=True, allow_failed=True)

    waiting = stages("a")[0]
    has_started("a")
    running = stages("bb")[0]
    open_gate("bb")
    has_started("merge-bb")
    last = stages("ccc")
    assert (waiting.state, running.state) == ("cancelled", "cancelled")
    open_gate()
    assert (last.results(PATIENCE), Path("merges").read_text()) == ([None], "['bb']\n['ccc']\n")


def test_a_copied_stage_follows_the_copy_of_its_earlier_stage(local):
    first = local(lambda n: 1 / n, [0], name="first", folder="mine")
    local(follow, first, name="later", folder="mine").wait(PATIENCE)
    shutil.copytree("mine", "theirs", symlinks=True)
    ps.load("first", folder="theirs").retry(lambda n: "copy")
    copy = ps.load("later", folder="theirs").retry()
    assert (copy.results(PATIENCE), copy[0].args[0].result(0)) == (["copycopy"], "copy")
    assert ps.load("later", folder="mine")[0].args[0].state == "failed"


def test_followers_in_the_same_sweep_and_a_fed_and_pruned_stage(slurm):
    def train(n):
        ps.context().report(loss=n)
        return n

    first = ps.submit_array(train, range(18), max_queued=9, prune=ps.ASHA("loss"))
    later = ps.submit_array(follow, first[:6], max_queued=3)
    later.extend(follow, [later[5]])
    assert unattended(slurm, later)[0] == [0, 2, 4, 6, 8, 10, 20]


def test_a_follower_waits_for_an_input_that_goes_again_with_more_memory(slurm):
    def hungry():
        if os.environ["SLURM_MEM_PER_NODE"] == "150":
            hog = b"x" * (220 << 20)
            time.sleep(100)
            return len(hog)
        return 1

    first = ps.submit_array(hungry, [()], mem="150M", max_mem="600M")
    assert unattended(slurm, ps.submit_array(follow, first))[0] == [2]


@pytest.mark.parametrize("options", [*LONE_OR_PACKED, {"max_queued": 1}], ids=["lone", "packed", "fed"])
def test_allow_failed_waits_for_a_whole_sweep_however_it_ends(submit, options):
    first = submit(flaky, ["A", "b"], **options)
    open_gate("A")
    until(first[0].done)
    later = submit(merge, [(first,)], dependency=first, allow_failed=True)
    open_gate()
    assert later.results(PATIENCE) == [["b"]]


def test_a_follower_may_depend_on_another_sweep_too(submit):
    first, other = submit(gated, ["a"]), submit(gated, ["b"])
    later = submit(lambda task: [task.result(0), *other.results(0)], first, dependency=other)
    open_gate("a")
    first.wait(PATIENCE)
    assert submit(follow, first).results(PATIENCE) == ["aa"]
    assert later[0].attempts == 0
    open_gate()
    assert later.results(PATIENCE) == [["a", "b"]]


def test_deleting_the_earlier_sweep_cancels_its_followers(submit):
    first = submit(gated, ["a"])
    later = submit(follow, first, allow_failed=True)
    has_started("a")
    first.delete()
    with pytest.raises(ps.TaskCancelled, match="needs an input that has no result"):
        later.results(PATIENCE)


def test_what_cannot_wait_for_an_input_is_refused(slurm):
    here, queued = ps.submit_array(gated, ["a"], backend="local"), ps.submit_array(abs, [1], hold=True)
    for refused, words in [
        (lambda: ps.submit_array(follow, here), "runs elsewhere"),
        (lambda: ps.to_array_batch_script("out", follow, queued), "queued by hand"),
        (lambda: ps.submit_group({"one": ps.role(follow, queued[0])}), "not a group"),
    ]:
        with pytest.raises(ps.OptionError, match=words):
            refused()
    assert len(ps.sweeps()) == 2


def test_stages_run_over_ssh_with_no_client(ssh, slurm):
    first = ps.submit_array(lambda n: time.sleep(2) or 6 // n, [0, 3], name="first", **ssh.options)
    later = ps.submit_array(lambda task: task.result(0) + 1, first, **ssh.options)
    (error, value), _ = unattended(slurm, later)
    assert ("Task 0 of sweep 'first' has failed" in str(error), value) == (True, 3)


def test_a_follower_reads_only_its_own_inputs_files(local):
    def count_opens(earlier):
        opened = []
        sys.addaudithook(lambda event, args: opened.append(args[0]) if event == "open" else None)
        earlier.result(0)
        return {os.path.basename(path).split(".")[0] for path in map(str, opened) if "/attempts/" in path}

    first = local(abs, range(3)).wait(PATIENCE)
    assert local(count_opens, [first[1]]).results(PATIENCE) == [{"1"}]


def test_the_table_has_the_inputs_arguments_after_they_are_deleted(local):
    @dataclasses.dataclass
    class Config:
        depth: int

    data = os.urandom(2 << 20)
    items = [
        {"lr": lr, "config": Config(depth), "shape": (8, 8), "data": data}
        for depth, lr in enumerate([0.5, 2])
    ]
    first = local(lambda **_: None, items, workers=1)
    second = local(lambda earlier, lr: {"shape": 1}, [(task, 9) for task in first], name="second")
    third = local(lambda a, b: None, [(second[0], first[1])]).wait(PATIENCE)
    first.delete()
    table = ps.load("second").to_dict()
    assert list(table)[:6] == ["earlier", "lr", "input.lr", "config.depth", "input.shape", "shape"]
    assert [table[name] for name in list(table)[1:6]] == [[9, 9], [0.5, 2], [0, 1], [(8, 8)] * 2, [1, 1]]
    assert [third.to_dict()[name] for name in ("a.lr", "a.config.depth", "b.lr")] == [[9], [0], [2]]
    assert cli("tasks", "second").splitlines()[0].split()[-2:] == ["lr", "depth"]
    assert sum(path.stat().st_size for path in second.folder.rglob("inherited.rec")) < 2000


def test_a_copy_with_its_earlier_stage_is_whole_without_slurm(slurm, tmp_path):
    os.mkdir("mine")
    first = ps.submit_array(lambda n: 6 // n, [0, 2], name="first", folder="mine")
    ps.submit_array(follow, first, name="later", folder="mine").wait(PATIENCE)
    until(lambda: not slurm.live_jobs())
    hours = ps.load("later", folder="mine").usage().cpu_hours
    shutil.copytree("mine", "theirs", copy_function=shutil.copyfile, symlinks=True)
    shutil.rmtree("mine")
    source = """
        import os, picklesubmit as ps
        os.environ["PATH"] = "/nowhere"
        table = (sweep := ps.load("later", folder="theirs")).to_dict()
        print(table["n"], table["result"], table["state"], table["earlier"][1].result(0), end=" ")
        print(sweep.usage().cpu_hours)
    """
    assert run_script(source).strip() == f"[0, 2] [None, 6] ['cancelled', 'done'] 3 {hours}"


@pytest.mark.one_release
def test_the_example_merges_the_rest_and_redoes_only_what_changed(custom_slurm):
    slurm = custom_slurm(accounting=True)

    def submit_and_leave():
        subprocess.run([sys.executable, "-c", "import stages; stages.submit()"], check=True)
        until(lambda: not slurm.live_jobs(), timeout=240)
        return [row["town"] for row in ps.load("merge")[0].result(0)]

    def write(name, contacts):
        Path(f"towns/{name}.json").write_text(json.dumps({"people": 500, "contacts": contacts}))

    shutil.copy(EXAMPLE, ".")
    os.mkdir("towns")
    for name, contacts in {"a": 3, "b": "many", "c": 5}.items():
        write(name, contacts)
    assert (submit_and_leave(), Path("peaks.png").exists()) == (["a", "c"], True)

    write("b", 4)
    for name in ("simulate", "analyse", "merge"):
        cli("retry", name)
    assert [row["town"] for row in ps.load("merge")[0].result(240)] == ["a", "b", "c"]

    write("c", 6)
    assert submit_and_leave() == ["a", "b", "c"]
    assert [[task.id for task in ps.load(name)] for name in ("simulate", "analyse")] == [[0, 1, 3]] * 2
    assert submit_and_leave() == ["a", "b", "c"]
    assert [task.id for task in ps.load("merge")] == [1]
