import os
import resource
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from cluster import NODES
from helpers import PATIENCE, gated, only_file, open_gate, run_script, start_script, starts, until

import picklesubmit as ps


def test_a_sweep_submitted_by_a_task_gets_only_what_it_asked_for(slurm, backend):
    names = ("SLURM_NTASKS", "SLURM_MEM_PER_NODE", "SLURM_ARRAY_TASK_ID", "SLURM_RESTART_COUNT", "SLURM_CONF")

    def child():
        return [os.getenv(name) for name in names], ps.context().attempt, ps.context().rank

    def parent(index):
        if index == 1 and ps.context().rank == 1:
            os.environ.update(SLURM_EXPORT_ENV="NONE", SLURM_RESTART_COUNT="2", SLURM_GPUS_PER_NODE="1")
            seen = ps.submit_array(child, [()], backend=backend, mem_per_cpu="200M").results(PATIENCE)
            return seen, ps.submit_array(os.getenv, ["CUDA_VISIBLE_DEVICES"]).results(PATIENCE)
        return None

    sweep = ps.submit_array(parent, [0, 1], partition="gpu", gpus=1, ntasks=2, mem="1G", cpus_per_task=2)
    assert sweep[1].rank_results(PATIENCE)[1] == ([(["1", None, "0", None, str(slurm.conf)], 0, 0)], [None])


