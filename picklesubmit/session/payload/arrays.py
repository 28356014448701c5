"""Pickling large arrays and tensors as plain buffers, so that tasks can map them instead of copying."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable
from typing import Any

from ...picklerunner.pickling.cloudpickle_internals import Recipe
from ...picklerunner.pickling.pickles import Reference, ReferringPickler

_LARGE = 1 << 20


class BufferPickler(ReferringPickler):
    def __init__(self, refer: Callable[[object], Reference | None]) -> None:
        super().__init__(refer)
        self._numpy, self._torch = sys.modules.get("numpy"), sys.modules.get("torch")

    def _reduce_instance(self, obj: Any) -> Any:
        recipe = None
        if type(obj) is getattr(self._numpy, "ndarray", None):
            recipe = _of_array(obj)
        elif type(obj) is getattr(self._torch, "Tensor", None):
            recipe = _of_tensor(obj, self._numpy, self._torch)
        # An object that belongs to a module still travels by name.
        return (recipe and (self._reduce_owned(obj) or recipe)) or super()._reduce_instance(obj)


def bytes_of_tensor(tensor: Any) -> Any:
    """A dense tensor's content as a NumPy array of bytes, since NumPy lacks some of torch's types."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.view(sys.modules["torch"].uint8).numpy()


def _of_array(array: Any) -> Recipe | None:
    """NumPy itself pickles dates, durations and views with gaps without a buffer, so convert those first."""
    if array.nbytes < _LARGE or array.dtype.hasobject or not array.dtype.isnative:
        return None
    if array.dtype.kind in "mM" and array.dtype.metadata is None:
        return operator.methodcaller("view", array.dtype), (array.view("i8"),)
    return None if array.flags.forc else array.copy("K").__reduce_ex__(5)


def _of_tensor(tensor: Any, numpy: Any, torch: Any) -> Recipe | None:
    with contextlib.suppress(Exception):  # NumPy lacks some of torch's types and layouts.
        is_plain = tensor.is_cpu and not (vars(tensor) or tensor.requires_grad or tensor.is_neg())
        if is_plain and tensor.is_contiguous() and tensor.nbytes >= _LARGE:
            # Tensor.numpy() would leave the user's own tensor unable to grow.
            array = numpy.from_dlpack(tensor)
            return (torch.from_numpy, (array,)) if array.flags.writeable else None
    return None
