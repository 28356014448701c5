"""Optuna's pruners inside tasks: python examples/optuna_journal.py [--dry-run]

The study is a journal file in the working directory, which the nodes must see. No database is needed.
"""

import sys
from pathlib import Path

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

import picklesubmit as ps

JOURNAL = str(Path("optuna-journal.log").absolute())
TASKS, TRIALS_A_TASK = 2, 8


def objective(trial: optuna.Trial) -> float:
    rate, x = trial.suggest_float("rate", 1e-3, 0.5, log=True), 1.0
    for step in range(20):
        x -= rate * 2 * x
        trial.report(x * x, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return x * x


def run_trials(study: optuna.Study) -> None:
    study.optimize(objective, n_trials=TRIALS_A_TASK)


def main() -> None:
    study = optuna.create_study(
        study_name="descent",
        storage=JournalStorage(JournalFileBackend(JOURNAL, JournalFileOpenLock(JOURNAL))),
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        load_if_exists=True,
    )
    dry_run = "--dry-run" in sys.argv
    ps.submit_array(run_trials, [study] * TASKS, name="journal", time="5m", dry_run=dry_run).results()
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"{len(pruned)} of {len(study.trials)} trials were pruned; the best has {study.best_params}")


if __name__ == "__main__":
    main()
