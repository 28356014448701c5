"""Standard test functions for optimisers, each with its bounds. The lowest value of each is 0."""

import math
from collections.abc import Callable
from typing import NamedTuple

_HARTMANN_WEIGHTS = (1.0, 1.2, 3.0, 3.2)
_HARTMANN_SCALES = (
    (10, 3, 17, 3.5, 1.7, 8),
    (0.05, 10, 17, 0.1, 8, 14),
    (3, 3.5, 1.7, 10, 17, 8),
    (17, 8, 0.05, 10, 0.1, 14),
)
_HARTMANN_CENTRES = (
    (0.1312, 0.1696, 0.5569, 0.0124, 0.8283, 0.5886),
    (0.2329, 0.4135, 0.8307, 0.3736, 0.1004, 0.9991),
    (0.2348, 0.1451, 0.3522, 0.2883, 0.3047, 0.6650),
    (0.4047, 0.8828, 0.8732, 0.5743, 0.1091, 0.0381),
)


def branin(x: float, y: float) -> float:
    valley = y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10 - 0.397887


def hartmann(*point: float) -> float:
    depth = 0.0
    for weight, scales, centre in zip(_HARTMANN_WEIGHTS, _HARTMANN_SCALES, _HARTMANN_CENTRES, strict=True):
        distance = sum(a * (x - c) ** 2 for a, x, c in zip(scales, point, centre, strict=True))
        depth += weight * math.exp(-distance)
    return 3.32237 - depth


def ackley(*point: float) -> float:
    radius = math.sqrt(sum(x * x for x in point) / len(point))
    ripple = sum(math.cos(2 * math.pi * x) for x in point) / len(point)
    return 20 - 20 * math.exp(-0.2 * radius) + math.e - math.exp(ripple)


class Objective(NamedTuple):
    function: Callable[..., float]
    bounds: list[tuple[float, float]]


BRANIN = Objective(branin, [(-5, 10), (0, 15)])
HARTMANN = Objective(hartmann, [(0, 1)] * 6)
# The bounds are lopsided, since TPE's prior favours the middle.
ACKLEY = Objective(ackley, [(-10, 30)] * 4)
