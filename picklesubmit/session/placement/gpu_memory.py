"""How much memory a node's GPUs have, which Slurm has no field for."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...options.layers import Layer
from ..scheduler.inventory import Nodes

DEFAULT_PATTERN = r"(?:gpu|vram)[-_:]?(?:mem[-_:]?)?(\d+)gb?$"
# Sites give these names to a GRES that states a GPU's memory.
_GRES_NAME = re.compile(r"gpu[-_]?(mem|memory|ram)|gmem|vram", re.IGNORECASE)

# These are the advertised gigabytes. A model that comes in several sizes is under its smallest.
_MODELS_BY_GIGABYTES = {
    8: "1080 2080 m60",
    10: "3080",
    11: "1080ti 2080ti",
    12: "k40 k80 p100 titanv titanx",
    16: "v100 t4 a2 a16 a4000 4080 5000",
    24: "p40 a10 a10g a30 l4 a5000 3090 4090 6000",
    32: "v100s mi100 5090",
    40: "a100 a800",
    48: "a40 l40 l40s a6000 6000ada 8000",
    64: "mi210 mi250 mi250x",
    80: "h100 h800",
    96: "gh200",
    141: "h200",
    180: "b200",
    192: "mi300x",
}
_GIGABYTES = {model: size for size, models in _MODELS_BY_GIGABYTES.items() for model in models.split()}


class Published(NamedTuple):
    """A GRES that states the memory of a node's GPUs."""

    name: str
    # The type, which is empty where it has none.
    kind: str
    amount: int

    @property
    def unit(self) -> int:
        """In bytes. Sites count in bytes, MiB or GiB, and only one of them gives a size that a GPU has."""
        return 1 if self.amount >= 1 << 28 else 1 << 20 if self.amount >= 1 << 10 else 1 << 30


def published(nodes: Nodes, kind: str) -> Published | None:
    """The GRES that states this GPU type's memory. An untyped one counts only on a node with one type."""
    kinds = (kind, "") if len(nodes.gpus) == 1 else (kind,)
    found = (Published(*key, amount) for key, amount in nodes.gres.items() if key[1] in kinds and amount)
    return next((gres for gres in found if _GRES_NAME.fullmatch(gres.name)), None)


def of(nodes: Nodes, kind: str, options: Layer) -> int | None:
    """MiB in one GPU of that type: by the options, else a GRES, else a feature, else the type's name."""
    # On a node with several types of GPU, a feature does not tell which type it describes.
    features = nodes.features if len(nodes.gpus) == 1 else ()
    configured = {name.lower(): size for name, size in options.get("gpu_memory_by_type", {}).items()}
    for name in (kind, *features):
        if name.lower() in configured:
            return int(configured[name.lower()])
    by_feature = (gigabytes_in(feature, options) for feature in features)
    in_name = re.findall(r"(?<![a-z\d])(\d+)gb?(?![a-z\d.])", kind.lower())  # As in a100_80gb and 1g.10gb.
    by_model = (_by_model(name) for name in (kind, *features) if not name.isdecimal())
    gigabytes = next(filter(None, (*by_feature, *map(int, in_name[-1:]), *by_model)), None)
    guess = gigabytes * 1024 if gigabytes else None
    if not (gres := published(nodes, kind)):
        return guess
    size = gres.amount * gres.unit >> 20
    # A consumable GRES is taken as the total of all GPUs, unless each would then have less than the guess.
    share = size // max(nodes.gpus[kind], 1)
    return size if gres.name in nodes.unconsumed or share < (guess or 0) else share


def gigabytes_in(feature: str, options: Layer) -> int | None:
    match = re.search(options.get("gpu_memory_pattern", DEFAULT_PATTERN), feature, re.IGNORECASE)
    return int(match[1]) if match and (match[1] or "").isdecimal() else None


def _by_model(name: str) -> int | None:
    bare = re.sub(
        r"nvidia|tesla|geforce|quadro|[rg]tx", " ", re.sub(r"[_ -](?=ti\b|ada\b)", "", name.lower())
    )
    return next(filter(None, map(_GIGABYTES.get, re.split(r"[^a-z\d]+", bare))), None)
