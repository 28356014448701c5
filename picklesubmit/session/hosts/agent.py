"""The program that runs on the login node. Its source is sent over SSH, so nothing is installed there.

A login node's own Python may be as old as 3.6, so this keeps to that, and to the standard library.

Each frame is a line of JSON, followed by as many bytes as its "size" says. The client sends one frame that
names a request, and the agent answers with any number of frames and then one that has "result" or "error".
"""

import json
import os
import re
import select
import shutil
import signal
import stat
import subprocess
import sys
import time
import zlib
from typing import Any, BinaryIO, Dict, Iterator, List, Optional, Tuple

BLOCK = 1 << 20
MIRRORED = ("attempts", "notes", "logs")

_TAIL_BYTES = 256
_IDLE_SECONDS = 600
_SECONDS_FOR_LOGIN = 20
# Lustre and others keep times in whole seconds. The rest is a margin for the file server's clock.
_SECONDS_OF_A_COARSE_TIME = 5
_PRINT_ENVIRONMENT = "import json, os; print('\\npicklesubmit-environment', json.dumps(dict(os.environ)))"


def unsettled_files(root: str, folder: str, settled: List[List[int]], offsets: Dict[str, int]) -> List[str]:
    """The files of the elements that the client still follows.

    ``settled`` lists the other elements, as [first, last] ranges. ``offsets`` gives each job's first element.
    """
    skipped = {element for first, last in settled for element in range(first, last + 1)}
    names = []
    for name in os.listdir(os.path.join(root, folder)) if os.path.isdir(os.path.join(root, folder)) else ():
        own, of_job = re.match(r"(\d+)\.", name), re.match(r"job-(\d+)[_+](\d+)\.", name)
        element = int(own.group(1)) if own else None
        if of_job and of_job.group(1) in offsets:
            element = offsets[of_job.group(1)] + int(of_job.group(2))
        if element not in skipped and not name.startswith("."):
            names.append(folder + "/" + name)
    return names


def tail_checksum(file: BinaryIO, size: int) -> int:
    """Tells a file that has only grown from one that was cut short and written again."""
    file.seek(max(0, size - _TAIL_BYTES))
    return zlib.crc32(file.read(min(size, _TAIL_BYTES)))


class Agent:
    def __init__(self) -> None:
        self._in, self._out = sys.stdin.buffer, sys.stdout.buffer
        self._environment: Dict[str, str] = {}

    def serve(self) -> None:
        signal.signal(
            signal.SIGHUP, lambda *_: None
        )  # Outlive a hang-up, to record a running sbatch's reply.
        os.chdir(os.path.expanduser("~") if os.path.isdir(os.path.expanduser("~")) else "/")
        self._send({"result": None})
        while select.select([self._in], [], [], _IDLE_SECONDS)[0]:
            line = self._in.readline()
            if not line.endswith(b"\n"):
                return
            request = json.loads(line.decode())
            try:
                self._send({"result": getattr(self, request.pop("request"))(**request)})
            except OSError as error:
                self._send({"error": str(error)})

    def describe(self) -> Dict[str, Any]:
        import pwd  # The client imports this module too, and Windows lacks pwd.

        environment = self._login_environment()
        return {
            "uid": os.getuid(),
            "user": pwd.getpwuid(os.getuid()).pw_name,
            "home": os.path.expanduser("~"),
            "name": os.uname().nodename,
            "has_slurm": bool(shutil.which("sbatch", path=environment.get("PATH"))),
            "defaults": {name: value for name, value in environment.items() if name.startswith("SBATCH_")},
            "environment": environment,
        }

    def look(self, source: str, questions: List[List[Any]]) -> List[Any]:
        """Each question is the name of a function that ``source`` defines, and then its arguments."""
        functions: Dict[str, Any] = {}
        exec(source, functions)
        return [functions[question[0]](*question[1:]) for question in questions]

    def run(
        self, command: List[str], without: str, adding: Dict[str, str], timeout: float, once: Optional[str]
    ) -> Any:
        """``once`` is a file for the reply. If it is there already, the command is not run again."""
        kept = {
            name: text for name, text in self._login_environment().items() if not re.fullmatch(without, name)
        }
        if once:
            try:
                open(once, "x").close()
            except FileExistsError:
                return _await_reply(once, timeout)
        reply = _run(command, dict(kept, **adding), timeout)
        if once:
            with open(once, "w") as file:
                json.dump(reply, file)
        return reply

    def missing(self, root: str, names: List[str]) -> List[str]:
        return [name for name in names if not os.path.exists(os.path.join(root, name))]

    def put(self, root: str, folders: List[str]) -> None:
        """Store the files that follow. Even after an error all frames are read, to stay in step."""
        problem = None
        for header, data in self._frames():
            try:
                if problem is None:
                    _store(root, header, data)
            except OSError as error:
                problem = error
        if problem:
            raise problem
        for name in folders:
            os.makedirs(os.path.join(root, name), exist_ok=True)

    def pull(self, root: str, have: Dict[str, List[int]], **skipping: Any) -> None:
        """Send what the client lacks.

        Markers are read first and sent last, and logs the other way round. So the client never sees that an
        attempt has ended before it has the outcome, nor an outcome before it has the log.
        """
        markers = {}
        for name in unsettled_files(root, "attempts", **skipping):
            if name.endswith(".marker"):
                with open(os.path.join(root, name), "rb") as file:
                    markers[name] = file.read()
        pieces = [
            piece
            for folder in MIRRORED
            for name in unsettled_files(root, folder, **skipping)
            if not name.endswith(".marker")
            for piece in _new_piece(root, name, have.get(name))
        ]
        for name, start, end in reversed(pieces):
            with open(os.path.join(root, name), "rb") as file:
                file.seek(start)
                for offset in range(start, max(end, 1), BLOCK):
                    self._send({"name": name, "offset": offset}, file.read(min(BLOCK, end - offset)))
        for name, content in sorted(markers.items()):
            if have.get(name) != [len(content), zlib.crc32(content[-_TAIL_BYTES:])]:
                self._send({"name": name, "offset": 0}, content)

    def get(self, root: str, have: Dict[str, List[int]], only: Optional[str]) -> List[str]:
        """Send the files under ``root`` whose stamp differs from ``have``. Returns every name."""
        os.stat(os.path.dirname(os.path.dirname(root)))  # A sweep that is away must not look empty.
        names = []
        for name in _files_under(root, only):
            try:
                file = open(os.path.join(root, name), "rb")  # noqa: SIM115
            except FileNotFoundError:  # The task has just removed it.
                continue
            with file:
                details = os.fstat(file.fileno())
                stamp, size = _stamp(details), details.st_size
                for offset in range(0, max(size, 1), BLOCK) if not stamp or stamp != have.get(name) else ():
                    header = {"name": name, "offset": offset, "last": offset + BLOCK >= size, "stamp": stamp}
                    self._send(header, file.read(BLOCK))
            names.append(name)
        return names

    def remove(self, path: str) -> None:
        """Remove a sweep or a submission. It is moved first, so that dying tasks cannot add to it."""
        if os.path.isdir(path):
            doomed = os.path.join(os.path.dirname(path), ".deleted-" + os.urandom(4).hex())
            os.rename(path, doomed)
            shutil.rmtree(doomed, ignore_errors=True)

    def _login_environment(self) -> Dict[str, str]:
        """Slurm and `module` are often set up only for a login, so commands get a login's variables."""
        if not self._environment:
            command = ["bash", "-l", "-c", 'exec "$0" -I -c "$1"', sys.executable, _PRINT_ENVIRONMENT]
            found = re.search(
                r"\npicklesubmit-environment (.*)", _run(command, dict(os.environ), _SECONDS_FOR_LOGIN)[1]
            )
            login = json.loads(found.group(1)) if found else {}
            entries = (login.get("PATH", "") + ":" + os.environ.get("PATH", "")).split(":")
            self._environment = dict(os.environ, **login)
            self._environment["PATH"] = ":".join(sorted(set(filter(None, entries)), key=entries.index))
        return self._environment

    def _frames(self) -> Iterator[Tuple[Dict[str, Any], bytes]]:
        while True:
            line = self._in.readline()
            header = json.loads(line.decode()) if line.endswith(b"\n") else sys.exit()
            if "name" not in header:
                return
            data = self._in.read(header["size"])
            yield (header, data) if len(data) == header["size"] else sys.exit()

    def _send(self, header: Dict[str, Any], data: bytes = b"") -> None:
        self._out.write(json.dumps(dict(header, size=len(data))).encode() + b"\n" + data)
        if "name" not in header or len(data) > _TAIL_BYTES:
            self._out.flush()


