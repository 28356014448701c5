"""Sweeps that a release has stored. Their functions are built-ins, so that any Python can load them.

format-1.tar.gz leaves out each sweep's runners/ folder, which only its queued jobs would read.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
from helpers import PATIENCE

import picklesubmit as ps
from picklesubmit.picklerunner.format import records

SHARED = list(range(3000))


@pytest.fixture(autouse=True)
def unpacked(isolated):
    subprocess.run(
        ["tar", "--no-same-owner", "-xzf", Path(__file__).with_name("format-1.tar.gz")], check=True
    )


def outcomes(sweep):
    return [type(each) if isinstance(each, BaseException) else each for each in sweep.results(0, True)]


def test_a_slurm_sweep_with_failures_and_a_retry_opens_whole():
    sweep = ps.load("array")
    assert outcomes(sweep) == [{"loss": 0.5}, ZeroDivisionError, ps.TaskCrashed, ps.TaskCancelled, 1]
    assert [task.attempts for task in sweep] == [1, 1, 1, 0, 2]
    assert (sweep[0].stdout(), sweep[1].args, len(sweep.job_ids)) == ("hello\n", ("1 / 0",), 2)
    assert "exited with code 3" in str(sweep[2].exception())
    assert "ZeroDivisionError" in sweep.failures()[0].traceback
    assert sweep.to_dict()["loss"] == [0.5, None, None, None, None]
    assert "#SBATCH --time=00:05:00" in sweep.script


def test_a_packed_sweep_with_shared_data_and_a_hidden_task_opens_whole_and_goes_on():
    sweep = ps.load("packed")
    assert outcomes(sweep) == [2, 0, ValueError]
    assert [task.args for task in sweep] == [(SHARED, 2), (SHARED, 0), (SHARED, -1)]
    assert sweep.retry(lambda data, n: data[n], chdir=os.getcwd()).results(PATIENCE) == [2, 0, 2999]


def test_a_group_with_ranks_opens_whole():
    group = ps.load("group")
    assert (group["pair"].rank_results(0), group["single"].result(0)) == (["0", "1"], 7)
    assert group["single"].job_id == f"{group.job_ids[0]}+1"


def add_to(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_what_a_later_release_adds_is_passed_over():
    folder = ps.load("packed").folder
    for path in folder.rglob("*.json"):
        add_to(path, format=99, colour="teal", requires=[])
    later = [
        *records.encode("gossip", 0, [b"payload"], about="this"),
        *records.encode("job", id="local-later", cluster=None, offset=7, last_element=7, colour="teal"),
        *records.encode("end", 7, state="CANCELLED", job=None, attempts=0, time=1.0, colour="teal"),
    ]
    records.append(folder / "submissions/0/notes/later.rec", later)
    for path in folder.glob("submissions/*/inputs/*.rec"):
        records.append(path, records.encode("gossip", 0))
    sweep = ps.load("packed")
    assert outcomes(sweep) == [2, 0, ValueError]
    assert sweep.retry(lambda data, n: data[n], chdir=os.getcwd()).results(PATIENCE) == [2, 0, 2999]


@pytest.mark.parametrize("file", ["manifest.json", "submissions/1/submission.json"])
def test_what_a_later_release_requires_is_refused(file):
    folder = ps.load("array").folder
    add_to(folder / file, requires=["teleport"])
    for key in (folder, "array"):
        with pytest.raises(ps.PickleSubmitError, match=f"{file} requires 'teleport'.*Upgrade picklesubmit"):
            ps.load(key)
