"""The same programs cold and warm, with real libraries, and on an emulated NUMA machine with Yama."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from bindlaunch.launch.warm.parent.protocol import READ_AT_LOAD, READ_AT_START
from tests.support import needs
from tests.support.cluster import PRIVATE_NETWORK
from tests.support.running import BINDLAUNCH, OTHER_USER, PATIENT, ROOT, call, output, read, write
from tests.support.warm import EFFECT, compare

LONG, TORCH = pytest.mark.long, needs.module("torch")
PYTHON = [os.environ.get("TORCH_PYTHON", sys.executable)]  # to try another release of PyTorch
pytestmark = [needs.namespaces, needs.programs("ip")]


def train(count, *words):
    """Return what is each rank's own, what should be the same cold and warm, and what was said."""
    env = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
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
    assert len({*own[0]["draws"], *own[1]["draws"]}) == 6


@LONG
@TORCH
def test_a_warm_rank_can_spawn():
    assert train(1, "--warm", TRAINING, "spawn")[1] == train(1, TRAINING, "spawn")[1]


@LONG
@needs.module("lightning")
@needs.module("transformers")
@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_a_framework_has_the_same_losses_in_the_first_and_the_second_warm_run(name):
    _, cold, _ = train(2, TRAINING, name)
    assert len(cold[0]["results"][0]) > 3 and cold[0]["results"][0][0] != cold[1]["results"][0][0]
    for _ in range(2):
        _, warm, said = train(2, "--warm", TRAINING, name)
        assert warm == cold and "bindlaunch: " not in said


# It uses the compiler, and notes what that has taken from its surroundings.
COMPILE = """
optimizer = torch.optim.SGD([torch.ones(1)])
import sympy, tempfile
from torch._dynamo import config, trace_rules
drawn += [random.random(), torch.rand(1).item(), sympy.core.random.random(), sympy.Dummy().dummy_index]
seen += [config.verbose, config.debug_dir_root, os.getenv("TORCHINDUCTOR_CACHE_DIR"), tempfile.gettempdir()]
seen += [torch.get_num_threads(), torch.cuda.is_available in trace_rules.get_torch_obj_rule_map()]
seen += [torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(torch.ones(3)).item()]
seen += [[name for name in sorted(sys.modules) if name.startswith(("torch", "sympy", "triton"))]]
"""
BETWEEN = {
    "nothing": "",
    "a variable": "os.environ['TORCHDYNAMO_VERBOSE'] = '1'",
    "a seed": "random.seed(0); torch.manual_seed(0); torch.set_default_dtype(torch.float64)",
    "a patch": "torch.cuda.is_available = lambda: False",
    "a folder": "os.chdir(os.environ['RESULTS'])",
    "a temporary folder": "os.environ['TMPDIR'] = os.path.abspath('.')",
    "a part of it": "import torch.distributed.tensor, sympy; os.environ['TORCHINDUCTOR_CACHE_DIR'] = os.getcwd()",
    "an operator": "torch.ops.aten.add.Tensor(torch.ones(1), 1); torch.ops.aten.sin.default",
}


@TORCH
@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name == "a variable" else LONG) for name in BETWEEN])
def test_what_happens_between_the_imports_of_torch_and_of_its_compiler_counts(name):
    statements = [EFFECT, "seen += ['torch._dynamo' in sys.modules]", BETWEEN[name], COMPILE]
    status, is_warm, said = compare(["import torch"], statements, python=PYTHON)
    assert status == 0 and is_warm and "sympy, torch" in said


@TORCH
def test_a_rank_that_changes_nothing_has_the_compiler_from_the_parent():
    write("tree.py", "")  # the compiler asks whether there is such a module
    noting = "sys.addaudithook(lambda event, details: event == 'import' and asked.append(details[0]))"
    write("train.py", f"import sys, torch\nasked = []\n{noting}\ntorch.optim.SGD([torch.ones(1)])\nprint(*asked)")
    asked = output(call(*BINDLAUNCH, "--warm", *PYTHON, "train.py")).split()
    assert "torch._dynamo" in asked and "torch._dynamo.config" not in asked


@LONG
@TORCH
@pytest.mark.parametrize(
    "setting",
    [
        "os.environ['OMP_NUM_THREADS'] = '2'",
        "class Settings: os.environ['PYTORCH_JIT'] = '0'",
        "def outer():\n  def inner(): os.environ['OMP_NUM_THREADS'] = '2'\n  inner()\nouter()",
        "warnings.simplefilter('error'); import numpy",
    ],
)
def test_what_comes_before_torch_counts(setting):
    noting = "seen += [torch.get_num_threads(), bool(torch.jit._state._enabled), warnings.filters]"
    assert compare([setting, "import numpy, torch"], [noting, "drawn += [numpy.random.rand()]"]).status == 0


@LONG
@needs.module("lightning")
@needs.module("transformers")
def test_a_seed_before_the_frameworks_are_imported():
    imports = "import lightning, accelerate, huggingface_hub\nfrom transformers import Trainer"
    noting = "seen += [random.random(), huggingface_hub.constants.HF_HOME]"
    settings = "random.seed(0); os.environ['HF_HOME'] = os.path.abspath('hub')"
    assert compare(["import torch"], [settings, imports, noting], warm_runs=2)[:2] == (0, True)


MINDSPORE = ROOT / ".venv/mindspore/bin/python"


@LONG
@needs.programs(str(MINDSPORE))
@pytest.mark.parametrize("preload", ["", "numpy,mindspore"])
def test_each_rank_of_mindspore_has_its_own_device(preload):
    statements = [
        "mindspore.set_seed(0); layer = mindspore.nn.Dense(2, 2)",
        "seen += [mindspore.get_context('device_id'), layer(mindspore.Tensor(numpy.ones((1, 2), 'f'))).tolist()]",
    ]
    options = "--env", "DEVICE_ID={rank}"
    assert compare(["import numpy, mindspore"], statements, preload, options, [MINDSPORE], 2)[:2] == (0, True)
    assert [json.loads(read(f"results/seen.{rank}"))[0][0] for rank in range(2)] == [0, 1]


GETENV = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
char *getenv(const char *name) {
    dprintf(2, "getenv %s\\n", name);
    return ((char *(*)(const char *))dlsym(RTLD_NEXT, "getenv"))(name);
}
"""
# OpenACC, profilers and tools that PyTorch does not use, and what is the same for all ranks of a job.
IRRELEVANT = r"ACC_.*|INTEL_LIBITT.*|AS_SECURE.*|CASK_.*|NV_NVVM.*|CUDA_\d.*|OPENSSL_.*|__PYVENV.*|bar|PATH|O?MPI_.*"


@LONG
@TORCH
@needs.programs("gcc")
def test_all_variables_that_the_known_machine_code_reads_are_known():
    output(call("gcc", "-shared", "-fPIC", write("getenv.c", GETENV), "-o", "getenv.so"))
    done = call(*PYTHON, "-c", "import torch._dynamo", env={"LD_PRELOAD": os.path.abspath("getenv.so")})
    names = set(re.findall(r"getenv (\w+)", done.stderr))
    known = "|".join([READ_AT_START.pattern, READ_AT_LOAD.pattern, IRRELEVANT])
    assert "OMP_NUM_THREADS" in names and [name for name in names if not re.fullmatch(known, name)] == []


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
