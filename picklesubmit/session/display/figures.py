"""What the plots have in common."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

# They stay apart for the common kinds of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255")
GREY = "#8c8c8c"

# Values that span this factor get a logarithmic axis, or one run that diverges would flatten the rest.
_WIDE_SPAN = 20


def spans_widely(values: Iterable[float]) -> bool:
    finite = list(filter(math.isfinite, values))
    return bool(finite) and 0 < _WIDE_SPAN * min(finite) < max(finite)


def shown_once(pyplot: Any, figure: Any) -> Any:
    """Returns the figure. A notebook would show it twice if pyplot kept it too."""
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)
    return figure
