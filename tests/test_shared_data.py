import gc
import tracemalloc
import types
import weakref

import numpy
import pandas
import pytest
from helpers import PATIENCE, only_file, run_script

import picklesubmit as ps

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
    items = [
        ps.call(data, get=lambda x: x),
        ps.call({"nested": [types.SimpleNamespace(data=data)]}, get=lambda x: x["nested"][0].data),
        ps.call(None, get=lambda _: data),
    ]
    sweep = local(lambda x, get: (len(get(x)), get(x) is data), items * 10, workers=2, snapshot=False)
    assert sweep.results(PATIENCE) == [(len(data), True)] * 30
    assert sweep.retry(only=1).results(PATIENCE)[1] == (len(data), True)
    assert stored_bytes(sweep) < 1.2 * MEGABYTE
    assert len(sweep[0].args[0]) == len(data)


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["alone", "packed"])
def test_changing_a_copy_affects_no_other_task(submit, options):
    given, captured = numpy.zeros(10_000), numpy.zeros(10_000)

    def task(array):
        array += 1
        captured[0] += 1
        return array[0], captured[0]

    assert submit(task, [given] * 3, **options).results(PATIENCE) == [(1, 1)] * 3


def test_arguments_that_share_a_part_still_do(local):
    weights, bias = numpy.zeros(10_000), [0]
    model = {"weights": weights, "bias": bias}
    items = [(model, {"parameters": [weights, bias], "rate": rate}) for rate in range(3)]
    task = lambda model, optimiser: list(map(id, model.values())) == list(map(id, optimiser["parameters"]))  # noqa: E731
    assert local(task, items).results(PATIENCE) == [True] * 3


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
