"""A resume runs a task again if something that it read has changed, and only then."""

import ast
import glob
import multiprocessing
import os
import re
import shutil
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, only_file, open_gate, run_script, until

import picklesubmit as ps
from picklesubmit.picklerunner.dependencies import disk, paths


@pytest.fixture
def resume(local):
    """Returns the results, and the rows whose tasks are new to the sweep."""
    known = set()

    def resume(fn, items, **options):
        sweep = local(fn, items, **{"name": "n", "resume": True, "workers": 1} | options)
        new = [task.index for task in sweep if task not in known]
        known.update(sweep)
        return sweep.results(PATIENCE), new

    return resume


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("workers", [None, 1], ids=["lone", "packed"])
def test_only_the_tasks_that_read_a_changed_file_run_again(resume, capsys, workers):
    def task(number):
        return Path(f"data/{number}.txt").read_text()

    write({"data/0.txt": "a", "data/1.txt": "b", "data/2.txt": "c", "data/unread.txt": ""})
    assert resume(task, range(3), workers=workers) == (["a", "b", "c"], [0, 1, 2])
    times = os.stat("data/1.txt")
    write({"data/0.txt": "a", "data/1.txt": "B", "data/unread.txt": "edited"})
    os.utime("data/1.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert resume(task, range(3), workers=workers) == (["a", "B", "c"], [1])
    assert "kept 2 tasks, submitted 1 (1 afresh as data/1.txt has changed)" in capsys.readouterr().err
    write({"data/1.txt": "b"})
    assert resume(task, range(3), workers=workers) == (["a", "b", "c"], []), "the old result was only hidden"


def test_every_way_of_reading_a_file_is_seen(resume):
    def in_child(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(Path.read_text, [Path(f"{method}.in")])

    def in_joblib():
        import joblib

        return joblib.Parallel(2)([joblib.delayed(Path.read_text)(Path("joblib").with_suffix(".in"))])[0]

    def unseen(path):
        """Like compiled code, it raises no audit event."""
        import ctypes

        content, library = ctypes.create_string_buffer(3), ctypes.CDLL(None)
        library.read(library.open(os.fsencode(path), os.O_RDONLY), content, 3)
        return content.raw.decode()

    def task(way, *named):
        return {
            "fork": lambda: in_child("fork"),
            "spawn": lambda: in_child("spawn"),
            "joblib": in_joblib,
            "pattern": lambda: subprocess.getoutput(f"cat {way}.*"),
            "program": lambda: subprocess.getoutput(f"cat {way}.in"),
            "database": lambda: sqlite3.connect(f"{way}.in").execute("select * from t").fetchone()[0],
            "updating": lambda: open(f"{way}.in", "r+").read(),
            "argument": lambda: unseen(named[0]["paths"][0]),
        }[way]()

    def write_all(text):
        write({f"{way}.in": text for way in (*ways, "argument", "constant") if way != "database"})
        with sqlite3.connect("database.in") as database:
            database.executescript(f"drop table if exists t; create table t as select '{text}'")

    ways = ["fork", "spawn", "joblib", "pattern", "program", "database", "updating"]
    items = [*ways, ("argument", {"paths": [Path("argument.in")]})]
    for text in ("old", "new"):
        write_all(text)
        assert resume(task, items, workers=None)[0] == [text] * len(items)
        assert resume(lambda: unseen("constant.in"), [()], name="other")[0] == [text]
    assert resume(task, items, workers=None)[1] == []


def test_what_h5py_and_polars_open_is_seen_as_read_or_as_written(resume):
    def task(way):
        import h5py
        import polars

        polars.DataFrame({"at": [os.getpid()]}).write_csv("constant.csv")
        if way == "h5py":
            with h5py.File(f"{way}.h5") as source, h5py.File("constant.h5", "w") as target:
                target["at"] = os.getpid()
                return int(source["n"][()])
        return polars.scan_csv(f"parts/{way}.csv").collect()["n"].sum()

    def write_h5(number):
        import h5py

        with h5py.File("h5py.h5", "w") as file:
            file["n"] = number

    write({"parts/a.csv": "n\n1", "constant.csv": "of an earlier sweep", "constant.h5": ""})
    write_h5(1)
    assert [resume(task, ["h5py", "a", "*"])[1] for _ in range(2)] == [[0, 1, 2], []]
    write_h5(2)
    write({"parts/b.csv": "n\n5"})
    assert resume(task, ["h5py", "a", "*"])[0] == [2, 1, 6]


def test_tasks_that_read_a_file_which_a_stale_task_made_run_again_too(resume):
    def task(number):
        if not (cache := Path("cache")).exists():
            cache.write_text(Path("raw" + ".txt").read_text())
        return cache.read_text()

    write({"raw.txt": "old"})
    resume(task, range(2), workers=None, array_parallelism=1)
    write({"raw.txt": "new"})
    os.unlink("cache")
    for again in ([0, 1], []):
        assert resume(task, range(2), workers=None, array_parallelism=1) == (["new"] * 2, again)


def test_a_pool_that_outlasts_a_packed_task_reads_for_the_later_ones_too(resume, monkeypatch):
    write(
        {
            "pooled.py": "import multiprocessing\nPOOL = multiprocessing.get_context('fork').Pool(1)",
            "0.in": "a",
            "1.in": "b",
        }
    )
    monkeypatch.syspath_prepend(Path.cwd())

    def task(number):
        import pooled

        return pooled.POOL.apply(Path.read_text, [Path(f"{number}.in")])

    resume(task, range(2))
    write({"1.in": "B"})
    assert resume(task, range(2))[0] == ["a", "B"]


def test_a_packed_task_depends_on_what_a_module_has_cached_for_it(resume, monkeypatch):
    module = "import functools\nON_IMPORT = open('on-import.' + 'txt').read()\n"
    module += "@functools.cache\ndef table(name): return open(f'{name}.txt').read()\n"
    module += "KEPT = {}\ndef kept(name):\n  if name not in KEPT: KEPT[name] = open(f'{name}.in').read()\n"
    module += "  return KEPT[name]\n"
    module += "def task(names): return ON_IMPORT + ''.join(table(name) + kept(name) for name in names)"
    write({"caching.py": module, "on-import.txt": "1", "a.txt": "a", "b.txt": "b", "a.in": "", "b.in": ""})
    monkeypatch.syspath_prepend(Path.cwd())

    def task(names):
        import caching

        return caching.task(names)

    for name, text, results in [
        ("a.txt", "a", ["1a", "1ab"]),
        ("a.txt", "A", ["1A", "1Ab"]),
        ("a.in", "!", ["1A!", "1A!b"]),
        ("on-import.txt", "2", ["2A!", "2A!b"]),
    ]:
        write({name: text})
        assert resume(task, ["a", "ab"])[0] == results


def test_an_argument_may_name_a_file_that_is_not_there_yet(resume):
    assert resume(os.path.exists, ["override.txt"])[0] == [False]
    write({"override.txt": ""})
    assert resume(os.path.exists, ["override.txt"])[0] == [True]


def test_a_setting_that_the_function_never_looks_at_names_no_input(resume):
    settings = {"data": "data.bin", "table": "results.csv"}

    def task():
        return os.path.getsize(settings["data"])

    write({"data.bin": "1", "results.csv": "old"})
    resume(task, [()])
    write({"results.csv": "written by the script"})
    assert resume(task, [()]) == ([1], [])
    write({"data.bin": "22"})
    assert resume(task, [()])[0] == [2]


def test_a_result_does_not_come_back_once_its_files_are_overwritten(resume):
    def task():
        Path("model").write_text(Path("data").read_text())

    for text in "ABA":
        write({"data": text})
        assert (resume(task, [()])[1], Path("model").read_text()) == ([0], text)


def test_a_copy_of_the_project_is_compared_with_its_own_files():
    source = """
        import sys, picklesubmit as ps, lib
        resume = sys.argv[1] if sys.argv[1:] else True
        try: print(*ps.submit_array(lib.task, [()], name="n", resume=resume, backend="local").results(120))
        except ps.OptionError as error: print(str(error).partition("changed: ")[2].partition(". Pass")[0])
    """
    write({"project/lib.py": "def task(): return open('da' + 'ta').read()", "project/data": "1"})
    os.chdir("project")
    assert run_script(source) == "1\n"
    os.chdir(shutil.copytree(".", "../copy"))
    assert [run_script(source), run_script(source, "anyway")] == ["the working directory\n", "1\n"]
    write({"lib.py": "def task(): return open('data').read() * 2"})
    assert run_script(source).endswith("lib.py\n")
    write({"data": "2"})
    assert run_script(source) == "22\n"


def test_a_listing_counts_by_the_names_that_could_matter(resume):
    def task(way):
        glob.glob("elsewhere/*"), os.makedirs("data", exist_ok=True)
        found = {"glob": glob.glob, "deep": Path().glob, "all": os.listdir}[way]
        count = len(list(found({"glob": "data/*.csv", "deep": "data/**/*.csv", "all": "data"}[way])))
        Path(f"data/{way}.out").touch()
        return count

    ways = ["glob", "deep", "all"]
    write({"data/a.csv": ""})
    resume(task, ways, workers=None)
    steps = [
        ("data/.hidden", []),
        ("data/notes.txt", [2]),
        ("data/more/b.csv", [1, 2]),
        ("data/c.csv", [0, 1, 2]),
    ]
    for name, again in steps:
        write({name: ""})
        assert resume(task, ways, workers=None)[1] == again, name


def test_a_task_that_waits_for_a_file_depends_on_its_last_look(local):
    def task():
        until(lambda: "ready" in os.listdir() or Path("looked").touch())
        os.listdir()

    sweep = local(task, [()], name="n")
    until(Path("looked").exists)
    Path("ready").touch()
    sweep.wait(PATIENCE)
    assert local(task, [()], name="n", resume=True)[0].id == 0


def test_a_file_that_appears_or_goes_counts_but_a_purged_folder_does_not(resume):
    def task():
        try:
            return Path("data", "override" + ".txt").read_text()
        except FileNotFoundError:
            return "default"

    os.mkdir("data")
    assert resume(task, [()])[0] == ["default"]
    write({"data/override.txt": "set"})
    assert resume(task, [()])[0] == ["set"]
    os.unlink("data/override.txt")
    assert resume(task, [()])[0] == ["default"]
    write({"data/override.txt": "set"})
    assert resume(task, [()]) == (["set"], [])
    shutil.rmtree("data")
    assert resume(task, [()]) == (["set"], [])


def test_outputs_caches_and_system_files_run_nothing_again(resume, monkeypatch):
    def task(output):
        import pandas

        subprocess.run(f"date +%N > {output}", shell=True, check=True)
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "draft").write_text("draft")
            os.replace(shutil.copy(Path(scratch, "draft"), f"{output}.part"), f"{output}.copy")
        Path("/proc/uptime").read_text(), Path(f"{output}.copy").read_text()
        return len(pandas.read_csv(Path(".cache", "library" + ".csv")))

    write({"a.out": "of an earlier sweep", ".cache/library.csv": "a\n1"})
    resume(task, ["a.out", "b.out"])
    write(dict.fromkeys(["a.out", "b.out", "a.out.copy", ".cache/library.csv"], "edited"))
    assert resume(task, ["a.out", "b.out"]) == ([1, 1], [])


def test_a_large_file_counts_by_its_size_and_time(resume):
    Path("large").write_bytes(bytes(disk.LARGEST_DIGESTED + 1))
    assert [resume(os.path.getsize, ["large"])[1] for _ in range(2)] == [[0], []]
    Path("large").touch()
    assert resume(os.path.getsize, ["large"])[1] == [0]


def test_past_the_limit_a_folder_counts_as_a_whole(resume):
    count = 2 * paths.MOST_RECORDED_SINGLY

    def task():
        total = sum(int(Path(f"images/{n % 2}/{n}").read_text()) for n in range(count))
        for n in range(count):
            Path(f"images/0/{n}.out").touch()
        return total + int(Path("labels" + ".txt").read_text())

    write({f"images/{n % 2}/{n}": "1" for n in range(count)} | {"labels.txt": "0"})
    assert resume(task, [()]) == ([count], [0])
    assert len(only_file(ps.load("n"), "used/*").read_text().splitlines()) < count + 20
    write({"notes.txt": "beside the labels"})
    assert resume(task, [()]) == ([count], [])
    write({f"images/0/{count - 2}": "2"})
    assert resume(task, [()]) == ([count + 1], [0])


def test_what_an_earlier_attempt_read_counts_only_if_a_checkpoint_carried_it(resume, local):
    def task(reads_first):
        context = ps.context()
        text = context.load_checkpoint() or (Path("data").read_text() if reads_first else "saved")
        context.save_checkpoint(text)
        return text, 1 / (Path("data").read_text() == "new"), context.workdir.name

    write({"data": "old"})
    sweep, other = (local(task, [False, True], name=name).wait(PATIENCE) for name in ("n", "other"))
    write({"data": "new"})
    assert other.retry().results(PATIENCE) == [("saved", 1, "0"), ("new", 1, "1.1")]
    assert sweep.retry(keep_checkpoint=True).results(PATIENCE) == [("saved", 1, "0"), ("old", 1, "1")]
    assert resume(task, [False, True])[0] == [("saved", 1, "0"), ("new", 1, "2")]


def test_a_file_that_is_corrected_while_tasks_run_is_not_taken_for_their_output(resume, local):
    def task(name, *_):
        return name == "reader" and Path("data").read_text(), gated(name)

    write({"data": "old"})
    items = [("reader",), ("only names it", "data")]
    sweep = local(task, items, name="n", workers=1, tasks_at_once=2)
    has_started("reader"), has_started("only names it")
    write({"data": "new"})
    open_gate()
    assert sweep.results(PATIENCE)[0] == ("old", "reader")
    assert resume(task, items)[0][0] == ("new", "reader")


def test_a_running_task_that_has_read_the_old_file_is_stopped_and_replaced(local):
    def task(name):
        return Path(name).read_text(), gated(name)

    write({"data": "old"})
    (running,) = local(task, ["data"], name="n")
    has_started("data")
    write({"data": "new"})
    sweep = local(task, ["data"], name="n", resume=True)
    has_started("data", times=2)
    open_gate()
    assert (sweep.results(PATIENCE), running.state) == ([("new", "data")], "cancelled")


def test_a_task_depends_on_just_the_outcomes_that_it_has_read(resume, local):
    def task(what):
        if what == "named":
            return sum(ps.load("first").results())
        return sum(first.results()) if what == "all" else (first[what] if what == 0 else what).result()

    first = local(int, [1, -2], name="first", workers=1).wait(PATIENCE)
    items = [0, first[1], "all", "named"]
    assert resume(task, items, workers=None)[0] == [1, -2, -1, -1]
    first.retry(abs, only=1).wait(PATIENCE)
    assert resume(task, items, workers=None) == ([1, 2, 3, 3], [1, 2, 3])
    first.extend(abs, [10])[0].result(PATIENCE)
    assert resume(task, items, workers=None) == ([1, 2, 13, 13], [2, 3])
    local(abs, [7], name="first").wait(PATIENCE)
    assert resume(task, items, workers=None) == ([1, 2, 13, 7], [3])


def test_a_task_among_the_arguments_matches_after_its_row_has_moved(resume, local):
    def earlier(items):
        return list(local(abs, items, name="first", resume=True, workers=1).wait(PATIENCE))

    resume(ps.Task.result, earlier([1]))
    assert resume(ps.Task.result, earlier([2, 1])) == ([2, 1], [0])


def test_arguments_whose_own_code_fails_to_load_them_are_not_taken_for_gone(resume):
    class Fragile:
        def __getstate__(self):
            return os.path.abspath("broken")

        def __setstate__(self, flag):
            if os.path.exists(flag):
                raise AttributeError("a bug")

    resume(bool, [Fragile()])
    write({"broken": ""})
    with pytest.raises(ps.PickleSubmitError, match="a bug"):
        resume(bool, [Fragile()])


def test_what_cannot_be_read_is_an_error_and_runs_nothing_again(resume, monkeypatch):
    write({"data": "a"})
    resume(Path.read_text, [Path("data")])
    sweep = ps.load("n")
    for name in ("inputs/0.rec", "function.rec"):
        whole = (path := only_file(sweep, name)).read_bytes()
        path.write_bytes(whole[:-1])
        with pytest.raises(ps.SerializationError, match=f"{name} is cut short"):
            resume(Path.read_text, [Path("data")])
        path.write_bytes(whole)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "stamp", lambda path: open("/proc/self/mem", "rb").read())  # noqa: SIM115
        with pytest.raises(ps.PickleSubmitError, match="still hold: .*Input/output error"):
            resume(Path.read_text, [Path("data")])
    assert resume(Path.read_text, [Path("data")]) == (["a"], [])
    only_file(sweep, "used/*").write_text("[damaged\n")
    assert resume(Path.read_text, [Path("data")]) == (["a"], [0])


