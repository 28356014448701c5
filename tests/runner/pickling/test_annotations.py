"""A script's annotations reach the node, also where Python evaluates them only on demand."""

import sys

from helpers import run_script

# Before 3.14, a name that does not exist yet has to be quoted.
QUOTE = "" if sys.version_info >= (3, 14) else '"'

SCRIPT = """
    import abc, dataclasses, functools, sys, threading, typing
    import picklesubmit as ps

    if typing.TYPE_CHECKING:
        from decimal import Decimal

    NOT_FOR_PICKLING = threading.Lock()

    class Plain:
        size: int
        rate: float = 0.5

    class Link(abc.ABC):
        following: «Link | None»
        plain: Plain

    class Settings(typing.TypedDict):
        size: int

    class Priced:
        count: int
        price: «Decimal»

        def total(self, tax: «Decimal») -> «list[Decimal]»:
            return [tax]

    @dataclasses.dataclass
    class Order:
        price: «Decimal»

    class Pair(typing.NamedTuple):
        price: «Decimal | None»

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args)
        return wrapper

    @logged
    def helper(x: «Decimal», unit: int = 2) -> «sys.nothing»:
        return x if x < 1 else unit + helper(x - 1)

    def work(x: «Decimal», order: Order, *, scale: «Decimal» = 10):
        class More(Settings):
            name: str

        assert typing.get_type_hints(More) == {"size": int, "name": str}
        assert typing.get_type_hints(Settings) == {"size": int}
        assert typing.get_type_hints(Link, {"Link": Link}) == {"following": Link | None, "plain": Plain}
        assert typing.get_type_hints(Priced, {"Decimal": str}) == {"count": int, "price": str}
        assert typing.get_type_hints(work, {"Decimal": str}) == {"x": str, "order": Order, "scale": str}
        assert [field.name for field in dataclasses.fields(dataclasses.dataclass(Plain))] == ["size", "rate"]
        return scale * helper(x), Priced().total(x), order, Pair(x)

    sweep = ps.submit_array(work, [(2, Order(3))], backend="local", name="priced", resume=True)
    assert repr(sweep.results(60)) == "[(40, [2], Order(price=3), Pair(price=2))]"
    print(sweep.folder, len(list(sweep.folder.glob("submissions/*"))))
    try:
        ps.submit_array(work, [1], backend="local")
    except ps.OptionError as error:
        print(error)
"""


def test_annotations_travel_even_if_they_name_what_only_a_type_checker_imports():
    script = SCRIPT.replace("«", QUOTE).replace("»", QUOTE)
    first = run_script(script)
    assert "missing a required argument: 'order'" in first
    assert run_script(script) == first  # The stored code counts as the same, so nothing is submitted again.
