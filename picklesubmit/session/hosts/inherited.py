"""The variables that jobs inherit: this process's, less those that belong to it alone."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Mapping

from ...picklerunner.dependencies.disk import digest
from ...picklerunner.format import protocol
from ...picklerunner.format.rank_info import GPU_VARIABLES
from . import notebook

# A job's variables would be read as options by the srun of a job that is submitted from inside it.
_OF_A_JOB = re.compile(rf"(SLURM|SLURMD|SRUN)_.*|PMI_(RANK|SIZE|FD|JOBID).*|{protocol.SUBMITTER_PREFIX}.*")
_CLIENT_SETTINGS = {
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_SOCKET"),
    *("SLURM_HINT", "SLURM_MPI_TYPE", "SLURM_UMASK", "SLURM_HOME", "SLURM_ROOT"),
}
_OUR_JOB_VARIABLES = {
    protocol.ELEMENT_VARIABLE,
    protocol.ATTEMPT_VARIABLE,
    protocol.WARNED_VARIABLE,
    protocol.THREADS_VARIABLE,
    protocol.DEADLINE_VARIABLE,
    protocol.NO_REQUEUE_VARIABLE,
    protocol.MAY_GROW_VARIABLE,
    protocol.NODE_VARIABLE,
    protocol.CURRENT_TASK_VARIABLE,
    protocol.ROLE_NODES_VARIABLE,
    protocol.ROLE_ADDRESSES_VARIABLE,
}

_SIGNS_OF_A_RANK = (
    *("TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID", "PALS_RANKID"),
    *("MV2_COMM_WORLD_RANK", "HOROVOD_RANK", "JAX_PROCESS_ID", protocol.ELEMENT_VARIABLE),
)
# What launchers tell a rank. The user's settings for them, such as OMPI_MCA_btl, travel.
_OF_A_RANK = re.compile(
    r"(HOROVOD_)?((LOCAL|GLOBAL|GROUP|NODE|ROLE|CROSS)_)?(RANK|WORLD_SIZE)|(HOROVOD_)?(LOCAL|CROSS)_SIZE"
    r"|MASTER_(ADDR|PORT)|ROLE_NAME|TORCHELASTIC_.*|HOROVOD_(SIZE|HOSTNAME|GLOO_RENDEZVOUS_.*)"
    r"|JAX_(PROCESS_ID|NUM_PROCESSES|COORDINATOR_ADDRESS)"
    r"|PMIX?_(?!MCA_|ROOT|HOME|DIR).*|OMPI_MCA_(orte_|ess|pmix|initial_wdir|num_procs).*"
    r"|OMPI_(COMM_WORLD_|WORLD_|UNIVERSE_|APP_CTX_|NUM_APP_|FIRST_RANKS|ARGV|COMMAND|FILE_LOCATION).*"
    r"|(MV2_COMM_WORLD|PALS|HYDI)_.*|MPI_LOCAL(NRANKS|RANKID)"
)

_TEMPORARY_FOLDERS = ("TMPDIR", "TMP", "TEMP")
_NAMES_A_CACHE = re.compile(r"CACHE|CONFIGDIR|(^|_)TE?MP(_?DIR|_FOLDER|_|$)")
_PATH_IN_VALUE = re.compile(r"/[^/,:;][^,:;]*")
# wandb's service ends with the process that started it, and may listen on a port, which no path shows.
_SERVICES = ("WANDB_SERVICE",)
# Every login or job sets these anew, so a difference in them says nothing.
_SET_ANEW = re.compile(
    r"(SSH|XDG_SESSION|DBUS|TERM|TMUX|VSCODE|JPY|KRB5|ITERM|GNOME|KONSOLE|SLURM|PBS|PICKLESUBMIT)(_.*)?"
    r"|_|PATH|PWD|OLDPWD|SHLVL|HOST|HOSTNAME|DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|KRB5CCNAME|GPG_TTY|STY"
    r"|WINDOW(ID)?|COLORTERM|COLUMNS|LINES|TMPDIR|TMP|TEMP|MASTER_ADDR|MASTER_PORT|(LOCAL_)?RANK|WORLD_SIZE|"
    + "|".join(GPU_VARIABLES)
)


def environment(*, stays_here: bool = False) -> dict[str, str]:
    """If the job ``stays_here``, on this machine, the login's own sockets and folders still serve it."""
    given = notebook.without_kernel(os.environ)
    own = {*_OUR_JOB_VARIABLES, *_SERVICES, *_of_rank(given), *_temporary(given, stays_here)}
    return {
        name: value
        for name, value in given.items()
        if name in _CLIENT_SETTINGS or not (name in own or _OF_A_JOB.fullmatch(name))
    }


