"""Seeded property tests; conftest.py sets the profile."""

import os
import re
import subprocess
from datetime import timedelta
from fractions import Fraction

from hypothesis import example, given
from hypothesis import strategies as st

from picklesubmit._script import quote
from picklesubmit.options import units, values
from picklesubmit.session.backends.slurm import arrays
from picklesubmit.session.scheduler import replies

amounts = st.integers(0, 500)
awkward_text = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0")
    | st.sampled_from("'\"\\$`!#~*?&;|<>(){} \t\r\n\x01\x7f\udcff")
)


@given(amounts, amounts, amounts, st.integers(1, 500))
def test_every_spelling_of_a_duration_agrees(days, hours, minutes, seconds):
    duration = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    spellings = [
        duration,
        f"{days}d{hours}h{minutes}m{seconds}s",
        f"{days}-{hours}:{minutes}:{seconds}",
        f"{days * 24 + hours}:{minutes:02}:{seconds:02}",
        f"{(days * 24 + hours) * 60 + minutes}:{seconds}",
        units.human_duration(int(duration.total_seconds())),
    ]
    assert {values.time_limit(spelling) for spelling in spellings} == {duration.total_seconds()}


@given(st.timedeltas(timedelta(microseconds=1), timedelta(days=3650)))
def test_a_limit_is_rounded_up_by_less_than_a_minute(duration):
    written = units.slurm_duration(values.time_limit(duration))
    days, hours, minutes = map(int, re.fullmatch(r"(?:(\d+)-)?(\d\d):(\d\d):00", written).groups(0))
    assert (
        timedelta(0) <= timedelta(days=days, hours=hours, minutes=minutes) - duration < timedelta(minutes=1)
    )


@given(
    st.decimals("0.001", 9999, places=3),
    st.sampled_from("KMGT"),
    st.sampled_from(["{}{}", "{} {}B", "{}{}iB", " {} {}b "]),
    st.sampled_from([str.lower, str.upper]),
)
def test_sizes_are_binary_and_rounded_up(amount, unit, form, case):
    exact = Fraction(amount) * Fraction(1024) ** ("KMGT".index(unit) - 1)
    mebibytes = values.size(case(form.format(amount, unit)))
    assert 0 <= mebibytes - exact < 1
    assert values.size(units.slurm_size(mebibytes)) == mebibytes


@given(st.text("0123456789.:- dhmsgkib٣²", max_size=12))
def test_any_text_is_either_understood_or_refused_properly(text):
    for check in (values.time_limit, values.size, values.signal_delay):
        try:
            number = check(text)
        except values.Expected:
            continue
        assert number >= 0


@given(st.lists(awkward_text, min_size=1, max_size=8), st.sampled_from(["C", "C.UTF-8"]))
@example(["", "done", "~", "a=b", "\\'\x01f"], "C")
def test_bash_reads_back_what_was_quoted(words, locale):
    script = os.fsencode(f"printf '%s\\0' {' '.join(map(quote, words))}")
    printed = subprocess.run(
        ["bash"], input=script, capture_output=True, env={**os.environ, "LC_ALL": locale}
    )
    assert printed.stdout.split(b"\0")[:-1] == [os.fsencode(word) for word in words]


@given(st.sets(st.integers(0, 200)))
def test_indices_survive_compression(indices):
    assert replies.expand_indices(replies.compress_indices(indices) + "%3") == sorted(indices)


@given(st.sets(st.integers(0, 200)), st.integers(1, 30), st.integers(1, 30))
def test_split_arrays_fit_the_limits_and_lose_nothing(elements, indices, tasks):
    groups = arrays.split(elements, replies.ArrayLimits(indices, tasks))
    assert [element for group in groups for element in group] == sorted(elements)
    assert all(len(group) <= tasks and group[-1] - group[0] < indices for group in groups)
