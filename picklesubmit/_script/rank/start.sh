# The user's set-up commands run in this shell. So a name that must outlast them begins with picklesubmit_,
# and any other with an underscore. All of it must work in macOS's bash 3.2, and after `set -eu`.

# The warning signal must not kill the set-up commands, so it is ignored, which they inherit.
# SIGURG kills nothing, so it can be caught and remembered for the task.
if [[ $picklesubmit_warning == URG ]]; then
    trap 'export PICKLESUBMIT_WARNED=1' URG
elif [[ $picklesubmit_warning ]]; then
    trap '' "$picklesubmit_warning"
fi

_element=${PICKLESUBMIT_ELEMENT:-${!picklesubmit_index_variable-}}
export PICKLESUBMIT_ELEMENT=${_element:-${SLURM_ARRAY_TASK_ID:?must name the element to run}}
if [[ $picklesubmit_index_variable != SLURM_ARRAY_TASK_ID ]]; then
    export "$picklesubmit_index_variable=$PICKLESUBMIT_ELEMENT"
fi

# shellcheck disable=SC2317,SC2329
picklesubmit_blame() {
    [[ -z ${picklesubmit_command-} ]] ||
        printf 'picklesubmit: this set-up command failed: %s\n' "$picklesubmit_command" >&2
    picklesubmit_command=""
}
trap picklesubmit_blame EXIT
# Unlike `set -e`, this passes over failures inside functions and sourced files.
# `conda activate` and its like have harmless ones.
trap '((${#BASH_SOURCE[@]} > 1)) || { picklesubmit_blame; exit "$picklesubmit_setup_failed"; }' ERR
