"""A callback for Hydra, which adds what the task returns to the trial's metrics."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any


class SaveReturnValue:
    def on_job_end(self, job_return: Any, **_: object) -> None:
        if job_return.status.name != "COMPLETED" or os.environ.get("RANK", "0") != "0":
            return
        value, path, metrics = job_return.return_value, os.environ["BINDLAUNCH_METRICS"], {}
        with contextlib.suppress(FileNotFoundError), open(path) as file:
            metrics = json.load(file)
        try:
            metrics["return_value"] = float(value)
        except (TypeError, ValueError, RuntimeError):  # one for each direction, or nothing
            metrics["return_value"] = None if value is None else dict(enumerate(map(float, value)))
        with open(path, "w") as file:
            json.dump(metrics, file)

    def __getattr__(self, name: str) -> Any:
        """Hydra calls each of its events on each callback."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda **_: None
