"""A dry run shows its tasks' output as it is written, and leads to the debugger."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import PATIENCE, cli, open_gate, run_script, speak, start_script, until

import picklesubmit as ps
from picklesubmit.session.tracking import echo


@pytest.mark.parametrize("packing", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_output_shows_once_with_its_task_while_the_task_runs(capsys, packing):
    def task(name):
        speak(name)
        print("\x1b[31m10%\r50%\x07", end="", flush=True)
        until(lambda: os.path.exists("gate"))

    sweep, seen = ps.submit_array(task, ["a", "b"], dry_run=True, **packing), ["", ""]

    def has_shown(text):
        seen[:] = map(str.__add__, seen, capsys.readouterr())
        return text in seen[0]

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sweep.wait, PATIENCE, progress=False)
        until(lambda: has_shown("50%"))
        open_gate()
        waiting.result()
    ps.load(sweep.folder).results(progress=False)
    has_shown("")
    assert seen == [
        "[task 0] out a\n[task 0] 50%\\x07\n[task 1] out b\n[task 1] 50%\\x07\n",
        "[task 0] err a\n[task 1] err b\n",
    ]


def test_each_rank_is_named_and_a_real_run_stays_quiet(capsys, local):
    local(print, ["real"]).wait(PATIENCE)
    ps.submit_array(print, ["dry"], dry_run=True, ntasks=2)[0].result(PATIENCE)
    assert sorted(capsys.readouterr().out.splitlines()) == ["[task 0, rank 0] dry", "[task 0, rank 1] dry"]


def test_a_flood_is_cut(capsys, monkeypatch):
    monkeypatch.setattr(echo, "MOST_BYTES", 6)
    ps.submit_array(print, ["one\ntwo\nthree"], dry_run=True).wait(PATIENCE)
    assert (
        capsys.readouterr().out
        == "[task 0] one\n[task 0] tw\n[task 0] picklesubmit: the rest is in task.stdout()\n"
    )


def test_a_failure_ends_with_a_line_that_repeats_it_here(capsys):
    sweep = ps.submit_array(lambda n: 1 / n, [1, 0], dry_run=True, name="s")
    with pytest.raises(ZeroDivisionError) as raised:
        sweep.results(PATIENCE, progress=False)
    last = capsys.readouterr().err.splitlines()[-1]
    assert raised.value.__notes__[-1].endswith(last)
    with pytest.raises(ZeroDivisionError) as again:
        eval(re.search(r"ps\.load.*", last)[0])
    assert again.traceback[-1].locals == {"n": 0}
    command = [Path(sys.executable).with_name("picklesubmit"), "debug", "s", "1"]
    session = subprocess.run(command, input="p f'n is {n}'\n", capture_output=True, text=True)
    assert (session.returncode, "(Pdb) 'n is 0'" in session.stdout) == (1, True)
    assert cli("debug", "s", 0) == "The task returned 1.0\n"


def test_breakpoint_says_at_once_where_it_works():
    source = """
        import picklesubmit as ps
        def task(n):
            breakpoint()
            return n
        ps.submit_array(task, [7], dry_run=True, name="s").results()
    """
    script = start_script(source)
    _, errors = script.communicate(timeout=PATIENCE)
    assert re.search(r"RuntimeError: breakpoint\(\) needs a terminal.*task\.debug\(\)", errors)
    assert sys.version_info < (3, 11) or errors.endswith("[0].debug()\n")
    assert "(Pdb) 8" in cli("debug", "s", 0, input="p n + 1\nc\n")


def test_the_command_finds_the_modules_beside_the_script_and_can_be_quit():
    os.mkdir("src")
    Path("src/model.py").write_text("def fit():\n    breakpoint()\n    return 1\n")
    source = (
        "import model, picklesubmit as ps; ps.submit_array(model.fit, [()], name='s', dry_run=True).wait()"
    )
    run_script(source, name="src/run.py")
    commands = "import os; print(os.listdir('src'))\nq\n"
    printed = cli("debug", ps.load("s").folder, 0, input=commands, status=1, cwd="/")
    assert (printed.count("(Pdb)"), "model.py'" in printed) == (2, True)


def test_waiting_for_a_later_stage_shows_the_earlier_stages_bug(capsys):
    first = ps.submit_array(lambda n: 1 / n, [0], dry_run=True)
    later = ps.submit_array(lambda task: task.result(), first, dry_run=True)
    with pytest.raises(ps.TaskCancelled, match="Its error: ZeroDivisionError"):
        later.results(PATIENCE, progress=False)
    assert capsys.readouterr().err.endswith(f"ps.load({str(first.folder)!r})[0].debug()\n")


def test_a_terminal_gets_a_long_line_whole():
    Path("run.py").write_text(
        "import time, picklesubmit as ps\n"
        "ps.submit_array(lambda: time.sleep(0.5) or print('word ' * 40), [()], dry_run=True).wait()"
    )
    command = ["script", "-qc", f"stty cols 60; {sys.executable} run.py", "/dev/null"]
    variables = os.environ | {"TERM": "xterm"}
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=variables)
    assert ("word " * 39 in printed.stdout, "━" in printed.stdout) == (True, True)


def test_a_debugger_of_the_users_choice_stays(local):
    sweep = local(lambda: breakpoint(), [()], environment={"PYTHONBREAKPOINT": "os.getppid"})
    assert sweep.results(PATIENCE)[0] not in (None, os.getpid())


def test_a_damaged_checkpoint_is_one_of_our_errors(local):
    def task():
        context = ps.context()
        context.save_checkpoint(list(range(100)))
        for path in context.workdir.glob(".checkpoint*"):
            path.write_bytes(path.read_bytes()[:-20])
        context.load_checkpoint()

    with pytest.raises(ps.SerializationError, match="checkpoint"):
        local(task, [()]).results(PATIENCE)
