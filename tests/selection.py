"""Which tests are repeated on other Pythons and Slurm releases, and which start first.

A test that is not named here runs on every Python if it needs no Slurm, and on every release if it needs
Slurm and lies in faults/. A single test opts out with the marker ``one_python`` or ``one_release``, and
back in with ``every_python``.
"""

# These test scheduling, the scripts or the folder, which are the same on every Python. Pickling, user code,
# options and stored sweeps must not be listed.
ONE_PYTHON = {
    "test_catalog.py",
    "test_chains.py",
    "test_damaged_sweeps.py",
    "test_groups.py",
    "test_guards.py",
    "test_identity.py",
    "test_large_sweeps.py",
    "test_local.py",
    "test_many_clients.py",
    "test_outages.py",
    "test_packing.py",
    "test_pruning.py",
    "test_resources.py",
    "test_restart_rules.py",
    "test_restarts.py",
    "test_scripts.py",
    "test_shared_folder.py",
    "test_taking_work.py",
    "test_windows.py",
}
# These are repeated only for the lowest versions of click, rich, pandas, matplotlib, joblib and Optuna.
LOWEST_VERSIONS = {
    "test_cli.py",
    "test_joblib.py",
    "test_metrics.py",
    "test_reports.py",
    "test_arguments_shown.py",
    "test_search.py",
}
# Their faults lie in the folder, or in replies that the test itself has spoilt.
ONE_RELEASE = {"test_shared_folder.py", "test_unreadable_replies.py"}
# `make quick` runs these, and the tests that are marked ``quick``.
QUICK = {
    "test_advice.py",
    "test_bash_names.py",
    "test_cloudpickle_internals.py",
    "test_inventory.py",
    "test_items.py",
    "test_options.py",
    "test_package.py",
    "test_parsers.py",
    "test_pickled_names.py",
    "test_profiles.py",
    "test_properties.py",
    "test_public_api.py",
    "test_records.py",
    "test_reducers.py",
    "test_sbatch_flags.py",
    "test_serialization.py",
    "test_spaces.py",
    "test_state.py",
}


def mark(item):
    parameters = set(item.callspec.id.split("-")) if hasattr(item, "callspec") else set()
    if {"slurm", "ssh"} & parameters or {"slurm", "custom_slurm"} & set(item.fixturenames):
        item.add_marker("slurm")
    if item.path.name in ONE_PYTHON and not item.get_closest_marker("every_python"):
        item.add_marker("one_python")
    if item.path.name in LOWEST_VERSIONS:
        item.add_marker("lowest_versions")
    if item.path.name in ONE_RELEASE or "ssh" in parameters:
        item.add_marker("one_release")
    if item.path.name in QUICK and not item.get_closest_marker("one_python"):
        item.add_marker("quick")


def long_ones_first(items, workers):
    """pytest-xdist gives each worker an equal run of the list, so each run begins with its share of them."""
    long = [item for item in items if item.get_closest_marker("long")]
    rest = [item for item in items if not item.get_closest_marker("long")]
    ordered = []
    for worker in range(workers):
        share = long[worker::workers]
        count = max(0, (len(items) - len(ordered)) // (workers - worker) - len(share))
        ordered += share + rest[:count]
        del rest[:count]
    return ordered
