import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from bindlaunch import make_plan
from tests.support import needs
from tests.support.machines import ATLAS_PLACES, atlas, npu_smi_info
from tests.support.running import (
    BINDLAUNCH,
    EXAMPLES,
    PATIENCE_S,
    call,
    lines,
    output,
    planned,
    read,
    refusal,
    run,
    wait_for,
    write,
)
from tests.support.tables import saved, table

RECORDER = """
    import json, os, sys, src.model
    json.dump({"argv": sys.argv[1:], "env": dict(os.environ), "code": src.model.__file__}, open("got.json", "w"))
"""
HOST = socket.gethostname()


def values(plan, *names):
    return [[rank["env"].get(name) for name in names] for rank in plan["ranks"]]


@needs.namespaces
@pytest.mark.parametrize(
    ("servers", "present", "ranks", "device_ids"),
    [
        ([("10.0.0.1", range(8))], range(8), range(8), range(8)),
        ([("10.0.0.1", range(8)), (HOST, range(8))], range(8), range(8, 16), range(8)),
        ([("10.0.0.1", range(4, 8))], range(8), range(4), range(4, 8)),
        ([("10.0.0.1", (4, 7))], (4, 7), range(2), range(2)),
    ],
    ids=["1x8", "second of 2x8", "cards 4-7", "container"],
)
def test_the_example_does_all_that_a_rank_table_loop_does(jobs, servers, present, ranks, device_ids):
    write("run_pretrain.py", RECORDER)
    write("src/model.py", "")
    summary = write("summary", npu_smi_info([(card, "0", ATLAS_PLACES[card][0]) for card in present]))
    write("bin/npu-smi", f'#!/bin/sh\necho "$LC_ALL $*" >> {summary}.calls; cat {summary}', 0o755)
    os.symlink(saved(table(*servers), "real.json"), "hccl.json")
    files = " ".join(f"/dev/davinci{name}" for name in ("_manager", *present))
    own_dev = f'mount -t tmpfs none /dev && mknod -m 666 /dev/null c 1 3 && touch {files} && exec "$@"'
    env = {**jobs.env, "PATH": f"{os.getcwd()}/bin:{os.environ['PATH']}"}
    output(
        call(
            "unshare",
            "--mount",
            "sh",
            "-c",
            own_dev,
            "-",
            "bash",
            EXAMPLES / "ascend/pretrain.sh",
            "hccl.json",
            "--epochs=1",
            env=env,
        )
    )
    wait_for(lambda: not jobs.alive())
    size = sum(len(devices) for _, devices in servers)
    assert sorted(path.name for path in Path().glob("LOG*")) == sorted(f"LOG{rank}" for rank in ranks)
    for rank, device in zip(ranks, device_ids):
        got = json.loads(read(f"LOG{rank}/got.json"))
        assert got["argv"] == ["--distribute=true", f"--device_id={device}", f"--device_num={size}", "--epochs=1"]
        expected = {"RANK_ID": rank, "RANK": rank, "RANK_SIZE": size, "DEVICE_ID": device, "ASCEND_DEVICE_ID": device}
        expected.update(RANK_TABLE_FILE=os.path.abspath("real.json"), HCCL_CONNECT_TIMEOUT=300)
        expected.update(MASTER_ADDR="10.0.0.1" if len(servers) > 1 else "127.0.0.1")
        assert {name: got["env"][name] for name in expected} == {name: str(value) for name, value in expected.items()}
        assert got["code"] == os.path.abspath(f"LOG{rank}/src/model.py") and f"RANK_ID={rank}\n" in read(
            f"LOG{rank}/env.log"
        )
    assert read("summary.calls") == "C info\n" and "status 0" in read(next(Path().glob("bindlaunch-*.log")))


def test_each_rank_is_next_to_its_npu_and_the_mapping_is_shown():
    plan = planned("--topology", atlas(present=(4, 7)).write(), "--rank-table", saved(table(("a", (7, 4)))))
    assert [(rank["devices"][0]["node"], rank["env"]["DEVICE_ID"]) for rank in plan["ranks"]] == [(2, "1"), (4, "0")]
    assert all(rank["devices"][0]["node"] in rank["memory"]["nodes"] for rank in plan["ranks"])
    assert any("7 is 1, 4 is 0" in note for note in plan["notes"])
    assert any(note.endswith("/hccl.json, version 1.0") for note in plan["notes"])
    assert "physical devices 4,7" in refusal(
        run("plan", "--topology", "machine", "--rank-table", saved(table(("a", (0, 1)))))
    )


def test_an_inherited_table_counts_only_on_an_ascend_machine():
    env = {"RANK_TABLE_FILE": saved(table(("a", (2, 3))))}
    assert (
        len(planned("--topology", atlas().write(), env=env)["ranks"]),
        len(planned("--vendor", "none", env=env)["ranks"]),
    ) == (2, 1)


