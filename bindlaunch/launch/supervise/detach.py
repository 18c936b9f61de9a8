"""`--detach`: return once the ranks are up, and leave the job to a launcher in the background."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from bindlaunch.errors import REFUSED, BindlaunchError
from bindlaunch.launch.obstacles import system_limits
from bindlaunch.launch.process.status import exit_status
from bindlaunch.launch.supervise.launcher import redirect
from bindlaunch.messages import say
from bindlaunch.options.supervision import RANK_LOG
from bindlaunch.policies.plan import Plan
from bindlaunch.userfile import os_errors


def detach(run: Callable[[Callable[[], None]], int], plan: Plan, run_folder: str | None) -> int:
    name = f"bindlaunch-{time.strftime('%Y%m%d-%H%M%S')}-{os.uname().nodename}-{os.getpid()}.log"
    path = os.path.join(run_folder, "launcher.log") if run_folder else name
    with os_errors(f"cannot create {path}"):
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
    wait, notify = os.pipe()

    def on_start() -> None:
        with contextlib.suppress(OSError):
            os.write(notify, b"up")

    pid = os.fork()
    if pid == 0:
        status = REFUSED
        try:
            os.setsid()
            with system_limits("cannot detach"):
                redirect(log)
                status = run(on_start)
            say(f"the job ended with status {status}")
        except BindlaunchError as error:
            say(error.message)
        finally:
            os._exit(status)
    os.close(notify)
    if not os.read(wait, 2):
        with open(path, "rb") as messages:
            os.write(2, messages.read(1 << 16))
        return exit_status(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    import shlex

    folder = plan.ranks[0].folder
    logs = [os.path.join(folder, RANK_LOG), path] if folder else [path]
    say(f"the job runs in the background as pid {pid}\n  watch: tail -f {shlex.join(logs)}\n  stop:  kill {pid}")
    return 0
