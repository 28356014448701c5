"""Keeping a submission's folder here in step with the one on the far side.

Inputs go up once. Outcomes, logs and notes come down as they grow, and what is here is the only cursor, so
any process can carry on where another stopped.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ....errors import Diverged, SubmitError, Unreachable
from ....picklerunner.format import records
from ....picklerunner.format.layout import parse_attempt_file
from ....picklerunner.format.protocol import Marker
from ...hosts import agent
from ...hosts.connection import Frame, connection_for
from ...scheduler.replies import runs_of
from ...state import speaks_for_itself
from ...store.descriptions import Submission, is_copy
from ...store.scheduler_log import name_for_one_note
from ...store.transactions import Phase, facts_of, submission_numbers

# Nothing else is written, whatever the far side sends.
_ACCEPTED = re.compile(
    r"attempts/\d+\.\d+\.(marker|over|\d+\.rec)|logs/(\d+\.\d+\.(out|err)|job-[\w+]+\.log)|notes/\w[\w.-]*\.rec",
    re.ASCII,
)


class Mirror:
    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._connection = connection_for(submission.options)
        self._root = str(submission.node_folder.sweep.path)
        self._has_uploaded = False
        # Elements that have ended for good and are here in full.
        self._settled: set[int] = set()
        # Files that are to come down anew.
        self._to_refetch: set[str] = set()

    def upload(self, submissions: Sequence[Submission]) -> None:
        """``submissions`` are this one and the other roles of its group."""
        try:
            files = self._files_to_upload(submissions)
            self._has_uploaded = True

            def frames() -> Iterator[Frame]:
                yield _whole(".gitignore", b"*\n")
                for submission in submissions:
                    yield _whole(self._name_of(submission.folder.upload_stamp), b"")
                for path in files:
                    yield from _blocks(self._name_of(path), path)
                for submission in submissions:
                    description = _as_seen_there(submission).to_json()
                    yield _whole(self._name_of(submission.folder.description), description)

            folders = [
                self._name_of(path) for submission in submissions for path in submission.folder.subfolders
            ]
            self._connection.request("put", upload=frames, root=self._root, folders=folders)
        except Unreachable:
            self._has_uploaded = False  # There is no point in trying to take it back.
            raise
        except Diverged:
            raise
        except SubmitError as error:
            raise SubmitError(
                f"Cannot write the sweep. {error}. "
                "Free some space or quota there, or pass another remote_folder=."
            ) from None

    def _files_to_upload(self, submissions: Sequence[Submission]) -> list[Path]:
        sweep, own = self._submission.folder.sweep, {submission.number for submission in submissions}
        runner, every = (
            sweep.runner(self._submission.runner),
            map(sweep.submission, submission_numbers(sweep)),
        )
        origin = Path(facts_of(sweep.submission(0)).get("sweep", ""))
        if (
            origin != sweep.path
            and origin.name == sweep.path.name
            and is_copy(Submission.read(sweep.submission(0)))
        ):
            raise Diverged(
                f"This is a copy of {origin}, which owns {self._root}. Add to that, or rename the copy."
            )
        earlier = [folder for folder in every if folder.number < min(own)]
        # The far side has these from earlier submissions, unless its scratch space has been purged.
        needed = [
            runner.archive,
            runner.entry,
            *(path for folder in earlier for path in (folder.shared, folder.code)),
        ]
        needed = list(filter(Path.exists, needed))
        folders = [*earlier, *(submission.folder for submission in submissions)]
        signs = [
            path for folder in folders for path in (folder.path, folder.description, folder.upload_stamp)
        ]
        there = self._existing([*needed, *signs]) if earlier else set()
        if any(folder.description in there and folder.upload_stamp not in there for folder in folders):
            raise Diverged(
                f"{self._root} was retried or added to on the cluster itself, which this copy does not "
                "follow. Carry on with it there, or submit a new sweep."
            )
        if taken := [submission.number for submission in submissions if submission.folder.path in there]:
            raise Diverged(f"Another client has used submission {taken[0]} of {self._root}. Try again.")
        files = [sweep.manifest, *(path for path in needed if path not in there)]
        for submission in submissions:
            folder = submission.folder
            kept_here = {folder.description, *(folder.transaction(phase.value) for phase in Phase)}
            files += sorted(path for path in set(folder.path.rglob("*")) - kept_here if path.is_file())
        return files

    def discard(self, submissions: Sequence[Submission]) -> None:
        """Remove what ``upload`` has put there. A failure is passed over, as the refusal matters more."""
        with contextlib.suppress(SubmitError):
            if self._has_uploaded and self._submission.number == 0:
                self.remove_sweep()
            elif self._has_uploaded:
                for submission in submissions:
                    self._connection.request("remove", path=str(submission.node_folder.path))

    def remove_sweep(self) -> None:
        self._connection.request("remove", path=self._root)

    def send_note(self, chunks: records.Chunks) -> None:
        folder = self._submission.folder
        if self._existing([folder.description]):  # A client that was killed may never have uploaded it.
            note = _whole(self._name_of(folder.notes_of(name_for_one_note())), b"".join(chunks))
            self._connection.request("put", upload=lambda: [note], root=self._root, folders=[])

    def send_flags(self, flags: Sequence[Path]) -> None:
        empty = [_whole(self._name_of(flag), b"") for flag in flags]
        self._connection.request("put", upload=lambda: empty, root=self._root, folders=[])

    def mark_for_refetch(self, outcomes: Path) -> None:
        self._to_refetch.add(str(outcomes.relative_to(self._submission.folder.path)))
        if parsed := parse_attempt_file(outcomes.name):
            self._settled.discard(parsed[0])

    def pull(self, offsets: Mapping[str, int]) -> bool:
        """One round trip. Returns whether anything came. ``offsets`` has each job's first element."""
        root = self._submission.folder.path
        skipping: dict[str, Any] = {"settled": runs_of(self._settled), "offsets": dict(offsets)}
        names = [n for folder in agent.MIRRORED for n in agent.unsettled_files(str(root), folder, **skipping)]
        received: list[str] = []

        def store(header: dict[str, Any], data: bytes) -> None:
            if isinstance(header["name"], str) and _ACCEPTED.fullmatch(header["name"]):
                _store(root / header["name"], int(header["offset"]), data)
                received.append(header["name"])

        self._connection.request(
            "pull",
            on_frame=store,
            in_background=True,
            root=str(self._submission.node_folder.path),
            have={name: _extent(root / name) for name in names if name not in self._to_refetch},
            **skipping,
        )
        self._to_refetch.difference_update(received)
        elements = {
            parsed[0] for name in (*names, *received) if (parsed := parse_attempt_file(Path(name).name))
        }
        self._settled.update(filter(self.is_settled, elements))
        return bool(received)

    def is_settled(self, element: int) -> bool:
        folder = self._submission.folder
        attempt = folder.next_attempt(element) - 1
        marker = Marker.read(folder.marker(element, attempt))
        if not (marker and speaks_for_itself(marker)):
            return False
        # On NFS, the login node may see the marker before the outcomes.
        writers = range(self._submission.options.get("tasks_at_once") or self._submission.ranks)
        paths = [folder.outcomes(element, attempt, writer) for writer in writers]
        return sum(path.stat().st_size for path in paths if path.exists()) >= marker.written

    def _existing(self, paths: Sequence[Path]) -> set[Path]:
        """Those of the paths here whose counterparts the far side has."""
        missing = set(
            self._connection.request("missing", root=self._root, names=list(map(self._name_of, paths)))
        )
        return {path for path in paths if self._name_of(path) not in missing}

    def _name_of(self, path: Path) -> str:
        return str(path.relative_to(self._submission.folder.sweep.path))


