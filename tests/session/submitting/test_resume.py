import os
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, has_started, open_gate, run_script, starts

import picklesubmit as ps


def test_only_the_rest_is_submitted_and_rows_follow_the_new_list(submit):
    def task(name):
        return gated(name), ps.context().index

    open_gate("done"), open_gate("left out")
    first = submit(task, ["done", "left out", "cancelled", "running"], name="tune", resume=True)
    has_started("running" if first[2].cancel() else None)
    first[0].result(PATIENCE)
    second = submit(task, ["new", "running", "cancelled", "done", "done"], name="tune", resume=True)
    open_gate()
    assert second.folder == first.folder
    assert second.results(PATIENCE) == [
        ("new", 4),
        ("running", 3),
        ("cancelled", 2),
        ("done", 0),
        ("done", 5),
    ]
    assert (len(starts("running")), len(ps.load("tune")), second[0].args) == (1, 5, ("new",))

    jobs = second.job_ids
    third = submit(task, ["left out"], name="tune", resume=True)
    assert (third.results(PATIENCE), third.job_ids, len(starts("left out"))) == ([("left out", 1)], jobs, 1)


def test_nothing_is_reused_without_resume_or_from_a_dry_run(local):
    dry = ps.submit_array(abs, [1], name="tune", dry_run=True)
    real = local(abs, [1], name="tune", resume=True)
    assert len({dry.folder, real.folder, local(abs, [1], name="tune").folder}) == 3
    assert ps.submit_array(abs, [1], name="tune", dry_run=True, resume=True).folder == dry.folder


@pytest.mark.parametrize(
    ("options", "message"), [({"resume": True}, "needs name="), ({"resume": "yes"}, "'anyway'")]
)
def test_bad_requests(local, options, message):
    with pytest.raises(ps.OptionError, match=message):
        local(abs, [1], **options)


def test_a_hidden_task_still_counts_as_live_and_is_cancelled(local):
    local(gated, ["hidden"], name="tune")
    sweep = local(gated, [], name="tune", resume=True)
    assert (len(sweep), sweep.is_live()) == (0, True)
    sweep.cancel()
    assert not sweep.is_live()


SCRIPT = """
import abc, collections, dataclasses, enum, functools, sys, typing
import numpy, picklesubmit as ps
import helper

SCALE = 2
TABLE = {"b", "a", "c"}
Pair = collections.namedtuple("Pair", "a b")

class Kind(enum.Enum):
    SMALL = 1

class Base(abc.ABC):
    __slots__ = ()
    @property
    def one(self):
        return 1
    @classmethod
    def make(cls):
        return cls

class Point(typing.NamedTuple):
    x: int = 0

@dataclasses.dataclass(frozen=True)
class Config(Base):
    size: int
    tags: frozenset = frozenset({"x", "y", "z"})
    kind: Kind = Kind.SMALL
    def area(self):
        return self.size * super().one

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

@functools.cache
def countdown(n):
    return n and countdown(n - 1)

@logged
def bonus(x, *, extra=0):
    'Nothing, so far.'
    return extra + len(TABLE) * countdown(2) * (x == Kind.SMALL)

def train(config, data, activate, pair):
    open("calls", "a").write(".")
    return activate(config.area() * SCALE) + bonus(0) + helper.OFFSET + int(data[0]) + Point().x

GRID = [1, 2]
items = [(Config(n), numpy.zeros(2000), lambda x: x, Pair(1, functools.partial(bonus, 1))) for n in GRID]
try:
    resume = sys.argv[1] if sys.argv[1:] else True
    print(ps.submit_array(train, items, name="tune", resume=resume, backend="local").results(120))
except ps.OptionError as error:
    print(error)
"""


@pytest.fixture
def first_run():
    Path("helper.py").write_text("OFFSET = 0")
    assert run_script(SCRIPT) == "[2, 4]\n"


def test_a_new_process_with_a_larger_grid_runs_only_what_is_new(first_run):
    assert (
        run_script("# Moved down.\n" + SCRIPT.replace("[1, 2]", "[3, 2, 1]").replace("so far", "yet"))
        == "[6, 4, 2]\n"
    )
    assert Path("calls").read_text() == "..."


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("+ bonus(0)", "- bonus(0)", "function train"),
        ("SCALE = 2", "SCALE = 3", "global SCALE"),
        ("extra=0", "extra=1", "function bonus"),
        ("n - 1", "n - n", "global countdown"),
        ("self.size *", "self.size +", "class Config"),
        ("OFFSET = 0", "OFFSET = 1", "helper.py"),
    ],
)
def test_changed_code_is_refused_by_name_unless_anyway(first_run, old, new, named):
    Path("helper.py").write_text("OFFSET = 0".replace(old, new))
    edited = SCRIPT.replace(old, new)
    changes = run_script(edited).partition("has changed: ")[2].partition(". Pass resume='anyway'")[0]
    assert changes in (named, f"file {os.path.abspath(named)}")
    assert run_script(edited, "anyway") == run_script(edited) == "[2, 4]\n"


def test_definitions_that_share_a_name_are_never_taken_for_one_another():
    source = """
        import enum, picklesubmit as ps

        scales = []
        for k in (2, 3, 4, 5):
            def scale(x, k=k):
                return k * x
            scales.append(scale)
        class Model:
            class Config:
                def __call__(self, x):
                    return "nested"
        class Config:
            def __call__(self, x):
                return "top"
        def apply(fn):
            return fn(1)

        def run(items):
            return ps.submit_array(apply, items, name="n", resume=True, backend="local")

        run([*scales[:2], Config()]).wait(120)
        sweep = run([scales[0], scales[2], Model.Config()])
        print(sweep.results(120), sweep.retry(apply, only=[0, 1, 2]).results(120), sweep[0].debug(apply))
    """
    assert run_script(source) == "[2, 4, 'nested'] [2, 4, 'nested'] 2\n"


def test_a_change_to_a_module_that_was_not_frozen_is_seen_too():
    source = """
        import helper, picklesubmit as ps
        try:
            ps.submit_array(helper.f, [()], name="n", resume=True, backend="local", snapshot=False).wait(120)
        except ps.OptionError as error:
            print(error)
    """
    for value, refused in ((1, False), (1, False), (22, True)):
        Path("helper.py").write_text(f"def f(): return {value}")
        assert ("helper.py" in run_script(source)) == refused
