"""Set-up commands that activate an environment of a real conda."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import PATIENCE, REPOSITORY

import picklesubmit as ps

pytestmark = pytest.mark.install


@pytest.fixture
def conda(monkeypatch):
    """Where conda is installed. Tasks do not find it by themselves, and ./env is an environment."""
    root = (REPOSITORY / ".tools/conda").resolve()
    if not root.exists():
        pytest.skip("needs conda; .ci/run installs it")
    for name in [name for name in os.environ if "CONDA" in name or "MAMBA" in name]:
        monkeypatch.delenv(name)
    folders = [folder for folder in os.get_exec_path() if not Path(folder, "conda").exists()]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    monkeypatch.setenv("HOME", os.getcwd())
    for folder in ("env/bin", "env/conda-meta"):
        os.makedirs(folder)
    Path("env/conda-meta/history").touch()
    Path("env/bin/python").symlink_to(os.path.realpath(sys.executable))
    return root


def is_activated(submit, *commands, **options):
    sweep = submit(
        lambda: (os.getenv("CONDA_PREFIX"), sys.executable),
        [()],
        setup_commands=list(commands),
        **options,
    )
    return sweep.results(PATIENCE) == [(os.path.abspath("env"), os.path.abspath("env/bin/python"))]


def test_the_manuals_recipe(conda, submit, monkeypatch):
    monkeypatch.setenv("PATH", f"{conda}/condabin:{os.environ['PATH']}")
    assert is_activated(submit, "conda activate ./env")


def test_conda_that_an_earlier_command_provides(conda, local):
    Path("modules.sh").write_text(f"module() {{ PATH={conda}/bin:$PATH; }}")
    load = "command -v conda || module load conda; conda activate ./env"
    assert is_activated(local, "set -eu; source modules.sh", load, environment={"CONDA_EXE": "/bin/false"})


def test_conda_exe_from_a_sourced_file(conda, local):
    Path("linked").symlink_to(conda / "bin/conda")  # No profile.d lies beside it.
    Path("env.sh").write_text("conda activate ./env")
    assert is_activated(local, ". env.sh", environment={"CONDA_EXE": os.path.abspath("linked")})


def test_a_function_that_was_exported_without_its_helpers(conda, local, monkeypatch):
    monkeypatch.setenv("BASH_FUNC_conda%%", '() { __conda_activate "$@"; }')
    assert is_activated(local, "conda activate ./env", environment={"CONDA_EXE": f"{conda}/bin/conda"})


def test_micromamba(conda, local):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    assert is_activated(local, "micromamba activate ./env")


def test_the_users_own_function_is_kept(conda, local):
    commands = ["conda() { export GOT=$2; }", 'true last; conda activate "$_"']
    sweep = local(
        os.getenv, ["GOT"], setup_commands=commands, environment={"CONDA_EXE": f"{conda}/bin/conda"}
    )
    assert sweep.results(PATIENCE) == ["last"]


@pytest.mark.parametrize("command", ["conda activate ./env", "{}/bin/conda activate ./env"])
def test_the_error_has_the_cure(conda, local, command):
    with pytest.raises(ps.SetupFailed, match="source /path/to/conda/etc/profile.d/conda.sh"):
        local(abs, [1], setup_commands=command.format(conda)).results(PATIENCE)
