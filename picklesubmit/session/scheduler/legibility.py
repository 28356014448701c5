"""Telling a row that cannot be read from the chatter of a site's wrapper.

Chatter is ignored. If a row cannot be read, the whole reply is discarded, because that row might describe the
only place where a request fits.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from ...options import units
from . import fields, inventory, replies
from .accounts import Row
from .inventory import Nodes

# Prose has few separators, and a banner's frame does not begin with a word.
_LIKE_A_ROW = re.compile(r"\w(?:[^|;\t]*[|;\t]){4}")

_SETTINGS_ALWAYS_SHOWN = ("ClusterName", "SLURM_VERSION")
_SETTINGS_USED = ("AccountingStorageType", "AccountingStorageEnforce", "JobSubmitPlugins", "MaxArraySize")

_NAME = r"[^|;=]*"
_AMOUNTS = r"([^\s=,]+=[\d.]+[A-Z]?,?)*"
_CELLS = {
    **dict.fromkeys(("account", "name"), r"\w[^|;=]*"),
    **dict.fromkeys(("maxsubmit", "grpsubmit", "maxsubmitpu"), r"\d*"),
    **dict.fromkeys(("tres", "maxtres", "grptres", "mintres", "maxtrespernode", "maxtrespu"), _AMOUNTS),
    "maxwall": r"((\d+-)?\d+(:\d+)+)?",
    "lineage": r"/.*",
}


class Illegible(Exception):
    """The argument names the command and gives a sample of what it printed."""

    def __init__(self, command: str, sample: str) -> None:
        nothing = f"{command} prints none of the rows expected"
        super().__init__(f"{replies.complaint(command, sample.strip()) if sample.strip() else nothing}.")


def check_config(text: str) -> None:
    config = inventory.parse_config(text)
    for name in (*_SETTINGS_ALWAYS_SHOWN, *_SETTINGS_USED):
        mentions = [line for line in text.splitlines() if name in line]
        if name not in config and (mentions or name in _SETTINGS_ALWAYS_SHOWN):
            raise Illegible("scontrol show config", likeliest_row(mentions or text.splitlines()))


def check_partitions(text: str, listed_by_sinfo: Iterable[str]) -> dict[str, int]:
    """Returns the number of nodes in each partition."""
    sizes, strays = {}, []
    for line in text.splitlines():
        if _is_partition(pairs := fields.pairs(line)) and line.startswith("PartitionName="):
            sizes[pairs["PartitionName"]] = int(pairs["TotalNodes"])
        else:
            strays.append(line)
    missing = [name for name in listed_by_sinfo if name not in sizes]
    lost = [line for line in strays if re.search(r"PartitionName|TotalNodes", line)]
    if (lost := lost or _naming(missing, strays)) or not sizes:
        raise Illegible("scontrol show partition", likeliest_row(lost or strays))
    return sizes


def check_nodes(text: str, nodes: Mapping[str, list[Nodes]], sizes: Mapping[str, int]) -> None:
    """sinfo may leave nodes out by design, so missing nodes alone do not prove that a row was lost."""
    short = [name for name, size in sizes.items() if sum(len(n.names) for n in nodes.get(name, ())) < size]
    strays = [line for line in text.splitlines() if not inventory.parse_nodes(line).keys() & sizes.keys()]
    lost = [*filter(_LIKE_A_ROW.match, strays), *_naming(short, strays)] if short else []
    if lost or not nodes:
        raise Illegible("sinfo", likeliest_row(lost or strays))


def table(command: str, text: str, columns: Sequence[str]) -> list[Row]:
    """The rows that sacctmgr printed."""
    rows: list[Row] = []
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if cells[0].lower() == columns[0] and "".join(cells[1:2]).istitle():  # A wrapper kept the heading.
            continue
        row = dict(zip(columns, cells, strict=False))
        if len(cells) == len(columns) and all(re.fullmatch(_CELLS.get(c, _NAME), row[c]) for c in columns):
            rows.append(row)
        elif _LIKE_A_ROW.match(line.strip()):
            raise Illegible(command, line)
    return rows


def require(command: str, text: str, wanted: Iterable[str], found: Iterable[str]) -> None:
    """Raise unless every wanted name was found. Another reply has shown that they exist."""
    if missing := sorted(set(wanted) - set(found)):
        lines = text.splitlines()
        raise Illegible(command, likeliest_row(_naming(missing, lines) or lines))


def likeliest_row(lines: Iterable[str]) -> str:
    return max(lines, key=lambda line: len(re.findall(r"\w[|;=\t]", line)), default="")


def _is_partition(pairs: Mapping[str, str]) -> bool:
    time = pairs.get("MaxTime", "")
    return (
        (time in ("UNLIMITED", "INFINITE") or units.parse_duration(time) is not None)
        and pairs.get("Default") in ("YES", "NO")
        and pairs.get("State", "").isupper()
        and pairs.get("TotalNodes", "").isdecimal()
    )


def _naming(names: Sequence[str], lines: Iterable[str]) -> list[str]:
    return [line for line in lines if set(re.findall(r"[\w.-]+", line)).intersection(names)]
