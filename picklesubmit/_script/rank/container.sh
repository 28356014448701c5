# Starts Python in an image. picklerunner/system/container_init.py is the other half.
_fail() { echo "picklesubmit: $1" >&2 && exit "$picklesubmit_setup_failed"; }
for _runtime in "${picklesubmit_runtimes[@]}" ""; do command -v "$_runtime" >/dev/null && break; done
[[ $_runtime ]] || _fail "$picklesubmit_no_runtime"
_image=$picklesubmit_image
[[ $_image != /* || -e $_image ]] || _fail "the container image $_image does not exist on $HOSTNAME."

# The set-up may have changed the directory. Mount it and the logs' folders, unless a mount covers them.
_mounts=("${picklesubmit_mounts[@]}")
[[ $PWD != *[:,]* ]] || _fail "$PWD has a colon or comma, so it cannot be mounted in a container."
for _folder in "$PWD" ${picklesubmit_log_folders[@]+"${picklesubmit_log_folders[@]}"}; do
    for _mount in "${_mounts[@]}"; do
        _inside=${_mount#*:} && _inside=${_inside%%:*}
        [[ $_folder == "$_inside" || ($_mount == "$_inside":* && $_folder == "$_inside"/*) ]] && continue 2
    done
    [[ $_folder == / || $_folder == *[:,]* ]] || _mounts+=("$_folder:$_folder")
done
_names=()
for _name in "${!SLURM_@}" "${!PICKLESUBMIT_@}" "${picklesubmit_passed_in[@]}"; do
    [[ ${!_name+set} ]] && _names+=("$_name")
done

_runtime_name=${_runtime##*/}
if [[ $_runtime_name == podman ]]; then
    _command=("$_runtime" run --rm --interactive --log-driver=none --entrypoint=)
    # In rootless podman, user 0 is the submitting user, who alone can read the sweep.
    _command+=(--workdir "$PWD" --user=0:0 --security-opt label=disable)
    _command+=(${picklesubmit_host_namespaces[@]+"${picklesubmit_host_namespaces[@]}"})
    for _mount in "${_mounts[@]}"; do _command+=(--volume "$_mount"); done
    for _name in "${_names[@]}"; do _command+=(--env "$_name"); done
    if [[ $picklesubmit_has_gpus ]]; then
        [[ -e /dev/nvidiactl ]] && _command+=(--device nvidia.com/gpu=all)
        [[ -e /dev/kfd ]] && _command+=(--device /dev/kfd --device /dev/dri --group-add keep-groups)
    fi
    _command+=(${picklesubmit_container_flags[@]+"${picklesubmit_container_flags[@]}"})
    [[ -d $_image ]] && _command+=(--rootfs)
    [[ -f $_image && $_image == *.sif ]] && _image=sif:$_image
else
    _prefix=APPTAINER
    [[ $_runtime_name == singularity ]] && _prefix=SINGULARITY
    export "${_prefix}_NO_EVAL=1"
    # Variables override the image's own only if they have this prefix.
    for _name in "${_names[@]}"; do export "${_prefix}ENV_$_name=${!_name}"; done
    _command=("$_runtime" exec --pwd "$PWD")
    for _mount in "${_mounts[@]}"; do _command+=(--bind "$_mount"); done
    [[ $picklesubmit_has_gpus && -e /dev/nvidiactl ]] && _command+=(--nv)
    [[ $picklesubmit_has_gpus && -e /dev/kfd ]] && _command+=(--rocm)
    _command+=(${picklesubmit_container_flags[@]+"${picklesubmit_container_flags[@]}"})
    [[ $_image == /* || $_image == *://* ]] || _image=docker://$_image
fi
_command+=("$_image" ${picklesubmit_prefix[@]+"${picklesubmit_prefix[@]}"} "$picklesubmit_python")

# This shell stays, and sends the warning through a pipe. When the pipe closes, the container ends.
_pipe=$(mktemp -d) && mkfifo "$_pipe/fifo" || exit "$picklesubmit_setup_failed"
"${_command[@]}" "${picklesubmit_arguments[@]}" <"$_pipe/fifo" &
_child=$!
exec 3>"$_pipe/fifo"
rm -r "$_pipe"
trap '' PIPE
# shellcheck disable=SC2317,SC2329
_pass_on() { if [[ $1 == "$picklesubmit_warning" ]]; then echo >&3; else kill "-$1" "$_child"; fi; }
[[ ${PICKLESUBMIT_WARNED-} ]] && echo >&3
