"""What a submission would be, without making it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from ._submit import BackendName, first_batch, merge_options
from .errors import collecting_warnings
from .options import layers
from .options.keywords import SlurmJobKwargs
from .session import items
from .session.backends.slurm import arrays
from .session.catalog import PathName, root_folder
from .session.scheduler import site
from .session.scheduler.controller import Controller
from .session.submitting import pipeline
from .session.submitting.resources import Planner, Resources
from .session.submitting.spec import SubmissionSpec, choose_backend, prepare

_FROM_PLACEMENT = "placement"


@dataclass(frozen=True, repr=False)
class Plan:
    """What ``submit_array`` would do. Printing it gives a summary.

    Attributes:
        backend: ``"slurm"`` or ``"local"``.
        script: The batch script. A real one differs in the folder's name and the tag.
        options: The merged options, after placement.
        sources: For each option: ``"call"``, ``"default"``, ``"placement"``, or its file and profile.
        tasks: How many there are.
        arrays: The elements of each array that would be queued. With ``resources``, only their counts hold,
            and ``script`` and ``options`` are those of the first task.
        payload_bytes: The size of the pickles and the frozen code.
        warnings: What submitting would warn of, and why the cluster would refuse the request.
    """

    backend: str
    script: str
    options: dict[str, Any]
    sources: dict[str, str]
    tasks: int
    arrays: list[range]
    payload_bytes: int
    warnings: list[str]

    @property
    def elements(self) -> int:
        return sum(map(len, self.arrays))

    def __repr__(self) -> str:
        lines = [
            f"{self.tasks:,} task(s) in {self.elements:,} element(s) and {len(self.arrays)} array(s) "
            f"on {self.backend}; {self.payload_bytes:,} bytes of pickles and code"
        ]
        for name, value in self.options.items():
            # The values may be secrets.
            shown = (
                f"{{{', '.join(f'{key!r}: ...' for key in value)}}}" if name == "environment" else repr(value)
            )
            lines.append(f"  {name}={shown}  ({self.sources[name]})")
        return "\n".join([*lines, *(f"warning: {message}" for message in self.warnings)])


def plan(
    fn: Callable[..., Any],
    args_list: Iterable[Any],
    /,
    *,
    folder: PathName | None = None,
    backend: BackendName = "auto",
    dry_run: bool = False,
    resources: Resources | None = None,
    **options: Unpack[SlurmJobKwargs],
) -> Plan:
    """Go through ``submit_array`` with the same arguments, but queue nothing and leave nothing behind.

    Raises:
        OptionError: An option is not valid, or an item does not fit ``fn``.
        SerializationError: ``fn`` or an item cannot be pickled.
    """
    root = root_folder(folder)
    with collecting_warnings() as warnings, tempfile.TemporaryDirectory() as scratch:
        merged, sources = merge_options(fn, layers.normalise(options), backend)
        chosen = choose_backend(backend, dry_run, merged)

        def prepare_elsewhere(layer: layers.Layer) -> SubmissionSpec:
            spec = prepare(layer, chosen, dry_run, root, lenient=True)
            return spec._replace(node_root=spec.node_root or str(root))

        planner = Planner(merged, prepare_elsewhere, resources)
        calls = items.checked_calls(fn, args_list)
        jobs = planner.jobs(first_batch(fn, calls))
        submissions = pipeline.rehearse(Path(scratch), jobs)
        script = submissions[0].folder.launch_script.read_text(errors="replace") if calls else ""
        payload = sum(path.stat().st_size for path in Path(scratch).rglob("*.rec"))
    spec = jobs[0].specs[0]

    limits = site.array_limits(Controller.of(spec.options)) if chosen == "slurm" else None
    groups = [sorted(submission.tasks_by_element) for submission in submissions]
    if limits and 0 not in limits:
        groups = [group for elements in groups for group in arrays.split(elements, limits)]
    placed = {name for name, value in spec.options.items() if spec.asked.get(name) != value}
    placed -= {"dependency", "sbatch_flags"}
    return Plan(
        backend=chosen,
        script=script,
        options=layers.readable(spec.options),
        sources={
            name: _FROM_PLACEMENT
            if name in placed
            else sources.get(name, "resources" if resources else "default")
            for name in spec.options
        },
        tasks=len(calls),
        arrays=[range(group[0], group[0] + len(group)) for group in groups if group],
        payload_bytes=payload,
        warnings=list(dict.fromkeys(warnings)),
    )
