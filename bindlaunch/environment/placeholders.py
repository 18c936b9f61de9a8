"""The placeholders in a rank's arguments and folder."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from bindlaunch.context.model import Job
from bindlaunch.policies.plan import RankPlan

RANK_PLACEHOLDERS = ("{rank}", "{local_rank}", "{world_size}", "{device_id}", "{device_ids}", "{cores}")


def placeholders(rank: RankPlan, world_size: int) -> dict[str, list[str]]:
    return {
        "rank": [str(rank.rank)],
        "local_rank": [str(rank.local_rank)],
        "world_size": [str(world_size)],
        "device_id": [str(rank.device_ids[0])],
        "device_ids": [str(number) for number in rank.device_ids],
        "cores": [str(rank.cores)],
    }


def placeholders_in(rank: RankPlan, job: Job) -> dict[str, list[str]]:
    trial = {"trial_id": [job.trial.id], "trial_dir": [job.trial.folder]} if job.trial else {}
    return {**placeholders(rank, job.world_size), **trial}


def fill(text: str, values: Mapping[str, list[str]]) -> str:
    """Fill in the placeholders and leave other braces. `${local_rank}` is torchrun's spelling."""
    if "{" not in text:
        return text
    return re.sub(
        r"(?:\$(?=\{local_rank\}))?\{(\w+)\}",
        lambda found: ",".join(values[found[1]]) if found[1] in values else found[0],
        text,
    )


def fill_words(words: Iterable[str], values: Mapping[str, list[str]]) -> list[str]:
    """As `fill`, but a word that is nothing but a placeholder becomes one word for each of its values."""
    whole = {f"{{{name}}}": value for name, value in values.items()}
    return [filled for word in words for filled in whole.get(word) or [fill(word, values)]]
