"""How packed elements judge their nodes, played out on plain files."""

import random
from types import SimpleNamespace

import pytest

from picklesubmit.picklerunner.format import protocol
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.picklerunner.packed.node_watch import NodeWatch, Status

WORKS, PAUSED, FAULTY = Status
KIND = 7


@pytest.fixture
def folder(tmp_path):
    folder = SweepFolder(tmp_path).submission(0)
    for path in (folder.nodes, folder.notes, folder.attempts):
        path.mkdir(parents=True)
    return folder


@pytest.fixture
def start(folder, monkeypatch):
    def start(element, node, attempt=0, count=2, gpus=()):
        monkeypatch.setenv(protocol.NODE_VARIABLE, node)
        protocol.Marker(f"1_{element}").write(folder.marker(element, attempt))
        return NodeWatch(
            SimpleNamespace(
                folder=folder,
                element=element,
                attempt=attempt,
                by_hand=False,
                settings=SimpleNamespace(hand_count=count),
                rank_info=SimpleNamespace(gpus=gpus),
            )
        )

    return start


def statuses(*watches):
    for watch in watches * 2:
        watch._list()  # The folder's time is too coarse to show every change.
        watch.look(is_drained=False)
    return [watch.status for watch in watches]


def fail(watch, *tasks, kind=KIND, tried_for=None):
    for task in tasks:
        statuses(watch)
        watch.note_failure(task, 0, kind, tried_for)


def site_to_try(watch):
    statuses(watch)
    return watch.input_files_to_try()[0]


def test_a_harmless_error_excuses_only_a_node_that_has_succeeded(start):
    bad, good = start(0, "a"), start(1, "b")
    fail(good, 1)
    good.note_success()
    fail(good, 3, 5, 7)
    fail(bad, 0, 2, 4)
    assert statuses(bad, good) == [PAUSED, WORKS]
    fail(good, 6, tried_for=site_to_try(good))
    assert statuses(bad) == [WORKS]
    fail(bad, 8, 10, 12)
    assert statuses(bad) == [PAUSED]


def test_a_node_is_cleared_once_all_its_tasks_have_failed_alike_elsewhere(start, folder):
    blamed, good = start(0, "a"), start(1, "b")
    fail(blamed, 0, 2, 4)
    for task in (6, 8, 10):
        good.note_success(site_to_try(good), task)
    assert statuses(blamed) == [FAULTY]
    blamed.leave()
    moved = start(0, "b", attempt=1)
    fail(moved, 0, 2)
    assert folder.bad_nodes() == ["a"]
    fail(moved, 4)
    assert folder.bad_nodes() == []
    assert start(1, "a", attempt=1).status is WORKS


@pytest.mark.parametrize(("gpus", "status"), [((), WORKS), (("0",), PAUSED)])
def test_elements_on_one_node_judge_each_other_only_if_they_have_gpus(start, gpus, status):
    failing, other = start(0, "a", gpus=gpus), start(1, "a", gpus=gpus)
    other.note_success()
    fail(failing, 0, 2, 4)
    assert statuses(failing, other) == [status, WORKS]


def test_an_element_is_judged_by_the_node_of_its_latest_attempt(start):
    start(0, "a").note_success()
    start(1, "b").note_success()
    first, second = start(0, "c", attempt=1), start(1, "d", attempt=1)
    fail(first, 0, 2, 4)
    fail(second, 1, 3, 5, kind=KIND + 1)
    assert statuses(first, second) == [WORKS, WORKS]


@pytest.mark.parametrize("seed", range(10))
def test_the_elements_are_never_all_paused(start, seed):
    choose = random.Random(seed).choice
    gpus = choose([(), ("0",)])
    watches = [start(element, choose("abc"), count=3, gpus=gpus) for element in range(3)]
    for step in range(1, 60):
        element, event = choose(range(3)), choose(["move", "succeed", *["fail"] * 6])
        watch = watches[element]
        if event == "move" or watch.status is FAULTY:
            watches[element] = start(element, choose("abcdef"), step, count=3, gpus=gpus)
        elif watch.status is WORKS:
            tried_for = next(iter(watch.input_files_to_try().values()), None)
            if event == "succeed":
                watch.note_success(tried_for, step)
            else:
                fail(watch, step, kind=choose(range(20)), tried_for=tried_for)
        now = statuses(*watches)
        assert PAUSED not in now or WORKS in now
