"""How helper.sh waits for Python when it cannot exec it: beside a container, or for the set-up's traps."""

from __future__ import annotations

from ..options.request import Request
from .quoting import Script

_PASSED_ON = ("TERM", "INT", "HUP", "USR1", "USR2")

# It must work after the set-up's `set -eu` too. `trap -p` prints the words `trap -- ACTION SIGNAL`.
_ATTEND = Script(r"""# Many clusters signal only this shell, so it passes signals on.
# The set-up's own traps wait until the task has ended, as in a batch script.
for _signal in @@signals; do
    eval "set -- $(trap -p "$_signal")"
    printf -v "_own_$_signal" %s "${3-}"
    # shellcheck disable=SC2064,SC2154
    trap "_pass_on $_signal 2>/dev/null || true; _due_$_signal=\$_own_$_signal" "$_signal"
done
while _status=0; wait "$_child" || _status=$?; kill -0 "$_child" 2>/dev/null; do :; done
_again=0
wait "$_child" 2>/dev/null || _again=$? # A trap may have cut the last wait short.
((_again == 127 || _again == 255 || _again < 0)) || _status=$_again # These mean that it has been waited for.

trap '' @@signals # A second TERM must not cut the tidying short.
for _signal in @@signals; do
    _action=_due_$_signal
    eval "${!_action-}"
done
eval "set -- $(trap -p EXIT)"
if ((_status > 128 && _status < 144)); then # Die of the same signal, so that srun names it.
    ulimit -c 0
    # shellcheck disable=SC2064
    trap "${3-}"$'\n'"trap - EXIT $((_status - 128)); kill -$((_status - 128)) $$" EXIT
fi
exit "$_status"
""")


def signals(request: Request) -> str:
    return " ".join(dict.fromkeys([*_PASSED_ON, *filter(None, [request.signal])]))


def attend(request: Request) -> str:
    """Waits for the process ``$_child``, and calls the shell function ``_pass_on`` with each signal."""
    return _ATTEND.substitute(signals=signals(request))
