"""One host's view of a shared folder, as out of date as NFS allows: lagging_folder.py SECONDS REAL VIEW

- What a look-up found is believed for SECONDS, be it a file's size or that there is no such file.
- Opening a file looks it up anew, unless it is believed absent. Listing a folder ends such beliefs.
- Writes reach the other hosts when the file is closed or synced, or else after SECONDS.
- An append goes where this host believes the file to end.
- While there is a file named REAL.fault, everything fails with the error whose number it holds.

It runs on Debian's own Python, for python3-fusepy.
"""

import contextlib
import errno
import os
import sys
import threading
import time

import fusepy

_ATTRIBUTES = ("ino", "mode", "nlink", "uid", "gid", "size", "atime", "mtime", "ctime")


class View(fusepy.Operations):
    def __init__(self, lag, real):
        self._lag, self._real = lag, real
        # By path: when it was looked up, and its attributes or None.
        self._beliefs = {}
        # Writes that the other hosts cannot see yet, oldest first: time, path, descriptor, offset, bytes.
        self._held = []
        self._lock = threading.Lock()

    def __call__(self, operation, path, *arguments):
        number = 0
        with contextlib.suppress(FileNotFoundError), open(f"{self._real}.fault") as fault:
            number = int(fault.read() or errno.EIO)
        if number and operation != "release":
            raise fusepy.FuseOSError(number)
        with self._lock:
            return super().__call__(operation, self._real + (path or ""), *arguments)

    def init(self, _):
        threading.Thread(target=self._write_back, daemon=True).start()

    def _write_back(self):
        while True:
            time.sleep(0.25)
            with self._lock:
                for path in {path for when, path, *_ in self._held if when + self._lag < time.monotonic()}:
                    self._send(path)

    def _send(self, path):
        for _, written, descriptor, offset, data in self._held:
            if written == path:
                os.pwrite(descriptor, data, offset)
        self._held = [write for write in self._held if write[1] != path]

    def _forget(self, *paths):
        for path in paths:
            self._send(path)
            self._beliefs.pop(path, None)

    def _make(self, path, action):
        self._forget(path)
        is_new = not os.path.lexists(path)
        result = action()
        if is_new:
            os.lchown(path, *fusepy.fuse_get_context()[:2])
        return result

    def getattr(self, path, file=None):
        when, attributes = self._beliefs.get(path, (-self._lag, None))
        if when + self._lag < time.monotonic() or (file and not attributes):
            self._send(path)
            found = os.fstat(file.fh) if file else os.lstat(path) if os.path.lexists(path) else None
            attributes = found and {f"st_{name}": getattr(found, f"st_{name}") for name in _ATTRIBUTES}
            self._beliefs[path] = time.monotonic(), attributes
        if not attributes:
            raise fusepy.FuseOSError(errno.ENOENT)
        return attributes

    def readdir(self, path, _):
        names = os.listdir(path)
        for child in (os.path.join(path, name) for name in names):
            if self._beliefs.get(child, (0, True))[1] is None:
                del self._beliefs[child]
        return [".", "..", *names]

    def open(self, path, file):
        self._forget(path)
        file.fh = os.open(path, file.flags & os.O_ACCMODE)
        file.direct_io = bool(file.flags & os.O_APPEND)

    def create(self, path, mode, file):
        flags = os.O_CREAT | file.flags & (os.O_ACCMODE | os.O_EXCL | os.O_TRUNC)
        file.fh = self._make(path, lambda: os.open(path, flags, mode))
        file.direct_io = bool(file.flags & os.O_APPEND)

    def read(self, path, size, offset, file):
        self._send(path)
        end = min(offset + size, self.getattr(path, file)["st_size"])
        return os.pread(file.fh, max(0, end - offset), offset)

    def write(self, path, data, offset, file):
        attributes = self.getattr(path, file)
        offset = attributes["st_size"] if file.flags & os.O_APPEND else offset
        attributes["st_size"] = max(attributes["st_size"], offset + len(data))
        self._held.append((time.monotonic(), path, file.fh, offset, data))
        return len(data)

    def flush(self, path, *_):
        self._send(path)

    fsync = flush

    def release(self, _, file):
        for path in {write[1] for write in self._held if write[2] == file.fh}:
            self._send(path)
        os.close(file.fh)

    def rename(self, old, new):
        new = self._real + new
        moved = (f"{old}/", f"{new}/")
        self._forget(*(path for path in list(self._beliefs) if f"{path}/".startswith(moved)))
        os.rename(old, new)

    def mkdir(self, path, mode):
        self._make(path, lambda: os.mkdir(path, mode))

    def symlink(self, path, target):
        self._make(path, lambda: os.symlink(target, path))

    def readlink(self, path):
        return os.readlink(path)

    def statfs(self, path):
        space = os.statvfs(path)
        return {name: getattr(space, name) for name in dir(space) if name.startswith("f_")}

    def _changing(change):
        def operation(self, path, *arguments):
            self._forget(path)
            change(path, *arguments)

        return operation

    chmod, chown, rmdir, unlink = map(_changing, (os.chmod, os.lchown, os.rmdir, os.unlink))
    truncate = _changing(lambda path, length, file=None: os.truncate(path, length))
    # fusepy gives "now" as the first second of 1970.
    utimens = _changing(lambda path, times: os.utime(path, times if times and times[1] > 2 else None))


if __name__ == "__main__":
    seconds, real, view = sys.argv[1:]
    os.umask(0)
    uncached = dict.fromkeys(("attr_timeout", "entry_timeout", "negative_timeout"), 0)
    switches = dict.fromkeys(("foreground", "nothreads", "allow_other", "default_permissions"), True)
    fusepy.FUSE(View(float(seconds), real), view, raw_fi=True, big_writes=True, **uncached, **switches)
