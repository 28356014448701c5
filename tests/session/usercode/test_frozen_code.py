"""Queued tasks run the code as it was at submission."""

import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
from helpers import PATIENCE, only_file, open_gate, run_script

import picklesubmit as ps
from picklesubmit.picklerunner.format.layout import SubmissionFolder
from picklesubmit.picklerunner.usercode.frozen import Archive

AFTER_THE_EDIT = {"setup_commands": "until [ -e gate ]; do sleep 0.05; done"}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture(autouse=True)
def beside_the_notebook(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__spec__")):
            del sys.modules[name]


def value_of(module):
    return lambda: importlib.import_module(module).VALUE


def frozen_here(sweep):
    files = Archive(SubmissionFolder(only_file(sweep, "code.rec").parent)).files
    return {os.path.relpath(path) for path in files if path.startswith(os.getcwd())}


def test_edits_and_deletions_do_not_reach_queued_tasks(submit, monkeypatch):
    modules = {"helper": "helper.py", "kit.deep.lazy": "kit/deep/lazy.py", "loose.part": "loose/part.py"}
    modules |= {"added": "../elsewhere/added.py", "gone.too": "gone/too.py"}
    write({"kit/__init__.py": "", **dict.fromkeys(modules.values(), "VALUE = 1")})
    monkeypatch.syspath_prepend("../elsewhere")
    sweep = submit(lambda name: importlib.import_module(name).VALUE, list(modules), **AFTER_THE_EDIT)
    write(dict.fromkeys(modules.values(), "VALUE = 2"))
    os.remove("gone/too.py"), os.rmdir("gone")
    open_gate()
    assert sweep.results(PATIENCE) == [1] * 5


def test_a_module_keeps_its_place_and_the_working_directory_stays(local):
    write({"helper.py": "import pathlib\nVALUE = pathlib.Path(__file__), pathlib.Path.cwd()"})
    assert local(value_of("helper"), [()]).results(PATIENCE) == [(Path.cwd() / "helper.py", Path.cwd())]


def test_small_data_files_are_frozen_and_large_ones_stay_reachable(local):
    source = (
        "import importlib.resources, pathlib, pkgutil\nhere = pathlib.Path(__file__).parent\n"
        "VALUE = ((here / 'conf/a.txt').read_text(),"
        " importlib.resources.files('kit').joinpath('b.txt').read_text(),"
        " (here / 'big.bin').stat().st_size, (here.parent / 'data/set.csv').read_text(),"
        " [module.name for module in pkgutil.iter_modules(__path__)])"
    )
    write({"kit/__init__.py": source, "kit/plugin.py": "", "kit/conf/a.txt": "a", "kit/b.txt": "b"})
    write({"kit/big.bin": "x" * 2_000_000, "data/set.csv": "rows"})
    expected = [("a", "b", 2_000_000, "rows", ["plugin"])] * 2
    assert local(value_of("kit"), [()] * 2).results(PATIENCE) == expected
    sweep = local(value_of("kit"), [()] * 2, **AFTER_THE_EDIT)
    write({"kit/conf/a.txt": "edited", "kit/b.txt": "edited"})
    open_gate()
    assert sweep.results(PATIENCE) == expected


def test_what_a_package_writes_beside_itself_stays_there(local):
    source = """if True:
        import os, pathlib, subprocess
        here = pathlib.Path(__file__).parent
        def save():
            (here / "out").mkdir(exist_ok=True)
            subprocess.run(["touch", here / "out/weights"], check=True)
            (here / "draft").write_text((here / "tally.txt").read_text() + "x")
            os.replace(here / "draft", here / "tally.txt")
            return open(here / "words.txt").read()
        def low_level(): os.open(here / "words.txt", os.O_RDONLY)
    """
    write({"kit/__init__.py": source, "kit/words.txt": "frozen", "kit/tally.txt": ""})
    calls = ["save", "save", "low_level"]
    options = {"workers": 1, "fresh_process": True, **AFTER_THE_EDIT}
    sweep = local(lambda name: getattr(__import__("kit"), name)(), calls, **options)
    write({"kit/words.txt": "edited since"})
    open_gate()
    *words, error = sweep.results(PATIENCE, return_exceptions=True)
    assert words == ["frozen"] * 2
    assert "words.txt has changed since submission" in str(error)
    sweep.delete()
    assert (Path("kit/tally.txt").read_text(), Path("kit/out/weights").exists()) == ("xx", True)


def test_libraries_read_a_frozen_data_file_too(local):
    def task():
        import h5py
        import numpy

        folder = importlib.import_module("kit").__path__[0]
        return float(numpy.loadtxt(f"{folder}/a.txt")), int(h5py.File(f"{folder}/b.h5")["n"][()])

    def save(number):
        write({"kit/__init__.py": "", "kit/a.txt": str(number)})
        with pytest.importorskip("h5py").File("kit/b.h5", "w") as file:
            file["n"] = number

    save(1)
    sweep = local(task, [()], **AFTER_THE_EDIT)
    save(22)
    open_gate()
    assert sweep.results(PATIENCE) == [(1, 1)]


def test_a_package_that_runs_from_a_copy_cannot_write_there(local):
    source = "import pathlib\nhere = pathlib.Path(__file__).parent\n(here / 'a.txt').read_text()\n"
    write({"kit/__init__.py": source + "(here / 'weights').touch()", "kit/a.txt": ""})
    sweep = local(value_of("kit"), [()], **AFTER_THE_EDIT)
    Path("kit/a.txt").unlink()
    open_gate()
    with pytest.raises(PermissionError, match="weights would be deleted with the sweep"):
        sweep.results(PATIENCE)


def test_an_editable_install_that_uses_a_finder_is_frozen(local, monkeypatch):
    write({"../checkout/src/__init__.py": "", "../checkout/src/part.py": "VALUE = 1"})
    module = types.ModuleType("__editable___kit_1_0_finder")  # As setuptools writes it.
    module.MAPPING = {"kit": os.path.abspath("../checkout/src")}
    finder = type("Finder", (), {"__module__": module.__name__, "find_spec": staticmethod(lambda *_: None)})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    sweep = local(value_of("kit.part"), [()], **AFTER_THE_EDIT)
    write({"../checkout/src/part.py": "VALUE = 2"})
    open_gate()
    assert sweep.results(PATIENCE) == [1]


def test_environments_data_sets_and_sweeps_are_left_out(local):
    wanted = {"helper.py", "kit/__init__.py", "kit/config.yaml"}
    unwanted = ["venv/pyvenv.cfg", "venv/x.py", "conda/conda-meta/a", "conda/x.py", "lib/site-packages/x.py"]
    unwanted += [
        "table.csv",
        "data/a.csv",
        ".hidden/x.py",
        "kit/.env",
        *(f"kit/images/{n}.png" for n in range(200)),
    ]
    write(dict.fromkeys([*wanted, *unwanted], ""))
    Path("kit/loop").symlink_to(".")
    local(abs, [1], folder="kit/runs").wait(PATIENCE)
    assert frozen_here(local(abs, [1])) == wanted


@pytest.mark.parametrize(("snapshot", "values"), [(False, [2, 2]), (["a.py"], [1, 2])])
def test_snapshot_overrides_the_choice(local, snapshot, values):
    write({"a.py": "VALUE = 1", "b.py": "VALUE = 1"})
    sweep = local(lambda name: __import__(name).VALUE, ["a", "b"], snapshot=snapshot, **AFTER_THE_EDIT)
    write({"a.py": "VALUE = 2", "b.py": "VALUE = 2"})
    open_gate()
    assert sweep.results(PATIENCE) == values


def test_too_much_code_is_refused_with_what_is_big(local):
    write({"small.py": "", "vendor/generated.py": ""})
    os.truncate("vendor/generated.py", 60 << 20)
    with pytest.raises(ps.OptionError, match=r"50 MiB.*vendor \(60.0 MiB\).*snapshot=False"):
        local(abs, [1])
    with pytest.raises(ps.OptionError, match="snapshot= names .*nowhere"):
        local(abs, [1], snapshot=["nowhere"])
    assert not Path(".picklesubmit").exists()


@pytest.mark.parametrize(
    ("edited", "caches_bytecode"),
    [
        ("N = -2\ndef f(): return N", True),
        ("N = 1\ndef f(): return -N", False),
        ("N: int = 3\ndef f(): return N", False),
    ],
)
def test_a_file_that_changed_after_its_import_warns_until_it_is_reloaded(
    local, monkeypatch, edited, caches_bytecode
):
    monkeypatch.setattr(sys, "dont_write_bytecode", not caches_bytecode)
    write({"helper.py": "N = 1\ndef f(): return N"})
    helper = importlib.import_module("helper")
    write({"helper.py": edited + "\n"})
    with pytest.warns(ps.PickleSubmitWarning, match="helper.py changed after this process imported it"):
        local(helper.f, [()])
    importlib.reload(helper)
    assert local(helper.f, [()]).results(PATIENCE) == [helper.f()]
    os.utime("helper.py")
    local(helper.f, [()])
    write({"helper.py": edited + "\nimport os\n"})
    with pytest.warns(ps.PickleSubmitWarning, match="helper.py changed"):
        local(helper.f, [()])


def test_a_module_that_takes_the_name_of_an_earlier_one_is_the_one_that_runs(local, monkeypatch):
    for folder in ("first", "second", "third"):
        write({f"{folder}/helper.py": f"def f(): return {folder!r}"})
        monkeypatch.syspath_prepend(Path(folder).absolute())
        sys.modules.pop("helper", None)
        assert local(importlib.import_module("helper").f, [()]).results(PATIENCE) == [folder]


def test_retry_keeps_the_frozen_code_unless_it_is_given_the_function(local):
    write({"helper.py": "VALUE = 1 / 0"})
    sweep = local(value_of("helper"), [()]).wait(PATIENCE)
    write({"helper.py": "VALUE = 'fixed'"})
    with pytest.warns(ps.PickleSubmitWarning, match="has changed since: file .*helper.py"):
        sweep.retry()
    assert "VALUE = 1 / 0" in str(sweep[0].exception(PATIENCE).__cause__)
    assert sweep.retry(value_of("helper")).results(PATIENCE) == ["fixed"]


def test_a_scripts_traceback_has_its_source_even_after_an_edit(backend):
    source = """
        import pathlib, sys, picklesubmit as ps
        def train(rate):
            return 1 / rate
        sweep = ps.submit_array(train, [0], backend=sys.argv[1], snapshot=False, setup_commands="sleep 0.5")
        pathlib.Path(__file__).write_text("edited\\n" * 9)
        print(sweep[0].exception(120).__cause__)
    """
    assert 'script.py", line 4, in train\n    return 1 / rate\n' in run_script(source, backend)


def archives(folder):
    return sorted(int(path.parent.name) for path in folder.glob("submissions/*/code.rec"))


def test_unchanged_code_is_stored_once_and_changed_code_anew(local):
    write({"helper.py": "VALUE = 1"})
    task = value_of("helper")
    sweep = local(task, [()], name="once")
    sweep.extend(task, [()])
    sweep.wait(PATIENCE).retry(task, only=0)
    sweep = local(task, [()] * 3, name="once", resume=True).wait(PATIENCE)
    assert archives(sweep.folder) == [0]
    write({"helper.py": "VALUE = 22"})
    with pytest.raises(ps.OptionError, match="3 tasks has changed: file .*helper.py"):
        local(task, [()] * 4, name="once", resume=True)
    # The tasks have two owners, so this is one transaction of two submissions.
    sweep.retry(task, only=[0, 1])
    assert (sweep.results(PATIENCE), archives(sweep.folder)) == ([22, 22, 1], [0, 4])


@pytest.mark.parametrize("trouble", ["damaged", "refused"])
def test_code_that_may_not_last_is_stored_again(local, trouble):
    write({"helper.py": "VALUE = 1"})
    task = value_of("helper")
    sweep = local(abs, [1], snapshot=False).wait(PATIENCE)
    sweep.extend(task, [()], snapshot=True)
    code = only_file(sweep.wait(PATIENCE), "code.rec")
    if trouble == "damaged":
        code.write_bytes(code.read_bytes().replace(b"VALUE = 1", b"VALUE = 7"))
    else:  # Its client has not cleared the folder yet.
        code.with_name("transaction.committed").rename(code.with_name("transaction.refused"))
    [added] = ps.load(sweep.folder).extend(task, [()], snapshot=True)
    assert (added.result(PATIENCE), archives(sweep.folder)) == (1, [1, 2])


def test_unchanged_code_is_uploaded_once(ssh):
    write({"helper.py": "VALUE = 1"})
    sweep = ps.submit_array(value_of("helper"), [()], **ssh.options, chdir=os.getcwd())
    sweep.extend(value_of("helper"), [()])
    os.remove("helper.py")
    assert sweep.results(PATIENCE) == [1, 1]
    assert [archives(folder) for folder in ssh.home.glob(".picklesubmit/*/") if folder.is_dir()] == [[0]]


def test_data_that_git_ignores_is_not_copied_but_still_found(local, wrap):
    source = "import pathlib\nVALUE = (pathlib.Path(__file__).parent / 'conf/key.json').read_text()"
    code = {"kit/__init__.py", "kit/made.py"}
    data = {"kit/tracked.json", "kit/conf/deep/a.txt", "kit/inner/b.txt"}
    write(dict.fromkeys([*code, *data, "kit/conf/key.json", "kit/inner/key.pem", "private/token"], "secret"))
    write({"kit/__init__.py": "", "kit/made.py": source})
    write({".gitignore": "*.json\nmade.py\nprivate/", "kit/inner/.gitignore": "*.pem"})
    Path("kit/token").symlink_to("../private/token")
    Path("kit/linked").symlink_to("../private")
    subprocess.run(
        "git init -q && git add -f kit/tracked.json && git init -q kit/inner", shell=True, check=True
    )
    sweep = local(value_of("kit.made"), [()], **AFTER_THE_EDIT)
    Path("kit/conf/deep/a.txt").unlink()  # The package now runs from a copy.
    open_gate()
    assert (frozen_here(sweep), sweep.results(PATIENCE)) == (code | data, ["secret"])
    write({"kit/conf/deep/a.txt": ""})
    named = local(abs, [1], snapshot=["kit", "kit/conf/key.json"])
    assert frozen_here(named) == code | data | {"kit/conf/key.json"}
    wrap("git", "echo dubious ownership >&2; exit 128")
    with pytest.warns(ps.PickleSubmitWarning, match="git cannot tell.*dubious ownership"):
        assert frozen_here(local(abs, [1])) == code
