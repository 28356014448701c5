"""The Hydra launcher, with the real Hydra and its own suites for launchers."""

import csv
import io
import re
import textwrap
from pathlib import Path

import hydra
import pytest
from helpers import PATIENCE, REPOSITORY, cli, run_python
from hydra.test_utils import launcher_common_tests

import picklesubmit as ps
from picklesubmit._hydra import keys

LAUNCHER = ("-m", "hydra/launcher=picklesubmit")
APP = """
    import json, logging, os, hydra
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    OmegaConf.register_new_resolver("double", lambda x: 2 * x)

    @hydra.main(version_base=None, config_path="conf", config_name="config")
    def main(cfg):
        own, origin = HydraConfig.get(), hydra.utils.get_original_cwd()
        root = os.path.join(origin, own.sweep.dir)
        folders = [os.path.relpath(path, root) for path in (".", own.runtime.output_dir)]
        logging.getLogger("app").info(json.dumps([cfg.doubled, cfg.name, own.job.num, own.job.id, folders]))
        return {"inverse": 1 / (cfg.lr or float(os.getenv("ZERO", 0)))}

    if __name__ == "__main__":
        main()
"""
CONFIG = "lr: 1\ndoubled: ${double:${lr}}\nname: ${hydra:job.name}\nhydra: {job: {chdir: true}}\n"
# On Python 3.14, Hydra 1.3 fails as it builds its command line, whatever the launcher.
starts_a_hydra_program = pytest.mark.one_python


@pytest.fixture
def app():
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text(CONFIG)
    Path("app.py").write_text(textwrap.dedent(APP))
    return "app.py"


@pytest.mark.usefixtures("slurm")
@pytest.mark.parametrize(("launcher_name", "overrides"), [("picklesubmit", ["hydra.launcher.time=5m"])])
class TestHydrasOwnSuite(launcher_common_tests.LauncherTestSuite):
    pass


@pytest.mark.one_python
@pytest.mark.parametrize(
    ("launcher_name", "overrides"),
    [
        (
            "picklesubmit",
            ["hydra.launcher.dry_run=true", "hydra.launcher.workers=1", "hydra.sweeper.max_batch_size=2"],
        )
    ],
)
class TestHydrasSuiteForBatches(launcher_common_tests.BatchedSweeperTestSuite):
    pass


@starts_a_hydra_program
def test_folders_logs_and_resolvers_are_as_with_the_basic_launcher(app):
    def contents(folder):
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        logs = [path.read_text().partition("]")[2] for path in files if path.suffix == ".log"]
        configs = [path.read_text() for path in files if path.name in ("config.yaml", "overrides.yaml")]
        return [path.relative_to(folder) for path in files], logs, configs

    run_python(app, "-m", "hydra.sweep.dir=basic", "lr=1,2")
    run_python(app, *LAUNCHER, "hydra.sweep.dir=ours", "hydra.launcher.dry_run=true", "lr=1,2")
    assert contents("ours") == contents("basic")
    assert contents("ours")[1][1] == '[app][INFO] - [4, "app", 1, "1", ["1", "1"]]\n'
    assert ps.load("app").dry_run


def test_one_failure_spares_the_rest_and_the_command_line_works_on_the_sweep(slurm, app):
    Path("picklesubmit.toml").write_text('[profiles.big]\nmem = "700M"\n')
    options = ("partition=gpu", "timeout_min=7", "profile=big", "additional_parameters={comment:hi}")
    said = run_python(
        app, *LAUNCHER, *(f"hydra.launcher.{each}" for each in options), "lr=4,0", "+a.b=x", status=1
    )
    assert ("ZeroDivisionError" in said, "overrides: ['lr=0', '+a.b=x']" in said) == (True, True)
    sweep = ps.load("app")
    job = slurm.job(sweep[0].job_id)
    assert (job["Partition"], job["TimeLimit"], job["MinMemoryNode"]) == ("gpu", "00:07:00", "700M")
    assert "1 task (1): ZeroDivisionError" in cli("status", "app", status=1)
    assert '[8, "app", 0' in cli("logs", "app", 0)
    cli("retry", "app", "--set", 'environment={"ZERO": 2}')
    sweep.wait(PATIENCE)
    rows = csv.DictReader(io.StringIO(cli("export", "app")))
    assert [[row[name] for name in ("job", "lr", "a.b", "inverse")] for row in rows] == [
        ["#0", "4", "x", "0.25"],
        ["#1", "0", "x", "0.5"],
    ]


