import collections
import contextlib
import csv
import dataclasses
import functools
import io
import json
import os
import pty
import select
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy
import pandas
import polars
import pydantic
import pyte
import pytest
import scipy.sparse
from click.testing import CliRunner
from helpers import PATIENCE, cli, gated, has_started, open_gate, until

import picklesubmit as ps
from picklesubmit.cli import app, formats
from picklesubmit.picklerunner.system import shared_disk

COMMAND = Path(sys.executable).with_name("picklesubmit")


def invoke(*arguments):
    """Runs the command in this process, which is quicker than ``cli`` and lets a test step in."""
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment, printed = {**os.environ, "TERM": "dumb"}, b""  # So that rich adds no colours of its own.
    with subprocess.Popen([COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                printed += chunk
    return printed.decode().replace("\r\n", "\n")


@pytest.fixture
def tune(local):
    def task(x):
        print("value", x)
        return {"inverse": 1 / (x or float(os.getenv("ZERO", 0)))}

    return local(task, [1, 0, -4], name="[b]tune").wait(PATIENCE)


def test_version_and_mistakes(tune):
    assert cli("--version") == f"picklesubmit {ps.__version__}\n"
    assert "Did you mean '[b]tune'" in cli("status", "[b]tun", status=2)
    assert "no task 9" in cli("logs", tune.name, 9, status=2)
    assert "regular expression" in cli("logs", tune.name, "--grep", "(", status=2)
    assert "mem='lots'" in cli("retry", tune.name, "--mem", "lots", status=2)


def test_list_and_status(tune):
    assert "[b]tune" in cli("list").splitlines()[1]
    (listed,) = json.loads(cli("list", "--json"))
    assert (listed["name"], listed["tasks"], listed["status"]["done"]) == ("[b]tune", 3, 2)
    text = cli("status", tune.name, status=1)
    assert ("[b]tune: 2 done, 1 failed" in text, "1 task (1): ZeroDivisionError" in text) == (True, True)
    assert json.loads(cli("status", tune.name, "--json", status=1))["failures"][0]["indices"] == [1]


def test_logs(tune):
    assert cli("logs", tune.name) == "[0] value 1\n[1] value 0\n[2] value -4\n"
    assert cli("logs", tune.name, 2) == "value -4\n"
    assert cli("logs", tune.name, "--stderr", "--grep", "^Zero").startswith("[1] ZeroDivisionError")
    assert cli("logs", tune.name, "--grep", "absent", status=1) == ""


def test_follow_watch_and_cancel(submit):
    submit(lambda name: print(gated(name), "ends"), ["a", "b"], name="live", array_parallelism=1)
    has_started("a")
    assert "1 running" in cli("status", "live", status=3)
    follower = subprocess.Popen([COMMAND, "logs", "live", "--follow"], stdout=subprocess.PIPE, text=True)
    assert follower.stdout.readline() == "[0] a is waiting\n"
    assert cli("cancel", "live", 1) == "Cancelled 1 task(s).\n"
    open_gate()
    assert "1 done, 1 cancelled" in cli("status", "live", "--watch", status=1)
    assert follower.communicate(timeout=PATIENCE)[0] == "[0] a ends\n"
    assert "Submitted 1" in cli("retry", "live")
    assert "2 done" in cli("status", "live", "--watch")
    assert invoke("retry", "live").output == "Nothing to retry.\n"


def test_retry_by_error_with_new_options_from_another_directory(tune):
    assert "errors are: ZeroDivisionError" in cli("retry", tune.name, "--only", "KeyError", status=1)
    cli("retry", tune.folder, "--only", "ZeroDivisionError", "--set", 'environment={"ZERO": 2}', cwd="/")
    assert tune.results(PATIENCE)[1] == {"inverse": 0.5}
    assert f"--chdir={os.getcwd()}" in tune.script


def test_export(local):
    values = ["=SUM(A1)", " @x", "-2+3", -4, 'é,"\n', [1, float("nan")]]
    local(lambda x: {"=out": x}, values, name="sheet").wait(PATIENCE)
    cli("export", "sheet", "-o", "table.csv")
    with open("table.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=out"] for row in rows] == ["'=SUM(A1)", "' @x", "'-2+3", "-4", 'é,"\n', '[1, "nan"]']
    rows = json.loads(cli("export", "sheet", "--format", "json"), parse_constant=pytest.fail)
    assert [(row["task"], row["=out"], row["state"]) for row in rows][::3] == [
        (0, "=SUM(A1)", "done"),
        (3, -4, "done"),
    ]


def test_clean_asks_first_and_never_takes_a_live_sweep(tune, local):
    local(gated, ["a"], name="live")
    cli("clean", input="n\n", status=1)
    assert "Nothing to delete" in cli("clean", "--older-than", "1d", "--yes")
    cli("clean", "live", "--yes", status=1)
    assert len(ps.sweeps()) == 2
    assert "keep (live)" in cli("clean", input="y\n")
    assert [sweep.name for sweep in ps.sweeps()] == ["live"]


def test_a_missing_command_and_an_interrupt_have_their_own_exit_status(monkeypatch):
    def interrupted(folder):
        raise KeyboardInterrupt

    monkeypatch.setattr(ps, "sweeps", interrupted)
    assert [invoke(*words).exit_code for words in ([], ["list"], ["list", "--help"])] == [2, 130, 0]


def test_bash_completes_commands_flags_and_the_names_that_need_no_quotes(local):
    for name in ("tune", "tu ne"):
        local(abs, [], name=name, folder="elsewhere")
    script = """
        eval "$(_PICKLESUBMIT_COMPLETE=bash_source picklesubmit)"
        for line in "sta" "logs --fol" "status --folder elsewhere tu"; do
            COMP_WORDS=(picklesubmit $line) COMPREPLY=()
            COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _picklesubmit_completion picklesubmit
            echo "${COMPREPLY[@]}"
        done
    """
    environment = {**os.environ, "PATH": f"{COMMAND.parent}:{os.environ['PATH']}"}
    offered = subprocess.check_output(["bash", "-c", script], env=environment, text=True)
    assert offered.splitlines() == ["status", "--follow --folder", "tune"]


def test_export_finishes_for_any_value_and_writes_a_repeated_object_twice():
    @dataclasses.dataclass
    class Node:
        next: object = None

    class Mute:
        def __str__(self):
            raise RuntimeError

    loop, table, node, shared, deep = [1], {}, Node(), {"a": [1]}, []
    loop.append(loop)
    table["self"], node.next = table, Node(node)
    for _ in range(5000):
        deep = [deep, deep]
    clique = [[number] for number in range(30)]
    for member in clique:
        member.extend(clique)
    mute = "<Mute: str() raised RuntimeError>"
    cases = [
        ([loop, loop], [[1, "..."], [1, "..."]]),
        (table, {"self": "..."}),
        (node, {"next": {"next": "..."}}),
        ([shared, [shared]], [{"a": [1]}, [{"a": [1]}]]),
        ({Mute(): Mute()}, {mute: mute}),
        (16**5000, "0x1" + "0" * 5000),
    ]
    columns = {"result": [*(value for value, _ in cases), deep, clique[0]]}
    *written, cut, walked = (row["result"] for row in json.loads(formats.to_json(columns)))
    assert written == [expected for _, expected in cases]
    assert (str(cut).count("["), str(walked).count("[")) == (101, 30)
    assert len(formats.to_csv(columns).splitlines()) == 1 + len(columns["result"])


def test_a_task_cannot_send_commands_to_the_terminal(local):
    title = "\x1b]0;title\x07"

    def task(text):
        print(f"10%\r\x1b[32m100%\x1b[0m {text}")
        raise ValueError(text)

    sweep = local(task, [title], name="loud", folder=title).wait(PATIENCE)
    spelt = r"\x1b]0;title\x07"
    assert on_a_terminal("logs", sweep.folder, "0") == f"100% {spelt}\n"
    for command in (["status", sweep.folder], ["export", sweep.folder], ["status", "x", "--folder", title]):
        printed = on_a_terminal(*command)
        assert ("\x1b" in printed, spelt in printed) == (False, True), printed
    piped = subprocess.check_output([COMMAND, "logs", sweep.folder, "0"])
    assert piped == f"10%\r\x1b[32m100%\x1b[0m {title}\n".encode()


@pytest.mark.parametrize("command", [["list"], ["list", "--json"], ["clean", "--yes"]], ids=" ".join)
def test_a_sweep_that_is_damaged_or_deleted_meanwhile_does_not_stop_the_others(local, monkeypatch, command):
    damaged, deleted, sound = (local(abs, [], name=name) for name in ("damaged", "deleted", "sound"))

    def find_and_then_delete(folder, find=ps.sweeps):
        found = find(folder)
        shutil.rmtree(deleted.folder)
        return found

    def status(sweep, real=ps.Sweep.status):
        if sweep.name == "damaged":
            raise ps.PickleSubmitError("Cannot read submission.json.")
        return real(sweep)

    monkeypatch.setattr(shared_disk, "SECONDS_FOR_MISSING", 0.0)
    monkeypatch.setattr(ps, "sweeps", find_and_then_delete)
    monkeypatch.setattr(ps.Sweep, "status", status)
    done = invoke(*command)
    assert (done.exit_code, sound.folder.name in done.output) == (0, True)
    assert f"warning: Skipping the sweep in {damaged.folder}. Cannot read submission.json." in done.output
    assert (damaged.folder.exists(), sound.folder.exists()) == (True, "list" in command)


def test_clean_goes_on_after_a_sweep_that_refuses_to_be_deleted(local, monkeypatch):
    refusing, _ = (local(abs, [], name=name) for name in "ab")

    def delete(sweep, real=ps.Sweep.delete):
        if sweep.name == "a":
            raise ps.PickleSubmitError("It is not trusted.")
        real(sweep)

    monkeypatch.setattr(ps.Sweep, "delete", delete)
    assert f"{refusing.folder}. It is not trusted." in invoke("clean", "--yes").output
    assert [sweep.name for sweep in ps.sweeps()] == ["a"]


@pytest.mark.parametrize("flags", [(), ("--stderr",)])
def test_following_shows_a_progress_bar_as_one_changing_line(local, flags):
    def task():
        import tqdm

        print("begun", file=sys.stderr if flags else sys.stdout)
        with tqdm.tqdm(total=2, mininterval=0, bar_format="bar {n}/2") as bar:
            for name in "ab":
                until(lambda name=name: os.path.exists(f"gate-{name}"))
                bar.update()

    def await_screen(*lines):
        while [line.rstrip() for line in screen.display if line.strip()] != list(lines):
            assert select.select([ours], [], [], PATIENCE)[0], screen.display
            stream.feed(os.read(ours, 4096))

    local(task, [()], name="bars")
    ours, theirs = pty.openpty()
    stream = pyte.ByteStream(screen := pyte.Screen(80, 24))
    command = [COMMAND, "logs", "bars", "--follow", *flags]
    with subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as follower:
        try:
            await_screen("[0] begun", "[0] bar 0/2")
            open_gate("a")
            await_screen("[0] begun", "[0] bar 1/2")
        finally:
            open_gate("a")
            open_gate("b")
        await_screen("[0] begun", *["[0] bar 2/2"] * len(flags))
    assert follower.returncode == 0


def test_following_leaves_out_the_redrawings_of_an_inner_bar_but_not_what_comes_after(local):
    drawings = "outer\n\rinner 1\x1b[A\n\rinner 2\x1b[ATraceback\n"
    local(print, [ps.call(drawings, end="")], name="nested").wait(PATIENCE)
    assert on_a_terminal("logs", "nested", "0", "--follow").split() == ["outer", "Traceback"]


def test_clean_spares_all_that_a_live_sweep_leads_to(local):
    names = ["awaited", "argument", "closure", "behind", "returned", "from afar", "unused"]
    awaited, argument, closure, behind, returned, afar, _ = (local(abs, [], name=name) for name in names)
    (task,) = local(lambda _: ps.load("returned"), [(behind,)], name="middle")
    assert task.result(PATIENCE).folder == returned.folder
    live = [
        local(
            lambda *_: (closure, gated("a")), [({"in": [argument]}, task)], dependency=awaited, name="live"
        ),
        local(lambda _: gated("b"), [(afar,)], folder="elsewhere"),
    ]
    assert f"keep (needed by {live[0].folder.name}) {behind.folder.name}" in invoke("clean", "--yes").output
    assert [sweep.name for sweep in ps.sweeps()] == [*names[:-1], "middle", "live"]
    open_gate()
    for sweep in live:
        sweep.results(PATIENCE)
    invoke("clean", "--yes")
    assert ps.sweeps() == []


def test_clean_goes_by_the_last_use_which_a_listing_is_not(local, monkeypatch):
    uses = {
        "extended": lambda sweep: sweep.extend(abs, [1]),
        "resumed": lambda sweep: local(abs, [], name=sweep.name, resume=True),
        "tabulated": lambda sweep: sweep.to_dict(),
        "listed": lambda sweep: (invoke("list"), invoke("status", sweep.name), repr(sweep)),
    }
    sweeps = {name: local(abs, [], name=name) for name in uses}
    read, ended = local(abs, [1], name="read").wait(PATIENCE), local(gated, ["a"], name="ended")
    has_started("a")
    cutoff = time.time()
    time.sleep(0.1)  # A file's time is taken from a coarser clock.
    for name, use in uses.items():
        use(sweeps[name])
    read[0].result()
    open_gate()
    ended.wait(PATIENCE), sweeps["extended"].wait(PATIENCE)
    monkeypatch.setattr("picklesubmit.cli.sweeps.time", types.SimpleNamespace(time=lambda: cutoff + 3600))
    invoke("clean", "--older-than", "1h", "--yes")
    assert [sweep.name for sweep in ps.sweeps()] == ["extended", "resumed", "tabulated", "read", "ended"]


def test_clean_spares_what_was_added_on_the_far_side(ssh):
    ssh.make_default()
    carried_on, _ = (ps.submit_array(abs, [1], host="cluster").wait(PATIENCE) for _ in range(2))
    there = ps.load(ssh.home / ".picklesubmit" / carried_on.folder.name, trust=True)
    (added,) = there.extend(abs, [-2])
    assert "keep (added to on cluster" in invoke("clean", "--yes").output
    assert ([sweep.folder for sweep in ps.sweeps()], added.result(PATIENCE)) == ([carried_on.folder], 2)


def exported(value):
    (row,) = json.loads(formats.to_json({"result": [value]}))
    assert len(list(csv.reader(io.StringIO(formats.to_csv({"result": [value]}))))) == 2
    return row["result"]


class Scores:
    def __init__(self, text, **attributes):
        self._text = text
        vars(self).update(attributes)

    def __repr__(self):
        return self._text


def test_export_writes_a_value_whole_where_its_text_would_leave_some_out():
    numbers = list(range(7000, 9000))
    array = numpy.array(numbers)
    holders = [
        *(array, pandas.Series(array), pandas.Index(array), polars.Series(array), collections.deque([array])),
        *(pandas.DataFrame({"n": array}), polars.DataFrame({"n": array}), scipy.sparse.csr_array([numbers])),
        *(types.SimpleNamespace(n=array), functools.partial(max, array), ValueError(array)),
        *(Scores("Scores(7000, ...)", _values=numbers), Scores("2000 scores", values=numbers)),
        Scores("Scores('[7000, 7001, 7002", values=str(numbers)),
        pandas.DataFrame(array.reshape(-1, 2), columns=["n", "n"]),
    ]
    for holder in holders:
        text = json.dumps(exported(holder))
        assert [number for number in numbers if str(number) not in text] == [], type(holder)
    assert exported(pandas.Series({"a": 1, "b": 2})) == {"a": 1, "b": 2}
    assert exported({1: "a", "1": "b"}) == [["1", "a"], ["1", "b"]]
    assert exported(Scores("1, 2, ...")) == {"__class__": "Scores", "_text": "1, 2, ..."}
    texts = [Scores("Scores([1, 2])", values=[1, 2]), pydantic.SecretStr("key"), Path("a"), numpy.dtype("f4")]
    assert exported(texts) == ["Scores([1, 2])", "**********", "a", "float32"]


def test_export_describes_a_large_value_however_it_shares_its_parts():
    left_out = "left out, as it takes over 100,000 characters>"
    assert exported({"loss": 0.25, "weights": numpy.ones((2000, 1000))}) == {
        "loss": 0.25,
        "weights": f"<ndarray of shape (2000, 1000): {left_out}",
    }
    assert exported("x" * 100_001) == f"<str of length 100001: {left_out}"
    for pair in (lambda part: [part, part], lambda part: types.SimpleNamespace(a=part, b=part)):
        assert exported(functools.reduce(lambda part, _: pair(part), range(40), 0)).endswith(left_out)
    for pair in (lambda part: ValueError(part, part), lambda part: functools.partial(print, part, part)):
        assert len(str(exported(functools.reduce(lambda part, _: pair(part), range(80), 0)))) < 200_000
