"""An image for the real container runtimes: a nearly empty folder, with /usr and Python mounted in."""

import os
import shutil
import sys

import pytest
from helpers import REPOSITORY

# What running as root, without a registry or cgroups of one's own, calls for.
FLAGS = {
    "apptainer": "--userns --no-home",
    "podman": "--runtime runc --cgroup-manager=cgroupfs --network=none "
    "--ulimit nofile=1024:1024 --ulimit nproc=1024:1024",
}
PYTHON = os.path.realpath(sys.executable)


def options_for(name, image):
    runtime = shutil.which(name, path=f"{os.environ['PATH']}:{REPOSITORY}/.tools/apptainer/bin")
    if not runtime or os.geteuid():
        pytest.skip(f"needs root and {name}; .ci/run installs it")
    for part in ("usr", "etc", "tmp", "proc", "dev", "sys", "var/tmp", "root"):
        (image / part).mkdir(parents=True)
    for part in ("bin", "lib", "lib64"):
        (image / part).symlink_to(f"usr/{part}")
    for part in ("passwd", "group", "hosts", "resolv.conf"):
        (image / "etc" / part).touch()
    (image / "etc/which-image").write_text(name)
    return {
        "container": image,
        "container_runtime": runtime,
        "container_mounts": list({"/usr:ro", f"{sys.base_prefix}:ro"}),
        "container_flags": FLAGS[name],
        "python": PYTHON,
    }
