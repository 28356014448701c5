"""The work that picklesubmit and its peers are all given. The functions are lambdas, to travel by value."""

import operator
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from measuring import scaled

# Of a search with pruning.
TRIALS, STEPS = 100, 10


class Work(NamedTuple):
    function: Callable[..., Any]
    # Each task's last argument, which is also its right result.
    items: Sequence[Any]
    # If there is any, it is each task's first argument.
    data: Any = None

    def check(self, results: Sequence[Any]) -> None:
        assert len(results) == len(self.items)
        assert all(map(operator.eq, results, self.items))


def no_ops(count: int = 10_000) -> Work:
    return Work(lambda x: x, range(scaled(count)))


def uneven_sleeps() -> Work:
    dice = random.Random(1)
    seconds = [min(4, dice.lognormvariate(-1.9, 1.5)) for _ in range(scaled(400))]
    return Work(lambda x: time.sleep(x) or x, seconds)


def array_reads() -> Work:
    """Each task reads one item of an array of 100 MB."""
    import numpy

    data = numpy.arange(12_500_000, dtype=float)
    return Work(lambda array, i: float(array[i]), range(0, scaled(2000) * 6250, 6250), data)


def training_curve(x: float) -> Iterator[tuple[int, float]]:
    """The steps and losses of a trial that takes one second unless it is pruned."""
    for step in range(1, STEPS + 1):
        time.sleep(1 / STEPS)
        yield step, (x - 0.3) ** 2 + 1 / step
