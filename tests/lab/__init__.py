"""What makes the test cluster like a real site. All of it needs root, and none of it changes the machine."""


class Unavailable(Exception):
    """This machine cannot provide the cluster, or one of its settings."""
