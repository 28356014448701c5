# These describe the first role alone, and srun would take them for every role's.
unset SLURM_MEM_PER_{CPU,GPU,NODE} SLURM_{NPROCS,NTASKS,NTASKS_PER_NODE} SLURM_{CPUS,TRES}_PER_TASK
unset "${gpu_variables[@]}"
unset SLURM_CLUSTERS # It would send this job's srun, scontrol and scancel to another cluster.

export PICKLESUBMIT_ROLE_NODES="" PICKLESUBMIT_ROLE_ADDRESSES=""
for role in "${!role_folders[@]}"; do
    nodes_variable=SLURM_JOB_NODELIST_HET_GROUP_$role
    PICKLESUBMIT_ROLE_NODES+="${!nodes_variable} "
    PICKLESUBMIT_ROLE_ADDRESSES+="$(address_of "${!nodes_variable}") "
done

log_of() { echo "${role_folders[$1]}/logs/job-$SLURM_JOB_ID+$1.log"; }

# Prints the role and its exit status when it has ended.
run_role() {
    SLURM_ARRAY_TASK_ID=$1 with_inherited_variables bash "${role_folders[$1]}/launch.sh" \
        </dev/null >>"$(log_of "$1")" 2>&1
    echo "$1 $?"
}

running=("${!role_folders[@]}")
while read -r ended status; do
    unset "running[$ended]"
    ((status == 0)) && continue
    for other in "${running[@]}"; do echo "$group_notice" "$ended" >>"$(log_of "$other")"; done
    exit "$status" # Slurm then ends the other roles.
done < <(for role in "${!role_folders[@]}"; do run_role "$role" & done)
