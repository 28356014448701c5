"""From what a task needs to where it runs: the check before queueing, and ``partition="auto"``."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from ...errors import NoFit, Reason, Undiscoverable, warn
from ...options import layers, shape, units
from ...options.keywords import GPU_OPTIONS, MEMORY_OPTIONS
from ...options.layers import Layer
from ..scheduler.controller import Controller
from ..scheduler.discovery import discover
from ..scheduler.inventory import Inventory, Nodes, Partition
from . import fitting, limits, memory_rules, narrowing
from .fitting import Misfit, Need
from .limits import Route

AUTO = "auto"

# A request with none of these fits wherever anything does, so Slurm need not be asked.
_DEMANDS = (
    *("time", "nodes", "ntasks", "ntasks_per_node", "cpus_per_task", "gres", "constraint"),
    *(*MEMORY_OPTIONS, *GPU_OPTIONS, "gpu_memory", "sbatch_flags", "qos"),
)
_READ_FROM_ELSEWHERE = ("partition", "account", "qos", "reservation", "time_min", "overcommit")


class Fit(NamedTuple):
    partition: Partition
    route: Route
    nodes: list[Nodes]
    # The options, with the memory requested in the form that this partition accepts.
    options: Layer
    # True if the fit depends on limits or accounts that Slurm did not show.
    is_in_doubt: bool = False


def place(options: Layer, controller: Controller) -> Layer:
    """The options that Slurm is to be given.

    Raises:
        NoFit: With the limit, and with where the request would fit.
        Undiscoverable: The options cannot be resolved without Slurm's answer, and there is none.
    """
    candidates = _candidates(options)
    must_resolve = any(map(_must_resolve, candidates))
    is_checked = options.get("check", True) and any(name in candidates[0] for name in _DEMANDS)
    if not (must_resolve or is_checked or len(candidates) > 1):
        return candidates[0]
    began = time.monotonic()
    try:
        inventory, defaults = discover(controller), controller.host.facts().defaults
        with contextlib.suppress(NoFit):
            return _first_that_fits(candidates, inventory, defaults)
        # The inventory may be out of date, so Slurm is asked again before the request is refused.
        return _first_that_fits(candidates, discover(controller, not_before=began), defaults)
    except Undiscoverable as error:
        if must_resolve:
            raise Undiscoverable(
                f"{error}\nNothing was queued, since partition='auto', gpu_memory and mem_as_cpus need that. "
                "Check that Slurm is up (sinfo), then submit again."
            ) from None
        if len(candidates) > 1:
            warn(f"{error} So the first of the alternatives is taken.")
        return candidates[0]


def without_cluster(options: Layer) -> Layer:
    first = _candidates(options)[0]
    return layers.merge(first, {"partition": None}) if first.get("partition") == AUTO else first


def as_slurm_sees(options: Layer, defaults: Mapping[str, str]) -> Layer:
    """The options, plus what Slurm gets from ``sbatch_flags`` and the SBATCH_* variables in ``defaults``."""
    flags = {name.replace("-", "_"): value or "" for name, value in options.get("sbatch_flags", ())}
    variables = {name: defaults.get(f"SBATCH_{name.upper()}") for name in _READ_FROM_ELSEWHERE}
    elsewhere = {name: value for name, value in variables.items() if value} | flags
    seen = {name: elsewhere[name] for name in _READ_FROM_ELSEWHERE if name in elsewhere}
    return seen | options


def submit_limit(options: Layer, controller: Controller) -> int | None:
    """How many jobs this user may have queued, where accounting tells."""
    try:
        inventory = discover(controller, not_before=time.monotonic())
    except Undiscoverable:
        return None
    seen = as_slurm_sees(options, controller.host.facts().defaults)
    found = (
        limits.max_queued(inventory, partition, seen)
        for partition in inventory.partitions_for(seen.get("partition"))
    )
    return min((limit for limit in found if limit is not None), default=None)


def _candidates(options: Layer) -> list[Layer]:
    base = layers.merge(options, {"alternatives": None})
    candidates = [layers.merge(base, entry) for entry in options.get("alternatives", [{}])]
    # gpus=0 takes back a profile's gpu_memory.
    return [
        candidate if shape.resolve(candidate).gpus_per_node else layers.merge(candidate, {"gpu_memory": None})
        for candidate in candidates
    ]


def _must_resolve(options: Layer) -> bool:
    buys_memory = options.get("mem_as_cpus") and memory_rules.is_asked(options)
    return bool(options.get("partition") == AUTO or "gpu_memory" in options or buys_memory)


def _first_that_fits(candidates: list[Layer], inventory: Inventory, defaults: Mapping[str, str]) -> Layer:
    refusals, reason = [], None
    for number, options in enumerate(candidates):
        placer = _Placer(inventory, options, defaults, strict=len(candidates) > 1)
        try:
            return placer.choose() if options.get("partition") == AUTO else placer.confirm()
        except NoFit as refusal:
            if len(candidates) == 1:
                raise
            refusals.append(f"alternatives[{number}]: {refusal}")
            reason = reason or refusal._reason
    raise NoFit("\n".join(["None of the alternatives can run, so nothing was queued.", *refusals]))._because(
        reason
    )


class _Placer:
    def __init__(
        self, inventory: Inventory, options: Layer, defaults: Mapping[str, str], strict: bool
    ) -> None:
        """``strict`` is for a choice among alternatives, where a likely misfit is enough to pass one over."""
        self._inventory = inventory
        self._options = options
        self._strict = strict
        self._effective = as_slurm_sees(options, defaults)
        # The first reason that any partition has given for not fitting.
        self._reason: Reason | None = None

    def choose(self) -> Layer:
        fits, misfits = self._survey(self._effective)
        if not fits:
            raise NoFit("\n".join(["No partition fits this request:", *misfits]))._because(self._reason)
        best = fits[0]
        alike = [fit for fit in fits if self._is_alike(fit, best)]
        chosen = {"partition": ",".join(fit.partition.name for fit in alike), **_differences(best.route)}
        return self._finish(alike) | chosen

    def confirm(self) -> Layer:
        inventory, named = self._inventory, self._effective.get("partition")
        usual = [
            name
            for name, partition in inventory.partitions.items()
            if partition.is_default or inventory.rewrites_jobs
        ]
        names = named.split(",") if named else usual
        known = [found for found in map(inventory.partitions.get, names) if found and found.nodes]
        must_know = self._strict or _must_resolve(self._options)
        if must_know and not known:
            what = (
                f"sinfo lists no nodes for partition={named!r}" if named else "there is no default partition"
            )
            listed = ", ".join(name for name, partition in inventory.partitions.items() if partition.nodes)
            raise NoFit(f"This request cannot be placed: {what}. Give partition='auto' or one of: {listed}.")
        fits, misfits = [], []
        for partition in known:
            try:
                fits.append(
                    self._fit(partition, self._likely_routes(partition), self._effective, self._strict)
                )
            except Misfit as misfit:
                which = "the default partition" if partition.is_default and not named else "partition"
                misfits.append(f"{which} {partition.name!r} {misfit}")
                self._reason = self._reason or misfit.reason
        if fits:
            return self._finish(fits)
        # Slurm itself refuses a partition that does not exist, and one that is hidden from us may do.
        if not must_know and (not known or len(known) < len(names)):
            return self._options
        if not (self._options.get("check", True) or self._strict):
            return self._finish([self._unchecked(partition) for partition in known])
        reason = self._reason
        raise NoFit(f"This request can never run: {'; '.join(misfits)}. {self._where_else()}")._because(
            reason
        )

    def _likely_routes(self, partition: Partition) -> list[Route]:
        """Only the route that Slurm will take if that is certain, and otherwise all of them."""
        routes = limits.routes(self._inventory, partition, self._effective)
        return routes if _differences(routes[0]) or self._inventory.rewrites_jobs else routes[:1]

    def _survey(self, options: Layer) -> tuple[list[Fit], list[str]]:
        """Every partition that fits, the best first; and a line for each that does not."""
        fits, misfits = [], []
        disabled_qos = [name.lower() for name in options.get("disabled_qos", ())]
        for partition in self._inventory.partitions.values():
            routes = [
                route
                for route in limits.routes(self._inventory, partition, options)
                if "qos" in options or route.qos not in disabled_qos
            ]
            routes.sort(key=lambda route: _place_of_qos(route, options))
            try:
                if partition.name in options.get("disabled_partitions", ()):
                    raise Misfit("is in disabled_partitions")
                if not routes:
                    raise Misfit("is open only to disabled_qos")
                fits.append(self._fit(partition, routes, options, strict=True))
            except Misfit as misfit:
                misfits.append(f"    {partition.name} {misfit}")
                self._reason = self._reason or misfit.reason
        return sorted(fits, key=self._rank), misfits

    def _fit(self, partition: Partition, routes: list[Route], options: Layer, strict: bool) -> Fit:
        options = memory_rules.apply(partition, options)
        need = Need(options)
        nodes = fitting.suitable_nodes(partition, need)
        fits, closed, limited = [], [], []
        for route in routes:
            try:
                if strict:
                    limits.check_access(self._inventory, partition, route, options)
            except Misfit as misfit:
                closed.append(misfit)
                continue
            try:
                limits.check_limits(self._inventory, partition, route, need)
            except Misfit as misfit:
                limited.append(misfit)
                continue
            is_in_doubt = limits.is_in_doubt(self._inventory, partition, route, need)
            fits.append(Fit(partition, route, nodes, options, is_in_doubt))
        if fits:
            return min(fits, key=lambda fit: fit.is_in_doubt)
        raise (limited or closed)[0]

    def _unchecked(self, partition: Partition) -> Fit:
        return Fit(
            partition, Route(None, None), partition.nodes, memory_rules.apply(partition, self._effective)
        )

    def _rank(self, fit: Fit) -> tuple[object, ...]:
        """Unless told otherwise, take nothing that others need more: GPUs, or the right to preempt them."""
        partition, options = fit.partition, self._options
        usual_tier = next((p.tier for p in self._inventory.partitions.values() if p.is_default), 0)
        return (
            fit.is_in_doubt,
            not any(nodes.in_service for nodes in fit.nodes),
            _place_in(options.get("preferred_partitions", []), partition.name),
            _place_of_qos(fit.route, options),
            not Need(options).shape.gpus_per_node and all(nodes.gpus for nodes in fit.nodes),
            abs(partition.tier - usual_tier),
            len(_differences(fit.route)),
            # A job that names no time gets its partition's.
            () if "time" in options else (not partition.is_default, -(partition.max_time or math.inf)),
        )

    def _is_alike(self, fit: Fit, best: Fit) -> bool:
        """Slurm refuses a job whose partitions lead to different associations."""
        same_request = (fit.route[:3], fit.options) == (best.route[:3], best.options)
        return same_request and self._rank(fit) == self._rank(best)

    def _finish(self, fits: list[Fit]) -> Layer:
        """Of several partitions, the one that needs most sets the request."""
        needs = (fit.options for fit in fits)
        most = max(
            needs,
            key=lambda candidate: (memory_rules.is_asked(candidate), candidate.get("cpus_per_task", 0)),
        )
        changed = {name: most.get(name) for name in (*MEMORY_OPTIONS, "cpus_per_task", "exclusive")}
        dropped = [name for name in MEMORY_OPTIONS if name in self._options and name not in most]
        if dropped and not self._options.get("mem_as_cpus"):
            size = units.slurm_size(self._options[dropped[0]])
            warn(
                f"{dropped[0]}={size!r} is left out: Slurm does not track "
                f"memory in partition {fits[0].partition.name!r}, and would refuse the job."
            )
        options = layers.merge(self._options, changed)
        if "gpu_memory" not in options:
            return options
        groups = [nodes for fit in fits for nodes in fit.partition.nodes]
        return narrowing.to_gpu_memory(options, groups, self._inventory.gres_types)

    def _where_else(self) -> str:
        skip = "" if self._strict else " check=False skips this check."
        for freed in (("partition",), ("partition", "qos", "account")):
            if fits := self._survey(layers.merge(self._effective, dict.fromkeys(freed)))[0]:
                ways = [_spelt_out(fit, self._effective) for fit in fits[:5]]
                return f"It would fit with {' or '.join(ways)}.{skip}"
        lines = self._survey(layers.merge(self._effective, {"partition": None}))[1]
        return (
            "No partition fits it." if self._strict else "\n".join([f"No partition fits it.{skip}", *lines])
        )


def _differences(route: Route) -> dict[str, str | None]:
    """The route's account and QOS, where they differ from those that Slurm would take by itself."""
    account = {} if route.is_default_account else {"account": route.account}
    return account | ({} if route.is_default_qos else {"qos": route.qos})


def _spelt_out(fit: Fit, given: Layer) -> str:
    route = {"account": fit.route.account, "qos": fit.route.qos}
    replaced = {
        name: value for name, value in route.items() if name in given and given[name].lower() != value
    }
    changes = {"partition": fit.partition.name, **replaced, **_differences(fit.route)}
    return ", ".join(f"{name}={value!r}" for name, value in changes.items())


def _place_of_qos(route: Route, options: Layer) -> int:
    return _place_in([name.lower() for name in options.get("preferred_qos", ())], route.qos)


def _place_in(ranking: list[str], name: str | None) -> int:
    return ranking.index(name) if name in ranking else len(ranking)
