from pathlib import Path

import pytest

from bindlaunch.userfile import decode
from tests.support.running import EXAMPLES, output, refusal, run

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
