"""Tasks inside the two real runtimes."""

import functools
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, open_gate, speak, until
from images import FLAGS, PYTHON, options_for

import picklesubmit as ps

pytestmark = pytest.mark.install


@pytest.fixture(params=FLAGS)
def container(request, tmp_path_factory):
    return options_for(request.param, tmp_path_factory.mktemp("image"))


@pytest.fixture
def contained(container, slurm):
    return functools.partial(ps.submit_array, **container)


def runners(sweep):
    """The processes of a sweep's tasks, as seen from outside the container."""
    listed = subprocess.check_output(["ps", "-eww", "-o", "args="], text=True).splitlines()
    return [line for line in listed if line.startswith(PYTHON) and sweep.folder.name in line]


def test_a_task_runs_inside_with_its_folders_and_environment(container, submit, tmp_path_factory):
    def task():
        Path("written").write_text(Path("/data/numbers").read_text())
        print("hello")
        return (
            Path("/etc/which-image").read_text(),
            os.path.exists("/etc/debian_version"),
            os.environ["TEXT"],
            ps.context().index,
        )

    data, logs = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("logs")
    (data / "numbers").write_text("123")
    (container["container"] / "data").mkdir()
    container["container_mounts"].append(f"{data}:/data:ro")
    text = '$(id) `id` "it\'s", a=b\n\\'
    options = {"environment": {"TEXT": text}, "folder": tmp_path_factory.mktemp("a b"), "output": logs / "%a"}
    (task,) = submit(task, [()], **container, **options)
    assert task.result(PATIENCE) == (os.path.basename(container["container_runtime"]), False, text, 0)
    assert (Path("written").read_text(), task.stdout(), (logs / "0").read_text()) == ("123", *["hello\n"] * 2)


def test_a_cd_and_an_exit_trap_of_the_set_up_hold(container, local, tmp_path_factory):
    scratch, kept = tmp_path_factory.mktemp("scratch"), Path("kept").absolute()
    setup = ["set -eu", f"cd {scratch}", f"trap 'mv out {kept}' EXIT"]
    local(
        lambda: Path("out").write_text(os.environ["PYTHONHASHSEED"]), [()], setup_commands=setup, **container
    )
    assert until(lambda: kept.exists() and kept.read_text()) == os.environ.get("PYTHONHASHSEED", "0")


def test_gpus_and_ranks_get_through(contained):
    def task():
        return ps.context().gpus, os.environ["RANK"], bool(os.environ["MASTER_PORT"])

    (task,) = contained(task, [()], partition="gpu", gpus="v100:2", ntasks=2)
    assert task.rank_results(PATIENCE) == [(["0"], "0", True), (["1"], "1", True)]


def test_exit_codes_signals_and_requeues_get_through(contained):
    def task(how):
        if how == "requeue":
            return ps.context().attempt or os._exit(42)
        return os._exit(3) if how == "exit" else os.kill(os.getpid(), signal.SIGSEGV)

    sweep = contained(task, ["requeue", "exit", "segfault"])
    requeued, exited, killed = sweep.results(PATIENCE, return_exceptions=True)
    assert (requeued, type(exited), type(killed)) == (1, ps.TaskCrashed, ps.TaskCrashed)
    assert "exited with code 3" in str(exited)
    assert "killed by SIGSEGV" in str(killed)


@pytest.mark.parametrize("name", ["URG", "USR1"])
def test_the_warning_gets_through_from_the_process_that_srun_started(contained, name):
    def task():
        print("listening")
        until(lambda: ps.context().stop_requested)
        time.sleep(0.5)
        return "warned"

    (task,) = contained(task, [()], signal=name, setup_commands="echo $$ >helper")
    until(task.stdout)
    os.kill(int(Path("helper").read_text()), signal.Signals[f"SIG{name}"])  # As under proctrack/cgroup.
    assert task.result(PATIENCE) == "warned"


@pytest.mark.parametrize("stubborn", [False, True], ids=["plain", "ignoring TERM"])
def test_cancelling_ends_the_container(contained, stubborn):
    sweep = contained(lambda: (stubborn and signal.signal(signal.SIGTERM, signal.SIG_IGN), gated("a")), [()])
    has_started("a")
    assert runners(sweep)
    sweep.cancel()
    until(lambda: not runners(sweep))
    assert sweep[0].state == "cancelled"


def test_packed_tasks_keep_their_own_output(contained):
    sweep = contained(speak, range(20), workers=1).wait(PATIENCE)
    assert [(task.stdout(), task.stderr()) for task in sweep] == [
        (f"out {n}\n", f"err {n}\n") for n in range(20)
    ]


def test_the_runtime_is_found_after_the_set_up_commands(container, submit, tmp_path):
    runtime = Path(container.pop("container_runtime"))
    # Any other that this machine has would be preferred.
    hide = f'command() {{ [[ $2 == {runtime.name} ]] && builtin command "$@"; }}'
    open_gate()
    sweep = submit(gated, ["a"], **container, setup_commands=[f"PATH={runtime.parent}:$PATH", hide])
    assert sweep.results(PATIENCE) == ["a"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"container": "absent.sif"}, "image /.*/absent.sif does not exist"),
        ({"container": "broken.sif"}, "(?s)(broken.sif|SIF file).*container="),
        ({"container_runtime": "/no/apptainer"}, "no container runtime was found.*/no/apptainer"),
        ({"python": "/no/python"}, "(?s)/no/python.*python= is in the image"),
    ],
    ids=["no image", "bad image", "no runtime", "no python"],
)
def test_what_is_missing_is_a_failed_set_up(contained, change, words):
    Path("broken.sif").write_text("not an image")
    with pytest.raises(ps.SetupFailed, match=words):
        contained(abs, [1], **change).results(PATIENCE)
