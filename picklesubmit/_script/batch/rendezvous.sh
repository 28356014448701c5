# Exports the address and port at which the ranks find rank 0, under the names that torch reads.
nodes_variable=SLURM_JOB_NODELIST${component:+_HET_GROUP_$component}
nodes=${!nodes_variable:-localhost}
# From Slurm 26.05 on, ranks may follow the order of the network's topology.
# Only a step can then tell where rank 0 will be.
if [[ $rank_0_may_be_anywhere && $nodes == *[,[]* ]]; then
    # shellcheck disable=SC2016
    found=$("${srun[@]}" sh -c '[ "$SLURM_PROCID" != 0 ] || echo "first node: $SLURMD_NODENAME"' </dev/null)
    [[ $found =~ first\ node:\ ([^[:space:]]+) ]] && nodes=${BASH_REMATCH[1]}
fi
MASTER_ADDR=$(address_of "$nodes")
# Each element has its own raw job id, so elements that share a node begin with different ports.
MASTER_PORT=$((first_port + (${SLURM_JOB_ID:-$$} + ${component:-0}) % port_count))
while grep -qs ":$(printf %04X "$MASTER_PORT") " /proc/net/tcp /proc/net/tcp6; do
    MASTER_PORT=$((first_port + (MASTER_PORT + 4099) % port_count))
done
export MASTER_ADDR MASTER_PORT
