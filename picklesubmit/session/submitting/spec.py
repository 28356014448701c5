"""From merged options to a spec: where a submission runs, after what, and whether it can run at all.

Nothing is written before this has passed.
"""

from __future__ import annotations

import dataclasses
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import NoFit, OptionError, TooFewNodes, Undiscoverable, warn
from ...options import allowances, layers, paths
from ...options import request as requests
from ...options.layers import Layer
from ...options.request import Request
from ..hosts import remote_options
from ..placement import grouping, placer
from ..scheduler.controller import Controller
from ..scheduler.discovery import discover
from ..settings import settings
from ..store.descriptions import PYTHON_VERSION
from . import chaining

_NAMES_A_CLUSTER = ("partition", "account", "qos")
_WOULD_BE_REFUSED = "On the cluster, this would be refused."
_NEEDS_A_QUEUE = ("hold", "begin")


class SubmissionSpec(NamedTuple):
    """How a submission is to run."""

    # The options before placement, from which a retry is placed anew; then those after it.
    asked: Layer
    options: Layer
    request: Request
    backend: str
    dry_run: bool
    # Where the nodes find the sweeps, if not where this process does.
    node_root: str | None
    may_ask_slurm: bool
    by_hand: bool = False
    # These three are as for ``Submission``.
    asked_by_call: Layer | None = None
    awaited_sweeps: Sequence[Sequence[str]] = ()
    waits_for_inputs: bool = False


def choose_backend(backend: str, dry_run: bool, options: Layer) -> str:
    if backend not in ("auto", "slurm", "local"):
        raise OptionError(f"backend={backend!r} is not valid. Expected 'auto', 'slurm' or 'local'.")
    if not isinstance(dry_run, bool):
        raise OptionError(f"dry_run={dry_run!r} is not valid. Expected True or False.")
    if dry_run or backend == "local":
        return "local"
    if "host" in options or shutil.which("sbatch"):
        return "slurm"
    given = layers.without_flags(placer.without_cluster(options))  # A local run does without them.
    named = [f"{name}={given[name]!r}" for name in _NAMES_A_CLUSTER if name in given]
    if backend == "slurm" or named:
        raise OptionError(
            f"{named[0] if named else f'backend={backend!r}'} needs Slurm, but sbatch is not on PATH. "
            "Submit from a login node, name one with host=, or pass dry_run=True to try the sweep here."
        )
    warn(
        "sbatch was not found, so the sweep runs on this machine; backend='local' says so without a warning."
    )
    return "local"


def prepare(
    options: Layer,
    backend: str,
    dry_run: bool,
    root: Path,
    version: str = PYTHON_VERSION,
    *,
    lenient: bool = False,
) -> SubmissionSpec:
    """``version`` is that of the pickles' Python. If ``lenient``, a request that fits nowhere only warns."""
    requests.check(placer.without_cluster(options))
    is_remote = "host" in options and backend == "slurm"
    may_ask_slurm = backend == "slurm" or (dry_run and "host" not in options and bool(shutil.which("sbatch")))
    asked = (
        remote_options.resolve_remote_options(options, version)
        if is_remote
        else paths.anchor(_for_this_host(options), os.getcwd())
    )
    controller = Controller.of(asked)
    placed = _place(asked, controller, lenient or dry_run) if may_ask_slurm else placer.without_cluster(asked)
    chain = chaining.Chain(placed) if dry_run else chaining.resolve(placed, backend)
    placed = chain.options
    request = requests.build(placed, controller.host.facts().home if is_remote else None)
    request = dataclasses.replace(
        request,
        after_sweeps=() if dry_run else request.after_sweeps,
        awaited=chain.elements,
        awaited_success_counts=chain.success_counts,
        patience_for_awaited=math.ceil(settings.grace),
    )
    node_root = asked["remote_folder"] if is_remote else None
    _check_paths(request, backend, "remote_folder" if is_remote else "folder", node_root or str(root))
    if request.max_queued and "aftercorr" in (request.dependency or ""):
        raise OptionError("max_queued splits the array, so 'aftercorr' cannot pair elements. Use 'afterok'.")
    if backend == "local" and not dry_run:
        _refuse_what_needs_a_queue(layers.without_flags(placed), request)
    return SubmissionSpec(
        asked, placed, request, backend, dry_run, node_root, may_ask_slurm, awaited_sweeps=chain.fed
    )


