"""Turn on PyTorch's flight recorder, by the names of every version."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import RankPlan

ENTRIES = "2000"
SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_HCCL_TRACE_BUFFER_SIZE")
DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "TORCH_HCCL_DEBUG_INFO_TEMP_FILE")
PIPE_VARIABLES = ("TORCH_NCCL_DEBUG_INFO_PIPE_FILE", "TORCH_HCCL_DEBUG_INFO_PIPE_FILE")


def wants_recorder(rank: RankPlan, supervision: Supervision) -> bool:
    """Recording costs a little at each collective, so it is for the jobs that ask to be watched."""
    return bool(rank.devices) and bool(supervision.restarts or supervision.hang_timeout)


def recorder_variables(
    rank: RankPlan, supervision: Supervision, inherited: Mapping[str, str], folder: str, dump_folder: str | None = None
) -> dict[str, str]:
    """`folder` must exist, on a local disk: a rank fails if it cannot make its pipe there."""
    given = {**inherited, **rank.env}
    size = _first(given, SIZE_VARIABLES) or ENTRIES
    if not wants_recorder(rank, supervision) or size == "0":
        return {}
    # One spelling overrides another, so what the user has set under any goes to all.
    env = {
        **dict.fromkeys(SIZE_VARIABLES, size),
        **dict.fromkeys(DUMP_VARIABLES, _first(given, DUMP_VARIABLES) or f"{dump_folder or folder}/trace_"),
        **dict.fromkeys(PIPE_VARIABLES, f"{folder}/request_"),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",  # without it the pipe is read only every 8 minutes
        "TORCH_HCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_HCCL_ENABLE_MONITORING": "1",  # its thread makes the pipe and the dumps
    }
    unused = "TORCH_NCCL" if rank.devices[0].vendor == "ascend" else "TORCH_HCCL"
    return {name: value for name, value in env.items() if name not in given and not name.startswith(unused)}


def dump_prefixes(ranks: Iterable[RankPlan], inherited: Mapping[str, str]) -> list[str]:
    """Return the paths to which PyTorch's flight recorder appends a rank, if the ranks' variables name any."""
    named = ((rank, rank.env.get(name, inherited.get(name))) for rank in ranks for name in DUMP_VARIABLES)
    return sorted(
        {f"{rank.folder}/{prefix}" if rank.folder and prefix[0] != "/" else prefix for rank, prefix in named if prefix}
    )


def _first(env: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    return next(filter(None, map(env.get, names)), None)
