"""The end of helper.sh for a task that runs in an image.

picklerunner/system/container_init.py is its other half.
"""

from __future__ import annotations

import os
import re

from ..options.containers import Container
from ..options.request import Request
from ..picklerunner.format import protocol
from ..picklerunner.format.layout import SubmissionFolder
from ..picklerunner.format.rank_info import GPU_VARIABLES
from . import staying
from .quoting import Script, join, quote

_RUN = Script(r"""_fail() { echo "picklesubmit: $1" >&2 && exit @@setup_failed; }
for _runtime in @@runtimes ""; do command -v "$_runtime" >/dev/null && break; done
[[ $_runtime ]] || _fail @@no_runtime
_image=@@image
[[ $_image != /* || -e $_image ]] || _fail "the container image $_image does not exist on $HOSTNAME."

_mounts=(@@mounts)
[[ $PWD != *[:,]* ]] || _fail "$PWD has a colon or comma, so it cannot be mounted in a container."
for _folder in "$PWD" ${_log_folders[@]+"${_log_folders[@]}"}; do
    for _mount in "${_mounts[@]}"; do
        _inside=${_mount#*:} && _inside=${_inside%%:*}
        [[ $_folder == "$_inside" || ($_mount == "$_inside":* && $_folder == "$_inside"/*) ]] && continue 2
    done
    [[ $_folder == / || $_folder == *[:,]* ]] || _mounts+=("$_folder:$_folder")
done
_names=()
for _name in "${!SLURM_@}" "${!PICKLESUBMIT_@}" @@names; do
    [[ ${!_name+set} ]] && _names+=("$_name")
done

_runtime_name=${_runtime##*/}
if [[ $_runtime_name == podman ]]; then
    # In rootless podman, user 0 is the submitting user, who alone can read the sweep.
    _command=("$_runtime" run --rm --interactive --log-driver=none --entrypoint=)
    _command+=(--workdir "$PWD" --user=0:0 --security-opt label=disable @@host_namespaces)
    for _mount in "${_mounts[@]}"; do _command+=(--volume "$_mount"); done
    for _name in "${_names[@]}"; do _command+=(--env "$_name"); done
@@podman_gpus    _command+=(@@flags)
    [[ -d $_image ]] && _command+=(--rootfs)
    [[ -f $_image && $_image == *.sif ]] && _image=sif:$_image
else
    _prefix=APPTAINER
    [[ $_runtime_name == singularity ]] && _prefix=SINGULARITY
    # Variables override the image's own only if they have this prefix.
    export "${_prefix}_NO_EVAL=1"
    for _name in "${_names[@]}"; do export "${_prefix}ENV_$_name=${!_name}"; done
    _command=("$_runtime" exec --pwd "$PWD")
    for _mount in "${_mounts[@]}"; do _command+=(--bind "$_mount"); done
@@apptainer_gpus    _command+=(@@flags)
    [[ $_image == /* || $_image == *://* ]] || _image=docker://$_image
fi

# This shell stays, and passes the warning on through a pipe whose end also ends the container.
_pipe=$(mktemp -d) && mkfifo "$_pipe/fifo" || exit @@setup_failed
"${_command[@]}" "$_image" @@python <"$_pipe/fifo" &
_child=$!
exec 3>"$_pipe/fifo"
rm -r "$_pipe"
trap '' PIPE
# shellcheck disable=SC2317,SC2329
_pass_on() { if [[ $1 == @@warning ]]; then echo >&3; else kill "-$1" "$_child"; fi; }
[[ ${@@warned-} ]] && echo >&3
@@attend""")

_PODMAN_GPUS = """    [[ -e /dev/nvidiactl ]] && _command+=(--device nvidia.com/gpu=all)
    [[ -e /dev/kfd ]] && _command+=(--device /dev/kfd --device /dev/dri --group-add keep-groups)
"""
_APPTAINER_GPUS = """    [[ -e /dev/nvidiactl ]] && _command+=(--nv)
    [[ -e /dev/kfd ]] && _command+=(--rocm)
"""
_FOR_TORCH = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE")
_PASSED_IN = (*GPU_VARIABLES, "OMP_NUM_THREADS", "PYTHONHASHSEED", *_FOR_TORCH)


def run_in_container(request: Request, container: Container, folder: SubmissionFolder, python: str) -> str:
    """``python`` is the quoted command that starts the runner."""
    taken = {mount.split(":")[1] for mount in container.mounts}
    needed = dict.fromkeys([request.working_directory, str(folder.sweep.path)])
    mounts = [*container.mounts, *(f"{path}:{path}" for path in needed if path not in {*taken, os.sep})]
    # Ranks must reach one another, and share memory, as they do outside.
    host_namespaces = [
        f"--{name}=host"
        for name in ("network", "ipc", "uts")
        if not any(re.match(rf"--({name}|{name[:3]})\b", flag) for flag in container.flags)
    ]
    names = [*_PASSED_IN, request.index_variable, *(name for name, _ in request.environment)]
    has_gpus = request.shape.gpus_per_node > 0
    return _RUN.substitute(
        setup_failed=protocol.EXIT_SETUP_FAILED,
        runtimes=join(container.runtimes),
        no_runtime=quote(
            f"no container runtime was found (looked for {', '.join(container.runtimes)}). "
            "Load one in setup_commands=, or give its path as container_runtime=."
        ),
        image=quote(container.image),
        mounts=join(mounts),
        names=join(dict.fromkeys(names)),
        host_namespaces=join(host_namespaces),
        podman_gpus=_PODMAN_GPUS if has_gpus else "",
        apptainer_gpus=_APPTAINER_GPUS if has_gpus else "",
        flags=join(container.flags),
        python=python,
        warning=quote(request.signal or ""),
        warned=protocol.WARNED_VARIABLE,
        attend=staying.attend(request),
    )
