# Halts the sweep once max_failures tasks have failed. Each failure is an empty file in $failures_folder.
# A search that cannot learn halts in the same way, but its runner writes the note.

# If the limit has been reached, this also notes that in each submission that shares it.
is_halted() {
    [[ $may_halt && -e $folder/notes/once-halted.rec ]] && return
    [[ $max_failures ]] || return
    local failed=("$failures_folder"/*) submission note
    [[ -e ${failed[0]} ]] && ((${#failed[@]} >= max_failures)) || return
    for submission in "${counted_together[@]}"; do
        note=${folder%/*}/$submission/notes/once-halted.rec
        [[ -s $note ]] || add_line "$halted_record" "$note"
    done
    return 0
}

count_failure() {
    [[ $max_failures && ! $packed ]] || return # The runner counts packed tasks.
    mkdir -p "$failures_folder" && true >"$failures_folder/$element" && is_halted
}

dismiss_unstarted_elements() {
    [[ $may_halt && $job && ! $stopped && -e $folder/notes/once-halted.rec ]] || return
    local array=${job%_*} index other pending unstarted=()
    unset "${!SQUEUE_@}" "${!SCANCEL_@}"
    refresh_attempts
    pending=$(timeout 20 squeue --noheader --all --array --states=PENDING --jobs="$array" --format=%K)
    for index in $pending; do
        [[ $index =~ ^[0-9]+$ ]] || continue
        other=$((index + element - SLURM_ARRAY_TASK_ID))
        [[ -e $folder/attempts/$other.0.marker ]] || unstarted+=("${array}_$index")
    done
    ((${#unstarted[@]} == 0)) || timeout 60 scancel "${unstarted[@]}"
}
