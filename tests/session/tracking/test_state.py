import pytest

from picklesubmit.picklerunner.format.protocol import Ending, Marker
from picklesubmit.session.state import ABSENT, DROPPED, ElementStatus, Evidence, decide

STARTED = Marker("7_0")


def ended(ending, status=1, written=100):
    return Marker("7_0", status, Ending(ending), written)


def slurm(state, job="7_0", **more):
    return ElementStatus(state, job, **more)


TABLE = [
    # Only a stored value proves success, and it outranks everything.
    ("done", {"stored": True, "status": slurm("CANCELLED"), "marker": ended("stopped")}),
    ("running", {"status": slurm("COMPLETED"), "marker": ended("done", 0)}),
    ("failed LOST", {"status": slurm("COMPLETED"), "marker": ended("done", 0), "overdue": True}),
    ("failed DAMAGED", {"marker": ended("done", 0), "damaged": True}),
    # Silence and unknown words prove nothing.
    ("pending", {"overdue": True}),
    ("running", {"marker": STARTED, "overdue": True}),
    ("running", {"marker": STARTED, "status": slurm("HIBERNATING"), "overdue": True}),
    ("running", {"marker": STARTED, "status": slurm("SUSPENDED")}),
    ("running", {"status": slurm("RUNNING")}),
    ("pending not submitted", {"submitted": False}),
    ("pending Priority", {"status": slurm("PENDING", reason="Priority")}),
    # Our own files need no scheduler.
    ("failed OWN", {"marker": ended("failed"), "raised": True}),
    ("failed OWN", {"marker": ended("failed", 139)}),
    ("failed SETUP", {"marker": ended("failed", 78, 0)}),
    ("failed FOLDER_UNUSABLE", {"marker": ended("failed", 73, 0)}),
    ("failed OUT_OF_REQUEUES", {"marker": ended("out-of-requeues", 42)}),
    ("failed REQUEUE_REFUSED", {"marker": ended("requeue-refused", 42)}),
    ("failed OUT_OF_MEMORY", {"marker": ended("failed", 125), "logged_state": "OUT_OF_MEMORY"}),
    ("running", {"marker": ended("failed"), "caught_up": False}),
    # No failure is final while another attempt may come.
    ("running", {"marker": STARTED, "raised": True}),
    ("pending", {"marker": ended("retry"), "raised": True}),
    ("pending", {"marker": ended("requeue", 42), "status": slurm("COMPLETING")}),
    ("pending", {"marker": ended("failed"), "status": slurm("PENDING")}),
    ("running", {"marker": ended("failed"), "status": slurm("RUNNING", "8_0")}),
    # TERM and KILL are provisional.
    ("running provisional", {"marker": ended("failed", 137)}),
    ("running provisional", {"marker": ended("stopped", 1), "raised": True, "status": slurm("COMPLETING")}),
    ("pending", {"marker": ended("stopped", 143), "status": slurm("PENDING"), "logged_state": "PREEMPTED"}),
    ("failed OWN", {"marker": ended("failed", 137), "status": slurm("FAILED")}),
    ("failed TIME_LIMIT", {"marker": ended("stopped", 1), "raised": True, "status": slurm("TIMEOUT")}),
    ("failed PREEMPTED", {"marker": STARTED, "status": slurm("PREEMPTED")}),
    ("failed NODE_FAILURE", {"marker": STARTED, "status": slurm("NODE_FAIL")}),
    ("failed DEADLINE", {"status": slurm("DEADLINE")}),
    ("cancelled CANCELLED", {"status": slurm("CANCELLED")}),
    (
        "failed OUT_OF_MEMORY",
        {"marker": STARTED, "status": slurm("CANCELLED"), "logged_state": "OUT_OF_MEMORY"},
    ),
    # Slurm has forgotten.
    ("failed TIME_LIMIT", {"marker": STARTED, "status": slurm(ABSENT), "logged_state": "TIMEOUT"}),
    ("cancelled CANCELLED", {"status": slurm(DROPPED)}),
    ("running", {"marker": STARTED, "status": slurm(DROPPED)}),
    ("failed LOST", {"status": slurm(ABSENT), "overdue": True}),
    (
        "failed NODE_FAILURE",
        {"marker": ended("stopped", 0), "status": slurm(ABSENT), "logged_state": "NODE_FAIL"},
    ),
    # The batch script could not start, or was killed.
    ("failed FOLDER_UNUSABLE", {"status": slurm("FAILED", exit_code="0:53")}),
    ("failed SCRIPT_KILLED", {"marker": STARTED, "status": slurm("FAILED", exit_code="0:9")}),
]


@pytest.mark.parametrize(("expected", "evidence"), TABLE)
def test_the_verdict(expected, evidence):
    state, cause, reason, provisional = decide(Evidence(**evidence))
    assert (
        " ".join(filter(None, [state, cause and cause.name, reason, provisional and "provisional"]))
        == expected
    )
