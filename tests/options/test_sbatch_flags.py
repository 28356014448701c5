"""What sbatch is sent for pasted flags, and for the keywords that stand for them."""

import json
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import picklesubmit as ps
from picklesubmit.options import layers, profiles, request, retrying

USUAL = {"--job-name=n", "--ntasks=1", "--signal=URG@90"}


def submitted(**options):
    merged = {"name": "n"} | profiles.merge_with_files(layers.normalise(options)).options
    return json.loads(json.dumps(merged))


def retried(stored, **changes):
    return retrying.changed(stored, profiles.with_profile(layers.normalise(changes)))


def sent(options):
    """Beyond what is always sent, in order."""
    return " ".join(flag for flag in map(str, request.build(options).flags) if flag not in USUAL)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tasks-per-node=2", "--nodes=1 --ntasks=2 --ntasks-per-node=2"),
        ("--tasks 2 -N 2-2", "--nodes=2 --ntasks=4 --ntasks-per-node=2"),
        ("--ntasks-per-tres=2 --gres=gpu:2", "--nodes=1 --ntasks=4 --gres=gpu:2 --ntasks-per-gpu=2"),
        ("--ntasks-per-gpu=1 --gpus=6", "--ntasks=6 --ntasks-per-gpu=1 --gpus=6"),
        ("--cluster=a", "--clusters=a"),
        ("--part=gpu --cons a --job=x", "--job-name=x --partition=gpu --constraint=a"),
        ("-t 5 --time=6", "--time=00:06:00"),
        ("--requeue --no-requeue", "--no-requeue"),
        ("--mail-type=BEGIN --mail-type=end", "--mail-type=BEGIN,END"),
        *[(f"--time {none}", "--time=UNLIMITED") for none in ("-1", "INFINITE", "0:00", "0-0")],
        ("--exclusive=USER --nice", "--exclusive=user --nice"),
        ("--exclusive=oversubscribe", "--oversubscribe"),
        ("--gres=gres/gpu:1", "--gres=gpu:1"),
        ("--gres=none --open-mode=a", ""),
        ("--signal=USR1", "--signal=USR1@60"),
        ("--sig=b:SIGUSR2@85", "--signal=USR2@85"),
        *[(f"--signal={both}:10@85", "--signal=USR1@85 --signal=R:10@85") for both in ("R", "RB", "BR")],
        *[
            (same, same)
            for same in (
                "--signal=TERM@85",
                "--signal=USR1@0",
                "--requeue=expedite",
                "--constraint=",
                "--partition=auto",
                "--gres=gpu:a100:1,gpu:v100:1",
                "--gpus=a100:1,v100:1",
                "--nodes=2 --ntasks=2 --gpus=3",
                "--ntasks=8 --gpus-per-task=1",
                "--profile=task --container=/bundle",
                "--site_option=a --site_option=b",
            )
        ],
    ],
)
def test_a_flag_means_what_it_means_to_sbatch(flags, expected):
    stored = submitted(sbatch_flags=flags)
    assert sent(stored) == expected
    assert sent(retried(stored)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"signal": "USR2@120"}, "--signal=USR2@120"),
        ({"signal": "B:SIGUSR1@2m"}, "--signal=USR1@120"),
        ({"signal_delay": 30, "sbatch_flags": "--signal=USR1"}, "--signal=USR1@30"),
        ({"gpus": 1, "sbatch_flags": "--gres=nvme:1"}, "--nodes=1 --gres=gpu:1,nvme:1"),
        (
            {"gpus": 4, "nodes": 2, "ntasks_per_gpu": 2},
            "--nodes=2 --ntasks=8 --gres=gpu:2 --ntasks-per-gpu=2",
        ),
        (
            {"gres": 2, "ntasks": 4, "ntasks_per_gpu": 1},
            "--nodes=2 --ntasks=4 --gres=gpu:2 --ntasks-per-gpu=1",
        ),
        ({"ntasks": 4, "ntasks_per_gpu": 2}, "--ntasks=4 --ntasks-per-gpu=2"),
        ({"gres": "shard:2", "gpu_memory": "8G", "mem_per_gpu": "1G"}, "--mem=1G --gres=shard:2"),
        *[
            ({"gpu_flag": "--gpus", **options}, expected)
            for options, expected in [
                ({"gres": "gpu:a100:2,nvme:1"}, "--gres=nvme:1 --gpus=a100:2"),
                ({"gpus": 2, "nodes": 2}, "--nodes=2 --ntasks=2 --gpus=2"),
                ({"gpus_per_node": 2, "nodes": 3}, "--nodes=3 --ntasks=3 --gpus=6 --gpus-per-node=2"),
                ({"gpus_per_node": 2, "ntasks": 4}, "--ntasks=4 --gpus-per-node=2"),
                ({"gpus": 0}, ""),
            ]
        ],
        ({"max_requeues": 5}, "--requeue"),
        ({"max_requeues": 0}, ""),
        ({"max_requeues": 3, "requeue": False}, "--no-requeue"),
        ({"max_requeues": 3, "sbatch_flags": "--no-requeue"}, "--no-requeue"),
        ({"begin": datetime(2030, 1, 1, 2, tzinfo=timezone(timedelta(hours=2)))}, "--begin=uts1893456000"),
        ({"deadline": "2030-01-01T00:00:00Z"}, "--deadline=uts1893456000"),
        ({"deadline": "2030-01-01T00:00:00"}, "--deadline=2030-01-01T00:00:00"),
        ({"begin": datetime(1960, 1, 1)}, "--begin=uts1000000"),
    ],
    ids=str,
)
def test_what_keywords_send(options, expected):
    assert sent(submitted(**options)) == expected


