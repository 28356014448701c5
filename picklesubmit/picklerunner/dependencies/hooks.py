"""The hooks that tell a recorder which files Python opens, and which variables the user's code reads."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..system import callers, import_hook
from . import compiled, entries, named
from .recorder import Recorder

_CREATES = os.O_CREAT | os.O_TRUNC | os.O_WRONLY
_SHELL_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
# os.getenv, and methods such as os.environ.get, pass through these modules.
_PASS_ON_VARIABLES = ("os", "collections.abc", "_collections_abc")
# These look up the variables that the user's config names, as in "${oc.env:DATA}".
_CONFIG_LIBRARIES = ("omegaconf.",)


def install(recorder: Recorder) -> None:
    _watch_files(recorder)
    _watch_variables(recorder)
    import_hook.on_import(dict.fromkeys(compiled.CALLS, functools.partial(compiled.adapt, recorder)))


def _watch_files(recorder: Recorder) -> None:
    """An audit hook is called for every event, and cannot be removed. So the usual path must be short."""
    files = recorder.files

    def find_origin() -> callers.Origin | None:
        return callers.origin_of(sys._getframe(2).f_back)  # Beyond this function, the handler and the hook.

    def on_open(path: Any, _: object, flags: int) -> None:
        if not isinstance(path, int) and (origin := find_origin()):
            use = files.write if flags & _CREATES else files.name if flags & os.O_RDWR else files.read
            use(os.fsdecode(path), origin)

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
            for word in {*texts, *words}:
                for path in _files_for(os.path.join(os.fsdecode(folder or ""), word)):
                    files.name(path, origin)
            for name in _SHELL_VARIABLE.findall(" ".join(texts)) if origin.is_user else ():
                recorder.read_variable(name)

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
            if event == "open" and type(arguments[0]) is str:  # Of a million images, most come only this far.
                whole = files.folders_written if arguments[2] & _CREATES else files.folders_read
                if arguments[0].rpartition("/")[0] in whole:
                    return
            # If the path is not valid, the call itself is about to say so.
            with contextlib.suppress(TypeError, ValueError, OSError):
                handlers[event](*(arguments[1:3] if event == "subprocess.Popen" else arguments))

    sys.addaudithook(hook)


def _watch_variables(recorder: Recorder) -> None:
    """Reading a variable raises no audit event, so two methods of ``os.environ`` are wrapped."""
    environ: Any = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__
    # Copying the environment reads every variable, using the very name objects that the iteration gave. That
    # tells such reads from the user's own.
    iterated: dict[str, str] = {}

    def get_and_record(self: Any, name: str) -> Any:
        if (
            recorder.is_recording
            and type(name) is str
            and iterated.get(name) is not name
            and _asks_for_user(sys._getframe(1))
        ):
            recorder.read_variable(name)
        return get(self, name)

    def iterate_and_remember(self: Any) -> Iterator[str]:
        if recorder.is_recording and _asks_for_user(sys._getframe(1)):
            recorder.read_variable(entries.ALL_VARIABLES)
        for name in iterate(self):
            if len(name) > 1:  # Python has only one object for each single letter.
                iterated[name] = name
            yield name

    environ.__getitem__, environ.__iter__ = get_and_record, iterate_and_remember


def _files_for(word: str) -> list[str]:
    import glob  # Whoever runs a command has imported far more already.

    return list(filter(os.path.isfile, glob.glob(word) if "*" in word else [word]))


def _asks_for_user(innermost: FrameType) -> bool:
    frame = next((frame for frame in callers.stack(innermost) if not _passes_on_variables(frame)), None)
    if frame is None:
        return False
    is_config = str(frame.f_globals.get("__name__")).startswith(_CONFIG_LIBRARIES)
    return is_config or callers.owner_of(frame) is callers.Owner.USER


def _passes_on_variables(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _PASS_ON_VARIABLES or frame.f_code.co_name == "expandvars"
