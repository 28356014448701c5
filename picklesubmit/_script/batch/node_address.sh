# Prints the address of the first node in a list, since the network may not know Slurm's name for it.
address_of() {
    local details
    details=$(timeout 60 scontrol --oneliner show node "$1")
    if [[ $details =~ \ NodeAddr=([^[:space:]]+) ]]; then
        echo "${BASH_REMATCH[1]}"
    elif [[ $1 =~ ^([^,[]*)(\[([0-9]+)[^]]*\]([^,[]*))? ]]; then
        echo "${BASH_REMATCH[1]}${BASH_REMATCH[3]}${BASH_REMATCH[4]}"
    fi
}
