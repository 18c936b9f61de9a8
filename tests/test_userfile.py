import json
import os
from pathlib import Path

import pytest

from bindlaunch.userfile import decode
from tests.support.running import BINDLAUNCH, EXAMPLES, call, output, read, refusal, run, write
from tests.support.tables import saved, table

WESTERN = ["", "name: [é, b]", "n: [“a”]", "# größe, 5 µs … €", "# ±÷§¶°", "x: naïveÉ", "# coding: cp1252, é"]
WORLDWIDE = ["# 学习率", "# скорость", "n: 🚀", "# " + "─" * 40, "\u200b\u3000a: b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_every_promised_encoding_gives_the_same_text(encoding):
    for start in ("command: python t.py\n", (EXAMPLES / "sweeps/translate.yaml").read_text()):
        for line in WESTERN if encoding == "cp1252" else WESTERN + WORLDWIDE:
            for text in (start + line, f"{start}{line}\n"):  # an even number of bytes could be UTF-16
                assert decode(text.encode(encoding), "file") == text


@pytest.mark.parametrize(
    ("comment", "is_unicode"), [("学习率".encode("gbk"), False), ("é".encode() + b"\xff", False), ("é".encode(), True)]
)
def test_a_file_that_is_not_unicode_is_named_with_the_encoding_assumed(comment, is_unicode):
    Path("g.yaml").write_bytes(b"command: python t.py # " + comment)
    done = run("sweep", "g.yaml", "--print")
    said = "bindlaunch: g.yaml is not Unicode, and is read as Windows-1252; save it as UTF-8\n"
    assert (output(done), done.stderr) == ("python t.py\n", "" if is_unicode else said)


def test_a_file_in_none_of_the_encodings_is_refused():
    Path("g.yaml").write_bytes("command: python t.py # が\n".encode() + b"\xff\n")
    assert "g.yaml is not text in UTF-8" in refusal(run("sweep", "g.yaml", "--print"))


@pytest.mark.parametrize("content", ["address_0=192.168.0.1\n", '{"status": "completed"}', "[]"])
@pytest.mark.parametrize("name", ["mine", "link"])
def test_a_file_of_another_kind_is_never_replaced(content, name):
    os.symlink(write("mine", content), "link")
    new = ("new", "--hccn-conf", write("hccn.conf", "address_0=192.168.0.1"), "--devices", 0, "--server-id", "a")
    for command in (new, ("merge", saved(table(("a", [0]))))):
        assert f"{name} exists, and is not a rank table" in refusal(run("ranktable", *command, "-o", name))
    assert f"{name} exists" in refusal(run("capture", name))
    assert read("mine") == content


@pytest.mark.parametrize("old", ["", '{"status": "initializing"}', '{"server_list": []}'])
@pytest.mark.parametrize("name", ["all.json", "link"])
def test_a_table_is_replaced_whole_or_not_at_all_and_keeps_its_mode(old, name):
    os.symlink(write("all.json", old, 0o600), "link")
    merge = ("ranktable", "merge", saved(table(("a", range(8)), ("b", range(8)))), "-o", name)
    assert "too large" in refusal(call("sh", "-c", 'ulimit -f 1; exec "$@"', "-", *BINDLAUNCH, *merge))
    assert (read("all.json"), sorted(os.listdir())) == (old, ["all.json", "hccl.json", "link"])
    output(run(*merge))
    assert json.loads(read("all.json"))["server_count"] == "2"
    assert os.stat("all.json").st_mode & 0o777 == 0o600 and os.path.islink("link")


def test_standard_output_is_written_to_even_if_it_is_a_file():
    with write("log", "before\n").open("a") as log:
        done = run("ranktable", "merge", saved(table(("a", [0]))), "-o", "/dev/stdout", stdout=log)
    assert done.returncode == 0 and read("log").startswith("before\n{")
