"""What programs may rely on. After adding to it, run this file to write public-api.txt anew."""

import dataclasses
import inspect
import re
from pathlib import Path

import picklesubmit as ps
from picklesubmit.cli import app

LISTING = Path(__file__).with_name("public-api.txt")
DOCS = Path(__file__).parents[2] / "docs"
# Each special method, and how its entry in the manual begins.
PROTOCOLS = {"__aiter__": "async for", "__await__": "await", "__getitem__": "sweep[index]", "__len__": "len"}
MADE_BY_USERS = (ps.Executor,)


def signature(function):
    """Without annotations, which are no part of how it is called."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members(cls):
    if cls in MADE_BY_USERS:
        yield signature(cls)
    for name, member in vars(cls).items():
        if not name.startswith("_") or name in PROTOCOLS:
            yield f".{name}{signature(member) if inspect.isfunction(member) else ''}"
    if dataclasses.is_dataclass(cls):
        yield from (f".{field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    else:
        documented = (cls.__doc__ or "").partition("Attributes:")[2]
        yield from (f".{name}" for name in re.findall(r"^ +(\w+):", documented, re.MULTILINE))


def public_api():
    for name in ps.__all__:
        value = getattr(ps, name)
        if value is ps.SlurmJobKwargs:
            yield from (f"option {option}" for option in value.__annotations__)
        elif inspect.isfunction(value):
            yield name + signature(value)
        elif isinstance(value, type) and issubclass(value, BaseException):
            yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
            yield from (name + member for member in members(value))
        elif value is ps.State:
            yield from (f"State.{state.name} = {state.value}" for state in value)
        else:
            yield name
            yield from (
                name + member for member in members(value if isinstance(value, type) else type(value))
            )
    yield f"joblib.register{signature(ps.joblib.register)}"
    yield "lightning.SweepCallback()"  # Importing it needs torch, so tests/frameworks/ tries it.
    for name, each in {"": app, **app.commands}.items():
        yield from (f"picklesubmit {name} {flag}".replace("  ", " ") for p in each.params for flag in p.opts)


def test_the_public_names_and_signatures_are_as_listed():
    assert sorted(set(public_api())) == LISTING.read_text().splitlines()


def entries_by_section():
    """An entry is code in the first column of a table, without its arguments. Prose does not count."""
    entries = {}
    for section in (DOCS / "api.md").read_text().split("\n## ")[1:]:
        heading, _, text = section.partition("\n")
        first_column = " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))
        entries[heading.strip("`")] = {
            re.sub(r"\(.*|(?<=await) .*|(?<=async for) .*", "", code)
            for code in re.findall("`(.*?)`", first_column)
        }
    return entries


def test_the_reference_has_an_entry_for_every_name_and_for_every_member_under_its_class():
    entries = entries_by_section()
    top_level = {*entries, *entries["Functions"], *entries["Errors"]}
    missing = []
    for line in public_api():
        if not line.startswith(("option ", "picklesubmit ")):
            name = re.match(r"[\w.]+", line)[0]
            owner, _, member = name.partition(".")
            if name not in top_level and PROTOCOLS.get(member, member) not in entries.get(owner, ()):
                missing.append(name)
    assert missing == []


def test_the_manual_has_every_option_that_is_not_simply_sbatchs():
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    ours = (
        ps.SlurmJobKwargs.__annotations__.keys() - ps.SlurmJobKwargs.__orig_bases__[0].__annotations__.keys()
    )
    assert [name for name in ours if not re.search(rf"`{name}\b", manual)] == []


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in sorted(set(public_api()))))
