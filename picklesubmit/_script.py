"""The text of the batch script and of the helper script, and all quoting. No I/O happens here.

sbatch launch.sh -> srun helper.sh -> exec python start.py
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from string import Template

from .options.logs import Field, LogName
from .options.request import ARRAY_INDEX_VARIABLE, Request
from .options.sbatch_flags import Flag
from .picklerunner import protocol
from .picklerunner.layout import SubmissionFolder

_RUNNER = Path(protocol.__file__).with_name("start.py")
_SECONDS_FOR_RETRY_IN_PLACE = 60
_SECONDS_TO_REQUEUE = 3


class _Script(Template):
    delimiter = "@@"  # The dollar sign is the shell's.


_LAUNCH = _Script(r"""#!/usr/bin/env bash
# Runs one element of a picklesubmit sweep. To queue it again: sbatch launch.sh
# shellcheck disable=@@QUOTED_TEXT_CHECKS
@@directives

folder=@@folder
ranks=@@ranks
max_requeues=@@max_requeues

# Slurm caps the index, so a long sweep is several arrays, each given its first element as $1.
element=$((${SLURM_ARRAY_TASK_ID:?must name the element to run} + ${1:-0}))
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
stopped=""
trap 'stopped=yes' TERM

run_ranks() {
    PICKLESUBMIT_ELEMENT=$element PICKLESUBMIT_ATTEMPT=$attempt \
        @@srun \
        @@helper
}

ranks_that_wrote() { tail -q -c "$((${#1} + 1))" "${outcomes[@]}" 2>/dev/null | grep -caF "$1"; }
attempts_that_ended() { cat @@all_markers | grep -c " $1 "; }
end_as() { echo "exit $status $1 $((written))" >>"$marker"; }

look_up_job() { details=$(SLURM_TIME_FORMAT=%s timeout 60 scontrol --oneliner show job "$job"); }

# A failure may be only Slurm ending the job, and a requeue would revive a cancelled one; so ask first.
still_running() {
    for _ in {1..60}; do
        [[ $job && ! $stopped ]] || break
        look_up_job && break
        [[ $wants != failed ]] || break # A failure is not held back for a controller that is down.
        sleep 5
    done
    [[ ! $stopped && (! $details || $details == *" JobState=RUNNING "*) ]]
}

preempted() { [[ $details == *" PreemptTime="* && $details != *" PreemptTime=None"* ]]; }

requeue_as() {
    [[ $details == *" Requeue=1 "* ]] || return 1
    end_as "$1" # First, because the requeue kills this script.
    timeout 60 scontrol requeue "$job" || ! still_running
}

@@policy
# Records how the attempt ended. Fails if the next attempt is to start right here.
settle() {
    if (($(ranks_that_wrote @@finished) == ranks)); then
        status=0
        end_as "done"
        return 0
    fi
    local details="" wants
    wants=$(next_step)
    if ! still_running; then
        end_as_stopped
    elif preempted; then
        echo @@preemption_notice
        requeue_as preempted || end_as stopped
    elif [[ $wants == failed ]]; then
        end_as failed
    elif [[ $wants == retry ]]; then
        # After a quick failure this allocation will do. A late one needs a whole time limit again.
        ((SECONDS > @@retry_in_place)) && requeue_as retry && return 0
        end_as retry
        return 1
    elif [[ $wants == requeue ]] && (($(attempts_that_ended requeue) >= max_requeues)); then
        end_as out-of-requeues
    else
        requeue_as "$wants" || end_as requeue-refused
    fi
    ((status != 0)) || status=1
}

attempt=0
while true; do
    while [[ -e @@marker || -e @@first_outcomes ]]; do ((++attempt)); done
    marker=@@marker
    outcomes=(@@outcomes)
    if ! (set -o noclobber && echo "start ${job:-@@by_hand}" >"$marker"); then
        [[ -s $marker ]] && continue # The script was queued twice, and the other took this number.
        exit @@cannot_write
    fi
    echo "@@heading $attempt"
    run_ranks
    status=$?
    written=$(wc -c "${outcomes[@]}" 2>/dev/null | awk 'END { print $1 }')
    settle && exit "$status"
