"""The copy of picklesubmit and its libraries that goes with each sweep.

The nodes then need none of them installed, and queued tasks are safe from an upgrade.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import io
import marshal
import pkgutil
import sys
import zipfile
from importlib.machinery import SourceFileLoader
from pathlib import Path

from ...picklerunner.format import records
from ...picklerunner.format.layout import SweepFolder

PACKAGE = Path(__file__).parents[2]
# Beside cloudpickle, what a task needs in order to read a sweep or to submit one. The node's own come first.
_LIBRARIES = (
    "cloudpickle",
    "deepmerge",
    "typing_extensions",
    *(["tomli"] if sys.version_info < (3, 11) else []),
)
_SOURCE_SUFFIXES = (".py", ".sh")
# A worker imports these, and cannot cache the bytecode of an archive.
_COMPILED = ("cloudpickle/", "picklesubmit/picklerunner/", "picklesubmit/__init__.py")
# Bytecode that is not checked against its source: see PEP 552.
_BYTECODE_HEADER = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)


def ship_runner(sweep: SweepFolder) -> str:
    """Returns the copy's version. Submissions of one version share it."""
    version, entry, archive = _copy()
    folder = sweep.runner(version)
    if not folder.entry.exists():
        folder.path.mkdir(parents=True, exist_ok=True)
        records.publish(folder.archive, [archive])
        records.publish(folder.entry, [entry])
    return version


def source_of(name: str) -> bytes:
    """Of one of our own files, also where this process runs from an archive."""
    return pkgutil.get_data(PACKAGE.name, name) or b""


@functools.cache
def _copy() -> tuple[str, bytes, bytes]:
    """Its version, its entry and its archive."""
    content = _archive()
    # The version goes by the sources, as the same bytecode is not always written the same way.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        sources = [file for file in archive.infolist() if file.filename.endswith(_SOURCE_SUFFIXES)]
    checksums = [(file.filename, file.CRC) for file in sources]
    version = hashlib.sha256(repr(checksums).encode()).hexdigest()[:8]
    return version, source_of("picklerunner/start.py"), content


def _archive() -> bytes:
    if PACKAGE.parent.is_file():  # This process is a task, submitting more.
        return PACKAGE.parent.read_bytes()
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for module in map(importlib.import_module, ("picklesubmit", *_LIBRARIES)):
            top = Path(str(module.__file__))
            is_package = hasattr(module, "__path__")
            sources = (path for suffix in _SOURCE_SUFFIXES for path in top.parent.rglob(f"*{suffix}"))
            for path in sorted(sources) if is_package else [top]:
                name = path.relative_to(top.parents[1] if is_package else top.parent).as_posix()
                archive.writestr(name, path.read_bytes())
                if name.startswith(_COMPILED):
                    code = SourceFileLoader(name, str(path)).get_code(name)
                    # Every task would spend some milliseconds on inflating it.
                    archive.writestr(f"{name}c", _BYTECODE_HEADER + marshal.dumps(code), zipfile.ZIP_STORED)
    return content.getvalue()
