# These show later what the set-up has changed. Each costs a process, so only those that matter are taken.
# shellcheck disable=SC2034
{
    [[ ${picklesubmit_image-} ]] || picklesubmit_traps=$(trap -p EXIT "${picklesubmit_signals[@]}")
    if [[ ${picklesubmit_python_name-} ]]; then
        picklesubmit_python_before=$(type -P "$picklesubmit_python_name") || true
    fi
}
