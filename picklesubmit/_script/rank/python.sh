_exec_python() {
    [[ ! $picklesubmit_warning ]] || trap '' "$picklesubmit_warning" # Python is not ready for it yet.
    exec ${picklesubmit_prefix[@]+"${picklesubmit_prefix[@]}"} \
        "$picklesubmit_python" "${picklesubmit_arguments[@]}"
}

# Many clusters signal only srun's own child, so Python replaces this shell unless the set-up has left a trap.
[[ ${picklesubmit_traps+set} ]] || _exec_python # There was no set-up.
# Before bash 4.2 a subshell cannot see the EXIT trap, so there this shell stays after any set-up.
_traps=$(trap -p EXIT "${picklesubmit_signals[@]}")
[[ $_traps == *EXIT* && $_traps == "$picklesubmit_traps" ]] && _exec_python

(
    trap - INT QUIT # A command in the background would ignore these.
    export PICKLESUBMIT_HELPER_STAYS=1
    _exec_python
) <&0 &
_child=$!
# shellcheck disable=SC2317,SC2329
_pass_on() { kill "-$1" "$_child"; }
