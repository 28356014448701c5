"""Finding stored sweeps."""

from __future__ import annotations

import difflib
import os
from pathlib import Path
from typing import Any

from ..errors import NewerFormat, OptionError, PickleSubmitError, warn
from ..picklerunner.layout import DEFAULT_FOLDER, SweepFolder
from ..picklerunner.shared_disk import exists, patiently, surely_exists
from .hosts.posix import require_posix
from .store.descriptions import Manifest
from .sweep import Sweep
from .tracking.sweep_tracker import SweepTracker

PathName = str | os.PathLike[str]


def root_folder(folder: PathName | None) -> Path:
    require_posix()  # Every way to submit or open a sweep passes through here.
    if not isinstance(folder, str | os.PathLike | None):
        raise OptionError(f"folder={folder!r} is not valid. Expected a path.")
    return Path(os.path.abspath(os.path.expanduser(DEFAULT_FOLDER if folder is None else folder)))


def sweeps(folder: PathName | None = None) -> list[Sweep[Any]]:
    """Every sweep in ``folder``, oldest first. Nothing is unpickled."""
    return [Sweep(SweepTracker(found, trusted=False)) for found, _ in _scan(root_folder(folder))]


def load(name_or_path: PathName, *, folder: PathName | None = None, trust: bool = False) -> Sweep[Any]:
    """Open a sweep, whether it has ended or not, from any process.

    Args:
        name_or_path: A sweep's name, its folder, or the ``dest`` of ``to_array_batch_script``. Where several
            sweeps fit, the newest is taken, and a real one before any dry run.
        folder: Where to look for the name. The default is ``.picklesubmit`` in the working directory.
        trust: Open it even if another user could have written it. Loading a pickle can run any code.

    Raises:
        PickleSubmitError: There is no such sweep, or it is not trusted.
    """
    tracker = SweepTracker(_find(name_or_path, root_folder(folder)), trusted=trust)
    tracker.require_trust()
    return Sweep(tracker)


def newest(root: Path, name: str, dry_run: bool) -> SweepFolder | None:
    fitting = [
        found for found, manifest in _scan(root, name) if (manifest.name, manifest.dry_run) == (name, dry_run)
    ]
    return fitting[-1] if fitting else None


def _find(name_or_path: PathName, root: Path) -> SweepFolder:
    if not isinstance(name_or_path, str | os.PathLike):
        raise OptionError(f"{name_or_path!r} is not a sweep's name or folder. ps.sweeps() lists the sweeps.")
    name = os.fspath(name_or_path)
    is_name = isinstance(name_or_path, str) and not os.path.isabs(name)
    stored = _scan(root, wanted=name) if is_name else []
    fitting = [(found, manifest) for found, manifest in stored if name in (manifest.name, found.path.name)]
    if not fitting:
        path = root_folder(name)
        if surely_exists(SweepFolder(path).manifest):
            return SweepFolder(path)
        fitting = _scan(path)
    if fitting:
        return max(fitting, key=lambda pair: (not pair[1].dry_run, pair[1].created))[0]
    if not is_name:
        raise PickleSubmitError(
            f"There is no sweep in {name}. ps.sweeps(folder) lists the sweeps of a folder."
        )
    names = list(dict.fromkeys(manifest.name for _, manifest in reversed(stored)))
    close = difflib.get_close_matches(name, names, 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(map(repr, names[:10]))}."
    raise PickleSubmitError(
        f"There is no sweep named {name!r} in {root}. "
        + (advice if names else "It has no sweeps: pass folder= if they were submitted from elsewhere.")
    )


def _scan(root: Path, wanted: str | None = None) -> list[tuple[SweepFolder, Manifest]]:
    """A newer sweep of the ``wanted`` name is never passed over, or an older one would be taken for it."""
    found = []
    for path in patiently(lambda: list(root.iterdir()) if exists(root) and root.is_dir() else [], root):
        folder = SweepFolder(path)
        if not path.name.startswith(".") and surely_exists(folder.manifest):
            try:
                found.append((folder, Manifest.read(folder)))
            except PickleSubmitError as error:
                if isinstance(error, NewerFormat) and wanted in (error.name, path.name):
                    raise
                warn(f"Skipping a sweep. {error}")
    return sorted(found, key=lambda pair: pair[1].created)
