"""Letting set-up commands say ``conda activate``, which needs a shell function that a batch job lacks."""

from __future__ import annotations

import re
from collections.abc import Sequence

# A sourced file may activate an environment too.
_MAY_ACTIVATE = re.compile(r"conda|mamba|(?<![^\s;&|({])(source|\.)\s")

# A trap is used, because a stand-in function would mislead `command -v conda`.
_BEFORE = r"""# Just before `conda activate`, load what `conda init` would have put in ~/.bashrc.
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
trap 'picklesubmit_watch "$_"' DEBUG # The argument keeps $_ as it was."""
_AFTER = "trap - DEBUG\nset +T"


def with_activation(lines: list[str], commands: Sequence[str]) -> list[str]:
    """``lines`` run the set-up ``commands``. They stay as they are unless one may activate an environment."""
    return [_BEFORE, *lines, _AFTER] if any(map(_MAY_ACTIVATE.search, commands)) else lines
