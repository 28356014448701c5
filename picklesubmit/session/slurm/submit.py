"""Queueing a submission with sbatch: every element exactly once, or none."""

from __future__ import annotations

import re
import time

from ...errors import SubmitError, warn
from ...options.request import Request
from ...picklerunner.placement import GPU_VARIABLE
from .. import commands
from ..notes import Job, Notes
from ..settings import settings
from ..state import Listing
from ..stored import Submission
from . import arrays, queue, replies, site

# sbatch's flags beat its variables, but these have no opposite flag or act beside ours.
_HARMFUL_VARIABLES = {"SBATCH_WAIT", GPU_VARIABLE, "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}
_GPU_DEFAULTS = ("SBATCH_GPUS", "SBATCH_NTASKS_PER_GPU")
_MAY_HAVE_ARRIVED = re.compile(r"timed out|Zero Bytes|Connection reset|receive failure", re.IGNORECASE)
_SUBMIT_LIMIT = re.compile(r"MaxSubmitJob|GrpSubmitJob|MaxJobCount|Resource temporarily unavailable")
_SECONDS_BETWEEN_LOOKS = 2.0


class MaybeQueued(SubmitError):
    """Slurm may hold jobs of this submission, so its files must stay."""


class Submitter:
    def __init__(self, submission: Submission, notes: Notes, request: Request) -> None:
        self._submission = submission
        self._notes = notes
        self._request = request
        self._elements = sorted(submission.tasks_by_element)
        self._cluster: str | None = submission.options.get("clusters")

    def submit(self) -> None:
        try:
            self._sbatch(self._elements, offset=0, after=None)
        except SubmitError as refusal:
            if "Invalid job array specification" not in str(refusal):
                raise
            self._submit_in_parts(self._split(refusal))

    def _split(self, refusal: SubmitError) -> list[list[int]]:
        limits = site.array_limits(self._cluster)
        if limits is None or 0 in limits:
            raise refusal
        dependency = self._request.dependency or ""
        if "aftercorr" in dependency or ("?" in dependency and self._request.array_parallelism):
            raise SubmitError(
                f"These tasks need several arrays of at most {min(limits)}, across which Slurm cannot keep "
                f"dependency={dependency!r}. Nothing was queued. Use 'afterok' or 'afterany' conditions."
            )
        return arrays.split(self._elements, limits)

    def _submit_in_parts(self, groups: list[list[int]]) -> None:
        jobs: list[Job] = []
        try:
            for group in groups:
                # Slurm throttles each array alone, so they take turns.
                after = jobs[-1] if jobs and self._request.array_parallelism else None
                jobs.append(self._sbatch(group, offset=group[0], after=after))
        except MaybeQueued:
            raise
        except SubmitError as refusal:
            ids = [job.id for job in jobs]
            if jobs and not queue.run("scancel", *ids, cluster=jobs[0].cluster).ok:
                raise MaybeQueued(
                    f"{refusal}\nBut earlier arrays could not be taken back. Run: scancel {' '.join(ids)}"
                ) from None
            raise

    def _sbatch(self, elements: list[int], offset: int, after: Job | None) -> Job:
        # The script has these as directives too, but SBATCH_* variables would beat those.
        flags = arrays.flags(self._request, self._submission, elements, offset, after)
        script = [str(self._submission.folder.launch_script), str(offset)]
        reply = commands.run(["sbatch", "--parsable", *map(str, flags), *script], self._environment())
        parsed = replies.parse_sbatch(reply.stdout) if reply.ok else None
        job = Job(*parsed, offset, elements[-1]) if parsed else self._find(offset, reply)
        if job is None:
            raise SubmitError(self._explain(reply))
        self._notes.add_job(job)
        for line in reply.stderr.splitlines():
            if line.lower().startswith("sbatch: warning"):
                warn(line)
        return job

    def _environment(self) -> dict[str, str]:
        overridden = _GPU_DEFAULTS if self._request.shape.gpus_per_node else ()
        return {
            name: value
            for name, value in commands.environment_outside_job().items()
            if name not in _HARMFUL_VARIABLES and not name.startswith(overridden)
        }

    def _find(self, offset: int, reply: commands.Reply) -> Job | None:
        """sbatch gave no id, but the job may be there all the same. Submitting again could double it."""
        in_doubt = reply.status in (0, None) or bool(_MAY_HAVE_ARRIVED.search(reply.stderr))
        if not in_doubt and re.search(r"submission failed|unrecognized option", reply.stderr):
            return None
        deadline = time.monotonic() + 2 * settings.command_timeout
        looks_left = 2 if in_doubt else 1  # A controller that has just woken may answer us first.
        while True:
            rows, look = queue.list_jobs(self._submission.user, self._cluster)
            for row in rows or ():
                job = arrays.tagged_job(row, self._submission, self._cluster)
                if job and job.offset == offset:
                    return job
            looks_left -= rows is not None or not in_doubt
            if not looks_left:
                return None
            if time.monotonic() > deadline:
                raise MaybeQueued(
                    f"sbatch gave no job id ({reply.words}), and squeue cannot tell whether the job arrived "
                    f"({look.words}). Do not submit again yet: once Slurm answers, "
                    f"ps.load({str(self._submission.folder.sweep.path)!r}) shows whether it did."
                )
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _explain(self, reply: commands.Reply) -> str:
        words = "\n".join(f"    {line}" for line in reply.words.splitlines())
        advice = "Change the options, or try the sweep here with dry_run=True."
        if reply.status in (0, None) or "contact slurm controller" in reply.stderr:
            advice = "Check that Slurm is up (sinfo), then submit again."
        elif _SUBMIT_LIMIT.search(reply.stderr):
            advice = self._advice_on_limit()
        return f"Slurm did not take the job, so nothing was queued:\n{words}\n{advice}"

    def _advice_on_limit(self) -> str:
        advice = f"Each of the {len(self._elements)} elements counts towards a limit on queued jobs."
        limit = site.submit_limit(self._submission.options, self._cluster)
        if limit is None:
            return f"{advice} Pack the tasks into fewer with workers=."
        rows, _ = queue.list_jobs(self._submission.user, self._cluster)
        live = (
            row
            for row in rows or ()
            if not (Listing(row.state).ended or arrays.is_ours(row, self._submission))
        )
        room = limit - sum(len(replies.expand_indices(row.indices)) for row in live)
        fits = (
            f"Packing the tasks with workers={room} would fit."
            if room > 0
            else "Wait until some of your jobs have ended."
        )
        return f"{advice} Your limit is {limit}. {fits}"