done
""")

_LONE_POLICY = _Script(r"""next_step() {
    if ((@@{exit_means_requeue}$(ranks_that_wrote @@wants_requeue) > 0)); then
        echo requeue
    elif ((written > 0)) && (($(attempts_that_ended retry) < @@retries)); then
        echo retry
    else
        echo failed
    fi
}

end_as_stopped() { end_as stopped; }
""")

_PACKED_POLICY = _Script(r"""# The runner sees to each task's retries, and winds up in time for a requeue.
if [[ $job ]] && look_up_job && [[ $details =~ \ EndTime=([0-9]+)\  ]]; then
    export PICKLESUBMIT_DEADLINE=$((BASH_REMATCH[1] - @@margin))
fi

next_step() {
    if (($(ranks_that_wrote @@wants_to_continue) > 0)); then
        echo "continue"
    elif (($(ranks_that_wrote @@wants_requeue) > 0)); then
        echo requeue
    elif ((written > 0 && status != @@cannot_write && $(ranks_that_wrote @@concluded) == 0)); then
        echo retry # The runner itself was killed. It will blame the tasks that were running.
    else
        echo failed
    fi
}

# If the limit was moved forward it came unforeseen, but the tasks that had no turn should still get one.
end_as_stopped() {
    [[ $job && $wants != failed && $wants != requeue ]] && look_up_job &&
        [[ $details == *" Reason=TimeLimit "* ]] && requeue_as overran && return
    end_as stopped
}
""")

_HELPER = _Script(r"""#!/usr/bin/env bash
# Prepares one rank of a picklesubmit task, then becomes its Python.
# To run a task here and now: @@index_variable=0 bash helper.sh
# shellcheck disable=@@QUOTED_TEXT_CHECKS

@@catch_warning
export PICKLESUBMIT_ELEMENT="${PICKLESUBMIT_ELEMENT:-@@index}"
@@export_index
# Not `set -e`: scripts such as `conda activate` have harmless failures inside them.
trap '((${#BASH_SOURCE[@]} > 1)) || exit @@setup_failed' ERR

# Run by hand, the output stays on the terminal.
if [[ ${PICKLESUBMIT_ATTEMPT-} ]]; then
    PICKLESUBMIT_SUBMISSION=@@folder
@@redirect
fi

