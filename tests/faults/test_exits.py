"""Which exits of a task are a success."""

import os
import signal
import sys

import pytest
from helpers import PATIENCE

import picklesubmit as ps


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_exit_with_zero_is_the_value_none(submit, ranks):
    (task,) = submit(sys.exit, [0], retries=2, ntasks=ranks)
    assert (task.rank_results(PATIENCE), task.attempts, task.debug()) == ([None] * ranks, 1, None)


def test_only_the_tasks_own_exit_at_its_end_counts(local):
    class ExitsOnLoading:
        def __reduce__(self):
            return sys.exit, (0,)

    def forks():
        if not os.fork():
            sys.exit(0)
        os.wait()
        return "parent"

    def interrupted(handler):
        signal.signal(signal.SIGUSR1, handler)
        signal.raise_signal(signal.SIGUSR1)

    good = [sys.exit, lambda: sys.exit(False), forks]
    bad = [
        lambda: sys.exit(""),
        lambda: sys.exit(256),
        ExitsOnLoading(),
        lambda: interrupted(lambda number, frame: sys.exit(0)),
        lambda: interrupted(lambda *_: sys.exit()),
    ]
    sweep = local(lambda main: main(), good + bad, workers=1)
    outcomes = sweep.results(PATIENCE, return_exceptions=True)
    assert outcomes[:3] == [None, None, "parent"]
    assert [type(error) for error in outcomes[3:]] == [ps.TaskCrashed] * len(bad)
    with pytest.raises(SystemExit, match="256"):
        sweep[4].debug()
