"""examples/sweep.ipynb, in a real kernel on the real cluster."""

import re

import nbclient
import nbformat
import pytest
from helpers import PATIENCE, REPOSITORY, until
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
    page = (REPOSITORY / "docs/guide/tutorial.md").read_text()
    assert re.findall(r"```python\n(.*?)\n```", page, re.DOTALL) == code_cells()


@pytest.mark.long
def test_the_search_runs_while_no_kernel_does(slurm, cells):
    define, dry_run, submit, *rest = cells
    held = submit.replace("**options)", "**options, hold=True)")
    # Importing Optuna may first warn that this kernel has no widgets.
    _, (*_, tried), (watched,) = run_in_new_kernel([define, dry_run, held])
    assert [">alpha<" in tried.data["text/html"], "60 pending" in watched.data["text/html"]] == [True, True]
    slurm.run("scontrol", "release", ps.load("digits").job_ids[0])
    until(lambda: not slurm.live_jobs(), timeout=280)
    _, (curves,), (by_argument,), (waited, table), (winner,) = run_in_new_kernel([define, *rest])
    assert ("image/png" in curves.data, "image/png" in by_argument.data) == (True, True)
    # The wait has left one picture, which was updated in place.
    assert ("15 done" in waited.data["text/html"], table.data["text/html"].count("<td>")) == (True, 3 * 4)
    sweep, final = ps.load("digits"), ps.load("digits-seeds")
    assert (sweep.status(), len(sweep.history()) < 60 * 25 * 2 / 3) == ({"done": 60}, True)
    assert [task.kwargs["lr"] for task in final[::5]] == [task.kwargs["lr"] for task in sweep.top(3)]
    accuracy = final.to_frame().accuracy[final.best("loss", "min").index]
    assert (winner.text.split()[-1], accuracy > 0.96) == (f"{accuracy:.3f}", True)


def test_a_new_kernel_mends_a_failure_and_resumes_with_more(cells):
    start = "import picklesubmit as ps\ndef invert(x): return 1 / x"
    run_in_new_kernel([start, "ps.submit_array(invert, [0, 2], name='s').wait()"])
    fix = "def invert(x): return x and 1 / x\nps.load('s').retry(invert).wait()"
    more = "ps.submit_array(invert, [0, 2, 4], name='s', resume=True).results(progress=False)"
    _, (failures,), (fixed,), (*_, values) = run_in_new_kernel([start, "ps.load('s').failures()", fix, more])
    assert ("ZeroDivisionError" in failures.data["text/html"], "2 done" in fixed.data["text/html"]) == (
        True,
        True,
    )
    assert (values.data["text/plain"], ps.load("s").to_dict()["attempts"]) == ("[0, 0.5, 0.25]", [2, 1, 1])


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
