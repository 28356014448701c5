"""Input past a limit is refused, and docs/reference/limits.md has the code's figures."""

import itertools
import re
from pathlib import Path

import pytest
from helpers import PATIENCE, REPOSITORY

import picklesubmit as ps
from picklesubmit.cli import json_values, logs
from picklesubmit.options import checks, layers, profiles, units, values
from picklesubmit.picklerunner import call_task
from picklesubmit.picklerunner.dependencies import disk, named, paths
from picklesubmit.picklerunner.metrics import checks as metrics
from picklesubmit.picklerunner.metrics import fields
from picklesubmit.picklerunner.search import space
from picklesubmit.session import items, memory_watch
from picklesubmit.session.display import argument_plot, metrics_table, table
from picklesubmit.session.payload import memmaps, partial_loading
from picklesubmit.session.searching import search
from picklesubmit.session.stages import columns
from picklesubmit.session.store import folder_names
from picklesubmit.session.submitting import resources
from picklesubmit.session.tracking import echo
from picklesubmit.session.usercode import freezing

pytestmark = pytest.mark.quick
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "days": units.DAY}


def highest_accepted(option):
    def is_refused(number):
        try:
            return not checks.read(option, number)
        except values.Expected:
            return True

    return next(filter(is_refused, range(1, 100_000))) - 1


def test_the_table_has_the_figures_of_the_code():
    rows = re.findall(
        r"^\| (.*?) \| (\d[\d,]*) ?(\w*) \|", (REPOSITORY / "docs/reference/limits.md").read_text(), re.M
    )
    assert {what: int(number.replace(",", "")) * UNITS.get(unit, 1) for what, number, unit in rows} == {
        "Tasks in a sweep": items.MOST_TASKS,
        "Entries in `only=`": items.MOST_TASKS,
        "New memory for the items of an iterable that has no length": memory_watch.MOST_BYTES,
        "Points of `ps.grid`": items.MOST_POINTS,
        "Points times axes of `ps.grid`": items.MOST_GRID_VALUES,
        "Different sets of options from `resources=`": resources.MOST_SETS,
        "Size of a read-only mapped file in a temporary folder": memmaps.MOST_BYTES_READ,
        "Entries in an option's list": values._MOST_ENTRIES,
        "Characters in an option's list": values._MOST_CHARACTERS,
        "Digits of a whole number": values._MOST_DIGITS,
        "Characters of a size or a duration": units._LONGEST_TEXT,
        "`time` and `max_time`": values._LONGEST_LIMIT,
        "`signal_delay`": highest_accepted("signal_delay"),
        "`tasks_at_once`": highest_accepted("tasks_at_once"),
        "Size of a file of profiles": profiles._MOST_BYTES,
        "Nesting in a file of profiles": profiles._DEEPEST,
        "A sweep's name, in the name of its folder": len(folder_names.slug("n" * 1000)),
        "Tasks in a search, `n`": search.MOST_TRIALS,
        "Arguments in `plot(by=)`": argument_plot.MOST_PANELS,
        "Size of an input's argument in a later table": columns.MOST_BYTES,
        "Output that a dry run shows of each stream of a task": echo.MOST_BYTES,
        "Choices for one key": space.MOST_CHOICES,
        "A name or an argument in `status` and `tasks`": metrics_table._LONGEST_TEXT,
        "Size of the arguments that a display loads": partial_loading.MOST_BYTES_LOADED,
        "Size of all frozen files": freezing.MOST_BYTES,
        "Frozen files": freezing.MOST_FILES,
        "Size of a package's data file": freezing.LARGEST_DATA_FILE,
        "Files in a package's folder that has no code": freezing._MOST_DATA_FILES,
        "Nesting of folders without code, outside packages": freezing._DEEPEST_WITHOUT_CODE,
        "Entries without code at the start of a folder": freezing._MOST_ENTRIES_WITHOUT_CODE,
        "Size of a file that is compared by its content": disk.LARGEST_DIGESTED,
        "Paths that a task records singly": paths.MOST_RECORDED_SINGLY,
        "Entries read in one folder, after that": paths.MOST_IN_A_FOLDER,
        "Subfolders that count as a whole, in one folder": paths.MOST_WHOLE_SUBFOLDERS,
        "Objects of a call that are searched for paths": named.MOST_OBJECTS,
        "Fields on one level of a nested argument or result": fields._MOST_FIELDS,
        "Parts of a nested argument or result": fields._MOST_PARTS,
        "Dotted columns from one column, over all rows": table._MOST_DOTTED_COLUMNS,
        "Nesting that is split into dotted columns": fields._DEEPEST,
        "A reported step": metrics._LARGEST_INTEGER,
        "Characters in an exported cell": json_values._MOST_CHARACTERS,
        "Nesting in an exported cell": json_values._DEEPEST,
        "An exported integer": json_values._MOST_BITS,
        "A line in `picklesubmit logs`": logs._LONGEST_LINE,
        "The text of a task's error, and of its traceback": call_task._LONGEST_TEXT,
    }


