trap - DEBUG
set +T
export -n picklesubmit_activated # The set-up may have said `set -a`.
