"""Finding stored sweeps."""

from __future__ import annotations

import contextlib
import difflib
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import OptionError, PickleSubmitError, warn
from ..picklerunner.format.layout import DEFAULT_FOLDER, SweepFolder
from ..picklerunner.system.shared_disk import exists, is_there, retry_io
from .hosts.posix import require_posix
from .store import folder_names, links
from .store.descriptions import Manifest
from .store.history import was_submitted
from .store.transactions import UNDER_WAY, Phase, await_end_of_latest, phase_of
from .sweep import Sweep
from .tracking import outcome_reads
from .tracking.sweep_tracker import SweepTracker

PathName = str | os.PathLike[str]


class _Found(NamedTuple):
    folder: SweepFolder
    manifest: Manifest
    # If not, the manifest is a guess from the folder's name, so that no older sweep is taken for this one.
    is_readable: bool

    def has_name(self, name: str) -> bool:
        return self.manifest.name == (name if self.is_readable else folder_names.slug(name))

    @property
    def time_in_name(self) -> float:
        return folder_names.parse(self.folder.path.name)[1]


def root_folder(folder: PathName | None) -> Path:
    require_posix()  # Every way to submit or open a sweep passes through here.
    if not isinstance(folder, str | os.PathLike | None):
        raise OptionError(f"folder={folder!r} is not valid. Expected a path.")
    return Path(os.path.abspath(os.path.expanduser(DEFAULT_FOLDER if folder is None else folder)))


def sweeps(folder: PathName | None = None) -> list[Sweep[Any]]:
    """Every sweep in ``folder``, oldest first. Nothing is unpickled. One that is damaged gives a warning."""
    opened: list[Sweep[Any]] = []
    for found in _scan(root_folder(folder)):
        try:
            opened.append(Sweep(SweepTracker(found.folder, trusted=False)))
        except (PickleSubmitError, OSError) as error:
            warn(f"Skipping a sweep. {error}")
    return opened


def load(name_or_path: PathName, *, folder: PathName | None = None, trust: bool = False) -> Sweep[Any]:
    """Open a sweep, whether it has ended or not, from any process.

    Args:
        name_or_path: A sweep's name, its folder, or the ``dest`` of ``to_array_batch_script``. Where several
            sweeps fit, the newest is taken, and a real one before any dry run. If the newest is still being
            submitted, that is waited for, since it may yet be refused.
        folder: Where to look for the name. The default is ``.picklesubmit`` in the working directory.
        trust: Open it even if another user could have written it. Loading a pickle can run any code.

    Raises:
        PickleSubmitError: There is no such sweep, the newest that fits cannot be read, or it is not trusted.
    """
    tracker = SweepTracker(_find(name_or_path, root_folder(folder)), trusted=trust)
    tracker.require_trust()
    if os.path.basename(os.path.normpath(name_or_path)) != tracker.folder.path.name:
        outcome_reads.note_loading(tracker)
    return Sweep(tracker)


def named(root: Path, name: str, dry_run: bool) -> list[Path]:
    """The folders of the real sweeps, or of the dry runs, that have the name. The oldest is first."""
    fitting = (found for found in _scan(root) if found.has_name(name))
    return [
        found.folder.path for found in fitting if found.manifest.dry_run == dry_run or not found.is_readable
    ]


def needed_by_live(root: Path) -> dict[str, str]:
    """By folder name, the sweeps that a live one leads to through any others, each with that one's name."""
    stored: dict[str, SweepFolder] = {}
    roots = [root.resolve()]
    for place in roots:
        for found in _scan(place) if os.access(place, os.R_OK) else ():
            stored[str(found.folder.path)] = found.folder
            roots += links.follower_roots(found.folder) - set(roots)
    needed: dict[str, str] = {}
    queue = [(folder, folder.path.name) for folder in stored.values() if _may_be_live(folder)]
    unmet = {folder.path.name for folder in stored.values()} - {live for _, live in queue}
    for folder, live in queue:
        # A result may be a sweep too, but only a later stage reads it.
        met = links.named_in(folder, unmet, in_results=folder.path.name != live)
        unmet -= met
        needed |= dict.fromkeys(met, live)
        queue += [(other, live) for other in stored.values() if other.path.name in met]
    return needed


