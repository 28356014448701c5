"""Feeding under the rules of real sites. Later parts are the same request as the first."""

import contextlib
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    ON_A_NODE,
    PATIENCE,
    cli,
    gated,
    has_started,
    open_gate,
    queued,
    run_script,
    unattended,
    until,
)

import picklesubmit as ps
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.session.feeding import site_rules
from picklesubmit.session.feeding.lock import feeding_lock
from picklesubmit.session.scheduler import discovery

REFUSE = 'echo "sbatch: error: Batch job submission failed: Unspecified error" >&2 && exit 1'


def keeper_of(slurm):
    (keeper,) = queued(slurm)[1]
    return slurm.job(keeper)


def record_sbatch(wrap):
    """Returns a function that gives the arguments of each call so far."""
    wrap("sbatch", f'echo "$*" >>{os.getcwd()}/calls\nexec "$REAL" "$@"')
    return lambda: Path("calls").read_text().splitlines()


@pytest.fixture
def gpu_minimum(slurm, monkeypatch):
    """A QOS under which Slurm accepts a job without a GPU, and never starts it."""
    slurm.run("sacctmgr", "-i", "add", "qos", "gpuonly", "set", "MinTRESPerJob=gres/gpu=1")
    slurm.run("sacctmgr", "-i", "modify", "user", "root", "set", "qos+=gpuonly")
    until(lambda: "gpuonly" in slurm.run("scontrol", "show", "assoc_mgr", "flags=qos"))
    probe = ["sbatch", "--test-only", "--qos=gpuonly", "--wrap=true"]
    until(lambda: subprocess.run(probe, capture_output=True).returncode == 0)
    monkeypatch.setattr(discovery, "_kept", {})
    yield {"partition": "gpu", "gpus": 1, "qos": "gpuonly"}
    slurm.drain_queue()
    slurm.run("sacctmgr", "-i", "modify", "user", "root", "set", "qos-=gpuonly")
    slurm.run("sacctmgr", "-i", "delete", "qos", "gpuonly")


def test_a_small_keeper_has_what_sites_demand_and_none_of_the_tasks_resources(slurm, wrap):
    calls = record_sbatch(wrap)
    options = {"partition": "gpu", "gpus": 2, "cpus_per_task": 2, "constraint": "amd", "comment": "project7"}
    ps.submit_array(abs, range(2), max_queued=1, hold=True, mem_per_cpu="200M", mail_type="END", **options)
    flags = calls()[-1].split()
    assert {"--mem-per-cpu=1G", "--constraint=amd", "--comment=project7", "--cpus-per-task=1"} <= set(flags)
    assert not [flag for flag in flags if flag.startswith(("--mem=", "--gres", "--mail", "--hold"))]


def test_keeper_flags_from_a_profile_move_the_keeper(slurm):
    Path("picklesubmit.toml").write_text('keeper_flags = ["-p", "cpu", "--mem=500M"]')
    options = {"partition": "gpu", "gpus": 1, "constraint": "gpu80g", "mem_per_cpu": "200M"}
    sweep = ps.submit_array(gated, ["a", "b"], max_queued=1, **options)
    assert (keeper_of(slurm)["Partition"], keeper_of(slurm)["MinMemoryNode"]) == ("cpu", "500M")
    open_gate()
    assert unattended(slurm, sweep)[0] == ["a", "b"]


def test_where_small_or_short_jobs_are_refused_the_keeper_asks_for_what_the_tasks_do(slurm, wrap):
    wrap("sbatch", f'[[ $* != *--gres=gpu* || $* != *01:00:00* ]] && {REFUSE}\nexec "$REAL" "$@"')
    sweep = ps.submit_array(gated, ["a", "b"], max_queued=1, partition="gpu", gpus=1, time="1h")
    has_started("a")
    slurm.run("scancel", *queued(slurm)[0])  # So that no element can do the keeper's work.
    open_gate()
    assert unattended(slurm, sweep)[0][1] == "b"


def test_under_a_gpu_minimum_the_keeper_asks_for_a_gpu_and_leaves_with_the_sweep(slurm, gpu_minimum):
    sweep = ps.submit_array(abs, range(2), max_queued=1, mem="200M", max_mem="1G", **gpu_minimum)
    assert unattended(slurm, sweep)[0] == [0, 1]


def test_a_keeper_that_can_never_start_is_replaced_where_the_minimum_was_hidden(
    slurm, gpu_minimum, monkeypatch
):
    monkeypatch.setattr(site_rules, "bars_small_jobs", lambda _: False)
    sweep = ps.submit_array(gated, list("abc"), max_queued=2, **gpu_minimum)
    open_gate("a")
    until(lambda: keeper_of(slurm)["Reason"] == "QOSMinGRES")
    open_gate()
    assert unattended(slurm, sweep)[0] == list("abc")


