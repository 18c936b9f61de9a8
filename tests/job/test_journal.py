"""A journal is private and bounded, survives a crash, replays, and never holds up its job."""

import json
import os
import stat
from pathlib import Path

import pytest

from bindlaunch.control.coordinator import JOURNAL, Coordinator
from bindlaunch.errors import InputError
from bindlaunch.inspect.why.finding import accounts
from bindlaunch.inspect.why.rendering import as_json, as_text
from bindlaunch.job import events, history, journal
from bindlaunch.job.cause import Ending
from bindlaunch.job.codec import encode
from tests.support import needs
from tests.support.journals import free_port, job_start
from tests.support.running import BINDLAUNCH, PATIENCE_S, call, output, read, run, wait_for, write

RESTARTED = ("--nproc-per-node", 2, "--max-restarts", 1, "sh", "-c", "[ $RANK = 1 ] || exec sleep 1000; exit 7")
DECIDED = (events.Start, events.Stall, events.AttemptEnded, events.JobEnded)


def folder():
    return Path(journal.history_folder(os.environ))


def test_a_journal_and_its_folder_are_private_whatever_the_umask():
    output(run("true", umask=0))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder(), *folder().iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"XDG_STATE_HOME": ""}, "home/.local/state/bindlaunch"),
        ({"XDG_STATE_HOME": "relative"}, "home/.local/state/bindlaunch"),
        ({"BINDLAUNCH_HISTORY": "kept/here"}, "kept/here"),
        ({"XDG_STATE_HOME": "", "BINDLAUNCH_HISTORY": "off"}, None),
    ],
)
def test_where_journals_are_kept(variables, place):
    env = {"HOME": os.path.abspath("home"), **variables}
    output(run("true", env=env))
    assert [str(path.parent) for path in Path().rglob("*.journal")] == [place] * bool(place) and not folder().exists()
    assert len(json.loads(output(run("history", "--format", "json", env=env)))["jobs"]) == bool(place)


def test_a_journal_that_is_cut_at_any_byte_gives_all_its_whole_lines():
    run(*RESTARTED)
    (path,) = folder().iterdir()
    data, whole = path.read_bytes(), journal.read(str(path))
    assert len(whole) == data.count(b"\n") > 10
    for size in range(len(data)):
        assert list(journal.entries_in(data[:size].splitlines())) == whole[: data[: size + 1].count(b"\n")]
    ends = [place for place, byte in enumerate(data) if byte == ord("\n")]
    for size in (size for end in ends[1:] for size in (end - 9, end + 1)):
        path.write_bytes(data[:size])
        (account,) = accounts("last", 0)
        assert json.loads(as_json([account]))["state"] == ("failed" if size == len(data) else "stopped")
        assert ("has no end" in as_text([account])) == (size < len(data))
        assert len(account.attempts) == data[: data.rindex(b"\n", 0, size)].count(b'"type":"Start"')
    path.write_bytes(data[:20])
    assert history.journals() == []
    with pytest.raises(InputError, match="its first line is cut"):
        accounts(str(path), 0)


def test_a_write_that_was_cut_short_is_made_again():
    entries = [(1.0, "", job_start()), (2.0, "", events.Start(0)), (3.0, "", events.JobEnded(0))]
    end = journal.append("j", 0, entries[:2])
    with open("j", "ab") as file:
        file.write(b'{"type":"Sta' * 50)
    journal.append("j", end, entries[::2])
    assert journal.read("j") == entries and read("j").count("\n") == 3


def test_a_full_journal_still_takes_the_ends_of_attempts_and_at_last_the_jobs():
    ended = events.Ended([Ending(0, "n", 1, last_lines=["x" * 500] * 2000)])
    entries = [(0.0, "", job_start())]
    for number in range(40):
        end = events.AttemptEnded(number, number, number + 1, "failed", 1, text="y" * 200_000)
        entries += [(1.0, "", events.Start(number)), (1.0, "0", ended), (1.0, "", end)]
    journal.append("j", 0, [*entries, (50.0, "", events.JobEnded(1, "failed"))])
    kinds = [type(entry.record) for entry in journal.read("j")]
    assert journal.DETAIL_BYTES < os.path.getsize("j") < journal.MOST_BYTES + 100 and kinds[-1] is events.JobEnded
    contents = history.read(history.outline("j"))
    assert kinds.count(events.Ended) < len(contents.attempts) < 40 and contents.endings == []


def old_journals(count, size, suffix=journal.SUFFIX):
    folder().mkdir(parents=True, exist_ok=True)
    paths = [folder() / f"20200101-000000-{number:06x}{suffix}" for number in range(count)]
    for number, path in enumerate(paths):
        with open(path, "wb") as file:
            file.truncate(size)
        os.utime(path, (number, number))
    return paths


