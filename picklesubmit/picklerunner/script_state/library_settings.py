"""The settings of Python and of libraries that travel from the script to its tasks.

To add a library, add a row to ``LIBRARIES``. Nothing here imports one, so a library costs nothing until the
script or the task imports it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..system.user_modules import is_users_code, library

Values = dict[Any, Any]
IsDefault = Callable[[Any, Any, Any], bool]

_ABSENT = object()


class Row(NamedTuple):
    """Each function is given the library's module first."""

    # All settings by name.
    get: Callable[[Any], Values]
    # These two are also given a setting's name and value. Defaults do not travel, so the node keeps its own.
    set: Callable[[Any, Any, Any], object]
    is_default: IsDefault
    # A pattern for the names of the settings that can change a result. A resume compares only those.
    compared: str = ".*"
    # The settings act on tasks that never import the library, so the node imports it for them.
    acts_on_others: bool = False


def current(without: str = "") -> dict[str, Values]:
    """The settings of each library that is imported. Some of them are this thread's own."""
    return {
        name: row.get(module)
        for name, row in LIBRARIES.items()
        if name != without and (module := library(name))
    }


def not_default(name: str, values: Values) -> Values:
    is_default = functools.partial(LIBRARIES[name].is_default, sys.modules[name])
    return {key: value for key, value in values.items() if not is_default(key, value)}


def apply(name: str, values: Values) -> None:
    row, module = LIBRARIES[name], sys.modules[name]
    for key in differing(row.get(module), values):
        row.set(module, key, values[key])


def differing(old: Values, new: Values) -> list[Any]:
    """The names in ``new`` that have another value in ``old``."""
    if _is_equal(old, new):
        return []
    return [key for key, value in new.items() if not _is_equal(old.get(key, _ABSENT), value)]


def _is_equal(one: object, other: object) -> bool:
    try:
        return bool(one is other or one == other)
    except Exception:  # An array has no single truth value.
        return False


def _defaults(defaults: Mapping[str, object]) -> IsDefault:
    return lambda _, name, value: _is_equal(defaults.get(name, _ABSENT), value)


# Python itself.


def _get_decimal(decimal: Any) -> Values:
    context = decimal.getcontext()
    traps = frozenset(signal.__name__ for signal, is_on in context.traps.items() if is_on)
    return {name: traps if name == "traps" else getattr(context, name) for name in _DECIMAL}


def _set_decimal(decimal: Any, name: str, value: Any) -> None:
    context = decimal.getcontext()
    traps = name == "traps" and {signal: signal.__name__ in value for signal in context.traps}
    setattr(context, name, traps or value)


_DECIMAL = {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999999, "Emax": 999999, "capitals": 1}
_DECIMAL |= {"clamp": 0, "traps": frozenset({"InvalidOperation", "DivisionByZero", "Overflow"})}


class _MatchesByName(type):
    """A filter's category that needs no import, and that still matches once the script's classes are new."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(_full_name(base) == _full_name(cls) for base in other.__mro__)


def _full_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _get_filters(_: object) -> Values:
    def by_name(action: str, message: object, category: Any, *where: object) -> tuple[object, ...]:
        is_own = isinstance(category, type) and category.__module__ != "builtins"
        return action, message, _full_name(category) if is_own else category, *where

    return {"filters": [by_name(*entry) for entry in warnings.filters]}


def _set_filters(_: object, __: str, filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    for action, message, category, *where in (
        *(f for f in _FILTERS_OF_OPTIONS if f not in filters),
        *filters,
    ):
        if isinstance(category, tuple) and isinstance(category[0], str):
            names = {"__module__": category[0], "__qualname__": category[1]}
            category = _MatchesByName(category[1], (Warning,), names)
        warnings.filters.append((action, message, category, *where))  # type: ignore[attr-defined]


# On a node these filters come from a PYTHONWARNINGS that was given to the tasks, so they must be kept.
_FILTERS_OF_OPTIONS = _get_filters(None)["filters"][: len(sys.warnoptions)]


def _get_limits(_: object) -> Values:
    digits = {"int_max_str_digits": sys.get_int_max_str_digits()} if _HAS_DIGIT_LIMIT else {}
    return {"recursionlimit": sys.getrecursionlimit(), **digits}


def _set_limit(_: object, name: str, value: int) -> None:
    (sys.setrecursionlimit if name == "recursionlimit" else sys.set_int_max_str_digits)(value)


_HAS_DIGIT_LIMIT = hasattr(sys, "get_int_max_str_digits")


# NumPy, pandas, scikit-learn and matplotlib.


def _set_numpy(numpy: Any, name: str, value: object) -> None:
    if name == "errcall":
        numpy.seterrcall(value)
    elif name in numpy.geterr():
        numpy.seterr(**{name: value})
    else:  # Setting one option would reset the formatter.
        numpy.set_printoptions(**numpy.get_printoptions() | {name: value})


_NUMPY = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn", "errcall": None}
_NUMPY_PRINTING = {"edgeitems": 3, "threshold": 1000, "floatmode": "maxprec", "precision": 8, "sign": "-"}
_NUMPY_PRINTING |= {"suppress": False, "linewidth": 75, "nanstr": "nan", "infstr": "inf", "legacy": False}
_NUMPY_PRINTING |= {"formatter": None, "override_repr": None}


@functools.cache
def _pandas_defaults(pandas: Any) -> dict[str, str]:
    """Each option's default as text. A deprecated option is left out, since reading it warns."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        entries = re.split(r"\n(?=\w+\.[\w.]+ )", pandas.describe_option(_print_desc=False))
    found = ((entry, re.search(r"\[default: (.*?)\] \[currently", entry)) for entry in entries)
    return {entry.split()[0]: match[1] for entry, match in found if match and "(Deprecated" not in entry}


