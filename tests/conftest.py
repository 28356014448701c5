import contextlib
import dataclasses
import functools
import gc
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import hypothesis
import pytest
import selection
from cluster import Cluster, require_lag
from helpers import REPOSITORY
from lab import Unavailable, cgroups, mounts, releases, user
from login_node import LoginNode

import picklesubmit as ps
from picklesubmit.session.scheduler import queue

# NumPy would otherwise start a thread for each core in every process, and those spin while they wait.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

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


# What --site gives the cluster. Each setting has a check that raises where the machine cannot provide it.
SITE = {"PrivateData": "jobs,usage,users", "JobRequeue": 0, "confined": True, "lag": 30}
CHECKS = {"confined": cgroups.own_groups, "lag": require_lag}
NOT_PROVIDED = "NOT PROVIDED by this machine"
# The first pytest process sets things up, and the workers that it starts inherit that, and this.
TROUBLE_VARIABLE = "TEST_SLURM_TROUBLE"


def pytest_addoption(parser):
    parser.addoption(
        "--slurm",
        default=releases.USUAL,
        choices=[*releases.SUITES, "none"],
        help="the release to test; with none, nothing is fetched and the tests that need Slurm are left out",
    )
    parser.addoption("--site", action="store_true", help=f"test as an ordinary user, with {SITE}")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        try:
            if config.getoption("--slurm") != "none":
                releases.use(config.getoption("--slurm"))
            mounts.go_private()
            if config.getoption("--site"):
                user.create(needs=[REPOSITORY, sys.prefix, sys.base_prefix])
        except Unavailable as reason:
            os.environ[TROUBLE_VARIABLE] = str(reason)


def lacking(settings):
    """Why, for each of the settings that this machine cannot provide."""
    reasons = {}
    for name in CHECKS.keys() & settings:
        try:
            CHECKS[name]()
        except Unavailable as reason:
            reasons[name] = f"{NOT_PROVIDED}: {reason}"
    return reasons


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--slurm") == "none":
        return
    site = SITE if config.getoption("--site") else {}
    missing = lacking(site)
    given = "".join(f", {name}={value}" for name, value in site.items() if name not in missing)
    state = os.environ.get(TROUBLE_VARIABLE) or f"as {user.NAME if site else 'root'}{given}"
    for line in (f"Slurm {config.getoption('--slurm')}: {state}", *missing.values()):
        terminalreporter.write_line(line)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and NOT_PROVIDED not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_site.py" and not config.getoption("--site")) or None


def pytest_itemcollected(item):
    selection.mark(item)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--slurm") == "none":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slurm")])
        items[:] = [item for item in items if not item.get_closest_marker("slurm")]
    if hasattr(config, "workerinput"):
        items[:] = selection.long_ones_first(items, config.workerinput["workercount"])
    gc.freeze()  # Or every full collection would search all the libraries that the tests have imported.


@pytest.fixture
def tmp_path(tmp_path, request, monkeypatch):
    """With --site it lies in the lagging folder, and the test acts as the ordinary user."""
    if not request.config.getoption("--site"):
        yield tmp_path
        return
    work = request.getfixturevalue("standing_cluster").work
    monkeypatch.chdir("/")  # The way back to the repository may be closed to the user.
    with user.logged_in():
        for name, value in {"HOME": work, "USER": user.NAME, "LOGNAME": user.NAME}.items():
            monkeypatch.setenv(name, str(value))
        yield Path(tempfile.mkdtemp(prefix=f"{tmp_path.name}-", dir=work))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test can reach a cluster but its own, and each leaves nothing running."""
    for name in [name for name in os.environ if name.startswith(FOREIGN_VARIABLES)]:
        monkeypatch.delenv(name)
    no_cluster = tmp_path.with_name("no-cluster.conf")
    no_cluster.touch()
    monkeypatch.setenv("SLURM_CONF", str(no_cluster))
    monkeypatch.setenv("XDG_CONFIG_HOME", tempfile.mkdtemp(prefix="config-", dir=tmp_path.parent))
    monkeypatch.setenv("PICKLESUBMIT_GPU_SCOPE", f"test-{os.getpid()}")
    monkeypatch.chdir(tmp_path)
    for field in dataclasses.fields(ps.settings):
        monkeypatch.setattr(ps.settings, field.name, field.default)
    monkeypatch.setattr(ps.settings, "poll_interval", 2.0)
    monkeypatch.setattr(queue, "_queues", {})  # Or a reply that an earlier test spoilt would be the latest.
    modules = set(sys.modules)
    yield
    for supervisor in tmp_path.glob("**/submissions/*/supervisor.json"):
        with contextlib.suppress(ps.PickleSubmitError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ps.load(supervisor.parents[2], trust=True).cancel()
    # A later test's sweep would take a module that this test wrote for part of its own code.
    for name in sys.modules.keys() - modules:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(f"{tmp_path}/"):
            del sys.modules[name]


@contextlib.contextmanager
def started(**config):
    if trouble := os.environ.get(TROUBLE_VARIABLE):
        pytest.skip(f"needs Slurm: {trouble}")
    for reason in lacking(config).values():
        pytest.skip(reason)
    try:
        cluster = Cluster(**config)
    except Unavailable as reason:
        pytest.skip(f"needs Slurm: {reason}")
    try:
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="session")
def standing_cluster(pytestconfig):
    """One for each pytest process, so that a test has it to itself."""
    site = SITE if pytestconfig.getoption("--site") else {}
    with started(**{name: site[name] for name in site.keys() - lacking(site)}) as cluster:
        yield cluster


@pytest.fixture
def slurm(standing_cluster, isolated, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(standing_cluster.conf))
    yield standing_cluster
    standing_cluster.drain_queue()


@pytest.fixture
def custom_slurm(isolated, monkeypatch):
    """Starts a cluster of the test's own, with the arguments of ``Cluster``, and moves to where it lags."""
    with contextlib.ExitStack() as stack:

        def start(accounting=False, **config):
            cluster = stack.enter_context(started(accounting=accounting, **config))
            monkeypatch.setenv("SLURM_CONF", str(cluster.conf))
            if config.get("lag"):
                monkeypatch.chdir(cluster.work)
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
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=5m", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def no_warnings(monkeypatch):
    """In the scripts that the test starts, a warning that is laid at the script's door is an error."""
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning:__main__")


@pytest.fixture
def without_slurm(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("bin")
    for name in ("bash", "mkdir", "ln"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
