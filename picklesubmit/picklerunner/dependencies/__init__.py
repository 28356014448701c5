"""Recording what a task's result depends on, so that a resume can tell whether the result still holds.

    hooks.py sees a file or variable read -> system/callers.py: by whom? -> recorder.py -> used/*.jsonl

The client's side is session/changes/.
"""
