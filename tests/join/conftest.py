import contextlib
import shutil
import subprocess

import pytest

from tests.support import nodes as lab
from tests.support.running import TAG, call, output, read, wait_for, write


@pytest.fixture
def nodes(network, jobs):
    network.mend()
    return lab.Nodes(network, jobs)


@pytest.fixture(scope="module")
def servers(network, tmp_path_factory):
    """Each has its own mounts: a home, an /etc/passwd, and on c a folder less. b's login shell is tcsh."""
    folder = tmp_path_factory.mktemp("ssh")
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
