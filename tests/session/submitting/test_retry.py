import os

import pytest
from helpers import PATIENCE, gated, has_started, open_gate, run_script

import picklesubmit as ps


def test_failed_and_cancelled_tasks_run_again_into_their_rows(submit):
    sweep = submit(lambda x: gated(x) if x == 2 else 6 // x, [1, 0, 2])
    has_started(2)
    sweep[2].cancel()
    other = ps.load(sweep.folder).wait(PATIENCE)
    assert sweep.retry(lambda x: f"fixed {x}") is sweep
    assert sweep.results(PATIENCE) == other.results(PATIENCE) == [6, "fixed 0", "fixed 2"]
    assert ([task.attempts for task in sweep], len(sweep.job_ids)) == ([1, 2, 2], 2)


def test_options_change_and_the_rest_are_kept(submit):
    sweep = submit(lambda: os.environ["A"] + os.environ["B"], [()], environment={"A": "a"}, mem="1G", time=5)
    assert sweep.wait(PATIENCE).retry(environment={"B": "b"}, mem_per_cpu="2G").results(PATIENCE) == ["ab"]
    assert ("--time=00:05:00" in sweep.script, "--mem=" in sweep.script) == (True, False)


def test_only_picks_by_index_or_error_type(local):
    sweep = local(lambda x: {"a": 1, "zero": 0}[x] ** -1, ["a", "zero", "missing", "a"]).wait(PATIENCE)
    sweep.retry(str.upper, only=[LookupError, -1]).wait(PATIENCE)
    assert [task.exception() is None and task.result() for task in sweep] == [1, False, "MISSING", "A"]


def test_bad_requests_change_nothing(local):
    sweep = local(lambda x: gated(x) if x else 1 / x, [0, 1])
    sweep[0].exception(PATIENCE)
    for arguments, message in [
        ({"only": 1}, "Task 1 is still"),
        ({"only": [2]}, "from 0 to 1"),
        ({"only": "failed"}, "only='failed'"),
        ({"fn": lambda: None}, "does not fit"),
        ({"mem": "lots"}, "mem='lots'"),
    ]:
        with pytest.raises(ps.OptionError, match=message):
            sweep.retry(**arguments)
    open_gate()
    assert (len(sweep.job_ids), sweep.wait(PATIENCE).status()) == (1, {"done": 1, "failed": 1})


def test_a_refused_retry_leaves_the_sweep_as_it_was(slurm):
    sweep = ps.submit_array(lambda: 1 / 0, [()]).wait(PATIENCE)
    with pytest.raises(ps.SubmitError):
        sweep.retry(partition="nowhere")
    assert isinstance(ps.load(sweep.folder)[0].exception(PATIENCE), ZeroDivisionError)


REDEFINED = """
    import enum, sys, warnings, picklesubmit as ps

    def define(fixed):
        exec(f'''if True:
            class Kind(enum.Enum):
                A = 1
            class Model:
                def score(self):
                    return 1 / {fixed}
            def activate(x):
                return x * {fixed}
            def train(model, kind, activate):
                return activate(model.score()), kind is Kind.A
        ''', globals())

    if sys.argv[1] != "new kernel":
        define(0)
        ps.submit_array(train, [(Model(), Kind.A, activate)], backend="local").wait(120)
    if sys.argv[1] != "submit":
        define(4)
        method, sweep = Model.score, ps.load("train")
        with warnings.catch_warnings(record=True) as caught:
            sweep.retry().wait(120)
        print("class Model" in str(caught[0].message), sweep.status()["failed"], sweep[0].debug(train))
        print(sweep.retry(train).results(120), Model.score is method)
"""


@pytest.mark.parametrize("kernels", [["same kernel"], ["submit", "new kernel"]])
def test_old_methods_of_a_redefined_class_never_run_silently(kernels):
    outputs = [run_script(REDEFINED, kernel) for kernel in kernels]
    assert outputs[-1] == "True 1 (1.0, True)\n[(1.0, True)] True\n"


def test_a_cell_that_is_run_again_keeps_its_errors_and_enum_members_apart():
    source = """
        import enum, picklesubmit as ps

        class Bad(Exception): pass
        Kind = enum.Enum("Kind", "A B")
        def train(kind):
            raise Bad

        sweep = ps.submit_array(train, list(Kind), backend="local").wait(120)

        class Bad(Exception): pass
        Kind = enum.Enum("Kind", "NEW A B")
        print(sweep.retry(lambda kind: kind.name, only=Bad).results(120))
    """
    assert run_script(source) == "['A', 'B']\n"


def test_an_old_class_that_cannot_be_replaced_warns(local):
    def define(value):
        class Model:
            def score(self):
                return value

        return Model

    sweep = local(lambda model: 1 / model.score(), [define(0)()]).wait(PATIENCE)
    fixed = define(1)
    with pytest.warns(ps.PickleSubmitWarning, match="old definition of class .*Model"):
        sweep.retry(lambda model: isinstance(model, fixed))
