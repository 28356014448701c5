"""Optuna's ask-and-tell on a cluster: python examples/optuna_search.py [--dry-run]

The study stays in this process. Each round of trials is one job array, and all are one sweep.
"""

import sys

import optuna

import picklesubmit as ps

ROUNDS, TRIALS_A_ROUND = 3, 4


def loss(x: float, y: float) -> float:
    return (x - 2) ** 2 + (y + 1) ** 2


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=TRIALS_A_ROUND))
    sweep = ps.submit_array(loss, [], name="optuna", time="5m", dry_run="--dry-run" in sys.argv)
    for _ in range(ROUNDS):
        trials = [study.ask() for _ in range(TRIALS_A_ROUND)]
        items = [{name: trial.suggest_float(name, -5, 5) for name in "xy"} for trial in trials]
        for trial, task in zip(trials, sweep.extend(loss, items), strict=True):
            if task.exception() is None:
                study.tell(trial, task.result())
            else:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
    print(f"best of {len(study.trials)} trials: {study.best_value!r} at {study.best_params}")


if __name__ == "__main__":
    main()
