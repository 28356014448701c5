"""keeper.sh, the batch script of the small job that queues the rest of a sweep."""

from __future__ import annotations

import sys

from ..options.request import Request
from ..picklerunner.format import events, protocol, records
from ..picklerunner.format.layout import RunnerFolder, SubmissionFolder
from ..picklerunner.system.shared_disk import SECONDS_FOR_MISSING
from . import set_up
from .assembly import Script

_START = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from picklesubmit.session.keeper import main; main()"
)
_NO_PYTHON = "it may need a client, since the keeper finds no Python 3.10 or later that works on its node"

# The plain name comes last, since some systems keep an old Python under it.
KEEPER_PYTHONS = (*(f"python3.{minor}" for minor in range(14, 9, -1)), "python3")


def keeper_script(request: Request, folder: SubmissionFolder, runner: RunnerFolder, name: str) -> str:
    """Any Python that picklesubmit supports will do, since the keeper loads no pickle."""
    tasks_python = [] if request.container else [request.python_command[-1]]
    script = Script(
        "Queues what is left of a picklesubmit sweep, and what must go again with more memory or time.",
        prefix="_",
    )
    script.include(
        "batch/keeper.sh",
        sweep_folder=folder.sweep.path,
        runner_archive=runner.archive,
        keeper_name=name,
        keeper_log=folder.keeper_log,
        keeper_code=_START,
        pythons=list(dict.fromkeys([*tasks_python, sys.executable, *KEEPER_PYTHONS])),
        has_set_up=bool(request.setup_commands),
        working_directory=request.working_directory,
        stranded_note=folder.stranded,
        stranded_record=bytes(records.encode(events.STRANDED)[0]),
        no_python_note=folder.no_python,
        no_python_record=b"".join(records.encode(events.TROUBLE, 0, (), serial=1, words=_NO_PYTHON)),
        good_passes_file=folder.good_passes,
        exit_try_again=protocol.EXIT_REQUEUE,
        seconds_for_missing=int(SECONDS_FOR_MISSING),
    )
    if request.setup_commands:
        set_up.add_environment(script, request)
        set_up.add_commands(script, request)
        script.include("batch/keeper_after_set_up.sh", python_after_set_up=[*tasks_python, "python3"][0])
    return script.text()
