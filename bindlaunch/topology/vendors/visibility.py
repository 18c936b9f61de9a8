"""What the vendors' visibility variables have in common."""

from __future__ import annotations

from collections.abc import Sequence

from bindlaunch.errors import counted, excerpt
from bindlaunch.notes import Message, warning


def by_uuid(entry: str, uuids: Sequence[str | None]) -> list[int]:
    """Return the positions that a UUID or its prefix names. Captures hold only the start of each UUID."""
    entry = entry.lower()
    return [
        position
        for position, uuid in enumerate(uuids)
        if uuid and (uuid.lower().startswith(entry) or entry.startswith(uuid.lower()))
    ]


def cut_short(variable: str, value: str, kept: int, among: int) -> list[Message]:
    """Return a note if the runtime will use fewer devices than the variable seems to name."""
    entries = [entry for entry in value.split(",") if entry.strip()]
    if kept >= len(entries) or not among or value.strip() in ("-1", "NoDevFiles"):
        return []
    return [
        warning(
            f"{variable}={excerpt(value)} selects {counted(kept, 'device')} of the {among} that it chooses from: "
            "an entry is unknown, repeated or out of order"
        )
    ]
