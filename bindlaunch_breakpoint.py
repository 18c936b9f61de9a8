"""The ranks' `breakpoint()` hook, for a Python that has bindlaunch and whose PYTHONPATH a script has replaced."""

from bindlaunch.launch.output.debugger.bindlaunch_breakpoint import set_trace

__all__ = ["set_trace"]
