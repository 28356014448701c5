"""Copying a task's workdir from the far side, when it is asked for."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from ....errors import Unreachable, warn
from ....picklerunner.format import records
from ...hosts.connection import connection_for
from ...store.descriptions import Submission


def fetch(submission: Submission, task: int, only: str | None) -> None:
    """Copy the files that are new or changed, or ``only`` that one. Drop the copies of deleted files."""
    since = submission.afresh_since.get(str(task), 0)
    here = submission.folder.sweep.workdir(task, since)
    workdir, fetched_list = here.path, here.fetched_list
    workdir.parent.mkdir(exist_ok=True)
    workdir.mkdir(exist_ok=True)
    # By name, the stamp that each copied file had on the far side.
    fetched = json.loads(fetched_list.read_bytes()) if fetched_list.exists() else {}
    draft = fetched_list.with_name(f".{fetched_list.name}.{os.urandom(4).hex()}")

    def store(header: dict[str, Any], data: bytes) -> None:
        with draft.open("ab" if header["offset"] else "wb") as file:
            file.write(data)
        if header["last"] and (path := _inside(workdir, header["name"])):
            _make_way_for(path)
            draft.replace(path)
            fetched[header["name"]] = header["stamp"]

    try:
        there = connection_for(submission.options).request(
            "get",
            on_frame=store,
            root=str(submission.node_folder.sweep.workdir(task, since).path),
            have={name: stamp for name, stamp in fetched.items() if (workdir / name).is_file()},
            only=only,
        )
        for name in (fetched.keys() if only is None else fetched.keys() & {only}) - set(there):
            del fetched[name]
            if (path := _inside(workdir, name)) and path.is_file():
                path.unlink()
    except Unreachable as error:
        if not (only in fetched if only else fetched):
            raise
        warn(f"{error}\nUntil it is back, you see the task's files as they were last fetched.")
    finally:
        draft.unlink(missing_ok=True)
        records.publish_json(fetched_list, fetched)


def _make_way_for(path: Path) -> None:
    """On the far side, a file may have become a folder, or a folder a file."""
    for parent in filter(Path.is_file, path.parents):
        parent.unlink()
    if path.is_dir():
        shutil.rmtree(path)
    path.parent.mkdir(parents=True, exist_ok=True)


def _inside(workdir: Path, name: str) -> Path | None:
    """Nothing is written outside the workdir, whatever the far side sends."""
    path = PurePosixPath(name)
    return workdir / path if path.parts and not path.is_absolute() and ".." not in path.parts else None
