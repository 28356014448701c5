# The user's set-up commands may run in this shell, so its variables begin with an underscore.
_role=${1:-keeper} # An element that does the keeper's work passes "stand-in".
_restarts=${SLURM_RESTART_COUNT:-0}
_stopped=""
trap '_stopped=yes' TERM
unset SLURM_CLUSTERS # It would send this job's sbatch and scontrol to another cluster.
exec >>"$_keeper_log" 2>&1

leave_to_clients() {
    echo "picklesubmit: cannot queue jobs from $HOSTNAME: $1"
    echo "$_stranded_record" >"$_stranded_note"
    exit 1
}

give_up_on_python() { leave_to_clients "it has no Python 3.10 or later that works"; }

# Requeues the keeper, with a longer delay each time. It returns only if the controller is away.
come_back_later() {
    local _trouble _gap=$((_restarts < 4 ? 60 << _restarts : 900))
    ((_restarts < 50)) || leave_to_clients "$_restarts tries have failed" # They have taken half a day.
    if _trouble=$(trap '' TERM && scontrol requeue "$SLURM_JOB_ID" 2>&1); then
        (trap '' TERM && scontrol update "JobId=$SLURM_JOB_ID" "StartTime=now+$_gap")
        exit 0
    fi
    [[ $_trouble =~ $_no_contact ]] || leave_to_clients "$_trouble"
}

# feed_with PYTHON. It returns only if that Python cannot do the work.
feed_with() {
    local _status _pause=2
    while true; do
        "$1" -I -c "$_keeper_code" "$_runner_archive" "$_sweep_folder" "$_keeper_name" "$_role"
        _status=$?
        ((_status == 0)) && exit 0
        [[ $_status == "$_exit_try_again" || $_status -gt 128 || ! -r $_runner_archive ]] || return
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
        ((_restarts == 0 && SECONDS < 45)) || come_back_later
        sleep "$_pause"
        _pause=$((_pause < 16 ? 2 * _pause : 16))
    done
}

[[ ! -e $_stranded_note ]] || exit 0
for _python in "${_pythons[@]}"; do
    command -v "$_python" >/dev/null && feed_with "$_python"
done

# The set-up commands are the last resort, since they may be slow or have effects of their own.
[[ $_has_set_up ]] || give_up_on_python
cd "$_working_directory" || give_up_on_python
