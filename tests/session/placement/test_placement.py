"""Discovery, the check before queueing, plans, and placement by requirement, against a real Slurm."""

import json
import os
import re
from pathlib import Path

import pytest
from cluster import NODES, PARTITIONS
from helpers import PATIENCE, cli

import picklesubmit as ps


def queued(cluster, **options):
    """What Slurm made of the request."""
    return cluster.job(ps.submit_array(abs, [1], hold=True, **options)[0].job_id)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"partition": "gpu", "time": "24h"},
            "partition 'gpu' allows at most 12h, not time=1d. It would fit with partition='cpu'",
        ),
        ({"time": 0}, "default partition 'cpu' allows at most 2d, not time=UNLIMITED.*partition='graceful'"),
        (
            {"partition": "gpu", "gpus": "h100:1"},
            r"no node with 1 h100 GPU \(GPUs: v100:2 of 16G, a100:4 of 80G",
        ),
        ({"partition": "gpu", "gpus": 5}, "no node with 5 GPUs"),
        ({"gpus": 1}, r"'cpu' has no node with 1 GPU \(GPUs: none\). It would fit with partition='gpu'"),
        ({"mem": "10G"}, r"no node with 10G of memory \(the most is 8G\). It would fit with partition='gpu'"),
        ({"mem": "1T"}, "(?s)No partition fits it.*gpu has no node with 1024G of memory \\(the most is 16G"),
        ({"mem_per_cpu": "3G", "cpus_per_task": 3}, "9G of memory"),
        ({"cpus_per_task": 5}, r"no node with 5 CPUs \(the most is 4\)"),
        ({"ntasks": 9}, "room for 8 such ranks"),
        ({"ntasks": 8, "mem_per_cpu": "2G"}, "room for 6 such ranks.*partition='gpu'"),
        ({"sbatch_flags": "--time=3-0"}, "at most 2d"),
        ({"mem": "3G", "mem_as_cpus": True}, "6 CPUs, counting mem_as_cpus"),
        ({"nodes": 3}, "has 2 nodes, and 3 needed"),
        ({"nodes": 2, "mem": "6G"}, "only 1 of the 2 nodes needed with 6G"),
        ({"constraint": "intel&bigmem"}, "features: intel, amd, bigmem"),
        ({"constraint": "intel", "mem": "6G"}, "no node that meets the rest with 6G"),
        ({"exclude": "cpu2", "mem": "6G"}, "the most is 4G"),
        ({"partition": "gpu", "gres": "scratch:11"}, "gres='scratch:11'"),
        ({"partition": ["urgent", "gpu"], "time": "13h"}, "'urgent' allows at most 10m.*'gpu' allows"),
        ({"gpu_memory": "40G"}, "It would fit with partition='gpu'"),
    ],
    ids=str,
)
def test_a_request_that_can_never_run_is_refused(slurm, options, words):
    with pytest.raises(ps.OptionError, match=words):
        ps.submit_array(abs, [1], **options)
    assert (slurm.live_jobs(), os.listdir()) == ([], [])


@pytest.mark.parametrize(
    "options",
    [
        {"partition": "gpu", "time": "12h", "gpus": "a100:4", "mem": "16G", "cpus_per_task": 4},
        {"partition": ["urgent", "cpu"], "time": "13h"},
        {"partition": "gpu", "time": "24h", "time_min": "1h"},
        {"ntasks": 8, "constraint": "intel|bigmem"},
        {"partition": "urgent,gpu", "time": 5, "mem": "12G"},
        {"ntasks": 9, "overcommit": True},
        {"nodes": 2, "ntasks": 3, "mem_per_cpu": "3G"},
        {"gpus": 1, "sbatch_flags": ["--partition=gpu"]},
    ],
    ids=str,
)
def test_a_request_at_the_edge_is_let_through_and_runs(slurm, options):
    assert ps.submit_array(abs, [-1], **options).results(PATIENCE) == [1]


