# Puts Slurm's record of this job in $details. If that fails, $trouble says why.
look_up_job() {
    local id=$job
    # ARRAYID_INDEX fetches the whole array's records. A raw id fetches one, unless it equals the array's id.
    [[ $job == *_* && ${SLURM_JOB_ID-} != "${job%_*}" ]] && id=${SLURM_JOB_ID:-$job}
    details=$(SLURM_TIME_FORMAT=%s timeout 20 scontrol --oneliner show job "$id" 2>&1)
    case $? in
    124) details="It timed out." ;;
    143) stopped=yes ;; # Slurm is ending the job, and its TERM may reach this script a moment later.
    esac
    [[ $details == *" JobState="* ]] && return
    trouble=$details details=""
    return 1
}

# Tells whether a look-up failed because the controller is down. A broken scontrol is not worth waiting for.
controller_is_away() {
    [[ $trouble =~ $no_contact ]] || return 1
    timeout 60 sinfo &>/dev/null || return 0
    look_up_job # It may have come back this moment.
    return 1
}
