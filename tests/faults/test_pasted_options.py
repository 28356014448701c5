"""Options as batch scripts write them, and sites that want them otherwise, on each release of Slurm."""

import json
import os
import re
import subprocess
from datetime import datetime, timezone
from pathlib import Path

import pytest
from cluster import NODES
from helpers import PATIENCE, gated, has_started, open_gate, until

import picklesubmit as ps
from picklesubmit.options import sbatch_names

NO_GRES_FOR_GPUS = """
function slurm_job_submit(job, partitions, uid)
    if string.find(job.tres_per_node or "", "gpu") and not job.tres_per_job then
        slurm.log_user("Here we ask for GPUs with -G.")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
"""
WITH_SHARDS = """
NodeName=gpu1 Name=gpu Type=v100 File={folder}/gpu[0-1]
NodeName=gpu2 Name=gpu Type=a100 File={folder}/gpu[0-3]
NodeName=gpu[1-2] Name=shard Count=8
"""


def where():
    return os.environ["SLURMD_NODENAME"], len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def test_we_know_every_name_that_sbatch_has(slurm):
    """sbatch lists the names that begin with a letter, unless it has only one."""
    listed = set()
    for letter in "abcdefghijklmnopqrstuvwxyz":
        said = subprocess.run(["sbatch", f"--{letter}"], input="", capture_output=True, text=True).stderr
        listed.update(re.findall(r"'--([\w-]{2,})'", said))
    assert len(listed) > 100
    assert listed - sbatch_names.NAMES - sbatch_names.SECOND_NAMES.keys() == set()


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"gpus_per_node": 2, "nodes": 2, "ntasks_per_gpu": 1, "partition": "gpu"}, [1, 1, 1, 1]),
        ({"sbatch_flags": "--part gpu -G 1 --ntasks-per-tres=2"}, [1, 1]),
        ({"gpus": 2, "sbatch_flags": "--part=gpu --tasks-per-node=2"}, [2, 2]),
        ({"ntasks": 2, "ntasks_per_gpu": 1, "partition": "auto"}, [1, 1]),
    ],
)
def test_the_ranks_are_those_that_sbatch_would_start(slurm, options, seen):
    ranks = ps.submit_array(where, [()], **options)[0].rank_results(PATIENCE)
    assert [gpus for _, gpus in ranks] == seen


def test_a_warning_for_the_batch_script_reaches_the_task(slurm):
    def task():
        gated("a")
        return until(lambda: ps.context().stop_requested)

    open_gate()
    sweep = ps.submit_array(task, [()], sbatch_flags="--signal=B:USR1@85")
    has_started("a")
    script = slurm.run("scontrol", "write", "batch_script", sweep.job_ids[0], "-")
    assert re.findall("--signal=.*", script) == ["--signal=USR1@85"]
    slurm.run("scancel", "--signal=USR1", sweep.job_ids[0])  # Slurm's own timer takes up to 30 s.
    assert sweep.results(PATIENCE) == [True]


def test_a_keyword_beats_a_flag_that_an_earlier_release_stored(slurm):
    sweep = ps.submit_array(abs, [-1], hold=True)
    sweep.cancel()
    description = sweep.folder / "submissions/0/submission.json"
    stored = json.loads(description.read_text())
    stored["asked"]["sbatch_flags"] = [["mem-per-cpu", "100M"], ["time", "1"], ["job-n", "old"]]
    description.write_text(json.dumps(stored))
    again = ps.load(sweep.folder).wait(PATIENCE).retry(mem="800M", time=9, hold=True)
    job = slurm.job(again.job_ids[-1])
    assert (job["MinMemoryNode"], job["TimeLimit"], job["JobName"]) == ("800M", "00:09:00", "old")


def test_a_moment_is_the_same_where_sbatch_has_another_zone(slurm, wrap):
    wrap("sbatch", 'TZ=JST-9 exec "$REAL" "$@"')
    begin, deadline = (datetime(2099, 1, day, 12, tzinfo=timezone.utc) for day in (2, 3))
    job_id = ps.submit_array(abs, [1], time=5, begin=begin, deadline=deadline).job_ids[0]
    shown = slurm.run("env", "TZ=UTC0", "scontrol", "show", "job", job_id).split()
    assert {"EligibleTime=2099-01-02T12:00:00", "Deadline=2099-01-03T12:00:00"} <= set(shown)


def test_a_site_with_rules_of_its_own(custom_slurm):
    """One cluster serves for all three, since it takes a while to start."""
    site = custom_slurm(
        nodes=NODES
        | {
            "gpu1": "RealMemory=8192 Gres=gpu:v100:2,shard:v100:8",
            "gpu2": "RealMemory=8192 Gres=gpu:a100:4,shard:a100:8",
        },
        files={"gres.conf": WITH_SHARDS, "job_submit.lua": NO_GRES_FOR_GPUS},
        GresTypes="gpu,shard",
        JobSubmitPlugins="lua",
        JobRequeue=0,
    )

    def may_requeue(sweep):
        return site.job(sweep.job_ids[-1])["Requeue"] == "1"

    usual = ps.submit_array(abs, [1], hold=True)
    assert not may_requeue(usual)
    usual.cancel()
    assert may_requeue(usual.wait(PATIENCE).retry(max_requeues=5, hold=True))
    assert may_requeue(ps.submit_array(abs, [1], hold=True, max_requeues=3))

    shared = ps.submit_array(
        where, [()], partition="auto", gres="shard:2", gpu_memory="20G", mem_per_gpu="700M"
    )
    job = site.job(shared.job_ids[0])
    assert (job["MinMemoryNode"], job["TresPerNode"][5:]) == ("700M", "shard:a100:2")
    assert shared.results(PATIENCE) == [("gpu2", 1)]

    with pytest.raises(ps.SubmitError, match="with -G") as refusal:
        ps.submit_array(where, [()], partition="gpu", gpus=1)
    Path("picklesubmit.toml").write_text(re.search(r'gpu_flag="\S+"', str(refusal.value))[0])
    spread = ps.submit_array(where, [()], partition="gpu", gpus=4, nodes=2)
    assert sorted(spread[0].rank_results(PATIENCE)) == [("gpu1", 2), ("gpu2", 2)]
