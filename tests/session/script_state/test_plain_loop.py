"""A sweep gives what the plain loop gives, or is refused."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import PATIENCE, run_script
from plain_scripts import SCRIPTS

# The sweeps are submitted first, since the plain loop may change what the script has set up.
COMPARISON = """
def compare():
    import sys, picklesubmit as ps
    sys.stderr = sys.stdout  # A warning is no substitute for equal values.
    items = globals().get("ITEMS", [1, 2])
    try:
        sweeps = [ps.submit_array(work, items, backend="local", workers=count) for count in (None, 1)]
    except ps.SerializationError as error:
        return print("refused:", error)
    def call(item):
        try: return work(*item) if type(item) is tuple else work(item)
        except SystemExit: return None
    plain = getattr(work, "plain", lambda result: result)
    results = [list(map(plain, sweep.results(120, progress=False))) for sweep in sweeps]
    loop = [plain(call(item)) for item in items]
    drawn = [repr(result) for each in results for result in each]
    are_distinct = len({*drawn}) == len(drawn)
    print("equal" if results == [loop, loop] else "distinct" if are_distinct else "differ", results, loop)
compare()
"""


def write(name, text):
    """Its time lies before the process's start, as that of a user's file does."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    os.utime(name, (1e9, 1e9))


@pytest.mark.parametrize("text", SCRIPTS.values(), ids=SCRIPTS)
def test_an_ordinary_script(text):
    head, *rest = re.split(r"^# (?:file: (\S+)|script)\n", textwrap.dedent(text), flags=re.MULTILINE)
    files = {None: head} | dict(zip(rest[::2], rest[1::2], strict=True))
    script = files.pop(None)
    for name, content in files.items():
        write(name, content)
    said = dict(re.findall(r"^# (argv|refused|draws): ?(.*)", head, re.MULTILINE))
    printed = run_script(script + COMPARISON, *said.get("argv", "").split())
    expected = (
        f"refused: .*{said['refused']}" if "refused" in said else "distinct" if "draws" in said else "equal"
    )
    assert re.match(expected, printed), printed


def test_a_task_has_the_scripts_command_line_and_its_own_logging_set_up():
    source = """
        import logging, sys, picklesubmit as ps
        logging.basicConfig(level=logging.INFO)

        def work(has_own_set_up):
            if has_own_set_up:
                logging.basicConfig(level=logging.DEBUG, format="own %(message)s")
            logging.getLogger("train").debug("detail")
            logging.getLogger("train").info("epoch 1")
            return sys.argv[1:]

        sweep = ps.submit_array(work, [False, True], backend="local")
        print(sweep.results(120), [task.stderr() for task in sweep])
    """
    assert (
        run_script(source, "--epochs")
        == "[['--epochs'], ['--epochs']] ['epoch 1\\n', 'own detail\\nown epoch 1\\n']\n"
    )


def test_an_outcome_keeps_its_state_though_a_module_owns_its_object(local):
    def work():
        import random

        random.seed(5)
        os.environ["SET_IN_TASK"] = "yes"
        return random.random, os.environ

    [(draw, environment)] = local(work, [()]).results(PATIENCE)
    assert (round(draw(), 4), environment["SET_IN_TASK"]) == (0.6229, "yes")


def test_a_resume_notices_what_the_script_now_sets_or_parses_differently():
    write("knobs.py", "import argparse, sys\nargs = argparse.Namespace(n=sys.argv[1])\nSCALE = 1")
    source = """
        import os, knobs, picklesubmit as ps
        knobs.SCALE = int(os.path.getsize("scale"))
        try:
            sweep = ps.submit_array(lambda: knobs.SCALE, [()], name="n", resume=True, backend="local")
            print(sweep.results(120))
        except ps.OptionError as error:
            print(str(error).partition("changed: ")[2].partition(". Pass")[0])
    """

    def run(scale, argument):
        Path("scale").write_text("x" * scale)
        return run_script(source, argument).strip()

    printed = [run(*each) for each in [(2, "a"), (2, "a"), (3, "a"), (2, "b")]]
    assert printed == ["[2]", "[2]", "value knobs.SCALE", "value knobs.args"]


@pytest.mark.parametrize(
    ("definition", "name"),
    [
        ("@base.register\ndef small(): return FACTOR", "value base.MODELS"),
        ("class Small(base.Model):\n    def __new__(cls): return FACTOR", "value __main__.Small"),
    ],
    ids=["registered", "subclass"],
)
def test_a_resume_notices_a_definition_that_only_a_module_leads_to(definition, name):
    base = """
        MODELS = {}
        class Model: pass
        def register(function): return MODELS.setdefault(function.__name__, function)
        def work(): return [each() for each in (*MODELS.values(), *Model.__subclasses__())]
    """
    write("base.py", base)
    submission = """
        try: print(ps.submit_array(base.work, [()], name="n", resume=True, backend="local").results(120))
        except ps.OptionError as error: print(str(error).partition("changed: ")[2].partition(". Pass")[0])
    """

    def run(factor, body="FACTOR"):
        lines = ["import base, picklesubmit as ps", f"FACTOR = {factor}", definition.replace("FACTOR", body)]
        return run_script("\n".join([*lines, textwrap.dedent(submission)])).strip()

    assert [run(2), run(2), run(3), run(2, "-FACTOR")] == ["[[2]]", "[[2]]", name, name]


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_a_function_of_a_test_module(mode):
    write("knobs.py", "SCALE = len('a')")
    source = """
        import knobs, picklesubmit as ps
        def work(n): return n * knobs.SCALE
        def test(monkeypatch):
            monkeypatch.setattr(knobs, "SCALE", 5)
            assert ps.submit_array(work, [2], backend="local").results(120) == [10]
    """
    write("unit-tests/inner/test_it.py", source)
    plain = ["-p", "no:cacheprovider", "-o", "pythonpath=.", "-W", "error::UserWarning", "--rootdir=."]
    command = [Path(sys.executable).with_name("pytest"), *plain, f"--import-mode={mode}", "unit-tests"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
