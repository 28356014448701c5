"""helper.sh, which prepares one rank and then starts its Python."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..options.logs import Field, LogName
from ..options.request import ARRAY_INDEX_VARIABLE, Request
from ..picklerunner.format import protocol
from ..picklerunner.format.layout import RunnerFolder, SubmissionFolder
from . import interpreter, staying
from .conda import with_activation
from .container import run_in_container
from .interpreter import Interpreter
from .quoting import QUOTED_TEXT_CHECKS, Script, join, quote

_HELPER = Script(r"""#!/usr/bin/env bash
# Prepares one rank of a picklesubmit task, then starts its Python.
# To run a task here and now: @@index_variable=0 bash helper.sh
# shellcheck disable=@@QUOTED_TEXT_CHECKS

@@catch_warning
export PICKLESUBMIT_ELEMENT="${PICKLESUBMIT_ELEMENT:-@@index}"
@@export_index
# shellcheck disable=SC2317,SC2329
picklesubmit_blame() {
    [[ -z ${picklesubmit_command-} ]] ||
        printf 'picklesubmit: this set-up command failed: %s\n' "$picklesubmit_command" >&2
    picklesubmit_command=""
}
trap picklesubmit_blame EXIT
# Not `set -e`: scripts such as `conda activate` have harmless failures inside them.
trap '((${#BASH_SOURCE[@]} > 1)) || { picklesubmit_blame; exit @@setup_failed; }' ERR

# Run by hand, the output stays on the terminal.
if [[ ${PICKLESUBMIT_ATTEMPT-} ]]; then
    PICKLESUBMIT_SUBMISSION=@@folder
@@redirect
fi

cd @@working_directory || exit @@setup_failed
export PYTHONHASHSEED=@@hash_seed
# macOS takes the DYLD_ variables from bash, so a local run hands them over under these names.
for _name in "${!PICKLESUBMIT_DYLD_@}"; do
    export "${_name#PICKLESUBMIT_}=${!_name}"
    unset "$_name"
done
@@exports@@setup
trap - ERR
@@run""")

_EXEC = Script(r"""# Many clusters signal only srun's own child, so Python replaces this shell.
@@{ignore_warning}exec @@python
""")

# Before bash 4.2 a subshell cannot see the EXIT trap, so there this shell always stays.
_EXEC_OR_STAY = Script(r"""_traps=$(trap -p EXIT @@signals)
if [[ $_traps == *EXIT* && $_traps == "$picklesubmit_traps" ]]; then
@@exec
fi

