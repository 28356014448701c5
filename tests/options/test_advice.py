"""A hint for another tool's option leads to the amount that was meant."""

import ast
import re

import pytest

import picklesubmit as ps
from picklesubmit.options import layers

MEANT = [
    *[
        ({name: 64}, {"mem": "64G"})
        for name in ("mem_gb", "slurm_mem_gb", "memoryGB", "ram_gib", "mem_in_gb")
    ],
    ({"mem_per_node_gb": 4}, {"mem": "4G"}),
    ({"mem_gb": 0.5}, {"mem": 512}),
    ({"mem_gb": "2"}, {"mem": 2048}),
    ({"mem_mb": 100}, {"mem": 100}),
    ({"mem_bytes": 2**30}, {"mem": "1G"}),
    ({"mem_per_cpu_gb": 4}, {"mem_per_cpu": "4G"}),
    ({"mem_gb_per_gpu": 4}, {"mem_per_gpu": "4G"}),
    ({"memory_per_gpu_gb": 4}, {"mem_per_gpu": "4G"}),
    ({"gpu_mem_gb": 40}, {"gpu_memory": "40G"}),
    ({"max_mem_gb": 128}, {"max_mem": "128G"}),
    ({"tmp_gb": 100}, {"tmp": "100G"}),
    *[
        ({name: 90}, {"time": 90})
        for name in ("timeout_min", "slurm_timeout_min", "time_minutes", "runtime_m")
    ],
    *[({name: 1.5}, {"time": 90}) for name in ("walltime_h", "timeout_hours", "hours")],
    *[({name: 600}, {"time": 10}) for name in ("timeout_s", "time_limit_sec", "timeoutSeconds")],
    ({"timeout_min": 0}, {"time": 0}),
    ({"max_time_days": 2}, {"max_time": "48h"}),
    ({"slurm_signal_delay_s": 120}, {"signal_delay": 120}),
    ({"signal_delay_min": 2}, {"signal_delay": 120}),
    ({"begin_hours": 2}, {"begin": "now+7200"}),
]


@pytest.mark.parametrize(("given", "meant"), MEANT, ids=str)
def test_a_hint_keeps_the_unit(given, meant):
    with pytest.raises(ps.OptionError) as refusal:
        layers.normalise(given)
    name, value = re.search(r"write (\w+)=(.*)\.$", str(refusal.value)).groups()
    assert layers.normalise({name: ast.literal_eval(value)}) == layers.normalise(meant)


def test_a_value_that_is_no_number_gets_a_hint_about_units():
    with pytest.raises(ps.OptionError, match="Did you mean mem. Put the unit in its value"):
        layers.normalise({"mem_gb": "lots"})
