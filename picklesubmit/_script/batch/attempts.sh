# Runs one attempt after another, until one ends the job.

attempt_has_begun() {
    [[ -e $folder/attempts/$element.$attempt.marker || -e $folder/attempts/$element.$attempt.0.rec ]]
}

# Fails if the marker exists, so that no two jobs run the same attempt.
claim_marker() {
    local began=$SECONDS failed
    while true; do
        set -o noclobber
        true >"$marker"
        failed=$?
        set +o noclobber
        ((failed)) || break
        [[ ! -e $marker && ! $stopped ]] && ((SECONDS - began < seconds_for_room)) || return
        await_path "$folder/attempts" || return
        sleep 1
    done
    add_line "start ${job:-$by_hand}"$'\n'"holds ${held_since:-${EPOCHSECONDS:-$(date +%s)}} $holding" "$marker" ||
        exit "$exit_cannot_write"
    held_since=""
}

# A step cannot start while the controller or the folder is away. That is no fault of the task, so try again.
run_ranks() {
    local hindrance="srun: error: Unable to.*($no_contact)|Stale file handle|Input/output error" was_away path
    for _ in {1..60}; do
        PICKLESUBMIT_ELEMENT=$element PICKLESUBMIT_ATTEMPT=$attempt \
            with_inherited_variables "${srun[@]}" "${helper[@]}"
        status=$? was_away=""
        { true <"$marker"; } 2>/dev/null || was_away=yes
        await_path "$marker" || return
        for path in "${outcomes[@]}"; do [[ -e $path ]] || { refresh_attempts && break; }; done
        [[ $status != 0 && ! $stopped && ! -s ${outcomes[0]} ]] || return
        [[ $was_away || $(tail -n 2 "$job_log" 2>/dev/null) =~ $hindrance ]] || return
        # Two lines, so that the next look at the log does not find the same error.
        printf 'picklesubmit: the step could not start.\npicklesubmit: trying again in a moment.\n'
        sleep 5
    done
}

# Slurm charges from the job's start, which is before this script's. It tells that time from 23.02 on.
held_since=${job:+${SLURM_JOB_START_TIME-}}
cpus_variable=SLURM_JOB_CPUS_PER_NODE${component:+_HET_GROUP_$component}
gpus_here=${SLURM_GPUS_ON_NODE:-0} node_count=${SLURM_JOB_NUM_NODES:-1}
[[ $component ]] && gpus_here=0 # These two describe the first role alone.
holding="${!cpus_variable:-0} $((gpus_here * node_count))"

leave_bad_node
attempt=${first_attempt:-0}
while true; do
    await_path "$folder/attempts"
    while attempt_has_begun; do ((++attempt)); done
    is_duplicate && exit 0
    marker=$folder/attempts/$element.$attempt.marker
    outcomes=()
    for ((writer = 0; writer < writers; ++writer)); do
        outcomes+=("$folder/attempts/$element.$attempt.$writer.rec")
    done
    if ! claim_marker; then
        [[ -e $marker ]] && continue # The script was queued twice, and the other job took this number.
        exit "$exit_cannot_write"
    fi
    # The marker comes first. So a client that finds none after the halt knows that the task will not start.
    if ((attempt == 0)) && is_halted; then
        status=1 written=0
        end_as halted
        break
    fi
    echo "$attempt_heading $attempt"
    note_start_on_node
    run_ranks
    sizes=$(exec wc -c "${outcomes[@]}" 2>/dev/null)
    [[ ${sizes##*$'\n'} =~ ^\ *([0-9]*) ]] && written=${BASH_REMATCH[1]} # The last line has the total.
    record_ending && break
done
dismiss_spare_elements
dismiss_unstarted_elements
stand_in_for_keeper
exit "$status"
