"""The part of the batch scripts that tells ranks and roles where to find one another."""

from __future__ import annotations

from ..options.request import Request
from ..picklerunner.format.protocol import MASTER_PORTS
from .quoting import Script

ADDRESS_OF = r"""# Prints the first node's address, since the network may not know Slurm's name for it.
address_of() {
    local details
    details=$(timeout 60 scontrol --oneliner show node "$1")
    if [[ $details =~ \ NodeAddr=([^[:space:]]+) ]]; then
        echo "${BASH_REMATCH[1]}"
    elif [[ $1 =~ ^([^,[]*)(\[([0-9]+)[^]]*\]([^,[]*))? ]]; then
        echo "${BASH_REMATCH[1]}${BASH_REMATCH[3]}${BASH_REMATCH[4]}"
    fi
}
"""

_RENDEZVOUS = Script(r"""
@@address_of
nodes=${@@nodes:-localhost}
@@{find_rank_0}MASTER_ADDR=$(address_of "$nodes")
# Each element has its own raw job id.
MASTER_PORT=$((@@first_port + (${SLURM_JOB_ID:-$$} + @@component) % @@port_count))
while grep -qs ":$(printf %04X "$MASTER_PORT") " /proc/net/tcp /proc/net/tcp6; do
    MASTER_PORT=$((@@first_port + (MASTER_PORT + 4099) % @@port_count))
done
export MASTER_ADDR MASTER_PORT
""")

_FIND_RANK_0 = Script(r"""# From 26.05 on, ranks may follow the order of the network's topology.
# Only a step can then tell where rank 0 will be.
if [[ $nodes == *[,[]* ]]; then
    found=$(@@srun sh -c '[ "$SLURM_PROCID" != 0 ] || echo "first node: $SLURMD_NODENAME"' </dev/null)
    [[ $found =~ first\ node:\ ([^[:space:]]+) ]] && nodes=${BASH_REMATCH[1]}
fi
""")


def rendezvous(request: Request, srun: str) -> str:
    """Exports torch's address and port. ``srun`` is the command that starts the ranks."""
    shape, component = request.shape, request.component
    if shape.ranks == 1:
        return ""
    rank_0_may_be_anywhere = shape.nodes not in (1, shape.ranks)
    return _RENDEZVOUS.substitute(
        address_of=ADDRESS_OF,
        nodes="SLURM_JOB_NODELIST" if component is None else f"SLURM_JOB_NODELIST_HET_GROUP_{component}",
        find_rank_0=_FIND_RANK_0.substitute(srun=srun) if rank_0_may_be_anywhere else "",
        component=component or 0,
        first_port=MASTER_PORTS.start,
        port_count=len(MASTER_PORTS),
    )