def _may_be_live(folder: SweepFolder) -> bool:
    try:
        tracker = SweepTracker(folder, trusted=False)
        tracker.may_feed = False
        return Sweep[Any](tracker).is_live()
    except (PickleSubmitError, OSError):
        return True


def require_access(folder: SweepFolder) -> None:
    """For the newest sweep of a name. An older one must never stand in for it."""
    if _is_closed(folder):
        raise PickleSubmitError(
            f"Cannot read {folder.path}, the newest sweep of that name: permission denied. "
            "Ask its owner for access, give an older sweep's folder, or use another name= or folder=."
        )


def is_withdrawn(folder: SweepFolder) -> bool:
    """Waits until the sweep's creation has ended, and returns whether it was refused or removed."""
    first = folder.submission(0)
    with contextlib.suppress(OSError):
        if phase_of(first) in UNDER_WAY:
            await_end_of_latest(folder)
        if phase_of(first) is Phase.REFUSED:
            return True
    root = folder.path.parent  # It is listed, as a look-up may be answered from a cache.
    return folder.path.name not in retry_io(lambda: os.listdir(root), root)


def _find(name_or_path: PathName, root: Path) -> SweepFolder:
    if not isinstance(name_or_path, str | os.PathLike):
        raise OptionError(f"{name_or_path!r} is not a sweep's name or folder. ps.sweeps() lists the sweeps.")
    name = os.fspath(name_or_path)
    is_name = isinstance(name_or_path, str) and not os.path.isabs(name)
    stored = _scan(root) if is_name else []
    fitting = [found for found in stored if found.has_name(name) or name == found.folder.path.name]
    if not fitting:
        if _is_sweep(folder := SweepFolder(root_folder(name))):
            return folder
        fitting = _scan(folder.path)
    if fitting:
        fitting.sort(key=lambda found: not found.manifest.dry_run)
        while len(fitting) > 1 and is_withdrawn(fitting[-1].folder):
            fitting.pop()
        require_access(fitting[-1].folder)
        return fitting[-1].folder
    if not is_name:
        raise PickleSubmitError(
            f"There is no sweep in {name}. ps.sweeps(folder) lists the sweeps of a folder."
        )
    names = list(dict.fromkeys(found.manifest.name for found in reversed(stored)))
    close = difflib.get_close_matches(name, names, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(map(repr, names[:10]))}."
    raise PickleSubmitError(
        f"There is no sweep named {name!r} in {root}. "
        + (advice if names else "It has no sweeps: pass folder= if they were submitted from elsewhere.")
    )


def _is_closed(folder: SweepFolder) -> bool:
    """Whether it is named like a sweep's folder, but this user may not look inside."""
    try:
        folder.submission(0).description.stat()
    except OSError as error:
        return isinstance(error, PermissionError) and folder_names.parse(folder.path.name)[1] > 0
    return False


def _is_sweep(folder: SweepFolder) -> bool:
    def look() -> bool:
        first = folder.submission(0)
        if not is_there(folder.manifest):
            return was_submitted(first) or _is_closed(folder)
        return not exists(first.transaction(Phase.REFUSED.value))  # Its client is about to remove it.

    return retry_io(look, folder.path)


def _scan(root: Path) -> list[_Found]:
    """The oldest is first."""
    found = []
    for path in retry_io(lambda: list(root.iterdir()) if is_there(root) and root.is_dir() else [], root):
        if not path.name.startswith(".") and _is_sweep(folder := SweepFolder(path)):
            try:
                found.append(_Found(folder, Manifest.read(folder), True))
            except PickleSubmitError:
                found.append(_Found(folder, Manifest(*folder_names.parse(path.name), dry_run=False), False))

    def age_order(sweep: _Found) -> tuple[float, bool]:
        if sweep.is_readable:
            return sweep.manifest.created, False
        # The time in a name is in the submitter's zone, so it is also compared with the other names.
        older = [other for other in found if 0 < other.time_in_name <= sweep.time_in_name]
        return max(other.manifest.created for other in (sweep, *older)), True

    return sorted(found, key=age_order)
