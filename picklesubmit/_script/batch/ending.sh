# Records how an attempt ended, and requeues the job if need be.

# Counts the files of outcomes that end with this record.
ranks_that_wrote() { tail -q -c "$((${#1} + 1))" "${outcomes[@]}" 2>/dev/null | grep -caF "$1"; }
attempts_that_ended() { tail -q -n 1 "$folder/attempts/$element."*.marker | grep -c " $1 "; }

# Every element comes here, and thousands of short ones add up. So this counts with one process, not three.
all_ranks_finished() {
    local last rest
    { last=$(exec tail -q -c "$((${#finished_record} + 1))" "${outcomes[@]}"); } 2>/dev/null
    rest=${last//"$finished_record"/}
    ((${#last} - ${#rest} == ranks * ${#finished_record}))
}

end_as() {
    add_line "exit $status $1 $((written)) ${EPOCHSECONDS:-$(date +%s)}" "$marker"
    [[ ! $has_end_flags ]] || true >"$folder/attempts/$element.$attempt.over"
}

# The ranks may have failed only because Slurm is ending the job, and a requeue would revive a cancelled job.
still_running() {
    for _ in {1..60}; do
        [[ $job && ! $stopped ]] || break
        look_up_job && break
        [[ $wants != failed ]] || break # A failure is not held back for a controller that is down.
        controller_is_away || break
        sleep 5
    done
    local running=" JobState=(RUNNING|SIGNALING|RESIZING|SUSPENDED|STOPPED) " # Each warning brings SIGNALING.
    [[ ! $stopped && (! $details || $details =~ $running) ]]
}

preempted() { [[ $details == *" PreemptTime="* && $details != *" PreemptTime=None"* ]]; }

# Fails if the job cannot be requeued, and so is still running.
requeue_as() {
    [[ $details || ! $job ]] || echo "$scontrol_notice" "$trouble"
    [[ $details == *" Requeue=1 "* ]] || return 1
    end_as "$1" # This comes first, because the requeue kills this script.
    local refused=""
    trouble=$(timeout 60 scontrol requeue "$job" 2>&1) || refused=yes
    avoid_bad_nodes
    [[ $refused ]] || return 0
    echo "$scontrol_notice" "$trouble"
    ! still_running
}

# Fails if the next attempt is to start right here. It must agree with picklerunner/format/restart.py.
record_ending() {
    if all_ranks_finished; then
        status=0
        end_as "done"
        note_node ok
        return 0
    fi
    local details="" wants
    wants=$(next_step)
    if ! still_running; then
        end_as_stopped
    elif preempted; then
        echo "$preemption_notice"
        requeue_as preempted || end_as stopped
    elif [[ $wants == failed ]]; then
        note_failure_on_node
        gets_more_memory || count_failure
        end_as failed
    elif [[ $wants == retry ]]; then
        note_failure_on_node
        # After a quick failure this allocation will do. A late one needs a whole time limit again.
        { ((SECONDS > seconds_for_retry_in_place)) || is_bad_node; } && requeue_as retry && return 0
        end_as retry
        return 1
    elif [[ $wants == requeue ]] && (($(attempts_that_ended requeue) >= max_requeues)); then
        count_failure
        end_as out-of-requeues
    else
        requeue_as "$wants" || { count_failure; end_as requeue-refused; }
    fi
    ((status != 0)) || status=1
}
