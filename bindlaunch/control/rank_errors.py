"""Find a rank's error in its output."""

import re
from typing import Optional

from bindlaunch.control.verdict import OUR_DOING, VICTIMS_WORDS, _exceptions, _own
from bindlaunch.job.cause import Ending, RankError


def read_error(output: str, exception: Optional[str] = None) -> RankError:
    """`output` is the end of the rank's standard error, and `exception` what torch's @record has saved."""
    raised = _exceptions(Ending(0, "", 1, exception=exception, last_lines=output.splitlines()))
    if re.search(VICTIMS_WORDS, raised[0] if raised else output):
        return RankError("victim")
    if not raised:
        return RankError()
    text = (_own(raised) or raised)[-1].partition("\n")[0]
    return RankError("interrupted" if re.search(OUR_DOING, raised[0]) else "own", text, is_exception=True)
