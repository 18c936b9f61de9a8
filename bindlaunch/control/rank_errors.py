"""Find a rank's error in its output, in whatever form a runtime has printed it."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Optional

from bindlaunch.control.failures import LOGGED, Failure, failure_in
from bindlaunch.job.cause import RankError, Role

MESSAGE_LINES = 12  # of an exception; NCCL and CANN give the reason some lines down
QUIET_LINES = 8  # a rank that prints more than these after an error has gone on working
TEXT_WIDTH, LINE_WIDTH = 300, 2000

CONTROLS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# Once a process group exists, torch puts this before the lines of an uncaught exception, and before its C++ log.
RANK_PREFIX = re.compile(r"\[rank(\d{1,7})\]: ?")
GROUP_MARGIN = re.compile(r" *[|+] (?!-)")
START = re.compile(r"Traceback \(most recent call last\)")
HEADINGS = ("", "Original", "Exception Group")
NO_DIGITS = str.maketrans("123456789", "0" * 9)
FRAME = re.compile(r'\s+File "([^"]*)", line (\d+)(?:, in (\S+))?|│ (\S+):(\d+) in (\S+)')
EXCEPTION = re.compile(r"(?:[A-Za-z_][\w<>]*\.)*(?:[A-Za-z_]\w*(?:Error|Exception)|[A-Z]\w*[a-z]\w*|error)(?::|$)")
SURE_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Interrupt)(?:: |:?$)")
LINKS = ("During handling of the above exception", "The above exception was the direct cause")
WRAPPERS = re.compile(r"Original Traceback|-- Process \d+ terminated with the following error|\s*\+-\+-+ 1 -")
IGNORED = re.compile(r"Exception ignored |Error in atexit\._run_exitfuncs|--- Logging error ---")
TERMINATE = re.compile(r"terminat(?:e called after throwing an instance of '(.*)'|ing .*exception of type ([\w:]+))")
FATAL = re.compile(
    r"Fatal Python error: (?!Aborted)|F\d{4} \d\d:|\[F\d|thread '.*' panicked at|.*: Assertion .* failed"
)
# What says nothing about whether the rank works on: stacks, warnings, and the goodbyes of libraries.
NOISE = re.compile(
    r"\s|\[[WI]\d|\[[WI] |frame #\d|wandb:|(Current thread|Thread) 0x|Extension modules:|Fatal Python error: Aborted"
    r"|Exception raised from |.*(Warning: | NCCL INFO )"
)
INTERRUPTED = re.compile(
    r"KeyboardInterrupt|SystemExit|SIGTERM|SignalException|killed by signal: Terminated|Received a dump signal"
    r"|after attempting to dump debug info, due to (?!.*watchdog hang)"
)
# The second is the store's key for a rank's address in gloo's default group.
AWAITED = re.compile(r"Ranks? ([\d, ]{1,200}) failed to pass monitoredBarrier|keys: /default_pg/0//cpu//0/(\d+)")


class _Raised:
    """An exception, with those that led to it."""

    is_uncaught = False
    has_prefix = False
    is_abort = False  # C++ has not caught it
    is_ignored = False  # it came from __del__, atexit or logging, and ended nothing
    place = ""

    def __init__(self, line: int) -> None:
        self.start = self.end = line
        self.messages: list[list[str]] = []


def plain_lines(output: str) -> list[str]:
    """Return the lines without colours. What a progress bar has drawn again and again counts as one."""
    lines = []
    for line in output.split("\n"):
        # An error can follow a bar on its line.
        states = [state for state in CONTROLS.sub("", line).split("\r") if state.strip()]
        lines += [states[-1][:LINE_WIDTH].rstrip()] if states else []
    return lines


def read_error(output: str, exception: Optional[str] = None) -> RankError:
    """`output` is the end of the rank's standard error, and `exception` what torch's @record has saved."""
    return error_in(plain_lines(output), exception)


def error_in(prefixed: Sequence[str], exception: Optional[str] = None) -> RankError:
    lines = [RANK_PREFIX.sub("", line, 1) for line in prefixed]
    everything = list(_exceptions(prefixed))
    for each in filter(lambda each: each.is_ignored, everything):
        lines[each.start : each.end + 1] = [" "] * (each.end + 1 - each.start)
    raised = [each for each in everything if not each.is_ignored]
    # Python ends on one uncaught exception. What other threads, children and destructors print follows from it.
    final = next((each for each in reversed(raised) if each.is_uncaught), raised[-1] if raised else None)
    if exception and not (final and final.is_uncaught):
        final = _Raised(len(lines))
        final.messages, final.is_uncaught, final.has_prefix = [exception.split("\n")[:MESSAGE_LINES]], True, True
    if final is None:
        return _logged_error(lines) or _last_words(lines)
    error = _error_of(final, lines)
    if final.has_prefix or final.is_abort or error.role != "own":
        return error
    # Without torch's prefix, the program may have printed the traceback itself and gone on.
    later = _logged_error(lines[final.end + 1 :])
    is_final = error.is_uncaught and error.is_last and not _has_prefix(prefixed[final.end :])
    return later if later and later.failure != error.failure and later.role != "interrupted" and not is_final else error


def all_errors(lines: Sequence[str]) -> list[RankError]:
    """Return an error for each traceback, for output that several processes have written."""
    return [_error_of(each, lines) for each in _exceptions(lines) if not each.is_ignored]


def _has_prefix(lines: Iterable[str]) -> bool:
    return any(map(RANK_PREFIX.match, lines))


def _exceptions(lines: Sequence[str]) -> Iterator[_Raised]:
    """Yield Python's tracebacks, plain, grouped or boxed by rich, and C++'s uncaught exceptions."""
    current: Optional[_Raised] = None
    state = "outside"  # or: announced (a traceback is to come, and belongs to `current`), frames, message
    in_group, is_first_frame, margin_of_log = False, True, ""
    for number, whole in enumerate(lines):
        line = RANK_PREFIX.sub("", whole, 1)
        # A logger may put its time and level before each line.
        if (start := START.search(line)) and line[: start.start()].strip(" ╭─+|") not in HEADINGS:
            margin_of_log = line[: start.start()].translate(NO_DIGITS)
        if margin_of_log and line[: len(margin_of_log)].translate(NO_DIGITS) == margin_of_log:
            line = line[len(margin_of_log) :]
        in_group = "Exception Group Traceback" in line or (in_group and line.lstrip()[:1] in "|+")
        if in_group and (margin := GROUP_MARGIN.match(line)):
            line = line[margin.end() :]
        frame, terminate = FRAME.match(line), TERMINATE.search(line) if "terminat" in line else None
        if current and current.messages and WRAPPERS.match(line):  # the exception within is the real one
            current.messages.pop()
            state = "frames"
        elif current and line.startswith(LINKS):
            state = "announced"
        elif IGNORED.match(line) or terminate or (state in ("outside", "message") and _starts(line, frame)):
            yield from [current] if current and current.messages else []
            current = _Raised(number)
            current.is_ignored, state = bool(IGNORED.match(line)), "frames"
            if terminate:
                current.messages, state = [[terminate[1] or line[terminate.start(2) :]]], "message"
                current.is_abort = True
        elif state == "announced" and _starts(line, frame):
            state = "frames"
        elif current is None or not line.strip():
            continue
        elif state == "frames" and EXCEPTION.match(line):
            current.messages.append([line])
            current.end, state = number, "message"
        elif state == "message" and len(message := current.messages[-1]) < MESSAGE_LINES:
            if line.lstrip().startswith("what():") and len(message) == 1:
                message[0] += ": " + line.partition("what():")[2].strip()
            elif SURE_EXCEPTION.match(line) and line == message[0]:  # the tracebacks of two processes were mixed
                yield current
            elif not re.match(r"\[[EFWI][\d ]", line):
                message.append(line)
        if current and start and line.startswith("╭"):  # rich's hook; a long path spoils its frames
            current.is_uncaught = True
        if current and frame and state == "frames":
            path, row, function = frame.groups()[:3] if frame[2] else frame.groups()[3:]
            current.place = f"{path.rpartition('/')[2]}:{row}"
            current.has_prefix |= bool(RANK_PREFIX.match(whole))
            # A traceback begins at the frame that catches the exception.
            is_outermost = is_first_frame and function in ("<module>", "_run_module_as_main", None)
            current.is_uncaught |= current.has_prefix or is_outermost
        is_first_frame = not frame and (is_first_frame or state != "frames" or bool(START.search(line)))
    yield from [current] if current and current.messages else []


def _starts(line: str, frame: Optional["re.Match[str]"]) -> bool:
    """A syntax error has no heading, and neither has a traceback whose top was cut off. faulthandler's has no comma."""
    return bool(START.search(line) or (frame and not re.search(r", line \d+ in ", line)))


