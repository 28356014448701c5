"""The text of the scripts, and all quoting. No I/O happens here.

sbatch [group.sh ->] launch.sh -> srun helper.sh -> [container ->] python start.py
"""

from .group import group_script
from .helper import helper_command, helper_script
from .interpreter import Interpreter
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
