"""Optuna's studies in tasks: no trial is lost, and no two tasks try the same values."""

import copy
import random
from pathlib import Path

import numpy
import optuna
import pytest
from helpers import PATIENCE, run_script
from optuna import samplers

import picklesubmit as ps

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
OBJECTIVE = "lambda trial: trial.suggest_float('x', 0, 1)"


def stored(name, sampler):
    journal = optuna.storages.journal.JournalFileBackend(str(Path(f"{name}.log").absolute()))
    return optuna.create_study(storage=optuna.storages.JournalStorage(journal), sampler=sampler)


def tried(study):
    return [trial.params["x"] for trial in study.trials]


@pytest.fixture
def search():
    def search(study):
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
        return study

    return search


@pytest.mark.parametrize("storage", [None, "sqlite://"])
def test_an_in_memory_study_is_refused_before_anything_is_queued(local, search, storage):
    study, asked = optuna.create_study(storage=storage), optuna.create_study(storage=storage)
    study.enqueue_trial({"x": 0.5})
    for function, item in [(lambda: search(study), ()), (repr, [{"in": study}]), (repr, asked.ask())]:
        with pytest.raises(ps.SerializationError, match=r"in-memory Optuna study.*JournalStorage"):
            local(function, [item])
    assert ps.sweeps() == []


def test_an_in_memory_study_with_trials_can_be_read_and_copied_but_not_added_to(local, search):
    study = search(optuna.create_study(sampler=samplers.RandomSampler(0)))
    uses = [lambda study: study.best_value, lambda study: search(copy.deepcopy(study)), search]
    sweep = local(lambda use: use(study), uses, workers=1)
    best, own, error = sweep.results(PATIENCE, return_exceptions=True)
    assert (best, tried(own)) == (study.best_value, tried(search(study)))
    assert (type(error), "JournalStorage" in str(error)) == (ps.SerializationError, True)


def test_a_study_in_a_module_is_refused_only_for_tasks_that_use_it(no_warnings):
    Path("tuning.py").write_text(
        "import optuna\n"
        "study = optuna.create_study()\n"
        "class Held: studies = {'a': optuna.create_study()}\n"
        f"def search(): study.optimize({OBJECTIVE}, n_trials=1)\n"
        f"def search_held(): Held.studies['a'].optimize({OBJECTIVE}, n_trials=1)\n"
        "def loss(): return 1\n"
    )
    printed = run_script("""
        import sys, picklesubmit as ps, tuning

        def outcome(name):
            try:
                sweep = ps.submit_array(getattr(tuning, name), [()], backend="local")
            except ps.SerializationError:
                return "refused"
            return type(sweep.results(120, return_exceptions=True)[0]).__name__

        print(*map(outcome, ["search", "search_held", "loss"]))
        tuning.search()
        print(outcome("search"))
    """)
    assert printed.split() == ["refused", "refused", "int", "SerializationError"]


def test_packed_and_retried_tasks_try_different_values_with_any_sampler(local, search):
    class Own(samplers.BaseSampler):
        """Like the one in Optuna's tutorial, it has no reseed_rng."""

        def __init__(self, rng):
            self.rng = rng

        def infer_relative_search_space(self, *_):
            return {}

        sample_relative = infer_relative_search_space

        def sample_independent(self, *_):
            return self.rng.random()

    kinds = [samplers.TPESampler, samplers.RandomSampler, samplers.QMCSampler]
    chosen = [kind(seed=0) for kind in kinds] + [Own(random.Random(0)), Own(numpy.random.default_rng(0))]
    studies = [stored(number, sampler) for number, sampler in enumerate(chosen)]

    def task():
        for study in studies:
            search(study)
        assert ps.context().attempt

    local(task, [()] * 2, workers=1, retries=1).results(PATIENCE)
    assert [len(set(tried(study))) for study in studies] == [8] * len(studies)


def test_trials_that_are_sent_differ_and_a_seed_still_repeats_the_search(local):
    studies = [stored(number, samplers.TPESampler(seed=seed)) for number, seed in enumerate([0, 0, 1])]
    trials = [study.ask() for study in studies for _ in range(3)]
    local(lambda trial: trial.suggest_float("x", 0, 1), trials, workers=2).results(PATIENCE)
    first, again, other = map(tried, studies)
    assert (first, len({*first, *other})) == (again, 6)


def test_a_study_that_one_task_has_to_itself_keeps_its_seed(local, search):
    here, there = (stored(name, samplers.TPESampler(seed=0)) for name in ("here", "there"))
    local(search, [there]).results(PATIENCE)
    assert tried(there) == tried(search(here))


def test_tasks_of_a_study_that_a_module_opens_differ_and_a_resume_keeps_them(no_warnings):
    Path("tuning.py").write_text(
        "from optuna import create_study, samplers, storages\n"
        "def opened(name, storage):\n"
        "    seeded = samplers.TPESampler(seed=0)\n"
        "    return create_study(study_name=name, storage=storage, sampler=seeded, load_if_exists=True)\n"
        "def journal(name): return storages.JournalStorage(storages.journal.JournalFileBackend(name))\n"
        "study = opened('module', journal('module.log'))\n"
    )
    script = f"""
        import picklesubmit as ps, tuning

        in_script = tuning.opened("script", "sqlite:///script.db")
        as_argument = tuning.opened("argument", tuning.journal("argument.log"))

        def search(given):
            for study in (tuning.study, in_script, given):
                study.optimize({OBJECTIVE}, n_trials=1)

        for _ in range(2):
            ps.submit_array(search, [as_argument] * 2, name="s", resume=True, backend="local").results(120)
            for study in (tuning.study, in_script, as_argument):
                print(len({{trial.params["x"] for trial in study.trials}}))
    """
    assert (run_script(script) + run_script(script)).split() == ["2"] * 12
