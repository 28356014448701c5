import os
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
from helpers import PATIENCE

import picklesubmit as ps


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"setup_commands": ["true", "ls /no/such", "true"]}, "(?s)No such file.*failed: ls /no/such"),
        ({"setup_commands": "false\ntrue"}, "command failed: false"),
        ({"setup_commands": "cd /no/such && true"}, "command failed: cd /no/such"),
        ({"setup_commands": "cd /no/such && true\ntrue"}, "command failed: cd /no/such"),
        ({"setup_commands": "for x in a; do\n  false\n  true\ndone"}, "command failed: for x"),
        ({"chdir": "/no/such"}, "(?s)/no/such: No such file.*chdir="),
        ({"setup_commands": "exit 0"}, "command failed: exit 0"),
        ({"setup_commands": "exit 1"}, "command failed: exit 1"),
        ({"setup_commands": "if then"}, "syntax error"),
        ({"python": "/no/python"}, "/no/python: No such file"),
        ({"command_prefix": "no-such-launcher"}, "no-such-launcher"),
        ({"output_file": "/proc/no/%a.log"}, "/proc/no"),
    ],
    ids=str,
)
@pytest.mark.one_release
def test_a_failed_set_up_is_shown_and_the_function_never_runs(submit, options, words):
    (task,) = submit(lambda: Path("ran").touch(), [()], retries=2, **options)
    with pytest.raises(ps.SetupFailed, match=words):
        task.result(PATIENCE)
    assert (Path("ran").exists(), task.attempts) == (False, 1)


def test_scripts_like_conda_activate_and_module_load_work(local):
    Path("activate").write_text('echo "$UNSET"\nfalse\nmodule() { false; eval "export LOADED=$2"; }\n')
    sweep = local(
        os.getenv, ["LOADED"], setup_commands=["source ./activate", "module load cuda", "yes | head -1"]
    )
    assert sweep.results(PATIENCE) == ["cuda"]


def test_another_python_version_is_named_before_anything_is_unpickled(submit):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.version_info = (3, 99, 0)")
    sweep = submit(abs, [1], environment={"PYTHONPATH": "site"})
    with pytest.raises(
        ps.SetupFailed, match=rf"is Python 3\.99, but .* Python 3\.{sys.version_info.minor}\b"
    ):
        sweep.results(PATIENCE)


def test_a_module_missing_on_the_node_is_named(local, monkeypatch):
    module = types.ModuleType("client_only")
    exec("def f(): pass", vars(module))
    monkeypatch.setitem(sys.modules, "client_only", module)
    with pytest.raises(ps.SetupFailed, match="No module named 'client_only'"):
        local(module.f, [()]).results(PATIENCE)


def test_another_environment_needs_only_cloudpickle_and_gets_none_of_ours(local):
    import importlib.util

    import cloudpickle

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    (packages,) = Path("other").glob("lib/*/site-packages")
    (packages / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    sweep = local(
        lambda: (ps.context().index, importlib.util.find_spec("pytest")), [()], python="other/bin/python"
    )
    assert sweep.results(PATIENCE) == [(0, None)]


def with_a_global():
    namespace = {"__name__": "__main__", "STATE": {"lock": threading.Lock()}}
    exec("def helper(): return STATE\ndef train(x): return helper()", namespace)
    return namespace["train"], [1]


def with_a_closure():
    holder = types.SimpleNamespace(guard=threading.Lock())
    return (lambda x: holder), [1]


@pytest.mark.parametrize(
    ("case", "path"),
    [
        (with_a_global, "train -> global helper -> global STATE['lock']"),
        (with_a_closure, "lambda -> closure variable holder.guard"),
        (lambda: (lambda x: x, [*range(7), {"x": [0, threading.Lock()]}]), "item 7 -> kwargs['x'][1]"),
    ],
)
def test_an_unpicklable_object_is_located_and_nothing_is_left(local, case, path):
    with pytest.raises(ps.SerializationError) as caught:
        local(*case())
    assert f"Cannot pickle {path}, which is a _thread.lock" in str(caught.value)
    assert os.listdir() == []


def test_a_folder_that_the_node_cannot_see(slurm):
    sweep = ps.submit_array(abs, [1], hold=True)
    sweep.folder.rename("hidden")
    slurm.run("scontrol", "release", slurm.live_jobs()[0])
    slurm._until(lambda: not slurm.live_jobs())
    shutil.rmtree(sweep.folder, ignore_errors=True)  # From 23.02 on, Slurm makes the folder of its log.
    Path("hidden").rename(sweep.folder)
    with pytest.raises(ps.SetupFailed, match="must be on a file system that is shared"):
        sweep.results(PATIENCE)


def test_a_node_local_folder_warns_where_there_are_other_machines(slurm, wrap):
    import tempfile

    wrap("sinfo", '"$REAL" "$@" | sed s/localhost/node17/')
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with pytest.warns(ps.PickleSubmitWarning, match="other nodes cannot see it"):
            sweep = ps.submit_array(abs, [-1], folder=folder)
        assert sweep.results(PATIENCE) == [1]
