"""Code that was written for submitit, with the real package."""

import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import submitit
from helpers import PATIENCE, REPOSITORY

import picklesubmit as ps


@pytest.mark.parametrize("where", ["slurm", "dry run"])
def test_the_environments_give_true_answers(request, monkeypatch, where):
    def task():
        import submitit

        port = int(os.environ["MASTER_PORT"])
        job, torch = submitit.JobEnvironment(), submitit.helpers.TorchDistributedEnvironment().export()
        print("to the log", job.global_rank)
        return {
            "job": (job.cluster, job.job_id, f"{job.array_job_id}_{job.array_task_id}", job.paths.folder),
            "ranks": (job.global_rank, job.local_rank, job.node, job.num_tasks, job.num_nodes),
            "torch": (torch.rank, torch.world_size, torch.local_world_size, os.environ["LOCAL_WORLD_SIZE"]),
            "address": (torch.master_addr, torch.master_port == port),
            "host": job.hostname == job.hostnames[job.node],
            "gpu": os.environ["CUDA_VISIBLE_DEVICES"],
            "log": job.paths.stdout,
        }

    options = {"partition": "gpu", "gpus_per_node": 2}
    if where == "slurm":
        request.getfixturevalue("slurm")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
        request.getfixturevalue("without_slurm")
        options = {"dry_run": True, "gpus_per_node": 2}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Each task asks for .* cores")  # That depends on the machine.
        (task,) = ps.submit_array(task, [()], nodes=2, ntasks=3, **options)
    ranks = task.rank_results(PATIENCE)
    cluster = "slurm" if where == "slurm" else "local"
    assert {each["job"] for each in ranks} == {(cluster, task.job_id, task.job_id, task.workdir)}
    assert [each["ranks"][::3] for each in ranks] == [(0, 3), (1, 3), (2, 3)]
    nodes = [each["ranks"][2] for each in ranks]
    for rank, each in enumerate(ranks):
        here = nodes.count(nodes[rank])
        assert each["ranks"] == (rank, nodes[:rank].count(nodes[rank]), nodes[rank], 3, 2)
        assert (each["torch"], each["host"]) == ((rank, 3, here, str(here)), True)
        assert each["log"].read_text() == f"to the log {rank}\n"
    assert {each["address"] for each in ranks} == {("127.0.0.1", True)}
    assert len({(node, each["gpu"]) for node, each in zip(nodes, ranks, strict=True)}) == 3
    assert {each["gpu"] for each in ranks} <= set("01" if where == "slurm" else "4567")


def test_packed_tasks_share_a_job_id_but_have_their_own_folders_and_logs(submit):
    def task(number):
        import submitit

        job = submitit.JobEnvironment()
        print("to the log", number, file=sys.stderr)
        return (
            job.job_id,
            job.paths.folder,
            job.num_tasks,
            f"to the log {number}" in job.paths.stderr.read_text(),
        )

    sweep = submit(task, range(3), workers=1)
    assert sweep.results(PATIENCE) == [(sweep[0].job_id, each.workdir, 1, True) for each in sweep]


def test_a_release_that_cannot_be_adapted_still_imports(local):
    def task():
        sys.path.insert(0, "old")
        return __import__("submitit").release

    Path("old").mkdir()
    Path("old/submitit.py").write_text("release = 0")
    (task,) = local(task, [()])
    assert (task.result(PATIENCE), "cannot adapt this release of submitit" in task.stderr()) == (0, True)


def test_a_copy_of_submitit_outside_site_packages_imports_beside_another_hook(local):
    """Each of two hooks that ask all the other finders could call the other for ever."""

    class AsksTheOthers:
        def find_spec(self, name, path, target=None):
            others = (finder for finder in sys.meta_path if finder is not self)
            return next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)

    def task():
        sys.path.insert(0, "vendored")
        sys.meta_path.insert(1, AsksTheOthers())
        copy = __import__("submitit")
        return os.path.relpath(copy.__file__), copy.JobEnvironment().num_tasks

    shutil.copytree(Path(submitit.__file__).parent, "vendored/submitit")
    assert local(task, [()]).results(PATIENCE) == [("vendored/submitit/__init__.py", 1)]


@pytest.fixture
def counter():
    """It warns itself at each count up to its argument, and resubmits with other arguments."""

    class Counter(submitit.helpers.Checkpointable):
        count = 0

        def __call__(self, warnings, note="first"):
            if self.count < warnings:
                self.count += 1
                if ps.context().rank == 0:
                    os.kill(os.getppid() if os.getenv("PICKLESUBMIT_TURN") else os.getpid(), signal.SIGURG)
                subprocess.run(["sleep", "200"])
            return self.count, note

        def checkpoint(self, warnings, note="first"):
            return submitit.helpers.DelayedSubmission(self, warnings, note="again")

    return Counter()


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=["lone", "packed"])
def test_a_checkpointable_goes_on_from_its_delayed_submission_within_max_requeues(submit, counter, options):
    sweep = submit(counter, [0, 1], max_requeues=1, **options)
    assert sweep.results(PATIENCE) == [(0, "first"), (1, "again")]
    assert [task.attempts for task in sweep] == [1, 2]


def test_out_of_requeues_a_retry_goes_on_but_todays_function_starts_anew(local, counter):
    sweep = local(counter, [2], max_requeues=1)
    assert "max_requeues" in str(sweep[0].exception(PATIENCE))
    assert sweep.retry().results(PATIENCE) == [(2, "again")]
    counter.count = 7
    assert sweep.retry(counter, only=0).results(PATIENCE) == [(7, "first")]


def test_every_rank_goes_on_from_rank_0s_checkpoint(local, counter):
    assert local(counter, [1], ntasks=2)[0].rank_results(PATIENCE) == [(1, "again")] * 2


def test_an_executors_callables_are_checkpointed_each_by_itself(counter):
    with ps.Executor(backend="local") as executor, executor.batch():
        futures = [executor.submit(counter, 1), executor.submit(abs, -3)]
    assert [future.result() for future in futures] == [(1, "again"), 3]


@pytest.mark.parametrize("imports", [False, True], ids=["without submitit", "no DelayedSubmission"])
def test_any_other_method_named_checkpoint_leaves_the_task_running(local, imports):
    class Model:
        def __call__(self):
            if imports:
                import submitit  # noqa: F401
            os.kill(os.getpid(), signal.SIGURG)
            return ps.context().stop_requested, "submitit" in sys.modules

        def checkpoint(self):
            Path("called").touch()

    (task,) = local(Model(), [()])
    assert (task.result(PATIENCE), Path("called").exists(), task.attempts) == ((True, imports), imports, 1)
    assert ("not a DelayedSubmission" in task.stderr()) == imports


@pytest.mark.one_python
def test_the_example_outlasts_its_time_limit():
    example = [sys.executable, REPOSITORY / "examples/submitit_checkpointable.py"]
    counted, first, *_, last = subprocess.check_output(example, text=True).splitlines()
    assert (counted.startswith("counted to 120"), first.endswith(" 0"), last.endswith(" 0")) == (
        True,
        True,
        False,
    )
