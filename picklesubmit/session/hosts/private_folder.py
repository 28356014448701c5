"""A folder on this machine that only this user can reach, for locks and sockets."""

from __future__ import annotations

import os
import stat


def private_folder() -> str | None:
    """The folder's path, or ``None`` if somebody else has taken its name."""
    # Not TMPDIR, which may differ between two shells, lie on NFS, or be too long for a socket's name.
    folder = f"/tmp/picklesubmit-{os.getuid()}"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        details = os.lstat(folder)
    except OSError:
        return None
    is_private = details.st_uid == os.getuid() and not details.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return folder if is_private and stat.S_ISDIR(details.st_mode) else None