# The set-up has left a trap, so this shell stays.
(
    trap - INT QUIT # A command in the background would ignore these.
    export @@helper_stays=1
    @@{ignore_warning}exec @@python
) <&0 &
_child=$!
# shellcheck disable=SC2317,SC2329
_pass_on() { kill "-$1" "$_child"; }
@@attend""")

_RANK_VARIABLES = Script(r"""export RANK=${SLURM_PROCID:-0} LOCAL_RANK=${SLURM_LOCALID:-0} WORLD_SIZE=@@ranks
""")

_SETUP = Script(r"""
@@before_setup
@@commands
picklesubmit_command=""
""")


def helper_command(request: Request, folder: SubmissionFolder) -> list[str]:
    """The words that start one rank."""
    script = str(folder.helper_script)
    # A word with spaces in it is shell text for something like `bash -c`.
    filled = [w.replace("{script}", quote(script) if " " in w else script) for w in request.command_template]
    return [*request.command_prefix, *filled]


def helper_script(
    request: Request, folder: SubmissionFolder, runner: RunnerFolder, local_job: str, python: Interpreter
) -> str:
    """``local_job`` stands in for Slurm's job id in the names of logs where there is no Slurm."""
    variable = request.index_variable
    index = f"${{{ARRAY_INDEX_VARIABLE}:?must name the element to run}}"
    renamed = variable != ARRAY_INDEX_VARIABLE
    ignore_warning = f"trap '' {request.signal}\n" if request.signal else ""
    # An ignored signal is ignored by the set-up commands too, which any but SIGURG would kill.
    remember_warning = f"trap 'export {protocol.WARNED_VARIABLE}=1' URG\n"
    commands = [
        f'picklesubmit_command={quote(command)}\neval "$picklesubmit_command"'
        for command in request.setup_commands
    ]
    commands = with_activation(commands, request.setup_commands)
    exports = [f"export {name}={quote(value)}\n" for name, value in request.environment]
    if request.shape.ranks > 1:
        exports.insert(0, _RANK_VARIABLES.substitute(ranks=request.shape.ranks))
    *prefix, own = request.python_command
    if (copy := Path(own).parent).is_relative_to(runner.path.parent):  # It is the copy of uv's environment.
        exports.insert(0, f'export VIRTUAL_ENV={quote(str(copy.parent))} PATH={quote(str(copy))}:"$PATH"\n')
    arguments = join([*python.flags, "-u", str(runner.entry), python.version, str(folder.path)])
    executable = interpreter.CHOSEN if python.may_be_replaced else quote(own)
    command = " ".join([*map(quote, prefix), executable, arguments])
    run, before_setup = _EXEC.substitute(ignore_warning=ignore_warning, python=command), []
    if request.container:
        run = run_in_container(request, request.container, folder, command)
    elif commands:
        before_setup.append(f"picklesubmit_traps=$(trap -p EXIT {staying.signals(request)})")
        run = _EXEC_OR_STAY.substitute(
            signals=staying.signals(request),
            exec=run.rstrip("\n"),
            helper_stays=protocol.HELPER_STAYS_VARIABLE,
            ignore_warning=ignore_warning and f"{ignore_warning}    ",
            python=command,
            attend=staying.attend(request),
        )
    if python.may_be_replaced:
        before_setup.append(interpreter.before_setup(python.version))
        run = f"{interpreter.choice(own, python.version)}\n{run}"
    return _HELPER.substitute(
        QUOTED_TEXT_CHECKS=QUOTED_TEXT_CHECKS,
        index_variable=variable,
        index=f"${{{variable}:-{index}}}" if renamed else index,
        export_index=f'export {variable}="$PICKLESUBMIT_ELEMENT"\n' if renamed else "",
        catch_warning=(remember_warning if request.signal == "URG" else ignore_warning).strip(),
        setup_failed=protocol.EXIT_SETUP_FAILED,
        folder=quote(str(folder.path)),
        redirect="\n".join(f"    {line}" for line in _redirect(request, local_job)),
        working_directory=quote(request.working_directory),
        hash_seed=quote(python.hash_seed),
        exports="".join(exports),
        setup=_SETUP.substitute(before_setup="\n".join(before_setup), commands="\n".join(commands))
        if commands
        else "",
        run=run,
    )


def _redirect(request: Request, local_job: str) -> Iterable[str]:
    """A log with a name of the user's is linked from the usual place, where the client looks for it."""
    names = SubmissionFolder(Path("$PICKLESUBMIT_SUBMISSION"))
    if request.container:
        yield "_log_folders=()"
    streams = (("", names.stdout, request.stdout), ("2", names.stderr, request.stderr))
    for descriptor, usual_name, own_name in streams:
        log = usual = f'"{usual_name("$PICKLESUBMIT_ELEMENT", "${SLURM_PROCID:-0}")}"'
        if own_name:
            log = '"$picklesubmit_log"'
            yield f"picklesubmit_log={_log_name(own_name, request.name, local_job)}"
            yield 'mkdir -p "${picklesubmit_log%/*}/"'
            yield f"ln -sfn {log} {usual} || true"
            if request.container:
                yield '[[ $picklesubmit_log == /dev/* ]] || _log_folders+=("${picklesubmit_log%/*}")'
        if request.truncate_logs:
            yield f": >{log}"
        yield f"exec {descriptor}>>{log}"


def _log_name(parts: LogName, job_name: str, local_job: str) -> str:
    job = f"${{SLURM_JOB_ID:-{local_job}_$PICKLESUBMIT_ELEMENT}}"
    expansions = {
        "A": f"${{SLURM_ARRAY_JOB_ID:-{local_job}}}",
        "a": "${PICKLESUBMIT_ELEMENT}",
        "b": "$((PICKLESUBMIT_ELEMENT % 10))",
        "J": job + ".${SLURM_STEP_ID:-0}",
        "j": job,
        "N": "${SLURMD_NODENAME:-${HOSTNAME%%.*}}",
        "n": "${SLURM_NODEID:-0}",
        "r": "${SLURM_RESTART_COUNT:-0}",
        "s": "${SLURM_STEP_ID:-0}",
        "t": "${SLURM_PROCID:-0}",
        "u": "$(id -un)",
    }

    def word(part: str | Field) -> str:
        if isinstance(part, str) or part.letter == "x":
            return quote(part if isinstance(part, str) else job_name)
        value = f'"{expansions[part.letter]}"'
        padded = part.width and part.letter not in "Nu"
        return f'''"$(printf %{part.width}s {value} | tr ' ' 0)"''' if padded else value

    return "".join(map(word, parts))
