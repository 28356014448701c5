"""group.sh, the batch script of a heterogeneous job. It runs each role's own launch.sh."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..options.sbatch_flags import Flag
from ..picklerunner.format import protocol
from ..picklerunner.format.layout import SubmissionFolder
from ..picklerunner.format.rank_info import GPU_VARIABLES
from .launch import OWN_CLUSTER
from .quoting import QUOTED_TEXT_CHECKS, Script, directive, join, quote
from .rendezvous import ADDRESS_OF

_GROUP = Script(r"""#!/usr/bin/env bash
# Runs the roles of a picklesubmit group side by side. To queue it again: sbatch group.sh
# shellcheck disable=@@QUOTED_TEXT_CHECKS
@@directives

folders=(@@folders)

# These describe the first role alone, and srun would take them for every role's.
unset SLURM_MEM_PER_{CPU,GPU,NODE} SLURM_{NPROCS,NTASKS,NTASKS_PER_NODE} SLURM_{CPUS,TRES}_PER_TASK
unset @@gpu_variables
@@own_cluster

@@address_of
export @@nodes="" @@addresses=""
for role in "${!folders[@]}"; do
    nodes=SLURM_JOB_NODELIST_HET_GROUP_$role
    @@nodes+="${!nodes} "
    @@addresses+="$(address_of "${!nodes}") "
done

log_of() { echo "${folders[$1]}/logs/job-$SLURM_JOB_ID+$1.log"; }

run_role() {
    SLURM_ARRAY_TASK_ID=$1 bash "${folders[$1]}/launch.sh" </dev/null >>"$(log_of "$1")" 2>&1
    echo "$1 $?"
}

running=("${!folders[@]}")
while read -r role status; do
    unset "running[$role]"
    ((status == 0)) && continue
    for other in "${running[@]}"; do echo @@notice "$role" >>"$(log_of "$other")"; done
    exit "$status" # Slurm then ends the other roles.
done < <(for each in "${!folders[@]}"; do run_role "$each" & done)
""")


def group_script(folders: Sequence[SubmissionFolder], flags_by_role: Iterable[Iterable[Flag]]) -> str:
    return _GROUP.substitute(
        QUOTED_TEXT_CHECKS=QUOTED_TEXT_CHECKS,
        directives="\n#SBATCH hetjob\n".join("\n".join(map(directive, flags)) for flags in flags_by_role),
        folders=join(str(folder.path) for folder in folders),
        gpu_variables=join(GPU_VARIABLES),
        own_cluster=OWN_CLUSTER,
        address_of=ADDRESS_OF,
        nodes=protocol.ROLE_NODES_VARIABLE,
        addresses=protocol.ROLE_ADDRESSES_VARIABLE,
        notice=quote(protocol.GROUP_NOTICE),
    )
