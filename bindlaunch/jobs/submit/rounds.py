"""The lines of a script that carry a job over its time limit.

The warning comes to the script, which passes it on. So the script knows why the job ends, whatever its status.
"""

from __future__ import annotations

from bindlaunch.errors import InputError
from bindlaunch.options import values
from bindlaunch.options.jobs import EndSignal, Slurm
from bindlaunch.options.supervision import TIMED_OUT

USUAL_LEAD_S, REQUEUE_S = 120, 15
PREAMBLE = ["warned=", "trap 'warned=1' USR1"]


def with_warning(slurm: Slurm) -> Slurm:
    """Add the warning that --continue needs. A job that began with its warning would do no work."""
    if slurm.avoid_blamed and not slurm.continue_:
        raise InputError("--avoid-blamed is for the next round, and there is none", remedy="add --continue N")
    if not slurm.time:
        if slurm.continue_:
            raise InputError("--continue must know the length of a round", remedy="add --time")
        return slurm
    limit_s = round(values.seconds(slurm.time))
    if slurm.signal and slurm.signal.lead_s >= limit_s:
        raise InputError(
            f"a signal {slurm.signal.lead_s} s before the end of {slurm.time} comes as soon as the job begins",
            remedy="raise --time, or lower --signal",
        )
    if not slurm.continue_:
        return slurm
    return slurm._replace(signal=slurm.signal or EndSignal("USR1", min(USUAL_LEAD_S, limit_s // 4)), requeue=True)


def saving_s(slurm: Slurm) -> int | None:
    """Return how long the ranks have after the warning."""
    if not slurm.signal:
        return None
    lead_s = slurm.signal.lead_s
    return lead_s - min(REQUEUE_S, lead_s // 4) if slurm.continue_ else lead_s


def round_lines(step: str, slurm: Slurm, is_array: bool, starts_steps: bool, blame: str) -> list[str]:
    job = '"${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' if is_array else '"$SLURM_JOB_ID"'
    rounds, signal = slurm.continue_, slurm.signal.name if slurm.signal else ""
    on_failure = [
        f'    if ((status && round < {rounds})) && host=$({blame} "$began") && [ "$host" ] &&',
        '        node=$(scontrol show hostnames | grep -m1 -Fx -e "$host" -e "${host%%.*}"); then',
        f'        echo "bindlaunch: round $round of {rounds} has failed on $node, which the next leaves out" >&2',
        """        left_out=$(scontrol show job "$job" | sed -n 's/.*ExcNodeList=\\([^( ][^ ]*\\).*/\\1,/p')""",
        "        trap '' TERM  # only a job that is pending again can be changed",
        '        scontrol requeue "$job"',
        '        scontrol update job="$job" ExcNodeList="$left_out$node"',
        "    fi",
    ]
    return [
        f"job={job} round=$((${{SLURM_RESTART_COUNT:-0}} + 1)) began=$(date +%s) status=0",
        f"{step} &",
        '[ "$warned" ] || wait $! || status=$?',
        'if [ ! "$warned" ]; then',
        *(on_failure if blame else []),
        "    exit $status",
        "fi",
        f'echo "bindlaunch: round $round of {rounds} is nearly over, so the ranks get {signal}" >&2',
        f"kill -{signal} $! || true" if starts_steps else f'scancel --signal={signal} "$job" || true',
        f"SECONDS=0; while ((SECONDS < {saving_s(slurm)})) && kill -0 $! 2>/dev/null; do sleep 1; done",
        f'if ((round < {rounds})); then scontrol requeue "$job"; else echo "bindlaunch: no round is left" >&2; fi',
        f"exit {TIMED_OUT}",
    ]
