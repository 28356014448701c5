"""Ordinary scripts. Each defines ``work``, and may define ``ITEMS``; the default is ``[1, 2]``.

A line ``# file: NAME`` begins a file beside the script, and ``# script`` returns to the script.
``# argv:`` gives its arguments, and ``# refused:`` a pattern for the error that stands in for equal values.
With ``# draws:`` the values are random, and must differ between all tasks, as they do in a loop.
"""

SCRIPTS = {
    # Objects that belong to a module.
    "a function of random, seeded in the task": """
        import random
        from random import gauss, random as uniform
        def work(n):
            random.seed(n)
            return gauss(0, 1), uniform()
    """,
    "numpy's global generator, also inside other objects": """
        import functools, numpy
        from numpy.random import rand
        SAMPLERS = {"normal": functools.partial(numpy.random.normal, 5)}
        def work(n):
            numpy.random.seed(n)
            return rand(), SAMPLERS["normal"]()
    """,
    "a method of the global generator as an item": """
        import random
        def work(draw):
            random.seed(7)
            return draw(0, 1)
        ITEMS = [random.uniform, random.gauss]
    """,
    "sentinels of one's own module": """
        # file: lib.py
        class _Missing:
            def __init__(self, name): self.name = name
        AUTO, MISSING = object(), _Missing("missing")
        def width(given): return {id(AUTO): 64, id(MISSING): 0}.get(id(given), "a copy")
        # script
        from lib import AUTO, MISSING, width
        def work(config): return width(config[0]), width(AUTO)
        ITEMS = [[AUTO], [MISSING]]
    """,
    "a sentinel as the result": """
        # file: lib.py
        DIVERGED = object()
        # script
        import lib
        def work(n): return lib.DIVERGED if n == 1 else n
    """,
    "the script's own sentinel as the result": """
        DIVERGED = object()
        def work(given): return given is DIVERGED and DIVERGED
        ITEMS = [DIVERGED, 1]
    """,
    "a sentinel of the standard library": """
        import dataclasses
        from dataclasses import MISSING
        def work(n): return dataclasses.field().default is MISSING
    """,
    "the environment, imported by name": """
        import os
        from os import environ
        def work(n):
            environ["SET_IN_TASK"] = str(n)
            return os.getenv("SET_IN_TASK")
    """,
    "loguru's logger": """
        import loguru
        from loguru import logger
        logger.add("run.log")
        def work(n): return logger is loguru.logger
    """,
    "an object in a module's place": """
        # file: flags.py
        import sys, types
        class Flags(types.ModuleType):
            fast = False
        sys.modules[__name__] = Flags(__name__)
        # script
        import flags
        def work(n):
            flags.fast = n
            return __import__("flags").fast
    """,
    "a lock of one's own module": """
        # file: lib.py
        import threading
        LOCK = threading.Lock()
        # script
        from lib import LOCK
        def work(n):
            with LOCK: return __import__("lib").LOCK.locked()
    """,
    "a module's data that the script has filled in": """
        # file: lib.py
        class Config:
            def __init__(self): self.rate = 1
        TABLE, CONFIG = {}, Config()
        # script
        from lib import CONFIG, TABLE
        def fill(table, config): table["a"], config.rate = 3, 5
        fill(TABLE, CONFIG)
        def work(n): return n * TABLE["a"] * CONFIG.rate
    """,
    "sentinels in a module's classes": """
        # file: lib.py
        class Size:
            AUTO = object()
            class Depth:
                AUTO = object()
        def work(given): return given is Size.AUTO, given is Size.Depth.AUTO
        # script
        from lib import Size, work
        ITEMS = [Size.AUTO, Size.Depth.AUTO]
    """,
    "a module's configs, which the task changes for that module": """
        # file: lib.py
        import os, types
        class Node(dict): pass
        class Plain:
            def __init__(self): self.rate = 0
        CONFIG = types.SimpleNamespace(rate=0, inner=types.SimpleNamespace(rate=0))
        TREE, PLAIN = Node(rate=0), Plain()
        HERE = types.SimpleNamespace(pid=os.getpid())
        def override(config, rate): config.rate = rate
        def rates(): return CONFIG.rate, CONFIG.inner.rate, TREE["rate"], PLAIN.rate, HERE.pid == os.getpid()
        # script
        from lib import CONFIG, HERE, PLAIN, TREE, override, rates
        inner = CONFIG.inner
        def work(n):
            CONFIG.rate = inner.rate = TREE["rate"] = n
            override(PLAIN, n)
            return rates(), bool(HERE)
    """,
    "a module's config that refers to itself": """
        # file: lib.py
        import types
        CONFIG = types.SimpleNamespace(rate=1)
        CONFIG.root = CONFIG
        # script
        from lib import CONFIG
        def work(n): return CONFIG.root is CONFIG
    """,
    "a library's table of settings, imported by name": """
        import matplotlib
        from matplotlib import rcParams
        def work(n):
            rcParams["lines.linewidth"] = n
            return matplotlib.rcParams["lines.linewidth"]
    """,
    "a module's plain table, which the task changes for that module": """
        # file: lib.py
        CONFIG = {"rate": 0}
        def rate(): return CONFIG["rate"]
        # script
        from lib import CONFIG, rate
        def work(n):
            CONFIG["rate"] = n
            return rate()
    """,
    # Generators.
    "a global generator": """
        # draws:
        import numpy
        rng = numpy.random.default_rng()
        def work(n): return rng.random()
    """,
    "a generator inside a global": """
        # draws:
        import random, types
        DATA = [n + 0.5 for n in range(30_000)]
        ENV = types.SimpleNamespace(dice=random.Random(1))
        def work(n): return DATA[n], ENV.dice.random()
    """,
    "a generator that lies too far in to be named": """
        # draws:
        import random
        DATA = [*range(30_000), random.Random(1)]
        def work(n): return DATA[-1].random()
    """,
    "a global generator that a module seeds on import": """
        # draws:
        # file: lib.py
        import random
        def set_seed(seed): random.seed(seed)
        set_seed(0)
        def _draw(): return random.random()
        def draw(): return _draw()
        # script
        import lib
        def work(n): return lib.draw()
    """,
    "one generator in every item": """
        # draws:
        import random
        def work(n, dice): return dice.random()
        dice = random.Random(1)
        ITEMS = [(1, dice), (2, dice)]
    """,
    "a module's seeded generator": """
        # draws:
        # file: lib.py
        import random
        dice = random.Random(1)
        def draw(n): return dice.random()
        # script
        from lib import draw as work
    """,
    "a seeded generator in a module's class": """
        # draws:
        # file: lib.py
        import random
        class Env:
            dice = random.Random(1)
        def work(n): return Env.dice.random()
        # script
        from lib import work
    """,
    "a seeded generator in a module's object": """
        # draws:
        # file: lib.py
        import random
        class Env:
            def __init__(self): self.dice = random.Random(1)
        ENV = Env()
        # script
        import lib
        def work(n): return lib.ENV.dice.random()
    """,
    "generators of a module that only the task imports": """
        # draws:
        # file: lib.py
        import numpy
        numpy.random.seed(0)
        def draw(rng=numpy.random.RandomState(0)): return rng.normal()
        # script
        def work(n):
            import lib
            return lib.draw()
    """,
    "a generator in a module's closure and slots": """
        # draws:
        # file: lib.py
        import random
        class Env:
            __slots__ = ("dice",)
            def __init__(self): self.dice = random.Random(1)
        def drawing(env): return lambda: env.dice.random()
        draw = drawing(Env())
        # script
        import lib
        def work(n): return lib.draw()
    """,
    "a sequence of seeds that each task starts from": """
        import numpy
        seeds = numpy.random.SeedSequence(1)
        def work(n): return numpy.random.default_rng(seeds).random()
    """,
    "data that a module draws from another's seed": """
        # file: lib.py
        import random
        random.seed(0)
        # file: data.py
        import lib, random
        ROWS = [random.random()]
        # script
        import lib, data
        def work(n):
            import data
            return data.ROWS
    """,
    "a sequence of seeds that each task spawns from": """
        # draws:
        import numpy
        seeds = numpy.random.SeedSequence(1)
        def work(n): return numpy.random.default_rng(seeds.spawn(1)[0]).random()
    """,
    "generators and values that the tasks do not use": """
        # file: data.py
        import random
        dice = random.Random(1)
        ROWS = [dice.random() for _ in range(3)]
        # file: other.py
        import random
        dice, LOCKS = random.Random(1), []
        def draw(): return dice.random()
        # file: lib.py
        import random
        random.seed(0)
        noise = random.Random(1)
        def sample(): return noise.random(), random.random()
        def square(n): return n * n
        # script
        import data, lib, other, threading
        other.LOCKS.append(threading.Lock())
        lib.sample()
        def work(n): return data.ROWS[n], lib.square(n)
    """,
    "a generator for each task": """
        import random
        def work(dice): return dice.random()
        ITEMS = [random.Random(1), random.Random(2)]
    """,
    "a global generator that each task seeds": """
        import random
        dice = random.Random()
        def work(n):
            dice.seed(n)
            return dice.random()
    """,
    # State that the script has set in a module.
    "an assigned value": """
        # file: knobs.py
        import math
        SCALE, OFFSET = 1, math.floor(0.5)
        # script
        import knobs
        knobs.SCALE = 100
        knobs.OFFSET += 3
        def work(n): return n * knobs.SCALE + knobs.OFFSET
    """,
    "a value set through a function, and read two modules down": """
        # file: knobs.py
        _scale = 1
        def configure(scale, name):
            global _scale, NAME
            _scale, NAME = scale, name
        # file: model.py
        def work(n):
            import knobs
            return n * knobs._scale, knobs.NAME
        # script
        from knobs import configure
        from model import work
        configure(100, "big")
    """,
    "values set by setattr": """
        # file: knobs.py
        import os
        RATE = 0.1
        OUT = os.path.join("a", "b")
        # script
        import knobs
        for name, value in {"RATE": 0.5, "OUT": "c", "NEW": 1}.items(): setattr(knobs, name, value)
        def work(n): return knobs.RATE, knobs.OUT, knobs.NEW
    """,
    "values set by patches, and by a module's own loader": """
        # file: knobs.py
        import os
        OUT = TEMPORARY = os.path.join("a", "b")
        def load(values): globals().update(values)
        # script
        import knobs
        from unittest import mock
        mock.patch("knobs.OUT", "c").start()
        mock.patch.object(knobs, "TEMPORARY", "d").start()
        knobs.load({"NEW": 1})
        def work(n): return knobs.OUT, knobs.TEMPORARY, knobs.NEW
    """,
    "objects that the script changes by their methods": """
        # file: lib.py
        import os, threading
        class Model:
            def __init__(self): self.mode = os.sep
            def freeze(self): self.mode = "frozen"
        class Scaler:
            mean = None
            def fit(self, rows): self.mean = sum(rows)
            def fit_transform(self, rows): return self.fit(rows) or rows
        MODEL, READY = Model(), threading.Event()
        FIRST, SECOND = Scaler(), Scaler()
        def mode(model=MODEL): return model.mode
        # script
        from lib import MODEL, READY, mode
        MODEL.freeze()
        READY.wait(0)
        import lib, os
        def prepare(): lib.FIRST.fit([1, 2]); lib.READY.is_set()
        prepare()
        rows = lib.SECOND.fit_transform([3, 4])
        def work(n):
            lib.Scaler().fit([n])
            return mode(), MODEL.mode, lib.FIRST.mean, lib.SECOND.mean
    """,
    "a module's table and slotted config, which the task changes": """
        # file: lib.py
        import collections, dataclasses
        @dataclasses.dataclass(slots=True)
        class Config:
            rate: int = 0
        CONFIG, COUNTS = Config(), collections.defaultdict(int)
        def read(): return CONFIG.rate, COUNTS["a"]
        # script
        from lib import CONFIG, COUNTS, read
        def work(n):
            CONFIG.rate = COUNTS["a"] = n
            return read()
    """,
    "a module's generator that each task seeds": """
        # file: lib.py
        import random
        dice = random.Random(1)
        random.seed(0)
        def set_seed(seed): random.seed(seed)
        # script
        import lib, random
        def work(n):
            lib.dice.seed(n)
            lib.set_seed(n)
            return lib.dice.random(), random.random()
    """,
    "a config object and a default argument": """
        # file: lib.py
        import dataclasses
        @dataclasses.dataclass
        class Config:
            rate: float = 1
        CONFIG = Config()
        LAYERS = [1]
        def work(n, config=CONFIG, layers=LAYERS): return n * config.rate, layers
        # script
        import lib
        def override(config, layers): config.rate = 7; layers += [2]
        override(lib.CONFIG, lib.LAYERS)
        work = lib.work
    """,
    "a class attribute and a patched function": """
        # file: lib.py
        class Model:
            dropout = 0
        def activate(x): return x
        def work(n): return activate(n) + Model.dropout
        # script
        import lib
        from lib import Model, work
        Model.dropout = 0.5
        lib.activate = lambda x: -x
    """,
    "a value that is copied on import, before the change and after": """
        # file: knobs.py
        SCALE = 1
        # file: early.py
        from knobs import SCALE
        # file: late.py
        import knobs
        DOUBLE = 2 * knobs.SCALE
        # script
        import early, knobs
        knobs.SCALE = 100
        import late
        def work(n): return early.SCALE, knobs.SCALE, late.DOUBLE
    """,
    "what a module works out for itself stays the node's": """
        # file: lib.py
        import os
        PID = os.getpid()
        SET_UP = None
        FACTS = {}
        FACTS["pid"] = os.getpid()
        def set_up():
            global SET_UP
            SET_UP = os.getpid()
        set_up()
        # script
        import lib, os
        def work(n): return {lib.PID, lib.SET_UP, lib.FACTS["pid"]} == {os.getpid()}
    """,
    "changes beside what a module works out, and a branch that is not taken": """
        # file: lib.py
        import dataclasses, os, pathlib, types
        def process():
            open(f"made-{os.getpid()}", "a").write("x")
            return os.getpid()
        @dataclasses.dataclass
        class Config:
            pid: int = dataclasses.field(default_factory=process)
            widths: list = dataclasses.field(default_factory=lambda: [1])
        PID = os.getpid()
        OPTIONS = {"pid": os.getpid(), "rate": 1}
        HOST = {"pid": os.getpid()}
        NET = Config()
        SHAPE = types.SimpleNamespace(pid=os.getpid())
        OPTIONS["late"] = SHAPE.late = os.getpid()
        def configure(rate):
            OPTIONS["rate"], SHAPE.layers = rate, []
            NET.widths += [2]
        # script
        import lib, os
        lib.configure(9)
        if not lib.PID: lib.PID = lib.HOST["pid"] = 0
        def work(n):
            pids = {lib.PID, lib.OPTIONS["pid"], lib.HOST["pid"], lib.NET.pid, lib.SHAPE.pid}
            pids |= {lib.OPTIONS["late"], lib.SHAPE.late}
            made = open(f"made-{os.getpid()}").read()
            return pids == {os.getpid()}, made, lib.OPTIONS["rate"], lib.SHAPE.layers, lib.NET.widths
    """,
    "a value that cannot be carried": """
        # refused: changed knobs.LOCKS.*cannot be pickled
        # file: knobs.py
        LOCKS = []
        # script
        import knobs, threading
        knobs.LOCKS.append(threading.Lock())
        def work(n): return len(knobs.LOCKS)
    """,
    "a module that parses the command line": """
        # argv: --epochs 50
        # file: opts.py
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--epochs", type=int, default=1)
        args = parser.parse_args()
        # script
        import opts
        def work(n): return n * opts.args.epochs
    """,
    "the same, imported inside the task": """
        # argv: 50
        # file: opts.py
        import sys
        EPOCHS = sys.argv[1:]
        # script
        import importlib
        importlib.import_module("opts")
        def work(n): return importlib.import_module("op" + "ts").EPOCHS
    """,
    "logging levels": """
        import logging
        logging.basicConfig(level=logging.INFO)
        logging.getLogger("noisy").setLevel(logging.ERROR)
        def work(n): return [logging.getLogger(name).getEffectiveLevel() for name in ("train", "noisy.part")]
    """,
    "changes that no text spells out, and deletions": """
        # file: knobs.py
        RATE, DEPTH, OLD = float("0.1"), int("2"), 1
        TABLE = {"a": 1, "b": 2}
        class Model:
            width, spare = 1, 2
        def scaler():
            factor = 1
            def scale(x): return x * factor
            def configure(given):
                nonlocal factor
                factor = given
            return scale, configure
        scale, configure = scaler()
        def step(x, size=1): return x + size
        # script
        import knobs
        def override(m): m.RATE, m.Model.width, m.step.__defaults__ = 0.5, 8, (7,)
        override(knobs); exec("knobs.DEPTH = 9"); knobs.configure(3)
        del knobs.OLD, knobs.TABLE["a"], knobs.Model.spare
        def work(n):
            gone = hasattr(knobs, "OLD"), hasattr(knobs.Model, "spare")
            calls = knobs.scale(n), knobs.step(n)
            return knobs.RATE, knobs.DEPTH, knobs.TABLE, knobs.Model.width, calls, gone
    """,
    "a replaced object that others go on holding, and a changed one that they share": """
        # file: lib.py
        import numpy, types
        CONFIG, SHARED, TABLE = types.SimpleNamespace(rate=1), types.SimpleNamespace(rate=1), numpy.zeros(2)
        def rates(old=CONFIG, shared=SHARED): return old.rate, CONFIG.rate, shared.rate, shared is SHARED
        def configure():
            global CONFIG
            CONFIG, SHARED.rate, TABLE[0] = types.SimpleNamespace(rate=2), 3, 4
        # file: other.py
        from lib import CONFIG, TABLE
        # script
        import lib, other
        lib.configure()
        def work(n): return lib.rates(), other.CONFIG.rate, other.TABLE.tolist(), other.TABLE is lib.TABLE
    """,
    "one definition in another's place": """
        # file: lib.py
        class Model: width = 1
        CHOSEN = None
        FIRST = lambda x: x
        SECOND = lambda x: -x
        def choose():
            global FIRST, CHOSEN
            FIRST, CHOSEN, Model.width = SECOND, Model, 2
        # script
        import lib
        lib.choose()
        def work(n): return lib.FIRST(n), lib.CHOSEN is lib.Model, lib.Model.width
    """,
    "a context variable, and an object that a new one refers to": """
        # file: lib.py
        import contextvars, types
        MODE = contextvars.ContextVar("mode", default="slow")
        NET = types.SimpleNamespace(layer=types.SimpleNamespace(width=1), hooks=[])
        # script
        import lib
        lib.MODE.set("fast"); lib.NET.hooks.append(lib.NET.layer)
        def work(n): return lib.MODE.get(), lib.NET.hooks[0] is lib.NET.layer
    """,
    "large values, and sets": """
        # file: data.py
        import numpy
        TABLE, WORDS, NAMES = numpy.zeros(1), {str(n): {n} for n in range(3000)}, set("abcdefgh")
        def load():
            global TABLE
            TABLE = numpy.ones(3_000_000)
            WORDS["7"].add(8); NAMES.add("z")
        # script
        import data
        data.load()
        def work(n): return data.TABLE.sum(), data.WORDS["7"], data.NAMES
    """,
    "values that differ on every import": """
        # file: lib.py
        import datetime, random, time, uuid
        RUN = f"{uuid.uuid4()} {random.random()}"
        DAY, MINUTE = datetime.datetime.now().strftime("%d %H:%M"), int(time.time()) // 60
        LOG = open(f"{uuid.uuid4()}.log", "w")
        def work(n): return RUN, DAY, MINUTE, LOG.write("x")
        # script
        from lib import work
    """,
    "the environment and a file, as they were at the import": """
        # file: lib.py
        import os
        MODE, TEXT = os.environ.get("MODE"), open("text").read()
        # file: text
        old
        # script
        import lib, os, picklesubmit
        picklesubmit.plan(lambda: lib.MODE, [()], backend="local")
        os.environ["MODE"] = "later"
        open("text", "w").write("new")
        def work(n): return lib.MODE, lib.TEXT
    """,
    "a value that equals the import's here, but would not on the node": """
        # file: lib.py
        import os
        DEVICE = "gpu" if "PICKLESUBMIT_ELEMENT" in os.environ else "cpu"
        OPTIONS = {"device": DEVICE}
        # script
        import lib
        from lib import OPTIONS
        lib.DEVICE = "cpu"
        def main(): OPTIONS["device"] = "cpu"
        main()
        def work(n): return lib.DEVICE, lib.OPTIONS
    """,
    "a module that cannot be imported a second time here": """
        # file: lib.py
        import os
        if "PICKLESUBMIT_ELEMENT" not in os.environ: os.mkdir("made")
        AUTO, RATES = object(), [1]
        class Model: width = 1
        def configure(): RATES.append(2); Model.width = 3
        def work(n, rates=RATES, size=AUTO): return rates, Model.width, size is AUTO
        # script
        from lib import configure, work
        configure()
    """,
    "a connection that the script has opened": """
        # refused: changed db.LINK.*cannot be pickled
        # file: db.py
        import sqlite3
        LINK = None
        def connect():
            global LINK
            LINK = sqlite3.connect(":memory:")
        def _query(): return LINK and LINK.execute("select 7").fetchone()
        def work(n): return _query()
        # script
        from db import connect, work
        connect()
    """,
    "a connection that no task needs, and a pool that the script has used": """
        # file: db.py
        import concurrent.futures, sqlite3
        LINK, POOL = None, concurrent.futures.ThreadPoolExecutor(1)
        def connect():
            global LINK
            LINK = sqlite3.connect(":memory:")
        def work(n): return POOL.submit(abs, -n).result()
        # script
        from db import connect, work
        connect(); work(1)
    """,
    "a module's function that the script has wrapped": """
        # file: lib.py
        import functools
        def doubled(function): return functools.wraps(function)(lambda x: 2 * function(x))
        def first(x): return x
        def second(x): return x
        # script
        import functools, lib
        lib.first = lib.doubled(lib.first)
        plain = lib.second
        lib.second = functools.wraps(plain)(lambda x: -plain(x))
        def work(n): return lib.first(n), lib.second(n)
    """,
    "a registered function that shares the script's globals and uses another module": """
        # file: base.py
        HOOKS = []
        # file: knobs.py
        SCALE = 1
        def configure():
            global SCALE
            SCALE = 5
        # script
        import base, knobs
        knobs.configure()
        STATE = {}
        base.HOOKS.append(lambda: STATE["n"] * knobs.SCALE)
        def work(n):
            STATE["n"] = n
            return base.HOOKS[0]()
    """,
    # Settings and patches.
    "the settings of Python": """
        import copyreg, csv, decimal, pickle, sys, warnings
        class Loud(UserWarning): pass
        class Point: pass
        decimal.getcontext().prec, decimal.getcontext().traps[decimal.DivisionByZero] = 50, False
        sys.setrecursionlimit(5000); csv.field_size_limit(10**7); warnings.simplefilter("error", Loud)
        copyreg.pickle(Point, lambda point: (str, ("a point",)))
        def work(n):
            try: warnings.warn("!", Loud)
            except Loud: numbers = decimal.Decimal(1) / 3, decimal.Decimal(1) / 0
            limits = sys.getrecursionlimit(), csv.field_size_limit()
            return numbers, limits, pickle.loads(pickle.dumps(Point()))
    """,
    "the settings of libraries, of which the task imports some itself": """
        import matplotlib, numpy, omegaconf, pandas, sklearn
        numpy.seterr(all="raise"); numpy.set_printoptions(precision=2)
        pandas.set_option("display.precision", 1)
        sklearn.set_config(transform_output="pandas"); matplotlib.rc("lines", linewidth=7)
        omegaconf.OmegaConf.register_new_resolver("double", lambda x: 2 * x)
        def work(n):
            import matplotlib, pandas, sklearn
            return (
                numpy.geterr(), str(numpy.ones(1) / 3), str(pandas.Series([1 / 3])), sklearn.get_config(),
                matplotlib.rcParams["lines.linewidth"], omegaconf.OmegaConf.create({"a": "${double:4}"}).a,
            )
    """,
    "a setting that a module makes on import, and the script takes back": """
        # file: lib.py
        import decimal
        decimal.getcontext().prec = 5
        THIRD = decimal.Decimal(1) / 3
        # file: late.py
        import numpy
        numpy.seterr(divide="raise")
        # script
        import decimal, lib, numpy
        decimal.getcontext().prec = 28
        def work(n):
            import late
            return lib.THIRD, decimal.Decimal(1) / 3, numpy.geterr()
    """,
    "patches to installed modules": """
        # file: fixes.py
        import functools, textwrap
        plain = textwrap.indent
        textwrap.indent = functools.wraps(plain)(lambda text, prefix: plain(text, 2 * prefix))
        # script
        import fixes, fractions, functools, json, math, statistics, string, textwrap
        assert fixes
        calls, mean, floor = [], statistics.mean, math.floor
        def counted(values): return calls.append(1) or mean(values) + 100
        statistics.mean, math.floor = counted, functools.wraps(floor)(lambda x: -floor(x))
        fractions.Fraction.__str__ = lambda self: "a fraction"
        setattr(string, "digits", "01")
        json.dumps = functools.partial(json.dumps, indent=1)
        def work(n):
            calls.clear()
            patched = statistics.mean([n]), math.floor(2.5), str(fractions.Fraction(1))
            return patched, textwrap.indent("a", ">"), calls[:], string.digits, json.dumps([n])
    """,
    "an argument that a library owns": """
        import decimal
        context = decimal.BasicContext
        context.prec = 3
        def work(context): return context.prec
        ITEMS = [context, decimal.ExtendedContext]
    """,
    # Definitions.
    "cached_property": """
        import functools
        class Data:
            def __init__(self, n): self.n = n
            @functools.cached_property
            def rows(self): return [self.n] * 2
        def work(data): return data.rows, data.rows is data.rows
        ITEMS = [Data(1), Data(2)]
        ITEMS[0].rows.append("filled")
    """,
    "singledispatch, with recursion": """
        import functools
        @functools.singledispatch
        def size(x): return size([x]) + 10 if isinstance(x, str) else 1
        @size.register
        def _(x: list): return len(x)
        @size.register(tuple)
        def _(x): return sum(map(size, x))
        size("warm")
        def work(n): return size((n, [1, 2], "a")), size.__name__
    """,
    "singledispatchmethod": """
        import functools
        class Printer:
            @functools.singledispatchmethod
            def show(self, x): return "any"
            @show.register
            def _(self, x: int): return "int"
        def work(n): return Printer().show(n), Printer().show("a")
    """,
    "a registration with a module's singledispatch": """
        # file: lib.py
        import functools
        @functools.singledispatch
        def work(x): return "any"
        # script
        from lib import work
        @work.register
        def _(x: int): return "int"
    """,
    "__init_subclass__ with keywords and a registry": """
        class Model:
            kinds = []
            def __init_subclass__(cls, tag):
                cls.tag = tag
                Model.kinds.append(cls)
        class Small(Model, tag="s"): pass
        class Large(Model, tag="l"): pass
        def work(model): return model.tag, [kind.tag for kind in Model.kinds], model
        work.plain = lambda result: result[:2] + (len(Model.kinds),)
        ITEMS = [Small(), Large()]
    """,
    "__init_subclass__ of a module's class": """
        # file: lib.py
        REGISTRY = {}
        class Model:
            by_name = {}
            def __init_subclass__(cls, *, tag):
                REGISTRY[tag] = Model.by_name[cls.name] = cls
        # script
        import lib
        class Small(lib.Model, tag="s"):
            name = "small"
        def work(n): return lib.REGISTRY == {"s": Small}, lib.Model.by_name == {"small": Small}
    """,
    "a metaclass with keywords and a registry": """
        SEEN = []
        class Meta(type):
            def __new__(meta, name, bases, body, *, size): return super().__new__(meta, name, bases, body)
            def __init__(cls, name, bases, body, *, size):
                cls.size = size
                SEEN.append(name)
        class Small(metaclass=Meta, size=1): pass
        def work(n): return Small.size, SEEN, Meta("Late", (), {}, size=n).size, SEEN.pop()
    """,
    "postponed annotations": """
        from __future__ import annotations
        import dataclasses, decimal, typing
        from pathlib import Path
        from typing import Optional
        Rates = list[float]
        @dataclasses.dataclass
        class Inner:
            parent: Optional[Config]
        @dataclasses.dataclass
        class Config:
            out: Path
            inner: Inner
            rates: Rates
        def helper(x: decimal.Decimal) -> Optional[Path]: ...
        def work(n): return [repr(typing.get_type_hints(each)) for each in (Config, helper)]
    """,
    "a quoted annotation": """
        import typing
        from fractions import Fraction
        class Row(typing.NamedTuple):
            share: "Fraction"
        def work(n): return repr(typing.get_type_hints(Row))
    """,
    "a NewType, and the system's generator": """
        import random, typing
        Seed, dice = typing.NewType("Seed", int), random.SystemRandom()
        def work(n: Seed): return Seed(n), repr(Seed), dice.random() < 1
    """,
    "an enum with a constructor": """
        import enum
        class Size(enum.Enum):
            SMALL, LARGE = (1, "s"), (2, "l")
            def __init__(self, width, tag): self.tag = tag
        def work(size): return size.tag
        ITEMS = list(Size)
    """,
    "a weak cache": """
        import weakref
        class Key: pass
        KEY = Key()
        NOTES = weakref.WeakKeyDictionary({KEY: "noted"})
        def work(n): return NOTES[KEY]
    """,
    # Modules.
    "a module that is loaded from a path": """
        # file: my-configs/exp-1.py
        import dataclasses
        SCALE = 1
        @dataclasses.dataclass
        class Result:
            value: int
        def work(n): return Result(n * SCALE)
        # script
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("configs.experiment", "my-configs/exp-1.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.SCALE = 3
        work = module.work
    """,
    "a package whose folder was on the path for a moment": """
        # file: third-party/tools/__init__.py
        from .inner import work
        # file: third-party/tools/inner.py
        def work(n): return n + 1
        # script
        import sys
        sys.path.insert(0, "third-party")
        from tools import work
        del sys.path[0]
    """,
    "a submodule that only the script imported": """
        # file: package/__init__.py
        # file: package/part.py
        VALUE = 5
        # script
        import package.part, xml.dom.minidom
        def work(n): return [getattr(package, "part").VALUE, (lambda: xml.dom.minidom.__name__)()]
    """,
    "a module that is imported only to register things": """
        # file: base.py
        class Model: pass
        def kinds(): return [each.__name__ for each in Model.__subclasses__()]
        # file: plugins.py
        import base
        class Small(base.Model): pass
        # file: starred.py
        import base
        class Starred(base.Model): pass
        # file: named.py
        import base
        class Named(base.Model): pass
        # file: used.py
        from base import Model
        class Used(Model): pass
        # file: plots.py
        import base
        def show(): return base.kinds()
        # script
        import base, os, sys
        import plugins
        from starred import *
        from named import Named  # noqa: F401
        import plots, used
        SUBMITTER = used.Used and plots.show() and os.getpid()
        def work(n): return base.kinds(), os.getpid() == SUBMITTER or "plots" not in sys.modules
    """,
    "plug-ins that are imported in a loop": """
        # file: base.py
        class Model: pass
        # file: plugins/__init__.py
        # file: plugins/small.py
        import base
        class Small(base.Model): pass
        # script
        import base, importlib
        for name in ["small"]: importlib.import_module(f"plugins.{name}")
        def work(n): return [each.__name__ for each in base.Model.__subclasses__()]
    """,
    "the script's classes, found as subclasses": """
        # file: base.py
        class Model: pass
        def kinds(of=Model): return [each.__name__ for each in of.__subclasses__()]
        # script
        import base
        class Small(base.Model): pass
        class Loss: pass
        class Hinge(Loss): pass
        class Huber(Loss): pass
        def work(n): return base.kinds(), base.kinds(Loss)
        ITEMS = [1, 2, 3]
    """,
    "a registry that another module fills": """
        # file: base.py
        MODELS = {}
        def register(function): return MODELS.setdefault(function.__name__, function)
        # file: plugins.py
        import base
        @base.register
        def double(x): return 2 * x
        # script
        import base, plugins as zoo
        assert zoo.double
        @base.register
        def triple(x): return 3 * x
        def work(n): return {name: model(n) for name, model in base.MODELS.items()}
    """,
    # Endings and items.
    "a main that exits with zero": """
        import sys
        def work(n): sys.exit(0 if n == 1 else None)
    """,
    "rows of an array, and closures": """
        import numpy
        def scaled_by(factor): return lambda row: float(row.sum() * factor)
        work, ITEMS = scaled_by(3), numpy.arange(6.0).reshape(2, 3)
    """,
}
