"""A slip in the name of an option or of a choice is found before anything runs."""

import sys

from tests.support.running import ROOT, call, write

SLIPS = """
    from bindlaunch.options.launch import LaunchOptions
    from bindlaunch.options.placement import Placement

    def uses(options: LaunchOptions) -> list[object]:
        return [
            options.supervision.max_restarts,
            options.supervision.max_restart,
            options.placement.cpu == "exclusive",
            options.placement.cpu == "exclusiv",
            Placement(ib="single"),
            Placement(ib="singel"),
            Placement(cores_per_rnak=2),
        ]
"""


def test_mypy_fails_on_a_misspelt_option_and_on_a_misspelt_choice():
    write("slips.py", SLIPS)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--no-site-packages", "slips.py"]
    report = call(*mypy, env={"MYPYPATH": str(ROOT)}, timeout=240).stdout.splitlines()
    errors = [line for line in report if ": error:" in line]
    assert len(errors) == 4, report
    assert all(word in line for word, line in zip(('"max_restart"', "exclusiv'", "singel", "rnak"), errors)), errors
