"""launch.sh, the batch script: it starts an element's ranks, and records, retries or requeues the attempt.

The rules in ``record_ending`` and ``next_step`` must agree with picklerunner/format/restart.py. Only
``max_mem`` is unknown there, because a local run does not enforce memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..options.request import Request
from ..options.sbatch_flags import Flag
from ..picklerunner.format import protocol
from ..picklerunner.format.layout import SubmissionFolder
from ..picklerunner.system.shared_disk import SECONDS_FOR_ERRORS, SECONDS_FOR_MISSING, SECONDS_FOR_ROOM
from .guards import failure_limit, line_of, node_guard
from .helper import helper_command
from .quoting import QUOTED_TEXT_CHECKS, Script, directive, join, quote
from .rendezvous import rendezvous

_SECONDS_FOR_RETRY_IN_PLACE = 60
_SECONDS_TO_REQUEUE = 3
_LEAD_OF_EARLY_LOOK = 10

_LAUNCH = Script(r"""#!/usr/bin/env bash
# Runs one element of a picklesubmit sweep. @@usage
# shellcheck disable=@@QUOTED_TEXT_CHECKS
@@directives

folder=@@folder
ranks=@@ranks
max_requeues=@@max_requeues
no_contact="contact|timed out|Zero Bytes|Connection"

# Slurm caps the index, so a long sweep is several arrays, each given its first element as $1.
element=$((${SLURM_ARRAY_TASK_ID:?must name the element to run} + ${1:-0}))
job=@@job
# A job that a sweep feeds to the queue is also given its first attempt, and whether more memory can follow.
first_attempt=${2-}
export @@may_grow_variable=${3-}
export @@node_variable=${SLURMD_NODENAME-}
stopped="" given_up=""
trap 'stopped=yes' TERM
# The submitter's variables are handed to this job in case it must queue later ones. The task needs no copy.
# shellcheck disable=SC2163
export -n "${!@@{submitter_prefix}@}" PICKLESUBMIT_ELEMENT
@@own_cluster
@@guards@@rendezvous
start_step() {
    PICKLESUBMIT_ELEMENT=$element PICKLESUBMIT_ATTEMPT=$attempt \
        @@srun \
        @@helper
}

# A step cannot start while the controller or the folder is away. That is no fault of the task.
run_ranks() {
    local hindrance="srun: error: Unable to.*($no_contact)|Stale file handle|Input/output error" was_away
    for _ in {1..60}; do
        start_step
        status=$? was_away=""
        { true <"$marker"; } 2>/dev/null || was_away=yes
        await_path "$marker" || return
        look_for_outcomes
        [[ $status != 0 && ! $stopped && ! -s ${outcomes[0]} ]] || return
        [[ $was_away || $(tail -n 2 @@job_log 2>/dev/null) =~ $hindrance ]] || return
        printf 'picklesubmit: the step could not start.\npicklesubmit: trying again in a moment.\n'
        sleep 5
    done
}

