"""CPU_AFFINITY_CONF, read as torch_npu's NPUAffinityController.cpp reads it."""

import re

import pytest

from bindlaunch.idlist import parse_ids
from tests.support.machines import Machine
from tests.support.running import planned

NAME = "CPU_AFFINITY_CONF"


@pytest.fixture(autouse=True)
def machine():
    Machine(cores=8).ascend([(0x01, 0), (0x02, 0), (0x81, 1), (0x82, 1)]).write("machine")


def plan(*options, **env):
    return planned("--topology", "machine", "--nproc-per-node", 4, *options, env=env)


def cpus_by_npu(value):
    found = {}
    for number, span in re.findall(r"(?:^|,)npu([0-9]{1,2}):([0-9]+(?:-[0-9]+)?)(?=,|$)", value):
        found.setdefault(int(number), set()).update(parse_ids(span))
    return found


@pytest.mark.parametrize(
    ("options", "env", "start", "seen"),
    [
        ((), {NAME: "2"}, "2,force:1,npu0:", 4),
        ((), {NAME: "mode:1,lazy_bind:0"}, "mode:1,lazy_bind:0,force:1,npu0:", 4),
        (("--isolate-devices",), {NAME: "2,force:0"}, "2,force:1,npu0:", 1),
    ],
)
def test_every_npu_that_a_rank_sees_gets_the_ranks_own_cpus(options, env, start, seen):
    found = plan(*options, **env)
    for rank in found["ranks"]:
        assert rank["env"][NAME].startswith(start)
        assert cpus_by_npu(rank["env"][NAME]) == {number: set(rank["cpus"]) for number in range(seen)}
    assert NAME not in str(found["notes"])


def test_the_users_own_ranges_are_replaced_with_a_note_unless_binding_is_off():
    found = plan(**{NAME: "2,npu0:20-23,npu_affine:1"})
    value = found["ranks"][0]["env"][NAME]
    assert cpus_by_npu(value)[0] == set(found["ranks"][0]["cpus"]) and "npu_affine" not in value
    assert any(NAME in note and "--cpu off" in note for note in found["notes"])
    assert NAME not in plan("--cpu", "off", **{NAME: "2,npu0:20-23"})["ranks"][0]["env"]


@pytest.mark.parametrize("env", [{}, {NAME: "0"}, {NAME: "npu0:1"}])
def test_it_is_never_turned_on_unasked(env):
    assert NAME not in plan(**env)["ranks"][0]["env"]


def test_env_asks_for_it_too():
    rank = plan("--show-secrets", "--env", f"{NAME}=2")["ranks"][3]
    assert cpus_by_npu(rank["env"][NAME])[3] == set(rank["cpus"])
