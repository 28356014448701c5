"""The parts of launch.sh that keep a sweep off a bad node, and stop it after ``max_failures``.

They judge and count only lone tasks. For packed ones the runner does that, and leaves the same notes.
"""

from __future__ import annotations

from pathlib import Path

from ..options.request import Request
from ..picklerunner.format import protocol
from ..picklerunner.format.layout import SubmissionFolder
from .quoting import Script, join, quote

_AVOIDING = Script(r"""is_bad_node() { [[ -e @@own_note ]]; }

# Slurm changes only the jobs that are pending, which a job is again once it has been requeued.
avoid_bad_nodes() {
    is_bad_node && [[ $details =~ \ ExcNodeList=([^ ]*) ]] || return
    local excluded=${BASH_REMATCH[1]#(null)} note
    for note in @@all_notes; do
        note=${note##*/@@note_prefix} && excluded+=,${note%@@note_suffix}
    done
    for _ in 1 2 3; do # The requeue's TERM may hit the command.
        timeout 20 scontrol update JobId="${job%_*}" ExcNodeList="${excluded#,}" &>/dev/null
        (($? == 143)) || break
    done
}

# This job was queued, or was being started, before the node was known to be bad.
leave_bad_node() {
    [[ $job && ! ${SLURM_RESTART_COUNT-} ]] && is_bad_node && look_up_job || return
    [[ $details == *" JobState=RUNNING "*" Requeue=1 "* && ! $stopped ]] || return
    timeout 60 scontrol requeue "$job" || (($? == 143)) || return
    avoid_bad_nodes
    exit 1
}
""")

_JUDGING = Script(r"""
note_node() { [[ -e "$nodes/$1,$node${2:+,$2}" ]] || true >"$nodes/$1,$node${2:+,$2}"; }
failures_on() {
    local found=("$nodes/failed,$1,"*)
    [[ -e ${found[0]} ]] && failures=${#found[@]} || failures=0
}

note_start_on_node() {
    note_node began
    failures_on "$node"
    began_earlier=()
    ((failures == 0)) || began_earlier=("$nodes/began,"*)
}

# Another node has succeeded and seldom failed; or it has outlasted two failures here without one of its own.
others_do_better() {
    local sign
    for sign in "$nodes"/ok,*; do
        [[ -e $sign ]] && failures_on "${sign##*,}" && ((failures < @@most)) && return
    done
    for sign in ${began_earlier[@]+"${began_earlier[@]}"}; do
        failures_on "${sign##*,}" && ((failures == 0)) && return
    done
    return 1
}

note_failure_on_node() {
    failures_on "$node"
    ((failures >= @@most)) || { note_node failed "$element" && failures_on "$node"; }
    if ! is_bad_node && ((failures >= @@most)) && [[ ! -e $nodes/ok,$node ]] && others_do_better; then
        echo @@bad_node >@@own_note
    fi
    avoid_bad_nodes
}
""")

_NOT_JUDGING = """
note_node() { :; }
note_start_on_node() { :; }
note_failure_on_node() { avoid_bad_nodes; }
"""

_NO_CHOICE_OF_NODE = """is_bad_node() { false; }
avoid_bad_nodes() { :; }
leave_bad_node() { :; }
"""

_FAILURE_LIMIT = Script(r"""
is_halted() {
    local failed=(@@failures/*) submissions=(@@numbers) number
    [[ -e ${failed[0]} ]] && ((${#failed[@]} >= @@limit)) || return
    for number in "${submissions[@]}"; do [[ -s @@any_note ]] || add_line @@halted @@any_note; done
    return 0
}

count_failure() { @@count; }

dismiss_unstarted_elements() {
    [[ $job && ! $stopped && -e @@own_note ]] || return
    local array=${job%_*} index pending unstarted=()
    unset "${!SQUEUE_@}" "${!SCANCEL_@}"
    : @@attempts/*
    pending=$(timeout 20 squeue --noheader --all --array --states=PENDING --jobs="$array" --format=%K)
    for index in $pending; do
        [[ $index =~ ^[0-9]+$ && ! -e @@first_marker ]] && unstarted+=("${array}_$index")
    done
    ((${#unstarted[@]} == 0)) || timeout 60 scancel "${unstarted[@]}"
}
""")

_NO_FAILURE_LIMIT = """
is_halted() { false; }
count_failure() { :; }
"""

_NAMES = SubmissionFolder(Path("$folder"))


def node_guard(request: Request) -> str:
    has_named_nodes = any(flag.name in ("nodelist", "nodefile") for flag in request.flags)
    is_one_node = 1 in (request.shape.ranks, request.shape.nodes)
    if has_named_nodes or request.roles or not is_one_node:
        return _NO_CHOICE_OF_NODE + _NOT_JUDGING
    own_note = f'"{_NAMES.bad_node("$node")}"'
    prefix, suffix = _NAMES.bad_node("*").name.split("*")
    avoiding = _AVOIDING.substitute(
        own_note=own_note,
        all_notes=f'''"{_NAMES.bad_node('"*"')}"''',
        note_prefix=prefix,
        note_suffix=suffix,
    )
    if request.workers:
        return f"node=${protocol.NODE_VARIABLE}\n{avoiding}{_NOT_JUDGING}"
    judging = _JUDGING.substitute(
        own_note=own_note, most=protocol.FAILURES_OF_A_BAD_NODE, bad_node=line_of(protocol.BAD_NODE)
    )
    return f'node=${protocol.NODE_VARIABLE} nodes="{_NAMES.nodes}"\n{avoiding}{judging}'


def failure_limit(request: Request, folder: SubmissionFolder) -> str:
    if not (request.max_failures and request.counted_together):
        return _NO_FAILURE_LIMIT
    failures = quote(str(folder.sweep.failures(request.counted_together[0])))
    return _FAILURE_LIMIT.substitute(
        failures=failures,
        limit=request.max_failures,
        any_note=f'"{SubmissionFolder(Path("${folder%/*}/$number")).halted}"',
        own_note=f'"{_NAMES.halted}"',
        halted=line_of(protocol.HALTED),
        count=":" if request.workers else f'mkdir -p {failures} && true >{failures}/"$element" && is_halted',
        attempts=f'"{_NAMES.attempts}"',
        first_marker=f'"{_NAMES.marker("$((index + element - SLURM_ARRAY_TASK_ID))", 0)}"',
        numbers=join(map(str, request.counted_together)),
    )


def line_of(record: bytes) -> str:
    return quote(record.decode().strip())
