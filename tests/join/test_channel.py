"""Who may join a job, and what the others can do to it."""

import multiprocessing
import os
import random
import re
import socket
import sys
import typing
from collections.abc import Mapping
from pathlib import Path

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from bindlaunch.job import events
from bindlaunch.job.codec import encode
from bindlaunch.job.spec import Joining
from bindlaunch.launch.channel import MOST_MESSAGE_BYTES
from bindlaunch.launch.keys import job_keys, key_file
from bindlaunch.system.network import claim_port
from tests.support import needs
from tests.support.nodes import C10D, FIRST, RANK, STATIC, Launcher, attempt, statuses
from tests.support.peers import Peers
from tests.support.replay import Cluster
from tests.support.running import OTHER_USER, call, output, read, wait_for, write

pytestmark = [needs.namespaces, needs.programs("ip", "nsenter")]
KEY = "a key for this test alone"
SCANNER = """
    import os, socket, sys
    greeting = b"\\xff" + bytes(8) + b"\\x7f\\x03\\x01"
    curve, idle = (greeting + b"CURVE").ljust(64, b"\\0"), []
    openings = [b"", b"GET / HTTP/1.0\\r\\n", b"\\x01\\x00", greeting, (greeting + b"NULL").ljust(64, b"\\0"), curve]
    openings += [curve + b"\\x06" + (1 << 40).to_bytes(8, "big"), curve + b"\\x04\\xc8\\x05HELLO\\x01\\x00"]
    for count in range(800):
        connection = socket.create_connection((sys.argv[1], 29500))
        try: connection.sendall(openings[count % 8] + os.urandom(count % 3 * 5000))
        except OSError: pass
        idle.append(connection) if count % 5 == 0 else connection.close()
    print("done", flush=True)
    sys.stdin.read()
"""


def finish(launchers):
    write("done", "")
    assert (statuses(launchers), [each.said for each in launchers]) == ([0] * len(launchers), [""] * len(launchers))
    assert not list(Path().glob("up.1.*"))


@pytest.mark.parametrize("other", ["user", pytest.param("target", marks=pytest.mark.long), "arguments"])
def test_a_second_job_on_the_port_is_told_so_and_the_first_is_untouched(nodes, other):
    words = ("--nnodes", 2, *STATIC, "--max-restarts", 1)
    first = nodes.numbered(2, *words, *RANK)
    attempt(0, 2)
    target = {"user": RANK, "target": ("touch", "ran"), "arguments": (*RANK, "--lr", 2)}[other]
    user = {"before": OTHER_USER.split(), "env": {"XDG_CONFIG_HOME": os.path.abspath("own")}} if other == "user" else {}
    second = nodes.numbered(2, *words, *target, **user)
    assert statuses(second) == [125, 125] and not os.path.exists("ran")
    assert all(re.search("is taken by another job.* another port", each.said) for each in second), second[0].said
    finish(first)


def test_nodes_with_different_keys_both_give_the_line_that_mends_it(nodes):
    """That they run in pods changes nothing, where no platform has made those one job."""
    homes = [os.path.abspath(f"home{node}") for node in range(2)]

    def start(node):
        words = ("--nnodes", 2, *STATIC, "--join", "on", "--node-rank", node, *RANK)
        return nodes.start(
            node, *words, env={"HOME": homes[node], "XDG_CONFIG_HOME": "", "KUBERNETES_SERVICE_HOST": "x"}
        )

    first, second = start(0), start(1)
    assert second.status() == 125 and f"`scp -p {FIRST}:.config/bindlaunch/key {homes[1]}/.config/" in second.said
    first.says(f"`scp -p {homes[0]}/.config/bindlaunch/key NODE:.config/bindlaunch/key`")
    output(call("cp", *(f"{home}/.config/bindlaunch/key" for home in homes)))
    write("done", "")
    assert statuses([first, start(1)]) == [0, 0]


def _key_of_a_node(barrier, results):
    barrier.wait()
    results.put(job_keys(Joining("", 0, "job", None, 0)))


