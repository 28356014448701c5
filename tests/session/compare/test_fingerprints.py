"""Two arguments match in a resume only if they are equal, and equal copies do match."""

import collections
import dataclasses
import io
import pickle
from pathlib import Path, PureWindowsPath

import numpy
import pandas
from hypothesis import given
from hypothesis import strategies as st

from picklesubmit.session.compare.fingerprint import Fingerprints


@dataclasses.dataclass
class Config:
    rate: object


@dataclasses.dataclass
class Output(dict):
    name: str = ""


class Tags(set):
    pass


def output(**content):
    made = Output()
    made.update(content)
    return made


# Texts that look like what libraries put into names, or like the spelling of another value.
TEXTS = st.one_of(
    st.text(max_size=3),
    st.builds("{}.ckpt:{}".format, st.sampled_from(["os", "sys", "__main__"]), st.integers(10**6, 10**6 + 3)),
    st.sampled_from(["1", "0x1", "1.0", "None", "True", "'a'", "a" * 2000]),
)
LEAVES = st.one_of(
    TEXTS,
    TEXTS.map(lambda text: repr(text).encode()),
    st.sampled_from([None, True, False, 0, 1, 2**70, 2**70 + 1, 1.0, 0.1, 1j, b"", Path("a"), Path("b")]),
)


def containers(parts):
    several = st.lists(parts, max_size=3)
    return st.one_of(
        several,
        several.map(tuple),
        several.map(collections.deque),
        st.sets(LEAVES, max_size=2),
        st.dictionaries(st.sampled_from(["ref", "schema_ref", "a", 1]), parts, max_size=2),
        parts.map(Config),
    )


@given(st.lists(st.recursive(LEAVES, containers, max_leaves=4), min_size=10, max_size=25))
def test_values_match_only_if_they_are_equal_and_copies_match(values):
    by_digest = {}
    for value in values:
        digest = Fingerprints().of(value)
        assert by_digest.setdefault(digest, value) == value
        assert Fingerprints().of(pickle.loads(pickle.dumps(value))) == digest


def test_values_of_each_group_match_and_no_others_do():
    def documented():
        """a"""
        return "a"

    first = documented

    def documented():
        """b"""
        return "b"

    loop = []
    loop.append(loop)
    grid, frame = numpy.arange(6.0).reshape(2, 3), pandas.DataFrame({"a": [1], "b": ["x"]})
    noted = frame.copy()
    noted.attrs["unit"] = "km"
    groups = [
        [{"a": 1, "b": [2]}, {"b": [2], "a": 1}],
        [{"a": 2, "b": [1]}],
        [1, numpy.int64(1)],
        [1.0, numpy.float64(1)],
        [{0, 8, 16}, {16, 8, 0}],
        [float("nan"), float("nan")],
        [grid, numpy.asfortranarray(grid), numpy.arange(12.0)[::2].reshape(2, 3) / 2],
        [numpy.array(["a", None]), numpy.array(["a", None])],
        [Config(0.1), Config(0.1)],
        [collections.OrderedDict(a=1), collections.OrderedDict(a=1)],
        [frame, pandas.DataFrame({"a": [1]}).assign(b="x")],
        [lambda x: x + 1, lambda x: x + 1],
        [Path("a"), Path("a/")],
    ]
    singles = [
        *(True, numpy.uint8(1), "1", [1, 2], (1, 2), loop, Tags({0, 8, 16}), PureWindowsPath("a")),
        *("os.ckpt:1000000", "os.ckpt:2000000", {"ref": "os.a:1000000"}, {"ref": "os.a:2000000"}),
        *("a" * 2000, repr("a" * 2000).encode(), memoryview(b"a"), memoryview(b"b")),
        *(io.StringIO("a"), io.StringIO("b"), grid.reshape(3, 2), grid.view("int64")),
        *(Config(0.2), output(a=1), output(a=2), frame.assign(b="y"), noted, frame.rename_axis(columns="c")),
        *(pandas.MultiIndex.from_tuples([(1, 2)], names=names) for names in (["a", "b"], ["b", "a"])),
        *(pandas.Series([2**60 + n, None], dtype="Int64") for n in (0, 1)),
        *(lambda x: x + 2, lambda *x: x, lambda **x: x, first, documented),
    ]
    groups += [[value] for value in singles]
    digests = [{Fingerprints().of(value) for value in group} for group in groups]
    assert [len(group) for group in digests] == [1] * len(groups)
    assert [group for group, own in zip(groups, digests, strict=True) if digests.count(own) > 1] == []
