"""examples/sweep.ipynb, in a real kernel on the real cluster."""

import re

import nbclient
import nbformat
import pytest
from helpers import PATIENCE, REPOSITORY
from traitlets.config import Config

import picklesubmit as ps


@pytest.fixture
def cells(slurm, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
    return code_cells()


def code_cells():
    notebook = nbformat.read(REPOSITORY / "examples/sweep.ipynb", as_version=4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def run_in_new_kernel(sources):
    """The outputs of each cell."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    # Jupyter picks TCP ports some seconds before the kernel binds them, and Slurm may take one meanwhile.
    config = Config(KernelManager={"transport": "ipc"})
    nbclient.execute(notebook, timeout=240, kernel_name="python3", config=config)
    return [cell.outputs for cell in notebook.cells]


def test_the_tutorial_has_the_notebooks_code():
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    assert re.findall(r"```python\n(.*?)\n```", page, re.DOTALL) == code_cells()


@pytest.mark.long
def test_the_whole_loop_with_a_restart_while_tasks_are_queued(slurm, cells):
    imports, define, dry_run, submit, *rest = cells
    held = submit.replace("**options)", "**options, hold=True)")
    _, _, (*_, history), (watched,) = run_in_new_kernel([imports, define, dry_run, held])
    assert ("<th>26</th>" in history.data["text/html"], "6 pending" in watched.data["text/html"]) == (
        True,
        True,
    )
    slurm.run("scontrol", "release", ps.load("digits-mlp").job_ids[0])
    _, failures, (fixed,), (six,), (*_, pruned), (all_81,), _, (winner,) = run_in_new_kernel([imports, *rest])
    assert "hidden_layer_sizes" in failures[-1].data["text/html"]
    # Each wait has left one picture, which was updated in place.
    assert ("6 done" in fixed.data["text/html"], "81 done" in pruned.data["text/html"]) == (True, True)
    assert ("image/png" in six.data, "image/png" in all_81.data) == (True, True)
    sweep = ps.load("digits-mlp")
    assert (sum(task.attempts for task in sweep), len(sweep.job_ids)) == (81 + 2, 3)
    assert len(sweep.history()) <= 81 * 27 / 3
    accuracy = sweep.to_frame().accuracy[sweep.best("loss").index]
    assert (winner.text.split()[-1], accuracy > 0.96) == (f"{accuracy:.3f}", True)


def test_watching_leaves_the_kernel_free_and_keeps_one_output_current(cells):
    submit = """if True:
        import os, threading, time, picklesubmit as ps
        def task(x):
            while not os.path.exists("gate"):
                time.sleep(0.05)
            ps.context().report(loss=x)
        sweep = ps.submit_array(task, [0.125])
        sweep.watch("loss")
    """
    release = """if True:
        open("gate", "w").close()
        for thread in threading.enumerate():
            if thread.name == "picklesubmit-watch":
                thread.join()
    """
    (watched,), nothing, (shown,) = run_in_new_kernel([submit, release, "sweep.wait()"])
    html = watched.data["text/html"]
    assert [text in html for text in ("1 done", ">0.125<", "image/png", "watching")] == [True] * 3 + [False]
    assert (nothing, shown.output_type) == ([], "execute_result")


def test_a_cell_can_await_a_sweep(cells):
    submit = "import picklesubmit as ps\nsweep = ps.submit_array(abs, [-1, -2])"
    _, (shown,) = run_in_new_kernel([submit, "await sweep, sorted([await task async for task in sweep])"])
    assert shown.data["text/plain"] == "([1, 2], [1, 2])"


def test_tasks_get_the_users_variables_and_none_of_the_kernels(cells, monkeypatch):
    for name in ("MPLBACKEND", "FORCE_COLOR", "CLICOLOR", "CLICOLOR_FORCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PAGER", "from-the-shell")
    source = """if True:
        import os, picklesubmit as ps
        os.environ["GIT_PAGER"] = "from-a-cell"
        for backend in ("slurm", "local"):
            options = {"name": backend, "backend": backend, "environment": {"CLICOLOR": "1"}}
            ps.submit_array(lambda: dict(os.environ), [()], **options)
    """
    run_in_new_kernel([source])
    for backend in ("slurm", "local"):
        (got,) = ps.load(backend).results(PATIENCE)
        assert (got["PAGER"], got["GIT_PAGER"], got["CLICOLOR"]) == ("from-the-shell", "from-a-cell", "1")
        assert got.keys() & {"MPLBACKEND", "FORCE_COLOR", "CLICOLOR_FORCE", "JPY_PARENT_PID"} == set()
