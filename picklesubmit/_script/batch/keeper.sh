# The user's set-up commands may run in this shell, so its variables begin with an underscore.
_role=${1:-keeper} # An element that does the keeper's work passes "stand-in".
_stopped=""
trap '_stopped=yes' TERM
unset SLURM_CLUSTERS # It would send this job's sbatch and scontrol to another cluster.
exec >>"$_keeper_log" 2>&1

leave_to_clients() {
    echo "picklesubmit: cannot queue jobs from $HOSTNAME: $1"
    echo "$_stranded_record" >"$_stranded_note"
    exit 1
}

# A keeper also requeues itself after a good pass, if there is no place for a successor. Those do not count.
_failed_tries=${SLURM_RESTART_COUNT:-0}
if read -r _job _good_passes 2>/dev/null <"$_good_passes_file" && [[ $_job == "${SLURM_JOB_ID-}" ]]; then
    _failed_tries=$((_failed_tries > _good_passes ? _failed_tries - _good_passes : 0))
fi

finish() {
    [[ $_role != keeper ]] || echo "${SLURM_JOB_ID-} $((${SLURM_RESTART_COUNT:-0} + 1))" >"$_good_passes_file"
    exit 0
}

# Requeues the keeper, with a longer delay each time. It returns if Slurm's refusal may pass.
come_back_later() {
    local _trouble _gap=$((_failed_tries < 4 ? 60 << _failed_tries : 900))
    local _final="presently disabled|permission denied|Invalid (job|user) id|command not found"
    ((_failed_tries < 50)) || leave_to_clients "$_failed_tries tries have failed" # That is half a day.
    if _trouble=$(trap '' TERM && scontrol requeue "$SLURM_JOB_ID" 2>&1); then
        (trap '' TERM && scontrol update "JobId=$SLURM_JOB_ID" "StartTime=now+$_gap")
        exit 0
    fi
    [[ ! $_trouble =~ $_final ]] || leave_to_clients "$_trouble"
}

_pause=2
# It returns only if the next try is to be made in this allocation.
wait_for_next_try() {
    [[ $_role == keeper ]] || exit 0
    if [[ -d ${_sweep_folder%/*} && ! -d $_sweep_folder ]]; then
        sleep "$_seconds_for_missing"
        [[ -d $_sweep_folder ]] || exit 0 # The sweep has been deleted.
    fi
    if [[ $_stopped ]]; then
        # A requeue would revive a keeper that was cancelled.
        [[ $(scontrol show job "$SLURM_JOB_ID") == *Reason=TimeLimit* ]] && come_back_later
        exit 0
    fi
    # Most trouble passes sooner than a requeued job could start.
    ((_failed_tries == 0 && SECONDS < 45)) || come_back_later
    sleep "$_pause"
    _pause=$((_pause < 16 ? 2 * _pause : 16))
}

# It returns only if no Python can do the work.
feed() {
    local _python _status
    while true; do
        for _python in "${_pythons[@]}"; do
            command -v "$_python" >/dev/null || continue
            "$_python" -I -c "$_keeper_code" "$_runner_archive" "$_sweep_folder" "$_keeper_name" "$_role"
            _status=$?
            ((_status == 0)) && finish
            [[ $_status == "$_exit_try_again" || $_status -gt 128 || ! -r $_runner_archive ]] && break
            _status=""
        done
        [[ ${_status-} || ! -r $_runner_archive ]] || return
        _status=""
        wait_for_next_try
    done
}

# The Python may lie on a file system that is away, so even its absence is taken for a fault that passes.
keep_trying() {
    echo "$_no_python_record" >"$_no_python_note"
    while true; do
        wait_for_next_try
        feed
    done
}

[[ ! -e $_stranded_note ]] || exit 0
feed

# The set-up commands are the last resort, since they may be slow or have effects of their own.
[[ $_has_set_up ]] || keep_trying
cd "$_working_directory" || keep_trying
