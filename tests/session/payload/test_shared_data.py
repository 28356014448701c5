import collections
import errno
import gc
import mmap
import os
import sys
import tracemalloc
import types
import weakref
from pathlib import Path

import numpy
import pandas
import pytest
from helpers import PATIENCE, only_file, run_script

import picklesubmit as ps
from picklesubmit.session import items
from picklesubmit.session.submitting.batch import Input, NewInputs

MEGABYTE = 1_000_000


def stored_bytes(sweep):
    return sum(path.stat().st_size for path in sweep.folder.glob("submissions/**/*") if path.is_file())


@pytest.mark.parametrize(
    "make",
    [
        lambda: numpy.ones(MEGABYTE // 8),
        lambda: bytes(MEGABYTE),
        lambda: [float(x) for x in range(MEGABYTE // 9)],
        lambda: pandas.DataFrame({"x": numpy.ones(MEGABYTE // 8)}),
    ],
    ids=["array", "bytes", "list", "frame"],
)
def test_an_object_that_tasks_share_is_stored_once_wherever_it_sits(local, make):
    data = make()
    calls = [
        ps.call(data, get=lambda x: x),
        ps.call({"nested": [types.SimpleNamespace(data=data)]}, get=lambda x: x["nested"][0].data),
        ps.call(None, get=lambda _: data),
    ]
    sweep = local(lambda x, get: (len(get(x)), get(x) is data), calls * 10, workers=2, snapshot=False)
    assert sweep.results(PATIENCE) == [(len(data), True)] * 30
    assert sweep.retry(only=1).results(PATIENCE)[1] == (len(data), True)
    assert stored_bytes(sweep) < 1.2 * MEGABYTE
    assert len(sweep[0].args[0]) == len(data)


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["alone", "packed"])
def test_changing_a_copy_affects_no_other_task(local, options):
    given, captured = numpy.zeros(10_000), numpy.zeros(10_000)

    def task(array):
        array += 1
        captured[0] += 1
        return array[0], captured[0]

    assert local(task, [given] * 3, **options).results(PATIENCE) == [(1, 1)] * 3


def test_arguments_that_share_a_part_still_do(local):
    weights, bias = numpy.zeros(10_000), [0]
    model = {"weights": weights, "bias": bias}
    calls = [(model, {"parameters": [weights, bias], "rate": rate}) for rate in range(3)]
    task = lambda model, optimiser: list(map(id, model.values())) == list(map(id, optimiser["parameters"]))  # noqa: E731
    assert local(task, calls).results(PATIENCE) == [True] * 3


def test_a_task_loads_only_what_it_needs(local):
    first, second = (numpy.full(MEGABYTE // 8, float(x)) for x in (1, 2))
    sweep = local(lambda array: array[0], [first, second] * 2).wait(PATIENCE)
    shared = only_file(sweep, "shared.rec")
    shared.write_bytes(shared.read_bytes()[:-1000])
    outcomes = sweep.retry(only=[0, 1]).results(PATIENCE, return_exceptions=True)
    assert (outcomes[0], "shared.rec is cut short or altered" in str(outcomes[1])) == (1, True)


def test_submitting_does_not_copy_large_buffers():
    shared, own = numpy.ones(20 * MEGABYTE // 8), [numpy.ones(5 * MEGABYTE // 8) for _ in range(3)]
    ps.to_array_batch_script("warm-up", abs, [1])
    tracemalloc.start()
    ps.to_array_batch_script("dest", lambda *_: None, [(shared, array) for array in own], snapshot=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * MEGABYTE
    assert stored_bytes(ps.load("dest")) < 36 * MEGABYTE


def test_as_completed_keeps_no_value_alive(local):
    sweep = local(numpy.ones, [10] * 3)
    values = [weakref.ref(task.result()) for task in sweep.as_completed(PATIENCE)]
    gc.collect()
    assert [value() for value in values] == [None] * 3


def test_a_part_that_comes_before_its_whole_is_still_its_part(local):
    model = types.SimpleNamespace(head=[], data=numpy.zeros(10_000))
    sweep = local(lambda head, whole: head is whole.head, [(model.head, model)] * 4, workers=1)
    assert sweep.results(PATIENCE) == [True] * 4


def test_the_function_and_its_arguments_share_globals_and_objects():
    source = """
        import picklesubmit as ps
        SCALE, AUTO = 1, object()
        def loss(x):
            return x * SCALE
        def run(fn, scale, mode):
            global SCALE
            SCALE = scale
            return fn(1), mode is AUTO
        sweep = ps.submit_array(run, [(loss, 10, AUTO), (loss, 20, None)], workers=1, backend="local")
        print(sweep.results(120), sweep.retry(only=0).results(120)[0])
    """
    assert run_script(source) == "[(10, True), (20, False)] (10, True)\n"


def mapping_finder():
    """Tasks cannot import this file, so the function must travel by value."""

    def is_mapped(array):
        while isinstance(array, numpy.ndarray):
            array = array.base
        return isinstance(getattr(array, "obj", None), mmap.mmap)

    return is_mapped


def test_packed_tasks_get_private_aligned_mappings_of_arrays(local):
    is_mapped, numbers = mapping_finder(), numpy.arange(MEGABYTE // 2)
    fixed = numpy.arange(100_001, dtype="u1")
    fixed.flags.writeable = False
    frame = pandas.DataFrame({"x": numbers})
    arrays = {
        "odd": numpy.zeros(100_001, "u1"),
        "plain": numbers,
        "fortran": numpy.zeros((300, 200), order="F"),
        "gaps": numbers[::2],
        "times": numbers.astype("m8[s]"),
    }

    def task(arrays):
        for name, array in arrays.items():
            assert (is_mapped(array), array.ctypes.data % 64, array.flat[0].astype(int)) == (True, 0, 0), name
            array.flat[0] = 7
        assert (is_mapped(fixed), fixed.flags.writeable, fixed[-1]) == (True, False, 100_000 % 256)
        assert (is_mapped(frame.x.to_numpy()), frame.x[0]) == (True, 0)
        frame.iloc[0, 0] = 7
        return {name: array[1:] for name, array in arrays.items()}

    sweep = local(task, [(arrays,)] * 3, workers=1, snapshot=False)
    for result in sweep.results(PATIENCE):
        for name, array in arrays.items():
            numpy.testing.assert_array_equal(result[name], array[1:], strict=True)
    assert not is_mapped(sweep[0].args[0]["plain"])


def test_bytes_that_an_array_writes_into_are_each_tasks_own(local):
    masked, text = numpy.ma.zeros(MEGABYTE // 4), bytes(2 * MEGABYTE)

    def task():
        masked[0] += 1
        return masked[0], text is vars(sys).setdefault("first_text", text)

    assert local(task, [()] * 3, workers=1, snapshot=False).results(PATIENCE) == [(1, True)] * 3


def test_shared_data_is_read_once_an_element_and_does_not_pile_up(local):
    array, table = numpy.zeros(MEGABYTE // 8), dict.fromkeys(range(20_000))

    def helper():  # With its globals, it forms a cycle.
        return helper, array, table

    def task(place):
        if not place:
            sys.opened, sys.arrays = [], []
            sys.addaudithook(lambda event, args: event == "open" and sys.opened.append(str(args[0])))
        sys.arrays.append(weakref.ref(helper()[1]))
        return sum("shared.rec" in path for path in sys.opened), sum(
            each() is not None for each in sys.arrays
        )

    opens, alive = zip(*local(task, range(50), workers=1, snapshot=False).results(PATIENCE), strict=True)
    assert (max(opens), max(alive) <= 3) == (0, True)


@pytest.mark.parametrize("trouble", ["no mmap", "descriptors reused", "arrays kept"])
def test_arrays_are_right_where_mapping_is_hindered(local, trouble):
    array = numpy.zeros(MEGABYTE // 8)

    def refuse(*_, **__):
        raise OSError(errno.ENODEV, "No such device")

    def task():
        array[-1] += 1
        vars(sys).setdefault("kept", []).append(array)
        if trouble == "no mmap":
            mmap.mmap = refuse
        for link in list(Path("/proc/self/fd").iterdir()) if trouble == "descriptors reused" else ():
            if link.resolve().name == "shared.rec":
                os.dup2(sys.other.fileno(), int(link.name))
        return array[-1], len(os.listdir("/proc/self/fd")) < 130

    Path("other").write_bytes(b"x" * 2 * MEGABYTE)
    first = lambda: setattr(sys, "other", open("other", "rb")) or task()  # noqa: E731, SIM115
    count = 150 if trouble == "arrays kept" else 3
    assert local(first, [()] * count, workers=1, snapshot=False).results(PATIENCE) == [(1, True)] * count


def test_a_damaged_array_is_never_mapped(local):
    sweep = local(lambda array: array.sum(), [numpy.ones(MEGABYTE // 8)] * 2, workers=1).wait(PATIENCE)
    with only_file(sweep, "shared.rec").open("r+b") as file:
        file.seek(MEGABYTE // 2)
        file.write(b"damage")
    outcomes = sweep.retry(only=[0, 1]).results(PATIENCE, return_exceptions=True)
    assert ["shared.rec is cut short or altered" in str(each) for each in outcomes] == [True] * 2


def test_a_table_is_loaded_once_and_each_task_has_its_own_with_the_same_links(local):
    rows = [[f"row {n}", {"seen": set()}] for n in range(5000)]
    by_name = collections.defaultdict(list, {row[0]: row for row in rows})
    by_name["itself"] = by_name
    early, counts = rows[3], collections.Counter(range(10_000))
    # A tuple is not copied, so one that holds a list must not be kept from task to task.
    pairs = {n: (n, []) for n in range(5000)}

    def task(row, given):
        assert (early is rows[3] is by_name["row 3"], row is rows[7], by_name["itself"] is by_name) == (
            True,
        ) * 3
        early[1]["seen"].add(len(early[1]["seen"]))
        for each in (row, by_name["new"], pairs[0][1], given[0]):
            each.append(None)
        counts[0] += 1
        is_kept = rows[9][0] is vars(sys).setdefault("first_text", rows[9][0])
        return early[1], len(row), by_name["new"], pairs[0], given[0], counts[0], is_kept

    given = [[n] for n in range(10_000)]
    sweep = local(task, [(rows[7], given)] * 3, workers=1, snapshot=False)
    expected = [({"seen": {0}}, 3, [None], (0, [None]), [0, None], 2, True)] * 3
    assert sweep.results(PATIENCE) == expected
    assert sweep.retry(only=[0, 1]).results(PATIENCE) == expected
    assert sweep[0].debug() == expected[0]
    del sys.first_text


def test_a_part_of_a_table_that_an_earlier_task_has_kept_stays_that_tasks(local):
    table = {n: [n] if n % 2 else {"n": n} for n in range(10_000)}

    def task(place):
        kept = vars(sys).setdefault("kept", [])
        assert (len(table), table[1], table[2]) == (10_000, [1], {"n": 2})
        table[1].append(place)
        table[2][place] = table.pop(3)[0]
        kept += [table[1]] if place in (2, 3) else []
        return kept

    assert local(task, range(6), workers=1, snapshot=False).results(PATIENCE)[-1] == [[1, 2], [1, 3]]


def test_an_unchanged_functions_data_is_stored_once_and_equal_objects_stay_apart(local):
    table, one, other = list(range(100_000)), numpy.zeros(MEGABYTE // 8), numpy.zeros(MEGABYTE // 8)
    task = lambda a, b: (a is b, a[0] + b[0], table[0])  # noqa: E731
    sweep = local(task, [(one, other)] * 2, workers=1, snapshot=False)
    sweep.extend(task, [(one, other)] * 2)
    assert stored_bytes(sweep) < 2.5 * MEGABYTE
    one[0] = table[0] = 5
    sweep.extend(task, [(one, other)] * 2)
    assert sweep.results(PATIENCE) == [(False, 0, 0)] * 4 + [(False, 5, 5)] * 2


def test_new_inputs_are_those_that_a_list_would_hold():
    calls = items.checked_calls(lambda *_, **__: None, [1, (2, 3), {"a": 4}, ps.call(5, b=6)])
    expected = [Input(10 + place, 7 + place, call) for place, call in calls.items()]
    inputs = NewInputs(calls, first_task=10, first_row=7)
    assert (list(inputs), inputs[1:], inputs[-1]) == (expected, expected[1:], expected[-1])
