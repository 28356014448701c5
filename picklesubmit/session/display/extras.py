"""Libraries that only some features need."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def require(module: str, extra: str, feature: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"{feature} needs {package}, from picklesubmit's {extra!r} extra. Run: pip install {package}"
        ) from error


def shown_once(pyplot: Any, figure: Any) -> Any:
    """Returns the figure. A notebook would show it twice if pyplot kept it too."""
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)
    return figure
