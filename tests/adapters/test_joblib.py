import time
from pathlib import Path

import joblib
import pytest
from helpers import gated, has_started, is_running, starts, until
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import picklesubmit as ps

ps.joblib.register()


def test_an_unchanged_grid_search_gives_the_same_scores_in_one_sbatch_call(slurm, wrap):
    def scores():
        search = GridSearchCV(SVC(), {"C": [0.01, 0.1, 1, 10], "gamma": [0.01, 0.1, 1]})
        return search.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"].tolist()

    wrap("sbatch", 'echo >>calls; exec "$REAL" "$@"')
    with joblib.parallel_config(backend="picklesubmit", n_jobs=2, time="10m"):
        on_the_cluster = scores()
    assert on_the_cluster == scores()
    assert Path("calls").read_text() == "\n"
    assert sum(len(sweep) for sweep in ps.sweeps()) == 60


def test_each_call_can_have_an_element_and_a_parallel_can_be_used_again(slurm):
    with joblib.parallel_config("picklesubmit", name="n"), joblib.Parallel(return_as="generator") as parallel:
        for count in (3, 1):
            assert list(parallel(joblib.delayed(pow)(n, 2) for n in range(count))) == [0, 1, 4][:count]
    assert len({task.job_id for task in ps.load("n")}) == 4


def test_calls_that_are_slow_to_come_still_keep_to_n_jobs(backend):
    calls = (time.sleep(0.3) or joblib.delayed(abs)(-n) for n in range(4))
    with joblib.parallel_config("picklesubmit", n_jobs=2, dry_run=backend == "local"):
        assert joblib.Parallel()(calls) == [0, 1, 2, 3]
    assert (len((sweep := ps.load("joblib")).job_ids), "--array=0-1" in sweep.script) == (1, True)


def test_a_failure_is_raised_and_ends_the_other_calls(slurm):
    calls = [joblib.delayed(gated)("a"), joblib.delayed(lambda: has_started("a") / 0)()]
    with joblib.parallel_config(backend="picklesubmit", n_jobs=2), pytest.raises(ZeroDivisionError):
        joblib.Parallel()(calls)
    until(lambda: not is_running(starts("a")[0]))


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(ps.OptionError, match="time='soon'"):
        joblib.parallel_config(backend="picklesubmit", time="soon")
