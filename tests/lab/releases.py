"""Any Slurm release that Debian has, in place of the installed one. It is fetched when first needed."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from . import Unavailable, mounts

SUITES = {"22.05": "bookworm", "24.11": "trixie", "26.05": "forky"}
USUAL = "24.11"

_CACHE = Path("/var/cache/picklesubmit-tests")
_PACKAGES = ["slurm-client", "slurmctld", "slurmd", "slurmdbd"]
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def in_use():
    """Such as (24, 11). sinfo would want a slurm.conf first, where the daemon does not."""
    version = _output("/usr/sbin/slurmd", "-V").split()[1]
    return tuple(map(int, version.split(".")[:2]))


def plugin_folder():
    """Of the release in use, if that is not the installed one."""
    return os.environ.get("TEST_SLURM_PLUGINS")


def use(release):
    """Its programs cover the installed ones, so even a job or a login that has a bare PATH finds them."""
    if os.geteuid() or not os.path.exists("/usr/sbin/slurmd"):
        raise Unavailable("needs root, and the Debian packages that .ci/run lists")
    if _name(in_use()) == release:
        return
    root = _fetch(release)
    for program in _programs(root):
        if (installed := Path("/", program.relative_to(root))).exists():
            mounts.cover(installed, program)
    os.environ["TEST_SLURM_PLUGINS"] = str(_libraries(root) / "slurm-wlm")
    if (found := _name(in_use())) != release:
        raise Unavailable(f"Debian's {SUITES[release]} has moved on to Slurm {found}; update SUITES")


def _fetch(release):
    root = _CACHE / release
    _CACHE.mkdir(exist_ok=True)
    with open(_CACHE / f"{release}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "complete").exists():
            shutil.rmtree(root, ignore_errors=True)
            try:
                _unpack(SUITES[release], root)
                _tie_to_own_libraries(root)
            except (OSError, subprocess.CalledProcessError) as error:
                said = getattr(error, "stderr", "")
                raise Unavailable(f"cannot fetch Slurm {release}: {error} {said}") from error
            (root / "complete").touch()
    return root


def _unpack(suite, root):
    """apt is told that nothing is installed, so it brings every library that Slurm needs."""
    find_mirrors = ("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    mirror = next(uri for uri in _output(*find_mirrors).split() if uri.endswith("/debian/"))
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        (state / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n")
        (state / "status").touch()
        (state / "lists/partial").mkdir(parents=True)
        settings = {
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
        }
        apt = ["apt-get", "--yes", *(f"--option={name}={value}" for name, value in settings.items())]
        _output(*apt, "update")
        _output(*apt, "install", "--download-only", "--no-install-recommends", *_PACKAGES)
        for package in state.glob("archives/*.deb"):
            if package.name.startswith(("slurm", "lib", "zlib")):
                _output("dpkg-deb", "--extract", package, root)


def _tie_to_own_libraries(root):
    """LD_LIBRARY_PATH would do too, but it would reach the jobs."""
    libraries = _libraries(root)
    plugins, (loader,) = libraries / "slurm-wlm", libraries.glob("ld-linux*")
    for binary in filter(_is_binary, [*_programs(root), *plugins.glob("*.so")]):
        _output("patchelf", "--force-rpath", "--set-rpath", f"{plugins}:{libraries}", binary)
        if binary.parent != plugins:
            _output("patchelf", "--set-interpreter", loader, binary)


def _libraries(root):
    return next(root.glob("usr/lib/*/slurm-wlm")).parent


def _programs(root):
    return [path for path in root.glob("usr/*bin/s*") if _is_binary(path)]


def _is_binary(path):
    if path.is_symlink():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _name(version):
    return "{}.{:02}".format(*version)


def _output(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
