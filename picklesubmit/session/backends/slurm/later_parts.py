"""Making a later part of a fed sweep the same request as its first, whoever queues it and wherever.

The submitter's variables may be secret, so the folder has only their digests. Their values pass from job to
job in a variable of our own, which Slurm keeps as private as the rest of a job's environment.
"""

from __future__ import annotations

import base64
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ....errors import collecting_warnings
from ....options import layers
from ....options import request as requests
from ....options.allowances import Allowance
from ....options.request import Request
from ....options.sbatch_flags import Flag
from ....picklerunner.format.protocol import SUBMITTER_PREFIX
from ...hosts import inherited
from ...hosts.commands import Reply
from ...hosts.connection import host_for
from ...store.descriptions import Submission
from ...store.scheduler_log import Feeding

# Linux allows 128 KiB for one variable.
_LONGEST_PIECE = 100_000
# A node's sbatch needs the node's own values of these in order to reach the controller.
_OF_THIS_NODE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET", "KRB5CCNAME")
_ALL_MAIL = "BEGIN,END,FAIL,INVALID_DEPEND,REQUEUE,STAGE_OUT"

# By the keeper's name: the submitter's variables, where this process has submitted or was handed them.
_environments: dict[str, Mapping[str, str]] = {}


class SoFar(NamedTuple):
    """What has become of the earlier parts."""

    has_started: bool = False
    has_failed: bool = False


def request_for(submission: Submission, *, allowance: Allowance | None, has_started: bool) -> Request:
    # Once an element has started, the hold, the begin time and the dependency have been met.
    changes: layers.Layer = dict.fromkeys(("hold", "begin", "dependency") if has_started else ())
    # No node is excluded for a task that gets more memory or time, since no other node may fit.
    changes |= allowance.as_changes(submission.options) if allowance else _without_bad_nodes(submission)
    where = {"chdir": submission.runner_settings().working_directory}
    with collecting_warnings():  # The user has had them at submission.
        return requests.build(layers.merge(where | submission.options, changes))


def _without_bad_nodes(submission: Submission) -> layers.Layer:
    excluded, bad = submission.options.get("exclude", ""), submission.folder.bad_nodes()
    is_file = "/" in excluded
    return {"exclude": ",".join(filter(None, [excluded, *bad]))} if bad and not is_file else {}


def with_own_mail(flags: Iterable[Flag], *, is_first: bool, is_last: bool, so_far: SoFar) -> Iterator[Flag]:
    """Slurm mails for each array. The user expects one mail for all the parts together."""
    is_due = {"BEGIN": is_first, "END": is_last, "FAIL": not so_far.has_failed}
    for flag in flags:
        asked = (flag.value or "").upper().replace("ALL", _ALL_MAIL).split(",")
        if flag.name != "mail-type" or "ARRAY_TASKS" in asked:
            yield flag
        elif kept := [event for event in asked if is_due.get(event, True)]:
            yield Flag(flag.name, ",".join(kept))


def remember_environment(submission: Submission) -> None:
    """For the submitter, whose own variables may change before it queues a later part."""
    _environments[submission.keeper_name] = host_for(submission.options).facts().environment


def receive_environment(keeper_name: str) -> None:
    """In a job, unpack the submitter's variables. They are absent if ``export=`` has dropped them."""
    packed = "".join(os.environ[name] for name in sorted(os.environ) if name.startswith(SUBMITTER_PREFIX))
    if not packed:
        return
    variables = json.loads(zlib.decompress(base64.b64decode(packed)))
    variables |= {name: os.environ[name] for name in _OF_THIS_NODE if name in os.environ}
    variables.pop("SLURM_CLUSTERS", None)  # The node is on the cluster that was chosen.
    path = variables.get("PATH", os.defpath)
    if not shutil.which("sbatch", path=path):  # The nodes have it elsewhere than the login node.
        variables["PATH"] = f"{path}:{os.path.dirname(shutil.which('sbatch') or '')}"
    _environments[keeper_name] = variables


def differing_variables(submission: Submission) -> list[str]:
    """The variables in which a part that this process queues would differ from the first."""
    if submission.keeper_name in _environments or (first := submission.variables) is None:
        return []
    environment = host_for(submission.options).facts().environment
    own = inherited.digests(environment, salt=submission.folder.sweep.path.name)
    return sorted(name for name in {*own, *first} if own.get(name) != first.get(name))


def sbatch(words: Sequence[str], submission: Submission, feeding: Feeding | None, unwanted: str) -> Reply:
    """Run sbatch as the submitter did, but without the variables that match ``unwanted``."""
    host = host_for(submission.options)
    variables: Mapping[str, str] = host.facts().environment
    if feeding:  # The first part has been queued.
        variables = _environments.get(submission.keeper_name) or variables
        own = {name: value for name, value in variables.items() if not name.startswith("SBATCH_")}
        variables = own | feeding.defaults
    kept = {name: value for name, value in variables.items() if not re.fullmatch(unwanted, name)}
    return host.run(
        words,
        without=".*",
        adding=kept | _packed(variables),
        directory=Path(feeding.directory) if feeding and feeding.directory else None,
        once=submission.node_folder.sbatch_reply(os.urandom(4).hex()),
    )


def _packed(variables: Mapping[str, str]) -> dict[str, str]:
    text = base64.b64encode(zlib.compress(json.dumps(variables).encode())).decode()
    starts = range(0, len(text), _LONGEST_PIECE)
    return {f"{SUBMITTER_PREFIX}{start:09}": text[start : start + _LONGEST_PIECE] for start in starts}
