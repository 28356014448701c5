"""How helper.sh starts Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .quoting import Script, quote

NOTE_PATH = "picklesubmit_path=$PATH"

_CHOOSE = Script(r"""# An environment that the set-up has activated gives the Python, or else a module.
# A module may bring any Python along, or only the one that the submitter's environment is built on.
picklesubmit_python=@@own
_found=$(type -P @@versioned) || true
if [[ $_found && :$picklesubmit_path: != *":${_found%/*}:"* ]]; then
    [[ $_found -ef @@own && ! -f ${_found%/*}/../pyvenv.cfg ]] || picklesubmit_python=$_found
fi
_found=$(type -P python) || true
if [[ ${picklesubmit_activated-} && $_found == "${CONDA_PREFIX-?}/bin/python" ]] ||
    { declare -F deactivate >/dev/null && [[ $_found == "${VIRTUAL_ENV-?}/bin/python" ]]; }; then
    picklesubmit_python=$_found
fi
""")
CHOSEN = '"$picklesubmit_python"'


class Interpreter(NamedTuple):
    # The minor version that made the pickles.
    version: str
    flags: Sequence[str]
    hash_seed: str
    # Whether the set-up commands may put another in the place of the request's.
    may_be_replaced: bool


def choice(own: str, version: str) -> str:
    """It follows the set-up commands, as ``NOTE_PATH`` goes before them, and gives ``CHOSEN`` its value."""
    return _CHOOSE.substitute(own=quote(own), versioned=f"python{version}")
