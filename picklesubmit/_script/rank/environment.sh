cd "$picklesubmit_working_directory" || exit "$picklesubmit_setup_failed"
export PYTHONHASHSEED=$picklesubmit_hash_seed
# macOS strips the DYLD_ variables when bash starts, so a local run passes them under these names.
for _name in "${!PICKLESUBMIT_DYLD_@}"; do
    export "${_name#PICKLESUBMIT_}=${!_name}"
    unset "$_name"
done
if [[ $picklesubmit_copied_venv ]]; then
    export VIRTUAL_ENV=$picklesubmit_copied_venv PATH=${picklesubmit_python%/*}:$PATH
fi
if ((picklesubmit_ranks > 1)); then
    export RANK=${SLURM_PROCID:-0} LOCAL_RANK=${SLURM_LOCALID:-0} WORLD_SIZE=$picklesubmit_ranks
fi
