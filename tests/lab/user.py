"""An ordinary user, who exists only for this process and its children."""

import contextlib
import os
import pwd
import tempfile
from pathlib import Path

from . import mounts

NAME = "researcher"


def create(needs):
    """``needs`` are folders that the user must be able to read, such as a Python in root's home."""
    number = max(each.pw_uid for each in pwd.getpwall() if each.pw_uid < 60000) + 5000
    entries = {
        "/etc/passwd": f"{NAME}:*:{number}:{number}::/tmp:/bin/bash\n",
        "/etc/group": f"{NAME}:*:{number}:\n",
    }
    for name, entry in entries.items():
        with tempfile.NamedTemporaryFile("w") as copy:
            copy.write(Path(name).read_text() + entry)
            copy.flush()
            os.chmod(copy.name, 0o644)
            mounts.cover(name, copy.name)
    _lead_to([path for folder in needs for path in Path(folder).resolve().iterdir()])
    os.environ["TMPDIR"] = tempfile.tempdir = "/tmp"  # Root's own may be closed.


def _lead_to(paths):
    """A closed folder on the way is covered by an open one, which holds nothing but these."""
    handles = {path: os.open(path, os.O_PATH) for path in sorted(set(paths)) if path.exists()}
    for path, handle in handles.items():
        if closed := [above for above in path.parents if above.exists() and not above.stat().st_mode & 1]:
            mounts.mount("--types=tmpfs", "--options=mode=755", "none", closed[-1])
        if not path.exists():
            source = f"/proc/{os.getpid()}/fd/{handle}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if os.path.isdir(source) else path.touch()
            mounts.mount("--bind", "--no-canonicalize", source, path)
        os.close(handle)


@contextlib.contextmanager
def logged_in():
    """Root stays as the saved id, to return to. The programs that are started do not inherit that."""
    entry, groups = pwd.getpwnam(NAME), os.getgroups()
    os.setgroups([])
    os.setresgid(entry.pw_gid, entry.pw_gid, 0)
    os.setresuid(entry.pw_uid, entry.pw_uid, 0)
    try:
        yield
    finally:
        become_root()
        os.setgroups(groups)


def become_root():
    os.setresuid(0, 0, 0)
    os.setresgid(0, 0, 0)
