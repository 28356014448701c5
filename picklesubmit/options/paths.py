"""Options that are paths on the nodes. They are made absolute only once it is known which host is meant."""

from __future__ import annotations

import os
import re

from .layers import Layer

_IMAGE_FILE = re.compile(r"[/.~]|.*\.(sif|simg|img|sqsh)$")


def anchor(options: Layer, directory: str, home: str | None = None) -> Layer:
    """Relative paths start at ``directory``. ``home`` is given only if that is on another host."""
    anchored = dict(options)

    def absolute(path: str) -> str:
        if home is None:
            path = os.path.expanduser(path)
        elif path.partition("/")[0] == "~":
            path = home + path[1:]
        return os.path.normpath(os.path.join(directory, path))

    for name in ("chdir", "remote_folder"):
        if options.get(name) and (name == "chdir" or home is not None):
            anchored[name] = absolute(options[name])
    # A bare name is looked up on the node, after the set-up commands.
    for name in ("python", "container_runtime"):
        if os.sep in (options.get(name) or ""):
            anchored[name] = absolute(options[name])
    image = options.get("container") or "://"
    is_here = home is None and os.path.exists(os.path.join(directory, image))
    if "://" not in image and (is_here or _IMAGE_FILE.match(image)):
        anchored["container"] = absolute(image)
    if options.get("container_mounts"):
        mounts = (mount.partition(":") for mount in options["container_mounts"])
        anchored["container_mounts"] = [absolute(source) + colon + rest for source, colon, rest in mounts]
    if options.get("alternatives"):
        anchored["alternatives"] = [anchor(entry, directory, home) for entry in options["alternatives"]]
    return anchored
