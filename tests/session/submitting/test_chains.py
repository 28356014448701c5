"""dependency= with a sweep: never pending for ever, and never started after a failure."""

import os
import re
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, open_gate, starts, until

import picklesubmit as ps


def flaky(name):
    """A name in capitals fails at its first attempt."""
    gated(name)
    return name if name.islower() or ps.context().attempt else 1 / 0


def assert_never_runs(sweep, because_of):
    reason = f"before it started, by someone or because dependency='{because_of.folder.name}' could no longer"
    with pytest.raises(ps.TaskCancelled, match=re.escape(reason)):
        sweep.results(PATIENCE)
    assert starts("later") == []


def test_it_starts_once_every_task_has_succeeded(submit):
    first, other = submit(gated, ["a"]), submit(gated, ["b"])
    later = submit(lambda: first.results(0) + other.results(0), [()], dependency=[first, other])
    # It is behind in the queue, so by its end `later` has had its chance to start too early.
    witness = submit(abs, [-1], dependency=first)
    open_gate("a")
    assert witness.results(PATIENCE) == [1]
    assert later[0].state == "pending"
    open_gate()
    assert later.results(PATIENCE) == [["a", "b"]]


def test_a_failure_cancels_it_and_retrying_both_mends_the_chain(submit):
    first = submit(flaky, ["a", "B"], name="first")
    later = submit(gated, ["later"], dependency=first)
    open_gate()
    assert_never_runs(later, because_of=first)
    first.wait(PATIENCE)
    for refused in (later.retry, lambda: submit(abs, [1], dependency=first)):
        with pytest.raises(ps.OptionError, match="never be met: Task 1 of sweep 'first' is failed"):
            refused()
    first.retry()
    assert later.retry().results(PATIENCE) == ["later"]


def test_a_cancelled_packed_task_is_a_failure_too(submit):
    first = submit(gated, ["a", "b"], workers=1)
    later = submit(gated, ["later"], dependency=first)
    has_started("a")
    first[1].cancel()
    time.sleep(1)  # The packer reads the notes four times a second.
    open_gate()
    assert_never_runs(later, because_of=first)


def test_a_sweep_that_slurm_has_forgotten_leaves_no_condition(slurm):
    first = ps.submit_array(abs, [1]).wait(PATIENCE)
    later = ps.submit_array(abs, [-1], dependency=first)
    assert (later.results(PATIENCE), "--dependency" in later.script) == ([1], False)


@pytest.mark.parametrize("retried", [False, True], ids=["whole array", "array with a retried task"])
def test_a_pending_element_that_is_cancelled_from_a_shell_is_a_failure(slurm, retried):
    ps.settings.grace = 2
    open_gate("X")
    first = ps.submit_array(flaky, ["X" if retried else "x", "a", "b", "c"], array_parallelism=1)
    open_gate("x")
    first[0].exception(PATIENCE)
    later = ps.submit_array(gated, ["later"], dependency=first.retry())
    slurm.run("scancel", first[2].job_id)
    open_gate()
    assert_never_runs(later, because_of=first)


def test_a_failure_that_was_retried_does_not_count(slurm):
    open_gate("A")
    first = ps.submit_array(flaky, ["A", "b"])
    first[0].exception(PATIENCE)
    later = ps.submit_array(gated, ["later"], dependency=first.retry())
    until(lambda: later[0].reason == "Dependency")
    open_gate()
    assert later.results(PATIENCE) == ["later"]


def test_every_array_of_a_long_sweep_is_waited_for(custom_slurm):
    custom_slurm(MaxArraySize=2)
    first = ps.submit_array(flaky, ["a", "b", "C"])
    later = ps.submit_array(gated, ["later"], dependency=first)
    open_gate()
    assert len(first.job_ids) == 2
    assert_never_runs(later, because_of=first)


def test_what_slurm_cannot_follow_is_refused(slurm, local):
    ps.to_array_batch_script("dest", abs, [1])
    for sweep, words in ((ps.load("dest"), "has not been queued"), (local(gated, ["a"]), "runs elsewhere")):
        with pytest.raises(ps.OptionError, match=words):
            ps.submit_array(abs, [1], dependency=sweep, folder="later")
    assert (slurm.live_jobs(), Path("later").exists()) == ([], False)
    assert ps.submit_array(os.getcwd, [()], dependency=sweep, dry_run=True).results(PATIENCE) == [os.getcwd()]
