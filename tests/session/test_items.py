import functools
import itertools
import os

import pytest

import picklesubmit as ps
from picklesubmit.session import memory_watch
from picklesubmit.session.items import checked_calls


def to_calls(items):
    return list(checked_calls(lambda *_, **__: None, items).values())


def train(config):
    return config


async def asynchronous(x):
    return x


def test_the_last_axis_varies_fastest():
    assert ps.grid(a=[1, 2], b=iter("xy"), fixed="adam") == [
        {"a": a, "b": b, "fixed": "adam"} for a in (1, 2) for b in "xy"
    ]
    assert ps.grid(a=[1], b=[]) == []


@pytest.mark.parametrize(
    ("fn", "items", "message"),
    [
        (train, [1, {"lr": 1}], r"Item 1, {'lr': 1}, does not fit train\(config\).*\(config,\)"),
        (train, [(1, 2)], r"too many positional.*\(config,\)"),
        (train, [{1: 2}], "keywords must be strings"),
        (divmod, [1], "missing a required argument.*one argument.$"),
        (train, {"lr": [1, 2]}, "ps.grid"),
        (train, "abc", r"\[item\]"),
        (train, 3, "not a list"),
        (train, itertools.count(), "never ends"),
        ([1], train, "not callable"),
        (asynchronous, [1], "asyncio.run"),
        (lambda x: (yield x), [1], "generator"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(local, fn, items, message):
    with pytest.raises(ps.OptionError, match=message):
        local(fn, items)
    assert os.listdir() == []


def test_callables_whose_signature_proves_nothing_are_let_through(local):
    @functools.wraps(train)
    def supplies_its_own():
        return train("injected")

    assert local(supplies_its_own, [()]).results(60) == ["injected"]
    assert local(max, [(1, 2)]).results(60) == [2]
    assert local(functools.partial(pow, 2), [3]).name == "pow"


def test_a_generator_may_yield_the_same_dict_again(local):
    config = {}
    assert local(dict, (config.update(x=x) or config for x in range(2))).results(60) == [{"x": 0}, {"x": 1}]


def test_every_data_frame_gives_a_task_a_row():
    import pandas
    import polars

    class OnlyConverts:
        columns, shape = ("lr", "seed"), (2, 2)

        def to_pandas(self):
            return pandas.DataFrame(rows)

    rows = [{"lr": 1, "seed": "a"}, {"lr": 2, "seed": "b"}]
    for frame in (pandas.DataFrame(rows), polars.DataFrame(rows), polars.LazyFrame(rows), OnlyConverts()):
        assert to_calls(frame) == [ps.call(**row) for row in rows]
        assert ps.grid(row=frame) == [{"row": row} for row in rows]
    assert to_calls(polars.Series([1, 2])) == [ps.call(1), ps.call(2)]
    del OnlyConverts.to_pandas
    with pytest.raises(ps.OptionError, match="one dict for each row"):
        to_calls(OnlyConverts())


def test_only_items_that_fill_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr(memory_watch, "MOST_BYTES", 20 << 20)
    monkeypatch.setattr(memory_watch, "_SECONDS_BETWEEN_LOOKS", 0)
    with pytest.raises(ps.OptionError, match="more than 20 MiB"):
        to_calls(b"x" * (1 << 20) + b"%d" % n for n in itertools.count())

    def same_again():
        yield from itertools.repeat(bytearray(b"x") * (40 << 20), 20_000)

    assert len(to_calls(same_again())) == 20_000
    in_memory = [bytearray(b"x") * (10 << 20) for _ in range(4)]
    assert len(to_calls(in_memory)) == len(to_calls(enumerate(in_memory))) == 4


@pytest.mark.parametrize(
    "axes", [dict.fromkeys("abcd", range(1000)), {"a": range(10**30)}, {"a": [1], "b": itertools.repeat(0)}]
)
def test_an_absurd_grid_is_refused(axes):
    with pytest.raises(ps.OptionError, match="5,000,000"):
        ps.grid(**axes)


def test_an_absurd_number_of_tasks_at_once_is_refused(local):
    with pytest.raises(ps.OptionError, match="from 1 to 10000"):
        local(abs, [1], workers=1, tasks_at_once=10**9)
