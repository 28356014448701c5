import os
import signal
from datetime import timedelta

import pytest

import picklesubmit as ps
from picklesubmit.options import layers, request


def flags(**options):
    merged = layers.merge({**layers.DEFAULTS, "name": "n"}, layers.normalise(options))
    return {flag.name: flag.value for flag in request.build(merged).flags}


def test_nothing_is_asked_for_that_the_user_did_not_ask():
    assert flags() == {"job-name": "n", "ntasks": "1", "signal": "URG@90"}


def test_every_listed_keyword_is_accepted():
    for keyword in ps.SlurmJobKwargs.__annotations__:
        assert list(layers.normalise({keyword: None}).values()) == [None]


@pytest.mark.parametrize(
    ("options", "flag", "value"),
    [
        *[
            ({"time": given}, "time", wanted)
            for given, wanted in [
                ("90", "01:30:00"),
                ("1:30", "00:02:00"),
                ("25:00:00", "1-01:00:00"),
                ("2-3", "2-03:00:00"),
                ("1-0:0:1", "1-00:01:00"),
                ("1.5h", "01:30:00"),
                ("2 hours 5 min", "02:05:00"),
                (timedelta(microseconds=1), "00:01:00"),
                (0, "UNLIMITED"),
                ("unlimited", "UNLIMITED"),
            ]
        ],
        *[
            ({"mem": given}, "mem", wanted)
            for given, wanted in [
                (4096, "4G"),
                ("4 gb", "4G"),
                ("4GiB", "4G"),
                ("1.5G", "1536M"),
                ("1k", "1M"),
                (0, "0M"),
            ]
        ],
        ({"signal": signal.SIGUSR1, "signal_delay": timedelta(minutes=5)}, "signal", "USR1@300"),
        ({"signal": "sigusr2", "signal_delay": "2m"}, "signal", "USR2@120"),
        ({"signal": int(signal.SIGALRM), "signal_delay": 45}, "signal", "ALRM@45"),
        ({"time": 2}, "signal", "URG@30"),
        ({"signal": None}, "signal", "absent"),
        ({"gpus": "2", "gpus_per_node": "a100:2"}, "gres", "gpu:a100:2"),
        ({"gres": 2}, "gres", "gpu:2"),
        ({"gres": ["nvme:10G", "gpu"]}, "gres", "gpu:1,nvme:10G"),
        ({"gpus_per_task": 1, "ntasks": 6, "nodes": 2}, "gres", "gpu:3"),
        ({"gpus_per_task": 1, "ntasks": 6, "nodes": 2}, "ntasks-per-node", "3"),
        ({"gpus": 2, "ntasks": 2}, "nodes", "1"),
        ({"exclusive": False, "hold": False}, "exclusive", "absent"),
        ({"nice": 0}, "nice", "0"),
        ({"sbatch_flags": "--wait-all-nodes=1 -Hq low"}, "qos", "low"),
        ({"sbatch_flags": ["--extra=a b"]}, "extra", "a b"),
    ],
)
def test_normal_forms(options, flag, value):
    assert flags(**options).get(flag, "absent") == value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[
            ({"time": bad}, "time=.* is not valid.*'90m'")
            for bad in (
                "soon",
                -1,
                "-1",
                1.5,
                True,
                "0:00",
                "0m",
                "",
                timedelta(0),
                timedelta(seconds=-5),
                "30m2h",
            )
        ],
        *[({"mem": bad}, "mem=.* is not valid.*'4G'") for bad in ("lots", -1, 1.5, "4X", True, "1e3")],
        *[({"gpus": bad}, "gpus=.* is not valid.*'a100:2'") for bad in ("a100", -1, 1.5, True, "2:a100")],
        *[({"signal": bad}, "signal=.* is not valid.*USR1") for bad in ("KILL", "TERM", "WINCH", 999)],
        ({"signal_delay": 0}, "signal_delay=0.*1 to 65535"),
        ({"nodes": 0}, "nodes=0.*from 1 up"),
        ({"requeue": "no"}, "requeue='no'.*True or False"),
        ({"open_mode": "w"}, "open_mode='w'.*'append' or 'truncate'"),
        ({"mail_type": "done"}, "mail_type='done'.*BEGIN, END"),
        ({"dependency": 123}, "dependency=123.*'afterok:123'"),
        ({"dependency": "afterok:1,afterok:2?afterok:3"}, "dependency=.*joined by"),
        ({"environment": {"A B": "x"}}, "environment=.*'A B'"),
        ({"environment": {"A": ["x"]}}, "environment=.*for A"),
        ({"environment": {"UID": 1}}, "UID, which is reserved"),
        ({"command_template": "bash"}, "command_template='bash'.*{script}"),
        ({"command_prefix": "cd /x && nice"}, "belongs in setup_commands"),
        ({"output_file": "%z.log"}, "output_file='%z.log'.*%%"),
        ({"output_file": "logs/"}, "is a folder"),
        ({"comment": "a\nb"}, "comment=.*line break"),
        ({"name": "a", "job_name": "a"}, "name='a' and job_name='a' are the same option"),
        ({"mem": "1G", "memory_mb": 1024}, "same option"),
        ({"time": 5, "sbatch_flags": ["-t", "6"]}, "time=5 and --time=6 in sbatch_flags"),
        ({"mem": "1G", "mem_per_cpu": "1G"}, "cannot combine mem=.* and mem_per_cpu="),
        ({"exclusive": True, "oversubscribe": True}, "cannot combine"),
        ({"mem_per_gpu": "1G"}, "needs GPUs"),
        ({"gpus": 3, "nodes": 2}, "gpus=3 does not divide over nodes=2"),
        ({"gpus_per_task": 1, "ntasks": 3, "nodes": 2}, "ntasks=3 does not divide"),
        ({"gpus": 2, "gres": "gpu:1"}, "gpus=2 and gres=1 disagree"),
        ({"gpus": "a100:1", "gpus_per_node": "v100:1"}, "disagree"),
        ({"nodes": 3, "ntasks": 2}, "cannot fill"),
        ({"nodes": 2, "ntasks": 8, "ntasks_per_node": 2}, "takes 4 nodes"),
        ({"partiton": "gpu"}, "Did you mean partition?"),
        ({"timeout_min": 5}, "Did you mean time?"),
        ({"slurm_account": "a"}, "Did you mean account?"),
        ({"frobnicate": 1}, "sbatch_flags="),
        *[
            ({name: True}, f"{name}=True cannot be used")
            for name in ("array", "wrap", "wait", "quiet", "parsable", "test_only")
        ],
        *[
            ({"sbatch_flags": [flag]}, "sbatch_flags=.* no --")
            for flag in ("--array=1", "-a1", "--arr 1", "--wrap=x", "-HW", "-Q", "--parsable", "--test-only")
        ],
        ({"sbatch_flags": ["script.sh"]}, "flags such as"),
        ({"tasks_at_once": 2}, "tasks_at_once=2.*Add workers="),
        ({"workers": 2, "ntasks": 2}, "workers=2 cannot pack"),
        ({"workers": 2, "open_mode": "truncate"}, "appended"),
        ({"workers": 2, "output_file": "%N.log"}, "one log an element"),
        ({"backend": "pbs"}, "backend='pbs'.*'local'"),
        ({"dry_run": "no"}, "dry_run='no'"),
        ({"folder": 3}, "folder=3"),
    ],
    ids=str,
)
def test_bad_values_are_refused_before_anything_is_written(options, message):
    with pytest.raises(ps.OptionError, match=message) as caught:
        ps.submit_array(abs, [1], **{"backend": "local", **options})
    assert isinstance(caught.value, ValueError)
    assert os.listdir() == []


def test_a_bare_small_size_warns():
    with pytest.warns(ps.PickleSubmitWarning, match="mem=16 means 16 MiB.*'16G'"):
        assert flags(mem=16)["mem"] == "16M"
    assert flags(mem="16M", tmp=5)["mem"] == "16M"


def test_mappings_merge_lists_replace_and_none_removes():
    lower = layers.normalise(
        {"environment": {"A": 1, "B": 2}, "setup_commands": ["a"], "qos": "q", "mem": "1G"}
    )
    upper = {"environment": {"B": None, "C": 3}, "setup_commands": "b", "qos": None, "mem_per_cpu": "2G"}
    merged = layers.merge(lower, layers.normalise(upper))
    assert merged == {"environment": {"A": "1", "C": "3"}, "setup_commands": ["b"], "mem_per_cpu": 2048}
    assert lower["environment"] == {"A": "1", "B": "2"}
