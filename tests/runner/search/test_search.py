"""Searches that run: what the tasks choose, what they learn from, and when a search stops."""

import ast
import os
import random
import signal
import statistics
import sysconfig
import time
from pathlib import Path

import optuna
import pytest
from helpers import PATIENCE, gated, has_started, most_at_once, open_gate, run_script, unattended, until
from images import options_for
from scipy.stats import loguniform, uniform

import picklesubmit as ps
from picklesubmit.picklerunner.search import trials
from picklesubmit.picklerunner.search.trials import Outcome, Point, Trial

X = {"x": uniform(0, 1)}
LONE_OR_PACKED = pytest.mark.parametrize("packing", [{}, {"workers": 2}], ids=["lone", "packed"])
# For a Python that lacks our libraries.
LIBRARIES = sysconfig.get_path("purelib")


def what_it_knows():
    """A space whose one keyword tells the state, x and value of each trial that the choice was made from."""

    def space(trial):
        others = trial.study.get_trials(deepcopy=False)[:-1]
        known = [(other.state.name, other.params["x"], other.value) for other in others]
        return {"x": trial.suggest_float("x", 0, 1), "known": known}

    return space


def column(sweep, name="x"):
    return sweep.to_dict()[name]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_later_tasks_come_closer_than_chance_would(local, mode, sign):
    search = ps.search({"x": uniform(0, 1), "y": uniform(0, 1)}, 100, mode=mode, seed=0)
    sweep = local(lambda x, y: sign * (abs(x - 0.2) + abs(y - 0.7)), search, workers=1)
    distances = [abs(value) for value in sweep.results(PATIENCE)]
    # At random, the median distance is 0.6.
    assert statistics.median(distances[50:]) < 0.25
    assert abs(sweep.best().result()) == min(distances)


@LONE_OR_PACKED
def test_each_task_is_called_with_what_it_chose(submit, packing):
    space = {"lr": loguniform(1e-4, 1), "depth": range(2, 9, 3), "layers": [(8,), (8, 8)], "name": "fixed"}
    sweep = submit(
        lambda **given: {"loss": given["lr"], "given": given}, ps.search(space, 4, "loss"), **packing
    )
    given = [result["given"] for result in sweep.results(PATIENCE)]
    assert [(task.args, task.kwargs) for task in ps.load(sweep.folder)] == [((), kwargs) for kwargs in given]
    assert len({kwargs["lr"] for kwargs in given}) == 4
    for kwargs in given:
        assert (1e-4 <= kwargs["lr"] <= 1, kwargs["depth"] in (2, 5, 8)) == (True, True)
        assert (kwargs["layers"] in space["layers"], kwargs["name"]) == (True, "fixed")
    assert column(sweep, "layers") == [kwargs["layers"] for kwargs in given]
    assert sweep[3].debug() == sweep[3].result()


def test_a_seed_gives_the_same_choices_in_a_dry_run_and_packed(local):
    def choices(options, **search):
        return local(lambda x: x, ps.search(X, 12, **search), **options).results(PATIENCE)

    packed, sampler = {"workers": 1}, optuna.samplers.RandomSampler(seed=3)
    assert choices({"dry_run": True}, seed=1) == choices(packed, seed=1) != choices(packed, seed=2)
    assert choices(packed) != choices(packed)
    assert len({*(seeded := choices(packed, sampler=sampler))}) == 12
    assert seeded == choices(packed, sampler=sampler)


