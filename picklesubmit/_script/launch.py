"""launch.sh, the batch script: it starts an element's ranks, and records, retries or requeues the attempt."""

from __future__ import annotations

from collections.abc import Iterable

from ..options.request import Request
from ..options.sbatch_flags import Flag
from ..picklerunner.format import protocol
from ..picklerunner.format.layout import SubmissionFolder
from ..picklerunner.system.shared_disk import SECONDS_FOR_ERRORS, SECONDS_FOR_MISSING, SECONDS_FOR_ROOM
from .assembly import Script
from .helper import helper_command
from .quoting import directive

# What Slurm's commands say when they cannot reach the controller.
NO_CONTACT = "contact|timed out|Zero Bytes|Connection"
_SECONDS_FOR_RETRY_IN_PLACE = 60


def launch_script(
    request: Request, folder: SubmissionFolder, flags: Iterable[Flag], has_end_flags: bool, keeper_name: str
) -> str:
    shape = request.shape
    usage = "To queue it again: sbatch launch.sh" if request.component is None else "group.sh starts it."
    script = Script(
        f"Runs one element of a picklesubmit sweep. {usage}", directives=list(map(directive, flags))
    )
    script.define(
        folder=folder.path,
        srun=_srun(request),
        helper=helper_command(request, folder),
        ranks=shape.ranks,
        packed=bool(request.workers),
    )
    script.include("batch/element.sh", component=request.component)
    if request.awaited or request.awaited_success_counts:
        script.include(
            "batch/awaited_sweeps.sh",
            awaited_markers=request.awaited,
            awaited_claims=[claims for claims, _ in request.awaited_success_counts],
            awaited_successes=[needed for _, needed in request.awaited_success_counts],
            seconds_for_awaited=request.patience_for_awaited,
        )
    if shape.ranks > 1:
        script.include("batch/node_address.sh")
        script.include(
            "batch/rendezvous.sh",
            rank_0_may_be_anywhere=shape.nodes not in (1, shape.ranks),
            first_port=protocol.MASTER_PORTS.start,
            port_count=len(protocol.MASTER_PORTS),
        )
    script.include(
        "batch/shared_folder.sh",
        seconds_for_errors=int(SECONDS_FOR_ERRORS),
        seconds_for_missing=int(SECONDS_FOR_MISSING),
        seconds_for_room=int(SECONDS_FOR_ROOM),
    )
    script.include("batch/controller.sh", no_contact=NO_CONTACT)
    _add_guards(script, request, folder)
    _add_policy(script, request)
    time_limit = request.time_limit
    script.include(
        "batch/ending.sh",
        max_requeues=request.max_requeues,
        seconds_for_retry_in_place=time_limit // 10 if time_limit else _SECONDS_FOR_RETRY_IN_PLACE,
        has_end_flags=has_end_flags,
        finished_record=protocol.FINISHED,
        preemption_notice=protocol.PREEMPTION_NOTICE,
        scontrol_notice=protocol.SCONTROL_NOTICE,
    )
    script.include("batch/feeding.sh", keeper_name=keeper_name, never_starts=protocol.UNFIT_REQUEST)
    script.include(
        "batch/attempts.sh",
        writers=request.tasks_at_once or shape.ranks,
        attempt_heading=protocol.ATTEMPT_HEADING,
        by_hand=protocol.BY_HAND,
        exit_cannot_write=protocol.EXIT_CANNOT_WRITE,
    )
    return script.text()


def _srun(request: Request) -> list[str]:
    shape = request.shape
    srun = ["srun", f"--ntasks={shape.ranks}", "--export=ALL", "--kill-on-bad-exit=1"]
    if not any(flag.startswith("--exclus") for flag in request.srun_flags):
        srun.append("--overlap")  # Otherwise a step that the task starts would wait for this one to end.
    if shape.cpus_per_rank:
        srun.append(f"--cpus-per-task={shape.cpus_per_rank}")  # srun 22.05 and 23.02 do not inherit it.
    if request.component is not None:
        srun.append(f"--het-group={request.component}")
    return [*srun, *request.srun_flags]


def _add_guards(script: Script, request: Request, folder: SubmissionFolder) -> None:
    has_named_nodes = any(flag.name in ("nodelist", "nodefile") for flag in request.flags)
    is_one_node = 1 in (request.shape.ranks, request.shape.nodes)
    avoids_bad_nodes = is_one_node and not has_named_nodes and not request.roles
    script.include(
        "batch/bad_nodes.sh",
        avoids_bad_nodes=avoids_bad_nodes,
        judges_node=avoids_bad_nodes and not request.workers,
        failures_of_a_bad_node=protocol.FAILURES_OF_A_BAD_NODE,
        bad_node_record=protocol.BAD_NODE,
    )
    submissions = request.counted_together if request.max_failures else ()
    script.include(
        "batch/failure_limit.sh",
        may_halt=bool(submissions) or request.is_search,
        max_failures=request.max_failures if submissions else None,
        failures_folder=folder.sweep.failures(submissions[0]) if submissions else None,
        counted_together=submissions,
        halted_record=protocol.HALTED,
    )


def _add_policy(script: Script, request: Request) -> None:
    script.define(requeue_record=protocol.WANTS_REQUEUE)
    if request.workers:
        script.include("batch/deadline.sh")
        script.include(
            "batch/packed_policy.sh",
            continue_record=protocol.WANTS_TO_CONTINUE,
            concluded_record=protocol.CONCLUDED,
        )
    else:
        script.include(
            "batch/lone_policy.sh",
            retries=request.retries,
            requeue_exit_code=request.requeue_exit_code or None,
            may_get_more_time=request.may_get_more_time,
            memory_kill=protocol.MEMORY_KILL,
        )
