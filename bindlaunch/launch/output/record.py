"""The folder of a run that keeps logs, and its run.json: plan, times, statuses, and what `why` weighs."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bindlaunch import processes, userfile
from bindlaunch.errors import InputError
from bindlaunch.job.cause import Ending
from bindlaunch.launch.output.writer import Output
from bindlaunch.launch.process.status import signal_name
from bindlaunch.launch.process.worker import Worker
from bindlaunch.notes import Message
from bindlaunch.policies.document import plan_document
from bindlaunch.policies.plan import Plan, RankPlan
from bindlaunch.userfile import absolute

FORMAT = 1
DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


def dump_prefixes(ranks: Iterable[RankPlan]) -> list[str]:
    """Return the paths to which PyTorch's flight recorder appends a rank, if the ranks' variables name any."""
    named = ((rank, rank.env.get(name, os.environ.get(name))) for rank in ranks for name in DUMP_VARIABLES)
    return sorted({os.path.join(rank.folder or "", prefix) for rank, prefix in named if prefix})


def _masked_document(plan: Plan) -> dict[str, Any]:
    """--env and --env-file put the user's own variables in the plan."""
    from bindlaunch.masking import masked  # its patterns take a while to compile

    def shown(rank: RankPlan) -> RankPlan:
        return rank._replace(env={name: masked(name, value) for name, value in rank.env.items()})

    return plan_document(plan._replace(ranks=tuple(map(shown, plan.ranks)), helpers=tuple(map(shown, plan.helpers))))


class Record:
    def __init__(self, plan: Plan, log_dir: str | None) -> None:
        host, self._cwd = os.uname().nodename, absolute(os.curdir)
        if log_dir:
            self.folder = userfile.new_folder(os.path.join(log_dir, f"{time.strftime('%Y%m%d-%H%M%S')}-{host}"))
        else:
            import tempfile

            with userfile.os_errors("cannot create a folder for the logs in TMPDIR"):
                self.folder = tempfile.mkdtemp(prefix="bindlaunch-logs-")
        self._workers: list[Worker] = []
        self._attempts: list[dict[str, Any]] = []
        self._warned = False
        self._document: dict[str, Any] = {
            "format": FORMAT,
            "host": host,
            "folder": self._cwd,
            "started": time.time(),
            "ended": None,
            "status": None,
            "supervisor": None,
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "flight_recorder": dump_prefixes(plan.ranks),
            "attempts": self._attempts,
            "plan": _masked_document(plan),
        }
        self._write()

    def begin_attempt(self, workers: list[Worker], output: Output) -> None:
        self._workers = workers
        if own := processes.describe(os.getpid()):
            self._document["supervisor"] = {"pid": own.pid, "start_ticks": own.start_ticks}
        self._attempts.append(
            {"attempt": len(self._attempts), "state": "running", "status": None, "failed_rank": None, "stacks": None}
        )
        self._update(output, {})

    def end_attempt(
        self,
        status: int,
        failed: Worker | None,
        output: Output,
        endings: Mapping[Worker, Ending],
        state: str,
        stacks: object,
    ) -> None:
        failed_rank = failed and (failed.rank.helper or failed.rank.rank)
        self._attempts[-1].update(state=state, status=status, failed_rank=failed_rank, stacks=stacks)
        self._update(output, endings if status else {})

    def replan(self, plan: Plan, attempt: int, say: Callable[[Message], None]) -> None:
        """Joined nodes number their attempts together, and plan each one anew."""
        self.amend({"plan": _masked_document(plan)}, {"attempt": attempt}, say)

    def amend(self, run: Mapping[str, object], attempt: Mapping[str, object], say: Callable[[Message], None]) -> None:
        """Add what the nodes have agreed on, of the run and of its latest attempt."""
        self._document.update(run)
        if attempt:
            self._attempts[-1].update(attempt)
        self._try_to_write(say)

    def finish(self, status: int, say: Callable[[Message], None]) -> None:
        self._document.update(ended=time.time(), status=status)
        self._try_to_write(say)

    def _update(self, output: Output, endings: Mapping[Worker, Ending]) -> None:
        self._attempts[-1]["ranks"] = [
            {
                "rank": worker.rank.helper or worker.rank.rank,
                "pid": worker.pid,
                "started": worker.started,
                "ended": worker.ended,
                "status": worker.status,
                "signal": signal_name(-worker.returncode) if worker.returncode and worker.returncode < 0 else None,
                "stopped": worker.was_stopped,
                "peak_memory_bytes": worker.peak_memory_bytes,
                "logs": [self._relative(path) for path in output.log_paths(worker.rank)],
                **(endings[worker]._asdict() if worker in endings else {}),
            }
            for worker in self._workers
        ]
        self._try_to_write(output.say)

    def _relative(self, path: str) -> str:
        """The working folder may have been deleted by now, so the system is not asked for it."""
        return os.path.relpath(os.path.join(self._cwd, path), os.path.join(self._cwd, self.folder))

    def _try_to_write(self, say: Callable[[Message], None]) -> None:
        try:
            self._write()
        except InputError as error:
            if not self._warned:
                self._warned = True
                say(error.message)

    def _write(self) -> None:
        import json

        userfile.replace(os.path.join(self.folder, "run.json"), json.dumps(self._document, indent=1) + "\n")
