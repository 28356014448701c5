# Cancels the job unless the sweeps that it depends on have succeeded.

# Slurm takes a single element that was cancelled while pending for a success, so check the markers.
for prefix in ${awaited_markers[@]+"${awaited_markers[@]}"}; do
    until grep -qs " done " "$prefix".*.marker; do
        if ((SECONDS >= seconds_for_awaited)); then
            echo "picklesubmit: $prefix has not succeeded"
            scancel "$job"
            exit 1
        fi
        sleep 1
    done
done

# Slurm knows only that a packed sweep has ended, so add up the success counts of its elements.
for index in "${!awaited_claims[@]}"; do
    until
        succeeded=0 patience=$seconds_for_awaited
        for count_file in "${awaited_claims[index]}"/tally.*; do
            [[ $count_file =~ ([0-9]+)\.[a-z]+$ ]] && ((succeeded += BASH_REMATCH[1], patience = 5))
        done
        ((succeeded >= awaited_successes[index]))
    do
        if ((SECONDS >= patience)); then
            echo "picklesubmit: a sweep that this one depends on has not succeeded"
            scancel "${job%[_+]*}"
            exit 1
        fi
        sleep 1
    done
done
