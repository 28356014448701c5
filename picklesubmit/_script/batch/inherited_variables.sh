# This script's variables have lower-case names, and the user may have exported the same ones.
# So save all such variables before any is assigned. Unlike `compgen`, ${!a@} lists names without a subshell.
# shellcheck disable=SC2016
printf -v _lower_case_names '${!%s@} ' {a..z}
eval "_lower_case_names=($_lower_case_names)"
for _name in ${_lower_case_names[@]+"${_lower_case_names[@]}"}; do
    printf -v "_inherited_$_name" %s "${!_name-}"
done

# Runs a command with the user's values in place of ours.
with_inherited_variables() {
    local _name _saved _assignments=""
    for _name in ${_lower_case_names[@]+"${_lower_case_names[@]}"}; do
        _saved=_inherited_$_name
        [[ ${!_name-} == "${!_saved}" ]] || _assignments+="$_name=\$$_saved "
    done
    eval "$_assignments"' "$@"'
}