@pytest.mark.parametrize("packing", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_a_choice_knows_how_each_earlier_task_ended(local, packing):
    def task(x, known):
        context = ps.context()
        if context.id == 1:
            raise ValueError
        context.report(1, loss=[1, 0, 5, 0.5, 0][context.id])
        if not context.pruned:
            context.report(2, loss=[0.25, 0, 0, float("nan"), 0][context.id])

    search = ps.search(what_it_knows(), 5, "loss")
    sweep = local(task, search, prune=ps.ASHA("loss"), dry_run=True, **packing).wait(PATIENCE)
    states, values = ["COMPLETE", "FAIL", "PRUNED", "FAIL"], [0.25, None, None, None]
    assert sweep[4].kwargs["known"] == list(zip(states, column(sweep), values, strict=False))
    assert [trial.state.name for trial in sweep.to_optuna().trials] == [*states, "COMPLETE"]


def test_a_choice_knows_of_running_tasks_and_is_empty_until_it_is_made(slurm):
    search = ps.search(what_it_knows(), 3)
    sweep = ps.submit_array(lambda x, known: gated(ps.context().id), search, hold=True, array_parallelism=3)
    assert [task.kwargs for task in sweep] == [{}] * 3
    with pytest.raises(ps.OptionError, match="has not chosen its arguments"):
        sweep[0].debug()
    for task in sweep[:2]:
        slurm.run("scontrol", "release", task.job_id)
        has_started(task.id)
    assert until(lambda: sweep[1].kwargs)["known"] == [("RUNNING", sweep[0].kwargs["x"], None)]
    assert [trial.state.name for trial in sweep.to_optuna().trials] == ["RUNNING", "RUNNING", "WAITING"]


@pytest.mark.parametrize(
    ("metric", "value"),
    [("loss", 1), ("metric.loss", 2), ("result.loss", 1), ("val.acc", 3), ("only/reported", 4)],
)
def test_the_metric_is_the_column_that_best_takes(local, metric, value):
    def task(x, known):
        ps.context().report(5, loss=2, **{"only/reported": 4})
        ps.context().report(1, loss=9, **{"only/reported": 9})
        return {"loss": 1, "val": {"acc": 3}}

    sweep = local(task, ps.search(what_it_knows(), 2, metric), workers=1).wait(PATIENCE)
    assert (sweep[1].kwargs["known"][0][2], sweep.to_optuna().best_value) == (value, value)


@LONE_OR_PACKED
def test_every_later_start_keeps_the_choice(submit, packing):
    def space(trial):
        return {"x": trial.suggest_float("x", 0, 1), "draw": random.SystemRandom().random()}

    def task(x, draw):
        context = ps.context()
        with open(f"calls-{context.id}", "a") as file:
            print(x, draw, file=file)
        if context.attempt == 0:
            context.report(loss=x)
            context.requeue()
        if context.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if context.attempt == 2:
            raise ValueError
        return x

    sweep = submit(task, ps.search(space, 2), retries=1, max_requeues=2, **packing)
    before = [task.kwargs for task in sweep.wait(PATIENCE)]
    assert (sweep.status(), [task.kwargs for task in sweep.retry(task)]) == ({"failed": 2}, before)
    assert sweep.results(PATIENCE) == [kwargs["x"] for kwargs in before]
    for number, kwargs in enumerate(before):
        assert Path(f"calls-{number}").read_text() == "{x} {draw}\n".format(**kwargs) * 4


def test_a_metric_that_was_reported_before_a_requeue_counts(local):
    def task(x, known):
        if not ps.context().attempt:
            ps.context().report(loss=x)
            ps.context().requeue()

    sweep = local(task, ps.search(what_it_knows(), 1, "loss"), name="s", max_requeues=1).wait(PATIENCE)
    (added,) = sweep.extend(task, ps.search(what_it_knows(), 1, "loss"))
    added.result(PATIENCE)
    assert added.kwargs["known"] == [("COMPLETE", *[sweep[0].kwargs["x"]] * 2)]


def test_a_retry_with_a_mended_class_keeps_the_point_and_gets_todays_class():
    source = """
        import sys, picklesubmit as ps
        class Model:
            factor = FACTOR
        def space(trial):
            return {"model": trial.suggest_categorical("model", [Model]), "x": trial.suggest_float("x", 1, 2)}
        def task(model, x):
            return x / model.factor
        for name, chosen in {"function": space, "dict": {"model": [Model], "x": range(10**6)}}.items():
            if Model.factor:
                before = (sweep := ps.load(name))[0].kwargs["x"]
                print(sweep.retry(task).results() == [before / 2], sweep[0].kwargs["model"].factor)
            else:
                ps.submit_array(task, ps.search(chosen, 1), name=name, backend="local").wait()
    """
    run_script(source.replace("FACTOR", "0"))
    assert run_script(source.replace("FACTOR", "2")).split() == ["True", "2"] * 2


def test_all_ranks_get_one_choice(slurm):
    sweep = ps.submit_array(lambda x: x, ps.search(X, 2), ntasks=2)
    assert [task.rank_results(PATIENCE) for task in sweep] == [[x, x] for x in column(sweep)]


def test_a_trials_number_is_its_tasks_id(local):
    search = ps.search(lambda trial: {"x": trial.suggest_float("x", 0, 1), "seed": trial.number}, 8)
    assert local(lambda x, seed: seed, search, workers=2).results(PATIENCE) == list(range(8))


def test_a_large_fixed_value_is_stored_once(local):
    space = {**X, "data": [os.urandom(1 << 20)]}
    sweep = local(lambda x, data: len(data), ps.search(space, 20), workers=1)
    assert sweep.results(PATIENCE) == [1 << 20] * 20
    stored = (path for path in sweep.folder.rglob("*.rec") if path.name != "code.rec")
    assert sum(path.stat().st_size for path in stored) < 3 << 19


def test_a_sampler_gets_back_what_it_noted_on_other_tasks_trials(local):
    class Counting(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            count = max((other.system_attrs.get("count", 0) for other in study.trials), default=0) + 1
            study._storage.set_trial_system_attr(trial._trial_id, "count", count)
            return count

    search = ps.search({"x": range(100)}, 3, sampler=Counting())
    assert local(lambda x: x, search, dry_run=True).results(PATIENCE) == [1, 2, 3]


def test_a_resume_goes_on_and_a_smaller_n_hides_what_is_left_out(local, capsys):
    def resumed(n, **search):
        sweep = local(task, ps.search(space, n, **search), name="s", resume=True, workers=1)
        return sweep.wait(PATIENCE)

    def task(x, known):
        return x

    space = what_it_knows()
    first = column(resumed(3, seed=0))
    second = resumed(5, seed=0, sampler=optuna.samplers.RandomSampler())
    assert "kept 3 tasks, submitted 2" in capsys.readouterr().err
    assert (column(second)[:3], len(set(column(second))), column(second, "attempts")) == (first, 5, [1] * 5)
    assert second[3].kwargs["known"] == [("COMPLETE", x, x) for x in first]
    (added,) = resumed(1).extend(task, ps.search(space, 1))
    assert (added.result(PATIENCE), added.kwargs["known"]) == (
        added.kwargs["x"],
        [("COMPLETE", *first[:1] * 2)],
    )
    other = resumed(1, mode="max")
    assert (other[0].kwargs["known"], other.to_optuna().direction.name) == ([], "MAXIMIZE")


@pytest.mark.parametrize("as_function", [False, True])
def test_a_resume_in_a_new_process_learns_in_a_space_of_any_objects(as_function):
    source = f"""
        import functools, os, sys, optuna, scipy.stats, picklesubmit as ps
        class Counting(optuna.samplers.RandomSampler):
            def sample_independent(self, study, trial, name, distribution):
                if name == "known":
                    return len(study.trials) - 1
                return super().sample_independent(study, trial, name, distribution)
        class Odd:
            def __init__(self, number): self.number = number
            def __repr__(self): return f"Odd in {{os.getpid()}}"
        odd, groups = [Odd(1), Odd(2)], [{{"a", "b", "c"}}, {{"d"}}]
        def function(trial):
            picks = {{"odd": odd, "group": groups}}
            picks = {{name: trial.suggest_categorical(name, values) for name, values in picks.items()}}
            return picks | {{"known": trial.suggest_int("known", 0, 99)}}
        plain = {{"known": range(100), "odd": set(odd), "group": groups, "f": [functools.partial(abs), abs]}}
        search = ps.search(function if {as_function} else plain, int(sys.argv[1]), sampler=Counting())
        sweep = ps.submit_array(lambda known, **_: known, search, name="s", resume=True, dry_run=True)
        print([task.id for task in sweep] == sweep.results(), len(sweep))
    """
    assert [run_script(source, n).strip() for n in ("2", "3")] == ["True 2", "True 3"]


EDITED_SPACE = """
    import sys, picklesubmit as ps
    def space(trial):
        return {SPACE}
    def task(x, **others):
        assert x > 9
        return x
    if sys.argv[1:] == ["retry"]:
        sweep = ps.load("s").retry(task)
    else:
        sweep = ps.submit_array(task, ps.search(space, 2), name="s", resume=True, backend="local", workers=1)
    print([task.kwargs for task in sweep.wait()], dict(sweep.status()), sep="\\n")
"""


@pytest.mark.parametrize("how", ["retry", "resume"])
def test_a_failed_task_gets_its_keywords_from_the_edited_space_function(how):
    def keywords(low, kinds, epochs, *arguments):
        space = f'"x": trial.suggest_float("x", {low}, {low + 1}), "epochs": {epochs}, '
        space += f'"kind": trial.suggest_categorical("kind", {kinds})'
        source = EDITED_SPACE.replace("SPACE", space)
        chosen, status = map(ast.literal_eval, run_script(source, *arguments).splitlines())
        assert status == {"done" if low > 9 else "failed": 2}
        return chosen

    first = keywords(0, ["a"], 1)
    assert keywords(0, ["a"], 2, how) == [kwargs | {"epochs": 2} for kwargs in first]
    assert [5 <= kwargs["x"] <= 6 for kwargs in keywords(5, ["a"], 2, how)] == [True, True]
    assert [kwargs["kind"] for kwargs in keywords(10, ["b"], 2, how)] == ["b", "b"]


def test_two_spaces_in_one_sweep_learn_apart_and_another_goal_is_refused(local):
    def space_of(kinds):
        def space(trial):
            return {"kind": trial.suggest_categorical("kind", kinds), "known": len(trial.study.trials) - 1}

        return space

    def task(kind, known):
        return known

    sweep = local(task, ps.search(space_of(["a", "b"]), 2), workers=1).wait(PATIENCE)
    sweep.extend(task, ps.search(space_of(["c"]), 2))
    assert sweep.results(PATIENCE) == [0, 1, 0, 1]
    with pytest.raises(ps.OptionError, match="searches with metric='result' and mode='min'"):
        sweep.extend(task, ps.search(space_of(["c"]), 2, mode="max"))
    assert len(sweep) == 4


def test_a_result_that_no_longer_holds_teaches_nothing(local):
    def task(x, known):
        return float(Path("data.txt").read_text())

    for text in ("1", "22"):
        Path("data.txt").write_text(text)
        sweep = local(task, ps.search(what_it_knows(), 2), name="s", resume=True, workers=1).wait(PATIENCE)
    assert sweep[1].kwargs["known"] == [("COMPLETE", sweep[0].kwargs["x"], 22)]


def test_a_retried_tasks_new_value_replaces_its_old_one_in_a_study_that_is_kept(local):
    def task(x, known):
        if ps.context().id == 1:
            gated(1)
        return ps.context().attempt

    sweep = local(task, ps.search(what_it_knows(), 3), workers=1)
    has_started(1)
    until(sweep[0].done)
    assert sweep.retry(only=0)[0].result(PATIENCE) == 1
    open_gate()
    assert [value for _, _, value in sweep.wait(PATIENCE)[2].kwargs["known"]] == [0, 1]


def test_a_tenth_of_the_tasks_run_at_once_and_a_later_list_has_no_limit(slurm, capsys):
    def task(x):
        began = time.time()
        time.sleep(1)
        return {"x": x, "ran": (began, time.time())}

    sweep = ps.submit_array(task, ps.search(X, 6, "x"))
    assert "at most 2 tasks of the search 'task' run at once" in capsys.readouterr().err
    assert most_at_once([result["ran"] for result in sweep.results(PATIENCE)]) <= 2
    sweep.extend(task, [0.5] * 3, hold=True)
    assert "--array=6-8\n" in sweep.script
    assert "--array=0-199%20\n" in ps.plan(task, ps.search(X, 200)).script
    assert "--array=0-199%50\n" in ps.plan(task, ps.search(X, 200), array_parallelism=50).script
    assert "%" not in ps.plan(task, ps.search(X, 200), workers=30).script.partition("--array=")[2].split()[0]
    assert capsys.readouterr().err.count("at once") == 0


@LONE_OR_PACKED
def test_a_metric_that_no_task_gives_stops_the_search(submit, packing):
    def task(x):
        ps.context().report(accuracy=x)
        time.sleep(0.05)
        return {"loss": x}

    options = packing or {"array_parallelism": 2}
    why = "no task gives its metric 'los': the last one gave only 'accuracy', 'loss'"
    with pytest.warns(ps.PickleSubmitWarning, match=f"has stopped, because {why}") as warnings:
        sweep = submit(task, ps.search(X, 40, "los"), **options).wait(PATIENCE)
    assert (len(warnings), 5 <= sweep.status()["done"] <= 12, len(sweep.failures())) == (1, True, 1)
    assert sweep[0].result() == {"loss": sweep[0].kwargs["x"]}
    with pytest.raises(ps.TaskCancelled, match=f"(?s){why}.*Correct metric="):
        sweep.results()
    assert sweep.retry(lambda x: {"los": x}, workers=2).wait(PATIENCE).status() == {"done": 40}


@pytest.mark.parametrize("value", [None, float("nan")])
def test_a_short_search_without_its_metric_says_so(local, value):
    with pytest.warns(
        ps.PickleSubmitWarning, match="learnt nothing, because no task gave its metric 'result'"
    ):
        local(lambda x: value, ps.search(X, 2), dry_run=True).wait(PATIENCE)


@pytest.mark.parametrize(
    ("outcomes", "is_missing"),
    [
        ("N" * 4, False),
        ("N" * 5 + "R", True),
        ("FFPNNNNN", True),
        ("R" + "N" * 49, False),
        ("R" + "N" * 50, True),
        ("N" * 60 + "C", False),
    ],
)
def test_quick_returns_do_not_stop_a_search_whose_first_real_task_still_runs(outcomes, is_missing):
    kinds = {outcome.name[0]: outcome for outcome in Outcome}
    found = [
        Trial(task, 0, 0, task, Point({}, {}, {}), kinds[letter], 1 if letter == "C" else None)
        for task, letter in enumerate(outcomes)
    ]
    assert (trials.metric_is_missing(found[::-1], 0), trials.metric_is_missing(found, 1)) == (
        is_missing,
        False,
    )


@LONE_OR_PACKED
def test_over_ssh_nodes_without_optuna_stop_the_search_until_it_is_there(ssh, packing):
    with pytest.warns(ps.PickleSubmitWarning, match="cannot import Optuna.*pip install optuna") as warnings:
        sweep = ps.submit_array(lambda x: x, ps.search(X, 12), **ssh.options, **packing).wait(PATIENCE)
    assert (len(warnings), sweep.status()["failed"] <= 2, sweep.status()["cancelled"] >= 10) == (
        1,
        True,
        True,
    )
    assert {group.type for group in sweep.failures()} == {"SetupFailed", "TaskCancelled"}
    values = sweep.retry(environment={"PYTHONPATH": LIBRARIES}, workers=2).results(PATIENCE)
    assert (values, len(set(values))) == ([task.kwargs["x"] for task in sweep], 12)


def test_a_fed_search_learns_on_a_lagging_folder_with_no_client(custom_slurm):
    slurm = custom_slurm(lag=30)
    sweep = ps.submit_array(lambda x, known: x, ps.search(what_it_knows(), 6), max_queued=2)
    until(lambda: not slurm.live_jobs(), timeout=240)
    sweep = ps.load(sweep.folder)
    assert sweep.results(PATIENCE) == column(sweep)
    assert sum(state == "COMPLETE" for state, _, _ in sweep[5].kwargs["known"]) >= 3


@LONE_OR_PACKED
def test_a_task_that_gets_more_memory_keeps_its_choice(slurm, packing):
    def task(x):
        with open("calls", "a") as file:
            print(x, file=file)
        if os.environ["SLURM_MEM_PER_NODE"] == "150":
            hog = b"x" * (220 << 20)
            time.sleep(100)
            return len(hog)
        return x

    sweep = ps.submit_array(task, ps.search(X, 1), mem="150M", max_mem="600M", **packing)
    (x,), _ = unattended(slurm, sweep)
    assert Path("calls").read_text() == f"{x}\n" * 2


@pytest.mark.install
def test_a_search_runs_in_a_container(local, tmp_path_factory):
    options = options_for("apptainer", tmp_path_factory.mktemp("image"))
    options["container_mounts"].append(f"{LIBRARIES}:ro")
    search = ps.search(what_it_knows(), 2)
    sweep = local(lambda x, known: x, search, environment={"PYTHONPATH": LIBRARIES}, dry_run=True, **options)
    first, _ = sweep.results(PATIENCE)
    assert sweep[1].kwargs["known"] == [("COMPLETE", first, first)]


def test_a_folder_of_trials_that_cannot_be_used_only_makes_choices_less_informed(local):
    def task(x):
        return x

    sweep = local(task, [])
    (sweep.folder / "trials").touch()
    sweep.extend(task, ps.search(X, 12), workers=2)
    assert len(set(sweep.results(PATIENCE))) == 12
