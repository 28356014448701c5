"""Sites that the test cluster cannot be, written after the forms of their text."""

import pytest

from picklesubmit.session.placement import fitting, gpu_memory, narrowing
from picklesubmit.session.scheduler import inventory

SINFO = """\
CLUSTER: big
gpu-a100.long|g-[01-02].rack1,x7|64|512000|(null)|gpu:a100_80gb:4(S:0-1),nvme:no_consume:2T|mixed
gpu-a100.long|g-03.rack1|64|512000|ib,GPU_MEM:16GB|gpu:tesla:2(S:0,1),gpu:1g.10gb:7(S:1)|down*
cpu|c[1-3]|128|1|(null)|(null)|idle~
"""


def test_nodes():
    found = inventory.parse_nodes(SINFO)
    (up, down), (plain,) = found["gpu-a100.long"], found["cpu"]
    assert (up.names, up.features) == (("g-01.rack1", "g-02.rack1", "x7"), ())
    assert up.gres == {("gpu", "a100_80gb"): 4, ("nvme", ""): 2 << 40}
    assert (down.gpus, down.features) == ({"tesla": 2, "1g.10gb": 7}, ("ib", "GPU_MEM:16GB"))
    assert ([up.in_service, down.in_service, plain.in_service], plain.gres) == ([True, False, True], {})


def test_partitions():
    text = (
        "PartitionName=gpu-a100.long AllowGroups=ALL DenyAccounts=a,b AllowQos=x Default=NO QoS=part "
        "MaxNodes=UNLIMITED MaxTime=7-00:00:00 State=DRAIN JobDefaults=DefMemPerGPU=9 MaxMemPerCPU=4000\n"
        "PartitionName=cpu QoS=N/A MaxTime=UNLIMITED Nodes=(null) Default=YES\n"
    )
    gpu, cpu = inventory.parse_partitions(text, inventory.parse_nodes(SINFO), {}).values()
    assert (gpu.max_time, gpu.max_nodes, gpu.qos, gpu.memory_per_cpu) == (7 * 86400, None, "part", 4000)
    assert [gpu.admits(*route) for route in (("c", "x"), ("a", "x"), ("c", "y"))] == [True, False, False]
    assert (cpu.max_time, cpu.qos, cpu.is_default, cpu.tracks_memory) == (None, None, True, False)


def nodes(gres, *features, name="n"):
    return inventory.parse_nodes(f"p|{name}|1|1|{','.join(features)}|{gres}|idle")["p"][0]


@pytest.mark.parametrize(
    ("text", "count"), [("2", 2), ("2k", 2048), ("2KiB", 2048), ("2kb", 2000), ("3PB", 3 * 10**15)]
)
def test_gres_counts(text, count):
    assert inventory.parse_gres(f"a:{text},b:80gb:{text}") == {("a", ""): count, ("b", "80gb"): count}


@pytest.mark.parametrize(
    ("gres", "features", "gigabytes"),
    [
        ("gpu:a100:1", (), 40),
        ("gpu:a10:1", (), 24),
        ("gpu:nvidia_a100-sxm4-80gb:1", (), 80),
        ("gpu:a100_3g.20gb:1", (), 20),
        ("gpu:geforce_rtx_2080_ti:1", (), 11),
        ("gpu:rtxa6000:1", (), 48),
        ("gpu:v100:1", ("gpu32g",), 32),
        ("gpu:4", ("GPU_MEM:48GB",), 48),
        ("gpu:4", ("ib100g", "6000", "h100"), 80),
        ("gpu:mystery:1", ("mem512g",), None),
        ("gpu:a100:2,gpumem:no_consume:80G", ("gpu40g",), 80),
        ("gpu:2,VRAM:no_consume:24", (), 24),
        ("gpu:2,gpu_mem:no_consume:48K", (), 48),
        ("gpu:a100:4,gpumem:320G", (), 80),
        ("gpu:a100:4,gpumem:80G", (), 80),
    ],
)
def test_gpu_memory(gres, features, gigabytes):
    these = nodes(gres, *features)
    assert gpu_memory.of(these, *these.gpus, {}) == (gigabytes and gigabytes * 1024)


@pytest.mark.parametrize(
    ("groups", "change"),
    [
        (
            [nodes("gpu:2", "gpu40g"), nodes("gpu:2", "gpu80g"), nodes("gpu:2")],
            {"constraint": "gpu40g|gpu80g"},
        ),
        ([nodes("gpu:a100:1"), nodes("gpu:h100:1"), nodes("gpu:t4:1", name="t")], {"exclude": "t"}),
        ([nodes("gpu:a100:1,gpu:t4:2")], {"gres": ["gpu:a100:1"], "ntasks": 1}),
        ([nodes("gpu:a100:1"), nodes("")], {}),
    ],
)
def test_narrowing(groups, change):
    assert narrowing.to_gpu_memory({"gpu_memory": 40960}, groups) == {"gpu_memory": 40960} | change


@pytest.mark.parametrize(
    ("gres", "types", "change"),
    [
        (["gpumem:no_consume:80G", "gpumem:no_consume:16G"], ["gpumem"], {"gres": ["gpumem:40G"]}),
        (["gpumem:no_consume:81920", "nvme:1"], ["gpumem"], {"gres": ["gpumem:40960"]}),
        (["gpumem:no_consume:80G", "nvme:1"], [], {"exclude": "n1"}),
        (["gpumem:160G", "gpumem:48G"], ["gpumem"], {"exclude": "n1"}),
    ],
)
def test_narrowing_asks_for_a_gres_only_if_slurm_has_it_and_it_tells_the_nodes_apart(gres, types, change):
    groups = [nodes(f"gpu:2,{entry}", name=f"n{number}") for number, entry in enumerate(gres)]
    assert narrowing.to_gpu_memory({"gpu_memory": 40960}, groups, types) == {"gpu_memory": 40960} | change


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        ("a&b", True),
        ("a,c", False),
        ("a|c&d", False),
        ("c&d|a", True),
        ("(c&d)|(a&b)", True),
        ("[c*2]", True),
    ],
)
def test_constraints(constraint, holds):
    assert fitting.satisfies(("a", "b"), constraint) is holds
