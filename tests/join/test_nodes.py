"""Real launchers, on nodes that are network namespaces."""

import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.cluster import logs, slurm_cluster
from tests.support.machines import four_gpus
from tests.support.nodes import C10D, FIRST, RANK, STATIC, attempt, statuses
from tests.support.running import (
    BINDLAUNCH,
    PATIENCE_S,
    ROOT,
    call,
    output,
    read,
    refusal,
    run,
    wait_for,
    wait_for_files,
    write,
)
from tests.support.tables import saved, table

pytestmark = [needs.namespaces, needs.programs("ip", "nsenter")]


def test_unequal_nodes_get_ranks_0_to_6_and_folders_and_the_odd_one_is_named(nodes):
    words = ("--topology", four_gpus().write(), "--mem", "off", "--nproc-per-node", "auto", "--rank-dir", "R{rank}")
    script = ("--expand", "sh", "-c", "echo {rank} $RANK $WORLD_SIZE $LOCAL_WORLD_SIZE")
    launchers = [
        nodes.start(
            node, "--nnodes", 2, "--node-rank", node, *STATIC, *words, *script, env={"CUDA_VISIBLE_DEVICES": ids}
        )
        for node, ids in enumerate(("0,1,2,3", "0,1,2"))
    ]
    assert statuses(launchers) == [0, 0], launchers[0].said
    assert [read(f"R{n}/log.txt") for n in range(7)] == [f"{n} {n} 7 {4 if n < 4 else 3}\n" for n in range(7)]
    assert all("node 1 (n1) has 3 devices, where the others have 4" in each.said for each in launchers)


@needs.two_cpus
def test_nodes_with_unequal_cpus_count_their_ranks_without_torch(nodes):
    write("blocked/torch.py", "open('imported', 'w'); raise ImportError")
    words, cpus = ("--nnodes", 2, *STATIC, "--nproc-per-node", "cpu", "--node-rank"), sorted(os.sched_getaffinity(0))
    masks = (("taskset", "-c", ",".join(map(str, cpus[:count]))) for count in (2, 1))
    launchers = [
        nodes.start(node, *words, node, *RANK, before=mask, env={"PYTHONPATH": "blocked"})
        for node, mask in enumerate(masks)
    ]
    assert attempt(0, 3) == ["n0", "n0", "n1"]
    write("done", "")
    assert statuses(launchers) == [0, 0] and not os.path.exists("imported")


