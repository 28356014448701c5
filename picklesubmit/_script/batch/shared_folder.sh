# The sweep's folder may be away for a while, or its disk full.
given_up=""

# Waits until a path can be opened. Opening asks the server, whereas a test may be answered from a cache.
await_path() {
    local began=$SECONDS patience
    until { true <"$1"; } 2>/dev/null; do
        patience=$seconds_for_errors
        # What is missing may really have been deleted, and the allocation should not be held for that.
        [[ $(LC_ALL=C ls -d "$1" 2>&1) == *"No such file"* ]] && patience=$seconds_for_missing
        [[ $stopped || $given_up ]] || ((SECONDS - began >= patience)) && given_up=yes && return 1
        sleep 1
    done
}

# add_line LINE FILE
add_line() {
    local began=$SECONDS
    until echo "$1" >>"$2"; do
        await_path "${2%/*}" && [[ ! $stopped ]] && ((SECONDS - began < seconds_for_room)) || return
        sleep 1
    done
}

# NFS remembers that a name was missing, until its folder is listed.
refresh_attempts() { : "$folder/attempts"/*; }
