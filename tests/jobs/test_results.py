import json
import math
import re
import shlex
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.jobs import metrics
from tests.support.running import output, refusal, run, write

NAME = "<b>&=1"


@pytest.fixture
def _a_finished_sweep():
    """The accuracy peaks at the second step. Seed 1 of the first model is the best trial, but not on average."""
    script = (
        "case $2$4 in a1) p=9;; a2) p=1;; *1) p=6;; *) p=8;; esac; for v in 0 $p $4; do echo acc: $v val_acc 99; done"
    )
    write("trial.sh", script)
    write(
        "g.yaml",
        f"command: sh trial.sh\nhyperparameters: {{model: [a, '{NAME}'], seed: [1, 2]}}\nenv: {{S: '{{seed}}'}}",
    )
    output(run("sweep", "g.yaml", "--goal", "acc=max", "--reduce", "best", "--metric", r"other=val_acc (\d+)"))


def shown(*options):
    return json.loads(output(run("sweep", "g.sweep", "--results", "--format", "json", *options)))


@pytest.mark.usefixtures("_a_finished_sweep")
def test_the_folder_alone_answers_which_did_best():
    def accuracies(*options):
        return [trial["metrics"]["acc"] for trial in shown(*options)["trials"]]

    assert accuracies() == [9, 8, 6, 2] and shown()["trials"][0]["metrics"]["other"] == 99
    assert accuracies("--reduce", "last") == [2, 2, 1, 1]
    assert accuracies("--reduce", "mean") == pytest.approx([10 / 3, 10 / 3, 7 / 3, 1])
    assert output(run("sweep", "g.sweep", "--best")) == "env S=1 sh trial.sh --model a --seed 1\n"
    assert output(run("sweep", "g.sweep", "--results")).endswith(": env S=1 sh trial.sh --model a --seed 1\n")

    groups = {group["parameters"]["model"]: group["metrics"]["acc"] for group in shown("--over", "seed")["groups"]}
    assert groups[NAME] == {"mean": 7, "std": pytest.approx(math.sqrt(2), rel=1e-3)} and groups["a"]["mean"] == 5.5
    assert shlex.split(output(run("sweep", "g.sweep", "--best", "--over", "seed")))[-3:] == [NAME, "--seed", "2"]
    table = output(run("sweep", "g.sweep", "--over", "seed")).splitlines()
    assert table[0].split()[:4] == ["trials", "model", "acc", "acc.std"] and table[1].split()[:3] == ["2", NAME, "7.0"]
    assert "'sed'" in refusal(run("sweep", "g.sweep", "--over", "sed"))


@pytest.mark.usefixtures("_a_finished_sweep")
def test_the_plot_has_a_panel_for_each_axis_and_values_stay_text():
    output(run("sweep", "g.sweep", "--plot", "acc.svg"))
    picture = ElementTree.parse("acc.svg")
    assert {text.text for text in picture.findall(".//{*}text")} >= {"acc", "model", "seed", NAME}
    dots = picture.findall(".//{*}circle")
    best = [dot for dot in dots if dot.get("fill")]
    assert (len(dots), len(best)) == (10, 2) and {dot.get("cy") for dot in best} == {
        str(min(int(d.get("cy")) for d in dots))
    }


def test_slips_on_the_command_line_are_refused():
    write("g.sweep/lock", "")
    assert "--rerun needs the job file" in refusal(run("sweep", "g.sweep", "--rerun"))
    assert "end it with .svg" in refusal(run("sweep", "g.sweep", "--plot", "g.yaml"))
    assert "--multirun" in refusal(run("sweep", "app.py", "lr=1,2"))


@given(
    st.lists(st.sampled_from(["loss 1", "loss 22", "[0] ", "\n", "\r", "\r\n", " ", "é", "x" * 9]), max_size=20),
    st.sampled_from(
        [r"loss (\d+)", r"^loss (\d+)$", r"\Aloss\s(\d+)", r"(?:^|é)loss (\d+)(?!\s)", r"^\[0\] loss (\d+)"]
    ),
)
def test_reading_in_blocks_finds_what_reading_line_by_line_does(monkeypatch, pieces, source):
    monkeypatch.setattr(metrics, "BLOCK_BYTES", 7)
    with open("log", "w", encoding="utf-8", newline="") as log:
        log.write("".join(pieces))
    pattern, lines = re.compile(source), "".join(pieces).splitlines()
    expected = [
        found for line in lines for found in pattern.findall(line) or pattern.findall(line.removeprefix("[0] "))
    ]
    assert metrics.last_match(pattern, "log") == (expected[-1] if expected else None)
    assert list(metrics.Series(pattern, "log").new_numbers(is_complete=True)) == list(map(int, expected))


def test_no_option_is_without_effect_in_silence():
    write("g.yaml", "command: echo loss 1")
    assert "--goal loss=min" in run("sweep", "g.yaml", "--metric", r"loss=loss (\d)", "--reduce", "best").stderr
    for option in ("--early-stop-strict", "--early-stop-factor=4"):
        assert "add --early-stop 2" in refusal(run("sweep", "g.yaml", option))
