"""examples/sweep.ipynb, in a real kernel on the real cluster."""

import nbclient
import nbformat
import pytest
from helpers import PATIENCE, REPOSITORY

import picklesubmit as ps


@pytest.fixture
def cells(slurm, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
    notebook = nbformat.read(REPOSITORY / "examples/sweep.ipynb", as_version=4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def run_in_new_kernel(sources):
    """The outputs of each cell."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.execute(notebook, timeout=240, kernel_name="python3")
    return [cell.outputs for cell in notebook.cells]


def check_the_end(outputs):
    sweep = ps.load("svm")
    assert (sweep.status(), len(sweep.job_ids), len(ps.sweeps())) == ({"done": 9}, 3, 1)
    assert [task.attempts for task in sweep] == [2, 1, 1, 2, 1, 1, 1, 1, 1]
    assert ["image/png" in output.data for output in outputs[-1]] == [True]


def test_the_whole_loop(cells):
    outputs = run_in_new_kernel(cells)
    (progress,) = outputs[2]  # One display that was updated in place, and no warning.
    assert ("4 done" in progress.data["text/html"], "2 failed" in progress.data["text/html"]) == (True, True)
    assert "(2 * gamma) ** -0.5}" in outputs[4][0].data["text/html"]
    check_the_end(outputs)


def test_the_kernel_is_restarted_while_tasks_run(cells):
    imports, define, submit, *rest = cells
    run_in_new_kernel([imports, define, submit.replace("sweep.wait();", "assert sweep.is_live()")])
    run_in_new_kernel([imports, "sweep = ps.load('svm').wait()", *rest[:3]])
    # A third kernel defines the fixed function again, and extends.
    check_the_end(run_in_new_kernel([imports, rest[2].replace("sweep.retry(train).wait();", ""), *rest[3:]]))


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
