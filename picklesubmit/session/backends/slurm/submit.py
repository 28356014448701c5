"""Queueing a submission with sbatch: no element twice, even where sbatch's reply is lost."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence

from ....errors import MaybeQueued, SubmitError, warn
from ....picklerunner.rank_info import GPU_VARIABLES
from ...hosts import commands
from ...placement import placer
from ...scheduler import queue, replies, site
from ...scheduler.controller import Controller
from ...settings import settings
from ...state import ElementStatus
from ...store.scheduler_log import Job, SchedulerLog
from ..base import StagedSubmission
from . import arrays

# sbatch's flags beat its variables, but these have no opposite flag or act beside ours.
_HARMFUL_VARIABLES = ("SBATCH_WAIT", *GPU_VARIABLES)
_GPU_DEFAULTS = ("SBATCH_GPUS.*", "SBATCH_NTASKS_PER_GPU")
_MAY_HAVE_ARRIVED = re.compile(r"timed out|Zero Bytes|Connection reset|receive failure", re.IGNORECASE)
_SUBMIT_LIMIT = re.compile(r"MaxSubmitJob|GrpSubmitJob")
# sbatch says the first two at once, and the last two after it has tried for two minutes.
_QUEUE_FULL = re.compile(
    r"temporarily unable to accept job|job queue full|Resource temporarily unavailable|MaxJobCount"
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
        self._controller = Controller.of(self._submission.options)

    def submit(self) -> None:
        try:
            self._sbatch(self._elements, offset=0, after=None)
        except SubmitError as refusal:
            if refusal._reason != "array-too-large":
                raise
            job = None
            for group in self._split(refusal):
                # Slurm throttles each array alone, so they take turns.
                job = self._sbatch(group, group[0], after=job if self._request.array_parallelism else None)

    def _split(self, refusal: SubmitError) -> list[list[int]]:
        limits = site.array_limits(self._controller)
        if limits is None or 0 in limits:
            raise refusal
        dependency = self._request.dependency or ""
        if "aftercorr" in dependency or ("?" in dependency and self._request.array_parallelism):
            raise SubmitError(
                f"These tasks need several arrays of at most {min(limits)}, across which Slurm cannot keep "
                f"dependency={dependency!r}. Use 'afterok' or 'afterany' conditions."
            )
        return arrays.split(self._elements, limits)

    def _sbatch(self, elements: list[int], offset: int, after: Job | None) -> Job:
        folder, is_group = self._parts[-1].submission.node_folder, self._submission.is_component
        # The script has these as directives too, but SBATCH_* variables would beat those.
        words = ["sbatch", "--parsable"]
        for submission, request in self._parts:
            if submission is not self._submission:
                words.append(":")
            words += map(str, arrays.flags(request, submission, elements, offset, after))
        words += [str(folder.group_script)] if is_group else [str(folder.launch_script), str(offset)]
        harmful = [*_HARMFUL_VARIABLES, *(["SBATCH_ARRAY_INX"] if is_group else [])]
        if any(part.request.shape.gpus_per_node for part in self._parts):
            harmful += _GPU_DEFAULTS
        reply = self._controller.host.run(
            words,
            without="|".join(harmful),
            once=folder.sbatch_reply(os.urandom(4).hex()),
        )
        parsed = replies.parse_sbatch(reply.stdout) if reply.ok else None
        last = len(self._parts) - 1 if is_group else elements[-1]
        job = Job(*parsed, offset, last, is_group) if parsed else self._find(offset, reply)
        if job is None:
            is_too_large = "Invalid job array specification" in reply.words
            raise SubmitError(self._explain(reply))._because("array-too-large" if is_too_large else None)
        for scheduler_log in self._scheduler_logs:
            scheduler_log.add_job(job)
        for line in reply.stderr.splitlines():
            if line.lower().startswith("sbatch: warning"):
                warn(line)
        return job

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
                if job and job.offset == offset:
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
            advice = self._advice_on_limit()
        elif _MAY_BE_ABOUT_GRES.search(reply.stderr) and any(
            str(flag).startswith("--gres=gpu") for part in self._parts for flag in part.request.flags
        ):
            advice += (
                ' If this site wants --gpus in place of --gres=gpu, set gpu_flag="--gpus" in your profile'
                " or in the call."
            )
        return f"Slurm did not take the job:\n{words}\n{advice}"

    def _advice_on_limit(self) -> str:
        advice = f"Each of the {len(self._elements)} elements counts towards a limit on queued jobs."
        limit = placer.submit_limit(self._submission.options, self._controller)
        if limit is None:
            return f"{advice} Pack the tasks into fewer with workers=."
        rows, _ = queue.list_jobs(self._submission.user, self._controller)
        live = (
            row
            for row in rows or ()
            if not (ElementStatus(row.state).ended or arrays.is_ours(row, self._submission))
        )
        room = limit - sum(len(replies.expand_indices(row.indices)) for row in live)
        fits = (
            f"Packing the tasks with workers={room} would fit."
            if room > 0
            else "Wait until some of your jobs have ended."
        )
        return f"{advice} Your limit is {limit}. {fits}"
