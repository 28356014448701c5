"""The one check that this Python has the Unix facilities which sweeps depend on."""

from __future__ import annotations

from importlib import import_module

from ...errors import PickleSubmitError


def require_posix() -> None:
    """So that this error can be reached, the client imports Unix-only modules only inside functions."""
    for module in ("pwd", "fcntl"):
        try:
            import_module(module)
        except ImportError:
            raise PickleSubmitError(
                f"picklesubmit needs a Unix system, even with host=, and this Python has no {module} module. "
                "On Windows, install WSL (wsl --install) and run Python inside it."
            ) from None
