"""What Lightning needs in order to run in a task. Nothing here imports it.

Lightning takes itself to be alone in a job that it may requeue. It has no setting that says otherwise for
every ``Trainer``, so some of its private methods are wrapped. tests/frameworks/ runs the real package.
"""
