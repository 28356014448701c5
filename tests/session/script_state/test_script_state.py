"""What the script has set up, beyond what one plain loop can show: repeats, resumes, costs and errors."""

import ast
import decimal
import functools
import importlib
import os
import random
import sys
import textwrap
import types
from pathlib import Path

import numpy
import pytest
from helpers import PATIENCE, run_script

import picklesubmit as ps
from picklesubmit.session.arguments import item_states
from picklesubmit.session.items import checked_calls
from picklesubmit.session.script_state import fresh_import


def module(name, text):
    Path(f"{name}.py").write_text(textwrap.dedent(text))
    os.utime(f"{name}.py", (1e9, 1e9))
    importlib.invalidate_caches()


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    return lambda name, text: module(name, text) or importlib.import_module(name)


SEEDED = """
    import json, random, sys, numpy, picklesubmit as ps
    random.seed(1); numpy.random.seed(1)
    rng, dice = numpy.random.default_rng(1), random.Random(1)
    def draw(n, dice):
        import uuid  # Only the first task of a process imports it.
        return random.random(), numpy.random.rand(), rng.random(), rng.spawn(1)[0].random(), dice.random()
    def run(name, count):
        items = ((n, dice) for n in range(count))
        options = json.loads(sys.argv[1])
        return ps.submit_array(draw, items, name=name, backend="local", **options).results(120)
    print([run(name, int(sys.argv[2])) for name in "ab"])
    assert (rng.random(), dice.random()) == (numpy.random.default_rng(1).random(), random.Random(1).random())
"""


def test_a_seeded_script_repeats_itself_however_it_is_packed_or_resumed():
    # NumPy 1 leaves what a generator spawns from out of its pickle.
    script = SEEDED if int(numpy.__version__.split(".")[0]) > 1 else SEEDED.replace(".spawn(1)[0]", "")
    lone = ast.literal_eval(run_script(script, "{}", "3"))
    assert len({number for sweep in lone for task in sweep for number in task}) == 30
    run_script(script, '{"workers": 1, "folder": "other"}', "2")
    assert (
        ast.literal_eval(run_script(script, '{"workers": 1, "folder": "other", "resume": true}', "3")) == lone
    )


def test_a_generator_that_tasks_get_one_by_one_gives_each_its_own_numbers(local):
    dice = random.Random(1)

    def draw(dice):
        return dice.random() / (ps.context().index < 3 or ps.context().attempt)

    sweep = local(draw, [dice], workers=1)
    sweep.extend(draw, [dice])
    sweep.extend(draw, [dice] * 3)
    numbers = sweep.wait(PATIENCE).retry(draw).results(PATIENCE)
    assert (numbers[0], len(set(numbers))) == (random.Random(1).random(), 5)


def test_a_packed_task_starts_with_the_settings_at_submission_and_those_of_imports(local, monkeypatch):
    module("late", "import os\nos.environ['LATE'] = 'set'")
    monkeypatch.syspath_prepend(Path.cwd())

    def work(_):
        import late  # noqa: F401
        import numpy

        seen = decimal.getcontext().prec, numpy.geterr()["divide"], os.environ["LATE"]
        decimal.getcontext().prec = 3
        numpy.seterr(divide="ignore")
        return seen

    with decimal.localcontext(decimal.Context(prec=40)):
        assert local(work, range(3), workers=1).results(PATIENCE) == [(40, "warn", "set")] * 3


def test_a_change_travels_beside_what_the_node_works_out(local, imported):
    source = """
        import os
        class Config:
            def __init__(self): self.device, self.steps = os.environ.get("DEVICE"), []
            def log_scale(self): self.steps.append("log"); return self
        CONFIG = Config()
        def work(): return vars(CONFIG)
    """
    lib = imported("lib", source)
    assert lib.CONFIG.log_scale()
    assert local(lib.work, [()], environment={"DEVICE": "gpu"}).results(PATIENCE) == [
        {"device": "gpu", "steps": ["log"]}
    ]


def test_modules_are_imported_afresh_only_once_and_cannot_submit_there(imported):
    source = """
        import os, picklesubmit as ps
        with open("imports", "a") as file: file.write("x")
        ps.to_array_batch_script("sweeps", abs, [1])
        def work(): pass
    """
    lib = imported("lib", source)
    for _ in range(3):
        ps.plan(lib.work, [()], backend="local")
    assert (Path("imports").read_text(), len(list(Path("sweeps").glob("abs-*")))) == ("xx", 1)


