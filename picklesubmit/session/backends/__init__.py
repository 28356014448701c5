"""The places where a submission can run. ``base`` has their interface."""