def digests(variables: Mapping[str, str], salt: str) -> dict[str, str]:
    """They tell whether a variable has changed, without storing a value that may be secret."""
    return {
        name: digest(os.fsencode(f"{salt} {name}={value}"))
        for name, value in variables.items()
        if not _SET_ANEW.fullmatch(name)
    }


def _of_rank(given: Mapping[str, str]) -> Iterator[str]:
    # A lone RANK may be a hyperparameter, and WORLD_SIZE=1 the script's own setting. Both travel.
    world = given.get("WORLD_SIZE", "" if "LOCAL_RANK" in given else "1")
    is_torchs = world != "1" and ("RANK" in given or "LOCAL_RANK" in given)
    if is_torchs or any(sign in given for sign in _SIGNS_OF_A_RANK):
        yield from filter(_OF_A_RANK.fullmatch, given)
    # The runner fits this to the CPUs of a task or of a task process, and torchrun sets it to 1.
    chosen = ["1"] * ("TORCHELASTIC_RUN_ID" in given)
    if protocol.THREADS_VARIABLE in given:
        chosen += given[protocol.THREADS_VARIABLE], given.get("SLURM_CPUS_PER_TASK", "")
    if given.get("OMP_NUM_THREADS") in chosen:
        yield "OMP_NUM_THREADS"


def _temporary(given: Mapping[str, str], stays_here: bool) -> Iterator[str]:
    """A temporary folder that the user has chosen for good, such as /scratch/me/tmp, is not among them."""
    at_start = notebook.at_start() or given
    roots = {"/tmp", *(variables.get(name) for variables in (given, at_start) for name in _TEMPORARY_FOLDERS)}
    temporary = tuple(os.path.join(root, "") for root in roots if root)
    roots_at_start = {os.path.join(at_start.get(name, ""), "") for name in _TEMPORARY_FOLDERS}
    # These go when the submitter ends, or its job or login.
    job = given.get("SLURM_JOB_ID", "")
    short_lived = [root for root in temporary if job in re.findall(r"\d+", root)]
    short_lived += [
        root for root in temporary if root not in roots_at_start and _looks_like_mkdtemp(root[:-1], temporary)
    ]
    short_lived += [] if stays_here else [os.path.join(given.get("XDG_RUNTIME_DIR") or "/run/user", "")]
    for name, value in given.items():
        is_new = at_start.get(name) != value
        is_cache = name == "XDG_RUNTIME_DIR" or _NAMES_A_CACHE.search(name)
        if is_cache and (
            f"{value}/".startswith(tuple(short_lived))
            # torch writes its default back into the environment.
            or (value.startswith(temporary) and "/torchinductor_" in value)
            or (is_new and _looks_like_mkdtemp(value, temporary))
        ):
            yield name
        elif is_new or not stays_here:
            paths = (
                path for path in _PATH_IN_VALUE.findall(value) if path.startswith((*temporary, *short_lived))
            )
            if any(stat.S_ISSOCK(_mode(path)) for path in paths):
                yield name


def _looks_like_mkdtemp(path: str, temporary: tuple[str, ...]) -> bool:
    """Whether it is what ``tempfile.mkdtemp`` makes: a private folder, with eight random letters."""
    folder, name = os.path.split(path)
    is_random = f"{folder}/" in temporary and re.search(r"(^tmp|-)[a-z0-9_]{8}$", name)
    return bool(is_random) and _mode(path) == stat.S_IFDIR | 0o700


def _mode(path: str) -> int:
    try:
        return os.stat(path).st_mode
    except OSError:
        return 0
