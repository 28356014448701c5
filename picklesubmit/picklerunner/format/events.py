"""The name of every kind of record. docs/internals/folder-format.md lists their facts and payloads.

The strings are stored, so they never change, even where the code has another word for the thing. A reader
skips any event that it does not know.
"""

# What the client writes for the nodes: function.rec, shared.rec, code.rec and inputs/.
FUNCTION = "function"
SCRIPT_STATE = "surroundings"
CHANGES = "changes"
DEFINITIONS = "definitions"
SHARED = "shared"
INDEX = "index"
FILE = "file"
INPUT = "input"
# What the client writes for itself: inherited.rec.
INHERITED = "inherited"

# What a task writes: its checkpoint, and its outcomes in attempts/.
CHECKPOINT = "checkpoint"
START = "start"
CHOICE = "choice"
DONE = "done"
ERROR = "error"
REPORT = "report"
OUTRANKED = "outranked"
FINISHING = "finishing"

# What tasks write for one another: in rungs/ and trials/, and from rank 0 to the other ranks.
RUNG = "rung"
TRIAL = "trial"
RANK_SYNC = "agreement"

# What the packer adds to the outcomes of a packed task.
FAILED = "failed"
SETBACK = "setback"
PAUSED = "paused"
CHARGED = "charged"
STOPPED = "stopped"
SUMMARY = "summary"

# The last record in a file of outcomes, which tells the launcher what to do next.
FINISHED = "finished"
REQUEUE = "requeue"
CONCLUDED = "concluded"
CONTINUE = "continue"

# What clients and the local supervisor write in notes/.
JOB = "job"
END = "end"
CANCEL = "cancel"
BLOCKED = "blocked"
PRUNE = "prune"
DAMAGED = "damaged"
FED = "fed"
GROWTH = "growth"
REFUSAL = "refusal"
TROUBLE = "trouble"
# What feeders find out about the site: that the nodes cannot queue jobs, or that they have; and that a
# keeper must ask for as much as a task.
STRANDED = "stranded"
NODES_SUBMIT = "nodessubmit"
FULL_KEEPER = "fullkeeper"

# What the nodes write in notes/.
HALTED = "halted"
BAD_NODE = "badnode"
NODE = "node"
