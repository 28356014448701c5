"""A search beside a live Optuna study and beside chance: how good its choices are, and what they cost."""

import itertools
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import objectives
import training
import workloads
from measuring import WORKERS, Figures, scaled, side, timed
from objectives import Objective

import picklesubmit as ps

SEEDS = 10
TIME_IMPORT = "import time; t = time.process_time(); import optuna; print(time.process_time() - t)"

Function = Callable[..., float]
# By keyword, an Optuna distribution.
Space = dict[str, Any]


def as_task(objective: Objective, mean_seconds: float) -> tuple[Function, Space]:
    """The trials take time, so that eight are under way at once on either side."""
    from optuna.distributions import FloatDistribution

    def task(**point: float) -> float:
        time.sleep(mean_seconds * random.uniform(0.5, 1.5))
        return objective.function(*point.values())

    return task, {f"x{place}": FloatDistribution(*bounds) for place, bounds in enumerate(objective.bounds)}


def live_study(function: Function, space: Space, n: int, sampler: Any) -> tuple[float, list[float]]:
    """Returns the best value, and the CPU seconds of each trial's ``ask``."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=sampler)

    def run_trial(_: int) -> float:
        began = time.thread_time()
        trial = study.ask(space)
        seconds = time.thread_time() - began
        study.tell(trial, function(**trial.params))
        return seconds

    with ThreadPoolExecutor(WORKERS) as threads:
        seconds = list(threads.map(run_trial, range(n)))
    return study.best_value, seconds


def tpe(seed: int) -> Any:
    import optuna

    return optuna.samplers.TPESampler(constant_liar=True, seed=seed)


def search_without_client(function: Function, space: Space, n: int, seed: int, metric: str) -> float:
    """The process that submits is killed, and nobody opens the sweep before its jobs have left the queue."""

    def submit_and_die() -> None:
        ps.submit_array(function, ps.search(space, n, metric, seed=seed), name=f"s{seed}", workers=WORKERS)
        os.kill(os.getpid(), signal.SIGKILL)

    client = multiprocessing.get_context("fork").Process(target=submit_and_die)
    client.start()
    client.join()
    while subprocess.check_output(["squeue", "--noheader"]):
        time.sleep(0.5)
    sweep = ps.load(f"s{seed}")
    assert sweep.status() == {"done": n}
    return sweep.to_dict()[metric][sweep.best().index]


def regrets(ours: list[float], live: list[float], chance: list[float], lowest: float = 0) -> Figures:
    by_side = {"ours": ours, "live": live, "random": chance}
    figures = {f"regret, {name}": statistics.median(values) - lowest for name, values in by_side.items()}
    return figures | {"ours over live": figures["regret, ours"] / figures["regret, live"], "lowest": lowest}


def quality(objective: Objective) -> Figures:
    from optuna.samplers import RandomSampler

    (task, space), n, seeds = as_task(objective, 0.25), 100, range(scaled(SEEDS))
    return regrets(
        [search_without_client(task, space, n, seed, "result") for seed in seeds],
        [live_study(task, space, n, tpe(seed))[0] for seed in seeds],
        [live_study(as_task(objective, 0)[0], space, n, RandomSampler(seed))[0] for seed in seeds],
    )


@side
def quality_ackley() -> Figures:
    return quality(objectives.ACKLEY)


@side
def quality_branin() -> Figures:
    return quality(objectives.BRANIN)


@side
def quality_hartmann() -> Figures:
    return quality(objectives.HARTMANN)


_tutorial: dict[str, Any] = {}


def _last_loss(keywords: dict[str, Any]) -> float:
    """Runs the tutorial's ``train`` outside a sweep, with a context that keeps what it reports."""
    losses = []
    ps.Context.report = lambda self, step, loss, accuracy: losses.append(loss)
    _tutorial["train"](**keywords)
    return losses[-1]


