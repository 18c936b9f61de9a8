"""The manual's examples, as they are printed."""

import re
import textwrap

from tests.support.running import ROOT, read, run

# Rank 1 fails in the first attempt. In the second, each rank leaves its place in a file.
LONG_JOB = """
    import os, socket, time
    rank = os.environ["RANK"]
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        time.sleep(0 if rank == "1" else 1000)
        raise OSError("a passing fault")
    with open(f"done.{rank}", "w") as done:
        done.write(f"{socket.gethostname()} of {os.environ['WORLD_SIZE']}")
"""


def blocks(page, language):
    return _blocks(read(page), language)


def _blocks(text, language):
    return [textwrap.dedent(block) for block in re.findall(rf"code-block:: {language}\n\n((?:(?:   .*)?\n)+)", text)]


def recommended(site, language="sh"):
    """Return the line for a long job there."""
    return _blocks(read(ROOT / "docs/long-job.rst").partition(f"\n{site}\n---")[2], language)[0]


def assert_recovered(hosts, **options):
    """Check that LONG_JOB was restarted as one job, with a rank on each host, and that `why last` tells of it."""
    assert [read(f"done.{rank}") for rank in range(len(hosts))] == [f"{host} of {len(hosts)}" for host in hosts]
    told = run("why", "last", **options).stdout
    assert f"rank 1 on {hosts[1]} raised OSError: a passing fault" in told and "attempt 1 succeeded" in told, told