ranks_that_wrote() { tail -q -c "$((${#1} + 1))" "${outcomes[@]}" 2>/dev/null | grep -caF "$1"; }
# The usual end takes as few processes as it can, since thousands of short elements add up.
all_ranks_finished() {
    local last line=@@finished rest
    { last=$(exec tail -q -c "$((${#line} + 1))" "${outcomes[@]}"); } 2>/dev/null
    rest=${last//"$line"/}
    ((${#last} - ${#rest} == ranks * ${#line}))
}
attempts_that_ended() { tail -q -n 1 @@all_markers | grep -c " $1 "; }

end_as() {
    add_line "exit $status $1 $((written))" "$marker"
@@flag_end}

# The folder may be away for a moment, or the disk full.
add_line() {
    local began=$SECONDS
    until echo "$1" >>"$2"; do
        await_path "${2%/*}" && [[ ! $stopped ]] && ((SECONDS - began < @@seconds_for_room)) || return
        sleep 1
    done
}

# A shared folder may be away for a while. Opening asks the server, where a test may be answered from a cache.
await_path() {
    local began=$SECONDS patience
    until { true <"$1"; } 2>/dev/null; do
        patience=@@seconds_for_errors
        # What is missing may really have been deleted, and the allocation should not be held for that.
        [[ $(LC_ALL=C ls -d "$1" 2>&1) == *"No such file"* ]] && patience=@@seconds_for_missing
        [[ $stopped || $given_up ]] || ((SECONDS - began >= patience)) && given_up=yes && return 1
        sleep 1
    done
}

# NFS caches that a name was missing, and listing the folder clears that.
look_for_outcomes() {
    local path
    for path in "${outcomes[@]}"; do [[ -e $path ]] || { : @@attempts/* && break; }; done
}

look_up_job() {
    local id=$job
    # ARRAYID_INDEX fetches the whole array's records. A raw id fetches one, unless it equals the array's id.
    [[ $job == *_* && ${SLURM_JOB_ID-} != "${job%_*}" ]] && id=${SLURM_JOB_ID:-$job}
    details=$(SLURM_TIME_FORMAT=%s timeout 20 scontrol --oneliner show job "$id" 2>&1)
    case $? in
    124) details="It timed out." ;;
    143) stopped=yes ;; # Slurm is ending the job, and its TERM may reach this script a moment later.
    esac
    [[ $details == *" JobState="* ]] && return
    trouble=$details details=""
    return 1
}

# Tells whether a look-up failed because the controller is down. A broken scontrol is not worth waiting for.
controller_is_away() {
    [[ $trouble =~ $no_contact ]] || return 1
    timeout 60 sinfo &>/dev/null || return 0
    look_up_job # It may have come back this moment.
    return 1
}

# A failure may be only Slurm ending the job, and a requeue would revive a cancelled one; so ask first.
still_running() {
    for _ in {1..60}; do
        [[ $job && ! $stopped ]] || break
        look_up_job && break
        [[ $wants != failed ]] || break # A failure is not held back for a controller that is down.
        controller_is_away || break
        sleep 5
    done
    local running=" JobState=(RUNNING|SIGNALING|RESIZING|SUSPENDED|STOPPED) " # Each warning brings SIGNALING.
    [[ ! $stopped && (! $details || $details =~ $running) ]]
}

preempted() { [[ $details == *" PreemptTime="* && $details != *" PreemptTime=None"* ]]; }

requeue_as() {
    [[ $details || ! $job ]] || echo @@scontrol_notice "$trouble"
    [[ $details == *" Requeue=1 "* ]] || return 1
    end_as "$1" # This comes first, because the requeue kills this script.
    local refused=""
    trouble=$(timeout 60 scontrol requeue "$job" 2>&1) || refused=yes
    avoid_bad_nodes
    [[ $refused ]] || return 0
    echo @@scontrol_notice "$trouble"
    ! still_running
}

@@node_guard@@failure_limit
@@policy
# Records how the attempt ended. Fails if the next attempt is to start right here.
record_ending() {
    if all_ranks_finished; then
        status=0
        end_as "done"
        note_node ok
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
        note_failure_on_node
        gets_more_memory || count_failure
        end_as failed
    elif [[ $wants == retry ]]; then
        note_failure_on_node
        # After a quick failure this allocation will do. A late one needs a whole time limit again.
        { ((SECONDS > @@retry_in_place)) || is_bad_node; } && requeue_as retry && return 0
        end_as retry
        return 1
    elif [[ $wants == requeue ]] && (($(attempts_that_ended requeue) >= max_requeues)); then
        count_failure
        end_as out-of-requeues
    else
        requeue_as "$wants" || { count_failure; end_as requeue-refused; }
    fi
    ((status != 0)) || status=1
}

claim_marker() {
    local began=$SECONDS failed
    while true; do
        set -o noclobber
        true >"$marker"
        failed=$?
        set +o noclobber
        ((failed)) || break
        [[ ! -e $marker && ! $stopped ]] && ((SECONDS - began < @@seconds_for_room)) || return
        await_path @@attempts || return
        sleep 1
    done
    add_line "start ${job:-@@by_hand}" "$marker" || exit @@cannot_write
}

# Two feeders that cannot see each other may both queue an element. The job that starts first has it.
is_duplicate() {
    local other=""
    ((attempt > ${first_attempt:-attempt})) || return 1
    await_path @@first_marker && read -r _ other <@@first_marker
    # A marker that is still empty is being written by the other job, unless this one has run before.
    [[ $other != "$job" && ($other || ! ${SLURM_RESTART_COUNT-}) ]]
}

# The keeper is the job that queues the rest of the sweep. If it is gone or stuck, this job does its work.
stand_in_for_keeper() {
    [[ $first_attempt && ! $stopped && ! -e @@stranded && ! -e @@all_queued ]] || return
    local found
    unset "${!SQUEUE_@}"
    found=$(timeout 20 squeue --noheader --all --me --name=@@keeper_name --format=%i:%r) || return
    [[ ! $found || $found =~ @@never_starts ]] || return
    # shellcheck disable=SC2163
    export "${!@@{submitter_prefix}@}" PICKLESUBMIT_ELEMENT=$element
    bash @@keeper_script stand-in
}

leave_bad_node
attempt=${first_attempt:-0}
while true; do
    await_path @@attempts
    while [[ -e @@marker || -e @@first_outcomes ]]; do ((++attempt)); done
    is_duplicate && exit 0
    marker=@@marker
    outcomes=(@@outcomes)
    if ! claim_marker; then
        [[ -e $marker ]] && continue # The script was queued twice, and the other took this number.
        exit @@cannot_write
    fi
    # The marker comes first. A client that finds none after the limit was reached knows that no task starts.
    if ((attempt == 0)) && is_halted; then
        status=1 written=0
        end_as halted
        break
    fi
    echo "@@heading $attempt"
    note_start_on_node
    run_ranks
    sizes=$(exec wc -c "${outcomes[@]}" 2>/dev/null)
    [[ ${sizes##*$'\n'} =~ ^\ *([0-9]*) ]] && written=${BASH_REMATCH[1]}
    record_ending && break
done
@@{leave}stand_in_for_keeper
exit "$status"
""")

OWN_CLUSTER = "unset SLURM_CLUSTERS # It would send this job's srun, scontrol and scancel to another cluster."

_GUARDS = Script(r"""
# Slurm takes a single element that was cancelled while pending for a success, so check the markers.
awaited=(@@awaited)
for prefix in "${awaited[@]}"; do
    until grep -qs " done " "$prefix".*.marker; do
        if ((SECONDS >= @@patience)); then
            echo "picklesubmit: $prefix has not succeeded"
            scancel "$job"
            exit 1
        fi
        sleep 1
    done
done
""")

_TALLY_GUARD = Script(r"""
# Slurm knows only that a packed sweep has ended, so count its tasks that have succeeded.
until
    succeeded=0 patience=@@patience
    for tally in @@tallies; do
        [[ $tally =~ ([0-9]+)\.[a-z]+$ ]] && ((succeeded += BASH_REMATCH[1], patience = 5))
    done
    ((succeeded >= @@needed))
do
    if ((SECONDS >= patience)); then
        echo "picklesubmit: a sweep that this one depends on has not succeeded"
        scancel "${job%[_+]*}"
        exit 1
    fi
    sleep 1
done
""")

_LONE_POLICY = Script(r"""next_step() {
    if ((@@{exit_means_requeue}$(ranks_that_wrote @@wants_requeue) > 0)); then
        echo requeue
    elif gets_more_memory; then
        echo failed # This leaves its retries unused.
    elif ((written > 0)) && (($(attempts_that_ended retry) < @@retries)); then
        echo retry
    else
        echo failed
    fi
}

was_logged() { sed -n "/^@@heading $attempt\$/,\$p" @@job_log | grep -qE "$1"; }
gets_more_memory() { [[ $@@may_grow_variable ]] && was_logged @@memory_kill; }

end_as_stopped() {
    end_as stopped
    was_logged @@fatal_stops && ! gets_more_memory && count_failure
}
""")

_PACKED_POLICY = Script(r"""read_deadline() {
    [[ $details == *" TimeLimit=UNLIMITED "* ]] && deadline=$(($(date +%s) + 365 * 86400))
    [[ $details =~ \ EndTime=([0-9]+)\  ]] && deadline=$((BASH_REMATCH[1] - @@margin))
}

# An administrator may extend the limit, so it is looked up again just before it counts.
# A busy controller may answer that too late, so it is also asked a little earlier.
follow_extensions() {
    local known seconds lead
    while true; do
        known=$deadline seconds=$((deadline - @@margin - $(date +%s)))
        lead=$((seconds > @@lead ? @@lead : 0))
        read -r -t "$((seconds > 0 ? seconds - lead : 1))" # The input ends when this script does.
        (($? > 128)) || return
        { look_up_job || look_up_job; } && read_deadline
        if ((deadline > known)); then
            echo "$deadline" >@@extension
        elif ((lead == 0)); then
            return
        fi
    done
}

# The runner sees to each task's retries, and winds up in time for a requeue where one is to be had.
if [[ $job ]] && { look_up_job || ! controller_is_away; }; then
    [[ $details == *" Requeue=1 "* ]] || export @@no_requeue_variable=1
    if read_deadline; then
        export @@deadline_variable=$deadline
        [[ ! -e @@extension ]] || : >@@extension # An earlier allocation's deadline no longer holds.
        exec 9> >(follow_extensions)
    fi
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

gets_more_memory() { false; }

# A shortened time limit stops the runner before it can ask for a requeue, so ask here for the tasks left.
end_as_stopped() {
    [[ $job && $wants != failed && $wants != requeue ]] && look_up_job &&
        [[ $details == *" Reason=TimeLimit "* ]] && requeue_as overran && return
    end_as stopped
}

# Once every task has been started, a pending element is needed only for those that it has started itself.
dismiss_spare_elements() {
    [[ $job && ${SLURM_ARRAY_TASK_COUNT-} != 1 && -e @@drained ]] || return
    local array=${job%_*} index pending conditions spare=() tallies
    unset "${!SQUEUE_@}" "${!SCANCEL_@}"
    tallies=$(ls @@claims) || return
    pending=$(timeout 20 squeue --noheader --all --array --states=PENDING --jobs="$array" --format=%K)
    for index in $pending; do
        [[ $index =~ ^[0-9]+$ ]] || continue
        [[ $tallies =~ tally\.$((index + element - SLURM_ARRAY_TASK_ID))\.[0-9]+\.needed ]] ||
            spare+=("${array}_$index")
    done
    ((${#spare[@]} > 0)) || return
    # A job that waits for the whole array to succeed would never start after a cancellation.
    conditions=$(timeout 20 squeue --noheader --all --me --format=%E) || return
    [[ $conditions =~ after(ok|corr):$array([^0-9]|$) ]] || timeout 20 scancel "${spare[@]}"
}
""")


def launch_script(
    request: Request, folder: SubmissionFolder, flags: Iterable[Flag], has_end_flags: bool, keeper_name: str
) -> str:
    shape, component = request.shape, request.component
    srun = ["srun", f"--ntasks={shape.ranks}", "--export=ALL", "--kill-on-bad-exit=1"]
    if not any(flag.startswith("--exclus") for flag in request.srun_flags):
        srun.append("--overlap")  # Otherwise a step that the task starts would wait for this one to end.
    if shape.cpus_per_rank:
        srun.append(f"--cpus-per-task={shape.cpus_per_rank}")  # srun 22.05 and 23.02 do not inherit it.
    job = "${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}"
    if component is not None:
        srun.append(f"--het-group={component}")
        job = f"$SLURM_JOB_ID+{component}"
    step = join([*srun, *request.srun_flags])
    names = SubmissionFolder(Path("$folder"))
    job_log, end_flag = f'"{names.job_log("$job")}"', f'"{names.end_flag("$element", "$attempt")}"'
    writers = request.tasks_at_once or shape.ranks
    every_rank = f'"{{0..{writers - 1}}}"' if writers > 1 else 0
    code = request.requeue_exit_code
    policy = (_PACKED_POLICY if request.workers else _LONE_POLICY).substitute(
        retries=request.retries,
        exit_means_requeue=f"status == {code} || " if code else "",
        wants_requeue=line_of(protocol.WANTS_REQUEUE),
        wants_to_continue=line_of(protocol.WANTS_TO_CONTINUE),
        concluded=line_of(protocol.CONCLUDED),
        cannot_write=protocol.EXIT_CANNOT_WRITE,
        margin=_SECONDS_TO_REQUEUE,
        lead=_LEAD_OF_EARLY_LOOK,
        extension=f'"{names.deadline("$element")}"',
        deadline_variable=protocol.DEADLINE_VARIABLE,
        no_requeue_variable=protocol.NO_REQUEUE_VARIABLE,
        may_grow_variable=protocol.MAY_GROW_VARIABLE,
        heading=protocol.ATTEMPT_HEADING,
        job_log=job_log,
        memory_kill=quote(protocol.MEMORY_KILL),
        fatal_stops=quote(protocol.MEMORY_KILL + ("" if request.may_get_more_time else "|DUE TO TIME LIMIT")),
        claims=f'"{names.claims}"',
        drained=f'"{names.drained}"',
    )
    return _LAUNCH.substitute(
        QUOTED_TEXT_CHECKS=QUOTED_TEXT_CHECKS,
        usage="To queue it again: sbatch launch.sh" if component is None else "group.sh starts it.",
        job=job,
        job_log=job_log,
        may_grow_variable=protocol.MAY_GROW_VARIABLE,
        flag_end=f"    true >{end_flag}\n" if has_end_flags else "",
        first_marker=f'"{names.marker("$element", "$first_attempt")}"',
        stranded=f'"{names.stranded}"',
        all_queued=f'"{names.all_queued}"',
        keeper_name=quote(keeper_name),
        never_starts=protocol.UNFIT_REQUEST,
        submitter_prefix=protocol.SUBMITTER_PREFIX,
        keeper_script=f'"{names.keeper_script}"',
        leave="dismiss_spare_elements\n" * bool(request.workers)
        + "dismiss_unstarted_elements\n" * bool(request.max_failures),
        node_variable=protocol.NODE_VARIABLE,
        node_guard=node_guard(request),
        failure_limit=failure_limit(request, folder),
        seconds_for_room=int(SECONDS_FOR_ROOM),
        own_cluster=OWN_CLUSTER,
        attempts=f'"{names.attempts}"',
        seconds_for_missing=int(SECONDS_FOR_MISSING),
        seconds_for_errors=int(SECONDS_FOR_ERRORS),
        scontrol_notice=quote(protocol.SCONTROL_NOTICE),
        guards=_guards(request),
        rendezvous=rendezvous(request, step),
        directives="\n".join(map(directive, flags)),
        folder=quote(str(folder.path)),
        ranks=shape.ranks,
        policy=policy,
        max_requeues=request.max_requeues,
        srun=step,
        helper=join(helper_command(request, folder)),
        marker=f'"{names.marker("$element", "$attempt")}"',
        all_markers=f'''"{names.marker("$element", '"*"')}"''',
        outcomes=f'"{names.outcomes("$element", "$attempt", every_rank)}"',
        first_outcomes=f'"{names.outcomes("$element", "$attempt", 0)}"',
        finished=line_of(protocol.FINISHED),
        retry_in_place=request.time_limit // 10 if request.time_limit else _SECONDS_FOR_RETRY_IN_PLACE,
        preemption_notice=quote(protocol.PREEMPTION_NOTICE),
        heading=protocol.ATTEMPT_HEADING,
        by_hand=protocol.BY_HAND,
        cannot_write=protocol.EXIT_CANNOT_WRITE,
    )


def _guards(request: Request) -> str:
    patience = request.patience_for_awaited
    guards = [_GUARDS.substitute(awaited=join(request.awaited), patience=patience)] if request.awaited else []
    for claims, needed in request.awaited_success_counts:
        guards.append(
            _TALLY_GUARD.substitute(tallies=f"{quote(claims)}/tally.*", needed=needed, patience=patience)
        )
    return "".join(guards)
