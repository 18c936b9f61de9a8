"""Scripts that mix imports with settings, seeds and variables give the same results warm as cold.

`torch` is a small stand-in here, so that many scripts can be tried. tests/real/test_warm_libraries.py has the real one.
"""

import random
import sysconfig

import pytest

from tests.support import needs
from tests.support.running import call, output, read, write
from tests.support.warm import EFFECT, compare, install

# What each library does when it is imported, and what the parent says of it. Those in OWN make a value of their own.
LIBRARIES = {
    "plain": ("import collections, re; VALUE = collections.namedtuple('T', 'a')(re.sub('a', 'b', 'a'))", ""),
    "loud": ("import atexit; VALUE = print('a banner'); atexit.register(print, 'goodbye')", ""),
    "homed": ("VALUE = os.environ.get('SETTING')", ""),
    "setter": ("VALUE = os.environ['SETTING'] = 'by a library'", ""),
    "filtering": ("import warnings; VALUE = warnings.simplefilter('ignore')", ""),
    "ranked": ("VALUE = os.getenv('OWN')", "uses OWN"),
    "overruling": ("VALUE = os.environ['OWN'] = 'same'", "uses OWN"),
    "copier": ("VALUE = dict(os.environ)['RANK']", "reads all variables"),
    "parser": ("VALUE = sys.argv[1:]", "reads sys.argv"),
    "nosy": ("import __main__; VALUE = getattr(__main__, '__file__', None)", "reads __main__.__file__"),
    "drawing": ("import random; VALUE = random.random() * 0", "calls _random.random"),
    "seeding": ("import random; VALUE = random.seed(5)", "calls _random.seed"),
    "generator": ("import random; VALUE = random.Random().random()", "calls _random.seed"),
    "unique": ("import uuid; VALUE = uuid.uuid4().hex", "calls posix.urandom"),
    "located": ("VALUE = os.getcwd()", "calls posix.getcwd"),
    "simlib": ("VALUE = None\nif 'torch' in sys.modules: raise ImportError('import me before torch')", ""),
    "patcher": ("import torch; VALUE, torch.device = None, lambda: 'npu'", "imports torch"),
    "binder": ("from torch import device; VALUE = device()", "imports torch"),
}
OWN = ("generator", "unique")
TORCH = """
import os, random, sys, types, warnings
default_generator = types.SimpleNamespace(seed=lambda: None, get_state=lambda: memoryview(b""))
Tensor, nn, _C, REGISTRY = type("Tensor", (), {}), types.SimpleNamespace(Module=type("Module", (), {})), None, {}
VALUE = [os.getenv("OMP_NUM_THREADS"), os.getenv("SETTING")]
def device(): return "cuda"
from . import library
"""
COMPILER = """
import os, random, torch
assert torch.REGISTRY.setdefault("compiler", rng := random.Random()) is rng, "registered twice"
VALUE = [os.getenv("SETTING"), torch.device(), os.getcwd()]
os.environ["CACHE"] = "set by the compiler"
"""
STATEMENTS = [
    EFFECT,
    "print('hello')",
    "random.seed(0)",
    "drawn += [random.random()]",
    "seen += [os.getenv('SETTING'), os.getenv('CACHE'), 'torch._dynamo' in sys.modules]",
    "os.environ['SETTING'] = 'by the script'",
    "os.environ['SETTING'] = os.environ['RANK']",
    "os.environ['OMP_NUM_THREADS'] = '3'",
    "os.environ['UNREAD'] = 'harmless'",
    "class Settings: os.environ['SETTING'] = 'by a class'",
    "def outer():\n  def inner(): os.environ.update(SETTING='by a function')\n  inner()\nouter()",
    "if len(sys.argv) > 1: import settings",
    "exec('os.envi' + 'ron.update(SETTING=\"by exec\")')",
    "sys.path.insert(0, 'forks')",
    "os.chdir('/')",
    "warnings.simplefilter('error')",
    "warnings.warn('old')",
    *["import torch\nseen += [torch.VALUE]"] * 6,
    *["import torch._dynamo\nseen += [torch._dynamo.VALUE]; drawn += [torch._dynamo.rng.random()]"] * 4,
]


@pytest.fixture(autouse=True)
def _libraries():
    for name, (text, _) in LIBRARIES.items():
        install(name, text)
    write("site-packages/torch/__init__.py", TORCH)
    write("site-packages/torch/library.py", "class Library: pass")
    write("site-packages/torch/_dynamo.py", COMPILER)
    write("forks/homed.py", "VALUE = 'my fork'")
    write("settings.py", "import os; os.environ['SETTING'] = 'by a module'")


