"""keeper.sh, the batch script of the small job that queues the rest of a sweep."""

from __future__ import annotations

import sys

from ..options.request import Request
from ..picklerunner import events, protocol, records
from ..picklerunner.layout import RunnerFolder, SubmissionFolder
from .conda import with_activation
from .launch import OWN_CLUSTER
from .quoting import QUOTED_TEXT_CHECKS, Script, join, quote

_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from picklesubmit.session.keeper import main; main()"
)

_KEEPER = Script(r"""#!/usr/bin/env bash
# Queues what is left of a picklesubmit sweep, and what must go again with more memory or time.
# shellcheck disable=@@QUOTED_TEXT_CHECKS

role=${1:-keeper}
@@own_cluster

# Returns only if that Python cannot do the work.
tend_with() {
    "$1" -I -c @@start @@archive @@sweep "$role"
    case $? in
        0) exit 0 ;;
        @@no_successor) [[ $role == keeper ]] && scontrol requeue "$SLURM_JOB_ID"; exit 0 ;;
    esac
}

for python in @@pythons; do tend_with "$python"; done
@@setup
echo @@stranded_record >@@stranded
exit 1
""")

_SETUP = Script(r"""
# The set-up commands come last, since they may be slow or have effects of their own.
cd @@working_directory && {
@@commands
    tend_with @@python
}""")


def keeper_script(request: Request, folder: SubmissionFolder, runner: RunnerFolder) -> str:
    """Any Python that picklesubmit supports will do, since the keeper loads no pickle."""
    own = [] if request.container else [request.python_command[-1]]
    commands = [f"export {name}={quote(value)}" for name, value in request.environment]
    commands += with_activation(
        [f"eval {quote(each)}" for each in request.setup_commands], request.setup_commands
    )
    setup = _SETUP.substitute(
        working_directory=quote(request.working_directory),
        commands="\n".join(commands),
        python=quote([*own, "python3"][0]),
    )
    return _KEEPER.substitute(
        QUOTED_TEXT_CHECKS=QUOTED_TEXT_CHECKS,
        own_cluster=OWN_CLUSTER,
        start=quote(_START),
        archive=quote(str(runner.archive)),
        sweep=quote(str(folder.sweep.path)),
        no_successor=protocol.EXIT_REQUEUE,
        pythons=join(dict.fromkeys([*own, sys.executable, "python3"])),
        setup=setup if request.setup_commands else "",
        stranded_record=quote(bytes(records.encode(events.STRANDED)[0]).decode().strip()),
        stranded=quote(str(folder.stranded)),
    )
