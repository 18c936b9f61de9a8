"""A stand-in for the ranks' Python, which has the real helper forked from one process that has imported torch.

`serve SOCKET` is that process. With a script as its argument, this hands over its streams and namespaces, and waits.
"""

import ctypes
import os
import runpy
import signal
import socket
import sys


def serve(path):
    import torch.distributed  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen(16)
        print("ready", flush=True)
        while True:
            asker, _ = server.accept()
            script, descriptors, _, _ = socket.recv_fds(asker, 4096, 3)
            if os.fork() == 0:
                channel, *namespaces = descriptors
                os.dup2(channel, 0)
                os.dup2(channel, 1)
                assert not any(ctypes.CDLL(None).setns(namespace, 0) for namespace in namespaces)
                runpy.run_path(script.decode(), run_name="__main__")
            asker.close()
            for descriptor in descriptors:
                os.close(descriptor)


def ask(script):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ["PRELOADED"])
        namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in ("net", "uts")]
        socket.send_fds(server, [script.encode()], [0, *namespaces])
        os.close(0)
        os.close(1)
        server.recv(1)


if sys.argv[1] == "serve":
    serve(sys.argv[2])
elif sys.argv[1] != "-c":
    ask(sys.argv[1])
