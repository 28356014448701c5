"""One timed run of one side of a benchmark, in a process of its own: ``python sides.py NAME``.

Imports are done before the clock starts. The figures are printed as JSON.
"""

import json
import sys

import client
import feeding
import floors
import opens
import ours
import recording
import searching
import stages
import starting
import training
import with_dask
import with_hyperqueue
import with_parsl
import with_ray
import with_submitit

import picklesubmit as ps

SIDES = {
    name: function
    for module in (
        client,
        feeding,
        floors,
        opens,
        ours,
        recording,
        searching,
        stages,
        starting,
        training,
        with_dask,
        with_hyperqueue,
        with_parsl,
        with_ray,
        with_submitit,
    )
    for name, function in vars(module).items()
    if hasattr(function, "is_side")
}

if __name__ == "__main__":
    # Loads the whole client, and starts nothing.
    ps.submit_array(abs, [], backend="local", folder="warm-up").delete()
    print(json.dumps(SIDES[sys.argv[1]]()))
