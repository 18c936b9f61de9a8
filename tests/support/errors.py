"""Errors as ranks print them."""

GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
BAD = "ValueError: bad batch"


def traceback(message):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 3, in f', "    f()", *message.split("\n")]
    return [f"[rank7]: {line}" for line in lines]
