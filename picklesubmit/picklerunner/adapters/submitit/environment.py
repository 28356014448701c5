"""Making submitit's ``JobEnvironment`` and ``TorchDistributedEnvironment`` describe the running task."""

from __future__ import annotations

import os
import socket
from pathlib import Path
from typing import Any

from ...assignment import Assignment
from ...context import context
from ...format.protocol import BY_HAND, Marker
from ...format.rank_info import expand_counts, free_port, showing_only
from ...system.shared_disk import is_there, retry_io


def adapt(submitit: Any, assignment: Assignment, writer: int) -> None:
    """``writer`` numbers this process's logs: its rank, or in a packed element its task process.

    submitit would find a plugin only among installed packages, and a node need not have picklesubmit.
    """
    environment = _environment_class(submitit, assignment, writer)
    submitit.core.plugins.get_job_environment = environment
    if hasattr(submitit.helpers, "TorchDistributedEnvironment"):  # Early releases have none.
        _adapt_torch_environment(submitit.helpers.TorchDistributedEnvironment)


def _environment_class(submitit: Any, assignment: Assignment, writer: int) -> type:
    folder, element = assignment.folder, assignment.element

    class Paths(submitit.core.utils.JobPaths):  # type: ignore[misc]
        @property
        def stdout(self) -> Path:
            return folder.stdout(element, writer)

        @property
        def stderr(self) -> Path:
            return folder.stderr(element, writer)

    class JobEnvironment(submitit.JobEnvironment):  # type: ignore[misc]
        # submitit reads these itself. The local back end sets them too.
        _env = {  # noqa: RUF012
            "node": "SLURM_NODEID",
            "global_rank": "SLURM_PROCID",
            "local_rank": "SLURM_LOCALID",
        }

        @classmethod
        def name(cls) -> str:
            return "slurm" if "SLURM_JOB_ID" in os.environ else "local"

        def activated(self) -> bool:
            return True

        @property
        def job_id(self) -> str:
            return _job_id(assignment)

        @property
        def raw_job_id(self) -> str:
            return os.environ.get("SLURM_JOB_ID") or self.job_id

        @property
        def array_job_id(self) -> str | None:
            return self.job_id.rpartition("_")[0] or None

        @property
        def array_task_id(self) -> str | None:
            return self.job_id.rpartition("_")[2] if self.array_job_id else None

        @property
        def num_tasks(self) -> int:
            return context().world_size

        @property
        def hostnames(self) -> list[str]:
            return context().hostnames

        @property
        def hostname(self) -> str:
            return os.environ.get("SLURMD_NODENAME") or socket.gethostname()

        @property
        def num_nodes(self) -> int:
            return len(self.hostnames)

        @property
        def paths(self) -> Any:
            return Paths(context().workdir, self.job_id, self.global_rank)

    return JobEnvironment


def _job_id(assignment: Assignment) -> str:
    """The id that ``task.job_id`` gives, which the launcher has written in the marker."""
    path = assignment.folder.marker(assignment.element, assignment.attempt)
    marker = retry_io(lambda: Marker.read(path) if is_there(path) else None, path)
    return marker.job if marker else BY_HAND


def _adapt_torch_environment(cls: Any) -> None:
    initialise, export = cls.__init__, cls.export

    def init_with_our_values(self: Any) -> None:
        initialise(self)
        # Slurm's name for a node need not be its address, and the nodes need not have equally many ranks.
        self.master_addr = os.environ.get("MASTER_ADDR", "127.0.0.1")
        ranks_by_node = expand_counts(os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
        self.local_world_size = ranks_by_node[int(os.environ.get("SLURM_NODEID", 0))]
        if "MASTER_PORT" not in os.environ:  # submitit derives it from the job id, which packed tasks share.
            self.master_port = free_port()

    def export_over_ours(self: Any, set_cuda_visible_devices: bool = True, overwrite: bool = False) -> Any:
        """submitit refuses variables that are set, and picks a GPU by local rank, maybe another task's."""
        if set_cuda_visible_devices and (gpus := context().gpus):
            os.environ.update(showing_only(gpus[:1], os.environ))
        return export(self, set_cuda_visible_devices=False, overwrite=True)

    cls.__init__, cls.export = init_with_our_values, export_over_ours
