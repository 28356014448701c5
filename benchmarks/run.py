"""Medians of interleaved runs on the test cluster: ``make bench ARGS="--rounds 5 packed local"``."""

import argparse
import compileall
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from cluster import Cluster
from lab import releases
from measuring import SCALE_VARIABLE, Figures
from sides import SIDES

# Sides whose names begin so are also run with the last release's package, under their name and this suffix.
LAST_RELEASE, BESIDE_RELEASE, RELEASED = "c886c99", ("recording_", "starting_"), "_released"
# Each is the first figure over the second. A side's name alone stands for its seconds.
RATIOS = [
    ("elements_ours", "elements_floor"),
    ("elements_submitit", "elements_ours"),
    ("packed_ours", "packed_floor"),
    ("packed_ours", "packed_dask"),
    ("packed_ours", "packed_parsl"),
    ("uneven_ours", "uneven_dask"),
    ("uneven_ours", "uneven_parsl"),
    ("uneven_ours", "uneven_ours: ideal seconds"),
    ("array_ours", "array_dask"),
    *((f"{work}_ours", f"{work}_ray") for work in ("packed", "uneven", "array")),
    *((f"{work}_ours", f"{work}_hyperqueue") for work in ("thousand", "uneven")),
    ("million_ours", "million_ours: load and status seconds"),
    ("outcomes_failing", "outcomes_succeeding"),
    ("outcomes_failing: seconds with every outcome", "outcomes_succeeding: seconds with every outcome"),
    ("packed_100000", "packed_ours"),
    ("fed_5000", "fed_50"),
    ("asha_30000: CPU seconds", "asha_3000: CPU seconds"),
    ("stage_followers", "stage_plain"),
    ("tune_reused_ours", "tune_reused_ray"),
    ("tune_fresh_ours", "tune_fresh_ray"),
    ("shared_submitit", "shared_ours"),
    ("local_submitit", "local_ours"),
    *((name, name + RELEASED) for name in SIDES if name.startswith(BESIDE_RELEASE)),
    ("recording_small_files: seconds from the call", "recording_small_files_released: seconds from the call"),
]


def compile_every_side() -> None:
    """Where PYTHONDONTWRITEBYTECODE is set, each worker would otherwise compile its imports anew."""
    peers = ("submitit", "dask", "distributed", "dask_jobqueue", "parsl", "optuna", "ray", "hyperqueue")
    for name in ("picklesubmit", "cloudpickle", *peers):
        for folder in importlib.util.find_spec(name).submodule_search_locations:
            compileall.compile_dir(folder, quiet=1)


def unpack_last_release(folder: str) -> None:
    repository = Path(__file__).resolve().parents[1]
    archive = subprocess.check_output(["git", "-C", repository, "archive", LAST_RELEASE, "picklesubmit"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=1)


def run_once(cluster: Cluster, name: str, release: str) -> Figures:
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "SBATCH"))}
    environment["SLURM_CONF"] = str(cluster.conf)
    if name.endswith(RELEASED):
        environment["PYTHONPATH"] = release
    command = [sys.executable, Path(__file__).resolve().with_name("sides.py"), name.removesuffix(RELEASED)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            return json.loads(subprocess.check_output(command, cwd=folder, env=environment).splitlines()[-1])
        finally:
            cluster.drain_queue()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the sizes, for a quick trial")
    parser.add_argument(
        "prefixes", nargs="*", default=[""], help=f"beginnings of: {', '.join(sorted(SIDES))}"
    )
    arguments = parser.parse_args()
    os.environ[SCALE_VARIABLE] = str(arguments.scale)
    names = [name for name in sorted(SIDES) if name.startswith(tuple(arguments.prefixes))]
    released = [name + RELEASED for name in names if name.startswith(BESIDE_RELEASE)]
    names = sorted(names + released)

    compile_every_side()
    release = tempfile.TemporaryDirectory()
    if released:
        unpack_last_release(release.name)
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    releases.use(releases.USUAL)
    cluster = Cluster(MaxJobCount=30_000)  # A stage of 10,000 waits behind as many.
    try:
        for _ in range(arguments.rounds):
            for name in names:
                figures = run_once(cluster, name, release.name)
                print(name, figures, file=sys.stderr)  # The medians may be most of an hour away.
                for figure, value in figures.items():
                    samples[name, figure].append(value)
    finally:
        cluster.stop()
        release.cleanup()

    medians = {key: statistics.median(values) for key, values in samples.items()}
    for (name, figure), values in samples.items():
        print(f"{name:24} {medians[name, figure]:10.4g} {figure} ({min(values):.4g} to {max(values):.4g})")
    for over, under in RATIOS:
        first, second = ((*each.split(": "), "seconds")[:2] for each in (over, under))
        if first in medians and second in medians:
            print(f"{over} / {under} = {medians[first] / medians[second]:.2f}")


if __name__ == "__main__":
    main()
