"""Importing the user's modules afresh in a child process, to learn what the node's own import will give."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any, NamedTuple, NoReturn

from ...errors import SubmitError, warn
from ...picklerunner import library_settings, streams
from ...picklerunner.modules import is_installed, library, user_modules
from . import outlines, patches, pinning
from .outlines import Outline
from .places import Place
from .value_digests import digest_of

SECONDS_TO_IMPORT = 60
_CHILD_VARIABLE = "PICKLESUBMIT_FRESH_IMPORT"
_MOST_KEPT = 16
# Each import gets a clock that is off by one of these, so that a name made from the time is seen to vary.
_CLOCK_SHIFTS = ("23:37:11", "-23:41:29")
_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, "../../../.."))


class Fresh(NamedTuple):
    """What the import has given."""

    # A module whose import has failed is missing.
    modules: dict[str, Outline] = {}  # noqa: RUF012
    patches: dict[Place, bytes] = {}  # noqa: RUF012
    # By library, the settings that the modules have changed.
    settings: dict[str, list[str]] = {}  # noqa: RUF012
    # What it has read besides the sources.
    variables: Sequence[str] = ()
    files: Sequence[str] = ()
    has_timed_out: bool = False

    def inputs(self) -> list[object]:
        return [*map(os.environ.get, self.variables), *map(_stamp, self.files)]


class _Request(NamedTuple):
    # For each module in order, its file and that file's content.
    sources: tuple[tuple[str, str, bytes], ...]
    # Packages that have no file.
    packages: tuple[str, ...]
    argv: tuple[str, ...]
    directory: str
    clock_shift: str


_kept: dict[_Request, tuple[Fresh, list[object]]] = {}


def of(modules: Sequence[str], packages: Sequence[str], argv: Sequence[str], *, again: bool = False) -> Fresh:
    """Only a change to what the import reads leads to a new one. ``again`` gives a second, to compare."""
    sources = []
    for name in modules:
        with contextlib.suppress(OSError):
            sources.append((name, file := user_modules()[name], pinning.read(file).content))
    if not sources:
        return Fresh()
    request = _Request(tuple(sources), tuple(packages), tuple(argv), os.getcwd(), _CLOCK_SHIFTS[again])
    fresh, inputs = _kept.pop(request, (None, []))
    if fresh is None or fresh.inputs() != inputs:
        fresh = _run_child(request)
        if fresh.has_timed_out and not again:
            slow = next(name for name, _, _ in sources if name not in fresh.modules)
            warn(
                f"Importing {slow} takes more than {SECONDS_TO_IMPORT} s, so all its values travel to the "
                "tasks as they are here, even a device. Move the slow work into a function."
            )
    _kept[request] = fresh, fresh.inputs()
    for old in list(_kept)[:-_MOST_KEPT]:
        _kept.pop(old, None)
    return fresh


def refuse_in_child() -> None:
    """A module may submit on import, which it must not do a second time for our sake."""
    if os.environ.get(_CHILD_VARIABLE):
        raise SubmitError("This process only imports modules for comparison, and must not submit.")


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        details = os.stat(path)
    except OSError:
        return None
    return details.st_size, details.st_mtime_ns


def _run_child(request: _Request) -> Fresh:
    """The two talk through a file, since a process that an import leaves behind would keep a pipe open."""
    program = (
        f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"
    )
    path = [entry for entry in sys.path if isinstance(entry, str)]
    with tempfile.TemporaryFile() as file:
        pickle.dump((request, SECONDS_TO_IMPORT), file)
        file.flush()
        flags = ["-B", *["-O"] * sys.flags.optimize]
        child = subprocess.Popen(
            [sys.executable, *flags, "-c", program, str(file.fileno()), *path, _PACKAGE_PARENT],
            env=os.environ | {_CHILD_VARIABLE: "1", "TZ": f"XXX{request.clock_shift}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[file.fileno()],
            start_new_session=True,
        )
        try:
            child.wait(2 * SECONDS_TO_IMPORT)
        except subprocess.TimeoutExpired:
            return Fresh(has_timed_out=True)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        file.seek(0)
        pickle.load(file)
        try:
            fresh: Fresh = pickle.load(file)
        except (EOFError, pickle.UnpicklingError):  # An import has ended the process.
            return Fresh()
        return fresh


class _Sources(SourceFileLoader):
    """As a finder, it gives the modules that it was made with, wherever their files are."""

    def __init__(self, request: _Request) -> None:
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


def _serve(descriptor: int) -> NoReturn:
    with open(descriptor, "r+b") as file:
        file.seek(0)
        request, seconds = pickle.load(file)
        sys.argv = list(request.argv)
        sys.meta_path.insert(0, _Sources(request))
        variables, files = _watch_reads()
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
            # A task may import a module midway, when an earlier module's seed no longer holds.
            for home, generator in streams.GLOBAL_GENERATORS.items():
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
    """The sets that fill with the variables, and with the user's files, that are read from now on."""
    variables: set[str] = set()
    files: set[str] = set()
    environ: Any = type(os.environ)
    get = environ.__getitem__

    def get_and_note(self: Any, name: Any) -> Any:
        # pytest sets this for each test, which would undo the saving there.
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