def as_group(specs: Mapping[str, SubmissionSpec], *, may_reorder: bool) -> dict[str, SubmissionSpec]:
    """By role, in the order of the job's components."""
    first, *others = specs.values()
    for option in ("host", "ssh_options", "remote_folder", "clusters"):
        if any(spec.options.get(option) != first.options.get(option) for spec in others):
            raise OptionError(f"The roles differ in {option}, but are one job. Give it to the whole group.")
    if first.awaited_sweeps:
        raise OptionError(
            "dependency= names a sweep that is still being queued, which a group cannot follow. "
            "Wait for it first, then submit this one."
        )
    names, inventory, seen = list(specs), None, {}
    if first.may_ask_slurm and others:
        try:
            inventory = discover(controller := Controller.of(first.options))
            defaults = controller.host.facts().defaults
            seen = {name: placer.as_slurm_sees(spec.options, defaults) for name, spec in specs.items()}
            seen = {name: grouping.in_one_partition(options, inventory) for name, options in seen.items()}
            chosen = grouping.in_order_of_choice(seen, inventory)
            names = chosen if may_reorder else names
            grouping.warn_of_early_end({name: seen[name] for name in names}, inventory)
        except Undiscoverable:
            pass
        except TooFewNodes as refusal:
            if not first.dry_run:
                raise
            warn(f"{_WOULD_BE_REFUSED} {refusal}")
    group: dict[str, SubmissionSpec] = {}
    for place, name in enumerate(names):
        request = dataclasses.replace(specs[name].request, roles=tuple(names), role=place)
        if inventory:
            own = grouping.without_inheritance(
                seen[name], [seen[earlier_role] for earlier_role in group], inventory
            )
            request = dataclasses.replace(request, flags=requests.build(own).flags)
        group[name] = specs[name]._replace(request=request)
    return group


def _for_this_host(options: Layer) -> Layer:
    """Where the host is ignored, so are the paths on it."""
    if "host" not in options:
        return options
    theirs = [
        name
        for name in ("python", "chdir")
        if name in options
        and not (os.path.exists(path := os.path.expanduser(options[name])) or shutil.which(path))
    ]
    return layers.merge(options, dict.fromkeys(["host", *theirs]))


def _place(options: Layer, controller: Controller, lenient: bool) -> Layer:
    try:
        return _place_with_room_to_grow(options, controller)
    except (NoFit, Undiscoverable) as refusal:
        if not lenient:
            raise (
                OptionError(str(refusal))._because(refusal._reason)
                if isinstance(refusal, OptionError)
                else refusal
            ) from None
        warn(f"{_WOULD_BE_REFUSED} {refusal}")
        return placer.without_cluster(options)


def _place_with_room_to_grow(options: Layer, controller: Controller) -> Layer:
    """A task goes again where it first ran, so the place must suit the most that it may get."""
    if not (most := allowances.largest(options).as_changes(options)):
        return placer.place(options, controller)
    try:
        placed = placer.place(layers.merge(options, most), controller)
    except NoFit as refusal:
        raise NoFit(f"With {allowances.spelt_out(options)}: {refusal}")._because(refusal._reason) from None
    if not most.keys() <= placed.keys():  # Slurm does not track memory there.
        del placed["max_mem"]
    return placed | {name: options[name] for name in most.keys() & placed.keys()}


def _check_paths(request: Request, backend: str, root_option: str, root: str) -> None:
    for name, path in ((root_option, root), ("chdir", request.working_directory)):
        if "\n" in path or "\r" in path:
            problem = "a line break, which Slurm cannot carry"
        elif backend == "slurm" and name == root_option and "\\" in path:
            problem = "a backslash, which Slurm cannot carry in a log's name"
        elif request.container and (":" in path or "," in path):
            problem = "a colon or comma, so it cannot be mounted in a container"
        else:
            continue
        raise OptionError(f"{name}={path!r} has {problem}. Pass another {name}=.")


def _refuse_what_needs_a_queue(options: Layer, request: Request) -> None:
    given = {name: options.get(name) for name in _NEEDS_A_QUEUE} | {"dependency": request.dependency}
    if name := next(filter(given.get, given), ""):
        raise OptionError(
            f"{name}={given[name]!r} needs Slurm's queue, and this sweep would run locally. "
            "Leave it out, or pass dry_run=True, which ignores it."
        )
