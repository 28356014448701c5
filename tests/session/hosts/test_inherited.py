"""What a task takes over from the process that submits it, and what stays behind."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest
from helpers import PATIENCE, open_gate, run_python

import picklesubmit as ps
from picklesubmit.session.hosts import inherited

TORCHRUN = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "MASTER_PORT": "1", "GROUP_RANK": "0"}


@pytest.mark.parametrize(
    ("dropped", "kept"),
    [
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "x", "OMP_NUM_THREADS": "1"}, {"LORA_RANK": "8"}),
        ({"OMPI_COMM_WORLD_RANK": "1", "PMIX_NAMESPACE": "x"}, {"OMPI_MCA_btl": "self"}),
        ({}, {"RANK": "8", "MASTER_ADDR": "localhost", "OMP_NUM_THREADS": "1"}),
        ({}, {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}),
        (
            {"SLURM_JOB_ID": "77", "TMPDIR": "/local/job.77", "NUMBA_CACHE_DIR": "/local/job.77/numba"},
            {"OUT": "/results/77"},
        ),
        (
            {"TORCHINDUCTOR_CACHE_DIR": "/scratch/tmp/torchinductor_me", "XDG_RUNTIME_DIR": "/run/user/9"},
            {"TMPDIR": "/scratch/tmp", "HF_HUB_CACHE": "/scratch/tmp/hf"},
        ),
    ],
    ids=["torchrun", "mpirun", "no rank", "a world of one", "a job's folder", "a lasting folder"],
)
def test_only_what_belongs_to_the_process_stays_behind(monkeypatch, dropped, kept):
    for name, value in (dropped | kept).items():
        monkeypatch.setenv(name, value)
    given = inherited.environment()
    assert {name: given[name] for name in dropped | kept if name in given} == kept


def test_a_task_gets_neither_the_submitters_rank_nor_its_sockets_and_caches(submit, monkeypatch):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as service:
        service.bind(f"{folder}/socket")
        given = TORCHRUN | {"SERVICE": f"2-unix-{folder}/socket", "MPLCONFIGDIR": folder, "OUT": folder}
        for name, value in given.items():
            monkeypatch.setenv(name, value)
        assert submit(lambda: given.keys() & os.environ.keys(), [()]).results(PATIENCE) == [{"OUT"}]


@pytest.mark.one_python
def test_threads_fit_each_tasks_cpus_unless_the_user_has_set_them(slurm, monkeypatch):
    def outer():
        inner = ps.submit_array(os.getenv, ["OMP_NUM_THREADS"], cpus_per_task=2)
        return os.environ["OMP_NUM_THREADS"], inner[0].result(PATIENCE)

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    fitted = ps.submit_array(outer, [()])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    chosen = ps.submit_array(outer, [()])
    assert [sweep[0].result(PATIENCE) for sweep in (fitted, chosen)] == [("1", "2"), ("1", "1")]


def test_a_sweep_keeps_its_hash_seed(local, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert len({*local(hash, ["a", "a"]).results(PATIENCE), local(hash, ["a"])[0].result(PATIENCE)}) == 1
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    own = local(hash, ["a"], name="own")[0].result(PATIENCE)
    assert own == int(run_python("-c", "print(hash('a'))"))
    monkeypatch.delenv("PYTHONHASHSEED")
    assert local(hash, ["a", "a"], name="own", resume=True).results(PATIENCE) == [own, own]


def test_pythons_flags_reach_a_task_and_its_retry_and_count_for_a_resume():
    Path("checks.py").write_text(
        "from sys import flags\n"
        "def mode(): 'text'; return __debug__, mode.__doc__, flags.utf8_mode, flags.dev_mode"
    )
    Path("main.py").write_text(
        "import checks, picklesubmit as ps\n"
        "sweep = ps.submit_array(checks.mode, [()], name='flags', resume=True, backend='local')\n"
        "print(sweep.results())"
    )
    flags, seen = ["-OO", "-bb", "-X", "utf8"], (False, None, 1, True)
    assert str(seen) in run_python(*flags, "-X", "dev", "main.py")
    sweep = ps.load("flags").retry(only=0)
    assert (sweep.results(PATIENCE), sweep[0].stderr()) == ([seen], "")
    assert "kept 1 task" in run_python(*flags, "-B", "main.py")
    assert "Python's flags (-OO -Xutf8, now none)" in run_python("main.py", status=1)


def test_an_environment_that_uv_made_for_one_run_outlasts_it():
    """It is laid out as uv does it: an empty environment with a file that names the others."""
    venv.create(".tmpAbc123", symlinks=True)
    with open(".tmpAbc123/pyvenv.cfg", "a") as settings:
        print("uv = 0.14.0", file=settings)
    os.makedirs(added := os.path.abspath("archive/site-packages"))
    Path(added, "extra.py").write_text("import shutil\ndef check(): return shutil.which('python')")
    (packages,) = Path(".tmpAbc123/lib").glob("*/site-packages")
    (packages / "overlay.pth").write_text("\n".join([added, *sys.path[1:]]))
    submit = "ps.submit_array(extra.check, [()], name='uv', backend='local', command_prefix=['bash', 'wait'])"
    Path("wait").write_text('until [ -e gate ]; do sleep 0.05; done; exec "$@"')
    subprocess.run([".tmpAbc123/bin/python", "-c", f"import extra, picklesubmit as ps; {submit}"], check=True)
    shutil.rmtree(".tmpAbc123")
    open_gate()
    sweep = ps.load("uv")
    found = [str(path) for path in sweep.folder.glob("runners/*/bin/python")]
    assert (sweep.results(PATIENCE), sweep.retry(only=0).results(PATIENCE)) == (found, found)
