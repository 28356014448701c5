"""The new paths of moved modules that stored pickles name. The names inside them must not change."""

MOVED_MODULES = {
    f"picklesubmit.{old}": f"picklesubmit.{new}"
    for old, new in {
        "picklerunner.hints": "picklerunner.pickling.lazy_annotations",
        "picklerunner.layout": "picklerunner.format.layout",
        "picklerunner.owned": "picklerunner.pickling.module_objects",
        "picklerunner.pickling": "picklerunner.pickling.pickles",
        "picklerunner.recipes": "picklerunner.pickling.reducers",
        "picklerunner.records": "picklerunner.format.records",
        "session.cluster.discovery": "errors",
        "session.cluster.grouping": "errors",
        "session.cluster.placement": "errors",
        "session.slurm.submit": "errors",
        "session.ssh.channel": "errors",
        "session.ssh.mirror": "errors",
        "session.stored": "errors",
    }.items()
}