@functools.cache
def _sklearn_defaults(sklearn: Any) -> Values:
    """Each thread has a config of its own, so a new thread has the defaults."""
    defaults: Values = {}
    thread = threading.Thread(target=lambda: defaults.update(sklearn.get_config()))
    thread.start()
    thread.join()
    return defaults


@functools.cache
def _rc_names(matplotlib: Any) -> list[str]:
    """The settings that travel. The back end depends on the machine, and reading it would choose one."""
    return [name for name in matplotlib.rcParams if not name.startswith(("backend", "interactive"))]


# torch, JAX, OmegaConf and MLflow.

# For each setting, its getter, its setter and its default.
_TORCH: dict[str, tuple[Callable[[Any], object], Callable[[Any, Any], object], object]] = {
    "dtype": (
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
        "float32",
    ),
    "device": (
        lambda torch: str(torch.get_default_device()),
        lambda torch, name: torch.set_default_device(None if name == "cpu" else name),
        "cpu",
    ),
    "matmul_precision": (
        lambda torch: torch.get_float32_matmul_precision(),
        lambda torch, name: torch.set_float32_matmul_precision(name),
        "highest",
    ),
    "deterministic": (
        lambda torch: torch.get_deterministic_debug_mode(),
        lambda torch, mode: torch.set_deterministic_debug_mode(mode),
        0,
    ),
    "grad": (lambda torch: torch.is_grad_enabled(), lambda torch, on: torch.set_grad_enabled(on), True),
    "anomaly": (
        lambda torch: torch.is_anomaly_enabled(),
        lambda torch, on: torch.set_anomaly_enabled(on),
        False,
    ),
}
# The defaults of attributes under torch.backends.
_TORCH_BACKENDS = {
    "cudnn.enabled": True,
    "cudnn.benchmark": False,
    "cudnn.deterministic": False,
    "cudnn.allow_tf32": True,
    "fp32_precision": "none",
    "cuda.matmul.fp32_precision": "none",
    "mkldnn.matmul.fp32_precision": "none",
    "cudnn.conv.fp32_precision": "tf32",
    "cudnn.rnn.fp32_precision": "tf32",
}


def _get_torch(torch: Any) -> Values:
    values = {}
    for name in (*_TORCH, *_TORCH_BACKENDS):
        # A release has only the older way to set the precision, or both ways, and reading the unused way
        # raises. Reading the device imports a module, and we may have been called for that very import.
        with contextlib.suppress(AttributeError, RuntimeError, ImportError):
            is_plain = name in _TORCH
            values[name] = _TORCH[name][0](torch) if is_plain else getattr(*_backend_of(torch, name))
    return values


def _set_torch(torch: Any, name: str, value: object) -> None:
    if name in _TORCH:
        _TORCH[name][1](torch, value)
    else:
        setattr(*_backend_of(torch, name), value)


def _backend_of(torch: Any, name: str) -> tuple[object, str]:
    *path, last = name.split(".")
    return functools.reduce(getattr, path, torch.backends), last


def _is_jax_default(_: object, name: str, value: object) -> bool:
    """JAX does not tell its defaults, so most options travel. One set by an environment variable does not."""
    is_from_variable = os.environ.get(name.upper(), "").lower() == str(value).lower()
    return is_from_variable or value is None or (name == "jax_enable_x64" and not value)