def use(name):
    return f"import {name}\n{'drawn' if name in OWN else 'seen'} += [{name}.VALUE]"


def generated(seed):
    choose = random.Random(seed)
    imports = choose.sample([*LIBRARIES, *["torch"] * 12], choose.randrange(4))
    statements = choose.choices([*STATEMENTS, *map(use, LIBRARIES)], k=choose.randrange(2, 9))
    preload = choose.choice(["", "", ",".join(choose.sample(sorted({*LIBRARIES}), 3))])
    return [f"import {name}" for name in imports], [*statements, *map(use, imports)], preload


@pytest.mark.parametrize("seed", range(8))
def test_a_generated_script(seed):
    compare(*generated(seed))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(8, 200))
def test_more_generated_scripts_and_their_second_runs(seed):
    compare(*generated(seed), warm_runs=2)


def test_a_library_whose_import_could_come_out_otherwise_is_left_to_the_ranks():
    unsafe = {name: reason for name, (_, reason) in LIBRARIES.items() if reason}
    statements = ["random.seed(0)", *map(use, [*unsafe, "plain"]), "seen += [random.random()]"]
    status, is_warm, said = compare([], statements, ",".join(["plain", "loud", *unsafe]), ("--rank-dir", "r{rank}"))
    assert status == 0 and is_warm and "of loud, plain\n" in said
    assert [name for name, reason in unsafe.items() if f" {name} is left to the ranks: it {reason}" not in said] == []


def test_a_preloaded_library_neither_patches_torch_early_nor_sees_it():
    statements = ["seen += [torch.device()]", use("patcher"), use("binder")]
    said = compare(["import simlib, torch"], statements, "patcher,binder,simlib").said
    assert "it patches torch.device" in said and "it looks at sys.modules" in said and "of binder, torch" in said


@pytest.mark.parametrize("text", ["os.getpid()", "__import__('time').time()", "os.stat('/')", "sys._getframe(1)"])
def test_one_that_nobody_asked_for_may_only_compute(text):
    install("curious", text)
    assert "curious is left to the ranks: it calls" in compare(["import curious"], []).said


@pytest.mark.parametrize(
    ("imports", "statements", "is_warm", "said"),
    [
        (["import simlib, parser, torch"], [EFFECT], True, "of simlib, torch"),
        (["os.environ['UNREAD'] = '1'", "import torch"], [], True, "of torch"),
        (["import loud, parser, setter, torch"], [EFFECT], False, "cold, since SETTING is changed before torch"),
        (["os.environ['OMP_NUM_THREADS'] = '3'"], [], False, "cold, since OMP_NUM_THREADS is changed before torch"),
        ([EFFECT], [], True, "torch is left to the ranks: line 2 of"),
        (["import torch"], [EFFECT, "import settings"], True, "of torch"),
        (["import torch"], [EFFECT, "import patcher"], True, "of torch"),
    ],
)
def test_torch_and_its_compiler_stand_in_only_for_the_same_import(imports, statements, is_warm, said):
    done = compare(imports, [*statements, use("torch"), STATEMENTS[-1]])
    assert (done.status, done.is_warm) == (0, is_warm) and said in done.said


NATIVE = """
#include <Python.h>
#include <fstream>
static const char *rank = getenv("RANK");
static std::string at_load = rank ? rank : "";
static std::ofstream file;
static PyObject *note(PyObject *, PyObject *) {
    file.open(std::string(getenv("RESULTS")) + "/native." + getenv("RANK"));
    file << at_load;
    Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"note", note, METH_NOARGS, 0}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", 0, -1, methods};
PyMODINIT_FUNC PyInit_native() { return PyModule_Create(&module); }
"""


@needs.programs("g++")
def test_machine_code_reads_its_own_ranks_variables_and_its_destructors_run():
    headers = f"-I{sysconfig.get_path('include')}"
    output(call("g++", "-shared", "-fPIC", headers, write("native.cc", NATIVE), "-o", "site-packages/native.so"))
    status, is_warm, said = compare(["import torch, native"], ["native.note()"], "native")
    assert (status, is_warm, read("results/native.1")) == (0, True, "1") and "machine code of native" in said
    assert "cold, since the machine code of native is loaded before torch" in compare(["import native, torch"], []).said