def test_a_partition_from_the_environment_counts(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    monkeypatch.setenv("SINFO_PARTITION", "cpu")
    assert queued(slurm, gpus=1)["Partition"] == "gpu"
    with pytest.raises(ps.OptionError, match="12h"):
        queued(slurm, time="13h")


def test_discovery_is_cached_but_a_refusal_rests_on_a_fresh_look(custom_slurm, wrap):
    cluster = custom_slurm()
    wrap("sinfo", '[[ $* == *--exact* ]] && echo >>looks; exec "$REAL" "$@"')
    queued(cluster)
    assert not Path("looks").exists()
    for _ in range(3):
        queued(cluster, time="1h")
    assert Path("looks").read_text() == "\n"
    with pytest.raises(ps.OptionError, match="12h"):
        queued(cluster, partition="gpu", time="24h")
    cluster.run("scontrol", "update", "PartitionName=gpu", "MaxTime=UNLIMITED")
    assert queued(cluster, partition="gpu", time="24h")["TimeLimit"] == "1-00:00:00"
    assert "Accounting is not set up" in cli("cluster")


def test_when_slurm_does_not_tell_nothing_is_refused_and_nothing_is_guessed(custom_slurm, wrap):
    cluster = custom_slurm()
    wrap("sinfo", "exit 1")
    assert queued(cluster, partition="gpu", time="24h")["Partition"] == "gpu"
    with pytest.raises(ps.SubmitError, match="did not describe the cluster"):
        queued(cluster, partition="auto")


def test_qos_and_accounts(custom_slurm, wrap):
    partitions = PARTITIONS | {"lab-2.big": "Nodes=gpu2 MaxTime=5-00:00:00 AllowAccounts=science"}
    cluster = custom_slurm(accounting=True, partitions=partitions)
    for change in (
        "add qos long set Flags=PartitionTimeLimit MaxWall=1-00:00:00 MaxTRES=gres/gpu=2",
        "modify user root set qos+=long",
    ):
        cluster.run("sacctmgr", "--immediate", *change.split())

    def runs_as(**options):
        sweep = ps.submit_array(
            lambda: [os.getenv(f"SLURM_JOB_{x}") for x in ("PARTITION", "QOS", "ACCOUNT")], [()], **options
        )
        return sweep[0].result(PATIENCE)

    assert runs_as(partition="gpu", time="24h", qos="long") == ["gpu", "long", "root"]
    assert runs_as(partition="auto", time="24h", gpus="v100:1") == ["gpu", "long", "root"]
    assert runs_as(partition="auto", time="24h", gpus=3) == ["lab-2.big", "normal", "science"]
    assert runs_as(partition="auto", preferred_qos="capped")[1] == "capped"
    assert runs_as(partition="auto", disabled_qos=["normal", "capped"])[1] == "long"
    with pytest.raises(ps.OptionError, match="12h.*It would fit with partition='gpu', qos='long'"):
        runs_as(partition="gpu", time="24h", gpus="v100:1")
    with pytest.raises(ps.OptionError, match="at most 1d under QOS 'long', not time=1d1h"):
        runs_as(partition="gpu", time="25h", qos="long")
    with pytest.raises(ps.OptionError, match="gpu allows at most 12h"):
        runs_as(partition="auto", time="24h", gpus="v100:1", disabled_qos="long")
    wrap("sacctmgr", "exit 1")  # Now any QOS might lift the limit.
    assert queued(cluster, partition="gpu", time="25h")["TimeLimit"] == "1-01:00:00"


def test_the_limits_of_a_qos_or_account_on_one_job(custom_slurm):
    cluster = custom_slurm(accounting=True)
    cases = [
        ("GrpTRES=cpu=2", {"cpus_per_task": 3}, {"cpus_per_task": 2}, "cpu=2 a job"),
        ("MaxTRESPerJob=mem=1G", {"mem": "2G"}, {"mem": "1G"}, "mem=1G a job"),
        ("MaxTRESPerNode=cpu=2", {"cpus_per_task": 3}, {"nodes": 2, "cpus_per_task": 2}, "cpu=2 a node"),
        ("MinTRESPerJob=gres/gpu=1", {}, {"gpus": 1, "partition": "gpu"}, "only jobs with GPUs"),
    ]
    for number, (limit, *_) in enumerate(cases):
        cluster.run("sacctmgr", "--immediate", "add", "qos", f"q{number}", "set", limit)
    cluster.run("sacctmgr", "--immediate", "modify", "user", "root", "set", "qos+=q0,q1,q2,q3")
    cluster.run(
        "sacctmgr", "--immediate", "modify", "user", "root", "account=science", "set", "MaxTRES=node=1"
    )
    for number, (_, too_much, enough, words) in enumerate(cases):
        with pytest.raises(ps.OptionError, match=f"{words} under QOS 'q{number}'"):
            ps.submit_array(abs, [-1], qos=f"q{number}", **too_much)
        assert ps.submit_array(abs, [-1], qos=f"q{number}", **enough).results(PATIENCE) == [1]
    with pytest.raises(ps.OptionError, match="node=1 a job under account 'science'.*account='root'"):
        ps.submit_array(abs, [1], account="science", nodes=2)


def test_memory_is_dropped_where_slurm_does_not_track_it(custom_slurm):
    nodes = {name: re.sub(r"RealMemory=\d+", "", line) for name, line in NODES.items()}
    custom_slurm(nodes=nodes, SelectTypeParameters="CR_CPU", DefMemPerCPU=0, JobAcctGatherParams="UsePss")
    with pytest.warns(ps.PickleSubmitWarning, match="mem='4G' is left out: Slurm does not track memory"):
        sweep = ps.submit_array(abs, [-1], mem="4G")
    assert sweep.results(PATIENCE) == [1]


def test_a_dry_run_warns_of_what_the_cluster_would_refuse(slurm):
    with pytest.warns(ps.PickleSubmitWarning, match="would be refused.*at most 12h"):
        sweep = ps.submit_array(abs, [-1], partition="gpu", time="24h", dry_run=True)
    assert (sweep.results(PATIENCE), slurm.live_jobs()) == ([1], [])


def test_without_slurm_requirements_run_locally(without_slurm):
    with pytest.warns(ps.PickleSubmitWarning, match="sbatch was not found"):
        sweep = ps.submit_array(
            os.getenv, ["A"], partition="auto", alternatives=[{"environment": {"A": 1}}, {}]
        )
    assert sweep.results(PATIENCE) == ["1"]


def test_a_plan_shows_everything_and_leaves_nothing(slurm):
    data = bytes(1_000_000)
    plan = ps.plan(
        max, [(data, n) for n in range(2500)], partition="auto", gpu_memory="40G", mem=16, snapshot=False
    )
    assert (plan.backend, plan.tasks, plan.elements) == ("slurm", 2500, 2500)
    assert plan.arrays == [range(1001), range(1001, 2002), range(2002, 2500)]
    assert 1_000_000 < plan.payload_bytes < 1_300_000
    assert [(plan.options[name], plan.sources[name]) for name in ("partition", "constraint", "mem")] == [
        ("gpu", "placement"),
        ("gpu80g", "placement"),
        ("16M", "call"),
    ]
    assert ["means 16 MiB" in warning for warning in plan.warnings] == [True]
    assert "#SBATCH --constraint=gpu80g" in plan.script
    assert f"folder={os.getcwd()}/.picklesubmit/max-" in plan.script
    assert "partition='gpu'  (placement)" in repr(plan)
    refused = ps.plan(abs, range(9), workers=2, partition="gpu", time="24h", environment={"KEY": "secret"})
    assert (refused.arrays, "at most 12h" in refused.warnings[0]) == ([range(2)], True)
    assert "secret" not in repr(refused)
    assert (slurm.live_jobs(), os.listdir()) == ([], [])


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, {"Partition": "cpu"}),
        ({"time": 5}, {"Partition": "cpu,graceful"}),
        ({"time": "3d"}, {"Partition": "graceful"}),
        ({"mem": "12G"}, {"Partition": "gpu"}),
        ({"constraint": "[gpu16g|gpu80g]"}, {"Partition": "gpu"}),
        ({"sbatch_flags": "--gres=gpu:1"}, {"Partition": "gpu"}),
        ({"gpu_memory": "40G", "gpus": 0}, {"Partition": "cpu"}),
        ({"alternatives": [{"qos": "nope"}, {"account": "nope"}, {"qos": "capped"}]}, {"QOS": "capped"}),
        ({"gpus": 1}, {"Partition": "gpu", "Features": "(null)"}),
        ({"gpu_memory": "16G"}, {"Features": "(null)", "TresPerNode": "gres/gpu:1"}),
        ({"gpu_memory": "40G", "gpus": 2}, {"Features": "gpu80g", "TresPerNode": "gres/gpu:2"}),
        ({"gpu_memory": "40G", "constraint": "amd|intel"}, {"Features": "(amd|intel)&gpu80g"}),
        ({"gpu_memory": "20G", "gpu_memory_by_type": {"V100": "32G", "a100": "10G"}}, {"Features": "gpu16g"}),
        ({"gpu_memory": "40G", "gpu_memory_pattern": r"none(\d)"}, {"TresPerNode": "gres/gpu:a100:1"}),
        ({"time": 5, "preferred_partitions": ["urgent", "cpu"]}, {"Partition": "urgent"}),
        ({"time": 11, "preferred_partitions": ["urgent", "gpu"]}, {"Partition": "gpu"}),
        ({"disabled_partitions": "cpu"}, {"Partition": "graceful"}),
        ({"mem": "1.2G", "mem_as_cpus": True}, {"CPUs/Task": "3", "MinMemoryCPU": "512M"}),
        ({"mem": "4G", "mem_as_cpus": "2G", "partition": "cpu"}, {"CPUs/Task": "2", "MinMemoryCPU": "512M"}),
        (
            {
                "partition": "gpu",
                "alternatives": [{"gpus": "h100:1"}, {"gpus": "v100:2", "time": 9}, {"gpus": 1}],
            },
            {"TresPerNode": "gres/gpu:v100:2", "TimeLimit": "00:09:00"},
        ),
        ({"alternatives": [{"partition": "nowhere"}, {"time": "3d"}]}, {"Partition": "graceful"}),
    ],
    ids=str,
)
def test_placement(slurm, options, wanted):
    job = queued(slurm, **{"partition": "auto", **options})
    # Older releases write gres:gpu.
    assert {name: job[name].replace("gres:", "gres/") for name in wanted} == wanted


