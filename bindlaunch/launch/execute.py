"""Run one job from this process: in the foreground, or detached."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from bindlaunch.errors import REFUSED, BindlaunchError, system_limits
from bindlaunch.idlist import whole_number
from bindlaunch.job.events import exit_status
from bindlaunch.job.spec import JobSpec
from bindlaunch.launch.launcher import Launcher, redirect
from bindlaunch.messages import say
from bindlaunch.options.supervision import FAILURE_FILE, RANK_LOG
from bindlaunch.policies.plan import Plan
from bindlaunch.userfile import absolute, new_folder, os_errors


@system_limits("cannot start the job")
def supervise(spec: JobSpec) -> int:
    """Run the job and return its exit status. The process should exit with it."""
    plan, supervision = spec.plan, spec.supervision
    # A rank has no controlling terminal, so nothing would stop it from taking the shell's keys.
    if _is_in_the_background():
        with open(os.devnull, "rb", buffering=0) as nothing:
            os.dup2(nothing.fileno(), 0)
    if plan.ranks[0].folder or supervision.output.keeps_logs or supervision.detach:
        absolute(os.curdir)  # refuse a deleted working folder before anything is written
    if supervision.output.keeps_logs:
        spec = spec._replace(run_folder=_new_run_folder(supervision.output.log_dir))

    def run(on_start: Callable[[], None] | None = None) -> int:
        launcher = Launcher(supervision)
        return launcher.finish(launcher.start(spec, on_start=on_start))

    if supervision.detach:
        return detach(run, plan, spec.run_folder)
    failure_file = os.environ.pop(FAILURE_FILE, None)  # launches within the ranks are not this job
    return _first_failure(run(), failure_file)


def detach(run: Callable[[Callable[[], None]], int], plan: Plan, run_folder: str | None) -> int:
    """Return once the ranks are up, and leave the job to a launcher in the background."""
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


def _new_run_folder(log_dir: str | None) -> str:
    if log_dir:
        return new_folder(os.path.join(log_dir, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.uname().nodename}"))
    import tempfile

    with os_errors("cannot create a folder for the logs in TMPDIR"):
        folder = tempfile.mkdtemp(prefix="bindlaunch-logs-")
    say(f"logs are in {folder}; choose their place with --log-dir")
    return folder


def _is_in_the_background() -> bool:
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


def _first_failure(status: int, path: str | None) -> int:
    """srun returns its tasks' highest status, which is often that of a node that it stopped. So they agree on one."""
    if status and path:
        with contextlib.suppress(OSError):
            os.symlink(str(status), path)  # made with its content in one step, on NFS too
        with contextlib.suppress(OSError):
            return whole_number(os.readlink(path)) or status
    return status
