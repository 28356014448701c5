"""The project folder in format-1-c886c99.tar.gz, as that commit left it. Its write.py made the sweeps.

Scripts and pickles hold absolute paths, so it is unpacked where it was written, for one test at a time.
"""

import contextlib
import fcntl
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ARCHIVE = Path(__file__).with_name("format-1-c886c99.tar.gz")
ROOT = Path("/tmp/picklesubmit-fixture")
PROJECT = ROOT / "project"
_VERSION = re.compile(r'(start\.py |"python_version":")3\.11')


@contextlib.contextmanager
def unpacked():
    """Moves into the project, and gives the module that has its tasks."""
    with open(f"{ROOT}.lock", "w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(ROOT, ignore_errors=True)
        ROOT.mkdir()
        try:
            subprocess.run(["tar", "--no-same-owner", "-xzf", ARCHIVE, "-C", ROOT], check=True)
            _provide_python()
            patch.chdir(PROJECT)
            patch.syspath_prepend(PROJECT)
            yield __import__("trials")
        finally:
            for name in ("trials", "plugins.extra"):
                sys.modules.pop(name, None)
            shutil.rmtree(ROOT, ignore_errors=True)


def _provide_python():
    """It has no packages, so a stored job can only run its own runner.zip. Any version loads these tasks."""
    venv.create(ROOT / "venv", symlinks=True)
    version = "{}.{}".format(*sys.version_info)
    for name in ("helper.sh", "submission.json"):
        for path in PROJECT.glob(f".picklesubmit/*/submissions/*/{name}"):
            path.write_text(
                re.sub(r'(start\.py |"python_version":")3\.11', rf"\g<1>{version}", path.read_text())
            )