def _error_of(raised: _Raised, lines: Sequence[str]) -> RankError:
    messages = ["\n".join(message) for message in raised.messages]
    rows = [failure_in(message) for message in messages]
    # The first of a chain says whose fault it is, and the last of the rank's own says most.
    role = _role(raised.messages[0][0], rows[0])
    kept = [n for n, row in enumerate(rows) if _role(raised.messages[n][0], row) == role]
    row = next(filter(None, (rows[n] for n in reversed(kept))), None)
    text = raised.messages[kept[-1]][0]
    is_vague = row is None or row.name in ("device-error", "loader-killed", "nccl-system")
    if is_vague or role == "victim":
        # A library may have logged the reason, and raised something vague.
        before = "\n".join(lines[max(0, raised.start - 4 * MESSAGE_LINES) : raised.start])
        logged = failure_in(before, [each for each in LOGGED if each.fault != "victim"])
        row = logged if logged and (is_vague or logged.fault == "node" or logged.may_be_victim) else row
    is_last = raised.has_prefix or _is_quiet(lines, raised.end)
    error = _record(text, row, messages[kept[0]], raised.place, is_last)
    role = role if role == "interrupted" else error.role
    return error._replace(role=role, is_exception=True, is_uncaught=raised.is_uncaught or raised.is_abort)


