"""A real, throw-away Slurm cluster on loopback, from Debian's packages. It needs root."""

import contextlib
import os
import pwd
import random
import re
import secrets
import shlex
import shutil
import socket
import stat
import struct
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from lab import Unavailable, cgroups, mounts, releases, user

NODES = {
    "cpu1": "RealMemory=4096 Features=intel",
    "cpu2": "RealMemory=8192 Features=amd,bigmem",
    "gpu1": "RealMemory=8192 Features=intel,gpu16g Gres=gpu:v100:2",
    "gpu2": "RealMemory=16384 Features=amd,gpu80g Gres=gpu:a100:4,scratch:10",
}
PARTITIONS = {
    "cpu": "Nodes=cpu[1-2] Default=YES MaxTime=2-00:00:00 PriorityTier=1",
    "gpu": "Nodes=gpu[1-2] MaxTime=12:00:00 PriorityTier=1",
    "graceful": "Nodes=cpu[1-2] PriorityTier=1 GraceTime=20",
    "urgent": "Nodes=cpu[1-2] MaxTime=10:00 PriorityTier=9 PreemptMode=OFF",
}
SCHEDULER = "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=2"
PROGRAMS = ["munged", "mungekey", "slurmctld", "slurmd", "sbatch"]
ACCOUNTING_PROGRAMS = ["slurmdbd", "mariadbd", "mariadb-install-db"]
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def require_lag():
    if not (os.path.exists("/dev/fuse") and os.path.exists("/usr/lib/python3/dist-packages/fusepy.py")):
        raise Unavailable("a lagging folder: needs /dev/fuse and python3-fusepy")