cd @@working_directory || exit @@setup_failed
@@exports@@setup
# Many clusters signal only the process that srun started, so Python must replace this shell.
@@{ignore_warning}exec @@python
""")

_SETUP = _Script(r"""
trap 'printf "picklesubmit: this set-up command failed: %s\n" "$picklesubmit_command" >&2' EXIT
@@commands
trap - EXIT
""")

# These take a `$`, `~`, backslash or typographic quote in the user's quoted text for a slip.
_QUOTED_TEXT_CHECKS = "SC1003,SC1111,SC1112,SC2016,SC2026,SC2088,SC2089,SC2090,SC2123,SC2140"
# Control characters but tab and newline, and the bytes of a file name that is not UTF-8.
_UNPRINTABLE = r"[\x00-\x08\x0b-\x1f\x7f\udc80-\udcff]"
_SHELL_KEYWORDS = {"do", "done", "elif", "else", "esac", "fi", "then"}


def quote(text: str) -> str:
    """``text`` as one word for bash."""
    if "'" not in text and not re.search(_UNPRINTABLE, text):
        return f"'{text}'" if text in _SHELL_KEYWORDS else shlex.quote(text)
    text = re.sub(r"['\\]", r"\\\g<0>", text)
    text = re.sub(_UNPRINTABLE, lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text)
    return f"$'{text}'"


def directive(flag: Flag) -> str:
    """sbatch has quoting rules of its own, in which a backslash escapes even between single quotes."""
    if flag.value is None or re.fullmatch(r"[\w@%+=:,./-]+", flag.value, re.ASCII):
        return f"#SBATCH {flag}"
    escaped = re.sub(r'[\\"]', r"\\\g<0>", flag.value)
    return f'#SBATCH --{flag.name}="{escaped}"'


def helper_command(request: Request, folder: SubmissionFolder) -> list[str]:
    """The words that start one rank."""
    script = str(folder.helper_script)
    # A word with spaces in it is shell text for something like `bash -c`.
    filled = [w.replace("{script}", quote(script) if " " in w else script) for w in request.command_template]
    return [*request.command_prefix, *filled]


def launch_script(request: Request, folder: SubmissionFolder, flags: Iterable[Flag]) -> str:
    shape = request.shape
    srun = ["srun", f"--ntasks={shape.ranks}", "--export=ALL", "--kill-on-bad-exit=1"]
    if shape.cpus_per_rank:
        srun.append(f"--cpus-per-task={shape.cpus_per_rank}")  # srun 22.05 and 23.02 do not inherit it.
    names = SubmissionFolder(Path("$folder"))
    writers = request.tasks_at_once or shape.ranks
    every_rank = f'"{{0..{writers - 1}}}"' if writers > 1 else 0
    code = request.requeue_exit_code
    policy = (_PACKED_POLICY if request.workers else _LONE_POLICY).substitute(
        retries=request.retries,
        exit_means_requeue=f"status == {code} || " if code else "",
        wants_requeue=_line(protocol.WANTS_REQUEUE),
        wants_to_continue=_line(protocol.WANTS_TO_CONTINUE),
        concluded=_line(protocol.CONCLUDED),
        cannot_write=protocol.EXIT_CANNOT_WRITE,
        margin=_SECONDS_TO_REQUEUE,
    )
    return _LAUNCH.substitute(
        QUOTED_TEXT_CHECKS=_QUOTED_TEXT_CHECKS,
        directives="\n".join(map(directive, flags)),
        folder=quote(str(folder.path)),
        ranks=shape.ranks,
        policy=policy,
        max_requeues=request.max_requeues,
        srun=_join([*srun, *request.srun_flags]),
        helper=_join(helper_command(request, folder)),
        marker=f'"{names.marker("$element", "$attempt")}"',
        all_markers=f'''"{names.marker("$element", '"*"')}"''',
        outcomes=f'"{names.outcomes("$element", "$attempt", every_rank)}"',
        first_outcomes=f'"{names.outcomes("$element", "$attempt", 0)}"',
        finished=_line(protocol.FINISHED),
        retry_in_place=request.time_limit // 10 if request.time_limit else _SECONDS_FOR_RETRY_IN_PLACE,
        preemption_notice=quote(protocol.PREEMPTION_NOTICE),
        heading=protocol.ATTEMPT_HEADING,
        by_hand=protocol.BY_HAND,
        cannot_write=protocol.EXIT_CANNOT_WRITE,
    )


def helper_script(request: Request, folder: SubmissionFolder, local_job: str, version: str) -> str:
    """``version`` is that of the Python which made the pickles.

    ``local_job`` stands in for Slurm's job id in the names of logs where there is no Slurm.
    """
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
    return _HELPER.substitute(
        QUOTED_TEXT_CHECKS=_QUOTED_TEXT_CHECKS,
        index_variable=variable,
        index=f"${{{variable}:-{index}}}" if renamed else index,
        export_index=f'export {variable}="$PICKLESUBMIT_ELEMENT"\n' if renamed else "",
        catch_warning=(remember_warning if request.signal == "URG" else ignore_warning).strip(),
        ignore_warning=ignore_warning,
        setup_failed=protocol.EXIT_SETUP_FAILED,
        folder=quote(str(folder.path)),
        redirect="\n".join(f"    {line}" for line in _redirect(request, local_job)),
        working_directory=quote(request.working_directory),
        exports="".join(f"export {name}={quote(value)}\n" for name, value in request.environment),
        setup=_SETUP.substitute(commands="\n".join(commands)) if commands else "",
        python=_join([*request.python_command, "-u", str(_RUNNER), version, str(folder.path)]),
    )


def _redirect(request: Request, local_job: str) -> Iterable[str]:
    """A log with a name of the user's is linked from the usual place, where the client looks for it."""
    names = SubmissionFolder(Path("$PICKLESUBMIT_SUBMISSION"))
    streams = (("", names.stdout, request.stdout), ("2", names.stderr, request.stderr))
    for descriptor, usual_name, own_name in streams:
        log = usual = f'"{usual_name("$PICKLESUBMIT_ELEMENT", "${SLURM_PROCID:-0}")}"'
        if own_name:
            log = '"$picklesubmit_log"'
            yield f"picklesubmit_log={_log_name(own_name, request.name, local_job)}"
            yield 'mkdir -p "${picklesubmit_log%/*}/"'
            yield f"ln -sfn {log} {usual} || true"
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


def _line(record: bytes) -> str:
    return quote(record.decode().strip())


def _join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))
