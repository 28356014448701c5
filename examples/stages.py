"""Three stages: simulate an epidemic for each town, analyse each run, and merge the figures into a plot.

Run it again after editing a file in towns/, and only that town's tasks and the merge are redone.
"""

import json
import random
from pathlib import Path

import picklesubmit as ps

TOWNS = Path("towns")


def simulate(town):
    """The number of people who are ill on each day."""
    settings = json.loads(town.read_text())
    people, dice = settings["people"], random.Random(town.name)
    well, ill, days = people - 10, 10, []
    while ill:
        risk = settings["contacts"] * 0.05 * ill / people
        infected = sum(dice.random() < risk for _ in range(well))
        recovered = sum(dice.random() < 0.1 for _ in range(ill))
        well, ill = well - infected, ill + infected - recovered
        days.append(ill)
    return days


def analyse(simulation):
    days = simulation.result()
    return {"town": simulation.args[0].stem, "peak": max(days), "day": days.index(max(days))}


def merge(analyses):
    from matplotlib.figure import Figure

    rows = [analysis.result() for analysis in analyses if analysis.state == "done"]
    axes = (figure := Figure(layout="constrained")).subplots()
    axes.bar([row["town"] for row in rows], [row["peak"] for row in rows])
    axes.set_ylabel("ill at the peak")
    figure.savefig("peaks.png")
    return rows


def submit():
    """It returns at once, and the stages then need no client."""
    options = {"resume": True, "time": "10m", "mem": "1G"}
    simulations = ps.submit_array(simulate, sorted(TOWNS.glob("*.json")), name="simulate", **options)
    analyses = ps.submit_array(analyse, simulations, name="analyse", **options)
    merged = ps.submit_array(merge, [list(analyses)], name="merge", allow_failed=True, **options)
    return simulations, analyses, merged


if __name__ == "__main__":
    if not TOWNS.exists():
        TOWNS.mkdir()
        for contacts, name in enumerate(["Ash", "Birch", "Cedar", "Elm"], 3):
            (TOWNS / f"{name}.json").write_text(json.dumps({"people": 2000, "contacts": contacts}))
    simulations, analyses, merged = submit()
    print(*merged[0].result(), sep="\n")
    print(simulations.failures())
    print(simulations.usage())
