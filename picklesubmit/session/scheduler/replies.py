"""Parsing what Slurm's commands print, from 22.05 on.

A line that cannot be parsed may be a site's banner, or a row in a form that we do not know. ``unread_lines``
gives such lines, so that a caller can check whether one is about its job.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ...picklerunner.format.protocol import UNFIT_REQUEST

SQUEUE_FORMAT = (
    "ArrayJobID:|,ArrayTaskID:|,HetJobID:|,HetJobOffset:|,State:|,exit_code:|,Reason:|"
    ",Comment:|,Command:|,StdOut:|,Name:|"
)
SACCT_FORMAT = "JobID,State,ExitCode,SubmitLine"

_SQUEUE_HEADER = re.compile(r"^ARRAY_JOB_ID *\|", re.MULTILINE)
_SQUEUE_ROW = re.compile(
    r"^(\d+) *\|([\d,:%-]+|N/A) *\|(\d+|N/A) *\|(\d+|N/A) *\|(\w+) *\|(\d*|\d+:\d+) *\|([^|\n]*)\|(.*)$",
    re.MULTILINE,
)
_SACCT_HEADER = re.compile(r"^JobID\|", re.MULTILINE)
_SACCT_ROW = re.compile(r"^(\d+)[_+]\[?([\d,:%-]+)\]?\|(\w+)[^|\n]*\|([\d:]*)\|(.*)$", re.MULTILINE)
# For a moment sacct shows a new array without indices. That row is sound, but says nothing of any element.
_SACCT_BARE_ROW = re.compile(r"\d+\|\w[^|]*\|\d+:\d+\|")
_SUBMITTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LONGEST_SAMPLE = 300


class Row(NamedTuple):
    """Some elements of one array, or a component of a heterogeneous job, that are in the same state."""

    array: str
    indices: str
    state: str
    exit_code: str
    reason: str | None
    # Free text in which a job's tag, script, log or name can be looked for.
    origin: str

    @property
    def can_never_start(self) -> bool:
        return self.state == "PENDING" and bool(re.search(UNFIT_REQUEST, self.reason or ""))


class ArrayLimits(NamedTuple):
    indices: int
    tasks: int


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def parse_squeue(text: str) -> list[Row] | None:
    """``None`` if squeue's header is missing, so that a failed query is never taken for an empty queue."""
    text = without_colour(text)
    if not _SQUEUE_HEADER.search(text):
        return None
    rows = []
    for array, indices, leader, component, state, status, reason, origin in _SQUEUE_ROW.findall(text):
        where = (array, indices.replace("N/A", "0")) if leader == "N/A" else (leader, component)
        state = "RUNNING" if state == "SIGNALING" else state  # It shows for a moment at each warning.
        rows.append(Row(*where, state, _exit_code(status), _reason(reason), origin))
    return rows


def parse_sacct(text: str) -> list[Row] | None:
    text = without_colour(text)
    if not _SACCT_HEADER.search(text):
        return None
    return [
        Row(array, indices, state, exit_code, None, origin)
        for array, indices, state, exit_code, origin in _SACCT_ROW.findall(text)
    ]


def unread_lines(text: str) -> list[str]:
    """The lines from squeue or sacct that are neither a header nor a row."""
    known = (_SQUEUE_HEADER, _SQUEUE_ROW, _SACCT_HEADER, _SACCT_ROW, _SACCT_BARE_ROW)
    lines = without_colour(text).split("\n")
    return [line for line in lines if line.strip() and not any(pattern.match(line) for pattern in known)]


def begins_with_id(line: str, job_ids: Collection[str]) -> bool:
    """Whether the line starts with one of the ids. A number that begins a sentence does not count."""
    number = re.match(r"\W*(\d+)(?!\d| [a-z])", line)
    return number is not None and number[1] in job_ids


def complaint(command: str, line: str) -> str:
    return f"{command} prints rows that picklesubmit cannot read, such as {line[:_LONGEST_SAMPLE]!r}"


def parse_sbatch(text: str) -> tuple[str, str | None] | None:
    """The array's id and its cluster, unless the text leaves them in doubt."""
    found = set(_SUBMITTED.findall(without_colour(text)))
    if len(found) != 1:
        return None
    array, cluster = found.pop()
    return array, cluster or None


def parse_array_limits(config: str) -> ArrayLimits | None:
    size = re.search(r"^MaxArraySize\s*=\s*(\d+)", config, re.MULTILINE)
    tasks = re.search(r"\bmax_array_tasks=(\d+)", config)
    return ArrayLimits(int(size[1]), int((tasks or size)[1])) if size else None


def expand_indices(text: str) -> list[int]:
    """``0-4:2,7%3`` is ``[0, 2, 4, 7]``."""
    runs = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", text.partition("%")[0])
    return [
        i for first, last, step in runs for i in range(int(first), int(last or first) + 1, int(step or 1))
    ]


def compress_indices(indices: Iterable[int]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs_of(indices))


def runs_of(indices: Iterable[int]) -> list[list[int]]:
    """The first and last index of each run of consecutive indices."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return runs


def _exit_code(text: str) -> str:
    """squeue prints ``code:signal`` from 23.02 on, and a raw wait status before that."""
    if ":" in text:
        return text
    status = int(text or 0)
    return f"0:{status & 0x7F}" if status & 0x7F else f"{status >> 8}:0"


def _reason(text: str) -> str | None:
    return None if text.strip() in ("", "None") else text.strip()
