# Tells a packed element's runner when to stop, so that the job can be requeued before its time limit.
seconds_to_requeue=3
extension_file=$folder/deadline-$element

read_deadline() {
    [[ $details == *" TimeLimit=UNLIMITED "* ]] && deadline=$(($(date +%s) + 365 * 86400))
    [[ $details =~ \ EndTime=([0-9]+)\  ]] && deadline=$((BASH_REMATCH[1] - seconds_to_requeue))
}

# An administrator may extend the limit, so it is looked up again just before the deadline.
# A busy controller may answer that too late, so it is also asked 10 seconds earlier.
follow_extensions() {
    local known seconds lead
    while true; do
        known=$deadline seconds=$((deadline - seconds_to_requeue - $(date +%s)))
        lead=$((seconds > 10 ? 10 : 0))
        read -r -t "$((seconds > 0 ? seconds - lead : 1))" # A sleep that ends early if this script does.
        (($? > 128)) || return
        { look_up_job || look_up_job; } && read_deadline
        if ((deadline > known)); then
            echo "$deadline" >"$extension_file"
        elif ((lead == 0)); then
            return
        fi
    done
}

if [[ $job ]] && { look_up_job || ! controller_is_away; }; then
    [[ $details == *" Requeue=1 "* ]] || export PICKLESUBMIT_NO_REQUEUE=1
    if read_deadline; then
        export PICKLESUBMIT_DEADLINE=$deadline
        [[ ! -e $extension_file ]] || : >"$extension_file" # An earlier allocation's deadline no longer holds.
        exec 9> >(follow_extensions)
    fi
fi
