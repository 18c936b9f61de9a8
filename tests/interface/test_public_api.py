"""The Python API of 0.1.0. Later releases may add names, fields and optional arguments."""

import inspect
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import bindlaunch
from tests.support.running import ROOT, call, output

CAPTURE = ROOT / "tests/stored/0.1.0/capture.tar.gz"
ERRORS = ("InputError", "LaunchError", "PlacementError")
SIGNATURES = {
    "probe": lambda topology=None, *, vendor=None: None,
    "make_plan": lambda command=(), *, topology=None, **options: None,
    "run": lambda plan, **options: None,
    "bind": lambda local_rank=None, local_size=None, **options: None,
}


def fields(record, names):
    return attrgetter(*names.split())(record)


def test_the_names():
    names = {*SIGNATURES, *ERRORS, "BindlaunchError", "Plan", "RankPlan", "Topology"}
    assert names <= set(bindlaunch.__all__) & set(dir(bindlaunch)) and bindlaunch.__version__
    assert all(issubclass(getattr(bindlaunch, name), bindlaunch.BindlaunchError) for name in ERRORS)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures(name):
    old, new = (
        [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (SIGNATURES[name], getattr(bindlaunch, name))
    )
    assert [each for each in new if each in old] == old
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in set(new) - set(old))


def test_the_fields_of_a_topology():
    machine = bindlaunch.probe(CAPTURE, vendor="nvidia")
    assert isinstance(machine, bindlaunch.Topology) and machine.notes == ()
    assert fields(machine.cores[0], "cpus socket node l3 fast") == ((0, 128), 0, 0, 0, True)
    assert fields(machine.nodes[1], "id memory_bytes") == (1, 128 << 30)
    assert fields(machine.grant, "cpus memory_nodes cpu_quota") == (set(range(256)), set(range(8)), None)
    device = (1, "nvidia", "NVIDIA A100-SXM4-80GB", "0000:0f:00.0", 3)
    assert fields(machine.devices[1], "index vendor model location.pci location.node") == device
    nic = ("mlx5_0", 1, "infiniband", True, 200, "0000:0a:00.0", 3)
    assert fields(machine.nics[0], "name port kind active gbps location.pci location.node") == nic


@pytest.mark.parametrize("given", [str, Path, bindlaunch.probe])
def test_the_fields_of_a_plan(given):
    options = {"nproc_per_node": 2, "devices": [2, 3], "no_hyperthreads": True, "ib": "single", "expand": True}
    plan = bindlaunch.make_plan([Path("echo"), "{rank}"], topology=given(CAPTURE), threads=None, **options)
    rank = plan.ranks[1]
    assert isinstance(plan, bindlaunch.Plan) and isinstance(rank, bindlaunch.RankPlan) and plan.world_size == 2
    assert fields(rank, "rank local_rank cores device_ids argv") == (1, 1, 16, (1,), ("echo", "1"))
    assert fields(rank, "cpus memory.policy memory.nodes") == ((*range(8, 16), *range(24, 32)), "preferred", (0, 1))
    assert (rank.devices[0].index, rank.nics[0].name, rank.env["CUDA_VISIBLE_DEVICES"]) == (3, "mlx5_3", "2,3")
    assert isinstance(rank.reason, str)
    with pytest.raises(AttributeError):
        rank.rank = 0


def test_notes_are_text():
    notes = bindlaunch.make_plan(topology=CAPTURE, nproc_per_node=9).notes
    assert any("9" in note for note in notes) and all(isinstance(note, str) for note in notes)


def test_run_returns_the_status_of_the_command_line(capfd):
    plan = bindlaunch.make_plan(["sh", "-c", "echo hello; exit 7"], rank_dir="R{rank}")
    assert bindlaunch.run(plan, label=True, timeout="2h", shutdown_timeout=5, ulimit=["core=0"], log_dir="logs") == 7
    assert capfd.readouterr().out == "[0] hello\n" and Path("R0/log.txt").read_text() == "hello\n"


def test_bind_binds_the_caller():
    script = """if True:
        import os, bindlaunch
        rank = bindlaunch.bind(local_rank=1, local_size=2, vendor="none")
        print(rank.local_rank, set(rank.cpus) == os.sched_getaffinity(0), os.environ["DEVICE_ID"], "RANK" in os.environ)
    """
    assert output(call(sys.executable, "-c", script)) == "1 True 1 False\n"


@pytest.mark.parametrize(
    ("command", "options", "error", "status"),
    [
        ([], {"cpu": "nowhere"}, "InputError", 125),
        ([], {"no_such_option": 1}, "InputError", 125),
        ([], {"cores_per_rank": 60000}, "PlacementError", 125),
        (["no-such-program"], {}, "LaunchError", 127),
    ],
)
def test_errors_have_the_status_of_the_command_line(command, options, error, status):
    with pytest.raises(getattr(bindlaunch, error)) as raised:
        bindlaunch.make_plan(command, **options)
    assert raised.value.status == status
