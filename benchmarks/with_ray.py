"""The same work in Ray and Ray Tune. Ray starts cold on this machine, and so waits for no scheduler.

It runs in a network of its own that has only loopback, since Ray's servers may listen on every address.
"""

import os
import time
from pathlib import Path

import workloads
from measuring import WORKERS, Figures, keep_to_loopback, scaled, side
from workloads import Work


def isolate() -> None:
    keep_to_loopback()
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # Ray's workers import the workloads.


def run_tasks(work: Work) -> Figures:
    isolate()
    import ray

    start = time.perf_counter()
    ray.init(num_cpus=WORKERS, include_dashboard=False, log_to_driver=False)
    try:
        remote, shared = ray.remote(work.function), [] if work.data is None else [ray.put(work.data)]
        work.check(ray.get([remote.remote(*shared, item) for item in work.items]))
        return {"seconds": time.perf_counter() - start}
    finally:
        ray.shutdown()


@side
def packed_ray() -> Figures:
    return run_tasks(workloads.no_ops())


@side
def uneven_ray() -> Figures:
    return run_tasks(workloads.uneven_sleeps())


@side
def array_ray() -> Figures:
    return run_tasks(workloads.array_reads())


def run(*, reuse_actors: bool) -> Figures:
    isolate()
    import optuna
    import ray
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    def trial(config: dict[str, float]) -> None:
        for _, loss in workloads.training_curve(config["x"]):
            tune.report({"loss": loss})

    start = time.perf_counter()
    ray.init(num_cpus=WORKERS, include_dashboard=False, log_to_driver=False)
    try:
        config = tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=scaled(workloads.TRIALS),
            search_alg=OptunaSearch(sampler=optuna.samplers.TPESampler(constant_liar=True)),
            scheduler=ASHAScheduler(max_t=workloads.STEPS, grace_period=1, reduction_factor=3),
            max_concurrent_trials=WORKERS,
            reuse_actors=reuse_actors,
        )
        storage = tune.RunConfig(storage_path=os.getcwd(), verbose=0)
        results = tune.Tuner(
            trial, param_space={"x": tune.uniform(0, 1)}, tune_config=config, run_config=storage
        ).fit()
        seconds = time.perf_counter() - start
    finally:
        ray.shutdown()
    assert (len(results), results.num_errors) == (config.num_samples, 0)
    return {"seconds": seconds, "steps": sum(result.metrics["training_iteration"] for result in results)}


@side
def tune_fresh_ray() -> Figures:
    return run(reuse_actors=False)


@side
def tune_reused_ray() -> Figures:
    return run(reuse_actors=True)