@pytest.mark.filterwarnings("ignore:.* is multi-threaded")
def test_a_hundred_nodes_that_make_the_key_file_at_once_agree():
    forks = multiprocessing.get_context("fork")
    barrier, results = forks.Barrier(100), forks.SimpleQueue()
    makers = [forks.Process(target=_key_of_a_node, args=(barrier, results)) for _ in range(100)]
    for maker in makers:
        maker.start()
    for maker in makers:
        maker.join()
    assert [maker.exitcode for maker in makers] == [0] * 100 and len({results.get() for _ in makers}) == 1
    assert os.listdir(os.path.dirname(key_file())) == ["key"] and os.stat(key_file()).st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "told",
    [
        lambda node: {
            "KUBERNETES_SERVICE_HOST": "x",
            "PET_NNODES": "2",
            "PET_NODE_RANK": node,
            "PET_MASTER_ADDR": FIRST,
        },
        lambda node: {"SM_HOSTS": f'["{FIRST}", "n1"]', "SM_CURRENT_HOST": (FIRST, "n1")[int(node)]},
    ],
    ids=["Kubeflow", "SageMaker"],
)
def test_pods_that_share_no_home_join_with_nothing_typed(nodes, told):
    homes = ({"XDG_CONFIG_HOME": f"/proc/none{node}"} for node in range(2))
    launchers = [
        nodes.start(node, "--max-restarts", 1, *RANK, env={**told(str(node)), **home})
        for node, home in enumerate(homes)
    ]
    assert attempt(0, 2) == ["n0", "n1"]
    write("done", "")
    assert statuses(launchers) == [0, 0]


def test_the_key_is_in_no_argument_file_or_environment_of_a_rank(nodes):
    code = "env; cat /proc/$$/environ /proc/$PPID/cmdline; exit 1"
    words = ("--join", "on", "--verbose", "--log-dir", "logs", "--rank-dir", "R{rank}", "sh", "-c", code)
    assert statuses(nodes.numbered(2, *words, env={"BINDLAUNCH_KEY": KEY})) == [1, 1]
    files = [path for top in (".", os.environ["XDG_STATE_HOME"]) for path in Path(top).rglob("*") if path.is_file()]
    assert {".journal", ".json", ".txt"} <= {path.suffix for path in files} and "WORLD_SIZE=2" in read("R0/log.txt")
    assert [path for path in files if KEY in read(path)] == []


def test_a_scanner_and_a_flood_of_rubbish_do_not_disturb_a_job(nodes, jobs):
    launchers = nodes.numbered(2, "--max-restarts", 1, *RANK)
    attempt(0, 2)
    command = (*nodes.network.on(2), sys.executable, write("scanner.py", SCANNER), FIRST)
    scanner = jobs.popen(*command, stdin=-1, stdout=-1)
    assert scanner.stdout.readline() == b"done\n"
    finish(launchers)
    scanner.stdin.close()


class OnLoopback:
    """A real first node, to which the test itself connects."""

    def __init__(self, jobs, nnodes, *words):
        self.port, env = claim_port(), {"BINDLAUNCH_KEY": KEY}
        place = ("--nnodes", nnodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{self.port}")
        self.launcher = Launcher(jobs.start(*place, "--rdzv-id", "job", "--cpu", "off", *words, env=env), "err")

    def peers(self, **options):
        return Peers(f"127.0.0.1:{self.port}", KEY, "id job", **options)


def next_event(peers, *kinds):
    return next(each for each in iter(lambda: recv_monitor_message(peers.monitor)["event"], None) if each in kinds)


def test_only_the_jobs_own_client_key_is_admitted_and_only_messages_of_a_bounded_size(jobs):
    job = OnLoopback(jobs, 2, *RANK)
    offer = events.Offer(events.Terms(2, 2, is_numbered=False), "stranger")
    with job.peers(has_client_key=False) as stranger:
        stranger.send(lambda _: offer)
        answers = (zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_HANDSHAKE_FAILED_AUTH)
        assert next_event(stranger, *answers) == zmq.EVENT_HANDSHAKE_FAILED_AUTH
    with job.peers() as large:
        large.send(lambda _: offer._replace(host="x" * MOST_MESSAGE_BYTES))
        assert next_event(large, *answers) == zmq.EVENT_HANDSHAKE_SUCCEEDED and next_event(
            large, zmq.EVENT_DISCONNECTED
        )
    assert not list(Path().glob("up.*"))
    with job.peers() as node:
        node.send(lambda _: offer._replace(host="node"))
        assert node.expect(events.Start)[0].world_size == 2
    assert job.launcher.status() == 125 and "node 1 (node) was lost" in job.launcher.said


TEXTS = [
    "",
    "n0",
    "0",
    "\0",
    "\udc80",
    "\ud800",
    "a\nb",
    "{x}%s",
    "é" * 300,
    "ValueError: x",
    "f (a.py:1)",
    "disk-full",
]
NUMBERS = [0, 0, 1, 1, 2, 3, 9, 10, -1, 137, 256, 70_000, 2**62, -(2**62)]


def any_value(kind, pick):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is typing.Any:
        return any_value(pick.choice((int, str, list[int], dict[str, int], list[tuple[int, dict[str, str]]])), pick)
    if origin is typing.Literal:
        return pick.choice(arguments)
    if origin is typing.Union:
        return any_value(pick.choice(arguments), pick)
    if origin in (Mapping, dict):
        return dict(any_value(tuple[arguments], pick) for _ in range(pick.randrange(3)))
    if origin is tuple and arguments[-1] is not ...:
        return [any_value(each, pick) for each in arguments]
    if origin:
        return [any_value(arguments[0], pick) for _ in range(pick.randrange(4))]
    if hasattr(kind, "_fields"):
        hints = typing.get_type_hints(kind).items()
        chosen = [(name, hint) for name, hint in hints if name not in kind._field_defaults or pick.random() < 0.6]
        return kind(**{name: any_value(hint, pick) for name, hint in chosen})
    return pick.choice({str: TEXTS, int: NUMBERS, float: [*NUMBERS, 0.5, 1.7e9], bool: [False, True]}.get(kind, [None]))


def any_message(pick, terms):
    event = any_value(events.NodeEvent if pick.random() < 0.8 else events.Offer, pick)
    data = encode(event._replace(terms=terms) if isinstance(event, events.Offer) else event)
    if pick.random() < 0.9:
        return [data]
    at, odd = (
        pick.randrange(len(data)),
        [b"", b"[" * 100_000, b"NaN", b"1e999", b"9" * 5000, b"null", pick.randbytes(9)],
    )
    return [b""] * pick.randrange(2) + [data[:at] * pick.randrange(2) + pick.choice(odd) + data[at + 1 :]]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 40))])
