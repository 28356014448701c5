"""Each way of installing gives a package that works in a clean environment, away from the checkout."""

import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from helpers import REPOSITORY

pytestmark = pytest.mark.install

HYDRA_PLUGIN = "hydra_plugins/picklesubmit_launcher.py"
USE = """
import importlib, picklesubmit as ps
assert "site-packages" in ps.__file__
sweep = ps.submit_array(lambda x: x * ps.context().world_size, [2, 3], name="n", backend="local")
print(sweep.results(120))
for feature in (sweep.to_frame, sweep.plot, lambda: ps.joblib, lambda: ps.lightning):
    try:
        feature()
    except ModuleNotFoundError as error:
        print(str(error).rpartition("Run: ")[2])
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel():
    """build makes it out of an sdist, as pip does when it installs one."""
    run(sys.executable, "-m", "build", "--outdir", "dist", REPOSITORY)
    (path,) = Path("dist").absolute().glob("*.whl")
    names = zipfile.ZipFile(path).namelist()
    bash = {path.relative_to(REPOSITORY).as_posix() for path in REPOSITORY.glob("picklesubmit/**/*.sh")}
    assert {"picklesubmit/py.typed", *bash} <= set(names)
    assert [name for name in names if not name.startswith("picklesubmit")] == [HYDRA_PLUGIN]
    return path


def git_url():
    """Of the files as they are, whether or not they have been committed."""
    shutil.copytree(REPOSITORY, "clone", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m all"):
        run("git", *words.split(), cwd="clone")
    return f"git+{Path('clone').absolute().as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url], ids=["sdist and wheel", "git"])
def test_it_installs_and_runs_a_sweep_and_names_each_missing_extra(source):
    venv.create("clean", symlinks=True)
    run(sys.executable, "-m", "pip", "--python", "clean/bin/python", "install", "--no-compile", source())
    printed = run("clean/bin/python", "-c", USE).splitlines()
    assert printed == [
        "[2, 3]",
        *(f"pip install {name}" for name in ("pandas", "matplotlib", "joblib", "lightning")),
    ]
    assert "2 done" in run("clean/bin/picklesubmit", "status", "n")
    assert len(list(Path("clean").glob(f"lib/*/site-packages/{HYDRA_PLUGIN}"))) == 1
