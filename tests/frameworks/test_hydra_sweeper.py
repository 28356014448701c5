"""Hydra's Optuna sweeper, which needs an older Optuna than the other tests do."""

from pathlib import Path

from helpers import REPOSITORY, run_python

import picklesubmit as ps

LAUNCHER = ("-m", "hydra/launcher=picklesubmit")


def test_the_example_runs_under_the_optuna_sweeper_as_one_sweep(slurm):
    example = (
        REPOSITORY / "examples/hydra_train.py",
        *LAUNCHER,
        "hydra/sweeper=optuna",
        "lr=interval(0.01,0.5)",
    )
    run_python(*example, "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=2", "hydra.sweep.dir=out")
    sweep = ps.load("hydra_train")
    best = sweep.best("result", mode="min")
    assert (sweep.status(), len(sweep.job_ids), len(ps.sweeps())) == ({"done": 4}, 2, 1)
    assert f"lr: {best.kwargs['lr']}" in Path("out/optimization_results.yaml").read_text()
    assert "this sweeper needs" in run_python(*example, "hydra.launcher.wait=false", status=1)