def test_a_users_slurm_variables_are_defaults_at_most(slurm, monkeypatch):
    variables = {
        "SBATCH_ACCOUNT": "science",
        "SBATCH_PARTITION": "urgent",
        "SBATCH_TIMELIMIT": "3",
        "SBATCH_WAIT": "1",
        "SBATCH_ARRAY_INX": "7",
        "SBATCH_OUTPUT": "/no/x",
        "SBATCH_ERROR": "/no/x",
        "SBATCH_MEM_PER_CPU": "100",
        "SBATCH_EXPORT": "NONE",
        "SBATCH_NO_REQUEUE": "1",
        "SBATCH_GPUS": "4",
        "SQUEUE_PARTITION": "urgent",
        "SQUEUE_STATES": "CD",
        "SCANCEL_PARTITION": "urgent",
        "SACCT_FORMAT": "JobName",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ps.settings.grace = 0
    sweep = ps.submit_array(gated, ["a", "b"], partition="gpu", time=9, mem="1G", requeue=True, gpus=1)
    until(lambda: starts("a") and starts("b"))
    job = slurm.job(sweep[0].job_id)
    fields = ("Account", "Partition", "TimeLimit", "MinMemoryNode", "Requeue", "TresPerJob")
    assert [job.get(name) for name in fields] == ["science", "gpu", "00:09:00", "1G", "1", None]
    assert ps.load(sweep.folder).status() == {"running": 2}
    sweep[1].cancel()
    until(lambda: len(slurm.live_jobs()) == 1)
    open_gate()
    assert sweep[0].result(PATIENCE) == "a"


def test_a_job_keeps_to_its_own_cluster(slurm, monkeypatch):
    def task():
        if ps.context().attempt == 0:
            ps.context().requeue()
        return os.getenv("SLURM_CLUSTERS")

    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    assert ps.submit_array(task, [()], clusters="lab").results(PATIENCE) == [None]


def test_slurm_hint_is_a_default_as_for_sbatch(custom_slurm, monkeypatch):
    nodes = {name: f"Sockets=1 CoresPerSocket=2 ThreadsPerCore=2 {rest}" for name, rest in NODES.items()}
    slurm = custom_slurm(nodes=nodes, SelectTypeParameters="CR_Core_Memory")
    monkeypatch.setenv("SLURM_HINT", "nomultithread")
    sweep = ps.submit_array(abs, [-1], cpus_per_task=2)
    assert (sweep.results(PATIENCE), slurm.job(sweep[0].job_id)["NumCPUs"]) == ([1], "4")


def test_gpus_that_slurm_has_shared_out_are_not_shared_again(slurm):
    options = {"partition": "gpu", "nodelist": "gpu2", "ntasks": 2, "sbatch_flags": "--gpus-per-task=2"}
    (task,) = ps.submit_array(lambda: ps.context().gpus, [()], **options)
    assert task.rank_results(PATIENCE) == [["0", "1"], ["2", "3"]]


def test_gpus_of_other_makers_are_shared_out(custom_slurm):
    gres = (
        "NodeName=gpu1 Name=gpu Type=v100 File={folder}/gpu[0-1] Flags=amd_gpu_env\n"
        "NodeName=gpu2 Name=gpu Type=a100 File={folder}/gpu[0-3] Flags=intel_gpu_env\n"
        "NodeName=gpu2 Name=scratch Count=10 Flags=CountOnly\n"
    )
    slurm = custom_slurm(files={"gres.conf": gres})
    makers = {"gpu1": "ROCR_VISIBLE_DEVICES", "gpu2": "ZE_AFFINITY_MASK"}
    for node, variable in list(makers.items())[: 1 if slurm.release < (23, 2) else 2]:
        options = {"partition": "gpu", "nodelist": node, "gpus": 2, "workers": 1, "tasks_at_once": 2}
        sweep = ps.submit_array(lambda name: (ps.context().gpus, os.getenv(name)), [variable] * 2, **options)
        assert sweep.results(PATIENCE) == [(["0"], "0"), (["1"], "1")]


def test_awkward_text_stays_text(submit, backend, request, monkeypatch):
    text = "a b 'c' \"d\" #e %j 100% $(touch pwned) `touch pwned` f,g | é hetjob"
    Path(text).mkdir()
    monkeypatch.chdir(text)
    sweep = submit(
        lambda: print("out") or (os.getenv("X"), os.path.basename(os.getcwd())),
        [()],
        folder=text,
        name=text,
        comment=text + "\\",
        environment={"X": f"{text}\\\n"},
        output_file="logs/" + text.replace("%", "%%"),
    )
    assert sweep.results(PATIENCE) == [(f"{text}\\\n", text)]
    assert (Path(f"logs/{text}.0").read_text(), ps.load(text, folder=text).name) == ("out\n", text)
    assert only_file(sweep, "logs/job-*_0.log").exists()
    assert not list(Path("..").rglob("pwned"))
    if backend == "slurm":
        query = ("squeue", "--noheader", "--states=all", f"--jobs={sweep.job_ids[0]}", "--format=%j\n%k")
        assert request.getfixturevalue("slurm").run(*query).startswith(f"{text}\n{text}\\ picklesubmit:")


@pytest.mark.parametrize("folder", ["a\nb", "a\\b"])
@pytest.mark.one_release
def test_a_folder_that_slurm_cannot_carry_is_refused(slurm, folder):
    with pytest.raises(ps.OptionError, match="Slurm cannot carry"):
        ps.submit_array(abs, [1], folder=folder)


SUBMITTER = """
    import sys, helpers, picklesubmit as ps
    ps.submit_array(helpers.gated, ["a", "b"], name="sweep", backend=sys.argv[1]).wait()
"""


def test_a_client_killed_just_after_sbatch_orphans_nothing(slurm, wrap):
    wrap("sbatch", '"$REAL" "$@" >/dev/null; kill -9 $PPID')
    assert start_script(SUBMITTER, "slurm").wait() == -signal.SIGKILL
    sweep = ps.load("sweep")
    until(lambda: starts("a") and starts("b"))
    assert sorted(slurm.live_jobs()) == [task.job_id for task in sweep]
    sweep.cancel()
    until(lambda: not slurm.live_jobs())


@pytest.mark.one_release
def test_a_client_killed_just_before_sbatch_leaves_a_true_picture(slurm, wrap):
    wrap("sbatch", "kill -9 $PPID")
    start_script(SUBMITTER, "slurm").wait()
    wrap("sbatch", 'exec "$REAL" "$@"')
    ps.settings.grace = 1
    sweep = ps.load("sweep")
    with pytest.raises(ps.SubmitError, match="not submitted"):
        sweep.wait(PATIENCE)
    open_gate()
    sweep.cancel()
    assert sweep.retry().results(PATIENCE) == ["a", "b"]


def test_a_killed_waiter_costs_nothing_and_clients_agree(backend):
    client = start_script(SUBMITTER, backend)
    until(lambda: starts("a"))
    client.kill()
    client.wait()
    one, other = ps.load("sweep"), ps.load("sweep")
    one[1].cancel()
    open_gate("a")
    assert one.wait(PATIENCE).status() == other.wait(PATIENCE).status() == {"done": 1, "cancelled": 1}
    assert len(starts("a")) == 1


def test_submissions_at_the_same_moment_keep_apart(submit):
    sweeps = {}
    threads = [
        threading.Thread(target=lambda n=n: sweeps.update({n: submit(abs, [-n], name="same")}))
        for n in range(4)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert [sweeps[n].results(PATIENCE) for n in range(4)] == [[0], [1], [2], [3]]


def test_threads_that_take_turns_while_they_parse_the_users_code_all_submit():
    script = """
        import gc, time, warnings
        from concurrent.futures import ThreadPoolExecutor
        import picklesubmit as ps

        def submit(n):
            return ps.submit_array(lambda: n, [()], backend="local")

        def let_others_run(*_):
            time.sleep(0.001)

        filters = list(warnings.filters)
        gc.callbacks.append(let_others_run)
        with ThreadPoolExecutor(4) as pool:
            sweeps = list(pool.map(submit, range(4)))
        gc.callbacks.remove(let_others_run)
        print([sweep.results() for sweep in sweeps], warnings.filters[0] == filters[0])
    """
    # The collector runs many times while so long a text is parsed.
    padding = f"    table = {[[[n]] for n in range(3000)]}\n"
    assert run_script(script + padding) == "[[0], [1], [2], [3]] True\n"


def test_other_code_that_parses_during_a_collection_spoils_no_submission():
    """Python 3.11 raises SystemError if two parses overlap, as they do when a collection switches threads."""
    script = """
        import ast, gc, picklesubmit as ps

        gc.callbacks.append(lambda *_: ast.parse("x"))
        gc.set_threshold(5)
        sweep = ps.submit_array(divmod, [(7, 2)], backend="local")
        gc.callbacks.pop()
        print(sweep.results())
    """
    assert run_script(script) == "[(3, 1)]\n"


@pytest.mark.one_release
def test_a_value_over_quota_is_explained_and_mended_by_retry(submit):
    def task():
        if ps.context().attempt == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return bytes(100_000)

    sweep = submit(task, [()])
    with pytest.raises(ps.TaskLost, match=r"could not store its value.*File too large.*0\.0\.0\.rec"):
        sweep.results(PATIENCE)
    assert sweep.retry().results(PATIENCE) == [bytes(100_000)]


def test_a_full_disk_at_submission_leaves_nothing(local, small_disk):
    with pytest.raises(ps.SubmitError, match="No space left"):
        local(len, [os.urandom(4 << 20)], folder=small_disk)
    assert os.listdir(small_disk) == []


@pytest.mark.one_release
@pytest.mark.long
def test_a_disk_that_fills_up_is_named(submit, small_disk):
    sweep = submit(lambda name: gated(name) * 10_000, ["a", "b"], folder=small_disk, array_parallelism=1)
    until(lambda: starts("a"))
    subprocess.run(["cp", "/dev/zero", small_disk / "filler"], capture_output=True)
    open_gate()
    for task in sweep:
        with pytest.raises(ps.TaskError, match="space"):
            task.result(PATIENCE)
    (small_disk / "filler").unlink()
    assert sweep.retry().results(PATIENCE) == ["a" * 10_000, "b" * 10_000]


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("size", "damage"),
    [
        (500, lambda data: data[:-300]),
        (500, lambda data: flip(data, len(data) - 300)),
        (500, lambda data: flip(data, data.index(b" done ") + 20)),
        (500_000, lambda data: flip(data, 300_000)),
        (500, lambda data: b""),
    ],
    ids=["truncated", "altered value", "altered header", "altered large value", "emptied"],
)
def test_a_damaged_outcome_is_never_a_wrong_value(local, size, damage):
    ps.settings.grace = 1
    sweep = local(bytes, [size, 1]).wait(PATIENCE)
    until(lambda: "done" in only_file(sweep, "attempts/0.0.marker").read_text())
    path = only_file(sweep, "attempts/0.0.0.rec")
    path.write_bytes(damage(path.read_bytes()))
    sweep = ps.load(sweep.folder)
    with pytest.raises(ps.TaskLost, match=r"0\.0\.0\.rec .*cut short"):
        sweep.results(PATIENCE)
    assert sweep.status() == {"done": 1, "failed": 1}
    assert sweep.retry().results(PATIENCE) == [bytes(size), bytes(1)]


@pytest.mark.parametrize("late", ["*.rec", "*"], ids=["outcomes", "all files"])
@pytest.mark.one_release
def test_late_files_are_waited_for_and_overturn_a_loss(slurm, late):
    written = ps.to_array_batch_script("dest", lambda x: 6 // x, [0, 1, 2, 3])
    slurm.run(*written.command_parts)
    until(lambda: not slurm.live_jobs())
    Path("cache").mkdir()
    for path in list(written.script_path.parent.glob(f"attempts/{late}")):
        path.rename(Path("cache", path.name))

    def show(*elements):
        for path in [path for element in elements for path in Path("cache").glob(f"{element}.*")]:
            path.rename(written.script_path.parent / "attempts" / path.name)

    sweep = ps.load("dest")
    with pytest.raises(TimeoutError):
        sweep.wait(3)
    show(0, 1)
    assert (type(sweep[0].exception(PATIENCE)), sweep[1].result(PATIENCE)) == (ZeroDivisionError, 6)
    ps.settings.grace = 3  # That has passed for all of them at once.
    assert [type(task.exception(1)) for task in sweep[2:]] == [ps.TaskLost] * 2
    show(2, 3)
    until(lambda: sweep.status()["done"] == 3)
    assert sweep[3].result() == 2


@pytest.mark.parametrize("exposure", ["owner", "folder", "file"])
def test_a_folder_that_others_could_write_needs_trust(local, exposure):
    sweep = local(abs, [-1]).wait(PATIENCE)
    if exposure == "owner":
        if os.geteuid():
            pytest.skip("only root can give a folder away")
        os.chown(sweep.folder, 12345, -1)
    else:
        sweep.folder.chmod(0o770 if exposure == "folder" else 0o755)
        only_file(sweep, "attempts/0.0.0.rec").chmod(0o666)
    (listed,) = ps.sweeps()
    assert listed.status() == {"done": 1}
    for unpickle in (lambda: ps.load("abs"), listed.results, lambda: listed[0].args, listed.retry):
        with pytest.raises(ps.PickleSubmitError, match="trust=True"):
            unpickle()
    assert ps.load("abs", trust=True).results() == [1]


def test_the_submitters_environment_reaches_the_task_but_not_the_folder(submit, monkeypatch):
    secret = os.urandom(8).hex()
    monkeypatch.setenv("API_TOKEN", secret)
    sweep = submit(lambda: len(os.environ["API_TOKEN"]), [()], print_environment_info=True)
    assert sweep.results(PATIENCE) == [16]
    assert not any(secret.encode() in path.read_bytes() for path in sweep.folder.rglob("*") if path.is_file())
