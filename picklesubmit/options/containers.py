"""The image that a task runs in, and what is mounted there."""

from __future__ import annotations

from dataclasses import dataclass

from .layers import Layer
from .values import CONTAINER_RUNTIMES


@dataclass(frozen=True)
class Container:
    # An absolute path, or an image's name.
    image: str
    # The first of these that the node has is used.
    runtimes: tuple[str, ...]
    # Each is source:target or source:target:mode.
    mounts: tuple[str, ...]
    flags: tuple[str, ...]


def resolve(options: Layer) -> Container | None:
    """Without an image the other container options are ignored, so that a site's file can hold them."""
    if "container" not in options:
        return None
    return Container(
        image=options["container"],
        runtimes=(options["container_runtime"],) if "container_runtime" in options else CONTAINER_RUNTIMES,
        mounts=tuple(map(_with_target, options.get("container_mounts", ()))),
        flags=tuple(options.get("container_flags", ())),
    )


def _with_target(mount: str) -> str:
    source, *rest = mount.split(":")
    return mount if rest and rest[0].startswith("/") else ":".join([source, source, *rest])
