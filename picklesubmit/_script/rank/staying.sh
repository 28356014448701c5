# Waits for $_child. Many clusters signal only this shell, so it hands each signal to _pass_on.
# The set-up's own traps wait until the task has ended, as in a batch script.
# `trap -p` prints the words `trap -- ACTION SIGNAL`, so after `set --` the action is $3.
for _signal in "${picklesubmit_signals[@]}"; do
    eval "set -- $(trap -p "$_signal")"
    printf -v "_own_$_signal" %s "${3-}"
    # shellcheck disable=SC2064,SC2154
    trap "_pass_on $_signal 2>/dev/null || true; _due_$_signal=\$_own_$_signal" "$_signal"
done
# Each signal cuts a wait short.
while _status=0; wait "$_child" || _status=$?; kill -0 "$_child" 2>/dev/null; do :; done
_again=0
wait "$_child" 2>/dev/null || _again=$? # The last wait may have been cut short too.
# These statuses mean that the loop has already collected the real one.
((_again == 127 || _again == 255 || _again < 0)) || _status=$_again

trap '' "${picklesubmit_signals[@]}" # A second TERM must not cut the tidying short.
for _signal in "${picklesubmit_signals[@]}"; do
    _action=_due_$_signal
    eval "${!_action-}"
done
eval "set -- $(trap -p EXIT)"
if ((_status > 128 && _status < 144)); then # Die of the same signal, so that srun names it.
    ulimit -c 0
    # shellcheck disable=SC2064
    trap "${3-}"$'\n'"trap - EXIT $((_status - 128)); kill -$((_status - 128)) $$" EXIT
fi
exit "$_status"
