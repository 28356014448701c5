"""The scripts as things that people read, check and run by hand."""

import os
import pwd
import re
import subprocess
from pathlib import Path

import pytest
from helpers import PATIENCE, REPOSITORY, shellcheck, until

import picklesubmit as ps

BASH = REPOSITORY / "picklesubmit/_script"
EVERYTHING = {
    "name": "it's $(a) name",
    "nodes": 2,
    "retries": 1,
    "time": "2h",
    "signal": "USR1",
    "requeue_on_exit_code": None,
    "environment": {"PATH": "~/bin", "A": "“$b” `c` \\", "B": "it's\r\n", "C": "done"},
    "setup_commands": ["cd $HOME && ls *\nunset A", "echo 'x'", "conda activate x"],
    "srun_flags": ["--mpi=none"],
    "command_prefix": "nice -n 5",
    "command_template": "bash -c 'exec bash {script}'",
    "python_command_prefix": ["env", "done"],
    "job_index_variable": "INDEX",
    "output_file": "logs/%x/%u-%N-%n-%4j-%J-%s-%r-%b-%A.out",
    "error_file": "/dev/null",
    "open_mode": "truncate",
}
IN_A_CONTAINER = {
    "container": "my $image.sif",
    "gpus": 2,
    "container_mounts": "/a b",
    "container_flags": "-x",
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 1, "tasks_at_once": 2},
        EVERYTHING,
        {"setup_commands": "true", "signal": None},
        EVERYTHING | IN_A_CONTAINER,
        {"container": "ubuntu"},
    ],
    ids=["plain", "packed", "everything", "set-up", "everything in a container", "container"],
)
def test_both_scripts_pass_shellcheck(options):
    launch = ps.to_array_batch_script("a b's", abs, [1], **options).script_path
    assert shellcheck(launch, launch.with_name("helper.sh")) == ""


@pytest.mark.parametrize("setup", [[], EVERYTHING["setup_commands"]], ids=["plain", "set-up"])
def test_the_scripts_of_a_fed_sweep_that_awaits_others_pass_shellcheck(slurm, setup):
    earlier = [ps.submit_array(abs, [1], hold=True, workers=workers) for workers in (None, 1)]
    options = {"dependency": earlier, "environment": EVERYTHING["environment"], "setup_commands": setup}
    scripts = {path.name: path for path in ps.submit_array(abs, [1], **options).folder.rglob("*.sh")}
    assert "awaited_claims=('/" in scripts["launch.sh"].read_text()
    assert shellcheck(scripts["launch.sh"], scripts["keeper.sh"]) == ""


