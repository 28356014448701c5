"""Gives each task of a search its keywords, and tells the other tasks how it went.

    trials/ -> this process's study -> choices/<task>.rec -> the call -> trials/

Only the choice must be stored. A trial that cannot be written or read makes later choices less informed.
"""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .. import context
from ..assignment import Assignment, latest_settings
from ..format import events, records
from ..format.protocol import Fault, node_name
from ..format.records import Chunks, Record
from ..format.shared_entries import SharedEntries
from ..metrics import fields
from ..metrics.reporter import Reporter
from ..system.shared_disk import log, retry_write
from . import choice as choices
from . import trials
from .space import Definition, Item, LabellingTrial, keywords_of, picks_from
from .study import Study
from .trials import Outcome, Point, Trial

_MOST_NAMES_SHOWN = 10


class Searcher:
    """A process has one, so a packed element keeps its study from task to task."""

    def __init__(self, assignment: Assignment, outcomes: Path, definition: Definition) -> None:
        self._assignment, self._folder, self._outcomes = assignment, assignment.folder, outcomes
        self._metric, self._code_from = definition.metric, assignment.settings.code_from
        self._trials = SharedEntries(
            self._folder.sweep.trials,
            f"{definition.key}-",
            events.TRIAL,
            Trial.from_fields,
            self._note_change,
        )
        self._study: Study | None = None
        # The tasks whose latest trial the study has yet to learn, and the tasks that it leaves out.
        self._unlearnt: set[int] = set()
        self._hidden: list[int] = []
        # The trial of the running task. Only rank 0 has one.
        self._own: Trial | None = None

    def begin(self, item: Item, task: int, attempt: int, load: Callable[[Record], Any]) -> dict[str, Any]:
        """Returns the task's keywords. They are chosen now, unless an earlier start has chosen them."""
        path = self._folder.sweep.choice(task)
        if self._assignment.rank_info.rank:
            return choices.keywords_in(choices.await_rank_0(path, self._code_from), lambda: item, load)
        earlier = choices.read(path)
        if earlier and not choices.has_other_code(earlier, self._code_from):
            point, keywords = choices.point_of(earlier), choices.keywords_in(earlier, lambda: item, load)
            choice: Chunks = [path.read_bytes()]
        else:
            point, keywords, choice = self._choose(item.definition, task, earlier)
            choices.write(path, choice)
        records.append(self._outcomes, choice)  # A client reads only the outcomes, also over SSH.
        self._own = Trial(task, self._folder.number, attempt, time.time(), point)
        self._publish()
        return keywords

    def end(self, result: object, reporter: Reporter) -> dict[str, float]:
        """Call it once the function has returned. Returns the facts to store with the task's value."""
        if self._own is None:
            return {}
        latest = reporter.latest()
        numbers = _by_name(fields.numbers_in(result), {name: value for name, (_, value) in latest.items()})
        value = numbers.get(self._metric)
        if reporter.was_pruned:
            step, _ = latest.get(self._metric.removeprefix("metric."), (None, None))
            self._publish(outcome=Outcome.PRUNED, value=value, step=step)
        elif value is not None:
            self._publish(outcome=Outcome.COMPLETE, value=value)
        else:
            self._publish(outcome=Outcome.BLIND)
            self._halt_if_blind([*dict.fromkeys([*latest, *fields.numbers_in(result)])])
        return {} if value is None else {"objective": value}

    def fail(self, task: int) -> None:
        if self._own and self._own.task == task:
            self._publish(outcome=Outcome.FAILED, value=None, step=None)

    def _choose(
        self, definition: Definition, task: int, earlier: Record | None
    ) -> tuple[Point, dict[str, Any], Chunks]:
        """With an ``earlier`` choice, the point stays, and today's space function gives its keywords anew."""
        space, optuna = definition.space, self._import_optuna()
        if isinstance(space, dict):
            point, picks = self._ask(definition, task, lambda trial: picks_from(space, trial))
            return point, keywords_of(space, picks), choices.of_picks(task, point, picks)
        if earlier:
            point = choices.point_of(earlier)
            keywords = space(LabellingTrial(optuna.trial.FixedTrial(point.params), task))
        else:
            point, keywords = self._ask(definition, task, lambda trial: space(LabellingTrial(trial, task)))
        if not isinstance(keywords, Mapping):
            raise TypeError(f"The space function must return a dict of keywords, but gave {keywords!r}.")
        return point, dict(keywords), choices.of_keywords(task, point, keywords, self._code_from)

    def _import_optuna(self) -> Any:
        try:
            return importlib.import_module("optuna")
        except ImportError as error:
            context.mark(error, Fault.MISSING_MODULE, {})
            self._catch_up()
            # If other tasks have chosen, only this node is at fault, and the search can go on without it.
            if all(trial.submission != self._folder.number for trial in self._trials.by_task.values()):
                self._halt(
                    f"the Python on {node_name()} cannot import Optuna: {error}",
                    "Run 'pip install optuna' with the nodes' Python, then call sweep.retry().",
                )
            raise

    def _ask(self, definition: Definition, task: int, suggest: Callable[[Any], Any]) -> tuple[Point, Any]:
        self._catch_up()
        # The study is set aside while in use, so that an exception cannot leave it here half changed.
        study, self._study = self._study, None
        if study is None:
            study, self._unlearnt = Study(definition), set(self._trials.by_task)
        news = map(self._trials.by_task.__getitem__, self._unlearnt.difference(self._hidden))
        for trial in sorted(news, key=lambda trial: trial.began):
            study.learn(trial)
        chosen = study.choose(task, suggest)
        self._study, self._unlearnt = study, set()
        return chosen

    def _catch_up(self) -> None:
        with contextlib.suppress(OSError):
            hidden = (latest_settings(self._folder) or self._assignment.settings).hidden or []
            if hidden != self._hidden:
                self._study, self._hidden = None, hidden
            self._trials.catch_up()

    def _note_change(self, old: Trial | None, new: Trial) -> None:
        if old and old.outcome != Outcome.RUNNING and old.task not in self._unlearnt:
            self._study = None  # A retry has replaced a trial that had ended, which Optuna cannot take back.
        self._unlearnt.add(new.task)

    def _publish(self, **changes: Any) -> None:
        assert self._own
        self._own = self._own._replace(**changes)
        self._trials.take_in([self._own])
        with contextlib.suppress(OSError):
            self._trials.publish(self._own)

    def _halt_if_blind(self, names: list[str]) -> None:
        given = f"only {', '.join(map(repr, names[:_MOST_NAMES_SHOWN]))}" if names else "no number at all"
        log(f"picklesubmit: the search needs the metric {self._metric!r}, but this task gave {given}")
        self._catch_up()
        shown = self._trials.by_task.keys() - self._hidden
        if trials.is_blind(map(self._trials.by_task.__getitem__, shown), self._folder.number):
            self._halt(
                f"no task gives its metric {self._metric!r}: the last one gave {given}",
                "Correct metric= and submit again; or have the function report or return that number, "
                "and call sweep.retry(fn).",
            )

    def _halt(self, why: str, advice: str) -> None:
        """No further task of the submission starts, as when ``max_failures`` is reached."""
        note = records.encode(events.HALTED, why=why, advice=advice)
        with contextlib.suppress(OSError):  # The next task comes to the same conclusion.
            retry_write(lambda: records.publish(self._folder.halted, note), self._folder.path)


def _by_name(returned: dict[str, float], reported: dict[str, float]) -> dict[str, float]:
    """As for ``sweep.best``, a name may have a prefix, and a returned number goes before a reported one."""
    prefixed = {f"metric.{name}": value for name, value in reported.items()}
    prefixed |= {f"result.{name}": value for name, value in returned.items()}
    return prefixed | reported | returned
