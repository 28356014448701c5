# What follows an attempt of a packed element. The runner itself sees to each task's retries.
# next_step must agree with picklerunner/format/restart.py.
next_step() {
    if (($(ranks_that_wrote "$continue_record") > 0)); then
        echo "continue"
    elif (($(ranks_that_wrote "$requeue_record") > 0)); then
        echo requeue
    elif ((written > 0 && status != exit_cannot_write && $(ranks_that_wrote "$concluded_record") == 0)); then
        echo retry # The runner was killed. The next one blames the tasks that were running.
    else
        echo failed
    fi
}

gets_more_memory() { false; }

# A shortened time limit stops the runner before it can ask for a requeue, so ask here for the tasks left.
end_as_stopped() {
    [[ $job && $wants != failed && $wants != requeue ]] && look_up_job &&
        [[ $details == *" Reason=TimeLimit "* ]] && requeue_as overran && return
    end_as stopped
}

# Once every task has been started, a pending element is needed only to finish tasks that it began itself.
dismiss_spare_elements() {
    [[ $job && ${SLURM_ARRAY_TASK_COUNT-} != 1 && -e $folder/claims/drained ]] || return
    local array=${job%_*} index other pending conditions spare=() claims
    unset "${!SQUEUE_@}" "${!SCANCEL_@}"
    claims=$(ls "$folder/claims") || return
    pending=$(timeout 20 squeue --noheader --all --array --states=PENDING --jobs="$array" --format=%K)
    for index in $pending; do
        [[ $index =~ ^[0-9]+$ ]] || continue
        other=$((index + element - SLURM_ARRAY_TASK_ID))
        [[ $claims =~ tally\.$other\.[0-9]+\.needed ]] || spare+=("${array}_$index")
    done
    ((${#spare[@]} > 0)) || return
    # A job that waits for the whole array to succeed would never start after a cancellation.
    conditions=$(timeout 20 squeue --noheader --all --me --format=%E) || return
    [[ $conditions =~ after(ok|corr):$array([^0-9]|$) ]] || timeout 20 scancel "${spare[@]}"
}