def test_a_site_that_rewrites_names_and_comments_gets_one_keeper_for_each_part(slurm, wrap):
    rewrite = 'set -- "${@/#--comment=*/--comment=billing}"; set -- "${@/#--job-name=*/--job-name=job}"'
    wrap("sbatch", f'echo "$*" >>{os.getcwd()}/calls\n{rewrite}\nexec "$REAL" "$@"')
    assert ps.submit_array(abs, range(3), max_queued=1).results(PATIENCE) == [0, 1, 2]
    assert Path("calls").read_text().count("keeper.sh") <= 6


def test_a_site_that_forbids_changes_to_jobs_still_wakes_the_keeper_by_a_dependency(slurm, wrap):
    wrap("scontrol", '[[ $1 == update ]] && exit 1\nexec "$REAL" "$@"')
    sweep = ps.submit_array(gated, ["a", "b"], max_queued=1)
    assert keeper_of(slurm)["Dependency"].startswith(f"afterany:{sweep[0].job_id}")


def test_a_partition_that_takes_no_jobs_from_its_nodes_is_warned_of_at_submission(slurm, monkeypatch):
    monkeypatch.setattr(discovery, "_kept", {})
    slurm.run("scontrol", "update", "PartitionName=cpu", f"AllocNodes=localhost,{os.uname().nodename}")
    try:
        with pytest.warns(ps.PickleSubmitWarning, match=r"AllocNodes\), so .* only while a client"):
            ps.submit_array(abs, range(2), max_queued=1, hold=True)
    finally:
        slurm.run("scontrol", "update", "PartitionName=cpu", "AllocNodes=ALL")


def surroundings(_):
    """The secret is reversed, so that the result does not put it in the folder."""
    found = [os.getenv(name) for name in ("SLURM_SUBMIT_DIR", "FROM_PROLOG")]
    return found, os.environ["SECRET"][::-1], [name for name in os.environ if "SUBMITTER" in name]


@pytest.mark.parametrize("feeder", ["keeper", "element"])
def test_later_parts_get_the_submitters_directory_and_variables(custom_slurm, monkeypatch, feeder):
    prolog = Path("prolog").absolute()
    prolog.write_text('#!/bin/sh\n[ "$FROM_PROLOG" ] || echo "export FROM_PROLOG=$SLURM_CPUS_PER_TASK"\n')
    prolog.chmod(0o755)
    slurm = custom_slurm(TaskProlog=prolog)
    monkeypatch.setenv("SECRET", secret := secrets.token_hex(8))
    monkeypatch.setenv("LARGE_1", secrets.token_urlsafe(90_000))  # Together they do not fit in one variable.
    monkeypatch.setenv("LARGE_2", secrets.token_urlsafe(90_000))
    sweep = ps.submit_array(surroundings, range(3), max_queued=1, cpus_per_task=2, hold=True)
    if feeder == "element":
        slurm.run("scancel", *queued(slurm)[1])
    slurm.run("scontrol", "release", *queued(slurm)[0])
    assert unattended(slurm, sweep)[0] == [([os.getcwd(), "2"], secret[::-1], [])] * 3
    # The variables pass from job to job compressed, where the large ones would still take over 100 kB.
    files = {path.name: path.read_bytes() for path in sweep.folder.rglob("*") if path.is_file()}
    assert {name for name, content in files.items() if len(content) > 1e5} <= {"runner.zip", "code.rec"}
    assert [name for name, content in files.items() if secret.encode() in content] == []


def test_each_call_keeps_its_own_variables(slurm, monkeypatch):
    def read(_):
        return os.environ["DATA"]

    monkeypatch.setenv("DATA", "first")
    sweep = ps.submit_array(read, range(2), max_queued=1, hold=True)
    monkeypatch.setenv("DATA", "second")
    sweep.extend(read, range(2), hold=False)
    assert len(queued(slurm)[1]) == 2
    slurm.run("scontrol", "release", *queued(slurm)[0])
    assert unattended(slurm, sweep) == (["first"] * 2 + ["second"] * 2, 1)


def test_a_retry_gets_todays_value_of_a_variable_that_does_not_count_as_a_difference(slurm, monkeypatch):
    for name in ("first", "second"):
        os.mkdir(name)
    monkeypatch.setenv("TMPDIR", os.path.abspath("first"))
    sweep = ps.submit_array(lambda: os.environ["TMPDIR"], [()], max_queued=1).wait(PATIENCE)
    monkeypatch.setenv("TMPDIR", os.path.abspath("second"))
    assert sweep.retry(only=0).results(PATIENCE) == [os.path.abspath("second")]


def test_a_client_that_replaces_a_lost_keeper_names_the_variables_that_differ(slurm, monkeypatch):
    sweep = ps.submit_array(lambda n: n or gated(n), range(2), max_queued=1)
    has_started(0)
    slurm.drain_queue()
    monkeypatch.setenv("DATA", "other")
    command = [sys.executable, "-c", f"import picklesubmit as ps; ps.load({str(sweep.folder)!r}).wait()"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE).stderr
    assert "differ from the submitter's: DATA" in said


