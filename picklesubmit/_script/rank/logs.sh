# Joins the parts of a log's name into $_log. A part is text:TEXT, or the width and letter of a Slurm pattern.
picklesubmit_name_log() {
    local _part _value _job=${SLURM_JOB_ID:-${picklesubmit_local_job}_$PICKLESUBMIT_ELEMENT}
    _log=""
    for _part; do
        case $_part in
        text:*) _log+=${_part#text:} && continue ;;
        *A) _value=${SLURM_ARRAY_JOB_ID:-$picklesubmit_local_job} ;;
        *a) _value=$PICKLESUBMIT_ELEMENT ;;
        *b) _value=$((PICKLESUBMIT_ELEMENT % 10)) ;;
        *J) _value=$_job.${SLURM_STEP_ID:-0} ;;
        *j) _value=$_job ;;
        *N) _value=${SLURMD_NODENAME:-${HOSTNAME%%.*}} ;;
        *n) _value=${SLURM_NODEID:-0} ;;
        *r) _value=${SLURM_RESTART_COUNT:-0} ;;
        *s) _value=${SLURM_STEP_ID:-0} ;;
        *t) _value=${SLURM_PROCID:-0} ;;
        *u) _value=$(id -un) || return ;;
        esac
        while [[ $_part != *[Nu] && ${#_value} -lt ${_part%?} ]]; do _value=0$_value; done
        _log+=$_value
    done
}

# picklesubmit_prepare_log EXTENSION [PART...] leaves the log's path in $_log.
# A log that the user has named is linked from the usual place, where the client looks for it.
picklesubmit_prepare_log() {
    local _usual=$picklesubmit_folder/logs/$PICKLESUBMIT_ELEMENT.${SLURM_PROCID:-0}.$1
    _log=$_usual
    if (($# > 1)); then
        shift
        picklesubmit_name_log "$@" && mkdir -p "${_log%/*}/" || return
        ln -sfn "$_log" "$_usual" || true
        [[ $_log == /dev/* ]] || picklesubmit_log_folders+=("${_log%/*}") # A container must see them.
    fi
    [[ ! $picklesubmit_truncates_logs ]] || : >"$_log"
}

picklesubmit_log_folders=()
# Run by hand, the output stays on the terminal.
if [[ ${PICKLESUBMIT_ATTEMPT-} ]]; then
    picklesubmit_prepare_log out ${picklesubmit_stdout[@]+"${picklesubmit_stdout[@]}"}
    exec >>"$_log"
    picklesubmit_prepare_log err ${picklesubmit_stderr[@]+"${picklesubmit_stderr[@]}"}
    exec 2>>"$_log"
fi
