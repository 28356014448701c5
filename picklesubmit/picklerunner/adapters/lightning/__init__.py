"""Making Lightning work in a task. Nothing here imports Lightning.

Lightning assumes that it is alone in a job which it may requeue. No setting changes that for every
``Trainer``, so we wrap some of its private methods. tests/frameworks/ runs the real package.
"""