@pytest.mark.parametrize("left_over", [(), ("--node-rank", 0)])
def test_c10d_lines_on_loopback_are_numbered_as_they_come(nodes, left_over):
    words = ("--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "localhost:29400", *left_over, *RANK)
    launchers = [nodes.start(0, *words) for _ in range(2)]
    assert attempt(0, 2) == ["n0", "n0"]
    write("done", "")
    assert (statuses(launchers), [each.said for each in launchers]) == ([0, 0], ["", ""])


def test_of_the_launchers_on_one_host_node_0_coordinates_though_it_comes_later(nodes):
    words = ("--nnodes", 2, "--master-addr", "localhost", "--max-restarts", 1, "--node-rank")
    second = nodes.start(0, *words, 1, *RANK)
    wait_for(lambda: os.path.exists(os.environ["XDG_CONFIG_HOME"] + "/bindlaunch/key"))
    first = nodes.start(0, *words, 0, *RANK)
    attempt(0, 2)
    second.process.kill()
    first.says("restart 1 of 1")
    write("done", "")
    assert statuses([first, nodes.start(0, *words, 1, *RANK)]) == [0, 0]


@pytest.mark.long
def test_the_master_keeps_its_name_when_another_launcher_on_its_host_coordinates(nodes):
    words = ("--nnodes", 2, "--master-addr", "localhost", "--master-port", 0x7000, "--join", "on", *RANK)
    second = nodes.start(0, "--node-rank", 1, *words)
    wait_for(
        lambda: ":7000 " in read(f"/proc/{second.process.pid}/net/tcp") + read(f"/proc/{second.process.pid}/net/tcp6")
    )
    first = nodes.start(0, "--node-rank", 0, *words)
    assert attempt(0, 2) == ["n0", "n0"] and read("up.0.1").split()[2] == "localhost"
    write("done", "")
    assert statuses([first, second]) == [0, 0]


def test_restarts_have_one_count_and_new_ports_and_all_end_with_one_cause_which_why_repeats(nodes):
    launchers = nodes.numbered(3, "--max-restarts", 1, "--log-dir", "logs", "--env", "HF_TOKEN=s3cret", *RANK)
    for number, rank in enumerate((2, 1)):
        assert attempt(number, 3) == ["n0", "n1", "n2"]
        write(f"exit.{number}.{rank}", str(5 + number))
    assert statuses(launchers) == [6] * 3 and read("up.0.0") != read("up.1.0")
    causes = ["cause: rank 2 on n2 exited with status 5", "cause: rank 1 on n1 exited with status 6"]
    assert [each.cause for each in launchers] == [causes] * 3
    why = json.loads(output(run("why", "--format", "json", "logs")))
    assert [(each["cause"]["rank"], each["cause"]["host"]) for each in why["attempts"]] == [(2, "n2"), (1, "n1")]
    assert (why["state"], [rank["host"] for rank in why["ranks"]]) == ("failed", ["n0", "n1", "n2"])
    assert ["s3cret" in read(f"logs/{name}/run.json") for name in os.listdir("logs")] == [False] * 3


def test_a_quiet_node_spares_a_healthy_job_and_a_hang_shows_the_stacks_of_all(nodes):
    script = write(
        "hang.py",
        """
        import os, time
        def wait_for_the_others(): time.sleep(600)
        def load_a_batch(): time.sleep(600)
        if os.environ["RANK"] == "0":
            for step in range(25):
                print(step); time.sleep(0.2)
        load_a_batch() if os.environ["RANK"] == "3" else wait_for_the_others()
        """,
    )
    launchers = nodes.numbered(2, "--nproc-per-node", 2, "--hang-timeout", 3, sys.executable, script)
    assert statuses(launchers) == [124, 124] and read("out").split()[-1] == "24"
    for each in launchers:
        assert re.search(r"(?s)rank 3 on n1:\s+load_a_batch.*ranks 0-2 on n0, n1:\s+wait_for_the_others", each.said)
        assert "rank 3 on n1" in each.cause[-1]


def test_one_nodes_progress_ends_the_start_up_of_all(nodes):
    limits = ("--start-timeout", "10m", "--hang-timeout", 1)
    assert statuses(nodes.numbered(2, *limits, "sh", "-c", "[ $RANK = 1 ] || echo up; exec sleep 600")) == [124, 124]


@pytest.mark.parametrize(
    ("node", "fault", "status", "words"),
    [
        (1, signal.SIGTERM, 143, "node 1 (n1) was stopped by SIGTERM"),
        (1, signal.SIGKILL, 125, "node 1 (n1) was lost"),
        (0, signal.SIGKILL, 125, "node 0 (n0) was lost"),
        (1, "cut", 125, "node 1 (n1) was lost: its connection has closed, or was silent for 3 s"),
        (0, "cut", 125, f"lost the first node, at {FIRST}:29500"),
    ],
)
def test_the_loss_of_a_node_ends_the_job(nodes, node, fault, status, words):
    launchers = nodes.numbered(3, "--join", "on", "--node-timeout", 3, *RANK)
    attempt(0, 3)
    if fault == "cut":
        nodes.network.link(node, "down")
    else:
        launchers[node].process.send_signal(fault)
    assert statuses(launchers) == [-9 if (each, fault) == (node, signal.SIGKILL) else status for each in range(3)]
    assert all(words in each.said for each in launchers if each is not launchers[node]), launchers[2].said


def test_a_range_grows_holds_a_spare_and_shrinks(nodes):
    words = ("--nnodes", "1:2", *C10D, "--rdzv-conf", "last_call_timeout=0", "--node-timeout", 3, *RANK)
    first = nodes.start(0, *words)
    assert attempt(0, 1) == ["n0"]
    second = nodes.start(1, *words)
    assert attempt(1, 2) == ["n0", "n1"]
    spare = nodes.start(2, *words)
    spare.says("this node waits")
    nodes.network.link(1, "down")
    assert attempt(2, 2) == ["n0", "n2"]
    spare.process.terminate()
    assert attempt(3, 1) == ["n0"]
    write("done", "")
    assert statuses([first, spare]) == [0, 143]
    nodes.network.link(1, "up")
    assert second.status() == 125 and "the first node's launcher has gone" in second.said


@pytest.mark.long
def test_a_wait_ends_on_term_or_in_time_and_a_node_of_another_job_is_refused(nodes):
    words = ("--nnodes", 3, *STATIC, "--join", "on", "--node-rank")
    alone = nodes.start(1, *words, 1, "--join-timeout", 5, "true")
    assert alone.status() == 125 and f"the first node at {FIRST}:29500 (Connection refused); check" in alone.said
    launchers = [nodes.start(node, *words, node, "--rdzv-id", name, "true") for node, name in enumerate("aab")]
    assert launchers[2].status() == 125 and "is taken by another job" in launchers[2].said
    launchers[1].says("more for node 2 of 3")
    launchers[0].process.terminate()
    assert statuses(launchers[:2]) == [143, 143]


@pytest.mark.parametrize(
    ("words", "env", "said"),
    [
        (("--master-addr", "localhost:29500"), {}, "the master 'localhost:29500' is not a host's name or address"),
        (("--rdzv-conf", "a=1, join_timeout = soon"), {}, "--rdzv-conf join_timeout: ' soon' is not a time"),
        ((), {"XDG_CONFIG_HOME": "/proc/nowhere"}, "the nodes need a key, and /proc/nowhere/bindlaunch/key cannot"),
    ],
)
def test_what_cannot_be_joined_is_refused_at_once(words, env, said):
    assert said in refusal(run("--nnodes", 2, "--join", "on", "--master-addr", "localhost", *words, "true", env=env))


def test_a_signal_ends_a_node_whose_warm_parent_is_still_loading(jobs):
    write("site-packages/slow.py", "import time; open('loading', 'w').close(); time.sleep(600)")
    words = ("--preload", "slow", write("train.py", ""))
    launcher = jobs.start("--grace", 600, *words, env={"PYTHONPATH": "site-packages", "XDG_CACHE_HOME": os.getcwd()})
    wait_for_files("loading", 1)
    launcher.terminate()
    assert (launcher.wait(PATIENCE_S), read("err")) == (143, "bindlaunch: stopping on SIGTERM\n")


def test_two_nodes_that_both_say_0_are_named(nodes):
    launchers = [nodes.start(node, "--nnodes", 2, *STATIC, "--join", "on", "true") for node in range(2)]
    assert statuses(launchers) == [125, 125]
    assert all(re.search(r"n\d and n\d are both node 0", each.said) for each in launchers)


def test_no_secret_command_or_output_reaches_another_node(nodes):
    code = "import os, sys; print('chatter', file=sys.stderr); assert os.environ['RANK'] == '0', os.environ['HF_TOKEN']"
    launchers = nodes.numbered(2, "--join", "on", "--label", sys.executable, "-c", code, env={"HF_TOKEN": "hf_s3cret"})
    assert statuses(launchers) == [1, 1]
    assert launchers[0].cause == ["cause: rank 1 on n1 raised AssertionError: ***"] and "hf_s3cret" in launchers[1].said


def own_names(node, lines):
    """Return the words that start a launcher with this /etc/hosts."""
    script = f'mount --bind {write(f"hosts{node}", lines)} /etc/hosts && exec "$@"'
    return "unshare", "--mount", "sh", "-c", script, "-"


def as_on_debian(nodes, *words, env=None):
    """Each host's own name is 127.0.1.1, and nothing tells gloo its interface."""
    others = ("10.77.0.2 n1", f"{FIRST} n0")
    return [
        nodes.start(
            node,
            *("--nnodes", 2, "--node-rank", node, "--master-addr", "n0", *words),
            before=(*own_names(node, f"127.0.1.1 n{node}\n{other}\n"), "env", "-u", "GLOO_SOCKET_IFNAME"),
            env=env,
        )
        for node, other in enumerate(others)
    ]


def test_where_a_hosts_own_name_is_loopback_gloo_gets_the_interface_that_the_launchers_met_on(nodes):
    assert statuses(as_on_debian(nodes, "--join", "on", "sh", "-c", "echo $GLOO_SOCKET_IFNAME")) == [0, 0]
    assert read("out") == "eth0\n" * 2


OLD_TORCH, MINDSPORE = (ROOT / f".venv/{name}/bin/python" for name in ("torch2.1", "mindspore"))
RESUMING = {
    "jax": """
        import jax, os
        from jax.experimental.multihost_utils import process_allgather
        jax.distributed.initialize()
        total = lambda: process_allgather(jax.numpy.array(jax.process_index() + 1)).sum()
    """,
    "mindspore": """
        import importlib.util, mindspore, mindspore.communication as communication, os
        assert not importlib.util.find_spec("torch")
        communication.init("mccl")
        own = mindspore.Tensor([communication.get_rank() + 1], mindspore.float32)
        class Sum(mindspore.nn.Cell):
            def construct(self, x): return mindspore.ops.AllReduce()(x)
        mindspore.set_context(mode=mindspore.GRAPH_MODE)
        total = lambda: Sum()(own).asnumpy()[0]
    """,
}
KILLED_ONCE = """
        print(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']} has {int(total())}")
        if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"): os.kill(os.getpid(), 9)
        total()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "python",
    [
        pytest.param(sys.executable, marks=needs.module("torch"), id="newest"),
        pytest.param(OLD_TORCH, marks=needs.programs(str(OLD_TORCH)), id="2.1"),
    ],
)
def test_ddp_resumes_after_a_kill_on_the_second_node_and_ends_with_the_same_weights(nodes, python):
    launchers = as_on_debian(nodes, "--max-restarts", 1, "--label", python, ROOT / "tests/support/resuming_job.py")
    assert statuses(launchers) == [0, 0], launchers[0].said
    assert [each.cause for each in launchers] == [["cause: rank 1 on n1 was killed by SIGKILL"]] * 2
    assert read("out").count("resumed at step 10") == 2
    resumed, undisturbed = (re.findall(rf"{run} weights (.*)", read("out")) for run in ("final", "undisturbed"))
    assert len(resumed) == 2 and resumed == undisturbed


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param("jax", ("--framework", "jax", sys.executable), marks=needs.module("jax")),
        pytest.param("mindspore", ("--msrun", "--vendor", "none", MINDSPORE), marks=needs.programs(str(MINDSPORE))),
    ],
)
def test_a_job_without_torch_restarts_on_two_nodes(nodes, name, words):
    names = "".join(f"10.77.0.{node + 1} n{node}\n" for node in range(2))
    script, restarts = write("train.py", RESUMING[name] + KILLED_ONCE), ("--max-restarts", 1, "--grace", 5)
    launchers = nodes.numbered(2, *restarts, "--label", *words, script, before=own_names("", names))
    assert statuses(launchers) == [0, 0], launchers[0].said
    assert [each.cause for each in launchers] == [["cause: rank 1 on n1 was killed by SIGKILL"]] * 2
    assert read("out").count("attempt 1 has 3") == 2


@pytest.mark.long
@needs.programs(str(MINDSPORE), "slurmctld", "slurmd", "srun", "munged")
def test_a_submitted_mindspore_job_restarts_with_a_key_of_its_own_and_no_torch():
    script = write("train.py", RESUMING["mindspore"] + KILLED_ONCE)
    words = ("--nodes", 2, "--msrun", "--max-restarts", 2, "--vendor", "none", "--grace", 5, MINDSPORE, script)
    with slurm_cluster() as cluster:
        output(run("submit", *words, env=cluster))
        wait_for(lambda: not call("squeue", "--noheader", env=cluster).stdout, 5 * PATIENCE_S)
    assert logs().count("attempt 1 has 3") == 2, logs()
    assert not os.path.exists(os.environ["XDG_CONFIG_HOME"] + "/bindlaunch/key")


@pytest.mark.parametrize("master", [pytest.param("fd77::1", marks=pytest.mark.long), "n0"])
def test_nodes_join_over_ipv6(nodes, master):
    words = ("--master-addr", master, "--join", "on", *RANK)
    launchers = nodes.numbered(2, *words, before=own_names("", "fd77::1 n0\n"))
    assert attempt(0, 2) == ["n0", "n1"] and read("up.0.1").split()[2] == master
    write("done", "")
    assert statuses(launchers) == [0, 0]


def test_launchers_that_share_a_console_print_a_verdict_once(nodes, jobs):
    words = (*BINDLAUNCH, "--nnodes", 2, *STATIC, "--join", "on", "--node-rank")
    launchers = [jobs.popen(*nodes.network.on(n), *words, n, "sh", "-c", "exit $((RANK * 3))") for n in range(2)]
    assert [each.wait(PATIENCE_S) for each in launchers] == [3, 3] and read("err").count("cause: rank 1") == 1


@pytest.mark.parametrize("way", ["follow", "api"])
def test_a_followed_program_and_the_api_restart_together(nodes, way):
    code = "n=$(cat $(hostname) || echo 0); echo $((n + 1)) > $(hostname); [ $n = 1 ] || { [ $(hostname) = n0 ] ||"
    target = ["sh", "-c", f"{code} {{ until [ -s n0 ]; do sleep 0.05; done; exit 3; }}; sleep 600; }}"]
    plan = f"bindlaunch.make_plan({target}, nnodes=2, node_rank=sys.argv[1], master_addr='{FIRST}', cpu='off')"
    program = (sys.executable, "-c", f"import bindlaunch, sys; sys.exit(bindlaunch.run({plan}, max_restarts=1))")
    if way == "follow":
        launchers = nodes.numbered(2, "--follow", "--max-restarts", 1, *target)
    else:
        launchers = [nodes.start(node, node, program=program) for node in range(2)]
    assert (statuses(launchers), read("n0"), read("n1")) == ([0, 0], "2\n", "2\n"), launchers[0].said


def test_usr1_and_usr2_reach_every_rank_once_whichever_launchers_get_them(nodes):
    traps = "trap 'echo 1 in $RANK' USR1; trap 'echo 2 in $RANK' USR2"
    launchers = nodes.numbered(3, "--join", "on", *RANK[:2], f"{traps}; {RANK[2]}")
    attempt(0, 3)
    launchers[2].process.send_signal(signal.SIGUSR1)
    for each in launchers:
        each.process.send_signal(signal.SIGUSR2)
    wait_for(lambda: read("out").count("\n") >= 6)
    write("done", "")
    assert statuses(launchers) == [0] * 3
    assert sorted(read("out").splitlines()) == [f"{number} in {rank}" for number in (1, 2) for rank in range(3)]


@pytest.mark.parametrize("fault", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
@pytest.mark.parametrize("node", [pytest.param(0, marks=pytest.mark.long), 1])
def test_a_node_whose_ranks_have_finished_may_leave_while_another_saves(nodes, node, fault):
    launchers = nodes.numbered(2, "--max-restarts", 1, *RANK[:2], f"{RANK[2]}; touch saved.$RANK")
    attempt(0, 2)
    write(f"exit.0.{node}", "0")
    wait_for(lambda: any('"Ended"' in read(path) for path in Path(os.environ["XDG_STATE_HOME"]).glob("*/*")))
    launchers[node].process.send_signal(fault)
    assert launchers[node].status() == (0 if fault == signal.SIGTERM else -9)
    with pytest.raises(subprocess.TimeoutExpired):
        launchers[1 - node].process.wait(0.3)
    write("done", "")
    assert launchers[1 - node].status() == 0 and os.path.exists(f"saved.{1 - node}"), launchers[1 - node].said


@pytest.mark.long
@pytest.mark.parametrize(("node", "down_s"), [(0, 0), (1, 45)])
def test_a_node_whose_link_was_down_comes_back(nodes, node, down_s):
    launchers = nodes.numbered(2, "--max-restarts", 1, *(() if down_s else ("--node-timeout", 2)), *RANK)
    attempt(0, 2)
    nodes.network.link(node, "down")
    time.sleep(down_s)
    launchers[0].says("restart 1 of 1"), launchers[1].says("joins again if it can")
    nodes.network.mend()
    assert attempt(1, 2) == ["n0", "n1"]
    write("done", "")
    assert statuses(launchers) == [0, 0]


@pytest.mark.long
def test_staging_may_take_longer_than_the_node_timeout(nodes):
    """While we hold a lease on the file, to open it blocks, as on a slow file system."""
    handler = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with open(write("data", "1")) as leased:
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        words = ("--join", "on", "--node-timeout", 2, "--rank-dir", "R{rank}", "--stage", "data", "cat", "data")
        launchers = nodes.numbered(2, *words)
        wait_for(lambda: fcntl.fcntl(leased, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
        time.sleep(6)
        assert not os.path.exists("R0/log.txt")
    signal.signal(signal.SIGIO, handler)
    assert (statuses(launchers), read("R0/log.txt"), read("R1/log.txt")) == ([0, 0], "1", "1")


SLOW_DEATH = """
    import os, sys, time
    if os.environ["RANK"] == "0":
        while not os.path.exists("closed"): time.sleep(0.01)
        raise RuntimeError("Connection closed by peer")
    open("closed", "w").close()
    time.sleep(1)
    raise ValueError("bad batch")
"""
SLEEPER = "import os, time; assert os.environ['RANK'] == '0' or time.sleep(1); time.sleep(600)"


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (("--label", sys.executable, "slow.py"), 1, "cause: rank 1 on n1 raised ValueError: bad batch"),
        (("--timeout", 5, "sleep", 600), 124, "reached its --timeout of 5 s"),
        (("--on-failure", "stacks", sys.executable, "-c", SLEEPER), 1, "rank 0 on n0:\n  <module>"),
        (("--on-failure", "wait", "sh", "-c", "[ $RANK = 0 ] || exit 4; sleep 1; touch on"), 4, "rank 1 on n1 exited"),
    ],
    ids=["a slow culprit", "timeout", "stacks", "wait"],
)
def test_supervision_is_the_jobs(nodes, words, status, said):
    write("slow.py", SLOW_DEATH)
    launchers = nodes.numbered(2, "--join", "on", *words)
    assert statuses(launchers) == [status] * 2 and all(said in each.said for each in launchers), launchers[0].said
    assert os.path.exists("on") == ("wait" in words)


def test_a_node_that_cannot_start_its_ranks_ends_the_job_without_a_restart(nodes):
    write("R1", "a file, and no folder")
    launchers = nodes.numbered(2, "--max-restarts", 3, "--rank-dir", "R{rank}", "sleep", 600)
    assert statuses(launchers) == [125, 125] and "cannot create the rank's folder" in launchers[1].said
    assert launchers[0].said.startswith("bindlaunch: node 1 (n1) could not start its ranks: cannot create")


def test_a_rank_tables_numbers_stand_through_a_restart(nodes):
    words = ("--vendor", "none", "--rank-table", saved(table((FIRST, (0,)), ("10.77.0.2", (0,)))), "--max-restarts", 1)
    launchers = [nodes.start(node, *words, *RANK) for node in (1, 0)]
    write("exit.0.1", "3")
    assert attempt(1, 2) == ["n0", "n1"]
    write("done", "")
    assert statuses(launchers) == [0, 0]


def test_why_finds_the_culprit_among_the_records_of_nodes_that_were_not_joined(nodes):
    write("slow.py", SLOW_DEATH)
    assert statuses(nodes.numbered(2, "--log-dir", "logs", sys.executable, "slow.py")) == [1, 1]
    assert "cause: rank 1 on n1 raised ValueError: bad batch" in output(run("why", "logs"))


def test_a_spare_loads_its_warm_parent_while_it_waits(nodes):
    write("site-packages/slow.py", "import os\nopen(f'loaded.{os.uname().nodename}', 'w')")
    script = write("job.py", "import os, time\nwhile not os.path.exists('done'): time.sleep(0.05)")
    words = ("--nnodes", "1:2", *C10D, "--preload", "slow", script)
    launchers = [nodes.start(node, *words, env={"PYTHONPATH": "site-packages"}) for node in range(3)]
    wait_for_files("loaded.*", 3)
    write("done", "")
    assert statuses(launchers) == [0, 0, 0]


def test_a_warm_parent_that_still_loads_when_another_node_fails_serves_the_next_attempt(nodes):
    slow = """
        import os, time
        PID = os.getpid()
        while os.uname().nodename == "n0" and not os.path.exists("go"): time.sleep(0.01)
    """
    write("site-packages/slow.py", slow)
    script = """
        import os, sys, slow
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": sys.exit(3)
        print("cold" if slow.PID == os.getpid() else "warm")
    """
    words = ("--max-restarts", 1, "--preload", "slow", write("train.py", script))
    launchers = nodes.numbered(2, *words, env={"PYTHONPATH": os.path.abspath("site-packages")})
    launchers[0].says("restart 1 of 1")
    write("go", "")
    assert (statuses(launchers), read("out").split()) == ([0, 0], ["warm"] * 2)
