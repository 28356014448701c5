import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PATIENCE, cli, gated, has_started, open_gate

import picklesubmit as ps

COMMAND = Path(sys.executable).with_name("picklesubmit")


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
