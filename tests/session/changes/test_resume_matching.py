"""What a resume takes for the same: configs in a new process, and files that tasks did or did not use."""

import argparse
import dataclasses
import functools
import threading
from pathlib import Path

import pytest
from helpers import PATIENCE, gated, open_gate, run_script

import picklesubmit as ps
from picklesubmit.session.compare.fingerprint import Fingerprints

CONFIGS = """
import argparse, dataclasses, enum, functools, os, sys, typing
import attrs, hydra, pydantic, picklesubmit as ps

class Kind(enum.Enum):
    A = "a"

class Inner(pydantic.BaseModel):
    width: int = pydantic.Field(8, gt=0)
    tags: set[str] = {"x", "y", "z"}

T = typing.TypeVar("T")
class Box(pydantic.BaseModel, typing.Generic[T]):
    content: T

class Model(pydantic.BaseModel):
    lr: float = 0.1
    seed: int = 0
    kind: Kind = Kind.A
    inner: Inner = pydantic.Field(default_factory=Inner)
    next: typing.Optional["Model"] = None
    _cache: dict = pydantic.PrivateAttr(default_factory=lambda: {os.getpid(): 1})
    @pydantic.field_validator("lr")
    @classmethod
    def positive(cls, value):
        return abs(value)

@pydantic.dataclasses.dataclass
class Checked:
    n: int = 3

@attrs.frozen(cache_hash=True)
class Frozen:
    n: int = attrs.field(default=4, validator=attrs.validators.gt(-5))
    tags: frozenset = frozenset("abc")

@attrs.define
class Plain:
    n: int
    sizes: list = attrs.Factory(lambda: [16])

class Node:
    def __init__(self, n, parent=None):
        self.n, self.parent, self._cache = n, parent, {os.getpid(): 1}
        self.children = [] if parent else [Node(n, self)]

def configs(n):
    with hydra.initialize_config_dir(config_dir=os.path.abspath("conf"), version_base=None):
        composed = hydra.compose("config", [f"lr={n}"])
    if sys.argv[1:]:
        composed.model.rate, hash(Frozen(n)), Model.__signature__
        if int(pydantic.VERSION.split(".")[1]) >= 10:  # Before that, this call edits the class.
            Model.model_json_schema()
    return [
        Model(lr=n, seed=1, next=Model()), Box[int](content=n), Checked(n), Frozen(n), Plain(n, [1]),
        argparse.Namespace(n=n), Node(n).children[0], composed, composed.model,
    ]

def work(config):
    return BASE.seed

BASE = Model(seed=5, lr=1)
sys.stderr = sys.stdout
try:
    items = configs(1) + configs(2) * len(sys.argv[1:2])
    ps.submit_array(work, items, name="n", resume=True, backend="local", workers=1).wait(120, progress=False)
except ps.OptionError as error:
    print(error)
"""


def test_equal_configs_match_in_a_new_process_and_edits_to_their_classes_are_seen():
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("lr: 0\nmodel: {width: 8, rate: '${lr}', layers: [1, 2]}")
    assert run_script(CONFIGS) == ""
    assert run_script(CONFIGS, "more") == "picklesubmit: resuming 'n': kept 9 tasks, submitted 9\n"
    edited = CONFIGS
    for edit in [
        ("abs(value)", "value"),
        ("Field(8", "Field(9"),
        ("= 3", "= 2"),
        ("(-5)", "(-6)"),
        ("16", "32"),
    ]:
        edited = edited.replace(*edit)
    refusal = run_script(edited)
    names = ("Model", "Inner", "Checked", "Frozen", "Plain")
    assert [name for name in names if f"class {name}" not in refusal] == [], refusal


class Lazy:
    def __init__(self, n, **more):
        vars(self).update(n=n, **more)

    @functools.cached_property
    def double(self):
        return [2 * self.n]


@dataclasses.dataclass
class LazyData:
    n: int

    @functools.cached_property
    def double(self):
        return 2 * self.n


def filled(config):
    assert config.double
    return config


def composed(at, **content):
    from omegaconf import OmegaConf

    config = OmegaConf.create(content)
    OmegaConf.get_cache(config)["now"][("%S",)] = at
    return config


def dispatcher(step, *, called=False):
    size = functools.singledispatch(lambda x: 0)
    size.register(list, lambda x: len(x) + step)
    if called:
        size([]), size(threading.Lock())
    return size


