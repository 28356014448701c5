import os
import warnings
from pathlib import Path

import pytest
from helpers import PATIENCE

import picklesubmit as ps

CLEAN = """\
# Café cluster
time = "01:30:00"
cpus_per_task = 2
setup_commands = ["module load cuda"]

[environment]
A = "1"

[profiles.big]
mem = "8G"
"""


def planned(**options):
    return ps.plan(abs, [1], backend="local", **options)


def write_own(text):
    path = Path(os.environ["XDG_CONFIG_HOME"], "picklesubmit/config.toml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_layers_and_where_each_option_came_from(tmp_path, monkeypatch):
    own = write_own(
        'comment = "own"\nnice = 1\nretries = 1\nenvironment = {A = "own", B = "own"}\n'
        '[profiles.big]\nretries = 2\nmem_per_cpu = "1G"\nsetup_commands = ["a", "b"]\ntime = 5'
    )
    project = tmp_path / "picklesubmit.toml"
    project.write_text(
        '[defaults]\nnice = 2\nretries = 3\nenvironment.B = "project"\n'
        '[profiles.big]\nmem = "8G"\nsetup_commands = "c"\ncomment = false'
    )
    (tmp_path / "deep/down").mkdir(parents=True)
    monkeypatch.chdir("deep/down")
    plan = planned(profile="big", time=None, environment={"C": "call"})
    assert {name: (value, plan.sources[name]) for name, value in plan.options.items()} == {
        "name": ("abs", "default"),
        "signal": ("URG", "default"),
        "max_requeues": (5, "default"),
        "requeue_on_exit_code": (42, "default"),
        "nice": ("2", str(project)),
        "retries": (2, f"{own} [profiles.big]"),
        "mem": ("8G", f"{project} [profiles.big]"),
        "setup_commands": (["c"], f"{project} [profiles.big]"),
        "environment": ({"A": "own", "B": "project", "C": "call"}, "call"),
    }


def test_the_call_beats_the_variable_which_beats_the_file(monkeypatch):
    profiles = "".join(f"[profiles.{name}]\ncomment = '{name}'\n" for name in ("file", "variable", "call"))
    Path("picklesubmit.toml").write_text(f"profile = 'file'\n{profiles}")
    assert planned().options["comment"] == "file"
    monkeypatch.setenv("PICKLESUBMIT_PROFILE", "variable")
    assert planned().options["comment"] == "variable"
    assert planned(profile="call").options["comment"] == "call"
    assert "comment" not in planned(profile=None).options


def test_a_profile_reaches_slurm_and_a_retry_can_take_another(slurm):
    Path("picklesubmit.toml").write_text(
        "time = 7\n[profiles.gpu]\npartition = 'gpu'\ngpus = 1\n[profiles.more]\ngpus = 'a100:3'"
    )
    sweep = ps.submit_array(lambda: len(ps.context().gpus), [()], profile="gpu")
    assert slurm.job(sweep[0].job_id)["TimeLimit"] == "00:07:00"
    assert sweep.results(PATIENCE) == [1]
    assert sweep.retry(only=0, profile="more").results(PATIENCE) == [3]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("cpus_per_task", "cpus-per-task").encode(),
        CLEAN.replace('["module load cuda"]', '"module load cuda"').encode(),
        CLEAN.replace('"01:30:00"', "01:30:00").encode(),
        CLEAN.replace("= 2", '= "2"').replace("time", "Time").encode(),
    ],
    ids=[
        "BOM",
        "UTF-16",
        "UTF-16 without BOM",
        "cp1252",
        "CRLF",
        "CR",
        "hyphens",
        "string for list",
        "bare time",
        "loose",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(saved):
    Path("picklesubmit.toml").write_bytes(saved)
    wanted = {"time": "1h30m", "cpus_per_task": 2, "setup_commands": ["module load cuda"], "mem": "8G"}
    assert planned(profile="big").options.items() >= (wanted | {"environment": {"A": "1"}}).items()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("partiton = 'a'", r"picklesubmit.toml: partiton=.*Did you mean partition"),
        ("[profiles.big]\ntime = 'soon'", r"picklesubmit.toml \[profiles.big\]: time='soon' is not valid"),
        ("\nmem = 4G\n", r"picklesubmit.toml is not valid TOML.*line 2.*'mem = 4G'"),
        ("cpus-per-task = 1\ncpus_per_task = 2", "picklesubmit.toml: cpus_per_task is given twice"),
        ("[profile.big]\nmem = '1G'", r"picklesubmit.toml: \[profile\] is not known"),
        ("[profiles]\nmem = '1G'", r"picklesubmit.toml: mem is not a table"),
        ("[profiles.bigg]", r"profile='big' names no .*picklesubmit.toml. Did you mean 'bigg'"),
        ("[profiles.big]\nprofile = 'a'", "profile cannot stand inside a profile"),
        ("dry_run = true", "picklesubmit.toml: dry_run=True cannot be given here"),
        ("comment = 'caf\xe9'", "picklesubmit.toml: comment=.*save the file as UTF-8"),
        ("setup_commands = ['PATH=$PATH:/home/jos\xe9']", "toml: setup_commands=.*save the file as UTF-8"),
        ("[profiles.big.environment]\nA = 'a:\xe9'", r"big\]: environment=.*for A: .*save the file as UTF-8"),
        (None, "there is no picklesubmit.toml in or above"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(text, words):
    if text:
        Path("picklesubmit.toml").write_text(text, encoding="cp1252")
    with pytest.raises(ps.OptionError, match=words):
        planned(profile="big")


def test_one_way_of_asking_for_gpus_replaces_another():
    Path("picklesubmit.toml").write_text(
        "gpus = 1\n[profiles.p]\ngres = 'gpu:2,nvme:1'\nalternatives = [{time = false}]"
    )
    assert "--gres=gpu:a100:2\n" in planned(gres="gpu:a100:2").script
    assert "--gres=gpu:3,nvme:1\n" in planned(profile="p", gpus=3).script


def test_relative_paths_start_at_the_file(tmp_path, monkeypatch):
    Path("picklesubmit.toml").write_text("python = '.venv/bin/python'\nchdir = '.'")
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    options = planned().options
    assert (options["python"], options["chdir"]) == (f"{tmp_path}/.venv/bin/python", str(tmp_path))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_file_is_not_read(local):
    Path("picklesubmit.toml").write_text("setup_commands = 'touch planted'")
    os.chown("picklesubmit.toml", 12345, 12345)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert local(abs, [-1]).results(PATIENCE) == [1]
    assert "picklesubmit.toml is not read: it belongs to another user" in str(caught[0].message)
    assert not Path("planted").exists()
