"""Gives each task of a search its keywords, and tells the other tasks how it went.

    trials/ -> this process's study -> choices/<task>.rec -> the call -> trials/

Only the choice must be stored. A trial that cannot be written or read makes later choices less informed.
"""

from __future__ import annotations

import contextlib
import functools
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
from ..metrics.objective import Objective
from ..system.shared_disk import log, retry_write
from . import choice, trials
from .choice import Chosen
from .space import Chooser, Definition, Item, Space, keywords_of
from .study import Study, replay
from .trials import Outcome, Point, Trial

_MOST_NAMES_SHOWN = 10


class Searcher:
    """A process has one, so a packed element keeps its study from task to task."""

    def __init__(self, assignment: Assignment, outcomes: Path, definition: Definition) -> None:
        self._assignment, self._folder, self._outcomes = assignment, assignment.folder, outcomes
        self._metric = definition.metric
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
        path, settings = self._folder.sweep.choice(task), self._assignment.settings
        program = choice.Program(settings.code_from, (settings.afresh_since or {}).get(str(task), 0))
        if self._assignment.rank_info.rank:
            return choice.keywords_in(choice.await_rank_0(path, program), lambda: item, load)
        earlier = choice.read(path)
        if earlier and not choice.is_outdated(earlier, program):
            point, keywords = choice.point_of(earlier), choice.keywords_in(earlier, lambda: item, load)
            record: Chunks = [path.read_bytes()]
        else:
            point, chosen = self._choose(item.definition, task, earlier)
            keywords, record = chosen.keywords, choice.encode(task, point, chosen, program)
            choice.write(path, record)
        records.append(self._outcomes, record)  # A client reads only the outcomes, also over SSH.
        self._own = Trial(task, self._folder.number, attempt, time.time(), point)
        self._publish()
        return keywords

    def end(self, objective: Objective) -> None:
        """Call it once the function has returned."""
        if self._own is None:
            return
        if objective.was_pruned:
            self._publish(outcome=Outcome.PRUNED, value=objective.value, step=objective.step)
        elif objective.value is not None:
            self._publish(outcome=Outcome.COMPLETE, value=objective.value)
        else:
            self._publish(outcome=Outcome.NO_METRIC)
            self._halt_if_metric_is_missing(objective.names)

    def fail(self, task: int) -> None:
        if self._own and self._own.task == task:
            self._publish(outcome=Outcome.FAILED, value=None, step=None)

    def _choose(self, definition: Definition, task: int, earlier: Record | None) -> tuple[Point, Chosen]:
        """The point of an ``earlier`` choice stays, if today's space still asks for the same things."""
        optuna, suggest = self._import_optuna(), functools.partial(_suggest, definition.space, task)
        if earlier and (chosen := replay(optuna, choice.point_of(earlier), suggest)):
            return choice.point_of(earlier), chosen
        return self._ask(definition, task, suggest)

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

    def _ask(
        self, definition: Definition, task: int, suggest: Callable[[Any], Chosen]
    ) -> tuple[Point, Chosen]:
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
        if old:
            has_learnt_its_end = old.outcome != Outcome.RUNNING and old.task not in self._unlearnt
            # A retry has replaced the trial. Optuna can take back neither an end nor a point.
            if has_learnt_its_end or old.point.params != new.point.params:
                self._study = None
        self._unlearnt.add(new.task)

    def _publish(self, **changes: Any) -> None:
        assert self._own
        self._own = self._own._replace(**changes)
        with contextlib.suppress(OSError):
            self._trials.publish(self._own)

    def _halt_if_metric_is_missing(self, names: list[str]) -> None:
        given = f"only {', '.join(map(repr, names[:_MOST_NAMES_SHOWN]))}" if names else "no number at all"
        log(f"picklesubmit: the search needs the metric {self._metric!r}, but this task gave {given}")
        self._catch_up()
        shown = self._trials.by_task.keys() - self._hidden
        if trials.metric_is_missing(map(self._trials.by_task.__getitem__, shown), self._folder.number):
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


def _suggest(space: Space, task: int, trial: Any) -> Chosen:
    chooser = Chooser(trial, task)
    if isinstance(space, dict):
        picks = chooser.picks_from(space)
        return Chosen(keywords_of(space, picks), chooser.labels, picks)
    if not isinstance(keywords := space(chooser), Mapping):
        raise TypeError(f"The space function must return a dict of keywords, but gave {keywords!r}.")
    return Chosen(dict(keywords), chooser.labels, None)
