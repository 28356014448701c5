"""keeper.sh, the batch script of the small job that queues the rest of a sweep."""

from __future__ import annotations

import sys

from ..options.request import Request
from ..picklerunner.format import events, protocol, records
from ..picklerunner.format.layout import RunnerFolder, SubmissionFolder
from ..picklerunner.system.shared_disk import SECONDS_FOR_MISSING
from .conda import with_activation
from .launch import OWN_CLUSTER
from .quoting import QUOTED_TEXT_CHECKS, Script, join, quote

# With the gaps between them, these last for half a day.
_MOST_RESTARTS = 50
_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from picklesubmit.session.keeper import main; main()"
)

# The plain name comes last, since some systems keep an old Python under it.
KEEPER_PYTHONS = (*(f"python3.{minor}" for minor in range(14, 9, -1)), "python3")

_KEEPER = Script(r"""#!/usr/bin/env bash
# Queues what is left of a picklesubmit sweep, and what must go again with more memory or time.
# shellcheck disable=@@QUOTED_TEXT_CHECKS

role=${1:-keeper}
sweep=@@sweep
restarts=${SLURM_RESTART_COUNT:-0}
stopped=""
trap 'stopped=yes' TERM
@@own_cluster
exec >>@@log 2>&1

leave_to_clients() {
    echo "picklesubmit: cannot queue jobs from $HOSTNAME: $1"
    echo @@stranded_record >@@stranded
    exit 1
}

# The keeper goes back to the queue, for longer each time. This returns only while the controller is away.
come_back_later() {
    local trouble gap=$((restarts < 4 ? 60 << restarts : 900))
    ((restarts < @@most_restarts)) || leave_to_clients "$restarts tries have failed"
    if trouble=$(trap '' TERM && scontrol requeue "$SLURM_JOB_ID" 2>&1); then
        (trap '' TERM && scontrol update "JobId=$SLURM_JOB_ID" "StartTime=now+$gap")
        exit 0
    fi
    [[ $trouble =~ @@no_contact ]] || leave_to_clients "$trouble"
}

# Returns only if that Python cannot do the work.
feed_with() {
    local status pause=2
    while true; do
        "$1" -I -c @@start @@archive "$sweep" @@keeper_name "$role"
        status=$?
        ((status == 0)) && exit 0
        [[ $status == @@try_again || $status -gt 128 || ! -r @@archive ]] || return
        [[ $role == keeper ]] || exit 0
        if [[ -d ${sweep%/*} && ! -d $sweep ]]; then
            sleep @@seconds_for_missing
            [[ -d $sweep ]] || exit 0 # The sweep has been deleted.
        fi
        if [[ $stopped ]]; then
            # A requeue would revive a keeper that was cancelled.
            [[ $(scontrol show job "$SLURM_JOB_ID") == *Reason=TimeLimit* ]] && come_back_later
            exit 0
        fi
        # Most trouble passes sooner than a requeued job could start.
        ((restarts == 0 && SECONDS < 45)) || come_back_later
        sleep "$pause"
        pause=$((pause < 16 ? 2 * pause : 16))
    done
}

[[ ! -e @@stranded ]] || exit 0
for python in @@pythons; do
    command -v "$python" >/dev/null && feed_with "$python"
done
@@setup
leave_to_clients "it has no Python 3.10 or later that works"
""")

_SETUP = Script(r"""
# The set-up commands come last, since they may be slow or have effects of their own.
cd @@working_directory && {
@@commands
    feed_with @@python
}""")


def keeper_script(request: Request, folder: SubmissionFolder, runner: RunnerFolder, name: str) -> str:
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
        keeper_name=quote(name),
        log=quote(str(folder.keeper_log)),
        try_again=protocol.EXIT_REQUEUE,
        seconds_for_missing=int(SECONDS_FOR_MISSING),
        most_restarts=_MOST_RESTARTS,
        no_contact="contact|timed\\ out|Zero\\ Bytes|Connection",
        pythons=join(dict.fromkeys([*own, sys.executable, *KEEPER_PYTHONS])),
        setup=setup if request.setup_commands else "",
        stranded_record=quote(bytes(records.encode(events.STRANDED)[0]).decode().strip()),
        stranded=quote(str(folder.stranded)),
    )
