trap - ERR
# After the set-up's `set -a`, the task would inherit this script's variables.
set +a
unset picklesubmit_command
