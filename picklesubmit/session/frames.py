"""The rows of a data frame, of whichever library. Iterating over a frame would give its columns."""

from __future__ import annotations

import importlib.util
import inspect
from typing import Any

from ..errors import OptionError

_OF_A_TABLE = ("shape", "__dataframe__", "__arrow_c_stream__")
_EVALUATORS = ("collect", "compute")
_TO_PANDAS = ("to_pandas", "toPandas", "to_pandas_df")


def is_frame(value: object) -> bool:
    if _has(value, "__dataframe__"):
        return True
    return _has(value, "columns") and any(_has(value, name) for name in (*_OF_A_TABLE, *_EVALUATORS))


def rows(frame: Any, most: int) -> list[dict[str, Any]] | None:
    """Returns None if there are more than ``most``."""
    if evaluator := next((name for name in _EVALUATORS if _has(frame, name)), None):
        # A lazy frame may stand for more rows than fit in memory.
        bounded = frame.limit(most + 1) if _has(frame, "limit") else frame
        frame = bounded.toPandas() if _has(bounded, "toPandas") else getattr(bounded, evaluator)()
    if _has(frame, "__len__") and len(frame) > most:
        return None
    columns = getattr(frame, "column_names" if _has(frame, "column_names") else "columns", ())
    names = list(columns() if callable(columns) else columns)
    if len(set(names)) < len(names):
        raise OptionError("The data frame has two columns of one name. Each column must be one keyword.")
    return list(_records(frame))


def _records(frame: Any) -> Any:
    for name in ("to_dicts", "to_pylist"):
        if _has(frame, name):
            return getattr(frame, name)()
    if _takes(frame, "iter_rows", "named"):
        return frame.iter_rows(named=True)
    if _takes(frame, "to_dict", "orient"):
        return frame.to_dict(orient="records")
    for name in _TO_PANDAS:
        if _has(frame, name):
            return getattr(frame, name)().to_dict("records")
    if importlib.util.find_spec("pyarrow"):
        if _has(frame, "__arrow_c_stream__"):
            return importlib.import_module("pyarrow").table(frame).to_pylist()
        if _has(frame, "__dataframe__"):
            return importlib.import_module("pyarrow.interchange").from_dataframe(frame).to_pylist()
    raise OptionError(
        f"This {type(frame).__name__} seems to be a data frame, but has no known way to give its rows. "
        "Pass a list with one dict for each row."
    )


def _has(value: object, name: str) -> bool:
    """This evaluates no property, which may be costly, and takes no column for an attribute."""
    return inspect.getattr_static(value, name, None) is not None


def _takes(frame: object, method: str, parameter: str) -> bool:
    try:
        return _has(frame, method) and parameter in inspect.signature(getattr(frame, method)).parameters
    except (TypeError, ValueError):
        return False
