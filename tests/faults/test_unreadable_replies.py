"""What cannot be read is no answer, and a cancellation does not depend on what we believe."""

import pytest
from helpers import GARBLE_ROWS, PATIENCE, gated, has_started, open_gate, starts, until

import picklesubmit as ps

HEADER_ONLY = '"$REAL" "$@" | head -n 1'


@pytest.mark.parametrize(
    "fault",
    [
        GARBLE_ROWS,
        '"$REAL" "$@" | sed "/^[0-9]/s/^/job /"',
        '"$REAL" "$@" | cut -d "|" -f 1,2,5',
        '"$REAL" "$@" | sed -E "/^[0-9]/s/(picklesubmit:..).*/\\1/"',
    ],
    ids=["separator", "prefix", "columns", "cut short"],
)
def test_rows_that_cannot_be_read_are_not_an_empty_queue(slurm, wrap, fault):
    ps.settings.grace = 0
    sweep = ps.submit_array(gated, ["a", "b"], array_parallelism=1)
    has_started("a")
    sample = rf"squeue prints rows that picklesubmit cannot read, such as '(job )?{sweep.job_ids[0]}[;|]"
    wrap("squeue", fault)
    with pytest.warns(ps.PickleSubmitWarning, match=sample), pytest.raises(TimeoutError):
        sweep.wait(6)
    assert sweep.retry().status() == {"running": 1, "pending": 1}
    sweep[1].cancel()
    assert slurm.live_jobs() == [sweep[0].job_id]
    open_gate()
    assert (sweep[0].result(PATIENCE), len(starts("a"))) == ("a", 1)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(HEADER_ONLY, "squeue leaves out job"), (f"{HEADER_ONLY}; echo Socket timed out >&2", "squeue: Socket")],
    ids=["silent", "with an error"],
)
def test_a_header_alone_is_not_an_empty_queue(slurm, wrap, fault, words):
    ps.settings.grace = 0
    sweep = ps.submit_array(gated, ["a"])
    slurm.await_record(sweep.job_ids[0], "RUNNING")
    wrap("squeue", fault)
    with pytest.warns(ps.PickleSubmitWarning, match=words), pytest.raises(TimeoutError):
        sweep.wait(6)


def test_a_job_is_known_by_its_log_where_a_site_replaces_its_comment_and_script(slurm, wrap):
    wrap("sbatch", 'cp "${@: -2:1}" copy.sh; exec "$REAL" "${@:1:$#-2}" --comment=billing copy.sh "${!#}"')
    sweep = ps.submit_array(abs, [1], hold=True)
    assert sweep[0].reason == "JobHeldUser"
    sweep.cancel()
    assert slurm.live_jobs() == []


def test_a_sites_chatter_does_not_hide_an_end(slurm, wrap):
    sweep = ps.submit_array(abs, [1, 2], hold=True)
    wrap("squeue", f'"$REAL" "$@"; echo "{sweep.job_ids[0]} days until maintenance"')
    slurm.run("scancel", sweep[0].job_id)
    assert isinstance(sweep[0].exception(PATIENCE), ps.TaskCancelled)


def test_accounting_that_cannot_be_read_is_named(slurm, wrap):
    ps.settings.grace = 0
    sweep = ps.submit_array(abs, [1], hold=True)
    slurm.run("scancel", array := sweep.job_ids[0])
    slurm.await_record(array, "CANCELLED")
    wrap("sacct", GARBLE_ROWS)
    wrap("squeue", HEADER_ONLY)
    with pytest.warns(ps.PickleSubmitWarning, match="sacct prints rows.*;CANCELLED"):
        assert isinstance(sweep[0].exception(PATIENCE), ps.TaskLost)


def test_a_job_that_sbatch_did_not_name_is_not_called_absent_on_rows_that_cannot_be_read(slurm, wrap):
    ps.settings.command_timeout = 2
    wrap("sbatch", '"$REAL" "$@" >/dev/null')
    wrap("squeue", GARBLE_ROWS)
    with pytest.raises(ps.SubmitError, match="squeue prints rows.*Do not submit again"):
        ps.submit_array(abs, [-1], hold=True)
    assert (len(slurm.live_jobs()), len(ps.sweeps())) == (1, 1)


@pytest.mark.parametrize("action", ["cancel", "retry"])
def test_a_job_that_is_wrongly_thought_lost_is_ended_all_the_same(slurm, wrap, action):
    ps.settings.grace = 0
    sweep = ps.submit_array(gated, ["a"])
    has_started("a")
    job = sweep[0].job_id
    wrap("squeue", HEADER_ONLY)
    wrap("sacct", HEADER_ONLY)
    assert isinstance(sweep[0].exception(PATIENCE), ps.TaskLost)
    getattr(sweep, action)()
    until(lambda: job not in slurm.live_jobs(), timeout=30)


def test_a_refused_scancel_is_an_error_and_changes_nothing(slurm, wrap):
    sweep = ps.submit_array(abs, [1], hold=True)
    wrap("scancel", "echo 'Access denied' >&2; exit 1")
    with pytest.raises(ps.PickleSubmitError, match="Could not cancel: Access denied"):
        sweep.cancel()
    assert sweep.status() == {"pending": 1}