def _logged_error(lines: Sequence[str]) -> Optional[RankError]:
    """Return what a library has logged before it ended the process."""
    # Most lines differ from an earlier one only by their numbers, and the table is slow.
    latest = {line if "Xid" in line or "code" in line else line.translate(NO_DIGITS): n for n, line in enumerate(lines)}
    numbers = sorted(n for n in latest.values() if not NOISE.match(lines[n]) or "what():" in lines[n])
    if row := failure_in("\n".join(lines[n] for n in numbers), LOGGED):
        number = next((n for n in reversed(numbers) if failure_in(lines[n], [row])), numbers[-1])
    elif fatal := [n for n in numbers if FATAL.match(lines[n]) or INTERRUPTED.search(lines[n])]:
        number = fatal[-1]
    else:
        return None
    line = lines[number]
    error = _record(line, row or failure_in(line), line, "", _is_quiet(lines, number))
    return error._replace(crashed_at=_crashed_at(lines[number:])) if "Fatal Python error" in line else error


def _crashed_at(lines: Sequence[str]) -> str:
    """faulthandler marks the thread that has crashed, unless that runs no Python."""
    stack = re.search(r'^Current thread .*\n\s+File "(?:.*/)?(.*)", line (\d+) in (.*)', "\n".join(lines), re.MULTILINE)
    return f"{stack[1]}:{stack[2]} in {stack[3]}"[:TEXT_WIDTH] if stack else ""


def _last_words(lines: Sequence[str]) -> RankError:
    """A shell, argparse or sys.exit("...") says in one line why it ends."""
    said = [line for line in lines if not NOISE.match(line)][-QUIET_LINES:] or [""]
    last = next(filter(SURE_EXCEPTION.match, reversed(said)), said[-1])
    if (row := failure_in(last)) or SURE_EXCEPTION.match(last):
        return _record(last, row, last, "", True)
    return RankError()


def _is_quiet(lines: Sequence[str], after: int) -> bool:
    later = lines[after + 1 : after + 1000]
    return sum(not NOISE.match(line) and not line.startswith(("[E", "[F")) for line in later) <= QUIET_LINES


def _role(text: str, row: Optional[Failure]) -> Role:
    if row and (row.fault == "victim" or row.may_be_victim):
        return "victim"
    return "interrupted" if INTERRUPTED.search(text) else "own"


def _record(text: str, row: Optional[Failure], message: str, place: str, is_last: bool) -> RankError:
    awaited = AWAITED.search(message)
    return RankError(
        role=_role(text, row),
        text=text.strip()[:TEXT_WIDTH],
        failure=row.name if row else None,
        fingerprint=_fingerprint(text, row, place),
        is_last=is_last,
        blames=tuple(map(int, re.findall(r"\d{1,7}", awaited[1] or awaited[2]))) if awaited else (),
    )


def _fingerprint(text: str, row: Optional[Failure], place: str) -> str:
    """A device's errors surface at any line, so only Python's own are told apart by their words and their place."""
    if row and not row.is_local and row.name not in ("bug", "connection"):
        return row.name
    words = re.sub(r"\btmp\w+|\b[a-f]{8,}\b|\b\w*\d\w*\b", "#", text[:TEXT_WIDTH])
    return f"{row.name if row else 'error'}-{zlib.crc32(f'{words} {place}'.encode(errors='replace')):08x}"