def test_tasks_add_to_a_file_that_a_module_begins_on_import(local, imported):
    log = imported("log", "LOG = open('log.txt', 'w', buffering=1)\nprint('header', file=LOG)")
    print("script", file=log.LOG)
    local(lambda: print("task", file=log.LOG), [(), ()]).results(PATIENCE)
    log.LOG.close()
    assert Path("log.txt").read_text().split() == ["header", "script", "task", "task"]


def test_a_fresh_import_spares_the_files_that_the_script_has_made(imported):
    log = imported("log", "LOG = open('log.txt', 'w', buffering=1)")
    out = imported("out", "import os, shutil\nshutil.rmtree('results', True)\nos.mkdir('results')")
    log.LOG.write("so far")
    log.LOG.flush()
    Path("results/first").write_text("so far")
    ps.plan(lambda: (log.LOG.write("more"), out), [()], backend="local")
    assert Path("log.txt").read_text() == Path("results/first").read_text() == "so far"


def test_an_import_that_hangs_is_given_up_and_its_values_travel(local, imported, monkeypatch):
    lib = imported("lib", "import os, time\nRATES = [1]\nif os.path.exists('hang'): time.sleep(600)")
    vars(lib)["RATES"].append(2)
    monkeypatch.setattr(fresh_import, "SECONDS_TO_IMPORT", 3)
    Path("hang").touch()
    with pytest.warns(ps.PickleSubmitWarning, match="Importing lib takes more than 3 s"):
        sweep = local(lambda: lib.RATES, [()], setup_commands="rm hang")
    assert sweep.results(PATIENCE) == [[1, 2]]


def test_a_value_that_stayed_behind_fails_the_task_that_finds_it(local, imported):
    lib = imported("lib", "import threading\nLOCK = None\ndef lock(): globals()['LOCK'] = threading.Lock()")
    lib.lock()
    error = local(lambda name: bool(getattr(lib, name)), ["LOCK"])[0].exception(PATIENCE)
    assert "changed lib.LOCK" in str(error)


RESUMED = """
    import decimal, sys, lib, numpy, picklesubmit as ps
    import statistics
    mean = statistics.mean
    statistics.mean = lambda values: -mean(values)
    exec(open("change").read())
    def work(n):
        return lib.RUN, sys.argv[1:] if n else None
    try:
        ps.submit_array(work, [0, 1], name="n", resume=True, backend="local").wait(120, progress=False)
    except ps.OptionError as error:
        print(str(error).partition("program of ")[2].partition(". Pass")[0])
"""


def test_a_resume_sees_values_settings_and_the_command_line_but_not_caches():
    source = """
        import numpy, uuid
        RUN, DATA, OPTIONS, _CACHE = str(uuid.uuid4()), None, {}, {}
        def load(n):
            global DATA
            DATA = numpy.arange(n)
    """
    module("lib", source)

    def run(change, *argv):
        Path("change").write_text(f"lib.load(2); {change}")
        return run_script(RESUMED, *argv).strip()

    assert run("") == run("lib._CACHE['a'] = 1; numpy.set_printoptions(2); import sklearn") == ""
    assert (
        run("lib.load(3); lib.OPTIONS['a'] = 1") == "2 tasks has changed: value lib.DATA, value lib.OPTIONS"
    )
    settings = run("decimal.getcontext().prec = 9; numpy.seterr(over='raise')")
    assert settings == "2 tasks has changed: setting decimal.prec, setting numpy.over"
    assert run("", "--epochs=2") == "1 task has changed: the command line"


def test_what_only_the_script_has_fails_with_the_cure():
    source = """
        import matplotlib, pickle, sys, types, picklesubmit as ps
        class Net: pass
        LIMIT = 3
        sys.modules["made"] = types.ModuleType("made")
        open("net", "wb").write(pickle.dumps(Net()))
        matplotlib.colormaps.register(matplotlib.colormaps["gray"], name="ash")
        def work(n):
            if n == 0: pickle.load(open("net", "rb"))
            if n == 1: eval("LIMIT")
            if n == 2: globals()["LIMIT"]
            if n == 3: __import__("ma" + "de")
            if n == 4: matplotlib.colormaps["ash"]
            if n == 5: eval("LIMTI")
        sweep = ps.submit_array(work, range(6), backend="local", workers=1)
        errors = sweep.results(120, return_exceptions=True)
        print([(type(error).__name__, str(error)) for error in errors])
    """
    *ours, slip = ast.literal_eval(run_script(source))
    for (kind, text), name in zip(ours, ["Net", "LIMIT", "LIMIT", "made", "ash"], strict=True):
        assert kind == "SerializationError"
        assert (
            f"script's {name}, which did not travel" in text or f"needs {name}, which the script has" in text
        )
        assert "inside the function" in text
    assert slip[0] == "NameError"


