import threading
import types
from concurrent.futures import ThreadPoolExecutor

from picklesubmit.picklerunner.pickling import classes, reducers


class Tensor:
    """It has as much of torch's protocol as a view needs."""

    __slots__ = ("__dict__", "is_leaf", "requires_grad", "rows", "storage")

    def __init__(self, storage, rows, requires_grad=False, is_leaf=True):
        self.storage, self.rows, self.requires_grad, self.is_leaf = storage, rows, requires_grad, is_leaf

    def untyped_storage(self):
        return types.SimpleNamespace(nbytes=lambda: len(self.storage))

    def numel(self):
        return len(self.storage[self.rows])

    def element_size(self):
        return 1

    def detach(self):
        return Tensor(self.storage, self.rows)

    def clone(self):
        return Tensor(self.storage[self.rows], slice(None))

    def requires_grad_(self, requires_grad):
        self.requires_grad = requires_grad
        return self

    def __reduce_ex__(self, protocol):
        return Tensor, (self.storage, self.rows, self.requires_grad)


def test_a_view_is_stored_without_the_rest_of_its_storage():
    view = Tensor(b"abcdef", slice(2, 4), requires_grad=True)
    assert reducers.of_view(view) == (Tensor, (b"cd", slice(None), True))


def test_a_tensor_that_a_copy_would_not_shrink_or_would_alter_is_left_alone():
    class Parameter(Tensor):
        pass

    tagged = Tensor(b"abc", slice(1))
    tagged.name = "row"
    whole, computed = Tensor(b"abc", slice(None)), Tensor(b"abc", slice(1), is_leaf=False)
    for each in (whole, computed, tagged, Parameter(b"abc", slice(1)), object()):
        assert reducers.of_view(each) is None


def test_a_class_that_two_threads_load_at_once_runs_no_hook():
    hooked, first_began, second_began = [], threading.Event(), threading.Event()

    class Base:
        def __init_subclass__(cls):
            hooked.append(cls)

    def make(meanwhile):
        def maker(metaclass, name, bases, *_):
            meanwhile()
            return metaclass(name, bases, {})

        return classes.make(maker, {Base}, type, "Loaded", (Base,), {}, None, None)

    with ThreadPoolExecutor() as threads:
        # The second thread must not get in, so this wait runs out.
        first = threads.submit(make, lambda: (first_began.set(), second_began.wait(0.2)))
        first_began.wait()
        make(lambda: (second_began.set(), first.result()))
    assert hooked == []
