"""Where each stream of each rank goes: the console, files, or both."""

import os
from typing import NamedTuple, Optional

from bindlaunch.options.supervision import RANK_LOG, STDERR, STDOUT, Streams, Supervision
from bindlaunch.policies.plan import Plan, RankPlan

STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
TORCHRUN_PREFIX = "[${role_name}${local_rank}]:"


class Route(NamedTuple):
    on_console: bool
    label: bytes
    paths: tuple[str, ...]


class Routes:
    def __init__(self, plan: Plan, supervision: Supervision, run_folder: Optional[str]) -> None:
        self._plan, self._supervision, self._run_folder = plan, supervision, run_folder
        self._host = os.uname().nodename

    def attempt_folder(self, attempt: int) -> Optional[str]:
        return self._run_folder and os.path.join(self._run_folder, f"attempt_{attempt}")

    def log_folder(self, rank: RankPlan, attempt: int) -> Optional[str]:
        folder = self.attempt_folder(attempt)
        return folder and os.path.join(folder, rank.helper or str(rank.local_rank))

    def route(self, rank: RankPlan, stream: int, attempt: int) -> Route:
        supervision = self._supervision
        teed, redirected = (
            _selects(choice, rank, stream) for choice in (supervision.output.tee, supervision.output.redirects)
        )
        paths = [os.path.join(rank.folder, f"{rank.helper}.txt" if rank.helper else RANK_LOG)] if rank.folder else []
        if folder := self.log_folder(rank, attempt):
            if teed or redirected:
                paths.append(os.path.join(folder, f"{STREAM_NAMES[stream]}.log"))
            elif supervision.output.log_dir:
                paths.append(os.path.join(folder, "output.log"))
        shown = supervision.output.local_ranks_filter
        on_console = teed or not (redirected or (rank.folder and not supervision.output.label and shown is None))
        if shown is not None and (rank.local_rank not in shown or rank.helper):
            on_console = False
        return Route(on_console, os.fsencode(self._label(rank, teed)), tuple(paths))

    def _label(self, rank: RankPlan, teed: bool) -> str:
        template = self._supervision.output.log_line_prefix_template
        if self._supervision.output.label and not template:
            return f"[{f'{self._host}:' if self._plan.nnodes > 1 else ''}{rank.helper or rank.rank}] "
        if not (teed or self._supervision.output.label):
            return ""
        from string import Template

        return Template(template or TORCHRUN_PREFIX).safe_substitute(
            role_name=rank.env.get("ROLE_NAME", "default"),
            local_rank=rank.local_rank,
            rank=rank.rank,
            hostname=self._host,
        )


def _selects(choice: Optional[Streams], rank: RankPlan, stream: int) -> bool:
    return choice is not None and bool(choice.get(rank.local_rank, choice.get(None, 0)) & stream)