def _set_jax(jax: Any, name: str, value: object) -> None:
    """An option that is merely off must not undo a variable that was given to the tasks."""
    if name in jax.config.values and (value or name.upper() not in os.environ):
        jax.config.update(name, value)


def _resolvers(omegaconf: Any) -> Values:
    """The registered resolvers, which OmegaConf has no public way to list."""
    resolvers: Values = omegaconf.basecontainer.BaseContainer._resolvers
    return resolvers


def _get_autologging(_: object) -> Iterator[tuple[str, Values]]:
    """Skips the flavours marked as configured globally, since ``mlflow.autolog`` turns those on itself."""
    utilities = sys.modules.get("mlflow.utils.autologging_utils")
    for flavour, config in list(getattr(utilities, "AUTOLOGGING_INTEGRATIONS", {}).items()):
        if config and not config.get("globally_configured"):
            yield flavour, dict(config)


def _set_autologging(mlflow: Any, flavour: str, config: Values) -> None:
    (mlflow if flavour == "mlflow" else getattr(mlflow, flavour)).autolog(**config)


LIBRARIES = {
    "sys": Row(_get_limits, _set_limit, _defaults({"recursionlimit": 1000, "int_max_str_digits": 4300}), ""),
    "warnings": Row(_get_filters, _set_filters, _defaults({}), compared=""),
    "decimal": Row(_get_decimal, _set_decimal, _defaults(_DECIMAL)),
    "copyreg": Row(
        get=lambda copyreg: dict(copyreg.dispatch_table),
        set=lambda copyreg, cls, reduce: copyreg.pickle(cls, reduce),
        is_default=lambda _, cls, reduce: not is_users_code(reduce),
        compared="",
    ),
    "csv": Row(
        get=lambda csv: {"field_size_limit": csv.field_size_limit()},
        set=lambda csv, _, size: csv.field_size_limit(size),
        is_default=_defaults({"field_size_limit": 131072}),
        compared="",
    ),
    "multiprocessing": Row(
        get=lambda module: {"start_method": module.get_start_method(allow_none=True)},
        set=lambda module, _, method: module.set_start_method(method, force=True),
        is_default=lambda module, _, method: method in (None, module.get_all_start_methods()[0]),
        compared="",
    ),
    "numpy": Row(
        get=lambda numpy: {**numpy.geterr(), "errcall": numpy.geterrcall(), **numpy.get_printoptions()},
        set=_set_numpy,
        is_default=_defaults({**_NUMPY, **_NUMPY_PRINTING}),
        compared="|".join(_NUMPY),
    ),
    "pandas": Row(
        get=lambda pandas: {name: pandas.get_option(name) for name in _pandas_defaults(pandas)},
        set=lambda pandas, name, value: pandas.set_option(name, value),
        is_default=lambda pandas, name, value: _pandas_defaults(pandas)[name] == str(value),
        compared=r"(compute|future|mode)\..*",
    ),
    "sklearn": Row(
        get=lambda sklearn: sklearn.get_config(),
        set=lambda sklearn, name, value: sklearn.set_config(**{name: value}),
        is_default=lambda sklearn, name, value: _sklearn_defaults(sklearn)[name] == value,
        compared="(?!display|print_).*",
    ),
    "matplotlib": Row(
        get=lambda matplotlib: {name: matplotlib.rcParams[name] for name in _rc_names(matplotlib)},
        set=lambda matplotlib, name, value: matplotlib.rcParams.update({name: value}),
        is_default=lambda matplotlib, name, value: _is_equal(matplotlib.rcParamsDefault[name], value),
    ),
    "torch": Row(
        _get_torch, _set_torch, _defaults({name: row[2] for name, row in _TORCH.items()} | _TORCH_BACKENDS)
    ),
    "jax": Row(
        get=lambda jax: dict(jax.config.values),
        set=_set_jax,
        is_default=_is_jax_default,
        compared="jax_(enable_x64|default_matmul_precision)",
    ),
    "omegaconf": Row(
        get=lambda omegaconf: dict(_resolvers(omegaconf)),
        set=lambda omegaconf, name, resolver: _resolvers(omegaconf).update({name: resolver}),
        is_default=lambda _, name, resolver: (
            name.startswith("oc.") or name in ("hydra", "now", "python_version")
        ),
    ),
    "mlflow": Row(
        lambda m: dict(_get_autologging(m)), _set_autologging, _defaults({}), "", acts_on_others=True
    ),
}