def _as_seen_there(submission: Submission) -> Submission:
    """Without the host, so that ``load`` works on the cluster too."""
    options, asked = (
        {name: value for name, value in layer.items() if name != "host"}
        for layer in (submission.options, submission.asked)
    )
    return dataclasses.replace(submission, options=options, asked=asked, node_root=None)


def _whole(name: str, content: bytes) -> Frame:
    return {"name": name, "offset": 0, "last": True, "mode": 0o600}, content


def _blocks(name: str, path: Path) -> Iterator[Frame]:
    details = path.stat()
    with path.open("rb") as file:
        for offset in range(0, max(details.st_size, 1), agent.BLOCK):
            last, mode = offset + agent.BLOCK >= details.st_size, details.st_mode & stat.S_IRWXU
            yield {"name": name, "offset": offset, "last": last, "mode": mode}, file.read(agent.BLOCK)


def _extent(path: Path) -> list[int]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return [size, agent.tail_checksum(file, size)]


def _store(path: Path, offset: int, data: bytes) -> None:
    """Two processes that pull at once write the same bytes to the same places."""
    if path.suffix == ".marker":
        records.publish(path, [data])
        return
    descriptor = os.open(
        path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (0 if offset else os.O_TRUNC), 0o600
    )
    with open(descriptor, "wb") as file:
        if offset <= os.fstat(descriptor).st_size:  # A hole is not left; the next pull sends it again.
            file.seek(offset)
            file.write(data)