def test_a_placed_task_runs_there_and_a_retry_is_placed_anew(slurm):
    sweep = ps.submit_array(lambda: ps.context().hostnames[0][:3], [()], partition="auto", mem="1G")
    assert sweep.results(PATIENCE) == ["cpu"]
    assert sweep.retry(only=0, mem="12G").results(PATIENCE) == ["gpu"]
    sweep = ps.submit_array(lambda: ps.context().hostnames, [()] * 3, partition="gpu", gpu_memory="40G")
    assert sweep.results(PATIENCE) == [["gpu2"]] * 3


def test_a_later_option_beats_an_earlier_alternative(slurm):
    sweep = ps.submit_array(os.getenv, ["SLURM_MEM_PER_NODE"], alternatives=[{"mem": "1T"}, {"mem": "1G"}])
    assert sweep.results(PATIENCE) == ["1024"]
    assert sweep.retry(only=0, mem="2G").results(PATIENCE) == ["2048"]


def test_no_match_says_why_each_partition_fails(slurm):
    with pytest.raises(ps.OptionError) as caught:
        ps.submit_array(abs, [1], partition="auto", gpu_memory="100G", disabled_partitions="urgent")
    assert str(caught.value).splitlines() == [
        "No partition fits this request:",
        "    cpu has no node with 1 GPU of 100G (GPUs: none)",
        "    gpu has no node with 1 GPU of 100G (GPUs: v100:2 of 16G, a100:4 of 80G)",
        "    graceful has no node with 1 GPU of 100G (GPUs: none)",
        "    urgent is in disabled_partitions",
    ]
    with pytest.raises(ps.OptionError, match=r"(?s)alternatives\[0\].*5 CPUs.*alternatives\[1\].*1024G"):
        ps.submit_array(abs, [1], alternatives=[{"cpus_per_task": 5}, {"mem": "1T"}])


def test_nodes_that_are_down_are_avoided_but_refuse_nothing(custom_slurm):
    cluster = custom_slurm()
    cluster.run("scontrol", "update", "NodeName=cpu[1-2]", "State=DOWN", "Reason=a test")
    assert queued(cluster, partition="auto")["Partition"] == "gpu"
    assert queued(cluster, partition="cpu", nodes=2)["Partition"] == "cpu"
    assert "1 (1 down)" in cli("cluster")


def test_the_cluster_command(slurm):
    text = re.sub(" +", " ", cli("cluster"))
    for words in (
        "at most 1,001 elements",
        "cpu (default) 2d 1 4 4G",
        "16G a100:4 of 80G amd,gpu80g",
        "capped no limit 20",
    ):
        assert words in text
    described = json.loads(cli("cluster", "--json"))
    gpu = next(partition for partition in described["partitions"] if partition["name"] == "gpu")
    assert (gpu["max_time"], gpu["nodes"][1]["gpus"]) == (
        43200,
        [{"type": "a100", "count": 4, "memory": 81920}],
    )
    assert {each["account"] for each in described["accounting"]["associations"]} == {"root", "science"}