def test_caches_do_not_count_but_what_only_looks_like_one_does():
    groups = [
        [Lazy(1), filled(Lazy(1)), Lazy(1, _cache={1: 2}), Lazy(1, _size_cache=None)],
        [Lazy(2), filled(Lazy(2))],
        [Lazy(1, double=[3])],
        [Lazy(1, _use_cache=True)],
        [Lazy(1, _use_cache=False)],
        [Lazy(1, cache={"size": 1})],
        [LazyData(1), filled(LazyData(1))],
        [argparse.Namespace(a=1, b=2), argparse.Namespace(b=2, a=1)],
        [composed("01", lr=1), composed("02", lr=1)],
        [composed("01", lr=2)],
        [composed("01", out={"dir": "${now:%S}"}), composed("01", out={"dir": "${now:%S}"})],
        [composed("02", out={"dir": "${now:%S}"})],
        [{"a": 1}.keys()],
        [{"b": 1}.keys()],
        [dispatcher(1), dispatcher(1, called=True)],
        [dispatcher(2)],
        [functools.singledispatchmethod(abs), functools.singledispatchmethod(abs)],
        [functools.singledispatchmethod(len)],
        [functools.cached_property(abs), functools.cached_property(abs)],
        [functools.cached_property(len)],
    ]
    digests = [{Fingerprints().of(value) for value in group} for group in groups]
    assert [len(group) for group in digests] == [1] * len(groups)
    assert len(set.union(*digests)) == len(groups)


@pytest.fixture
def write(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())

    def write(**modules):
        for name, text in modules.items():
            Path(f"{name}.py").write_text(text)

    return write


def test_only_files_that_tasks_used_bar_a_resume(local, write, capsys):
    def resume(items):
        return local(exec, items, name="n", resume=True, workers=1)

    write(late="", plots="", by_path="import beneath", beneath="", in_child="")
    items = ["1", "__import__('la' + 'te')", "import runpy; runpy.run_path('by_path.py')"]
    items.append("import os, sys; os.system(sys.executable + ' -S -m in_child')")
    resume(items).results(PATIENCE)
    write(plots="COLOUR = 1")
    resume(items)
    assert capsys.readouterr().err.count("resuming 'n': kept 4 tasks, submitted 0\n") == 1
    write(late="A = 1", by_path="import beneath, os", beneath="A = 1", in_child="A = 1")
    with pytest.raises(ps.OptionError) as refusal:
        resume(items)
    named = {path.stem for path in Path().glob("*.py") if path.name in str(refusal.value)}
    assert named == {"late", "by_path", "beneath", "in_child"}


def test_every_file_counts_while_a_kept_task_has_not_ended(local, write):
    write(plots="")
    sweep = local(gated, ["a"], name="n")
    write(plots="COLOUR = 1")
    with pytest.raises(ps.OptionError, match=r"plots\.py"):
        local(gated, ["a"], name="n", resume=True)
    open_gate()
    sweep.wait(PATIENCE)
    assert local(gated, ["a"], name="n", resume=True).results(PATIENCE) == ["a"]


def test_retry_warns_of_a_module_that_failed_to_import_but_not_of_an_unused_one(local, write):
    write(broken="def (", plots="")
    sweep = local(__import__, ["broken"]).wait(PATIENCE)
    write(broken="", plots="COLOUR = 1")
    with pytest.warns(ps.PickleSubmitWarning, match=r"since: file \S+broken\.py\. To run"):
        sweep.retry()


def test_every_file_counts_for_a_runner_that_tells_of_no_imports(local, write):
    write(plots="")
    silence = "from picklesubmit.picklerunner.usercode.used_files import Watch; Watch.news = lambda _: {}"
    local(exec, [silence], name="n").results(PATIENCE)
    write(plots="COLOUR = 1")
    with pytest.raises(ps.OptionError, match=r"plots\.py"):
        local(exec, [silence], name="n", resume=True)


def test_a_data_file_that_cannot_be_frozen_is_named():
    Path("package").mkdir(), Path("conf").mkdir()
    for name in ("table.csv", "conf/a.yaml", "package/__init__.py", "package/words.txt"):
        Path(name).touch()
    with pytest.warns(ps.PickleSubmitWarning, match=r"freeze '\S+table.csv', '\S+conf': only"):
        ps.submit_array(
            abs, [], backend="local", snapshot=["table.csv", "conf", "package", "package/words.txt"]
        )
