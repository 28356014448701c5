# `conda activate` needs a shell function that `conda init` puts in ~/.bashrc, and a batch job lacks it.
# A DEBUG trap loads it just in time. A stand-in function would mislead `command -v conda`.
# shellcheck disable=SC1090,SC1091,SC2317,SC2329
picklesubmit_conda() {
    local tool=$1 known=${MAMBA_EXE-} program profiles hook
    # An exported function arrives without the helpers that it calls.
    if hook=$(declare -f "$tool"); then
        [[ $hook =~ __(conda_activate|mamba_wrap) ]] || return 0
        declare -F "${BASH_REMATCH[0]}" >/dev/null && return 0
    fi
    [[ $tool == conda ]] && known=${CONDA_EXE-}
    program=$(type -P "$tool") || program=$known
    [[ -x $program ]] || return 0
    profiles=${program%/*}/../etc/profile.d
    if [[ $tool != conda ]] && hook=$("$program" shell hook --shell bash 2>/dev/null); then
        eval "$hook"
    elif [[ -f $profiles/conda.sh && -f $profiles/$tool.sh ]]; then
        source "$profiles/conda.sh"
        [[ $tool == conda ]] || source "$profiles/$tool.sh"
    elif [[ $tool == conda ]]; then
        eval "$(CONDA_AUTO_ACTIVATE_BASE=false "$program" shell.bash hook)"
    fi
}

# shellcheck disable=SC2317,SC2329
picklesubmit_watch() {
    case "$BASH_COMMAND " in
    "conda activate "* | "mamba activate "* | "micromamba activate "* | \
        "conda deactivate "* | "mamba deactivate "* | "micromamba deactivate "*)
        # shellcheck disable=SC2034
        [[ $BASH_COMMAND == *" deactivate"* ]] || picklesubmit_activated=yes
        picklesubmit_conda "${BASH_COMMAND%% *}" || true
        ;;
    esac
}

set -T
trap 'picklesubmit_watch "$_"' DEBUG # The argument keeps $_ as it was.
