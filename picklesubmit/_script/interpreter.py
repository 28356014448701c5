"""How helper.sh starts Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .quoting import Script, quote

_CHOOSE = Script(r"""# Prefer the Python of an environment that the set-up has activated, then a module's.
# A module's is passed over if the submitter's own environment is built on it.
picklesubmit_python=@@own
_found=$(type -P @@versioned) || true
if [[ $_found && $_found != "$picklesubmit_found" ]]; then
    [[ $_found -ef @@own && ! -f ${_found%/*}/../pyvenv.cfg ]] ||
        grep -qsxF "home = ${_found%/*}" "${picklesubmit_python%/*}/../pyvenv.cfg" ||
        picklesubmit_python=$_found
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


def before_setup(version: str) -> str:
    return f"picklesubmit_found=$(type -P python{version}) || true"


def choice(own: str, version: str) -> str:
    """Shell text for after the set-up commands, which gives ``CHOSEN`` its value."""
    return _CHOOSE.substitute(own=quote(own), versioned=f"python{version}")
