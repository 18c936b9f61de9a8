"""Whatever is written to the store, in whatever order, it breaks neither the coordinator nor a node."""

import json
from collections.abc import Sequence
from typing import Literal, Union, get_args, get_origin, get_type_hints

from hypothesis import given, settings
from hypothesis import strategies as st

from bindlaunch.errors import InputError
from bindlaunch.job.stacks import ProcessView, RankView
from bindlaunch.launch.join import letters
from bindlaunch.launch.join.letters import Note, Quiet, Stacks, Start, Verdict, opened, sealed
from bindlaunch.options.launch import Nodes
from bindlaunch.planning.joining import _patience
from tests.join.test_histories import Job

JUNK = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=12)
PLAIN = {
    type(None): st.none(),
    bool: st.booleans(),
    int: st.integers(0, 3) | st.sampled_from([137, 255, letters.MAX_NUMBER - 1]),
    float: st.floats(0, 9),
    str: st.sampled_from(["", "a", "{b}", "stopped", "SIGKILL", "Connection closed by peer", "f (torch/x.py:1)"]),
}


def values_of(kind):
    if get_origin(kind) is Union:
        return st.one_of(*map(values_of, get_args(kind)))
    if get_origin(kind) is Literal:
        return st.sampled_from(get_args(kind))
    if get_origin(kind) is Sequence:
        return st.lists(values_of(get_args(kind)[0]), max_size=3).map(tuple)
    return PLAIN[kind] if kind in PLAIN else st.builds(kind, *map(values_of, get_type_hints(kind).values()))


LETTERS = values_of(letters.Letter)


@given(LETTERS, st.integers(0, 8), JUNK)
def test_a_letter_with_junk_for_a_field_is_dropped_or_is_a_letter(letter, place, junk):
    fields = [junk if number == place % len(letter) else field for number, field in enumerate(letter)]
    if found := opened(json.dumps(["b", type(letter).__name__, fields]).encode()):
        assert type(found[1]) is type(letter) and opened(sealed(*found)) == found


@settings(max_examples=settings().max_examples // 2)
@given(st.booleans(), st.lists(st.tuples(st.sampled_from("abcd"), LETTERS), max_size=12))
def test_after_any_letters_the_job_can_end_and_all_can_read_what_they_are_sent(is_numbered, mail):
    job = Job("abc", 3, restarts=1, numbered=is_numbered)
    for sender, letter in mail:
        if opened(sealed(sender, letter)):
            job.send(sender, letter)
    job.wait(31, "a")
    job.send("a", Stacks(()), letters.Ended(()), letters.Gone())
    assert job.coordinator.end and all(opened(sealed(*each)) for each in job.mail)


def test_a_hang_has_a_suspect_though_most_ranks_gave_no_stack():
    job, waiting = Job("ab"), ["barrier (torch/distributed/distributed_c10d.py:1)"]
    stacks = [["load (train.py:7)"], waiting, waiting, [], [], []]
    python = [ProcessView(1, "python", "sleeping")]
    views = [RankView(rank, "a", 1, processes=python, samples=[stack] * 5) for rank, stack in enumerate(stacks)]
    job.send("b", Quiet("silence"))
    job.send("a", Quiet("silence"), Stacks(views))
    job.send("b", Stacks(()))
    job.end("ab")
    assert "suspect: rank 0 on a is in load (train.py:7), with 2 others waiting" in job.last("b", Verdict).text


def test_what_comes_from_the_store_cannot_drive_a_terminal_or_pose_as_an_address():
    assert opened(sealed("b", Note("a\x1b[2Jb"))) == ("b", Note("a [2Jb"))
    assert opened(sealed("b", Start(0, 0, 2, 0, 2, "$(reboot)", 1))) is None
    assert opened(b"\x80\x04cos\nsystem\n.") is None and opened(b"[" * 100_000) is None


@given(st.lists(st.sampled_from(["join_timeout", "last_call_timeout", "=", ",", " ", "5", "m"]) | st.text(max_size=2)))
def test_any_rdzv_conf_is_read_or_refused(pieces):
    try:
        assert _patience(Nodes(rdzv_conf="".join(pieces) + ", join_timeout = 2m ")).join_s == 120
    except InputError as error:
        assert str(error).startswith("--rdzv-conf last_call_timeout: ")
