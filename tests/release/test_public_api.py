"""The reference has every public name with its true signature, and every option and flag."""

import dataclasses
import inspect
import operator
import re
from pathlib import Path

import picklesubmit as ps
from picklesubmit.cli import app

DOCS = Path(__file__).parents[2] / "docs" / "reference"
# Each special method, and how its entry in the manual begins.
PROTOCOLS = {"__aiter__": "async for", "__await__": "await", "__getitem__": "sweep[index]", "__len__": "len"}


def members(cls):
    yield from (PROTOCOLS.get(name, name) for name in vars(cls) if name[0] != "_" or name in PROTOCOLS)
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    else:
        yield from re.findall(r"^ +(\w+):", (cls.__doc__ or "").partition("Attributes:")[2], re.MULTILINE)


def entries_by_section():
    """An entry is code in the first column of a table. Prose does not count."""
    entries = {}
    for section in (DOCS / "api.md").read_text().split("\n## ")[1:]:
        heading, _, text = section.partition("\n")
        first_column = " ".join(re.findall(r"^\| (.*?) \|", text.partition("|---")[2], re.MULTILINE))
        entries[heading.strip("`")] = re.findall("`(.*?)`", first_column)
    return entries


def test_the_reference_has_just_the_public_names_and_each_member_under_its_class():
    names = {
        section: {re.sub(r"\(.*|(?<=await) .*|(?<=async for) .*", "", entry) for entry in entries}
        for section, entries in entries_by_section().items()
    }
    top_level = {*names.pop("Functions"), *names.pop("Errors"), *names, "SlurmJobKwargs"}
    assert top_level == {*ps.__all__, "joblib.register", "lightning.SweepCallback"}
    for name in ps.__all__:
        value = getattr(ps, name)
        if value is ps.State:
            assert names[name] == set(value.__members__)
        elif not inspect.isfunction(value) and value is not ps.SlurmJobKwargs:
            assert set(members(value if isinstance(value, type) else type(value))) <= names.get(name, set())


def test_the_reference_gives_the_true_signatures():
    documented, true = {}, {}
    for section, entries in entries_by_section().items():
        for name, parameters in re.findall(r"^([\w.]+)(\(.*\))$", "\n".join(entries), re.MULTILINE):
            if name not in ("len", "lightning.SweepCallback"):  # That needs torch: see tests/frameworks/.
                path = name if section == "Functions" else f"{section}.{name}"
                documented[path] = parameters.replace('"', "'")
                signature = inspect.signature(operator.attrgetter(path)(ps))
                kept = (parameter for parameter in signature.parameters.values() if parameter.name != "self")
                bare = [parameter.replace(annotation=parameter.empty) for parameter in kept]
                true[path] = str(inspect.Signature(bare))
    assert documented == true


def test_the_manual_has_every_flag_of_every_command():
    page = (DOCS / "command-line.md").read_text() + (DOCS / "placement.md").read_text()
    for name, command in app.commands.items():
        spellings = [[name], *(option.opts for option in command.params if option.opts[0].startswith("-"))]
        assert [words for words in spellings if not re.search(rf"[`\[ ]({'|'.join(words)})\b", page)] == []


def test_the_pages_of_options_have_every_option_that_is_not_simply_sbatchs():
    page = "".join(
        (DOCS / f"{name}.md").read_text() for name in ("options", "placement", "containers", "ssh")
    )
    ours = (
        ps.SlurmJobKwargs.__annotations__.keys() - ps.SlurmJobKwargs.__orig_bases__[0].__annotations__.keys()
    )
    assert [name for name in ours if not re.search(rf"`{name}\b", page)] == []
