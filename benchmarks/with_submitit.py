"""The same work in submitit."""

import workloads
from measuring import Figures, on_disk, side, timed
from workloads import Work


def run(work: Work, cluster: str) -> Figures:
    import submitit

    executor = submitit.AutoExecutor("submitit", cluster=cluster)
    return timed(lambda: work.check([job.result() for job in executor.map_array(work.function, work.items)]))


@side
def elements_submitit() -> Figures:
    return run(workloads.no_ops(100), "slurm")


@side
def local_submitit() -> Figures:
    return run(workloads.no_ops(50), "local")


@side
def shared_submitit() -> Figures:
    import numpy
    import submitit

    data = numpy.random.default_rng(0).random(2_500_000)
    executor = submitit.AutoExecutor("submitit", cluster="slurm")
    executor.update_parameters(slurm_additional_parameters={"hold": True})
    return timed(lambda: executor.map_array(lambda array, i: array[i], [data] * 200, range(200))) | on_disk()
