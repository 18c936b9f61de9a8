"""In a fork of the supervisor: look at the ranks, and answer `why`."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bindlaunch.environment.recorder import dump_prefixes
from bindlaunch.job.cause import Ending
from bindlaunch.job.codec import encode, plain
from bindlaunch.job.events import AttemptEnded
from bindlaunch.job.stacks import ANSWER_S, RankView
from bindlaunch.launch.observer import Context
from bindlaunch.launch.output.text import last_lines
from bindlaunch.masking import masked_text, masked_words
from bindlaunch.system import kernel


class Answer(NamedTuple):
    journal: str  # its id
    command: Sequence[str]
    earlier: Sequence[AttemptEnded]
    started: float  # the latest attempt, which the rest is about
    endings: Sequence[Ending]
    views: Sequence[RankView]
    flight_recorder: Sequence[str]
    dumps: Any = ()  # as in events.Findings


def answer(
    asker: int, context: Context, job: str, earlier: Sequence[AttemptEnded], memories: Mapping[int, int]
) -> None:
    """The question is a line with the seconds to watch for."""
    kernel.unblock_signals()
    signal.alarm(ANSWER_S)
    span_s = float(os.read(asker, 64))
    signal.alarm(ANSWER_S + round(span_s))
    workers = context.workers
    shown = workers.followed() or workers.all
    reply = Answer(
        job,
        masked_words(workers.plan.ranks[0].argv, workers.secrets),
        earlier,
        min((each.started for each in workers.all), default=time.time()),
        [workers.ending(each, with_error=each in workers.all) for each in shown],
        look(context, span_s, memories),
        dump_prefixes(workers.plan.ranks, workers.inherited),
        requested_dumps(context),
    )
    with open(asker, "wb") as stream:
        stream.write(encode(reply))


def requested_dumps(context: Context) -> object:
    """Return the dumps of the ranks that have a pipe, in JSON's types."""
    from bindlaunch.launch.findings import recorder_environment
    from bindlaunch.launch.flight import request_dumps

    workers, first = context.workers, context.workers.plan.ranks[0]
    env = {**workers.inherited, **first.env, **recorder_environment(context, first)}
    running = [each.id for each in workers.followed() or workers.all if each.status is None]
    return plain(request_dumps(env, [rank for rank in running if isinstance(rank, int)]))


def look(context: Context, span_s: float, memories: Mapping[int, int]) -> Sequence[RankView]:
    from bindlaunch.launch.stacks.taking import take  # `why` imports this module for the answer's form

    kernel.unblock_signals()
    workers, views = context.workers, []
    for worker in workers.followed() or workers.all:
        streams = context.output.streams_of(worker.rank) if worker in workers.all else []
        streams.sort(key=lambda stream: stream.last_read)
        lines = [line for stream in streams for line in last_lines(bytes(stream.tail), 1)]
        silent_s = round(time.monotonic() - streams[-1].last_read, 1) if streams else None
        last_line = masked_text(lines[-1], workers.secrets) if lines else None
        views.append(RankView(worker.id, os.uname().nodename, worker.pid, worker.status, silent_s, last_line))
    return take(views, span_s, memories)
