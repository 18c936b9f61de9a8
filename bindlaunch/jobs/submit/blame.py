"""The node on which a round of --continue has broken."""

from __future__ import annotations

import glob
import os

from bindlaunch.control.verdict import judge
from bindlaunch.inspect.why.logs import RECORD
from bindlaunch.inspect.why.records import read_run


def blamed_node(log_dir: str, since: float) -> str | None:
    """Weigh the records of all nodes together, since each sees its own ranks fail first."""
    paths = glob.glob(os.path.join(glob.escape(log_dir), "*", RECORD))
    accounts = [read_run(path) for path in paths if os.path.getmtime(path) >= since]
    causes = (account.cause for account in accounts)
    cause = judge(ending for account in accounts for ending in account.endings) or next(filter(None, causes), None)
    return cause.host if cause and cause.kind != "victim" else None
