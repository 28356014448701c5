"""Groups: several roles that run side by side in one heterogeneous job."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import Unpack

from ._submit import BackendName, merge_options
from .errors import OptionError, TooFewNodes
from .options import layers
from .options.keywords import SlurmJobKwargs
from .session import items
from .session.catalog import PathName, root_folder
from .session.payload import seeds
from .session.placement.placer import AUTO
from .session.store import links
from .session.submitting import pipeline, spec
from .session.submitting.batch import Input, TaskBatch
from .session.submitting.spec import SubmissionSpec
from .session.submitting.staging import PlannedJob
from .session.sweep import Sweep

_FOR_THE_WHOLE_GROUP = ("name", "dependency", "allow_failed", "hold", "begin", "deadline")


@dataclass(frozen=True)
class Role:
    """One member of a group. It comes from ``role``."""

    _fn: Callable[..., Any]
    _call: items.Call
    _options: layers.Layer


def role(fn: Callable[..., Any], item: Any = (), **options: Unpack[SlurmJobKwargs]) -> Role:
    """One call of ``fn``, with resources of its own, for ``submit_group``.

    Args:
        item: The arguments, read like an item of ``args_list``.
        options: They are merged over those of the group.

    Raises:
        OptionError: An option is not valid, or the item does not fit ``fn``.
    """
    layer = layers.normalise(options)
    layers.check_for_group(layer)
    if shared := [name for name in _FOR_THE_WHOLE_GROUP if name in layer]:
        raise OptionError(f"{shared[0]} cannot differ between roles. Give it to submit_group instead.")
    return Role(fn, items.checked_calls(fn, [item])[0], layer)


def submit_group(
    roles: Mapping[str, Role],
    /,
    *,
    folder: PathName | None = None,
    backend: BackendName = "auto",
    dry_run: bool = False,
    **options: Unpack[SlurmJobKwargs],
) -> Sweep[Any]:
    """Run the roles at the same time, as one job, and return a sweep with a task for each.

    ``context().addresses`` tells a role where the others are. When one fails, the rest are cancelled.

    Raises:
        OptionError, SerializationError, SubmitError: As for ``submit_array``, whose keywords these are.
    """
    is_mapping = isinstance(roles, Mapping) and bool(roles)
    if not is_mapping or not all(isinstance(name, str) and isinstance(r, Role) for name, r in roles.items()):
        raise OptionError("A group is a mapping from names to roles, such as {'server': ps.role(serve)}.")
    root, shared = root_folder(folder), layers.normalise({"name": "group"}) | layers.normalise(options)
    layers.check_for_group(shared)
    fixed = layers.FIXED_IN_A_GROUP | {"name": shared["name"] or "group"}
    merged = {
        name: merge_options(member._fn, layers.overlay(shared, member._options) | fixed, backend).options
        for name, member in roles.items()
    }
    # The batch script, and so every role, ends at the first component's limit.
    limits = [role_options["time"] for role_options in merged.values() if "time" in role_options]
    longest = {"time": 0 if 0 in limits else max(limits)} if limits else {}
    # Whichever role needs Slurm decides for all.
    chosen = spec.choose_backend(backend, dry_run, dict(ChainMap(*merged.values())))

    def prepare(name: str, **changes: object) -> SubmissionSpec:
        try:
            return spec.prepare(layers.merge(merged[name], longest) | changes, chosen, dry_run, root)
        except OptionError as error:
            is_stretched = (
                longest.get("time") != merged[name].get("time") and error._reason == "time-too-long"
            )
            note = ", which has the longest time of any role" if is_stretched else ""
            raise OptionError(f"Role {name!r}{note}: {error}") from None

    calls = dict(enumerate(member._call for member in roles.values()))
    with links.submitting_to(root), seeds.for_calls(calls, is_whole_sweep=True):
        specs = _spread({name: prepare(name) for name in roles}, prepare)
        rows = [specs[name].request.role for name in roles]
        batches = [
            TaskBatch(roles[name]._fn, [Input(task, rows.index(task), roles[name]._call)], rows)
            for task, name in enumerate(specs)
        ]
        return Sweep(pipeline.create(root, [PlannedJob(list(specs.values()), batches)]))


def _spread(
    specs: dict[str, SubmissionSpec], prepare: Callable[..., SubmissionSpec]
) -> dict[str, SubmissionSpec]:
    """Where the nodes do not go round, a role with partition="auto" moves on to its next choice."""
    try:
        return spec.as_group(specs, may_reorder=True)
    except TooFewNodes as refusal:
        for name in reversed(refusal.rivals):
            asked, placed = specs[name].asked, specs[name].options
            if asked.get("partition") == AUTO:
                tried = [*asked.get("disabled_partitions", ()), placed["partition"].partition(",")[0]]
                try:
                    moved = prepare(name, disabled_partitions=tried)
                except OptionError:
                    continue
                return _spread(specs | {name: moved}, prepare)
        raise OptionError(str(refusal)) from None
