"""Queueing a submission with sbatch: no element twice, even where sbatch's reply is lost."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Sequence

from ....errors import MaybeQueued, Reason, SubmitError, warn
from ....options.allowances import Allowance
from ....options.keywords import FEEDING_OPTIONS
from ....options.sbatch_flags import Flag
from ....picklerunner.format.rank_info import GPU_VARIABLES
from ...hosts import commands
from ...placement import placer
from ...scheduler import queue, replies, site
from ...scheduler.controller import Controller
from ...settings import settings
from ...store.descriptions import Submission
from ...store.scheduler_log import Feeding, Job, SchedulerLog
from ..base import StagedSubmission
from . import arrays, later_parts
from .later_parts import SoFar
from .room import Room

# sbatch's flags beat its variables, but these have no opposite flag or act beside ours.
_HARMFUL_VARIABLES = ("SBATCH_WAIT", *GPU_VARIABLES)
_GPU_DEFAULTS = ("SBATCH_GPUS.*", "SBATCH_NTASKS_PER_GPU")
_MAY_HAVE_ARRIVED = re.compile(r"timed out|Zero Bytes|Connection reset|receive failure", re.IGNORECASE)
_SUBMIT_LIMIT = re.compile(r"MaxSubmitJob|GrpSubmitJob")
# sbatch says the first two at once, and the last two after it has tried for two minutes.
_QUEUE_FULL = re.compile(
    r"temporarily unable to accept job|job queue full|Resource temporarily unavailable|MaxJobCount"
)
_OUTAGE = re.compile(
    r"contact slurm|inactive or drain|submissions disabled|I/O error|(?i:munge|authentication)"
)
# A site's plugin refuses in words of its own, or in none.
_MAY_BE_ABOUT_GRES = re.compile(r"(?i:\bgres\b|gpus)|GPU|cli_filter|Unspecified error|permission denied")
_SECONDS_BETWEEN_LOOKS = 2.0


class Submitter:
    def __init__(self, parts: Sequence[StagedSubmission], scheduler_log: SchedulerLog) -> None:
        self._parts = parts
        self._submission, self._request = parts[0]
        self._scheduler_logs = [scheduler_log, *(SchedulerLog(part.submission.folder) for part in parts[1:])]
        self._elements = sorted(self._submission.tasks_by_element)
        self._controller = Controller.of(options := self._submission.options)
        self._must_wait = bool(self._submission.awaited_sweeps) or self._submission.waits_for_inputs
        self._is_fed = self._must_wait or any(map(options.get, FEEDING_OPTIONS))
        self._is_later_part, self._so_far = False, SoFar()
        self._allowance = Allowance.at_first(options)

    @classmethod
    def of_later_part(
        cls,
        submission: Submission,
        scheduler_log: SchedulerLog,
        allowance: Allowance | None,
        so_far: SoFar,
    ) -> Submitter:
        request = later_parts.request_for(submission, allowance=allowance, has_started=so_far.has_started)
        submitter = cls([StagedSubmission(submission, request)], scheduler_log)
        submitter._is_fed = submitter._is_later_part = True
        submitter._so_far = so_far
        submitter._allowance = allowance or submitter._allowance
        return submitter

    def submit(self) -> Feeding | None:
        """Queue all the elements, or the first of them. Returns None if nothing will be left to feed."""
        elements = [] if self._must_wait else self._elements
        if elements and (most := self._request.max_queued):
            most = min(most, self._request.array_parallelism or most)
            elements = elements[: max(0, most - len(self._room().elements))]
        try:
            self._queue(elements)
        except SubmitError as refusal:
            dependency = self._request.dependency or ""
            if refusal._reason != "submit-limit" or self._submission.roles or "aftercorr" in dependency:
                raise
            self._is_fed, room = True, self._room()
            room.keeper_count = max(1, room.keeper_count)
            limit = placer.submit_limit(self._submission.options, self._controller)
            left = [element for element in elements if not self._scheduler_logs[0].job_of(element)]
            self.queue_what_fits(left[: self._request.array_parallelism], room, limit)
            if not (room.elements or room.keepers):
                self._queue(left[:1])  # If not even this fits, no job could ever feed the rest.
            return self._feeding(limit)
        return self._feeding(None) if self._is_fed else None

    def _feeding(self, site_limit: int | None) -> Feeding:
        later_parts.remember_environment(self._submission)
        facts = self._controller.host.facts()
        directory = facts.home if "host" in self._submission.options else _current_directory()
        return Feeding(facts.defaults, site_limit, directory)

    def queue_what_fits(self, elements: list[int], room: Room, site_limit: int | None) -> None:
        """Queue the first of the elements, and add them to ``room``."""
        for size in room.sizes_to_try(len(elements), site_limit):
            try:
                self._queue(elements[:size])
            except SubmitError as refusal:
                if refusal._reason != "submit-limit":
                    raise
            jobs = ((element, self._scheduler_logs[0].job_of(element)) for element in elements[:size])
            if queued := [job.id_of(element) for element, job in jobs if job]:
                room.elements += queued
                return

    def _room(self) -> Room:
        rows, reply = queue.list_jobs(self._submission.user, self._controller)
        if rows is None:
            raise SubmitError(f"Slurm does not tell what is in the queue: {queue.why_no_list(reply)}")
        return Room(rows, self._submission.folder.sweep)

    def _queue(self, elements: list[int]) -> None:
        try:
            if elements:
                self._sbatch(elements, offset=elements[0] if self._is_fed else 0, after=None)
        except SubmitError as refusal:
            if refusal._reason != "array-too-large":
                raise
            job = None
            for group in self._split(elements, refusal):
                # Slurm throttles each array alone, so they take turns.
                job = self._sbatch(group, group[0], after=job if self._request.array_parallelism else None)

    def _split(self, elements: list[int], refusal: SubmitError) -> list[list[int]]:
        limits = site.array_limits(self._controller)
        if limits is None or 0 in limits:
            raise refusal
        dependency = self._request.dependency or ""
        if "aftercorr" in dependency or ("?" in dependency and self._request.array_parallelism):
            raise SubmitError(
                f"These tasks need several arrays of at most {min(limits)}, across which Slurm cannot keep "
                f"dependency={dependency!r}. Use 'afterok' or 'afterany' conditions."
            )
        return arrays.split(elements, limits)

    def _sbatch(self, elements: list[int], offset: int, after: Job | None) -> Job:
        folder, is_group = self._parts[-1].submission.node_folder, self._submission.is_component
        # The script has these as directives too, but SBATCH_* variables would beat those.
        words, first_attempt = ["sbatch", "--parsable"], self._allowance.first_attempt
        # Some of the script's directives hold for the first part alone, and no flag can take them back.
        may_use_directives = not self._is_later_part
        for submission, request in self._parts:
            if submission is not self._submission:
                words.append(":")
            flags = arrays.flags(request, submission, elements, offset, after, first_attempt)
            own_flags = self._with_own_mail(flags, elements) if self._is_fed else flags
            may_use_directives &= own_flags == flags
            words += map(str, own_flags)
        command = [str(folder.group_script)] if is_group else self._launch_command(offset)
        words += command if may_use_directives else [f"--wrap=exec bash {shlex.join(command)}"]
        harmful = [*_HARMFUL_VARIABLES, *(["SBATCH_ARRAY_INX"] if is_group else [])]
        if any(part.request.shape.gpus_per_node for part in self._parts):
            harmful += _GPU_DEFAULTS
        if self._is_fed:
            feeding = self._scheduler_logs[0].feeding
            reply = later_parts.sbatch(words, self._submission, feeding, "|".join(harmful))
        else:
            once = folder.sbatch_reply(os.urandom(4).hex())
            reply = self._controller.host.run(words, without="|".join(harmful), once=once)
        parsed = replies.parse_sbatch(reply.stdout) if reply.ok else None
        last = len(self._parts) - 1 if is_group else elements[-1]
        job = Job(*parsed, offset, last, is_group, first_attempt) if parsed else self._find(offset, reply)
        if job is None:
            explanation = reply.words if self._is_later_part else self._explain(reply)
            raise SubmitError(explanation)._because(reason_for(reply))
        for scheduler_log in self._scheduler_logs:
            scheduler_log.add_job(job)
        for line in reply.stderr.splitlines():
            if line.lower().startswith("sbatch: warning"):
                warn(line)
        return job

    def _launch_command(self, offset: int) -> list[str]:
        words = [str(self._submission.node_folder.launch_script), str(offset)]
        if self._is_fed:
            may_grow = self._allowance.doubled("mem", self._submission.options)
            words += [str(self._allowance.first_attempt), *(["more"] if may_grow else [])]
        return words

    def _with_own_mail(self, flags: list[Flag], elements: list[int]) -> list[Flag]:
        is_new = self._allowance == Allowance.at_first(self._submission.options)
        is_first = is_new and elements[0] == self._elements[0]
        # A packed element works until no task is left, and the last ones may never be needed.
        is_last = is_first if self._submission.shares_tasks else is_new and elements[-1] == self._elements[-1]
        return list(later_parts.with_own_mail(flags, is_first=is_first, is_last=is_last, so_far=self._so_far))

    def _find(self, offset: int, reply: commands.Reply) -> Job | None:
        """sbatch gave no id, but the job may be there all the same. Submitting again could double it."""
        in_doubt = reply.status in (0, None) or bool(_MAY_HAVE_ARRIVED.search(reply.stderr))
        if not in_doubt and re.search(r"submission failed|unrecognized option", reply.stderr):
            return None
        deadline = time.monotonic() + 2 * settings.command_timeout
        looks_left = 2 if in_doubt else 1  # A controller that has just woken may answer squeue first.
        while True:
            rows, look = queue.list_jobs(self._submission.user, self._controller)
            for row in rows or ():
                job = arrays.tagged_job(row, self._submission, self._controller.cluster)
                if job and (job.offset, job.first_attempt) == (offset, self._allowance.first_attempt):
                    return job
            unread = [line for line in replies.unread_lines(look.stdout) if self._submission.tag in line]
            looks_left -= not unread and (rows is not None or not in_doubt)
            if not looks_left:
                return None
            if time.monotonic() > deadline:
                why = replies.complaint("squeue", unread[0]) if unread else queue.why_no_list(look)
                raise MaybeQueued(
                    f"sbatch gave no job id ({reply.words}), and squeue cannot tell whether the job arrived "
                    f"({why}). Do not submit again yet: once Slurm answers, "
                    f"ps.load({str(self._submission.folder.sweep.path)!r}) shows whether it did."
                )
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _explain(self, reply: commands.Reply) -> str:
        words = "\n".join(f"    {line}" for line in reply.words.splitlines())
        advice = "Change the options, or try the sweep here with dry_run=True."
        if _QUEUE_FULL.search(reply.stderr):
            advice = (
                f"The cluster's queue is full (MaxJobCount), and each of the {len(self._elements)} elements "
                "counts. Pack the tasks into fewer with workers=, or submit again later."
            )
        elif reply.status in (0, None) or "contact slurm controller" in reply.stderr:
            advice = "Check that Slurm is up (sinfo), then submit again."
        elif _SUBMIT_LIMIT.search(reply.stderr):
            advice = (
                "You are at the limit on queued jobs. Wait until some have ended, then submit again. A sweep "
                "that is over the limit refills its places; max_queued= makes it leave some for others."
            )
        elif _MAY_BE_ABOUT_GRES.search(reply.stderr) and any(
            str(flag).startswith("--gres=gpu") for part in self._parts for flag in part.request.flags
        ):
            advice += (
                ' If this site wants --gpus in place of --gres=gpu, set gpu_flag="--gpus" in your profile'
                " or in the call."
            )
        return f"Slurm did not take the job:\n{words}\n{advice}"


def _current_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # With chdir= given, a submission needs none.
        return None


def reason_for(reply: commands.Reply) -> Reason | None:
    """``None`` for a trouble that passes."""
    if "Invalid job array specification" in reply.words:
        return "array-too-large"
    if _SUBMIT_LIMIT.search(reply.words):
        return "submit-limit"
    passes = any(pattern.search(reply.stderr) for pattern in (_QUEUE_FULL, _MAY_HAVE_ARRIVED, _OUTAGE))
    return None if reply.status in (0, None) or passes else "refused"
