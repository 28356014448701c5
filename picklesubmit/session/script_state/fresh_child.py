"""The child process of fresh_import.py, which imports the user's modules and describes their values."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
import io
import os
import pickle
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple, NoReturn

from ...picklerunner.script_state import library_settings
from ...picklerunner.system.file_versions import version_of
from ...picklerunner.system.user_modules import is_installed, library
from ...picklerunner.usercode import random_streams
from ..usercode.places import Place
from . import outlines, patches
from .outlines import Outline
from .value_digests import digest_of

_DESTROYING = ("os.remove", "os.rename", "os.truncate", "shutil.rmtree")


class Fresh(NamedTuple):
    """The result of a fresh import."""

    # A module whose import has failed is missing.
    modules: dict[str, Outline] = {}  # noqa: RUF012
    patches: dict[Place, bytes] = {}  # noqa: RUF012
    # By library, the settings that the modules have changed.
    settings: dict[str, list[str]] = {}  # noqa: RUF012
    # The environment variables and the files that the import has read.
    variables: Sequence[str] = ()
    files: Sequence[str] = ()
    has_timed_out: bool = False
    # The files that the import would have emptied, and those of them that are memory maps.
    emptied: Sequence[str] = ()
    new_maps: Sequence[str] = ()

    def inputs(self) -> list[object]:
        return [*map(os.environ.get, self.variables), *map(version_of, self.files)]


class Request(NamedTuple):
    # For each module in order, its file and that file's content.
    sources: tuple[tuple[str, str, bytes], ...]
    # Packages that have no file.
    packages: tuple[str, ...]
    argv: tuple[str, ...]
    directory: str
    clock_shift: str


class _Sources(SourceFileLoader):
    """Finds and loads the request's modules from the content in the request, wherever their files are."""

    def __init__(self, request: Request) -> None:
        self._files = {name: file for name, file, _ in request.sources}
        self._contents = {file: content for _, file, content in request.sources}
        self._packages = request.packages

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in self._files:
            return importlib.util.spec_from_file_location(name, self._files[name], loader=self)
        return ModuleSpec(name, None, is_package=True) if name in self._packages else None

    def get_filename(self, name: str | None = None) -> str:
        return self._files[name or ""]

    def get_data(self, path: str) -> bytes:
        return self._contents[path] if path in self._contents else super().get_data(path)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        raise OSError("The cached bytecode may belong to another state of the file.")


class _TimeIsUp(BaseException):
    pass


def serve(descriptor: int) -> NoReturn:
    with open(descriptor, "r+b") as file:
        file.seek(0)
        request, seconds, scratch = pickle.load(file)
        sys.argv = list(request.argv)
        sys.meta_path.insert(0, _Sources(request))
        variables, files = _watch_reads()
        emptied, new_maps = _spare_files(request.directory, scratch)
        real_time, shift = time.time, int(request.clock_shift[:-6]) * 3671
        time.time = lambda: real_time() + shift
        names = [name for name, _, _ in request.sources]
        has_timed_out = not _import_all(names, seconds)
        read = sorted(variables), sorted(files)
        settings = {
            name: library_settings.not_default(name, v) for name, v in library_settings.current().items()
        }
        fresh = Fresh(
            outlines.of_modules(name for name in names if name in sys.modules),
            {place: digest_of(place.value()).hash for place in patches.find()},
            {name: [key for key in values if isinstance(key, str)] for name, values in settings.items()},
            *read,
            has_timed_out,
            emptied,
            new_maps,
        )
        file.seek(0, os.SEEK_END)
        pickle.dump(fresh, file)
    os._exit(0)  # The modules' exit handlers are the script's to run.


def _import_all(names: Sequence[str], seconds: int) -> bool:
    """Returns ``False`` if the time ran out."""

    def give_up(*_: object) -> NoReturn:
        raise _TimeIsUp

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        for name in names:
            # Reseed before each import. A task may import a module late, when no earlier module's seed holds.
            for home, generator in random_streams.GLOBAL_GENERATORS.items():
                if module := library(home):
                    generator.seed(module, int.from_bytes(os.urandom(8), "little"))
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
    except _TimeIsUp:
        return False
    finally:
        signal.alarm(0)
    return True


def _watch_reads() -> tuple[set[str], set[str]]:
    """Returns two sets, which collect the environment variables and the user's files read from now on."""
    variables: set[str] = set()
    files: set[str] = set()
    environ: Any = type(os.environ)
    get = environ.__getitem__

    def get_and_note(self: Any, name: Any) -> Any:
        # pytest changes its variable for each test, which would force a new fresh import every time.
        variables.update([name] if isinstance(name, str) and name != "PYTEST_CURRENT_TEST" else [])
        return get(self, name)

    def note_file(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and not isinstance(arguments[0], int)
            and not arguments[2] & (os.O_WRONLY | os.O_CREAT)
        ):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if not (
                is_installed(path) or path.startswith(("/proc/", "/sys/", "/dev/")) or path.endswith(".pyc")
            ):
                files.add(path)

    environ.__getitem__ = get_and_note
    sys.addaudithook(note_file)
    return variables, files


def _spare_files(directory: str, scratch: str) -> tuple[list[str], list[str]]:
    """Keep the import from emptying a log or clearing a folder, which by now may hold the script's results.

    A file that is opened with "w" is made in ``scratch`` instead, and any other destruction fails the import.
    Returns the lists that collect ``Fresh.emptied`` and ``Fresh.new_maps``.
    """
    real_open, began, emptied, new_maps = io.open, time.time_ns(), [], []

    def is_users(path: Any) -> bool:
        with contextlib.suppress(OSError, TypeError):
            details, name = os.stat(path), os.path.abspath(os.fsdecode(path))
            is_cache = "/." in name.removeprefix(directory) or is_installed(name)
            return details.st_ctime_ns < began and not is_cache and not name.startswith("/dev/")
        return False

    def open_elsewhere(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode and is_users(file):
            emptied.append(os.path.abspath(os.fsdecode(file)))
            if mode == "w+b" and sys._getframe(1).f_globals["__name__"].startswith("numpy."):
                new_maps.append(os.fsdecode(file))
            file = os.path.join(scratch, os.urandom(8).hex())
        return real_open(file, mode, *args, **kwargs)

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        destroys = event in _DESTROYING or (event == "open" and arguments[2] & os.O_TRUNC)
        if destroys and any(map(is_users, arguments[: 2 if event == "os.rename" else 1])):
            raise PermissionError("An import that is only for comparison must not destroy a file.")

    builtins.open = io.open = open_elsewhere
    sys.addaudithook(refuse)
    return emptied, new_maps
