"""The package's shape: its names, its types and which way its imports point."""

import ast
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PATIENCE, REPOSITORY

import picklesubmit as ps

PACKAGE = REPOSITORY / "picklesubmit"
# From the bottom up. A module may import only from its own layer and from those before it.
RUNNER_LAYERS = """
    system format usercode dependencies pickling script_state assignment metrics context shutdown earlier_runs
    adapters search call_task packed worker start
""".split()  # noqa: SIM905
SESSION_LAYERS = """
    text settings state frames memory_watch arguments items store usercode payload compare searching
    script_state hosts scheduler placement
    backends.base backends.local backends.slurm backends.ssh
    feeding tracking keeper supervisor task stages report cost
    changes submitting display sweep catalog
""".split()  # noqa: SIM905
LAYERS = [
    *(f"picklerunner.{layer}" for layer in RUNNER_LAYERS),
    *("errors", "options", "_script"),
    *(f"session.{layer}" for layer in SESSION_LAYERS),
    *("_submit", "_group", "_plan", "_support", "_executor", "joblib", "lightning", "_hydra", "cli"),
]


def imports(path):
    package = ".".join(path.relative_to(REPOSITORY).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def rank_of(name):
    (rank,) = (rank for rank, layer in enumerate(LAYERS) if f"{name}.".startswith(f"picklesubmit.{layer}."))
    return rank


def test_every_module_is_in_a_layer_and_imports_point_one_way():
    """Imports in functions and under TYPE_CHECKING count too."""
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(REPOSITORY).with_suffix("").parts)
        reached = {name for name in imports(path) if name.startswith("picklesubmit.")}
        if module != "picklesubmit.__init__":
            upward = [n for n in reached - {"picklesubmit.__version__"} if rank_of(n) > rank_of(module)]
            assert upward == [], module


def test_the_adapters_import_only_public_names_and_the_support_module():
    offered = {f"picklesubmit.{name}" for name in [*ps.__all__, "__version__", "_support"]}
    support = ast.parse((PACKAGE / "_support.py").read_text())
    for node in support.body:  # What it merely imports for its own use is not on offer.
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            offered.add(f"picklesubmit._support.{node.name}")
        elif isinstance(node, ast.ImportFrom):
            offered.update(f"picklesubmit._support.{alias.name}" for alias in node.names if alias.asname)
    for path in [
        PACKAGE / "_executor.py",
        PACKAGE / "joblib.py",
        PACKAGE / "lightning.py",
        *PACKAGE.glob("cli/*.py"),
        *PACKAGE.glob("_hydra/*.py"),
    ]:
        own = () if path.parent == PACKAGE else f"picklesubmit.{path.parent.name}."
        reached = {
            name for name in imports(path) if name.startswith("picklesubmit.") and not name.startswith(own)
        }
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                assert owner == "self" or not re.match("_(?!_|replace$)", node.attr), (path.name, node.attr)
                if module := {"ps": "picklesubmit", "_support": "picklesubmit._support"}.get(owner):
                    reached.add(f"{module}.{node.attr}")
        assert reached - offered == set(), path.name


@pytest.mark.parametrize("side", ["session", "picklerunner"])
def test_folders_stay_small_and_import_nothing_by_themselves(side):
    assert len(list(PACKAGE.glob(f"{side}/*.py"))) <= 12
    for path in PACKAGE.glob(f"{side}/**/__init__.py"):
        assert len(list(path.parent.glob("*.py"))) <= 20, path.parent
        assert list(imports(path)) == [], path


def test_the_runner_imports_no_library_but_cloudpickle():
    reached = {name.split(".")[0] for path in PACKAGE.glob("picklerunner/**/*.py") for name in imports(path)}
    assert reached - sys.stdlib_module_names == {"cloudpickle", "picklesubmit"}


def test_queued_tasks_run_the_copy_in_the_sweeps_folder_which_retries_share(local):
    def task():
        import cloudpickle

        return ps.__file__, cloudpickle.__file__

    sweep = local(task, [()]).wait(PATIENCE).retry(only=0)
    (archive,) = sweep.folder.glob("runners/*/runner.zip")
    assert [Path(path).parents[1] for path in sweep[0].result(PATIENCE)] == [archive] * 2


def test_the_worker_loads_only_the_runner_cloudpickle_and_the_standard_library(local):
    bare = subprocess.check_output(
        [sys.executable, "-c", "import sys; print(*sys.modules)"], text=True
    ).split()
    [loaded] = local(lambda: list(sys.modules), [()]).results(PATIENCE)
    added = {name for name in set(loaded) - set(bare) if name.split(".")[0] not in sys.stdlib_module_names}
    allowed = ("cloudpickle", "picklesubmit.picklerunner")
    assert {name for name in added if not name.startswith(allowed)} == {"picklesubmit"}


def test_type_checkers_and_the_interpreter_see_the_same_names():
    declared = {
        name.rpartition(".")[2] for name in imports(PACKAGE / "__init__.py") if "picklesubmit." in name
    }
    found = {getattr(ps, name) is not None and name for name in [*ps.__all__, "joblib"]}
    assert found == declared - {"lightning"}  # That one needs torch: see tests/frameworks/.


@pytest.mark.one_python
def test_types_flow_from_the_function_to_the_results():
    Path("user.py").write_text(
        "import picklesubmit as ps\n"
        "def f(x: int) -> float: return x\n"
        "sweep = ps.submit_array(f, [1], time='1h', gpus=2, hold=True)\n"
        "reveal_type(sweep.results())\n"
        "reveal_type(sweep.wait().results(return_exceptions=True))\n"
        "reveal_type(sweep[0].result())\n"
        "ps.submit_array(f, [1], nodes='two')\n"
        "ps.submit_array(f, [1], partiton='a')\n"
    )
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=silent",
        "--no-site-packages",
        "user.py",
    ]
    report = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "MYPYPATH": REPOSITORY}
    )
    lines = [
        line.replace("builtins.", "") for line in report.stdout.splitlines() if line.startswith("user.py")
    ]
    expected = ['"list[float]"', '"list[float | BaseException]"', '"float"', 'Argument "nodes"', '"partiton"']
    assert [words in line for words, line in zip(expected, lines, strict=False)] == [True] * 5, report.stdout


def test_the_worker_leaves_out_the_heavy_parts_of_the_standard_library(local):
    [loaded] = local(lambda: list(sys.modules), [()]).results(PATIENCE)
    floor = subprocess.check_output(
        [sys.executable, "-c", "import sys, cloudpickle; print(*sys.modules)"], text=True
    )
    heavy = {"subprocess", "tempfile", "shutil", "random", "socket", "ctypes", "zipfile"}
    assert not heavy & set(loaded) - set(floor.split())
