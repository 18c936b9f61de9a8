"""Whatever a script or Python's command line holds, it is read rightly or not at all."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.launch.warm.parent.script import beginning
from bindlaunch.python_line import python_line
from tests.support.running import write


@pytest.fixture(autouse=True)
def _started_with_a_script(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])  # a worker of xdist has -c there


def read_script(source):
    Path("train.py").write_bytes(source)
    return beginning("train.py", [os.getcwd(), os.path.abspath("site-packages")])


@pytest.mark.parametrize(
    ("source", "first", "listed", "obstacle"),
    [
        ("'text'\nimport a, b.c\nimport torch.nn as nn\nimport d", ["a", "b.c"], ["torch"], ""),
        ("import a\nX = 1\nimport b\nfrom torch import nn", ["a"], ["torch"], ""),
        ("import model", ["deep"], ["torch"], ""),
        ("import a, numpy, b", ["a"], ["numpy"], ""),
        ("import numpy\nmain()\nimport torch", [], ["numpy"], "line 2 of train.py"),
        ("os.environ.setdefault('A', str(1))\ndef f(): g()\nimport torch", [], ["torch"], ""),
        ("class A:\n  x = f()\nimport torch", [], [], "line 2 of train.py"),
        ("@register\ndef f(): pass\nimport torch", [], [], "line 2 of train.py"),
        ("def f(x=g()): pass\nimport torch", [], [], "line 1 of train.py"),
        ("a.b = 1\nimport torch", [], [], "line 1 of train.py"),
        ("if x: import loud\nimport torch", [], [], "loud.py"),
        ("import large, torch", [], [], "large.py"),
        ("if x: import torch", [], [], ""),
        ("def main(): import torch", [], [], ""),
    ],
)
def test_what_comes_first(source, first, listed, obstacle):
    write("model/__init__.py", "from . import layers")
    write("model/layers.py", "import deep, torch")
    write("loud.py", "print()")
    write("large.py", "#" * (5 << 20))
    found = read_script(source.encode())
    assert ([step.name for step in found.first], found.listed) == (first, listed)
    assert obstacle in found.obstacle and bool(obstacle) == bool(found.obstacle)


PIECES = [b"import a", b"from . import b", b"from .. import *", b"os.environ['A'] = '1'", b"x = " + b"1+" * 5000 + b"1"]


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=4), max_size=5))
def test_reading_any_script_changes_nothing(pieces):
    before = dict(os.environ), sys.path[:]
    assert not read_script(b"\n".join(pieces)).listed
    assert (os.environ, sys.path) == before


@given(
    st.lists(st.sampled_from([("-u",), ("-OO",), ("-W", "error"), ("-BXutf8",), ("-sX", "-m")])),
    st.sampled_from([("train.py",), ("-m", "a.b"), ("-c", ""), ("-c", "-u\n")]),
    st.lists(st.text("-mcWu ", max_size=3)),
)
def test_a_command_line_comes_apart_as_it_was_put_together(options, program, arguments):
    python = ("/bin/python3.14t", *(word for option in options for word in option))
    assert python_line([*python, *program, *arguments]) == (python, program, tuple(arguments))
    assert [python_line([*python, *end]) for end in ([], ["-m"], ["-", "x"], ["--help", "x"])] == [None] * 4
