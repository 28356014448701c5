"""Telling a recorder of the files that Python opens, and of the variables that the user's code reads."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from . import callers, entries, named
from .recorder import Recorder

_CREATES = os.O_CREAT | os.O_TRUNC | os.O_WRONLY
# os.getenv, and methods such as os.environ.get, pass through these modules.
_PASS_ON_VARIABLES = ("os", "collections.abc", "_collections_abc")


def watch_files(recorder: Recorder) -> None:
    """An audit hook is called for every event, and cannot be removed. So the usual path must be short."""
    files = recorder.files

    def find_origin() -> callers.Origin | None:
        return callers.origin_of(sys._getframe(2).f_back)  # Beyond this function, the handler and the hook.

    def on_open(path: Any, _: object, flags: int) -> None:
        if isinstance(path, int):
            return
        path = path if type(path) is str else os.fsdecode(path)
        if flags & _CREATES:
            if path.rpartition("/")[0] not in files.folders_written and (origin := find_origin()):
                files.write(path, origin)
        elif path.rpartition("/")[0] not in files.folders_read and (origin := find_origin()):
            (files.name if flags & os.O_RDWR else files.read)(path, origin)

    def on_listing(path: Any) -> None:
        if not isinstance(path, int) and (origin := find_origin()):
            files.list_folder(os.fsdecode(path or "."), origin)

    def on_move(source: Any, target: Any, *folder_descriptors: int) -> None:
        if max(folder_descriptors) < 0 and (origin := find_origin()):
            files.write(os.fsdecode(source), origin)
            files.write(os.fsdecode(target), origin)

    def on_link(_: object, target: Any, *folder_descriptors: int) -> None:
        if max(folder_descriptors) < 0 and (origin := find_origin()):
            files.write(os.fsdecode(target), origin)

    def on_new_folder(path: Any, _: int, folder_descriptor: int) -> None:
        if folder_descriptor < 0 and (origin := find_origin()) and not os.path.isdir(path):
            files.write(os.fsdecode(path), origin, entries.NEW_FOLDER)

    def on_removal(path: Any, folder_descriptor: int) -> None:
        if folder_descriptor < 0 and (origin := find_origin()):
            files.write(os.fsdecode(path), origin)

    def on_command(command: Any, folder: Any = None) -> None:
        parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
        texts = list(map(os.fsdecode, parts))
        if origin := find_origin():
            words, targets = named.words_of_command(" ".join(texts))
            for path in (os.path.join(os.fsdecode(folder or ""), word) for word in targets):
                files.write(path, origin)
            for path in (os.path.join(os.fsdecode(folder or ""), word) for word in {*texts, *words}):
                if os.path.isfile(path):
                    files.name(path, origin)

    handlers: dict[str, Callable[..., None]] = {
        "open": on_open,
        "sqlite3.connect": on_command,
        "os.system": on_command,
        "subprocess.Popen": on_command,
        "os.listdir": on_listing,
        "os.scandir": on_listing,
        "os.rename": on_move,
        "os.link": on_link,
        "os.symlink": on_link,
        "os.mkdir": on_new_folder,
        "os.remove": on_removal,
        "os.chdir": lambda _: files.forget_relative_paths(),
        "glob.glob/2": lambda pattern, _, root, __: files.expect_glob(
            os.fsdecode(root or "."), os.fsdecode(pattern)
        ),
        "pathlib.Path.glob": lambda root, pattern: files.expect_glob(str(root), str(pattern)),
        "pathlib.Path.rglob": lambda root, pattern: files.expect_glob(str(root), f"**/{pattern}"),
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers and recorder.is_recording:
            try:  # noqa: SIM105 (This runs for every file, and suppress() would double its cost.)
                handlers[event](*(arguments[1:3] if event == "subprocess.Popen" else arguments))
            except (TypeError, ValueError, OSError):
                pass  # It is no valid path, which the call itself is about to say.

    sys.addaudithook(hook)


def watch_variables(recorder: Recorder) -> None:
    """Reading a variable raises no audit event, so two methods of ``os.environ`` are wrapped."""
    environ: Any = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__
    # A copy of the environment reads every variable, by the very objects that the iteration gave.
    iterated: dict[str, str] = {}

    def get_and_record(self: Any, name: str) -> Any:
        if recorder.is_recording and type(name) is str and iterated.get(name) is not name:
            frames = callers.stack(sys._getframe(1))
            frame = next((frame for frame in frames if not _passes_on_variables(frame)), None)
            if frame and callers.owner_of(frame) is callers.Owner.USER:
                recorder.read_variable(name)
        return get(self, name)

    def iterate_and_remember(self: Any) -> Iterator[str]:
        for name in iterate(self):
            if len(name) > 1:  # Python has only one object for each single letter.
                iterated[name] = name
            yield name

    environ.__getitem__, environ.__iter__ = get_and_record, iterate_and_remember


def _passes_on_variables(frame: Any) -> bool:
    return frame.f_globals.get("__name__") in _PASS_ON_VARIABLES or frame.f_code.co_name == "expandvars"
