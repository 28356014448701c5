"""The text of the scripts, and all quoting.

sbatch [group.sh ->] launch.sh -> srun helper.sh -> [container ->] python start.py

The bash is in batch/, for the scripts that Slurm queues, and in rank/, for helper.sh. Each module here
chooses the files for one script, and gives them their values.
"""

from .group import group_script
from .helper import Interpreter, helper_command, helper_script
from .keeper import KEEPER_PYTHONS, keeper_script
from .launch import launch_script
from .quoting import directive, quote

__all__ = [
    "KEEPER_PYTHONS",
    "Interpreter",
    "directive",
    "group_script",
    "helper_command",
    "helper_script",
    "keeper_script",
    "launch_script",
    "quote",
]
