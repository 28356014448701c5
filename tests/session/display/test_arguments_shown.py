"""Tasks beside their arguments: ``top``, the short table, ``plot(by=)``, ``to_optuna`` and their commands."""

import dataclasses
import json
import os
import re
import tracemalloc
from pathlib import Path

import matplotlib
import optuna
import pytest
from helpers import PATIENCE, cli, until
from matplotlib import pyplot
from scipy.stats import loguniform, uniform

import picklesubmit as ps

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def grid(local):
    """Task 5 is best but fails, so task 4 wins."""

    def train(lr, act, seed):
        ps.context().report(loss=(loss := 1 / lr + (act is None)))
        if (lr, act) == (100, "<b>relu"):
            raise ValueError
        return {"score": -loss}

    items = ps.grid(lr=[0.25, 0.5, 100], act=[None, "<b>relu"], seed=7)
    return local(train, items, workers=1, name="grid").wait(PATIENCE)


@pytest.fixture
def search(local):
    space = {"lr": loguniform(1e-6, 1), "drop": uniform(0, 1), "layers": [(8,), (8, 8)], "seed": 7}
    items = ps.search(space, 30, "score", "max", optuna.samplers.RandomSampler(), seed=0)
    return local(lambda lr, **_: {"score": lr}, items, workers=1, name="search").wait(PATIENCE)


def table_in(html):
    return [re.findall(r"<t[hd] [^>]*>(.*?)</t", row) for row in re.findall("<tr>(.*?)</tr>", html)]


def test_top_ranks_as_best_does(grid):
    assert [task.index for task in grid.top(3, "loss", "min")] == [4, 3, 2]
    assert [task.index for task in grid.top(99, "score", mode="max")] == [4, 3, 2, 1, 0]
    for arguments, words in [
        ((3,), "name the metric"),
        ((3, "loss"), "mode='min'"),
        ((0,), "k=0"),
        (("loss",), "k="),
    ]:
        with pytest.raises(ps.OptionError, match=words):
            grid.top(*arguments)


def test_a_search_knows_what_is_best_and_shows_it_with_its_arguments(search):
    rates = search.to_dict()["lr"]
    order = sorted(range(30), key=rates.__getitem__, reverse=True)
    assert ([task.index for task in search.top(4)], search.best().index) == (order[:4], order[0])
    headings, *rows = table_in(search._repr_html_())
    assert (headings, [int(row[0]) for row in rows]) == (
        ["task", "state", "lr", "drop", "layers", "score"],
        order[:10],
    )
    best = search.best().kwargs
    cells = [f"{best['lr']:.4g}", f"{best['drop']:.4g}", str(best["layers"]), f"{best['lr']:.4g}"]
    assert rows[0] == [str(order[0]), "done", *cells]
    assert re.search(" +".join(map(re.escape, rows[0])), cli("status", "search"))


def test_a_grid_shows_the_arguments_that_vary_as_text(grid):
    headings, *rows = table_in(grid._repr_html_())
    assert headings == ["task", "state", "lr", "act", "step", "loss"]
    assert rows[:2] == [
        ["0", "done", "0.25", "None", "1", "5"],
        ["1", "done", "0.25", "&lt;b&gt;relu", "1", "4"],
    ]


def test_watch_names_the_best_task_outside_a_notebook(grid, capsys):
    capsys.readouterr()
    grid.watch("loss", "min")
    assert "; best loss 1.01 in task 4 (lr=100, act=None)" in until(lambda: capsys.readouterr().err)


def test_the_short_table_loads_no_data_set_and_no_pickle_of_another_user(local):
    @dataclasses.dataclass
    class Config:
        rate: float

    def train(config, data):
        ps.context().report(loss=config.rate)

    data = os.urandom(20 << 20)
    sweep = local(train, [(Config(rate), data) for rate in (0.5, 0.25)], workers=1).wait(PATIENCE)
    tracemalloc.start()
    try:
        headings, *rows = table_in(sweep._repr_html_())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (headings[2], [row[2] for row in rows], peak < 5 << 20) == ("rate", ["0.5", "0.25"], True)
    sweep.folder.chmod(0o777)
    assert table_in(ps.sweeps()[0]._repr_html_())[0] == ["task", "state", "step", "loss"]


def points_of(axes):
    return {marks.get_label(): marks.get_offsets().tolist() for marks in axes.collections}


def test_each_argument_gets_the_axis_that_suits_it(search):
    lr, drop, layers = search.plot(by=["lr", "drop", "layers"]).axes
    assert [axes.get_xscale() for axes in (lr, drop, layers)] == ["log", "linear", "linear"]
    assert ([label.get_text() for label in layers.get_xticklabels()], lr.get_yscale()) == (
        ["(8, 8)", "(8,)"],
        "log",
    )
    rates, best = search.to_dict()["lr"], search.best()
    assert points_of(lr) == {"done": [[r, r] for r in rates], f"best: task {best.index}": [[max(rates)] * 2]}
    assert points_of(search.plot("score").axes[0])["done"] == [list(point) for point in enumerate(rates)]


