"""The runner's entry: ``python start.py <submitter's Python version> <submission folder>``.

Each sweep has a copy of this file, beside an archive of picklesubmit and cloudpickle, so the node's Python
needs neither installed. The file keeps to syntax that old Pythons parse, so that a wrong version is reported
as such. It defines a single name because its namespace stands in for the user's script.
"""


def _picklesubmit_start() -> None:
    import gc
    import os
    import sys

    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spawned = __name__ == "__mp_main__"
    if not spawned:
        # Kept in the environment for processes that multiprocessing spawns; the task gets a bare argv.
        wanted, os.environ["PICKLESUBMIT_SUBMISSION"] = sys.argv[1:]
        del sys.argv[1:]
        found = ".".join(map(str, sys.version_info[:2]))
        if found != wanted:
            sys.stderr.write(
                f"picklesubmit: {sys.executable} is Python {found}, but the tasks were pickled by Python "
                f"{wanted}. Pickled code needs the same minor version: set python= to a Python {wanted}.\n"
            )
            sys.exit(78)  # EXIT_SETUP_FAILED, which cannot be imported yet.

    archive = os.path.join(here, "runner.zip")
    sys.path.insert(0, archive)
    # Imports create no garbage worth collecting, so looking for it, now or at exit, wastes time.
    gc.disable()
    from picklesubmit.picklerunner.worker import Worker

    gc.freeze()
    gc.enable()
    sys.path.append(sys.path.pop(0))  # The archive stays on the path, for the task's own process pools.
    worker = Worker(os.environ["PICKLESUBMIT_SUBMISSION"])
    if spawned:
        worker.define_script(globals())
    else:
        worker.main()


if __name__ in ("__main__", "__mp_main__"):
    _picklesubmit_start()