def test_with_no_npu_in_sight_the_table_is_trusted_and_without_an_address_there_is_no_master():
    plan = planned("--vendor", "none", "--rank-table", saved(table(("a", (0,)), ("b", (6,)))), "--server-id", "b")
    assert values(plan, "RANK_ID", "DEVICE_ID", "MASTER_ADDR", "MASTER_PORT") == [["1", "6", None, None]]
    assert "MASTER_ADDR is not set" in plan["notes"][0] and "on trust" in plan["notes"][1]


def test_a_tables_address_is_the_master_unless_it_is_borrowed_or_the_user_has_one():
    def master(*servers, **env):
        plan = planned("--vendor", "none", "--rank-table", saved(table(*servers)), "--node-rank", 0, env=env)
        return plan["ranks"][0]["env"]["MASTER_ADDR"]

    first, second = ("192.0.2.7", (0,)), ("192.0.2.8", (0,))
    assert (master(first), master(first, second)) == ("127.0.0.1", "192.0.2.7")
    assert master(first, second, MASTER_ADDR="fast0") == "fast0"
    assert master(first, second, MASTER_ADDR="localhost") == "192.0.2.7"


def test_inherited_counts_that_a_table_overrules_are_named():
    options = ("--vendor", "none", "--rank-table", saved(table(("a", (0, 1)))))
    notes = "\n".join(planned(*options, env={"RANK_SIZE": "8", "DEVICE_NUM": "2"})["notes"])
    assert "RANK_SIZE is '8', but the ranks get 2" in notes and "DEVICE_NUM" not in notes


def test_two_jobs_on_one_host_keep_off_each_others_ports():
    machine = ("--topology", atlas().write())
    first, second = (
        values(planned(*machine, "--rank-table", saved(table(("10.0.0.1", ids)))), "HCCL_IF_BASE_PORT", "MASTER_PORT")[
            0
        ]
        for ids in (range(4), range(4, 8))
    )
    assert (first, second) == (["60000", "29500"], ["60128", "29504"])
    assert values(planned(*machine, "--devices", "4"), "HCCL_IF_BASE_PORT") == [["60128"]]
    assert values(planned(*machine, env={"HCCL_IF_BASE_PORT": "50000"}), "HCCL_IF_BASE_PORT") == [[None]]


def test_without_a_table_a_whole_node_and_a_job_of_several_get_no_base_port():
    two_nodes = {"nnodes": 2, "node_rank": 1, "master_addr": "a", "devices": [4]}
    for options in ({"nproc_per_node": 8}, two_nodes, {"nproc_per_node": 2, "devices": [4]}):
        assert "HCCL_IF_BASE_PORT" not in make_plan(topology=atlas().probe(), **options).ranks[0].env


def test_conflicts_and_illegal_timeouts_are_refused():
    with_table = ("--rank-table", saved(table(("a", (0, 1)))))
    assert "gives this one 2 ranks" in refusal(run(*with_table, "--nproc-per-node", 3, "true"))
    assert "has 1 server" in refusal(run(*with_table, "--node-rank", 1, "true"))
    assert "one device" in refusal(run(*with_table, "--devices-per-rank", 2, "true"))
    assert "120 to 7200" in refusal(run(*with_table, "--hccl-connect-timeout", 60, "true"))
    assert "120 to 7200" in refusal(run(*with_table, "true", env={"HCCL_CONNECT_TIMEOUT": "9999"}))


def test_exec_takes_its_rank_from_the_table():
    command = ("exec", "--vendor", "none", "--rank-table", saved(table(("a", (0, 1)), ("b", (4, 5)))))
    show = ("printenv", "RANK_ID", "DEVICE_ID")
    assert output(run(*command, "--server-id", "b", *show, env={"LOCAL_RANK": "1"})) == "3\n5\n"
    assert output(run(*command, *show, env={"RANK_ID": "2"})) == "2\n4\n"


def test_a_table_that_is_initializing_is_waited_for_with_a_limit(jobs):
    saved({"status": "initializing"})
    done = run("--rank-table", "hccl.json", "--rank-table-timeout", 0.1, "true")
    assert done.returncode == 125 and "still initializing after 0.1 s" in done.stderr
    launcher = jobs.start("--vendor", "none", "--rank-table", "hccl.json", "printenv", "DEVICE_ID")
    wait_for(lambda: "waiting up to 1800 s" in read("err"))
    saved(table(("a", (3,))))
    assert (launcher.wait(PATIENCE_S), read("out")) == (0, "3\n")


