"""The exceptions that bindlaunch raises on purpose. Each message names a cause and a way out."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator

from bindlaunch.masking import masked_text
from bindlaunch.notes import Message

REFUSED = 125


class BindlaunchError(Exception):
    """Base of all our errors. `status` is what the command line exits with."""

    status = REFUSED
    kind = "error"

    def __init__(self, text: object = "", *details: object, remedy: str = "") -> None:
        self.message = Message(self.kind, str(text), remedy)
        super().__init__(str(self.message), *details)

    def about(self, subject: str) -> InputError:
        """Return the same complaint, led by the option, variable or line that it is about."""
        return InputError(self.message.about(subject).text, remedy=self.message.remedy)


class InputError(BindlaunchError):
    """An option, a variable or a file cannot be used."""

    kind = "input"


class PlacementError(BindlaunchError):
    """This machine, or the part of it that the job may use, cannot give what was asked for."""

    kind = "placement"


class LaunchError(BindlaunchError):
    """The ranks cannot be started."""

    kind = "launch"

    def __init__(self, message: str, status: int = REFUSED, *, remedy: str = "") -> None:
        super().__init__(message, remedy=remedy)
        self.status = status


def excerpt(value: object, limit: int = 60) -> str:
    """Quote a piece of input for a message, however long it is."""
    text = masked_text(str(value)[: 10 * limit])
    return repr(text if len(text) <= limit else text[:limit] + "...")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def abridged(names: list[str], limit: int = 8) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def suggestion(word: str, known: list[str]) -> str:
    """Return "did you mean X?" if a known word is close, else nothing."""
    from difflib import get_close_matches  # only a mistake needs it

    close = get_close_matches(word[:100], known, n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else ""


@contextlib.contextmanager
def system_limits(attempt: str) -> Iterator[None]:
    """Any call can run out of descriptors, processes or memory."""
    try:
        yield
    except OSError as error:
        is_limit = error.errno in (errno.EMFILE, errno.EAGAIN, errno.ENOMEM)
        raise LaunchError(f"{attempt}: {error.strerror}", remedy="see `ulimit -a`" if is_limit else "") from error