def test_a_datetime_without_a_zone_is_in_this_machines(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "PST8")
        time.tzset()
        stored = submitted(deadline=datetime(2029, 12, 31, 16))
    time.tzset()
    assert sent(stored) == "--deadline=uts1893456000"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "cpu", "sbatch_flags": "--part=gpu"}, "same option"),
        ({"name": "a", "sbatch_flags": "-J b"}, "same option"),
        ({"requeue": True, "sbatch_flags": "--no-requeue"}, "same option"),
        ({"signal": "USR1@60", "signal_delay": 30}, "same option"),
        ({"mem": "1G", "sbatch_flags": "--mem-per-cpu=1G"}, "cannot combine"),
        ({"sbatch_flags": "--cpus_per_task=2"}, "--cpus-per-task in place of --cpus_per_task"),
        ({"sbatch_flags": "--partition --time=5"}, "a value after --partition"),
        ({"sbatch_flags": "--exclusive #SBATCH --time=5"}, "without #SBATCH"),
        ({"sbatch_flags": "--vers"}, "no --version"),
        ({"sbatch_flags": "--mem=lots"}, "--mem=lots in sbatch_flags is not valid"),
        ({"sbatch_flags": "--nodes=2-4"}, "--nodes=2-4 in sbatch_flags is not valid"),
        ({"sbatch_flags": "--signal=B:TERM@60"}, "--signal=B:TERM@60 .* not valid.*USR1"),
        ({"signal": "USR1@0"}, "signal=None turns the warning off"),
        ({"signal": "R:USR1@60"}, "sbatch_flags takes it"),
        ({"gpus": 2, "ntasks_per_gpu": 2, "ntasks": 3}, "makes 4 ranks, not ntasks=3"),
        ({"ntasks_per_gpu": 2, "ntasks": 3}, "no multiple"),
        ({"gpus": 2, "ntasks_per_gpu": 1, "workers": 2}, "cannot pack"),
        ({"gpus": 1, "gres": "shard:2"}, "cannot combine 'shard:2'.*gpus=1"),
        ({"gpu_flag": True}, "'--gres' or '--gpus'"),
        ({"spread_segments": True}, r"Pass sbatch_flags=\['--spread-segments'\]"),
        *[
            ({keyword: 1}, rf"Did you mean {meant}\?")
            for meant, keywords in {
                "time": "timeout_mins timeout_minutes slurm_timeout_min time_minutes time_limit_s wall_time",
                "time_min": "timemin",
                "mem": "mem_mb memory_gb memroy",
                "mem_per_cpu": "mem_per_cpu_gb",
                "signal_delay": "slurm_signal_delay_s",
                "ntasks_per_node": "tasks_per_node",
                "ntasks_per_gpu": "ntasks_per_tres",
                "clusters": "cluster",
                "partition": "part queue",
                "requeue": "no_requeue",
            }.items()
            for keyword in keywords.split()
        ],
    ],
    ids=str,
)
def test_a_refusal_gives_the_right_spelling(options, message):
    with pytest.raises(ps.OptionError, match=message):
        ps.plan(abs, [1], backend="local", **options)


