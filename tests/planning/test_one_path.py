"""`run`, `plan`, `submit`, `sweep` and the API come to the same plan, and refuse the same things."""

import json
import os
import shutil
import sys

import pytest

import bindlaunch
from tests.support.machines import Machine, four_gpus
from tests.support.running import ROOT, call, output, planned, run, write

SHOW_VARIABLES = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


@pytest.mark.parametrize(
    "options",
    ["--max-restarts 3", "--hang-timeout 1m --rdzv-id job7 --role trainer", "--on-failure stacks --threads 3"],
)
def test_plan_shows_what_the_rank_gets(options):
    words = ["--vendor", "none", *options.split(), *SHOW_VARIABLES]
    shown, inherited = planned(*words)["ranks"][0]["env"], json.loads(output(call(*SHOW_VARIABLES)))
    got = {name: value for name, value in json.loads(output(run(*words))).items() if inherited.get(name) != value}
    chosen_at_the_start = {"MASTER_PORT": "", "TORCHELASTIC_ERROR_FILE": ""}
    assert {**inherited, **got, **chosen_at_the_start} == {**inherited, **shown, **chosen_at_the_start}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rank-dir LOG", "two ranks one folder"),
        ("--cores-per-rank 1 --cpu node", "cores of its own"),
        ("--stdin-rank 5", "the local ranks are 0-1"),
        ("--local-ranks-filter 2", "the local ranks are 0-1"),
        ("--rdzv-backend etcd", "etcd"),
        ("--cpu one.sh", "bind_cpu_cores[1] is missing"),
        ("--msrun --rank-table later.json", "without a rank table"),
        ("--numa-binding node --cpu l3", "only one of the two"),
    ],
)
def test_submit_and_plan_refuse_what_run_refuses(options, cause):
    write("one.sh", 'bind_cpu_cores=([0]="0")')
    words = ["--nproc-per-node", "2", *options.split(), "true"]
    refusals = [run(*command, *words) for command in (["run"], ["plan"], ["submit", "--print", "--time", "5m"])]
    assert {(done.returncode, done.stderr) for done in refusals} == {(125, refusals[0].stderr)}
    assert cause in refusals[0].stderr


def test_submit_refuses_restarts_of_tasks_as_they_would():
    done = run("submit", "--print", "--nproc-per-node", "2", "--mpi", "pmix", "--max-restarts", "2", "true")
    assert done.returncode == 125 and "--max-restarts" in done.stderr


@pytest.mark.parametrize("options", ["--stdin-rank 5", "--rank-dir LOG", "--ib-devices mlx5_0", "--vendor amd"])
def test_submit_leaves_to_the_node_what_only_the_node_can_tell(options):
    assert "srun" in output(run("submit", "--print", "--nproc-per-node", "numa", *options.split(), "true"))


def test_the_vendor_is_heeded_on_a_machine_that_was_probed_before(tmp_path):
    path = four_gpus().kfd(0x50, 0).write(tmp_path / "machine")
    probed = bindlaunch.probe(path)
    for vendor in ("nvidia", "amd", "none"):
        from_file = bindlaunch.make_plan(topology=path, vendor=vendor)
        assert bindlaunch.make_plan(topology=probed, vendor=vendor) == from_file
        assert {device.vendor for device in from_file.ranks[0].devices} == {vendor} - {"none"}
    with pytest.raises(bindlaunch.PlacementError, match="no such device"):
        bindlaunch.make_plan(topology=probed, vendor="ascend")


def test_the_api_writes_the_table_of_a_plan_for_a_described_machine(tmp_path):
    path = Machine(sockets=1, cores=1, threads=1).ascend([(0xC1, 0)]).write(tmp_path / "machine")
    plan = bindlaunch.make_plan(["sh", "-c", 'cp "$RANK_TABLE_FILE" seen.json'], topology=path, rank_table="auto")
    assert bindlaunch.run(plan) == 0
    assert json.loads((tmp_path / "seen.json").read_text())["server_count"] == "1"


def test_bytes_reach_the_rank_as_bytes():
    plan = bindlaunch.make_plan(["echo", b"ab\xff", 7], rank_dir=b"R{rank}")
    assert (list(map(os.fsencode, plan.ranks[0].argv[1:])), plan.ranks[0].folder) == ([b"ab\xff", b"7"], "R0")


def test_a_sweep_says_the_notes_of_its_trials_once(tmp_path):
    path = Machine(sockets=1, cores=1, threads=1).nvidia(1, 0).write(tmp_path / "machine")
    write("grid.yaml", "command: 'true'\nhyperparameters:\n  a: [1, 2, 3]\n")
    for mode in (["--dry-run"], []):
        done = run("sweep", "grid.yaml", "--topology", path, *mode, env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
        assert (output(done) + done.stderr).count("CUDA_DEVICE_ORDER was set already and is kept") == 1


VENDOR = """
    from bindlaunch.topology.model import Accelerators, Device, Runtime
    from bindlaunch.topology.vendors.model import Vendor

    RUNTIME = Runtime(("ACME_VISIBLE",), (("ACME_ORDER", "bus"),), synonyms=(("ACME_DEVICE", "DEVICE_ID"),))

    def discover(search):
        places = [search.pci.locate(card.address) for card in search.cards]
        devices = [Device(index, search.vendor, place, f"a{index}") for index, place in enumerate(places)]
        return Accelerators(tuple(devices), tuple(places), RUNTIME)

    ACME = Vendor("acme", 0xAC3E, "acmectl", RUNTIME.visibility_variables, discover)
"""
SCHEDULER = """
    from bindlaunch.context.model import Scheduler, Task

    def read(process):
        node = process.number("QUEUE_NODE")
        if node is None:
            return []
        hosts = process.env["QUEUE_HOSTS"]
        count = len(hosts.split(","))
        return [Task("queue", ("QUEUE_NODE",), node, 0, count, 1, count, node, host_list=hosts)]

    QUEUE = Scheduler(read)
"""


def test_a_vendor_and_a_scheduler_are_each_one_module_and_one_entry(tmp_path):
    package = shutil.copytree(ROOT / "bindlaunch", tmp_path / "bindlaunch")

    def add(module, text, listing, name, record):
        write(f"bindlaunch/{module}.py", text)
        entry = f"from bindlaunch.{module.replace('/', '.')} import {record}\n{name} = ({record}, "
        (package / listing).write_text((package / listing).read_text().replace(f"{name} = (", entry))

    add("topology/vendors/acme", VENDOR, "topology/vendors/__init__.py", "VENDORS", "ACME")
    add("context/queue", SCHEDULER, "context/detect.py", "SCHEDULERS", "QUEUE")
    machine = Machine(threads=1)
    for bus, node in ((0x10, 1), (0x20, 0)):
        machine.pci(bus, "ac3e:0001", "1200", node)
    options = ["--topology", machine.write(tmp_path / "machine"), "--vendor", "acme", "--nproc-per-node", "auto"]
    plan = planned(*options, "--isolate-devices", env={"QUEUE_NODE": "1", "QUEUE_HOSTS": "n7,n8"})
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "ACME_VISIBLE", "ACME_ORDER", "ACME_DEVICE", "BINDLAUNCH_CPUS")
    assert [[rank["env"][name] for name in names] for rank in plan["ranks"]] == [
        ["2", "4", "n7", "a0", "bus", "0", "4-7"],
        ["3", "4", "n7", "a1", "bus", "0", "0-3"],
    ]
