"""``picklesubmit cluster``: what Slurm has to offer."""

from __future__ import annotations

import json

import click

from .._support import describe_cluster
from .common import (
    console,
    host_option,
    json_option,
    keywords,
    plain,
    print_table,
    profile_option,
    set_option,
)


@click.command()
@profile_option
@host_option
@set_option
@json_option
def cluster(profile: str | None, host: str | None, others: tuple[str, ...], as_json: bool) -> None:
    """Show the partitions, nodes, GPUs, limits, accounts and QOS."""
    data, tables, remark = describe_cluster(keywords(others, profile=profile, host=host))
    if as_json:
        print(json.dumps(data, indent=2))
        return
    most = data["max_array_elements"]
    arrays = "" if most is None else f": arrays of at most {most:,} elements"
    console().print(plain(f"Cluster {data['name']}", "bold"), arrays, sep="")
    for headings, *rows in tables:
        print()
        print_table(headings, (map(plain, row) for row in rows))
    if remark:
        print(f"\n{remark}")