def test_no_message_from_a_client_with_the_key_crashes_the_supervisor(jobs, seed):
    """It may end the job, as any node may."""
    pick, terms = random.Random(seed), events.Terms(1, 3, 1000, is_numbered=False)
    watching = ("--hang-timeout", 600, "--on-failure", pick.choice(("stop", "stacks")), "--log-dir", "logs")
    words = ("--max-restarts", 1000, "--rdzv-conf", "last_call_timeout=0", "--grace", 0, *watching, "sleep", 600)
    job = OnLoopback(jobs, "1:3", *words)
    wait_for(lambda: list(Path().glob("logs/*/attempt_0")))
    for _ in range(12):
        with job.peers(count=2) as peers:
            peers.send(lambda place: events.Offer(terms, f"peer{place}"))
            for _ in range(60 * (job.launcher.process.poll() is None)):
                pick.choice(peers.sockets).send_multipart(any_message(pick, terms))
                peers.monitor.poll(1, 0)
    job.launcher.process.terminate()
    job.launcher.status()
    assert "Traceback" not in job.launcher.said, job.launcher.said
    (journal,) = Path(os.environ["XDG_STATE_HOME"]).glob("*/*.journal")
    assert "peer1" in read(journal) and '"JobEnded"' in read(journal)


@pytest.mark.parametrize("rounds", [20, pytest.param(1000, marks=pytest.mark.long)])
def test_no_order_of_events_breaks_the_coordinator(rounds):
    for seed in range(rounds):
        pick = random.Random(seed)
        rules = {"on_failure": pick.choice(("stop", "stacks", "wait")), "hang_s": pick.choice((None, 5))}
        job = Cluster("abc", pick.choice((1, 3)), 3, 5, pick.random() < 0.5, pick.choice((None, 3)), **rules)
        for _ in range(40):
            host, event = pick.choice("bcd"), any_value(typing.Union[events.NodeEvent, events.Lost], pick)
            job.send(host, event._replace(terms=job.terms) if isinstance(event, events.Offer) else event)
            if pick.random() < 0.2:
                job.wait(pick.choice((0.2, 30))), job.run("a"), job.end("a"), job.offer("abc")
        job.send("a", events.Lost())
        assert job.coordinator.end, seed


@pytest.mark.long
def test_a_port_that_another_program_holds_is_named(jobs):
    with socket.create_server(("127.0.0.1", 0)) as other:
        words = ("--nnodes", 2, *C10D[:3], f"127.0.0.1:{other.getsockname()[1]}", "true")
        assert jobs.run(*words) == 125 and "is in use by another program" in read("err")
