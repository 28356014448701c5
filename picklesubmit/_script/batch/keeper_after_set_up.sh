_pythons=("$_python_after_set_up" "${_pythons[@]}")
feed
keep_trying