def _run(command: List[str], environment: Dict[str, str], timeout: float) -> Tuple[Optional[int], str, str]:
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
    except OSError as error:
        return 127, "", "cannot run {}: {}".format(command[0], error.strerror)
    with process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expiry:
            os.killpg(process.pid, signal.SIGKILL)
            said = (expiry.stderr or b"").decode(errors="replace")
            return None, "", "{}{} timed out after {:g} s".format(said, command[0], timeout)
    return process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace")


def _await_reply(path: str, timeout: float) -> Any:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            with open(path) as file:
                return json.load(file)
        except ValueError:
            time.sleep(0.1)
    return None, "", "the connection dropped, and the command's reply was lost"


def _store(root: str, header: Dict[str, Any], data: bytes) -> None:
    """Write a draft, and rename it when whole. Its name has our pid, as an earlier agent may still write."""
    path = os.path.join(root, header["name"])
    draft = "{}.{}.part".format(path, os.getpid())
    if not header["offset"]:
        os.makedirs(root, 0o700, exist_ok=True)
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(draft, "ab" if header["offset"] else "wb") as file:
        file.write(data)
    if header["last"]:
        os.chmod(draft, header["mode"])
        os.replace(draft, path)


def _stamp(details: os.stat_result) -> List[int]:
    """What tells a file from its next version. It is empty if the file may yet change under the same time."""
    if details.st_mtime_ns % 10**9 == 0 and abs(time.time() - details.st_mtime) < _SECONDS_OF_A_COARSE_TIME:
        return []
    return [details.st_size, details.st_mtime_ns, details.st_ino]


def _files_under(root: str, only: Optional[str]) -> Iterator[str]:
    """The folders above are listed first, because NFS caches that a name was missing."""
    for folder in (os.path.dirname(os.path.dirname(root)), os.path.dirname(root)):
        if os.path.isdir(folder):
            os.listdir(folder)
    for folder, _, names in os.walk(root):
        for path in (os.path.join(folder, name) for name in names):
            if os.path.isfile(path) and only in (None, os.path.relpath(path, root)):
                yield os.path.relpath(path, root)
        if only:
            return


def _new_piece(root: str, name: str, have: Optional[List[int]]) -> List[Tuple[str, int, int]]:
    """The part of the file that the client lacks, in a list that is empty if there is none.

    A log may be a link to a device or to nothing, and is then skipped.
    """
    path = os.path.join(root, name)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return []
        with open(path, "rb") as file:  # Opening makes NFS fetch the true size.
            size = os.fstat(file.fileno()).st_size
            if have is None or have[0] > size or tail_checksum(file, have[0]) != have[1]:
                return [(name, 0, size)]
    except OSError:
        return []
    return [(name, have[0], size)] if size > have[0] else []


if __name__ == "__main__":
    Agent().serve()