def test_a_hold_and_a_dependency_are_not_repeated_for_another_set_of_resources(slurm, wrap):
    first = slurm.run("sbatch", "--parsable", "--output=/dev/null", "--wrap=true").strip()
    calls = record_sbatch(wrap)
    options = {"hold": True, "dependency": f"afterok:{first}", "max_queued": 1}
    sweep = ps.submit_array(abs, range(2), resources=lambda n: {"mem": 200 + n}, **options)
    slurm.run("scontrol", "release", sweep.job_ids[0])
    assert unattended(slurm, sweep)[0] == [0, 1]
    assert ["--hold" in call or "afterok" in call for call in calls() if "--array" in call] == [True, False]


def test_a_fed_sweep_mails_once_for_its_start_its_failure_and_its_end(slurm, wrap):
    calls = record_sbatch(wrap)
    sweep = ps.submit_array(lambda n: 1 / n, [1, 0, 0, 1], max_queued=1, mail_type="BEGIN,END,FAIL")
    unattended(slurm, sweep)
    parts = [call.split() for call in calls() if "--array" in call]
    mails = [[flag.partition("=")[2] for flag in part if flag.startswith("--mail-type")] for part in parts]
    assert mails == [["BEGIN,FAIL"], ["FAIL"], [], ["END"]]
    assert all("--wrap=exec" in part for part in parts)  # The script's own directives would add to them.


def test_listing_and_showing_a_sweep_queue_no_job(slurm, wrap):
    ps.submit_array(abs, range(3), max_queued=1, hold=True, name="fed")
    slurm.drain_queue()
    calls = record_sbatch(wrap)
    Path("calls").touch()
    assert "2 pending" in cli("list")
    assert "fed" in cli("list", "--json")
    assert "keep (live)" in cli("clean", "--yes")
    completing = {"_PICKLESUBMIT_COMPLETE": "bash_complete", "COMP_WORDS": "picklesubmit status f"}
    assert "fed" in cli(env=os.environ | completing | {"COMP_CWORD": "2"})
    show = "import picklesubmit as ps; s = ps.load('fed'); print(s, s[2], ps.sweeps(), s._repr_html_())"
    assert "2 pending" in run_script(show)
    assert calls() == []
    cli("status", "fed", status=3)
    assert calls()


def test_the_lock_admits_one_feeder_and_renames_no_folder(monkeypatch):
    monkeypatch.setattr(os, "rename", None)  # BeeGFS refuses a rename over a folder, even an empty one.
    sweep = SweepFolder(Path.cwd())
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(feeding_lock(sweep, 0)) is not None for _ in range(2)]
        assert held == [True, False]


def test_a_keeper_opens_no_file_of_the_parts_that_have_succeeded(slurm, monkeypatch):
    """So the pace of feeding does not fall as the sweep goes on."""
    sweep = ps.submit_array(lambda n: n < 3 or gated(n), range(5), max_queued=1)
    has_started(3)
    until(lambda: [slurm.job(keeper)["Reason"] for keeper in queued(slurm)[1]] == ["Dependency"])
    watching = f"""
        import pathlib, sys
        from picklesubmit.picklerunner.format.layout import SweepFolder
        from picklesubmit.session.tracking.sweep_tracker import SweepTracker
        sys.addaudithook(lambda event, args: event == "open" and print(args[0]))
        folder = SweepFolder(pathlib.Path({str(sweep.folder)!r}))
        SweepTracker(folder, trusted=True, is_keeper=True).refresh_anew()
    """
    opened = [Path(line) for line in run_script(watching).splitlines()]
    assert {path.name[0] for path in opened if path.parent.name == "attempts"} == {"3"}
    assert not [path for path in opened if path.name.startswith("once-job")]


def test_a_long_sweep_does_not_hold_its_keeper_back(slurm, wrap):
    wrap("scontrol", f'echo "$*" >>{os.getcwd()}/calls\nexec "$REAL" "$@"')
    ps.submit_array(abs, range(1000), max_queued=1, hold=True)
    assert Path("calls").read_text().splitlines()[-1].endswith("StartTime=now+0")


def test_nodes_whose_sbatch_refuses_in_words_of_its_own_are_named_by_status(slurm, wrap):
    wrap("sbatch", f'{ON_A_NODE} && {REFUSE}\nexec "$REAL" "$@"')
    sweep = ps.submit_array(abs, range(2), max_queued=1)
    assert until(lambda: "Unspecified error" in ps.load(sweep.folder)._repr_html_())
    assert "the last try to queue it failed" in ps.load(sweep.folder)._repr_html_()
    assert sweep.results(PATIENCE) == [0, 1]