@side
def quality_digits() -> Figures:
    """The model's lowest loss is not known, so the regret counts from the lowest that any run has found."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution
    from optuna.samplers import RandomSampler
    from threadpoolctl import threadpool_limits

    _tutorial.update(training.tutorial_names())
    space = {
        name: CategoricalDistribution(axis)
        if isinstance(axis, list)
        else FloatDistribution(*axis.support(), log=True)
        for name, axis in _tutorial["space"].items()
    }
    n, seeds = 40, range(scaled(SEEDS))
    ours = [search_without_client(_tutorial["train"], space, n, seed, "loss") for seed in seeds]
    threadpool_limits(1)  # As in a task with one CPU.
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()  # The processes are forked before there are threads.

        def train(**keywords: Any) -> float:
            return pool.submit(_last_loss, keywords).result()

        live = [live_study(train, space, n, tpe(seed))[0] for seed in seeds]
        chance = [live_study(train, space, n, RandomSampler(seed))[0] for seed in seeds]
    return regrets(ours, live, chance, min(*ours, *live, *chance))


def choosing(trials: int) -> Figures:
    """All in CPU time. A packed choice is what a process does between two calls, beyond what a list needs."""
    task, space = as_task(objectives.HARTMANN, 0.2)
    last = max(WORKERS * 4, trials // 10)

    def timed_task(**point: float) -> dict[str, float]:
        began, clock = time.process_time(), time.time()
        return {
            "value": task(**point),
            "pid": os.getpid(),
            "clock": clock,
            "began": began,
            "ended": time.process_time(),
        }

    def searched(n: int, **options: Any) -> list[dict[str, float]]:
        search = ps.search(space, n, "value", seed=0)
        return ps.submit_array(timed_task, search, name="choosing", resume=True, **options).results(
            progress=False
        )

    def gap(results: list[dict[str, float]]) -> float:
        in_order = sorted(results, key=lambda result: result["clock"])
        return statistics.median(
            later["began"] - earlier["ended"]
            for pid in {result["pid"] for result in in_order}
            for earlier, later in itertools.pairwise(result for result in in_order if result["pid"] == pid)
            if later["clock"] >= in_order[-last]["clock"]
        )

    listed = ps.submit_array(timed_task, [dict.fromkeys(space, 0.5)] * 2 * last, workers=WORKERS)
    plain_gap = gap(listed.results(progress=False))
    packed = gap(searched(trials, workers=WORKERS)) - plain_gap
    lone = searched(trials + 5, array_parallelism=1)[trials:]
    plain = ps.submit_array(timed_task, [dict.fromkeys(space, 0.5)] * 5, array_parallelism=1)
    starts = [
        statistics.median(result["began"] for result in results)
        for results in (lone, plain.results(progress=False))
    ]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # As in a task with one CPU.
    imports = [
        float(subprocess.check_output([sys.executable, "-c", TIME_IMPORT], env=one_thread)) for _ in range(5)
    ]
    added, imported = starts[0] - starts[1], statistics.median(imports)
    asked = statistics.median(live_study(task, space, trials, tpe(0))[1][-last:])
    return {
        "packed milliseconds": 1000 * packed,
        "milliseconds between the calls of a list": 1000 * plain_gap,
        "live milliseconds": 1000 * asked,
        "packed over live": packed / asked,
        "seconds added to a lone task": added,
        "seconds to import Optuna": imported,
        "added over import": added / imported,
    }


@side
def choosing_100() -> Figures:
    return choosing(scaled(100))


@side
def choosing_1000() -> Figures:
    return choosing(scaled(1000))


def tune(*, fresh_process: bool) -> Figures:
    """The same trials as in with_ray.py."""
    from optuna.distributions import FloatDistribution

    def trial(x: float) -> None:
        context = ps.context()
        for step, loss in workloads.training_curve(x):
            context.report(step, loss=loss)
            if context.pruned:
                break

    def run() -> None:
        search = ps.search({"x": FloatDistribution(0, 1)}, scaled(workloads.TRIALS), "loss")
        options = {"workers": WORKERS, "prune": ps.ASHA("loss"), "fresh_process": fresh_process}
        assert ps.submit_array(trial, search, **options).wait(progress=False).status() == {
            "done": len(search)
        }

    figures = timed(run)
    return figures | {"steps": sum(ps.load("trial").to_dict()["step"])}


@side
def tune_fresh_ours() -> Figures:
    return tune(fresh_process=True)


@side
def tune_reused_ours() -> Figures:
    return tune(fresh_process=False)
