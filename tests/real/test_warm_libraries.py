"""The same programs cold and warm, with real libraries, and on an emulated NUMA machine with Yama."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.cluster import PRIVATE_NETWORK
from tests.support.running import BINDLAUNCH, OTHER_USER, PATIENT, ROOT, call, output, read, write

LONG, TORCH = pytest.mark.long, needs.module("torch")
pytestmark = [needs.namespaces, needs.programs("ip")]


def train(count, *words):
    """Return what is each rank's own, what should be the same cold and warm, and what was said."""
    env = {"XDG_CACHE_HOME": os.path.abspath("cache"), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = call(*PRIVATE_NETWORK, *BINDLAUNCH, "--nproc-per-node", count, *words, env=env, timeout=900)
    output(done)
    own, seen = zip(*(json.loads(read(f"seen.{rank}")) for rank in range(count)))
    for path in Path().glob("seen.*"):
        path.unlink()
    assert [each["is_warm"] for each in own] == ["--warm" in words] * count
    return own, seen, done.stderr


TRAINING = ROOT / "tests/support/seeded_training.py"


@TORCH
def test_ddp_with_data_loaders_has_the_same_losses_and_each_rank_its_own_random_state():
    _, cold, _ = train(2, "--threads", 2, TRAINING, "ddp")
    own, warm, said = train(2, "--threads", 2, "--warm", TRAINING, "ddp")
    assert warm == cold and warm[0]["results"] != warm[1]["results"] and "bindlaunch" not in said
    assert len({*own[0]["draws"], *own[1]["draws"]}) == 6 and "torch._dynamo" in own[0]["preloaded"]


@LONG
@TORCH
def test_a_warm_rank_can_spawn():
    assert train(1, "--warm", TRAINING, "spawn")[1] == train(1, TRAINING, "spawn")[1]


@LONG
@pytest.mark.parametrize(
    ("framework", "shared", "left"),
    [
        pytest.param("transformers", "transformers.trainer", None, marks=needs.module("transformers")),
        pytest.param("lightning", "lightning_utilities", "lightning", marks=needs.module("lightning")),
    ],
)
def test_a_framework_has_the_same_losses_before_and_after_its_imports_are_learned(framework, shared, left):
    _, cold, _ = train(2, TRAINING, framework)
    assert len(cold[0]["results"][0]) > 3 and cold[0]["results"][0][0] != cold[1]["results"][0][0]
    for _ in range(2):
        own, warm, said = train(2, "--warm", "-v", TRAINING, framework)
        assert warm == cold
    assert shared in own[0]["preloaded"], said
    assert not left or (f"{left} is left to the ranks" in said and "RANK, which" in said)


ALLOCATING = """
import mmap, os, re, time, ballast

own = mmap.mmap(-1, 24 << 20, mmap.MAP_PRIVATE)
for place in range(0, len(own), 4096):
    own[place] = 1
(line,) = re.findall(r".* anon=6\\d{3} .*", open("/proc/self/numa_maps").read())
open(f"ready.{os.environ['RANK']}", "w").write(line)
while not os.path.exists("go"):
    time.sleep(0.2)
"""


@LONG
@needs.x86
@needs.programs("qemu-system-x86_64", "busybox", "cpio", "kmod")
def test_what_a_warm_rank_allocates_is_on_its_own_node_and_check_and_why_agree():
    write("train.py", ALLOCATING)
    write("site-packages/ballast.py", "BYTES = b'x' * (90 << 20)")
    launch = f"{OTHER_USER} {shlex.quote(sys.executable)} -c {shlex.quote(PATIENT)}"
    script = f"""
        echo 1 >/proc/sys/kernel/yama/ptrace_scope; here=$PWD; cp -r train.py site-packages /tmp; cd /tmp
        export PYTHONPATH=/tmp/site-packages
        {launch} --vendor none --nproc-per-node 4 --warm --max-restarts 1 train.py & job=$!
        until [ $(ls | grep -c ^ready) = 4 ]; do kill -0 $job; sleep 3; done
        {launch} check --format json $job >"$here/check" || true
        py-spy dump --nonblocking --pid $(pgrep -n -f 'u train.py')  # as root, which fills the guest's slow file cache
        {launch} why --format json >"$here/why"
        cp ready.* "$here"; touch go; wait $job
    """
    output(call(ROOT / "tests/lab/numa-guest", "sh", "-ec", script, timeout=600, env={"NUMA_GUEST_TIMEOUT": "550"}))
    for node in range(4):
        line = read(f"ready.{node}")
        assert f" prefer:{node} " in line and re.findall(r" N(\d)=", line) == [str(node)]
    audit, account = json.loads(read("check")), json.loads(read("why"))
    assert len(audit["ranks"]) == 4 and audit["findings"] == []
    assert audit["ranks"][3]["memory_bytes_by_node"]["0"] > 90 << 20  # which it has inherited, and is not blamed for
    assert sorted(rank for group in account["groups"] if "train.py" in str(group) for rank in group["ranks"]) == [
        0,
        1,
        2,
        3,
    ]
