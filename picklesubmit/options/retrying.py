"""The options of a further submission: those that an earlier one stored, with changes."""

from __future__ import annotations

from . import allowances, layers, pasted, sbatch_flags, sbatch_names
from .layers import Layer
from .sbatch_flags import Flag

# In a list that an earlier release stored, these had no effect, because our own flags overruled them.
_HAD_NO_EFFECT = ("chdir", "open-mode")


def changed(stored: Layer, changes: Layer) -> Layer:
    options = layers.merge(with_flags_read(stored), changes)
    for ceiling in set(allowances.outgrown(options)) - changes.keys():
        del options[ceiling]
    is_default = options.get("max_requeues") == layers.DEFAULTS["max_requeues"]
    return layers.asking_for_requeues(options, is_count_given="max_requeues" in changes or not is_default)


def with_flags_read(stored: Layer) -> Layer:
    """Earlier releases stored most flags unread, and sent them last, so that they beat the keywords.

    Nothing is refused here, since the sweep must still be able to run as it did.
    """
    options = dict(stored)
    if stored.get("alternatives"):
        options["alternatives"] = [with_flags_read(entry) for entry in stored["alternatives"]]
    if not stored.get("sbatch_flags"):
        return options
    named = sbatch_flags.without_repeats(map(_under_its_full_name, pasted.flags_of(stored)))
    flags = [
        flag
        for flag in pasted.last_of_each(named, None)
        if flag.name not in _HAD_NO_EFFECT or pasted.meaning(flag).items() <= stored.items()
    ]
    unread = {
        name: value
        for flag in filter(pasted.is_read, flags)
        for name, value in pasted.meaning(flag).items()
        if stored.get(name) != value
    }
    kept = [flag for flag in flags if not (flag.name in pasted.BECOME_KEYWORDS and pasted.is_read(flag))]
    return layers.overlay(options, unread) | {"sbatch_flags": kept}


def _under_its_full_name(flag: Flag) -> Flag:
    found = sbatch_names.meanings(flag.name)
    return flag._replace(name=found[0]) if len(found) == 1 else flag
