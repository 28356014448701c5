"""group.sh, the batch script of a heterogeneous job. It runs each role's own launch.sh."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..options.sbatch_flags import Flag
from ..picklerunner.format import protocol
from ..picklerunner.format.layout import SubmissionFolder
from ..picklerunner.format.rank_info import GPU_VARIABLES
from .assembly import Script
from .quoting import directive


def group_script(folders: Sequence[SubmissionFolder], flags_by_role: Iterable[Iterable[Flag]]) -> str:
    directives = "\n#SBATCH hetjob\n".join("\n".join(map(directive, flags)) for flags in flags_by_role)
    script = Script(
        "Runs the roles of a picklesubmit group side by side. To queue it again: sbatch group.sh",
        directives=[directives],
    )
    script.include("batch/node_address.sh")
    script.include(
        "batch/group.sh",
        role_folders=[folder.path for folder in folders],
        gpu_variables=GPU_VARIABLES,
        group_notice=protocol.GROUP_NOTICE,
    )
    return script.text()
