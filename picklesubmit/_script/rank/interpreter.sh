# If the set-up has put another Python of the right version on the PATH, as a module does, use it.
# But keep the submitter's if it is the same program, or a virtual environment that is built on it.
_found=$(type -P "$picklesubmit_python_name") || true
if [[ $_found && $_found != "$picklesubmit_python_before" ]]; then
    [[ $_found -ef $picklesubmit_python && ! -f ${_found%/*}/../pyvenv.cfg ]] ||
        grep -qsxF "home = ${_found%/*}" "${picklesubmit_python%/*}/../pyvenv.cfg" ||
        picklesubmit_python=$_found
fi
# An environment that the set-up has activated wins over both.
_found=$(type -P python) || true
if [[ ${picklesubmit_activated-} && $_found == "${CONDA_PREFIX-?}/bin/python" ]] ||
    { declare -F deactivate >/dev/null && [[ $_found == "${VIRTUAL_ENV-?}/bin/python" ]]; }; then
    picklesubmit_python=$_found
fi
