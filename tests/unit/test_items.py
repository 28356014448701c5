import functools
import itertools
import os

import pytest

import picklesubmit as ps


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
