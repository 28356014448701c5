"""The mark of a side, and the ways to measure that sides have in common."""

import ctypes
import fcntl
import os
import resource
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path

Figures = dict[str, float]
WORKERS = 8
SCALE_VARIABLE = "PICKLESUBMIT_BENCH_SCALE"

_CLONE_NEWNET, _SET_INTERFACE_FLAGS, _UP = 0x40000000, 0x8914, 1


def side(function: Callable[[], Figures]) -> Callable[[], Figures]:
    """Mark a function for sides.py to find.

    A registry here would travel with the tasks, and each worker would then import every side's module.
    """
    function.is_side = True
    return function


def scaled(count: int) -> int:
    """The count under ``--scale``."""
    return max(2, round(count * float(os.environ.get(SCALE_VARIABLE, 1))))


def timed(action: Callable[[], object]) -> Figures:
    start = time.perf_counter()
    action()
    return {"seconds": time.perf_counter() - start}


def on_disk() -> Figures:
    sizes = [path.stat().st_size for path in Path().rglob("*") if path.is_file()]
    return {"files": len(sizes), "megabytes": sum(sizes) / 1e6}


def peak_memory() -> Figures:
    return {"client megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}


def keep_to_loopback() -> None:
    """Moves this process to a network of its own that has only loopback."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot have a network of its own")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
