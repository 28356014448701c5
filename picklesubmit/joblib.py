"""A joblib back end, with which scikit-learn and the like run their work as a sweep.

picklesubmit.joblib.register()
with joblib.parallel_config(backend="picklesubmit", n_jobs=8, time="1h"):
    search.fit(X, y)
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import picklesubmit as ps

from ._support import require

_parallel = require("joblib.parallel", "joblib", "picklesubmit.joblib")

__all__ = ["register"]

# joblib runs the work itself unless it is told of two workers or more.
_UNLIMITED = 1000


def register() -> None:
    """Make ``backend="picklesubmit"`` known to joblib. Its other keywords are those of ``Executor``."""
    _parallel.register_parallel_backend("picklesubmit", _Backend)


class _Backend(_parallel.ParallelBackendBase):  # type: ignore[misc, name-defined]
    """``n_jobs`` is how many elements the calls are packed into; -1 gives each call its own."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._options = {"name": "joblib"} | options if "job_name" not in options else options
        self._workers: dict[str, int] = {}
        self._executor = ps.Executor(**self._options)
        self._gathering = contextlib.ExitStack()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning. Expected a number of elements, or -1 for one a call.")
        return _UNLIMITED if n_jobs is None or n_jobs < 0 else n_jobs

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        # By default joblib hands calls over a few at a time, and each of those would become its own job.
        parallel.pre_dispatch = "all"
        self._workers = {"workers": n_jobs} if n_jobs and n_jobs > 0 else {}
        self._executor = ps.Executor(**self._workers | self._options)
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        self._gathering.enter_context(self._executor.batch())

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        self._gathering.close()  # joblib has handed over every call by now.
        yield

    def stop_call(self) -> None:
        self._gathering.close()

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None) -> Any:
        future = self._executor.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # joblib called it this before 1.5.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        executor, self._executor = self._executor, ps.Executor(**self._workers | self._options)
        executor.shutdown(wait=False, cancel_futures=True)
        if executor.sweep is not None:
            executor.sweep.cancel()

    def terminate(self) -> None:
        self._executor.shutdown(wait=False)