def test_every_option_refuses_an_iterable_that_never_ends(monkeypatch):
    monkeypatch.setattr(values, "_MOST_ENTRIES", 100)
    for name, entry in itertools.product([*checks.CHECKS, "alternatives"], ["a", 1, {}]):
        with pytest.raises(ps.OptionError, match=f"^{name}="):
            layers.normalise({name: itertools.repeat(entry)})


@pytest.mark.parametrize("name", ["partition", "snapshot", "dependency", "setup_commands"])
def test_long_entries_count_by_their_characters(name):
    with pytest.raises(ps.OptionError, match="a list that ends"):
        layers.normalise({name: ("x" * 10**6 + str(number) for number in itertools.count())})


def test_an_iterator_that_ends_is_read_once():
    assert layers.normalise({"container_mounts": iter(["/data"])}) == {"container_mounts": ["/data"]}


def test_alternatives_that_contain_themselves_are_refused():
    entries = [{}]
    entries[0]["alternatives"] = entries
    with pytest.raises(ps.OptionError, match="no alternatives inside"):
        layers.normalise({"alternatives": entries})


@pytest.mark.one_python
def test_only_refuses_an_iterable_that_never_ends(local):
    sweep = local(abs, [1]).wait(PATIENCE)
    for action in (sweep.cancel, sweep.prune, sweep.retry):
        with pytest.raises(ps.OptionError, match="only= has more than 2,000,000"):
            action(only=itertools.repeat(0))


@pytest.mark.parametrize(("axes", "size"), [(22, 2), (7, 9), (20_000, 2)])
def test_a_grid_that_would_fill_the_memory_is_refused(axes, size):
    with pytest.raises(ps.OptionError, match=f"limit is .* for {axes:,} axes"):
        ps.grid(**{f"axis{number}": range(size) for number in range(axes)})


BAD_PROFILES = {
    "large": ("#" * 300_000, "larger than 256 KiB"),
    "open lists": ("gres = " + "[" * 9000, "32 deep"),
    "closed lists": ("gres = " + "[" * 40 + "]" * 40, "32 deep"),
    "tables": ("environment = " + "{a = " * 9000, "32 deep"),
    "dotted key": ("a" + ".'a'" * 50_000 + " = 1", "32 deep"),
    "dotted heading": ("[a" + " . a" * 50_000 + "]", "32 deep"),
    "number": ("nodes = " + "1" * 9000, "thousands of digits|nodes=.* is not valid"),
    "hexadecimal": ("gpus = 0x" + "f" * 9000, "gpus=.* is not valid"),
    "size": (f"mem = '{'1' * 9000}G'", "mem=.* is not valid"),
    "duration": (f"time = '{'1' * 9000}h'", "time=.* is not valid"),
}


@pytest.mark.parametrize(("text", "words"), BAD_PROFILES.values(), ids=list(BAD_PROFILES))
def test_a_profile_past_a_limit_is_refused_by_its_name(text, words):
    Path("picklesubmit.toml").write_text(text)
    with pytest.raises(ps.OptionError, match=rf"picklesubmit\.toml.*({words})"):
        profiles.merge_with_files({})
