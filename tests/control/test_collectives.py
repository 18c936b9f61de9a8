"""The flight recorder: its variables, its dumps, and whom they blame."""

import json
import os
import pickle
import sys
import time
from pathlib import Path

import pytest

from bindlaunch.control.collectives import recorded_culprits
from bindlaunch.environment.recorder import recorder_variables
from bindlaunch.launch.flight import read_dumps, request_dumps
from bindlaunch.options.supervision import Supervision
from bindlaunch.policies.plan import Memory, RankPlan
from bindlaunch.topology.model import Device, Location
from tests.support.running import ROOT, output, read, run, wait_for

# Two stages of a pipeline, each with two pairs of ranks.
GROUPS = [range(8), (0, 1), (2, 3), (4, 5), (6, 7), (0, 1, 2, 3), (4, 5, 6, 7), (0, 4), (1, 5), (2, 6), (3, 7)]
STEP = ("pair", "stage", "pair", "pipe", "pair", "stage") * 3


def hang(*, frozen=None, deaf=None, ring=99, only_active=False, absent=()):
    """Write the dumps of a job whose hosts run ahead of their devices.

    A frozen rank makes no call from a place in the step on. A deaf one notes no end from that place, and runs 3 more.
    """
    frozen, deaf = frozen or {}, deaf or {}
    enqueued = [frozen.get(rank, deaf[rank] + 6 if rank in deaf else len(STEP)) for rank in range(8)]
    limits = [deaf[rank] + 3 if rank in deaf else count for rank, count in enumerate(enqueued)]
    groups = [{"pair": 1 + rank // 2, "stage": 5 + rank // 4, "pipe": 7 + rank % 4} for rank in range(8)]
    done = [0] * 8
    for place, kind in enumerate(STEP):
        able = {rank for rank in range(8) if done[rank] == place < limits[rank]}
        done = [count + able.issuperset(GROUPS[groups[rank][kind]]) for rank, count in enumerate(done)]
    for rank in set(range(8)) - set(absent):
        names, entries = [0, *groups[rank].values()], []
        status = {str(uid): {"last_enqueued_collective": 0, "last_completed_collective": 0} for uid in range(4)}
        for place, kind in enumerate(STEP[: enqueued[rank]]):
            group, number = groups[rank][kind], STEP[: place + 1].count(kind)
            is_done = place < min(done[rank], deaf.get(rank, 99))
            status[str(names.index(group))]["last_enqueued_collective"] = number
            status[str(names.index(group))]["last_completed_collective"] += is_done
            entry = {
                "record_id": place,
                "pg_id": names.index(group),
                "process_group": (str(group), kind),
                "is_p2p": kind == "pipe",
                "collective_seq_id": 0 if kind == "pipe" else number,
                "p2p_seq_id": number if kind == "pipe" else 0,
                "profiling_name": ("nccl:send 0->1", "nccl:recv 1<-0")[rank // 4]
                if kind == "pipe"
                else "nccl:all_reduce",
                "state": "completed" if is_done else "scheduled",
            }
            entries += [] if is_done and only_active else [entry]
        config = {str(name): {"ranks": str(list(GROUPS[name]))} for name in names}
        document = {"pg_config": config, "pg_status": status, "entries": entries[-ring:]}
        Path(f"trace_{rank}").write_bytes(pickle.dumps(document))


def culprits():
    notes = []
    dumps = read_dumps(map(str, Path().glob("trace_*")), notes)
    assert not notes
    return {cause.rank: cause.kind for cause in recorded_culprits(dumps, {})}


@pytest.mark.parametrize("only_active", [False, True])
@pytest.mark.parametrize("place", range(6, 12))
def test_waits_are_followed_across_groups_to_every_root(place, only_active):
    for faults, expected in (
        ({"frozen": {5: place}}, {5: "missing-collective"}),
        ({"frozen": {1: place, 6: place}}, {1: "missing-collective", 6: "missing-collective"}),
        ({"deaf": {2: place}}, {2: "stalled"}),
        ({"deaf": {4: place, 6: place}}, {4: "stalled", 6: "stalled"}),
    ):
        hang(**faults, only_active=only_active)
        assert culprits() == expected, faults


def test_a_group_that_has_dropped_out_of_a_ranks_ring_still_counts():
    hang(frozen={5: len(STEP) - 1}, ring=1)
    assert culprits() == {5: "missing-collective"}


def test_ranks_without_a_dump_are_named_if_others_wait_for_them():
    hang(frozen={1: 6, 6: 6}, absent=[1, 6])
    assert culprits() == {1: "unresponsive", 6: "unresponsive"}


def test_a_victim_whose_dump_is_lost_is_not_named_beside_the_culprit():
    hang(frozen={5: 7}, absent=[2])
    assert culprits() == {5: "missing-collective"}


def test_nobody_is_blamed_in_a_sound_job_or_for_dumps_that_were_not_copied():
    hang(absent=[2, 3])
    assert culprits() == {}


def test_why_reads_a_bare_folder():
    hang(frozen={1: 6, 6: 6})
    Path("notes1").write_text("no dump")
    account = json.loads(output(run("why", "--format", "json", ".")))
    assert [cause["rank"] for cause in account["culprits"]] == [1, 6] and not account["notes"]
    assert "suspect: rank 1 never began collective 4 of group 1 (all_reduce)" in output(run("why", "."))


def rank_on(vendor):
    devices = (Device(0, vendor, Location(), "0"),) if vendor else ()
    return RankPlan(0, 0, (), Memory(), devices, (), (), 1, "")


def test_the_recorder_is_for_watched_jobs_on_accelerators_and_yields_to_the_user():
    def variables(vendor, inherited=(), **options):
        return recorder_variables(rank_on(vendor), Supervision(**options), dict(inherited), "/private")

    assert variables("nvidia") == variables(None, max_restarts=1) == {}
    assert variables("nvidia", {"TORCH_FR_BUFFER_SIZE": "0"}, max_restarts=1) == {}
    assert variables("ascend", hang_timeout=9)["TORCH_HCCL_DEBUG_INFO_PIPE_FILE"].startswith("/private/")
    own = variables("nvidia", {"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": "mine_"}, max_restarts=1)
    assert own["TORCH_FR_DUMP_TEMP_FILE"] == "mine_" and "TORCH_NCCL_DEBUG_INFO_TEMP_FILE" not in own


def test_a_hung_job_dumps_when_asked_and_a_moving_one_blames_nobody(jobs):
    env = recorder_variables(rank_on("nvidia"), Supervision(max_restarts=1), {}, os.getcwd())
    command = (sys.executable, ROOT / "tests/support/broken_job.py", "stuck", 9, 1800, "standin")
    ranks = [jobs.popen(*command, env={**env, "RANK": str(rank), "WORLD_SIZE": "2"}) for rank in range(2)]
    wait_for(lambda: "step 1" in read("out"))
    moving = request_dumps(env, [0, 1], wait_s=60)
    ranks[1].kill()
    ranks[1].wait()

    def still():
        dumps = request_dumps(env, [0, 1], wait_s=60)
        time.sleep(0.1)
        return not dumps[0].is_moving and dumps

    (cause,) = recorded_culprits(wait_for(still), {0: "a", 1: "b"})
    ranks[0].kill()
    assert set(moving) == {0, 1} and (cause.rank, cause.host) == (1, "b")
    assert recorded_culprits({**moving, 0: moving[0]._replace(is_moving=True)}, {}) == []
