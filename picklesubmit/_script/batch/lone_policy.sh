# What follows an attempt of a lone task. next_step must agree with picklerunner/format/restart.py,
# except that a local run does not enforce memory, and so never gets more.
next_step() {
    if [[ $status == "$requeue_exit_code" ]] || (($(ranks_that_wrote "$requeue_record") > 0)); then
        echo requeue
    elif gets_more_memory; then
        echo failed # A feeder queues it again, so this leaves its retries unused.
    elif ((written > 0)) && (($(attempts_that_ended retry) < retries)); then
        echo retry
    else
        echo failed
    fi
}

# Searches this attempt's part of the job log.
was_logged() { sed -n "/^$attempt_heading $attempt\$/,\$p" "$job_log" | grep -qE "$1"; }
gets_more_memory() { [[ $PICKLESUBMIT_MAY_GROW ]] && was_logged "$memory_kill"; }

# Running out of memory or time counts as a failure, unless the task will go again with more.
end_as_stopped() {
    local fatal=$memory_kill
    [[ $may_get_more_time ]] || fatal+="|DUE TO TIME LIMIT"
    end_as stopped
    was_logged "$fatal" && ! gets_more_memory && count_failure
}

dismiss_spare_elements() { :; } # Each element has a task of its own.