class Cluster:
    """Four nodes of four CPUs each, of the release that ``lab.releases`` has put in use.

    Args:
        nodes: It must keep the names of NODES.
        confined: Jobs run in cgroups, where the kernel enforces their memory.
        lag: For how many seconds each node's view of the folder ``work``, and ours, may be out of date.
        files: The text of further files beside slurm.conf, by name. ``{folder}`` in it is their folder.
        config: Lines of slurm.conf. PrivateData also applies to accounting.
    """

    def __init__(
        self, accounting=True, nodes=NODES, partitions=PARTITIONS, confined=False, lag=0, files=None, **config
    ):
        needed = PROGRAMS + ACCOUNTING_PROGRAMS if accounting else PROGRAMS
        if missing := [name for name in needed if not shutil.which(name, path=SEARCH_PATH)]:
            raise Unavailable(f"{', '.join(missing)} not installed; .ci/run lists the packages")
        if os.geteuid() != 0:
            raise Unavailable("only root can start the test cluster's daemons")
        self.release = releases.in_use()
        # This is not under pytest's folder, because a socket's path must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.conf = self.folder / "slurm.conf"
        self.work = self.folder / "work"
        self.confined, self.lag, self._files = confined, lag, files or {}
        self._groups, self._views = [], []
        self._users = ["root", *(each.pw_name for each in pwd.getpwall() if each.pw_name == user.NAME)]
        self._environment = {"PATH": SEARCH_PATH, "SLURM_CONF": str(self.conf)}
        self._daemons = {}
        self._nodes, self._partitions = nodes, partitions
        self._ports = dict(zip(["controller", "dbd", "database", *NODES], free_ports(7), strict=True))
        try:
            self._start(accounting, config)
        except BaseException as error:
            logs = "".join(f"\n{log.name}: {log.read_text()[-400:]}" for log in self.folder.glob("*.log"))
            self.stop()
            if isinstance(error, OSError | subprocess.SubprocessError):
                raise Unavailable(f"the test cluster did not start: {error}{logs}") from error
            raise

    def run(self, *command, check=True):
        """Runs the real command as the administrator, whatever a test has wrapped and whoever it acts as."""
        options = {"env": self._environment, "capture_output": True, "text": True, "timeout": 120}
        options["preexec_fn"] = user.become_root if os.geteuid() else None
        return subprocess.run(list(map(str, command)), check=check, cwd=self.folder, **options).stdout

    def job(self, job_id):
        """The fields of `scontrol show job` whose values have no spaces."""
        words = self.run("scontrol", "--oneliner", "show", "job", job_id).splitlines()[0].split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def live_jobs(self):
        return self.run("squeue", "--noheader", "--array", "--format=%i").split()

    def await_record(self, array, state):
        """Until accounting shows the array in full. On 22.05 it has no submit line for the first seconds."""
        query = ("sacct", "-X", "--parsable2", "--format=State,SubmitLine", f"--jobs={array}")
        self._until(lambda: re.search(rf"{state}.*picklesubmit:", self.run(*query)))

    def drain_queue(self):
        for name in self._users:
            self.run("scancel", f"--user={name}")
        self._until(lambda: not self.live_jobs())

    def preempt(self, node):
        """Takes the whole node for a moment."""
        flags = ["--partition=urgent", f"--nodelist={node}", "--exclusive", "--output=/dev/null"]
        self.run("sbatch", *flags, "--wrap=true")

    def fail_node(self, node):
        """It comes back only once its steps have ended, or their kill could hit a job that starts anew."""
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        self._until(lambda: not any(path.is_socket() for path in self.folder.glob(f"spool/{node}/*")))
        self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", check=False)  # It may be back.

    def fail_folder(self, error_number, seconds):
        """For that long, every use of the lagging folder fails on every host. It returns at once."""
        fault = self.folder / "export.fault"
        fault.write_text(str(error_number))
        threading.Timer(seconds, fault.unlink).start()

    def start_controller(self):
        self._spawn("slurmctld", "slurmctld", "-D", "-i")
        self._until(lambda: "UP" in self.run("scontrol", "ping", check=False))

    def stop_controller(self):
        self._end("slurmctld")

    def release_ended_step(self, job_id):
        """Kills the daemon of a step that ended while the controller was down.

        That daemon sleeps for a minute before it reports again, and its job stays in the queue until then.
        """
        for path in self.folder.glob(f"spool/*/*_{self.job(job_id)['JobId']}.0"):
            with socket.socket(socket.AF_UNIX) as peer, contextlib.suppress(OSError):  # It may have gone.
                peer.connect(str(path))
                pid, _, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                self.run("sh", "-c", f"kill -KILL {pid}", check=False)

    def signal_controller(self, number):
        self._daemons["slurmctld"].send_signal(number)

    def stop(self):
        try:
            if "slurmctld" in self._daemons:
                self.drain_queue()
        except (OSError, subprocess.SubprocessError):
            pass  # The daemons must go all the same.
        for name in reversed(list(self._daemons)):
            self._end(name)
        for view in self._views:
            self.run("umount", "--lazy", view, check=False)
        for groups in self._groups:
            self._until(groups.remove)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, accounting, config):
        folder = self.folder
        folder.chmod(0o755)
        for name in ("state", "spool", "work"):
            (folder / name).mkdir()
        if self.lag:
            self._mount_views()
        self.work.chmod(0o777)
        self._write_config(accounting, config)
        self.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._spawn("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        self._until((folder / "munge.sock").exists)
        if accounting:
            self._start_accounting(config.get("PrivateData"))
        self._spawn("slurmctld", "slurmctld", "-D", "-i")
        for node in NODES:
            self._start_node(node)
        idle = ("sinfo", "--noheader", "--Node", "--states=idle", "--format=%N")
        self._until(lambda: set(self.run(*idle, check=False).split()) == set(NODES))

    def _mount_views(self):
        require_lag()
        mounts.go_private()
        (real := self.folder / "export").mkdir()
        program = Path(__file__).with_name("lab") / "lagging_folder.py"
        for view in (self.work, *(self.folder / f"work-{node}" for node in NODES)):
            view.mkdir(exist_ok=True)
            self._views.append(view)
            self._spawn(view.name, "/usr/bin/python3", "-I", program, str(self.lag), real, view)
        self._until(lambda: all(map(os.path.ismount, self._views)))

    def _start_node(self, node):
        """A node that has a view or cgroups of its own mounts them where no other node sees it."""
        before, inside = [], [f"mount --bind {self.work}-{node} {self.work}"] if self.lag else []
        if self.confined:
            self._groups.append(groups := cgroups.NodeGroups(f"{self.folder.name}-{node}"))
            before, inside = groups.entering(), inside + groups.mounting()
        slurmd = f"exec slurmd -D -N {node}"
        apart = f"exec unshare --mount --cgroup sh -ec {shlex.quote('; '.join([*inside, slurmd]))}"
        self._spawn(node, "sh", "-ec", "; ".join([*before, apart if inside else slurmd]))

    def _write_config(self, accounting, config):
        folder, ports = self.folder, self._ports
        settings = {
            "ClusterName": "lab",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": ports["controller"],
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser": "root",
            # cred_expire also sets how long a requeued job waits: 6 s here, 121 s by default.
            "AuthInfo": f"socket={folder}/munge.sock,cred_expire=5",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool/%n",
            "SlurmctldPidFile": folder / "slurmctld.pid",
            "SlurmdPidFile": folder / "slurmd-%n.pid",
            "SlurmdParameters": "config_overrides",  # Nodes are taken at their word.
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MpiDefault": "none",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU_Memory",
            "DefMemPerCPU": 512,
            "JobAcctGatherType": "jobacct_gather/linux",
            "JobAcctGatherFrequency": 1,
            "JobAcctGatherParams": "OverMemoryKill",
            "GresTypes": "gpu,scratch",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "SchedulerParameters": SCHEDULER,
            "KillWait": 3,
            "ReturnToService": 2,
            "PluginDir": releases.plugin_folder(),
        }
        if self.confined:
            settings |= {
                "ProctrackType": "proctrack/cgroup",
                "TaskPlugin": "task/cgroup",
                "JobAcctGatherType": "jobacct_gather/cgroup",
                "JobAcctGatherParams": None,
            }
            limits = {"CgroupPlugin": "cgroup/v1", "ConstrainRAMSpace": "yes", "ConstrainSwapSpace": "yes"}
            (folder / "cgroup.conf").write_text(_conf(limits))
        elif self.release >= (24, 5):  # These set up cgroups even where nothing uses them.
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        if accounting:
            settings |= {
                "AccountingStorageType": "accounting_storage/slurmdbd",
                "AccountingStorageHost": "127.0.0.1",
                "AccountingStoragePort": ports["dbd"],
                "AccountingStoragePass": folder / "munge.sock",
                "AccountingStorageTRES": "gres/gpu",
                "AccountingStorageEnforce": "qos,limits",
            }
        here = "NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4"
        nodes = [f"NodeName={name} {here} Port={ports[name]} {rest}\n" for name, rest in self._nodes.items()]
        partitions = [f"PartitionName={name} {rest}\n" for name, rest in self._partitions.items()]
        self.conf.write_text(_conf(settings | config) + "".join(nodes + partitions))
        # Stand-in devices are enough for Slurm to schedule GPUs and set CUDA_VISIBLE_DEVICES.
        for number in range(4):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
        (folder / "gres.conf").write_text(
            f"NodeName=gpu1 Name=gpu Type=v100 File={folder}/gpu[0-1]\n"
            f"NodeName=gpu2 Name=gpu Type=a100 File={folder}/gpu[0-3]\n"
            "NodeName=gpu2 Name=scratch Count=10 Flags=CountOnly\n"
        )
        for name, text in self._files.items():
            (folder / name).write_text(text.format(folder=folder))

    def _start_accounting(self, private_data):
        folder, ports, password = self.folder, self._ports, secrets.token_hex(12)
        database = ["--no-defaults", "--user=root", f"--datadir={folder}/db", f"--tmpdir={folder}"]
        database.append("--innodb-flush-log-at-trx-commit=0")
        self.run("mariadb-install-db", *database, "--skip-test-db")
        address = ["--bind-address=127.0.0.1", f"--port={ports['database']}", f"--socket={folder}/db.sock"]
        self._spawn("mariadbd", "mariadbd", *database, *address)
        client = ["mariadb", "--no-defaults", f"--socket={folder}/db.sock", "-e"]
        self._until(lambda: self.run(*client, "select 1", check=False))
        self.run(*client, f"grant all on slurm_acct_db.* to slurm@'127.0.0.1' identified by '{password}'")
        settings = {
            "AuthInfo": f"socket={folder}/munge.sock",
            "AuthType": "auth/munge",
            "CommunicationParameters": "NoInAddrAny",
            "DbdHost": "localhost",
            "DbdAddr": "127.0.0.1",
            "DbdPort": ports["dbd"],
            "SlurmUser": "root",
            "PidFile": folder / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "127.0.0.1",
            "StoragePort": ports["database"],
            "StorageUser": "slurm",
            "StoragePass": password,
            "PluginDir": releases.plugin_folder(),
            "PrivateData": private_data,
        }
        (folder / "slurmdbd.conf").touch(0o600)
        (folder / "slurmdbd.conf").write_text(_conf(settings))
        self._spawn("slurmdbd", "slurmdbd", "-D")
        self._until(lambda: self.run("sacctmgr", "list", "cluster", check=False))
        for change in (
            "add cluster lab",
            "add qos capped set MaxSubmitJobsPerUser=20",
            "add account science",
            f"add user {','.join(self._users)} account=science",
            f"modify user {','.join(self._users)} set qos=normal,capped defaultqos=normal",
        ):
            self.run("sacctmgr", "--immediate", *change.split())

    def _spawn(self, name, *command):
        command = ["setpriv", "--pdeathsig=TERM", *command]  # A test run that is killed leaves no daemon.
        with open(self.folder / f"{name}.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._daemons[name] = subprocess.Popen(
                command, env=self._environment, cwd=self.folder, start_new_session=True, **streams
            )

    def _end(self, name):
        daemon = self._daemons.pop(name)
        daemon.terminate()
        try:
            daemon.wait(20)
        except subprocess.TimeoutExpired:
            daemon.kill()
            daemon.wait()

    def _until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            if dead := [name for name, daemon in self._daemons.items() if daemon.poll() is not None]:
                raise OSError(f"{dead[0]} has exited")
            if time.monotonic() > deadline:
                raise TimeoutError("gave up waiting for the cluster")
            time.sleep(0.1)


def _conf(settings):
    return "".join(f"{name}={value}\n" for name, value in settings.items() if value is not None)


def free_ports(count):
    """They lie below MASTER_PORTS and the ports that the kernel hands out, so no job takes one meanwhile."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(10000, 20000)
        # A daemon binds its port only seconds later, and until then another test process must not choose it.
        reservation = socket.socket(socket.AF_UNIX)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
                reservation.bind(f"\0picklesubmit-test-port-{port}")
            except OSError:
                reservation.close()
                continue
        reservation.detach()  # It lasts as long as this process.
        ports.add(port)
    return ports
