"""One timed run of one side of a benchmark, in a process of its own: ``python sides.py NAME``.

Imports are done before the clock starts. The figures are printed as JSON.
"""

import importlib
import json
import sys

from measuring import SIDES

import picklesubmit as ps

# Importing each adds its sides to the list.
for module in ("ours", "client", "opens", "floors", "with_submitit", "with_dask", "with_parsl"):
    importlib.import_module(module)

if __name__ == "__main__":
    # Loads the whole client, and starts nothing.
    ps.submit_array(abs, [], backend="local", folder="warm-up").delete()
    print(json.dumps(SIDES[sys.argv[1]]()))
