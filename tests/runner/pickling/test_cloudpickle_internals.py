"""A test for each assumption on cloudpickle, so that a release which breaks one is told by name."""

import enum
import inspect
import io
import json
import pickle
import sys
import types

import cloudpickle
import pytest

from picklesubmit.picklerunner.pickling import cloudpickle_internals as internals
from picklesubmit.picklerunner.pickling import lazy_annotations, pickles

SCRIPT = """
import enum
SCALE = 2
def function(x): return SCALE * x
def sibling(): return SCALE
class Outer:
    class Inner:
        size: int = 3
class Colour(enum.Enum):
    RED = 1
"""


@pytest.fixture
def script():
    namespace = {"__name__": "__main__"}
    exec(compile(SCRIPT, "/some/script.py", "exec"), namespace)
    return types.SimpleNamespace(**namespace, Inner=namespace["Outer"].Inner)


def recipe_of(definition):
    return cloudpickle.Pickler(io.BytesIO()).reducer_override(definition)


def build(recipe):
    make, arguments, state, _, _, set_state = recipe
    set_state(made := make(*arguments), state)
    return made


def anew(recipe):
    return recipe[0], internals.split_class_id(recipe[1])[1], *recipe[2:]


def test_pickles_name_the_makers_and_state_setters_that_we_know(script):
    named = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            if internals.is_own_module(module):
                named.add(name)
            return super().find_class(module, name)

    Spy(io.BytesIO(cloudpickle.dumps([script.function, script.Inner, script.Colour]))).load()
    assert named >= internals.MAKERS | internals.STATE_SETTERS
    assert recipe_of(script.function)[0].__name__ == internals.FUNCTION_MAKER


def test_only_special_types_have_a_recipe_without_a_maker(script):
    assert all(
        internals.has_maker(recipe_of(each)) for each in (script.function, script.Inner, script.Colour)
    )
    assert not internals.has_maker(recipe_of(type(None)))


@pytest.mark.parametrize(
    ("name", "parameter"), [("function", "name"), ("Inner", "extra"), ("Colour", "extra")]
)
def test_each_maker_has_a_spare_argument_for_the_name(script, name, parameter):
    original = getattr(script, name)
    recipe = recipe_of(original)
    named = internals.with_names(recipe, "in.script", original.__qualname__)
    maker, arguments = named[:2]
    assert internals.stored_name(maker.__name__, recipe[1]) is None
    assert internals.stored_name(maker.__name__, arguments) == "in.script"
    assert inspect.signature(maker).bind(*arguments).arguments[parameter] == "in.script"
    made = build(named if name == "function" else anew(named))
    assert (made.__name__, made.__qualname__) == (original.__name__, original.__qualname__)


@pytest.mark.parametrize("name", ["Inner", "Colour"])
def test_a_class_is_found_by_its_id_unless_that_is_left_out(script, name):
    cls = getattr(script, name)
    recipe = recipe_of(cls)
    assert recipe[0](*recipe[1]) is cls
    assert build(anew(recipe)) is not cls
    ids = [internals.split_class_id(recipe_of(each)[1])[0] for each in (cls, cls, script.Outer)]
    assert ids[0] == ids[1] != ids[2]


def test_a_class_is_made_anew_once_the_ids_are_forgotten(script):
    pickled = cloudpickle.dumps(script.Inner)
    assert pickle.loads(pickled) is script.Inner
    internals.forget_class_ids()
    assert pickle.loads(pickled) is not script.Inner


def test_a_state_setter_fills_the_definition_in_place(script):
    """Our loaders rely on this when they wrap a setter and drop its result."""
    function, cls = build(recipe_of(script.function)), build(anew(recipe_of(script.Inner)))
    assert (function(4), cls.size) == (8, 3)


def test_an_attribute_can_be_added_to_the_recipe_of_a_class(script):
    recipe = anew(recipe_of(script.Inner))
    internals.class_attributes(recipe)["added"] = 1
    made = build(recipe)
    assert (made.size, made.added, hasattr(script.Inner, "added")) == (3, 1, False)


def test_a_state_setter_is_given_the_attributes_of_the_recipe(script):
    recipe = recipe_of(script.Inner)
    assert internals.attributes_in(recipe[2]) is internals.class_attributes(recipe)


def test_a_global_can_be_added_to_the_recipe_of_a_function(script):
    slots = internals.function_slots(recipe := recipe_of(script.function))
    slots["__globals__"]["added"] = 1
    assert (build(recipe).__globals__["added"], slots["__annotations__"]) == (
        1,
        script.function.__annotations__,
    )


def test_the_makers_arguments_tell_a_classs_ancestry_and_whether_it_is_live(script):
    recipe = recipe_of(script.Inner)
    assert internals.metaclass_and_bases(recipe[1]) == (type, script.Inner.__bases__)
    assert (internals.live_class(recipe[1]), internals.live_class(anew(recipe)[1])) == (script.Inner, None)


def test_the_annotations_of_a_class_arrive(script):
    pickler = pickles.Pickler()
    made = build(anew(pickler.reducer_override(script.Inner)))
    assert made.__annotations__ == {"size": int}
    assert (
        "__annotate__" in internals.class_attributes(pickler.reducer_override(script.Inner))
    ) == lazy_annotations.ARE_LAZY


def test_code_keeps_the_name_of_its_file(script):
    make, arguments = internals.reduce_code(script.function.__code__)
    assert (make(*arguments), make(*arguments).co_filename) == (script.function.__code__, "/some/script.py")


def test_picklers_can_share_the_stand_in_for_a_scripts_globals(script):
    namespaces, used = {}, []
    for function in (script.function, script.sibling):
        internals.share_namespaces(pickler := cloudpickle.Pickler(io.BytesIO()), namespaces)
        pickler.dump(function)
        used.append(pickler.memo.copy())
    (stand_in,) = namespaces.values()
    assert all(id(stand_in) in memo for memo in used)


def test_we_agree_on_what_travels_by_value(script):
    orphan = type("Orphan", (), {"__module__": "not_imported"})
    assert "not_imported" not in sys.modules
    by_value = [script.function, script.Inner, script.Colour, orphan, lambda: None]
    for definition in (*by_value, json.dumps, enum.Enum, recipe_of):
        expected = definition in by_value
        assert (internals.travels_by_value(definition), recipe_of(definition) is not NotImplemented) == (
            expected,
        ) * 2
