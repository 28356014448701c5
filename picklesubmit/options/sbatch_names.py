"""The names of sbatch's options, in all the forms that it takes, from Slurm 22.05 to 26.05."""

from __future__ import annotations

from ..errors import warn
from . import values

_WITH_A_VALUE = """
    account acctg-freq array autocomplete batch bb bbf begin chdir cluster-constraint clusters comment
    constraint container container-id container-type context core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution error exclude export export-file extra
    extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags
    hint input job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu
    mem-per-gpu mem-update mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket open-mode output partition power prefer priority profile qos reservation
    resources segment signal sockets-per-node switches thread-spec threads-per-core time time-min tmp
    tres-bind tres-per-task uid wait-all-nodes wckey wrap
"""
_MAY_STAND_ALONE = """
    consolidate-segments contiguous exclusive external get-user-env help hold ignore-pbs nice no-kill
    no-requeue oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue resv-ports
    spread-job spread-segments stepmgr test-only usage use-min-nodes verbose version wait
"""
# These came after 22.05, and must not spoil a short form that older releases take, such as --cons.
_LATECOMERS = """
    autocomplete consolidate-segments container-id container-type external mem-update oom-kill-step resources
    resv-ports segment spread-segments stepmgr
"""

NEEDS_A_VALUE = frozenset(_WITH_A_VALUE.split())
NAMES = NEEDS_A_VALUE | frozenset(_MAY_STAND_ALONE.split())
SECOND_NAMES = {
    "cluster": "clusters",
    "ntasks-per-tres": "ntasks-per-gpu",
    "tasks-per-node": "ntasks-per-node",
}
LETTERS = {
    "a": "array",
    "A": "account",
    "b": "begin",
    "B": "extra-node-info",
    "c": "cpus-per-task",
    "C": "constraint",
    "d": "dependency",
    "D": "chdir",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "h": "help",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "m": "distribution",
    "M": "clusters",
    "n": "ntasks",
    "N": "nodes",
    "o": "output",
    "O": "overcommit",
    "p": "partition",
    "q": "qos",
    "Q": "quiet",
    "s": "oversubscribe",
    "S": "core-spec",
    "t": "time",
    "v": "verbose",
    "V": "version",
    "w": "nodelist",
    "W": "wait",
    "x": "exclude",
}


def meanings(name: str) -> list[str]:
    """The options that a name may stand for. sbatch takes any beginning that only one option has."""
    known = NAMES | SECOND_NAMES.keys()
    found = {name} & known or {full for full in known if full.startswith(name)}
    return sorted({SECOND_NAMES.get(full, full) for full in found.difference(_LATECOMERS.split()) or found})


def spelt_out(name: str) -> str:
    """A name that we do not know stays as it is, since a site's plugins add options of their own."""
    found = meanings(name)
    if len(found) > 1:
        choices = ", ".join(f"--{full}" for full in found)
        warn(f"sbatch refuses --{name}, unless this site has added it. Write one of {choices}.")
        return name
    if not found and len(hyphenated := meanings(name.replace("_", "-"))) == 1:
        raise values.Expected(f"--{hyphenated[0]} in place of --{name}")
    return found[0] if found else name