def test_new_merge_and_check():
    write("bin/hccn_tool", "#!/bin/sh\necho ipaddr:10.2.0.$2; echo netmask:255.255.0.0", 0o755)
    conf = write("hccn.conf", "".join(f"address_{n}=10.1.0.{n}\r\n" for n in range(16)))
    output(run("ranktable", "new", "--hccn-conf", conf, "--devices", "8-15", "--server-id", "a", "-o", "a.json"))
    write(
        "b.json",
        output(run("ranktable", "new", "--topology", atlas().write(), "--server-id", "b", env={"PATH": "bin"})),
    )
    output(run("ranktable", "merge", "a.json", "b.json", "--output", "all.json"))
    done = run("ranktable", "check", "all.json")
    assert (output(done), done.stderr) == ("all.json: version 1.0, 2 servers, 16 ranks\n", "")
    assert json.loads(read("all.json"))["server_list"][1]["device"][7] == {
        "device_id": "7",
        "device_ip": "10.2.0.7",
        "rank_id": "15",
    }
    assert "no address_N for device 16" in refusal(run("ranktable", "new", "--hccn-conf", conf, "--devices", "15-16"))


def test_auto_makes_the_table_and_launches_with_it():
    conf = write("hccn.conf", "address_4=10.1.0.4\naddress_7=10.1.0.7\n")
    machine = ("--topology", atlas(present=(4, 7)).write(), "--hccn-conf", conf, "--rank-table", "auto")
    assert len(planned(*machine)["ranks"]) == 2 and not list(Path().glob("*.json"))
    (path,) = set(lines(run(*machine, "printenv", "RANK_TABLE_FILE")))
    assert [device["device_id"] for device in json.loads(read(path))["server_list"][0]["device"]] == ["4", "7"]


def test_msrun_adds_a_scheduler_on_the_first_node_only():
    show = (
        "--nproc-per-node",
        2,
        "--msrun",
        "sh",
        "-c",
        "echo $MS_ROLE $RANK_ID ${MS_NODE_ID--} $MS_WORKER_NUM $MS_SCHED_HOST",
    )
    assert lines(run(*show)) == ["MS_SCHED 0 - 2 127.0.0.1", "MS_WORKER 0 0 2 127.0.0.1", "MS_WORKER 1 1 2 127.0.0.1"]
    second = ("--nnodes", 2, "--node-rank", 1, "--master-addr", "localhost")
    assert lines(run(*second, *show)) == ["MS_WORKER 2 2 4 127.0.0.1", "MS_WORKER 3 3 4 127.0.0.1"]
    assert (
        "scheduler exited with status 3"
        in run("--msrun", sys.executable, "-c", "import os; exit(3 * (os.environ['MS_ROLE'] == 'MS_SCHED'))").stderr
    )


def test_msrun_is_refused_for_a_target_that_starts_its_own_workers():
    assert "--msrun is for ranks that bindlaunch starts" in refusal(run("--msrun", "--follow", "true"))


def test_ctrl_c_ends_a_scheduler_that_would_not_act_on_it(jobs):
    script = """
        import os, signal, time
        if os.environ["MS_ROLE"] == "MS_SCHED":
            signal.signal(signal.SIGINT, lambda *_: None)
        open(f"up.{os.environ['MS_ROLE']}", "w").close()
        time.sleep(600)
    """
    launcher = jobs.start("--msrun", "--grace", 600, write("train.py", script))
    wait_for(lambda: os.path.exists("up.MS_SCHED") and os.path.exists("up.MS_WORKER"))
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(PATIENCE_S) == 130 and "KeyboardInterrupt" in read("err")


@needs.namespaces
def test_as_pid_1_it_can_be_stopped_while_it_waits(jobs):
    outer = jobs.popen(
        "unshare", "--pid", "--fork", *BINDLAUNCH, "--rank-table", saved({"status": "initializing"}), "true"
    )
    wait_for(lambda: "waiting" in read("err"))
    psutil.Process(outer.pid).children()[0].terminate()
    assert outer.wait(PATIENCE_S) == 143


def test_jobs_that_meet_only_on_a_later_server_have_other_hccl_ports():
    def ports(first, cards):
        path = saved(table((first, range(4)), ("shared", cards)))
        plans = (planned("--vendor", "none", "--rank-table", path, "--server-id", name) for name in (first, "shared"))
        return {plan["ranks"][0]["env"]["HCCL_IF_BASE_PORT"] for plan in plans}

    (one,), (other,) = ports("a", range(4)), ports("b", range(4, 8))
    assert one != other


def test_an_inherited_table_that_cannot_count_is_named():
    options = {"env": {"RANK_TABLE_FILE": saved(table(("a", (0, 1))))}}
    machine = ("--topology", atlas().write())
    assert any("RANK_TABLE_FILE" in note for note in planned(*machine, "--msrun", **options)["notes"])
    write("g.yaml", "command: 'true'\nhyperparameters: {x: [1, 2]}")
    assert "RANK_TABLE_FILE" in output(run("sweep", "g.yaml", "--dry-run", *machine, **options))
