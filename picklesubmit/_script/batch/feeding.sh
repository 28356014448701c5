# Two feeders that cannot see each other may both queue an element. The job that starts first runs it.
is_duplicate() {
    local other="" first_marker=$folder/attempts/$element.$first_attempt.marker
    ((attempt > ${first_attempt:-attempt})) || return 1
    await_path "$first_marker" && read -r _ other <"$first_marker"
    # A marker that is still empty is being written by the other job, unless this one has run before.
    [[ $other != "$job" && ($other || ! ${SLURM_RESTART_COUNT-}) ]]
}

# The keeper is the job that queues the rest of the sweep. If it is gone or stuck, this job does its work.
stand_in_for_keeper() {
    [[ $first_attempt && ! $stopped ]] || return
    [[ ! -e $folder/notes/once-stranded.rec && ! -e $folder/all-queued ]] || return
    local found
    unset "${!SQUEUE_@}"
    found=$(timeout 20 squeue --noheader --all --me --name="$keeper_name" --format=%i:%r) || return
    [[ ! $found || $found =~ $never_starts ]] || return
    # shellcheck disable=SC2163
    export "${!PICKLESUBMIT_SUBMITTER_@}" PICKLESUBMIT_ELEMENT=$element
    with_inherited_variables bash "$folder/keeper.sh" stand-in
}