def test_the_journals_that_were_written_longest_ago_are_pruned_and_no_other_file():
    running, *old = old_journals(journal.MOST_JOURNALS, 0)
    running.touch()
    others = [write(folder() / "optuna.journal", ""), *old_journals(3, 0, journal.LINK_SUFFIX)]
    os.utime(others[0], (0, 0))
    output(run("true"))
    assert [path.exists() for path in old] == [False] * 101 + [True] * 898
    assert all(path.exists() for path in (running, *others)) and len(history.journals()) == 1


def test_the_journals_are_bounded_in_all():
    old = old_journals(20, journal.MOST_BYTES)
    output(run("true", "x" * journal.SMALL_BYTES))
    assert sum(path.stat().st_size for path in folder().iterdir()) < journal.MOST_BYTES_IN_ALL
    assert old[-10].exists() and len(history.journals()) == 1


def test_trials_push_no_other_job_out():
    jobs, links = old_journals(5, 0), old_journals(journal.MOST_JOURNALS, 0, journal.LINK_SUFFIX)
    journal.link_in_history(job_start().id, "/a/trial/attempt-1.journal")
    assert all(path.exists() for path in jobs) and not links[0].exists() and links[-1].exists()


@needs.namespaces
@pytest.mark.parametrize(
    ("setup", "obstacle"),
    [
        ("rmdir home; touch home", "Not a directory"),
        ("mount -t tmpfs -o ro none home", "Read-only file system"),
        ("mount -t tmpfs -o size=4k none home; head -c 4096 /dev/zero >home/all", "No space left on device"),
    ],
)
def test_a_home_that_takes_no_journal_stops_no_job_and_a_failure_says_so(setup, obstacle):
    script = f'mkdir home; {setup}; "$@" echo ran; "$@" sh -c "exit 7" 2>failed || echo $?'
    env = {"HOME": os.path.abspath("home"), "XDG_STATE_HOME": ""}
    done = call("unshare", "--mount", "sh", "-ec", script, "-", *BINDLAUNCH, env=env)
    assert (done.stdout, done.stderr) == ("ran\n7\n", "") and f"({obstacle})" in read("failed")


@needs.namespaces
@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason=f"needs FUSE {needs.EXCUSED}")
def test_a_home_that_never_answers_holds_up_neither_a_start_nor_a_restart_nor_the_end(jobs):
    """Nobody serves this FUSE mount, so each use of it blocks as on a lost NFS server, until the shell ends."""
    script = """
        mkdir state; exec 9<>/dev/fuse
        mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 hung state
        timeout -s KILL 0.2 ls state 9<&- || echo $? >hangs
        "$@" 9<&- || echo $? >status
        until [ -e go ]; do sleep 0.05; done
    """
    env = {"XDG_STATE_HOME": os.path.abspath("state")}
    shell = jobs.popen("unshare", "--mount", "sh", "-ec", script, "-", *BINDLAUNCH, *RESTARTED, env=env)
    assert wait_for(lambda: read("status")) == "7\n" and read("hangs") == "137\n" and "restart 1 of 1" in read("err")
    write("go", "")
    assert shell.wait(PATIENCE_S) == 0


def replayed(entries):
    start = entries[0]
    coordinator = Coordinator(start.record.id, start.record.rules, start.time)
    heard = [entry for entry in entries[1:] if not isinstance(entry.record, DECIDED)]
    mail = [each for when, node, record in heard for each in coordinator.hear(node, record, when)]
    return [order for recipients, order in mail if JOURNAL in recipients]


def test_two_joined_nodes_have_one_journal_which_replays_to_the_same_decisions(jobs):
    script = """
        case $TORCHELASTIC_RESTART_COUNT$RANK in 01) echo ValueError: bad >&2; exit 7;; 2*) exit 0;; esac
        exec sleep 1000
    """
    words = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--max-restarts", 2)
    words += ("--hang-timeout", 2, "--cpu", "off", "sh", "-c", script)
    nodes = [jobs.start("--node-rank", node, *words, env={"BINDLAUNCH_KEY": "k" * 64}) for node in range(2)]
    assert [node.wait(PATIENCE_S) for node in nodes] == [0, 0], read("err")
    (path,) = folder().iterdir()
    entries = journal.read(str(path))
    decided = [entry.record for entry in entries if isinstance(entry.record, DECIDED)]
    states = [each.state for each in decided if not isinstance(each, events.Start)]
    assert states == ["failed", "hung", "succeeded", "succeeded"] and len({entry.node for entry in entries}) == 3
    assert list(map(encode, replayed(entries))) == list(map(encode, decided))
