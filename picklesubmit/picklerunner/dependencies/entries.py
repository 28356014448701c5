"""The format of the lines in ``used/``. The kinds and the order of fields are stored, so never change."""

from __future__ import annotations

from typing import Any, NamedTuple

READ = "read"
# Files that may have been read unseen: those in the arguments or in a command, and those in the function.
NAMED, MENTIONED = "named", "mentioned"
# A named file has changed while the task ran, or a missing one has appeared. It is taken for an output.
ALTERED = "altered"
LISTED = "listed"
WROTE = "wrote"
# The value of such an entry, if the task has made a folder.
NEW_FOLDER = "folder"
# These stand for all the files below a folder, once there are too many to record singly.
READ_FOLDER, WROTE_FOLDER = "read-folder", "wrote-folder"
# The task has read a checkpoint, or a file that an earlier attempt left in its workdir.
CONTINUED = "continued"
# The task has written something, so what it had read until then can affect a later attempt.
SAVED = "saved"
VARIABLE = "variable"
# The name of such an entry, if the task has copied or searched the whole environment.
ALL_VARIABLES = "*"
# The name of such an entry, if the task has read the script's arguments.
COMMAND_LINE = "sys.argv"
PACKAGES = "packages"
# The task has read outcomes of another sweep; or has opened another sweep by its name.
OUTCOME, LOADED = "outcome", "loaded"

# The site of what is recorded only once in a process, and holds for all of its later tasks.
WHOLE_PROCESS = 0


class Entry(NamedTuple):
    task: int
    # Where the task's start is in the process's outcomes, which puts packed tasks in order.
    start: int
    # A number for the place in the user's code. It is None if no later task can have had this from a cache.
    site: int | None
    kind: str
    name: str
    value: Any
