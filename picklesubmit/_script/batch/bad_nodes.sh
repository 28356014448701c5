# Keeps the sweep off a node on which tasks fail while they succeed elsewhere.
node=$PICKLESUBMIT_NODE
bad_node_note=$folder/notes/once-bad-node-$node.rec

is_bad_node() { [[ $avoids_bad_nodes && -e $bad_node_note ]]; }

# Slurm excludes nodes only for pending jobs. That includes this one, once it has been requeued.
avoid_bad_nodes() {
    is_bad_node && [[ $details =~ \ ExcNodeList=([^ ]*) ]] || return
    echo "picklesubmit: the sweep leaves $node, where tasks fail while others succeed."
    local excluded=${BASH_REMATCH[1]#(null)} note
    for note in "$folder/notes/once-bad-node-"*.rec; do
        note=${note##*/once-bad-node-} && excluded+=,${note%.rec}
    done
    for _ in 1 2 3; do # The requeue's TERM may hit the command.
        timeout 20 scontrol update JobId="${job%_*}" ExcNodeList="${excluded#,}" &>/dev/null
        (($? == 143)) || break
    done
}

# This job may have been queued, or been starting, before the node was known to be bad.
leave_bad_node() {
    [[ $job && ! ${SLURM_RESTART_COUNT-} ]] && is_bad_node && look_up_job || return
    [[ $details == *" JobState=RUNNING "*" Requeue=1 "* && ! $stopped ]] || return
    timeout 60 scontrol requeue "$job" || (($? == 143)) || return
    avoid_bad_nodes
    exit 1
}

# The rest judges the node by lone tasks. For packed ones the runner does that, and leaves the same note.
# The evidence is in empty files, named began,NODE and ok,NODE and failed,NODE,ELEMENT.
evidence=$folder/nodes

note_node() {
    local file=$evidence/$1,$node${2:+,$2}
    [[ ! $judges_node || -e $file ]] || true >"$file"
}

count_failures_on() {
    local found=("$evidence/failed,$1,"*)
    [[ -e ${found[0]} ]] && failures=${#found[@]} || failures=0
}

note_start_on_node() {
    [[ $judges_node ]] || return
    note_node began
    count_failures_on "$node"
    began_earlier=()
    ((failures == 0)) || began_earlier=("$evidence/began,"*)
}

# True if another node has succeeded and seldom failed.
# Also true if one was at work before this attempt began, and has still not failed.
others_do_better() {
    local file
    for file in "$evidence"/ok,*; do
        [[ -e $file ]] && count_failures_on "${file##*,}" && ((failures < failures_of_a_bad_node)) && return
    done
    for file in ${began_earlier[@]+"${began_earlier[@]}"}; do
        count_failures_on "${file##*,}" && ((failures == 0)) && return
    done
    return 1
}

note_failure_on_node() {
    if [[ $judges_node ]]; then
        count_failures_on "$node"
        ((failures < failures_of_a_bad_node)) && note_node failed "$element" && count_failures_on "$node"
        if ! is_bad_node && ((failures >= failures_of_a_bad_node)) && [[ ! -e $evidence/ok,$node ]]; then
            others_do_better && echo "$bad_node_record" >"$bad_node_note"
        fi
    fi
    avoid_bad_nodes
}
