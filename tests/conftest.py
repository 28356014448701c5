import contextlib
import dataclasses
import functools
import os
import shlex
import shutil
import tempfile
import warnings
from pathlib import Path

import hypothesis
import pytest
from cluster import Cluster, ClusterUnavailable
from login_node import LoginNode

import picklesubmit as ps

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

FOREIGN_VARIABLES = (
    "SLURM",
    "SBATCH_",
    "SINFO_",
    "SRUN_",
    "SQUEUE_",
    "SACCT_",
    "SCANCEL_",
    "PICKLESUBMIT_",
    "CUDA_",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report


def pytest_itemcollected(item):
    parameters = getattr(item, "callspec", None)
    asks_for_it = parameters and {"slurm", "ssh"} & set(parameters.id.split("-"))
    if asks_for_it or {"slurm", "custom_slurm"} & set(item.fixturenames):
        item.add_marker("slurm")


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """No test can reach a cluster but its own, and each leaves nothing running."""
    for name in [name for name in os.environ if name.startswith(FOREIGN_VARIABLES)]:
        monkeypatch.delenv(name)
    no_cluster = tmp_path_factory.getbasetemp() / "no-cluster.conf"
    no_cluster.touch()
    monkeypatch.setenv("SLURM_CONF", str(no_cluster))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    monkeypatch.setenv("PICKLESUBMIT_GPU_SCOPE", f"test-{os.getpid()}")
    monkeypatch.chdir(tmp_path)
    for field in dataclasses.fields(ps.settings):
        monkeypatch.setattr(ps.settings, field.name, field.default)
    monkeypatch.setattr(ps.settings, "poll_interval", 2.0)
    yield
    for supervisor in tmp_path.glob("**/submissions/*/supervisor.json"):
        with contextlib.suppress(ps.PickleSubmitError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ps.load(supervisor.parents[2], trust=True).cancel()


@contextlib.contextmanager
def started(**config):
    try:
        cluster = Cluster(**config)
    except ClusterUnavailable as reason:
        pytest.skip(f"needs Slurm: {reason}")
    try:
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="session")
def standing_cluster():
    """One for each pytest process, so that a test has it to itself."""
    with started() as cluster:
        yield cluster


@pytest.fixture
def slurm(standing_cluster, isolated, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(standing_cluster.conf))
    yield standing_cluster
    standing_cluster.drain_queue()


@pytest.fixture
def custom_slurm(isolated, monkeypatch):
    """Starts a cluster of the test's own, with the given lines of slurm.conf."""
    with contextlib.ExitStack() as stack:

        def start(accounting=False, **config):
            cluster = stack.enter_context(started(accounting=accounting, **config))
            monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
            return cluster

        yield start


@pytest.fixture
def ssh(slurm):
    """A login node of the test cluster, with a home and a Python of its own."""
    if not shutil.which("sshd", path="/usr/sbin"):
        pytest.skip("needs sshd; .ci/run lists the packages")
    node = LoginNode(slurm)
    yield node
    slurm.drain_queue()
    node.remove()


@pytest.fixture(params=["slurm", "local"])
def backend(request):
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    return request.param


@pytest.fixture
def submit(backend):
    """``submit_array`` on each back end in turn."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Each task asks for .* cores")  # That depends on the machine.
        yield functools.partial(ps.submit_array, backend=backend)


@pytest.fixture
def local():
    return functools.partial(ps.submit_array, backend="local")


@pytest.fixture
def wrap(monkeypatch):
    """Puts a bash script in front of a command, to inject a fault. The script may call "$REAL"."""
    real_path = os.environ["PATH"]
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("PATH", f"{folder}:{real_path}")

        def install(name, body):
            real = shlex.quote(shutil.which(name, path=real_path) or "false")
            draft = Path(folder, "draft")
            draft.write_text(f"#!/bin/bash\nREAL={real}\n{body}\n")
            draft.chmod(0o755)
            draft.rename(Path(folder, name))

        yield install


@pytest.fixture
def without_slurm(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("bin")
    for name in ("bash", "mkdir", "ln"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