def test_without_waiting_it_returns_at_once_and_later_edits_do_not_reach_the_jobs(slurm, app):
    said = run_python(app, *LAUNCHER, "hydra.launcher.wait=false", "hydra.launcher.hold=true")
    sweep = ps.load("app")
    assert (f"picklesubmit status {sweep.folder}" in said, sweep.status()) == (True, {"pending": 1})
    Path("conf/config.yaml").write_text(CONFIG.replace("lr: 1", "lr: 5"))
    slurm.run("scontrol", "release", sweep.job_ids[0])
    assert sweep.results(PATIENCE) == [{"inverse": 1}]


@pytest.mark.parametrize("batch_size", ["null", "1"])
def test_keys_follow_the_sweep_and_mean_what_their_text_says(slurm, app, batch_size):
    Path("conf/config.yaml").write_text(
        "lr: 1\nlimit: 30:00\nmem: 1M\nhydra:\n"
        "  sweeper: {params: {hydra.launcher.nice: '1,2'}}\n"
        "  launcher:\n"
        "    time: ${limit}\n    time_min: 20:00\n    begin: 16:00\n    comment: 0123\n    mem: ${mem}\n"
        "    folder: ${now:%f}\n    hold: true\n    wait: false\n"
    )
    said = run_python(app, *LAUNCHER, f"hydra.sweeper.max_batch_size={batch_size}", "mem=100M,200M")
    sweep = ps.load(re.search(r"picklesubmit status (.*)", said)[1])
    jobs = [slurm.job(task.job_id) for task in sweep]
    assert [job["Nice"] + " " + job["MinMemoryNode"] for job in jobs] == [
        "1 100M",
        "1 200M",
        "2 100M",
        "2 200M",
    ]
    assert {(job["TimeLimit"], job["TimeMin"], job["Comment"]) for job in jobs} == {
        ("00:30:00", "00:20:00", "0123")
    }
    assert sweep[0].args[0].config.limit == 1800


@starts_a_hydra_program
def test_a_key_of_the_whole_sweep_cannot_follow_it(app):
    keys = ("hydra.launcher.backend=local", "hydra.launcher.name=rate${lr}")
    assert "name is for the whole sweep" in run_python(app, *LAUNCHER, *keys, "lr=1,2", status=1)
    assert ps.sweeps() == []


def test_every_option_is_a_key_and_submitits_keys_are_translated_or_refused():
    with hydra.initialize(version_base=None):
        config = hydra.compose(overrides=["hydra/launcher=picklesubmit"], return_hydra_config=True)
    assert {*ps.SlurmJobKwargs.__annotations__, "dry_run"} <= set(config.hydra.launcher)
    theirs = {
        "mem_gb": 1.5,
        "tasks_per_node": 2,
        "max_num_timeout": 0,
        "stderr_to_stdout": False,
        "timeout_min": None,
        "signal_delay_s": 120,
        "setup": ["module load x"],
        "srun_args": ["-v"],
    }
    theirs["additional_parameters"] = {"mail_type": "END", "exclusive": True, "mail_user": None}
    assert keys.keywords(keys.DEFAULTS | theirs) == {
        "mem": "1.5G",
        "ntasks_per_node": 2,
        "signal_delay": 120,
        "setup_commands": ["module load x"],
        "srun_flags": ["-v"],
        "sbatch_flags": ["--mail-type=END", "--exclusive"],
    }
    for given, words in [
        ({"submitit_folder": "x/%j"}, "Use hydra.launcher.folder"),
        ({"max_num_timeout": 3}, "hydra.launcher.max_time"),
        ({"timeout_min": 5, "time": 6}, "Keep time"),
    ]:
        with pytest.raises(ps.OptionError, match=words):
            keys.keywords(given)


@starts_a_hydra_program
def test_the_example_runs_without_slurm():
    run_python(
        REPOSITORY / "examples/hydra_train.py", *LAUNCHER, "hydra.launcher.backend=local", "lr=0.1,0.5"
    )
    assert ps.load("hydra_train").best("result", mode="min").kwargs == {"lr": 0.5}