def test_a_grid_is_plotted_by_its_values_without_the_failed_tasks(grid):
    (axes,) = grid.plot("loss", by="lr").axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0.25", "0.5", "100"]
    assert [(round(x), y) for x, y in points_of(axes)["done"]] == [(0, 5), (0, 4), (1, 3), (1, 2), (2, 1.01)]
    for by, words in [("rate", "one of: lr, act, seed"), ([], "by=\\[\\]"), (3, "by=3")]:
        with pytest.raises(ps.OptionError, match=words):
            grid.plot("loss", by=by)


def test_a_grid_becomes_a_study(grid):
    study = grid.to_optuna("loss")
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 5 + ["FAIL"]
    best = study.best_trial
    assert (best.number, best.value, best.params) == (4, 1.01, {"lr": 100, "act": None})
    assert (best.intermediate_values, best.duration.total_seconds() >= 0) == ({1: 1.01}, True)
    assert grid.to_optuna("score", "max").best_trial.number == 4
    with pytest.raises(ps.OptionError, match="a number named 'result'. There are: loss, score"):
        grid.to_optuna()


def test_optunas_own_tools_take_a_searchs_study(search):
    study = search.to_optuna()
    assert (study.best_trial.number, study.best_value) == (search.best().index, search.best().kwargs["lr"])
    assert study.best_trial.distributions["lr"] == optuna.distributions.FloatDistribution(1e-6, 1, log=True)
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=8, seed=0)
    assert next(iter(optuna.importance.get_param_importances(study, evaluator=evaluator))) == "lr"


def test_tasks_that_are_added_to_a_search_rank_with_the_others(search):
    search.extend(lambda lr, **_: {"score": 5}, [{"lr": 0.5, "drop": 2.0, "layers": (8, 8), "seed": 7}])
    study = search.wait(PATIENCE).to_optuna()
    assert (search.best().index, table_in(search._repr_html_())[1][0], study.best_trial.number) == (
        30,
        "30",
        30,
    )
    assert study.best_params == {"lr": 0.5, "drop": 2.0, "layers": "(8, 8)"}
    assert all(trial.distributions == study.best_trial.distributions for trial in study.trials)
    assert study.best_trial.distributions["lr"] == optuna.distributions.FloatDistribution(1e-6, 1, log=True)


def test_a_search_ranks_tasks_that_return_its_metric_with_those_that_only_report_it(local):
    def task(x):
        ps.context().report(loss=[9, 2, 0][ps.context().id])
        return [{"loss": 1}, None, {"loss": 3}][ps.context().id]

    sweep = local(task, ps.search({"x": uniform(0, 1)}, 3, "loss"), workers=1).wait(PATIENCE)
    assert [task.index for task in sweep.top(3)] == [0, 1, 2]
    assert [trial.value for trial in sweep.to_optuna().trials] == [1, 2, 3]


def test_best_says_that_the_tasks_have_failed(local):
    sweep = local(lambda x: x / 0, ps.search({"x": uniform(0, 1)}, 1)).wait(PATIENCE)
    with pytest.raises(ps.OptionError, match=r"some have failed .* see sweep.failures\(\)"):
        sweep.best()


@pytest.mark.parametrize("is_search", [False, True])
def test_objects_that_share_a_text_are_told_apart(local, is_search):
    space = {"act": [lambda: 0, lambda: 1], "seed": range(4)}
    sampler = optuna.samplers.RandomSampler()
    items = ps.search(space, 8, sampler=sampler, seed=0) if is_search else ps.grid(**space)
    sweep = local(lambda act, seed: act(), items, workers=1, name="s")
    labels = [f"<lambda> #{value}" for value in sweep.results(PATIENCE)]
    assert [trial.params["act"] for trial in sweep.to_optuna().trials] == labels
    assert re.findall(r"<lambda> #\d", cli("tasks", "s")) == labels
    ticks = sweep.plot("result", by="act").axes[0].get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["<lambda> #0", "<lambda> #1"]


def test_the_tasks_command_lists_and_filters(grid):
    assert [line.split() for line in cli("tasks", "grid", "--state", "failed").splitlines()] == [
        ["task", "state", "lr", "act", "step", "loss"],
        ["5", "failed", "100", "<b>relu", "1", "0.01"],
    ]
    listed = json.loads(cli("tasks", "grid", "--json"))
    arguments = {"lr": 0.25, "act": None, "seed": 7}
    assert len(listed) == 6
    assert listed[0] == {
        "task": 0,
        "state": "done",
        "pruned": False,
        "arguments": arguments,
        "metrics": {"loss": 5},
    }
    assert cli("tasks", "grid", "--state", "pending", status=1) == "No task is pending.\n"


def test_the_plot_command_writes_a_picture_and_overwrites_none_unasked(grid):
    first, second = (json.loads(cli("plot", "grid", "loss", "--json"))["path"] for _ in range(2))
    assert (first != second, Path(first).read_bytes()[:4]) == (True, b"\x89PNG")
    cli("plot", "grid", "score", "--by", "lr", "--by", "act", "--mode", "max", "-o", "by.svg")
    assert "best: task 4" in Path("by.svg").read_text()
    assert "ends in one of" in cli("plot", "grid", "-o", "by.doc", status=2)
