"""Mounts that only this process and its children see, and that go when they do."""

import ctypes
import os
import subprocess

from . import Unavailable

_CLONE_NEWNS = 0x20000
# A worker must stay in the mounts that it inherits, as its cluster runs in those.
_DONE_VARIABLE = "TEST_HAS_PRIVATE_MOUNTS"


def go_private():
    """Only the calling thread moves, so call it from the main one, before anything is started."""
    if _DONE_VARIABLE in os.environ:
        return
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise Unavailable(f"cannot have mounts of its own: {os.strerror(ctypes.get_errno())}")
    mount("--make-rprivate", "/")
    os.environ[_DONE_VARIABLE] = "1"


def cover(target, source):
    go_private()
    mount("--bind", source, target)


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)
