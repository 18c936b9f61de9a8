"""Nodes n0, n1, ... on one machine: each has a name and a network of its own, and a link that can be cut."""

import contextlib
import re
import shutil
import subprocess

import psutil

from tests.support.running import BINDLAUNCH, PATIENCE_S, TAG, call, output, read, wait_for, wait_for_files, write

FIRST = "10.77.0.1"
DESK = 3  # the node on which the user of --hosts types
STATIC = ("--master-addr", FIRST)
C10D = ("--rdzv-backend", "c10d", "--rdzv-endpoint", f"{FIRST}:29400")
# Each rank leaves its place in a file, and goes on until a file tells it to exit.
RANK = (
    "sh",
    "-c",
    """at=$TORCHELASTIC_RESTART_COUNT.$RANK
    echo $(hostname) $WORLD_SIZE $MASTER_ADDR $MASTER_PORT > new.$at; mv new.$at up.$at
    until [ -s exit.$at -o -e done ]; do sleep 0.05; done; [ -e done ] || exit $(cat exit.$at)""",
)


def attempt(number, size):
    """Return the hosts of its ranks, once all are up and agree."""
    wait_for_files(f"up.{number}.*", size)
    hosts, *rest = zip(*(read(f"up.{number}.{rank}").split() for rank in range(size)))
    assert [len(set(each)) for each in rest] == [1, 1, 1] and rest[0][0] == str(size)
    return list(hosts)


@contextlib.contextmanager
def _running(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **options) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def _namespace(name):
    script = f"hostname {name} && ip link set lo up && echo up && exec cat"
    return _running("unshare", "--net", "--uts", "sh", "-c", script, stdin=subprocess.PIPE)


class Network:
    def __init__(self, stack, count):
        self._switch = stack.enter_context(_namespace("switch")).pid
        self._nodes = [stack.enter_context(_namespace(f"n{number}")).pid for number in range(count)]
        self._ip(self._switch, "link add name bridge0 type bridge", "link set bridge0 up")
        for number, pid in enumerate(self._nodes):
            cable = f"link add name port{number} type veth peer name eth0 netns {pid}"
            self._ip(self._switch, cable, f"link set port{number} master bridge0 up")
            addresses = (f"10.77.0.{number + 1}/24 dev eth0", f"fd77::{number + 1}/64 dev eth0 nodad")
            self._ip(pid, *(f"address add {each}" for each in addresses), "link set eth0 up")

    def on(self, number):
        return ("nsenter", "--net", "--uts", "--target", self._nodes[number])

    def link(self, number, state):
        """Packets are dropped in silence, as when a switch fails."""
        self._ip(self._switch, f"link set port{number} {'master bridge0' if state == 'up' else 'nomaster'}")

    def mend(self):
        for number in range(len(self._nodes)):
            self.link(number, "up")

    def _ip(self, pid, *commands):
        output(call("nsenter", "--net", "--target", pid, "ip", "-batch", "-", input="\n".join(commands)))


@contextlib.contextmanager
def network(count):
    with contextlib.ExitStack() as stack:
        yield Network(stack, count)


@contextlib.contextmanager
def ssh_servers(network, folder):
    """On n0 to n2, known as a, b and c. Each has a home and an /etc/passwd, c a folder less, and b has tcsh."""
    (folder / "not on c").mkdir()
    for name in ("host", "user"):
        output(call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name))
    settings = f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPidFile none\n"
    write(folder / "sshd_config", f"{settings}AcceptEnv {TAG}\nPermitRootLogin yes\nLogLevel VERBOSE\n")
    aliases = "".join(f"Host {name}\nHostName 10.77.0.{node + 1}\n" for node, name in enumerate("abc"))
    write(
        folder / "config",
        f"{aliases}Host locked\nHostName 10.77.0.2\nPubkeyAuthentication no\nHost closed\nHostName 10.77.0.2\nPort 23\n"
        f"Host *\nIdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\nStrictHostKeyChecking accept-new\n"
        f"SendEnv {TAG}\nLogLevel ERROR\nKexAlgorithms curve25519-sha256\n",
    )
    sshd = shutil.which("sshd", path="/usr/sbin:/sbin")
    with contextlib.ExitStack() as stack:
        for node, shell in enumerate(("/bin/bash", shutil.which("tcsh"), "/bin/sh")):
            home, log = folder / f"home{node}", folder / f"log{node}"
            write(home / ".bashrc", "printf 'Welcome'")
            users = write(home / "passwd", f"root:*:0:0::{home}:{shell}\nsshd:*:101:65534::/run/sshd:/bin/false\n")
            hidden = f"mount -t tmpfs none '{folder}/not on c'" if node == 2 else "true"
            script = f"mount -t tmpfs none /run; mkdir /run/sshd; mount --bind {users} /etc/passwd; {hidden}"
            command = ("unshare", "--mount", "sh", "-ec", f"{script}; exec {sshd} -D -f {folder}/sshd_config -E {log}")
            server = stack.enter_context(subprocess.Popen(list(map(str, (*network.on(node), *command)))))
            stack.callback(server.kill)
            wait_for(lambda: "Server listening" in read(log))  # noqa: B023
        yield folder


class Launcher:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def said(self):
        return read(self._log)

    @property
    def cause(self):
        return re.findall(r"(?:cause|suspect): .*|node \d \(n\d\) was .*", self.said)

    def says(self, text):
        wait_for(lambda: text in self.said or self.process.poll() is not None)
        assert text in self.said, self.said

    def everyone(self):
        top = psutil.Process(self.process.pid)
        return [top, *top.children(recursive=True)]

    def status(self):
        return self.process.wait(3 * PATIENCE_S)


class Nodes:
    """Starts launchers there."""

    def __init__(self, network, jobs):
        self.network, self._jobs, self._count = network, jobs, 0

    def start(self, number, *arguments, env=None, before=(), program=(*BINDLAUNCH, "--cpu", "off")):
        self._count += 1
        env = {"GLOO_SOCKET_IFNAME": "eth0", **(env or {})}
        with open(log := f"said.{self._count}", "wb") as stderr:
            command = (*self.network.on(number), *before, *program, *arguments)
            return Launcher(self._jobs.popen(*command, env=env, stderr=stderr), log)

    def numbered(self, count, *arguments, **options):
        words = ("--nnodes", count, *STATIC)
        return [self.start(node, *words, "--node-rank", node, *arguments, **options) for node in range(count)]


def statuses(launchers):
    return [launcher.status() for launcher in launchers]
