"""Pickles name code by its module's path, so each path that a release could store must go on loading.

pickled-names.txt lists them, and only ever grows. format-1-pickles.tar.gz has three sweeps of the first
release, whose outcomes are its classes and functions, its errors as raised, and its objects.
"""

import importlib.util
import pickletools
import pkgutil
import subprocess
from pathlib import Path

import pytest
from helpers import PATIENCE

import picklesubmit as ps
from picklesubmit.picklerunner.format import records
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.picklerunner.pickling import pickles

HERE = Path(__file__).parent
NAMES = [tuple(line.split()) for line in (HERE / "pickled-names.txt").read_text().splitlines()]


def load(module, name):
    """Loads a pickle that holds nothing but the name."""
    path = Path(f"{module}.{name}.rec")
    records.append(path, records.encode("done", 0, [f"c{module}\n{name}\n.".encode()]))
    return pickles.Loader(SweepFolder(Path.cwd())).load(records.read_all(path)[0])


@pytest.fixture
def stored():
    subprocess.run(["tar", "--no-same-owner", "-xzf", HERE / "format-1-pickles.tar.gz"], check=True)
    return lambda name: ps.load(name).results(0, return_exceptions=True)


def names_in(pickled):
    """The module and name of each class and function. They are the two values pushed last, or memoized."""
    pushed, memo = [], []
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name == "STACK_GLOBAL":
            yield tuple(pushed[-2:])
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif opcode.name != "FRAME":
            pushed.append(memo[argument] if opcode.name.endswith("BINGET") else argument)


def test_every_listed_name_loads():
    """`make test` has joblib. `make frameworks` runs this too, and has Lightning."""
    absent = [
        f"picklesubmit.{name}" for name in ("joblib", "lightning") if not importlib.util.find_spec(name)
    ]
    names = [(module, name) for module, name in NAMES if module not in absent]
    assert [load(module, name).__name__ for module, name in names] == [name for _, name in names]


def test_every_name_in_the_fixtures_pickles_is_listed():
    for archive in HERE.glob("*.tar.gz"):
        subprocess.run(["tar", "--no-same-owner", "-xzf", archive], check=True)
    payloads = (record.read() for path in Path().rglob("*.rec") for record in records.read_all(path))
    found = {name for payload in payloads if payload.startswith(b"\x80\x05") for name in names_in(payload)}
    ours = {(module, name) for module, name in found if module.partition(".")[0] == "picklesubmit"}
    assert ours - set(NAMES) == set()
    assert {name for _, name in ours} >= {
        *("_rebuild_exception", "_rebuild_cached", "invoke", "_own", "_own_if_equal", "_own_refilled"),
        *("_import", "_import_or_any", "_register", "_annotate", "_reopen", "TaskContext", "SweepFolder"),
    }


def test_every_public_name_and_every_error_is_listed():
    for module in pkgutil.walk_packages(ps.__path__, "picklesubmit."):
        if module.name != "picklesubmit.lightning":  # It needs torch: see tests/frameworks/.
            importlib.import_module(module.name)
    errors = [ps.PickleSubmitError]
    for error in errors:
        errors += [each for each in error.__subclasses__() if each.__module__.startswith("picklesubmit.")]
    public = [value if callable(value := getattr(ps, name)) else type(value) for name in ps.__all__]
    assert {(each.__module__, each.__name__) for each in [*errors, *public]} - set(NAMES) == set()


def test_the_first_releases_classes_and_functions_load(stored):
    names = {each.__name__ for [each] in stored("names")}
    assert len(names) == 52
    assert names <= {name for _, name in NAMES}


def test_the_first_releases_errors_load_as_themselves(stored):
    errors = stored("errors")
    assert [type(error).__name__ for error in errors] == ps.load("errors").to_frame().error.str.extract(
        r"(\w+): boom"
    )[0].tolist()
    assert {(isinstance(error, ps.PickleSubmitError), str(error)) for error in errors} == {(True, "boom")}


def test_the_first_releases_objects_load(stored):
    [role], [call], [state], [settings], [plan], [failures], [context] = stored("values")
    with pytest.warns(ps.PickleSubmitWarning, match="asks for"):
        assert ps.submit_group({"only": role}, backend="local").results(PATIENCE) == [1]
    assert (call, state, settings.grace) == (ps.call(1, a=2), ps.State.DONE, 60)
    assert (plan.tasks, len(failures), context.rank) == (1, 19, 0)
