"""A PyTorch all-reduce over two nodes: python examples/all_reduce.py [--dry-run]

It needs torch, which picklesubmit does not install.
"""

import sys

import picklesubmit as ps


def all_reduce(scale: int) -> tuple[float, list[str]]:
    import torch
    import torch.distributed as distributed

    distributed.init_process_group("gloo")  # It finds the other ranks through variables that are set already.
    value = torch.tensor(scale * (distributed.get_rank() + 1.0))
    distributed.all_reduce(value)
    distributed.destroy_process_group()
    return value.item(), ps.context().hostnames


def main() -> None:
    options = {"nodes": 2, "ntasks_per_node": 2, "mem": "2G", "time": "10m"}
    sweep = ps.submit_array(all_reduce, [1, 10], dry_run="--dry-run" in sys.argv, **options)
    for task in sweep.wait():
        (scale,), (total, nodes) = task.args, task.result()
        print(f"{scale} * (1 + 2 + 3 + 4) = {total:g} on {' and '.join(nodes)}")
        assert [value for value, _ in task.rank_results()] == [10 * scale] * 4


if __name__ == "__main__":
    main()
