import json
import os
import shutil
from pathlib import Path

import pytest

from bindlaunch.userfile import decode
from tests.support.running import BINDLAUNCH, EXAMPLES, ROOT, call, output, read, refusal, run, write
from tests.support.tables import saved, table

WESTERN = ["", "name: [é, b]", "n: [“a”]", "# größe, 5 µs … €", "# ±÷§¶°", "x: naïveÉ", "# coding: cp1252, é"]
WORLDWIDE = ["# 学习率", "# скорость", "n: 🚀", "# " + "─" * 40, "\u200b\u3000a: b"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_every_promised_encoding_gives_the_same_text(encoding):
    for start in ("command: python t.py\n", (EXAMPLES / "sweeps/translate.yaml").read_text()):
        for line in WESTERN + WORLDWIDE:
            for text in (start + line, f"{start}{line}\n"):  # an even number of bytes could be UTF-16
                assert decode(text.encode(encoding), "file") == text


CODE_PAGES = [("数据", "gbk"), ("許功", "big5"), ("данные", "cp1251"), ("café", "cp1252"), ("表示", "shift_jis")]
READERS = [
    ("sweep file --print", 'command: t.py # {note}\ndefault_parameters: {{out: "{word}"}}'),
    ("sweep file --print", "format: 2 # {note}\ncommand: [t.py, {word}]"),
    ("--env-file file printenv A", "B=1 # {note}\nA={word}"),
    ("plan --hostfile file --format json --master-port 5000", "localhost # {note}\n{word}"),
]


@pytest.mark.parametrize(("line", "form"), READERS)
def test_another_code_page_does_no_harm_in_a_comment_and_is_refused_in_a_value(line, form):
    Path("file").write_text(form.format(note="", word="plain"))
    clean = run(*line.split())
    Path("file").write_bytes(
        form.format(note="NOTE", word="plain").encode().replace(b"NOTE", b" ".join(w.encode(e) for w, e in CODE_PAGES))
    )
    done = run(*line.split())
    assert (output(done), done.stderr) == (clean.stdout, clean.stderr)
    for word, encoding in CODE_PAGES:
        Path("file").write_bytes(form.format(note="", word=word).encode(encoding))
        message = refusal(run(*line.split()))
        assert "file, line 2: this is neither UTF-8" in message and "iconv" in message


def test_a_job_file_in_windows_1252_resumes_once_it_is_converted():
    shutil.copytree(ROOT / "tests/stored/0.1.0", ".", dirs_exist_ok=True)
    Path("old.yaml").write_bytes(Path("windows-1252.yaml").read_bytes().replace(b"format: 1", b"format: 2"))
    assert "old.yaml, line 5" in refusal(run("sweep", "old.yaml", "--dir", "finished.sweep"))
    Path("new.yaml").write_text(output(call("iconv", "-f", "WINDOWS-1252", "-t", "UTF-8", "old.yaml")))
    assert run("sweep", "new.yaml", "--dir", "finished.sweep").returncode == 1  # one of its trials had failed
    assert read("ran") == ""


def test_a_file_that_is_no_text_is_refused():
    assert "is not text in UTF-8" in refusal(run("--env-file", shutil.which("true"), "true"))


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