def export_every_name(monkeypatch):
    """Gives the user a variable for each lower-case word in the .sh files."""
    text = "".join(path.read_text() for path in BASH.glob("*/*.sh"))
    names = set(re.findall(r"\b(?!picklesubmit_)[a-z]\w*", text))
    variables = {name: f"(the user's ${name} *)" for name in names} | {"status": "", "srun": "7"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


@pytest.mark.parametrize("options", [{"ntasks": 2, "retries": 1}, {"workers": 1, "retries": 1}], ids=str)
def test_the_scripts_leave_the_users_variables_alone(slurm, monkeypatch, options):
    variables = export_every_name(monkeypatch)

    def task():
        assert ps.context().attempt > 0
        return {name: value for name, value in os.environ.items() if name in variables}

    assert ps.submit_array(task, [()], setup_commands="true", **options).results(PATIENCE) == [variables]


def test_set_up_commands_neither_disturb_the_helper_nor_export_its_variables(local):
    names = set(re.findall(r"\b_[a-z]\w*", "".join(path.read_text() for path in BASH.glob("rank/*.sh"))))
    setup = ["set -aeu; IFS=,", " ".join(f"{name}=x" for name in names)]
    sweep = local(lambda: list(os.environ), [()], setup_commands=[*setup, "trap : EXIT # conda"])
    assert [name for name in sweep[0].result(PATIENCE) if re.match("picklesubmit_|BASH_FUNC_", name)] == []


def test_a_script_queued_by_hand_is_followed(slurm):
    written = ps.to_array_batch_script("dest", lambda x: x + 1, [1, 2], hold=True)
    sweep = ps.load("dest")
    assert (slurm.live_jobs(), sweep.job_ids, sweep[0].reason) == ([], [], "not submitted")
    with pytest.raises(ps.SubmitError, match="not submitted.*sbatch /"):
        sweep.wait(PATIENCE)
    job_id = slurm.run(*written.command_parts).split()[-1]
    with pytest.raises(TimeoutError):
        sweep.wait(3)
    assert (sweep.job_ids, sweep[0].reason) == ([job_id], "JobHeldUser")
    slurm.run("scontrol", "release", job_id)
    assert sweep.results(PATIENCE) == [2, 3]
    assert sweep.script == written.script_path.read_text()


def test_queueing_the_script_again_runs_only_what_has_no_result(slurm):
    def task(name):
        with open("calls", "a") as calls:
            calls.write(name)
        return Path(name).read_text()

    Path("a").write_text("A")
    sweep = ps.submit_array(task, ["a", "b"]).wait(PATIENCE)
    assert sweep.status() == {"done": 1, "failed": 1}
    Path("b").write_text("B")
    slurm.run("sbatch", "--begin=now+2", sweep.folder / "submissions/0/launch.sh")
    assert ps.load(sweep.folder).results(PATIENCE) == ["A", "B"]
    until(lambda: not slurm.live_jobs())
    assert sorted(Path("calls").read_text()) == ["a", "b", "b"]


def test_the_batch_script_runs_under_plain_bash(slurm):
    launch = ps.to_array_batch_script("dest", abs, [-1, -2]).script_path
    subprocess.run(["bash", launch], env={**os.environ, "SLURM_ARRAY_TASK_ID": "1"}, check=True)
    assert ps.load("dest")[1].result(PATIENCE) == 2


def test_the_helper_runs_a_task_on_the_terminal(without_slurm):
    launch = ps.to_array_batch_script("dest", lambda x: print("hi") or 1 / x, [4, 0]).script_path

    def by_hand(**variables):
        command = ["bash", launch.with_name("helper.sh")]
        return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)

    assert "must name the element" in by_hand().stderr
    assert "cannot start element 9" in by_hand(SLURM_ARRAY_TASK_ID="9").stderr
    with pytest.raises(ps.SubmitError, match="not submitted"):
        ps.load("dest").wait(PATIENCE)
    good, bad = by_hand(SLURM_ARRAY_TASK_ID="0"), by_hand(SLURM_ARRAY_TASK_ID="1")
    assert (good.returncode, good.stdout, bad.returncode) == (0, "hi\n", 1)
    value, error = ps.load("dest").results(PATIENCE, return_exceptions=True)
    assert (value, type(error)) == (0.25, ZeroDivisionError)


@pytest.mark.parametrize(
    ("slurm_says", "expected"),
    [
        (
            {"ARRAY_JOB_ID": 7, "JOB_ID": 9, "STEP_ID": 1, "NODEID": 3, "RESTART_COUNT": 4},
            "7-012-2-0009-9.1-n-3-4-1-0-a%j",
        ),
        ({}, r"(.+)-012-2-\1_12-\1_12.0-n-0-0-0-0-a%j"),
    ],
    ids=["in a job", "without Slurm"],
)
def test_the_helper_fills_in_every_pattern_of_a_logs_name(slurm_says, expected):
    pattern = "logs/%3u/%A-%3a-%b-%4j-%J-%3N-%n-%r-%s-%t-%x"
    launch = ps.to_array_batch_script("dest", print, range(13), name="a%j", output_file=pattern).script_path
    variables = {f"SLURM_{name}": str(value) for name, value in slurm_says.items()}
    variables |= {"SLURMD_NODENAME": "n", "PICKLESUBMIT_ELEMENT": "12", "PICKLESUBMIT_ATTEMPT": "0"}
    subprocess.run(["bash", "-eu", launch.with_name("helper.sh")], env=os.environ | variables, check=True)
    (log,) = Path("logs", pwd.getpwuid(os.getuid()).pw_name).iterdir()
    assert re.fullmatch(expected, log.name)
    assert (launch.parent / "logs/12.0.out").read_text() == "12\n"
