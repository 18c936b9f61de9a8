"""Whatever a script, a cache or Python's command line holds, the parent reads it rightly or knows that it cannot."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from bindlaunch.launch.warm.parent.cache import Cache, Learned
from bindlaunch.launch.warm.parent.origins import Origins
from bindlaunch.launch.warm.parent.script import Script
from bindlaunch.python_line import python_line

STATEMENTS = st.sampled_from(
    [
        "os.environ['A'] = name",
        "os.environ['A'] += '+'",
        "os.environ['A'] = os.environ['RANK']",
        "os.environ.setdefault('A', 'default')",
        "os.environ.update(A='updated')",
        "os.environ.pop('A', None)",
        "name = os.path.basename(__file__)",
        "name = 'x'.upper()",
        "for name in 'ab': pass",
        "if len(name) > 1: os.environ['A'] = 'long'",
        "def change(): os.environ['A'] = 'changed'\nchange()",
        "try:\n  import not_installed\n  os.environ['A'] = 'found'\nexcept ImportError: pass",
        "try: import not_installed\nexcept ImportError: name = 'missing'",
    ]
)
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def read_script(source):
    Path("train.py").write_bytes(source)
    return Script("train.py", Origins("train.py"), lambda name: name == "RANK")


@given(st.lists(STATEMENTS, max_size=5))
def test_a_variable_is_foreseen_rightly_or_not_at_all(statements):
    source = "\n".join(["import os", "name = 'first'", *statements, "import colorsys"])
    with mock.patch.dict(os.environ, RANK="3"):
        foreseen = read_script(source.encode()).imports.get("colorsys", {"A": None}).get("A", "unset")
        with contextlib.suppress(KeyError):
            exec(source, {"__file__": "train.py"})
            assert foreseen in (None, os.environ.get("A", "unset"))


@given(st.lists(STATEMENTS.map(str.encode) | st.binary(max_size=4), max_size=5))
def test_reading_any_script_changes_nothing(pieces):
    before = dict(os.environ), sys.path[:]
    read_script(b"\n".join(pieces))
    assert (os.environ, sys.path) == before


@settings(max_examples=30)
@given(JSON | st.fixed_dictionaries({"format": st.just(1), "modules": JSON, "variables": JSON, "unsafe": JSON}))
def test_any_cache_can_be_added_to(stored):
    with mock.patch.object(sys, "path", []):
        cache = Cache()
    cache.add(Learned(["first"], [], {}))
    (path,) = Path("cache/bindlaunch/warm").iterdir()
    path.write_text(json.dumps(stored))
    cache.add(Learned(["module"], ["NAME"], {"other": "fails"}))
    modules, variables, unsafe = cache.read()
    assert "module" in modules and "NAME" in variables and unsafe["other"] == "fails"


@given(
    st.lists(st.sampled_from([("-u",), ("-OO",), ("-W", "error"), ("-BXutf8",), ("-sX", "-m")])),
    st.sampled_from([("train.py",), ("-m", "a.b"), ("-c", ""), ("-c", "-u\n")]),
    st.lists(st.text("-mcWu ", max_size=3)),
)
def test_a_command_line_comes_apart_as_it_was_put_together(options, program, arguments):
    python = ("/bin/python3.14t", *(word for option in options for word in option))
    assert python_line([*python, *program, *arguments]) == (python, program, tuple(arguments))
    assert [python_line([*python, *end]) for end in ([], ["-m"], ["-", "x"], ["--help", "x"])] == [None] * 4