def test_a_notebooks_own_command_line_stays_behind(local, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/lib/ipykernel_launcher.py", "-f", "kernel.json"])
    assert local(lambda: (type(sys.argv), sys.argv), [()]).results(PATIENCE) == [(list, [""])]


def size_of(sweep):
    return sum(path.stat().st_size for path in sweep.folder.rglob("submissions/**/*.rec"))


def read(config, row):
    return config["optim"].rate, float(config["data"][0]), float(row[0])


def changing_items():
    config, row = {"optim": types.SimpleNamespace(), "data": numpy.ones(1 << 19)}, numpy.zeros(1000)
    for n in range(6):
        config["optim"].rate, row[0], config["data"][0] = n, -n, n // 3
        yield config, row


def test_items_are_as_they_were_yielded_and_share_what_has_not_changed(local):
    sweep = local(read, changing_items(), workers=1)
    assert sweep.results(PATIENCE) == [read(*item) for item in changing_items()]
    assert size_of(sweep) < 2.5 * (4 << 20)


def test_an_executor_takes_arguments_and_settings_as_they_are_at_the_call():
    class Marker:
        pass

    marker, options = Marker(), {}
    with ps.Executor(backend="local", workers=1) as executor, executor.batch():
        futures = [executor.submit(read, *item) for item in changing_items()]
        mapped = executor.map(lambda item: read(*item), changing_items())
        same = executor.submit(lambda given: given is marker, marker)
        others, partial = (
            [],
            functools.partial(lambda given: (given["prec"], decimal.getcontext().prec), options),
        )
        for options["prec"] in (5, 6):
            with decimal.localcontext(decimal.Context(prec=options["prec"])):
                others.append(executor.submit(partial))
    expected = [read(*item) for item in changing_items()]
    assert [future.result() for future in futures] == list(mapped) == expected
    assert [future.result() for future in (same, *others)] == [True, (5, 5), (6, 6)]
    assert size_of(executor.sweep) < 4.5 * (4 << 20)


def test_an_executor_keeps_an_object_one_that_a_call_has_in_several_places():
    def are_same(one, other):
        return one is other

    weights = [0.0]
    with ps.Executor(backend="local", workers=1) as executor, executor.batch():
        futures = [
            executor.submit(are_same, weights, other=weights),
            executor.submit(functools.partial(are_same, weights), weights),
        ]
        mapped = executor.map(functools.partial(are_same, weights), [weights, [0.0]])
    assert [future.result() for future in futures] == [True, True]
    assert list(mapped) == [True, False]


def test_the_copy_of_an_item_keeps_the_links_between_its_large_parts():
    weights = [numpy.zeros(size) for size in [1000, *[1] * 100]]
    model, optimiser = dict(enumerate(weights)), types.SimpleNamespace(weights=list(weights))

    def items():
        for optimiser.rate in range(3):
            yield model, optimiser, weights[0], weights[1]

    states = item_states.ItemStates(may_skip_checks=False)
    executors = [states.copy(states.take(item)) for item in items()]
    generators = [call.args for call in checked_calls(lambda *_: None, items()).values()]
    for copies in (executors, generators):
        assert [item[1].rate for item in copies] == [0, 1, 2]
        for copy, own, large, small in copies:
            assert list(map(id, copy.values())) == list(map(id, own.weights))
            assert (id(large), id(small), id(copy)) == (id(copy[0]), id(copy[1]), id(copies[0][0]))


def test_a_module_that_would_empty_its_map_in_each_task_is_refused(local, imported):
    lib = imported("lib", "import numpy\nOUT = numpy.memmap('out', float, 'w+', shape=2)")
    lib.OUT[0] = 1
    with pytest.raises(ps.SerializationError, match="makes out as a memory map"):
        local(lambda n: lib.OUT.fill(n), [2, 3])
    assert lib.OUT[0] == 1


def test_a_large_object_that_changes_after_the_checks_grew_rare_is_refused(monkeypatch):
    monkeypatch.setattr(item_states, "_SECONDS_OF_CHECKS", 0)
    data = numpy.zeros(1000)

    def items(changes_at):
        for n in range(100):
            data[0] += n == changes_at
            yield (data,)

    assert all(call.args[0] is data for call in checked_calls(len, items(None)).values())
    with pytest.raises(ps.OptionError, match="large ndarray that 64 items had in common has changed"):
        checked_calls(len, items(80))
