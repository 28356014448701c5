"""What ``ps.search`` accepts, and what it refuses before anything is queued."""

import itertools
import os
import threading

import numpy
import optuna
import pandas
import pytest
from scipy import stats

import picklesubmit as ps
from picklesubmit.picklerunner.search.space import Choices, Interval, labels_of
from picklesubmit.session.searching import axes

LR = stats.loguniform(1e-5, 1e-1)


def train(lr, width=1):
    return lr * width


@pytest.mark.parametrize(
    ("value", "axis"),
    [
        (stats.uniform(2, 3), Interval(2.0, 5.0)),
        (stats.uniform(), Interval(0.0, 1.0)),
        (LR, Interval(1e-5, 1e-1, log=True)),
        (stats.reciprocal(1, 4, scale=2), Interval(2.0, 8.0, log=True)),
        (stats.randint(1, 4), Interval(1, 3)),
        (range(0, 10, 4), Interval(0, 8, step=4)),
        (range(9, 0, -4), Interval(1, 9, step=4)),
        (range(10**12), Interval(0, 10**12 - 1, step=1)),
        (optuna.distributions.IntDistribution(1, 8, log=True), Interval(1, 8, log=True, step=1)),
        (optuna.distributions.FloatDistribution(0, 1, step=0.25), Interval(0.0, 1.0, step=0.25)),
        (optuna.distributions.CategoricalDistribution(["a", None]), Choices(["a", None], ["a", None])),
        ({"b", "a"}, Choices(["a", "b"], ["a", "b"])),
        (numpy.array([0.5, 2]), Choices([0.5, 2.0], [0.5, 2.0])),
        ([(8,), (8, 8)], Choices([(8,), (8, 8)], ["(8,)", "(8, 8)"])),
        ("adam", "adam"),
        ({"decay": 0.1}, {"decay": 0.1}),
    ],
)
def test_a_value_becomes_its_axis(value, axis):
    converted = axes.converted({"x": value, "y": [1]})["x"]
    assert (converted, type(converted)) == (axis, type(axis))
    if isinstance(axis, Interval):
        assert type(converted.low) is type(axis.low)


def test_labels_differ_and_hold_no_address():
    labels = labels_of([1, True, 1.0, float("nan"), object(), object(), max, (train,), None])
    assert labels == [
        *("1 #0", "True #1", "1.0 #2", "nan", "<object object> #4", "<object object> #5"),
        *("max", "(<function train>,)", None),
    ]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([], "is empty"),
        (range(0), "is empty"),
        (stats.norm(0, 1), "is scipy's norm, which Optuna cannot sample"),
        (stats.uniform, "is a uniform_gen, which Optuna cannot sample"),
        (stats.loguniform(0, 1), "bounds are not valid. Expected loguniform.low, high., with 0 < low"),
        (stats.loguniform(1e-1, 1e-5), "bounds are not valid"),
        (stats.uniform(1, -1), "bounds are not valid"),
        (stats.uniform([0, 1], 1), "bounds are not valid"),
        (stats.randint(3, 3), "bounds are not valid"),
        (stats.loguniform(1, 10, loc=5), "loc="),
        ({"lr": LR}, "has a distribution inside it"),
        ([{"lr": LR}], "has a distribution inside it"),
        ([LR], "has a distribution inside it"),
        (itertools.count(), "has more than 1,000 choices"),
        (numpy.zeros((5000, 3)), "put it in a list of one"),
        (pandas.DataFrame({"a": [1]}), "is a data frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_with_its_key(value, words):
    with pytest.raises(ps.OptionError, match=f"The space's 'width' .*{words}"):
        ps.search({"lr": LR, "width": value}, 5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"space": {"lr": 0.1}}, "nothing to choose from"),
        ({"space": {1: [1]}}, "key 1"),
        ({"space": [{"lr": LR}]}, "a function that takes an Optuna trial"),
        ({"n": 0}, "from 1 to 10,000"),
        ({"n": 10_001}, "from 1 to 10,000"),
        ({"n": 2.5}, "n=2.5"),
        ({"metric": ["a"]}, "metric="),
        ({"mode": "minimize"}, "mode='minimize'"),
        ({"seed": "x"}, "seed='x'"),
        ({"sampler": optuna.samplers.TPESampler}, "Expected an Optuna sampler"),
        ({"sampler": optuna.samplers.GridSampler({"lr": [1]})}, "GridSampler .* pass ps.grid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_refused(changes, words):
    with pytest.raises(ps.OptionError, match=words):
        ps.search(**{"space": {"lr": LR}, "n": 5} | changes)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_sampler_that_counts_its_points_is_refused_inside_another_too():
    sampler = optuna.samplers.PartialFixedSampler({}, optuna.samplers.QMCSampler())
    with pytest.raises(ps.OptionError, match="QMCSampler .*scipy.stats.qmc"):
        ps.search({"lr": LR}, 5, sampler=sampler)


def test_a_sampler_that_cannot_travel_is_refused():
    sampler = optuna.samplers.RandomSampler()
    sampler.lock = threading.Lock()
    with pytest.raises(ps.SerializationError, match="The sampler cannot be pickled"):
        ps.search({"lr": LR}, 5, sampler=sampler)


def test_a_sampler_that_fails_once_it_has_results_is_refused(local):
    class Needy(optuna.samplers.RandomSampler):
        def before_trial(self, study, trial):
            if trial.number >= 10:
                raise ImportError("no torch")

    with pytest.raises(ps.OptionError, match="The Needy raised ImportError"):
        local(train, ps.search({"lr": LR}, 50, sampler=Needy()))
    assert os.listdir() == []


def in_one_branch(trial):
    return {"lr": 1, **({"depth": 1} if trial.suggest_categorical("deep", [False, True]) else {})}


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        ({"rate": LR}, {}, r"does not fit train\(lr, width=1\): .*unexpected keyword argument 'rate'"),
        ({"width": [1]}, {}, "missing a required argument: 'lr'"),
        (in_one_branch, {}, "unexpected keyword argument 'depth'"),
        (lambda trial: trial.suggest_float("lr", 0, 1), {}, "returned 0.* Expected a dict"),
        (lambda trial: trial.suggest_float("lr", 1, 0), {}, "raised ValueError"),
        ({"lr": LR}, {"resources": lambda lr: None}, "resources= needs each task's arguments now"),
        ({"lr": LR}, {"prune": ps.ASHA("result", mode="max")}, "best tasks would be pruned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_leaves_nothing_behind(local, space, options, words):
    with pytest.raises(ps.OptionError, match=words):
        local(train, ps.search(space, 5), **options)
    assert os.listdir() == []


def test_a_search_is_no_list():
    search = ps.search({"lr": LR}, 200, "accuracy", "max")
    assert (len(search), repr(search)) == (200, "<Search of 200 tasks for the highest 'accuracy'>")
    with pytest.raises(ps.OptionError, match="as the whole args_list"):
        list(search)
