"""Which memory-mapped files a submission's tasks can map too, and which they could not safely write to."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...errors import SerializationError
from ...picklerunner.pickling import pickles
from ..items import Call
from ..payload.memmaps import MOST_BYTES_READ, Maps
from .batch import TaskBatch
from .spec import SubmissionSpec

# On these, each node writes back whole pages, and so undoes what another has written to the same page.
_INCOHERENT = ("nfs", "cifs", "smb", "fuse.")
_MOUNTS = Path("/proc/self/mountinfo")


@contextlib.contextmanager
def sending(
    spec: SubmissionSpec, sweep: Path, batch: TaskBatch, tasks_by_element: Mapping[int, Sequence[int]]
) -> Iterator[None]:
    """The block pickles the submission."""
    maps = Maps(sweep, functools.partial(_is_worth_mapping, spec, sweep))
    with maps.sending():
        yield
    if unreachable := [path for path in sorted(maps.writable) if not _can_reach(spec, path)]:
        where = f"on {spec.options['host']}" if "host" in spec.options else "in the container"
        cure = "open it inside the function" if "host" in spec.options else "add it to container_mounts="
        raise _refusal(unreachable[0], f"tasks {where} cannot reach that file", cure)
    has_several_nodes = (spec.request.shape.nodes or spec.request.shape.ranks) > 1 or bool(spec.request.roles)
    if spec.backend == "local" or not (has_several_nodes or len(tasks_by_element) > 1):
        return
    at_risk = set(filter(_is_incoherent, maps.writable))
    if shared := at_risk if has_several_nodes else at_risk and _shared_among_tasks(at_risk, batch):
        raise _refusal(
            min(shared),
            "on NFS, nodes that write to one file in this way undo each other's writes",
            "give each task a file of its own, or pass workers=1",
        )


def _refusal(path: str, why: str, cure: str) -> SerializationError:
    return SerializationError(
        f"Cannot send the writable memory map of {path}: {why}. Nothing was queued. "
        f"If the tasks only read it, open it with mode 'r'. Otherwise return the values, or {cure}."
    )


def _can_reach(spec: SubmissionSpec, path: str) -> bool:
    if "host" in spec.options or not (container := spec.request.container):
        return "host" not in spec.options
    mounts = (mount.split(":") for mount in container.mounts)
    folders = [spec.request.working_directory, *(source for source, target, *_ in mounts if source == target)]
    return any(map(Path(path).is_relative_to, folders))


def _is_worth_mapping(spec: SubmissionSpec, sweep: Path, path: str) -> bool:
    """A temporary file may be gone when the tasks start, or lie on this machine's own disk."""
    folders = [
        folder for folder in (tempfile.gettempdir(), "/tmp", "/dev/shm") if Path(path).is_relative_to(folder)
    ]
    if folders and not Path(path).is_relative_to(spec.request.working_directory):
        is_in_sight = spec.backend == "local" or sweep.is_relative_to(folders[0])
        if not is_in_sight or os.path.getsize(path) <= MOST_BYTES_READ:
            return False
    return _can_reach(spec, path)


def _is_incoherent(path: str) -> bool:
    with contextlib.suppress(OSError):
        device = os.stat(path).st_dev
        for fields in map(str.split, _MOUNTS.read_text(errors="replace").splitlines()):
            if fields[2] == f"{os.major(device)}:{os.minor(device)}":
                return f"{fields[fields.index('-') + 1]}.".startswith(_INCOHERENT)
    return False


def _shared_among_tasks(paths: set[str], batch: TaskBatch) -> set[str]:
    """A file that no call has is a module's, which every task gets."""

    def files_in(value: object) -> set[str]:
        with (maps := Maps()).sending():
            pickles.dump(value)
        return maps.writable & paths

    seen = files_in(batch.function)
    if seen:
        return seen
    for call in (task_input.call for task_input in batch.inputs if isinstance(task_input.call, Call)):
        if (own := files_in((call.args, call.kwargs))) & seen:
            return own & seen
        seen |= own
    return paths - seen
