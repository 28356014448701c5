feed_with "$_python_after_set_up"
give_up_on_python
