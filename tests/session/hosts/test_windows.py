"""Without what Windows lacks, the package still imports, and each way in says that WSL is needed."""

import json
import os

from helpers import run_script

SCRIPT = """
    import json, os, select, signal, sys

    import joblib  # Its own check for Windows goes by the platform's name.

    for name in "fcntl grp pty pwd resource termios tty".split():
        sys.modules[name] = None
    # os.sysconf stays, since we call it only after reading /proc, which Windows lacks too.
    lacking = {
        os: "O_NOFOLLOW O_NONBLOCK WNOHANG fchmod fork geteuid getgid getpgid getuid killpg pread "
        "register_at_fork sched_getaffinity set_blocking setsid statvfs uname",
        select: "POLLIN POLLOUT epoll poll",
        signal: "SIGALRM SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGURG SIGUSR1 SIGUSR2 "
        "pthread_sigmask",
    }
    for module, names in lacking.items():
        for name in names.split():
            vars(module).pop(name, None)

    import picklesubmit as ps
    from picklesubmit import *
    from picklesubmit.cli import main

    ps.joblib.register()
    assert (grid(a=[1]), call(1).args, context().rank) == ([{"a": 1}], (1,), 0)
    assert context().workdir.is_dir()

    messages = []
    for way_in in (
        lambda: submit_array(abs, [1]),
        lambda: submit_array(abs, [1], backend="local"),
        lambda: submit_group({"a": role(abs, 1)}),
        lambda: to_array_batch_script("dest", abs, [1]),
        lambda: plan(abs, [1]),
        lambda: load("name"),
        sweeps,
        Executor,
        lambda: joblib.parallel_config(backend="picklesubmit"),
    ):
        try:
            way_in()
        except PickleSubmitError as error:
            messages.append(f"error: {error}\\n")

    statuses = []
    with open("out", "w") as sys.stdout, open("err", "w") as sys.stderr:
        for line in ("--version", "--help", "list --help", "list", "status x", "clean", "cluster", "doctor"):
            sys.argv[1:] = line.split()
            try:
                main()
            except SystemExit as stop:
                statuses.append(stop.code)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    print(json.dumps([statuses, messages + open("err").readlines()]))
"""


def test_every_way_in_gives_the_same_error_and_writes_nothing():
    statuses, messages = json.loads(run_script(SCRIPT))
    assert statuses == [0, 0, 0, 2, 2, 2, 2, 2]
    assert "install WSL" in messages[0]
    assert messages == [messages[0]] * 14
    assert sorted(os.listdir()) == ["err", "out", "script.py"]