@pytest.mark.parametrize("is_stored_unread", [False, True], ids=["read", "unread"])
@pytest.mark.parametrize(
    ("flags", "changes", "expected"),
    [
        ("--mem=100M", {"mem": "800M"}, "--mem=800M"),
        ("--mem-per-c=100M --nice=1", {"mem": "800M"}, "--mem=800M --nice=1"),
        ("--time=1", {"time": 9}, "--time=00:09:00"),
        ("--time=1", {"time": None}, ""),
        ("--part=cpu", {"partition": "gpu"}, "--partition=gpu"),
        ("--gpus=2", {"gres": "gpu:1"}, "--gres=gpu:1"),
        ("--gpus-per-node=2", {"gpus": 1}, "--nodes=1 --gres=gpu:1"),
        ("--gres=gpu:2,nvme:1", {"gpus_per_node": 1}, "--gres=gpu:1,nvme:1"),
        ("--gres=gpu:a100:1,gpu:v100:1", {"gpus_per_node": 1}, "--gres=gpu:1"),
        ("--gres=gpu:2", {"sbatch_flags": "--gpus=1"}, "--gpus=1"),
        ("--gres=shard:2", {"gpus_per_node": 1}, "--gres=gpu:1"),
        ("--exclusive", {"oversubscribe": True}, "--oversubscribe"),
        ("--cpus-per-gpu=2 --gpus=1", {"cpus_per_task": 3}, "--cpus-per-task=3 --gpus=1"),
        ("--no-requeue", {"requeue": True}, "--requeue"),
        ("--no-requeue", {"max_requeues": 9}, "--no-requeue"),
        ("--signal=B:USR1@60", {"signal_delay": 5}, "--signal=USR1@5"),
        ("--signal=TERM@60", {"signal": "USR2"}, "--signal=USR2@90"),
        ("--signal=USR1@60 --exclusive --job-name=x", {"sbatch_flags": None}, "--job-name=x"),
        ("--nice=1", {"max_requeues": 5}, "--requeue --nice=1"),
    ],
    ids=str,
)
def test_a_retry_beats_an_older_flag(flags, changes, expected, is_stored_unread):
    stored = submitted(sbatch_flags=flags)
    if is_stored_unread:
        pairs = (flag[2:].partition("=") for flag in flags.split())
        stored = submitted() | {"sbatch_flags": [[name, value or None] for name, _, value in pairs]}
    again = retried(stored, **changes)
    assert sent(again) == expected
    assert "signal" in again
    assert sent(retried(again)) == expected


def test_a_plain_retry_of_flags_that_were_stored_unread_runs_as_they_did():
    flags = [["mem", "100M"], ["gres", "gpu:2"], ["chdir", "x"], ["signal", "B:TERM@9"], ["node", "x"]]
    again = retried(submitted(mem="1G", gpus=1) | {"sbatch_flags": flags})
    assert sent(again) == "--mem=100M --gres=gpu:2 --signal=B:TERM@9 --node=x"
    assert "chdir" not in again


def test_flags_and_keywords_take_turns_through_the_layers():
    Path("picklesubmit.toml").write_text(
        "time = 60\ngpus_per_node = 1\nmax_requeues = 2\n"
        "[profiles.p]\nsbatch_flags = '-t 5 --mem-per-cpu=1G --gpus=2 --no-requeue --signal=USR1@9'"
    )
    assert sent(submitted(profile="p", mem="2G")) == (
        "--time=00:05:00 --mem=2G --signal=USR1@9 --no-requeue --gpus=2"
    )
    assert sent(submitted(profile="p", sbatch_flags=[])) == "--time=01:00:00 --gres=gpu:1 --requeue"


def test_an_alternative_beats_a_flag_beside_it_and_may_ask_for_requeues():
    options = {"sbatch_flags": "--mem=1G", "alternatives": [{"mem_per_cpu": "2G", "max_requeues": 1}]}
    for each in (stored := submitted(**options), retried(stored)):
        assert sent(layers.merge(each, each["alternatives"][0])) == "--mem-per-cpu=2G --requeue"


def test_a_local_run_does_without_the_flags_that_need_a_queue(without_slurm):
    plan = ps.plan(abs, [1], sbatch_flags="-H --begin=noon -p gpu -J pasted")
    assert (plan.backend, plan.options["name"], plan.sources["partition"]) == ("local", "pasted", "call")


def test_a_name_among_the_flags_is_an_executors_name():
    with ps.Executor(backend="local", sbatch_flags="-J pasted") as executor:
        assert (executor.submit(abs, -1).result(), executor.sweep.name) == (1, "pasted")


def test_an_ambiguous_beginning_may_be_a_sites_own_option():
    with pytest.warns(ps.PickleSubmitWarning, match="one of --cpus-per-gpu, --cpus-per-task"):
        assert layers.normalise({"sbatch_flags": "--cpus=2"}) == {"sbatch_flags": [("cpus", "2")]}
    with pytest.warns(ps.PickleSubmitWarning, match="one of --mem-per-cpu, --mem-per-gpu"):
        assert layers.normalise({"sbatch_flags": "--mem-per=2G"}) == {"sbatch_flags": [("mem-per", "2G")]}


def test_a_flag_beside_its_keyword_must_agree_with_it():
    assert layers.normalise({"requeue": False, "sbatch_flags": "--no-requeue"})["requeue"] is False
    with pytest.raises(ps.OptionError, match="signal_delay=30 and --signal=USR1@60 .* Give only one"):
        layers.normalise({"signal_delay": 30, "sbatch_flags": "--signal=USR1@60"})
