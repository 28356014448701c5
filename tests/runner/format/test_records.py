import subprocess
import urllib.error

import hypothesis
import numpy
import pytest
from hypothesis import strategies

from picklesubmit.picklerunner.format import records, reports
from picklesubmit.picklerunner.format.layout import SweepFolder
from picklesubmit.picklerunner.pickling import pickles


def round_trip(value, tmp_path):
    records.publish(tmp_path / "value", records.encode("value", 0, pickles.dump(value)))
    return pickles.Loader(SweepFolder(tmp_path)).load(records.read_all(tmp_path / "value")[0])


def test_no_cut_and_no_flipped_bit_yields_a_wrong_record(tmp_path):
    payloads = [b"first\n", b"second"]
    data = b"".join(chunk for payload in payloads for chunk in records.encode("done", 1, [payload]))
    for position in range(len(data)):
        flipped = data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]
        for damaged in (data[:position], flipped):
            (tmp_path / "file").write_bytes(damaged)
            reader = records.RecordReader(tmp_path / "file")
            read = [record.read() for record in reader.read_new()]
            assert read in ([], payloads[:1])
            (tmp_path / "file").write_bytes(data)
            assert read + [record.read() for record in reader.read_new()] == payloads


def test_large_arrays_of_any_layout_come_back_writable(tmp_path):
    array = numpy.arange(1e6).reshape(1000, 1000)
    for original in (array, array.T, array[::2, ::3]):
        loaded = round_trip(original, tmp_path)
        assert (loaded == original).all()
        assert loaded.flags.writeable


class NoSpace(OSError):
    def __init__(self, path):
        super().__init__(28, "No space", path)


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (NoSpace("/x"), ["errno", "filename"]),
        (subprocess.CalledProcessError(2, ["ls"], stderr="no"), ["returncode", "cmd", "stderr"]),
        (urllib.error.URLError("refused"), ["reason"]),
        (numpy.exceptions.AxisError(3, 1), ["axis", "ndim"]),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "reason"]),
    ],
)
def test_exceptions_keep_their_type_text_and_attributes(tmp_path, error, attributes):
    loaded = round_trip(error, tmp_path)
    assert (type(loaded), str(loaded)) == (type(error), str(error))
    assert [getattr(loaded, name) for name in attributes] == [getattr(error, name) for name in attributes]


NUMBERS = strategies.integers(-(2**53), 2**53) | strategies.floats(allow_nan=False)
REPORTS = strategies.dictionaries(strategies.sampled_from([f"m\n{n}{{" for n in range(50)]), NUMBERS)


@hypothesis.settings(max_examples=40)
@hypothesis.given(strategies.lists(strategies.tuples(REPORTS, strategies.integers(1, 40)), max_size=8))
def test_reports_of_any_names_come_back_as_they_were(tmp_path, repeated):
    reported = [values for values, count in repeated for _ in range(count)]
    encoder, path = reports.Encoder(7), tmp_path / "reports.rec"
    path.write_bytes(b"".join(encoder.encode(step, 1.5, values) for step, values in enumerate(reported)))
    runs = [reports.decode(run.read()) for run in records.RecordReader(path).read_existing()]
    rows = [dict(zip(run, row, strict=True)) for run in runs for row in zip(*run.values(), strict=True)]
    assert [{name: value for name, value in row.items() if value is not None} for row in rows] == [
        {"step": step, "@ms": 1500, **values} for step, values in enumerate(reported)
    ]
