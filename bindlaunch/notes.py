"""What bindlaunch has to say, as records. They become prose only where they are printed."""

from collections.abc import Iterator
from typing import NamedTuple


class Message(NamedTuple):
    kind: str  # warning, remark, or the kind of an error
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}" if self.remedy else self.text

    def about(self, subject: str) -> "Message":
        return self._replace(text=f"{subject}: {self.text}")


def warning(text: str, *, remedy: str = "") -> Message:
    """Something is not as it was asked for, which a launch says."""
    return Message("warning", text, remedy)


def remark(text: str, *, remedy: str = "") -> Message:
    """For whoever reads the plan."""
    return Message("remark", text, remedy)


class Notes:
    """Collects warnings and remarks, each once."""

    def __init__(self, *messages: Message) -> None:
        self._messages = dict.fromkeys(messages)

    def __iter__(self) -> Iterator[Message]:
        return iter(self._messages)

    def add(self, *messages: Message) -> None:
        self._messages.update(dict.fromkeys(messages))

    def warn(self, text: str, *, remedy: str = "") -> None:
        self.add(warning(text, remedy=remedy))

    def remark(self, text: str, *, remedy: str = "") -> None:
        self.add(remark(text, remedy=remedy))
