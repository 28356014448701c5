# Slurm caps the index, so a long sweep is several arrays, each given its first element as $1.
element=$((${SLURM_ARRAY_TASK_ID:?must name the element to run} + ${1:-0}))
# A job that a feeder queues is also given its first attempt, and whether it can go again with more memory.
first_attempt=${2-}
export PICKLESUBMIT_MAY_GROW=${3-}
export PICKLESUBMIT_NODE=${SLURMD_NODENAME-}

# This is empty if the script is run without Slurm.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
[[ $component ]] && job=$SLURM_JOB_ID+$component
job_log=$folder/logs/job-$job.log

stopped=""
trap 'stopped=yes' TERM
# The submitter's variables are handed to this job in case it must queue later ones. The task needs no copy.
# shellcheck disable=SC2163
export -n "${!PICKLESUBMIT_SUBMITTER_@}" PICKLESUBMIT_ELEMENT
unset SLURM_CLUSTERS # It would send this job's srun, scontrol and scancel to another cluster.