@pytest.mark.parametrize("name", ["picklerunner/dependencies/disk.py", "session/hosts/agent.py"])
def test_what_runs_on_a_login_node_keeps_to_python_3_6(name):
    tree = ast.parse((Path(ps.__file__).parent / name).read_text(), feature_version=(3, 6))
    hints = [getattr(node, field, None) for node in ast.walk(tree) for field in ("annotation", "returns")]
    assert not re.findall(r"\b(?:list|dict|set|tuple)\[|\|", " ".join(map(ast.unparse, filter(None, hints))))
    assert "collections.abc" not in ast.unparse(tree)


def test_over_ssh_the_files_are_compared_on_the_far_side(ssh, tmp_path_factory):
    def task(name):
        context = ps.context()
        context.save_checkpoint(context.load_checkpoint("") + Path(name).read_text())
        return context.load_checkpoint()

    def resume():
        return ps.submit_array(
            task, [str(far / name) for name in "ab"], host="cluster", name="n", resume=True
        )

    ssh.make_default()
    far = tmp_path_factory.mktemp("far")
    write({far / "a": "a", far / "b": "b"})
    resume().wait(PATIENCE)
    write({far / "b": "B"})
    sweep = resume()
    assert (sweep.results(PATIENCE), [task.id for task in sweep]) == (["a", "B"], [0, 2])
    assert sweep.retry(lambda name: task(name) * 2, only=0).results(PATIENCE) == ["aa", "B"]
    assert sweep[0].load_checkpoint() == "a"
