"""A real sshd on loopback in front of the test cluster. Its Python has no packages at all."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from cluster import free_ports
from helpers import until


class LoginNode:
    def __init__(self, cluster):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="login-", dir="/tmp"))
        self.home = Path(tempfile.mkdtemp(dir=cluster.work), "home")
        self.home.mkdir()
        venv.create(folder / "python", symlinks=True)
        self.python = folder / f"python/bin/python3.{sys.version_info.minor}"
        # As on many clusters, only a login shell has the right PATH.
        self.profile = self.home / ".bash_profile"
        self.profile.write_text(f"PATH={self.python.parent}:$PATH\n")
        for name in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
        (self.port,) = free_ports(1)
        (folder / "known_hosts").write_text(
            f"[127.0.0.1]:{self.port} {(folder / 'host_key.pub').read_text()}"
        )
        self.config = folder / "ssh_config"
        self.config.write_text(
            f"Host *\nHostName 127.0.0.1\nPort {self.port}\n"
            f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
            "KexAlgorithms curve25519-sha256\n"  # The default takes several times as long.
        )
        self.options = {"host": "lab", "ssh_options": ["-F", str(self.config)]}
        self.variables = {"SLURM_CONF": cluster.conf, "HOME": self.home}
        self._daemon = None
        self.start()

    def make_default(self, **more):
        """For every submission of this test, in any process."""
        path = Path(os.environ["XDG_CONFIG_HOME"], "picklesubmit/config.toml")
        path.parent.mkdir(exist_ok=True)
        path.write_text(
            "".join(f"{key} = {json.dumps(value)}\n" for key, value in (self.options | more).items())
        )

    def start(self):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "PidFile": "none",
            "AuthorizedKeysFile": self.folder / "user_key.pub",
            "StrictModes": "no",
            "PasswordAuthentication": "yes",
            "SetEnv": " ".join(f"{name}={value}" for name, value in self.variables.items()),
        }
        command = ["/usr/sbin/sshd", "-D", "-f", os.devnull, "-h", self.folder / "host_key"]
        command += [
            "-E",
            self.folder / "sshd.log",
            *(f"-o{name} {value}" for name, value in settings.items()),
        ]
        self._daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        until(self._listens)

    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")

    def connections(self):
        """The process that serves each."""
        listed = subprocess.run(["ps", "-o", "pid=", "--ppid", str(self._daemon.pid)], capture_output=True)
        return [int(pid) for pid in listed.stdout.split()]

    def drop_connections(self, number=signal.SIGKILL):
        for pid in self.connections():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self):
        if self._daemon:
            self._daemon.send_signal(signal.SIGSTOP)  # So that none comes in between.
            self.drop_connections()
            self._daemon.kill()
            self._daemon.wait()
            self._daemon = None

    def wrap(self, name, body):
        """Like the `wrap` fixture, for commands on this node."""
        path = self.python.parent / name
        path.write_text(f"#!/bin/bash\nREAL={shutil.which(name)}\n{body}\n")
        path.chmod(0o755)

    def remove(self):
        self.stop()
        for folder in (self.folder, self.home.parent):
            shutil.rmtree(folder, ignore_errors=True)

    def _listens(self):
        assert self._daemon.poll() is None, (self.folder / "sshd.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
