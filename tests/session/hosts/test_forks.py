"""A fork by another thread must hang neither the parent nor the child."""

import concurrent.futures
import gc
import multiprocessing
import os
import subprocess
import threading
import time

import pytest

from picklesubmit.picklerunner.system import gc_control
from picklesubmit.session.hosts import commands
from picklesubmit.session.hosts.connection import connection_for
from picklesubmit.session.scheduler import queue
from picklesubmit.session.scheduler.controller import Controller

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def test_a_child_that_is_forked_while_a_command_starts_keeps_none_of_its_pipes_open(monkeypatch):
    has_pipes = threading.Event()

    def slowly(*arguments, start=subprocess.Popen._execute_child):
        has_pipes.set()
        time.sleep(0.3)
        start(*arguments)

    monkeypatch.setattr(subprocess.Popen, "_execute_child", slowly)
    child = FORK.Process(target=time.sleep, args=[60], daemon=True)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        # More input than a pipe holds, so that it would still be under way at the fork.
        reply = threads.submit(commands.run, ["wc", "-c"], os.environ, stdin="x" * 10**6, timeout=10)
        has_pipes.wait()
        child.start()
        try:
            assert reply.result() == (0, "1000000\n", "")
        finally:
            child.kill()


def test_a_child_gets_its_own_locks_and_channels_and_leaves_those_of_its_parent_alone(ssh):
    connection = connection_for(ssh.options)
    jobs = queue.shared(connection.facts().uid, Controller(connection, None))

    def agent():
        return int(connection.run(["sh", "-c", "echo $PPID"]).stdout)

    def in_child():
        jobs.ask(time.monotonic(), patience=30)
        assert (jobs.latest is not None, agent() != parents_agent) == (True, True)

    parents_agent, child = agent(), FORK.Process(target=in_child, daemon=True)
    with jobs._lock, connection._opening:
        child.start()
    child.join(60)
    child.kill()
    assert (child.exitcode, agent()) == (0, parents_agent)


def test_the_collector_runs_again_in_a_child_and_after_the_last_of_overlapping_pauses():
    first, second = gc_control.paused(), gc_control.paused()
    first.__enter__(), second.__enter__()
    (child := FORK.Process(target=lambda: os._exit(gc.isenabled()))).start()
    child.join()
    first.__exit__(None, None, None)
    between = gc.isenabled()
    second.__exit__(None, None, None)
    assert (child.exitcode, between, gc.isenabled()) == (1, False, True)
