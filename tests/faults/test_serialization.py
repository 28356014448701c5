"""A SerializationError names the object to blame, and speaks of versions only with reason."""

import collections
import dataclasses
import functools
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import PATIENCE

import picklesubmit as ps
from picklesubmit.session.payload import unpicklable

SCRIPT = """
class Fragile:
    def __init__(self): self.size = 1
    def __setstate__(self, state): raise ValueError("no device")
class Guarded:
    LOCK = lock
class Derived(Guarded): pass
class Reads:
    @staticmethod
    def make(): return lock
    @property
    def size(self): return 1
class Sized:
    @property
    def size(self): return lock
class Drops:
    def __init__(self): self.dropped, self.kept = lock, [lock]
    def __getstate__(self): return {"kept": self.kept}
class Reduces:
    def __init__(self): self.inner = {"a": lock}
    def __reduce__(self): return Reduces, (self.inner,)
class Refuses:
    def __init__(self): self.lock = lock
    def __getstate__(self): raise RuntimeError("never")
class Slotted:
    __slots__ = ("__hidden",)
    def __init__(self): self.__hidden = lock
class Unhashable:
    def __init__(self): self.name = "a"
    def __getstate__(self): return {"other": 1}
    def __hash__(self): return hash(self.name)
TABLE = {"good": [1, 2], "bad": Fragile()}
def helper(): return TABLE
def train(): return helper()
def with_default(x, guard=lock, other=1): pass
"""


def script():
    namespace = {"__name__": "__main__", "lock": threading.Lock()}
    exec(SCRIPT, namespace)
    return SimpleNamespace(**namespace)


def nested(wrap, innermost, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), innermost)


def with_a_cycle(s):
    parent = SimpleNamespace(child=SimpleNamespace(), lock=s.lock)
    parent.child.parent = parent
    return parent


LOCK = ", which is a _thread.lock"
UNPICKLABLE = [
    (lambda s: s.Derived(), f"x -> class Derived -> base class Guarded.LOCK{LOCK}"),
    (lambda s: s.Reads, f"x.make -> global lock{LOCK}"),
    (lambda s: s.Sized, f"x.size.fget -> global lock{LOCK}"),
    (lambda s: s.Drops(), f"x.kept[0]{LOCK}"),
    (lambda s: s.Reduces(), f"x.inner['a']{LOCK}"),
    (lambda s: s.Refuses(), "x, which is a __main__.Refuses: never"),
    (lambda s: s.Slotted(), f"x._Slotted__hidden{LOCK}"),
    (lambda s: s.with_default, f"x -> default of guard{LOCK}"),
    (lambda s: functools.partial(print, end=s.lock), f"x.keywords['end']{LOCK}"),
    (lambda s: collections.namedtuple("Pair", "a b")(1, s.lock), f"x.b{LOCK}"),
    (lambda s: collections.deque([1, s.lock]), f"x[1]{LOCK}"),
    (lambda s: collections.defaultdict(list, a=s.lock), f"x['a']{LOCK}"),
    (lambda s: dataclasses.make_dataclass("Config", ["guard"])(s.lock), f"x.guard{LOCK}"),
    (lambda s: {s.lock: 1}, f"x -> a key{LOCK}"),
    (lambda s: [(n for n in "a")], "x[0], which is a generator"),
    (with_a_cycle, f"x.lock{LOCK}"),
    (lambda s: nested(lambda a: [a], {"end": s.lock}, 80), f"x{'[0]' * 11} ... {'[0]' * 11}['end']{LOCK}"),
    (
        lambda s: {"chain": nested(lambda a: collections.UserList([a]), None, 30_000)},
        "x['chain'].data, which is a list that is nested too deeply",
    ),
]


@pytest.mark.parametrize(("make", "words"), UNPICKLABLE, ids=range(len(UNPICKLABLE)))
def test_the_part_that_cannot_be_pickled_is_named(make, words):
    assert f"Cannot pickle {words}" in str(unpicklable.explain(TypeError(), {"x": make(script())}))


def test_a_failure_that_does_not_come_again_blames_no_part(local):
    class Once:
        def __reduce__(self):
            if not vars(self):
                self.has_failed = True
                raise OSError("busy")
            return int, ()

    with pytest.raises(ps.SerializationError, match="Cannot pickle item 1 -> args: busy"):
        local(id, [0, Once()])


class Lacking:
    """As if another version of an installed library had pickled it."""

    def __reduce__(self):
        return getattr, (pytest.Item, "renamed")


def test_failures_on_the_node_and_on_the_way_back_are_located(local):
    s = script()
    fragile, unhashable = s.Fragile, s.Unhashable
    large = SimpleNamespace(padding="x" * 10_000, part=fragile())

    def fail(attachment):
        raise KeyError(attachment)

    def checkpoint(make):
        ps.context().save_checkpoint({"model": make()})
        ps.context().load_checkpoint()

    def hidden():
        namespace = {}
        exec(Path("hidden.py").read_text(), namespace)
        return {"model": [namespace["made"]]}

    Path("hidden.py").write_text(
        "import sys, types; sys.modules['gone'] = gone = types.ModuleType('gone')\n"
        "gone.Net = type('Net', (), {'__module__': 'gone'}); made = gone.Net()"
    )
    broken = ", while loading Fragile: ValueError: no device"
    cases = [
        (s.train, f"on the node, at arguments{broken}"),
        ({"job": [0, fragile()]}, f"on the node, at arguments{broken}"),
        ([{unhashable(): 1}], "on the node, at arguments, while loading Unhashable: AttributeError"),
        (lambda: {"model": SimpleNamespace(lock=threading.Lock())}, f"at result['model'].lock{LOCK}"),
        (lambda: {"a": (1, fragile())}, f"loaded here, at result{broken}"),
        (hidden, "at result, while loading gone.Net: ModuleNotFoundError"),
        (lambda: fail(threading.Lock()), "could not be pickled, at exception."),
        (lambda: fail(fragile()), "at exception, while loading Fragile: ValueError('no device')"),
        (lambda: checkpoint(threading.Lock), f"at checkpoint['model']{LOCK}"),
        (lambda: checkpoint(fragile), f"at checkpoint{broken}"),
        (SimpleNamespace(data=large), f"at arguments{broken}"),
        ([Lacking()], "The installed _pytest lacks that name: use the version"),
    ]
    sweep = local(lambda job: job(), [job for job, _ in cases], workers=1)
    for error, (_, words) in zip(sweep.results(PATIENCE, return_exceptions=True), cases, strict=True):
        assert type(error) is ps.SerializationError
        assert words in str(error)
        assert ("version" in str(error)) == ("version" in words)


def test_a_global_that_cannot_be_loaded_is_named_there_and_here(local):
    (task,) = local(script().train, [()])
    path = "at function, while loading Fragile"
    assert path in str(task.exception(PATIENCE))
    with pytest.raises(ps.SerializationError) as caught:
        task.debug()
    assert path in str(caught.value)


def test_a_table_and_a_retry_name_it_too(local):
    fragile = script().Fragile
    sweep = local(lambda _: {"a": fragile()}, [0, [fragile()]], workers=1).wait(PATIENCE)
    assert "at result, while loading Fragile" in sweep.to_frame()["error"][0]
    with pytest.raises(ps.SerializationError, match=r"Cannot retry.* at arguments, while loading Fragile"):
        sweep.retry(id)
