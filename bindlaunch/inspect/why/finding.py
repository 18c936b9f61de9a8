"""From the word that names a job to its account: ask it if it runs, else read its journal, else its record or log."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Sequence

from bindlaunch import processes
from bindlaunch.errors import BindlaunchError, InputError, excerpt
from bindlaunch.inspect.why import journals, live, logs, records, slurm
from bindlaunch.inspect.why.account import Account
from bindlaunch.inspect.why.live import NoSuchJob
from bindlaunch.job import history
from bindlaunch.job.history import Journal
from bindlaunch.job.journal import ID, SUFFIX
from bindlaunch.slurm import client

MOST_LAUNCHES = 20  # that are shown of one Slurm job or array
MAY_RUN = ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")
SEE_HISTORY = "`bindlaunch history` lists your jobs"


def accounts(job: str | None, span_s: float) -> list[Account]:
    return list(map(journals.with_past, _named(job, span_s) if job else _unnamed(span_s)))


def _unnamed(span_s: float) -> list[Account]:
    if running := live.all_jobs(span_s):
        return running
    try:
        last = _of_journal(_last(), span_s)
    except NoSuchJob as error:
        text = f"no job of yours runs on {os.uname().nodename}, and {error.message.text}"
        raise NoSuchJob(text, remedy="run this on the job's node, or name a --log-dir or a log") from error
    others = [each.start for each in history.journals() if each.state == "running" and each.start.id != last.id]
    notes = [
        f"this job has ended, but one still runs on {each.host}: `bindlaunch why {each.id}`" for each in others[:1]
    ]
    return [last._replace(notes=[*last.notes, *notes]) if last.state != "running" else last]


def _named(job: str, span_s: float) -> list[Account]:
    if job == "last":
        return [_of_journal(_last(), span_s)]
    if os.path.lexists(job):
        return [_of_folder(job, span_s) if os.path.isdir(job) else _of_file(job, span_s)]
    if re.fullmatch(ID, job):
        if journal := history.find(job):
            return [_of_journal(journal, span_s)]
        raise NoSuchJob(f"there is no job {job} in {history.place()}", remedy=SEE_HISTORY)
    if not re.fullmatch(f"(slurm:)?{client.JOB_ID}", job):
        raise NoSuchJob(f"{excerpt(job, 200)} is no PID, Slurm job id or folder that you can reach", remedy=SEE_HISTORY)
    if not job.isdigit():
        return _of_slurm_job(job.removeprefix("slurm:"), span_s)
    try:
        return live.jobs_of(int(job), span_s)
    except InputError as no_pid:
        if not (client.is_configured() or history.of_slurm_job(job)):
            raise
        try:
            return _of_slurm_job(job, span_s)
        except NoSuchJob as no_id:
            raise type(no_pid)(f"{no_pid.message.text}, and {no_id.message.text}", remedy=SEE_HISTORY) from no_id


def _last() -> Journal:
    if not (found := history.journals()):
        raise NoSuchJob(f"there is no job in {history.place()}", remedy="name a --log-dir or a log")
    return max(found, key=lambda each: (each.state != "running", each.written))


def _of_journal(journal: Journal, span_s: float, job: str = "") -> Account:
    start, job = journal.start, job or journal.start.id
    is_here = start.host == os.uname().nodename
    if journal.state == "running":
        if start.slurm_job and not (is_here and start.rules.terms.most == 1) and client.is_configured():
            with contextlib.suppress(BindlaunchError):
                listed = client.find_job(start.slurm_job)
                journal = journal._replace(is_over=listed.state not in MAY_RUN)
                if listed.state == "RUNNING" and (found := slurm.ask_nodes(listed, span_s)[0]).id == start.id:
                    return found._replace(job=job)
        if is_here and (account := live.ask(start.supervisor[0], span_s)):
            return account._replace(job=job)
        journal = history.outline(journal.path)._replace(is_over=journal.is_over)  # it may have just ended
    return journals.account(journals.read_rounds(journal), job)


def _of_slurm_job(job_id: str, span_s: float) -> list[Account]:
    """Slurm is asked too, since a job may have ranks and no journal."""
    known, listed = history.journals(), None
    launches = [each for each in known if job_id in (each.start.slurm_job, each.start.slurm_array)]
    try:
        if client.is_configured() or not launches:
            listed = client.find_job(job_id)
            if listed.state == "RUNNING":
                return slurm.ask_nodes(listed, span_s)
        failure = f"Slurm job {job_id} ({listed and listed.state}) has no ranks now, and no record"
    except (client.UnknownJobError, NoSuchJob) as error:
        failure = error.message.text
    launches = launches or [each for each in known if listed and each.start.slurm_job == listed.number]
    launches += [each for each in known if (each.start.slurm_array or "").startswith(f"{job_id}_")]
    if listed and listed.state not in MAY_RUN:
        launches = [each._replace(is_over=each.is_over or each.start.slurm_job == listed.number) for each in launches]
    if found := _of_launches(launches):
        notes = (
            [f"Slurm has the job as {listed.state}"] if listed and listed.state not in ("COMPLETED", "FAILED") else []
        )
        return [found[0]._replace(notes=[*found[0].notes, *notes]), *found[1:]]
    if listed and (path := records.newest_of_slurm_job(listed.folder, listed.number)):
        return [_of_record(path, span_s)]
    raise NoSuchJob(f"{failure}; there is none of it in {history.place()}", remedy="name its --log-dir or its log")


def _of_launches(launches: Sequence[Journal]) -> list[Account]:
    found, told = list[Account](), set[str]()
    for journal in launches:
        if journal.start.id not in told and len(found) < MOST_LAUNCHES:
            rounds = journals.read_rounds(journal, launches)
            told |= {node.journal.start.id for nodes in rounds for node in nodes}
            found.append(journals.account(rounds, f"Slurm job {journal.start.slurm_array or journal.start.slurm_job}"))
    return found


def _of_folder(folder: str, span_s: float) -> Account:
    if runs := history.of_trial(folder):
        return _of_journal(runs[-1], span_s, folder)
    if path := records.newest_record(folder):
        return _of_record(path, span_s)
    if dumps := logs.dumps_in(folder):
        return logs.read_dump_folder(folder, dumps)
    if outputs := glob.glob(os.path.join(glob.escape(folder), "attempt-*.log")):  # a trial with no journal for us
        return logs.read_log(max(outputs, key=lambda path: (len(path), path)))
    if journal := _logging_to(folder):
        return _of_journal(journal, span_s, folder)
    raise InputError(f"{folder} holds no {logs.RECORD}, nor does a folder in it", remedy="name a --log-dir or a trial")


def _logging_to(folder: str) -> Journal | None:
    """A full disk may have kept a job from writing its record."""
    real = os.path.realpath(folder)
    runs = ((each, os.path.realpath(each.start.logs)) for each in history.journals() if each.start.logs)
    return next((each for each, run in runs if real in (run, os.path.dirname(run))), None)


def _of_file(path: str, span_s: float) -> Account:
    if not os.path.isfile(path):
        raise InputError(f"{path} is neither a regular file nor a folder", remedy="save the log, and name that file")
    if path.endswith(SUFFIX):
        return _of_journal(history.outline(path), span_s)
    return _of_record(path, span_s) if logs.is_record(path) else logs.read_log(path)


def _of_record(path: str, span_s: float) -> Account:
    folder = os.path.dirname(path) or "."
    with records.opened(path) as document:
        running = _still_running(document, path, span_s) if document["status"] is None else None
    with records.opened(path) as document:  # it may have just ended
        is_cut, host, journal = document["status"] is None, document["host"], history.find(document.get("journal", ""))
    journal = journal or (_logging_to(folder) if is_cut else None)
    if running and not (journal and journal.start.slurm_job and journal.start.rules.terms.most > 1):
        return running._replace(job=folder)
    if not journal:
        return records.read_job(path)
    account = _of_journal(journal, span_s, folder)
    if is_cut and journal.end and host == journal.start.host:
        note = f"{path} has no end, though the job has: its disk was probably full, and the logs may be cut short"
        account = account._replace(notes=[*account.notes, note])
    return records.with_dumps(account, path) if account.status else account


def _still_running(document: records.Document, path: str, span_s: float) -> Account | None:
    if document["host"] != os.uname().nodename:
        return None
    if not (supervisor := document.get("supervisor")):  # release 0.1.0
        ranks = [rank["pid"] for attempt in document["attempts"][-1:] for rank in attempt["ranks"]]
        port = document["plan"]["ranks"][0]["env"].get("MASTER_PORT")
        alive = [pid for pid in ranks if processes.environment(pid).get("MASTER_PORT", "") == port]
        return next(iter(live.look_from_outside(alive, span_s)), None) if alive else None
    if not history.is_alive(pid := supervisor["pid"], supervisor["start_ticks"]):
        return None
    live.require_owner(os.stat(f"/proc/{pid}").st_uid, f"the job of {path}")
    return live.ask(pid, span_s) or next(iter(live.look_from_outside([pid], span_s)), None)
