import os
import re
from pathlib import Path

from helpers import GARBLE_ROWS, cli, until

import picklesubmit as ps


def test_the_doctor_finds_a_sound_cluster_sound(slurm):
    report = cli("doctor")
    assert re.findall(r"^(\w+) +the (\w+)", report, re.M)[1:] == [
        ("ok", "queue"),
        ("ok", "job"),
        ("ok", "node"),
        ("ok", "same"),
        ("ok", "warning"),
    ]
    assert ps.sweeps() == []
    until(lambda: not slurm.live_jobs(), timeout=45)


def test_the_doctor_names_what_is_wrong(slurm, wrap):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.version_info = (3, 99, 0)")
    report = cli("doctor", "--set", 'environment={"PYTHONPATH": "site"}', status=1)
    assert re.search(r"(?s)ok +the node sees.*FAILED +the same Python.*Python 3\.99", report)
    assert "still pending after 2 s (JobHeldUser)" in cli(
        "doctor", "--set", "hold=true", "--timeout", 2, status=1
    )
    assert slurm.live_jobs() == []
    wrap("sbatch", 'exec "$REAL" "${@/#--output=/--output=/proc}"')
    assert re.search("FAILED +the node sees the folder", cli("doctor", status=1))


def test_the_doctor_notices_a_warning_that_does_not_arrive(slurm):
    Path("deaf").write_text(
        "#!/usr/bin/env python3\nimport os, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])\nos.execv(sys.argv[1], sys.argv[1:])"
    )
    os.chmod("deaf", 0o755)
    assert "FAILED  the warning signal" in cli("doctor", "--set", "python_command_prefix=./deaf", status=1)


def test_the_doctor_notices_a_queue_that_it_cannot_read(slurm, wrap):
    wrap("squeue", GARBLE_ROWS)
    report = cli("doctor", status=1)
    assert re.search(r"FAILED +the queue shows the job.*squeue prints rows.*;PENDING;", report)
    assert "unknown the job can be cancelled" in report
    assert "PENDING" not in slurm.run("squeue", "--format=%T")


def test_the_doctor_notices_an_scancel_that_does_nothing(slurm, wrap):
    wrap("scancel", '[[ $SLURM_JOB_ID ]] && exec "$REAL" "$@"; exit 0')
    report = cli("doctor", status=1)
    held = slurm.run("squeue", "--noheader", "--states=pending", "--format=%F").strip()
    assert re.search(rf"(?s)ok +the queue shows.*FAILED +the job can be cancelled.*scancel {held}\n", report)
