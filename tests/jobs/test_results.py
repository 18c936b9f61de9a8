import json
import math
import re
import shlex
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.jobs import metrics
from tests.support import needs
from tests.support.running import output, read, refusal, run, write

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
    texts, reader = metrics.GrowingLog("log").new_text(is_complete=True), metrics.ByPattern(pattern)
    assert [each.number for text in texts for each in reader.readings(text)] == list(map(int, expected))


def test_no_option_is_without_effect_in_silence():
    write("g.yaml", "command: echo loss 1")
    assert "--goal loss=min" in run("sweep", "g.yaml", "--metric", r"loss=loss (\d)", "--reduce", "best").stderr
    for option in ("--early-stop-strict", "--early-stop-factor=4"):
        assert "add --early-stop 2" in refusal(run("sweep", "g.yaml", option))


def last(log, pattern=None):
    """Return the loss of a log that begins with another, or a word for why it has none."""
    write("log", "loss 7\n" * ("train" not in log and "gen" not in log) + log + "\n")
    try:
        number = (metrics.ByPattern(re.compile(pattern)) if pattern else metrics.ByName("loss")).last("log").number
    except metrics.AmbiguousError:
        return "ambiguous"
    return "unreadable" if number is None else "nan" if math.isnan(number) else number


@pytest.mark.parametrize(
    ("log", "value"),
    [
        *((f"loss: {text}", "nan") for text in ("NaN", "-nan", "tensor(nan)", "'nan'", "np.float32(nan)")),
        ('{"loss": 0.3}\n{"loss": NaN}', "nan"),
        ('{"loss": -Infinity}', -math.inf),
        ("{'loss': '5.354', 'grad_norm': '1.2', 'epoch': '1'}", 5.354),
        ("{'loss': np.float64(1e-05), 'eval_loss': 2}", 1e-5),
        ("loss tensor(0.25, device='cuda:0', grad_fn=<MseLossBackward0>)", 0.25),
        ("loss=tensor([2.5000e-01])", 0.25),
        ("loss [0.25]", 0.25),
        ("loss: Array(0.25, dtype=float32)", 0.25),
        ("loss: Tensor(shape=[], dtype=Float32, value= 0.25)", 0.25),
        ("loss: tf.Tensor(0.25, shape=(), dtype=float32)", 0.25),
        ("loss 1,234.5", 1234.5),
        ("loss=1_234,lr=1", 1234),
        ("loss 1.5D-03.", 0.0015),
        ("\x1b[33mloss\x1b[0m=\x1b[1;36m0.25\x1b[0m", 0.25),
        ("\u2502   loss   \u2502  0.25  \u2502", 0.25),
        ("loss\uff1a\u22120.25", -0.25),
        (" 50%|## | 1/2 [00:01<00:01, loss=0.5]\r100%|####| 2/2 [00:02<00:00, loss=0.25]", 0.25),
        ("loss 0.25 (0.5)", 0.25),
        ("loss 12.5%", 12.5),
        *((f"loss{text}", "unreadable") for text in (": None", '": null', " N/A", " diverged", ":", "=***", " 0,5")),
        *((f"loss {text}", "unreadable") for text in ("1.2k", "45/50", "1.#INF", "[1, 2]", "2e-", "2 -> 1", "0,125")),
        ("the loss is low\nsaved epoch=3-loss=0.1.ckpt\n  loss = criterion(out, y)", 7),
        ("val loss 0.9, train loss 0.1", "ambiguous"),
        ("train loss 0.1\nVal: loss 0.9\ntrain loss 0.1", "ambiguous"),
        ("gen loss 0.9 disc loss 0.1", "ambiguous"),
        ("loss: mse\ntrain loss 0.2\ntrain loss 0.1", 0.1),
        ("train loss 0.2\ntrain loss: None", "unreadable"),
        ("loss 0.5, val loss 0.9\nbest loss 0.2", 0.5),
        ("final loss 0.5", 0.5),
    ],
)
def test_numbers_as_programs_print_them(log, value):
    assert last(log) == value


@pytest.mark.parametrize(
    ("log", "pattern", "value"),
    [
        ("loss nan", r"loss ([0-9.]+)", "nan"),
        ("loss 1e-05", r"loss (\d+\.?\d*)", 1e-5),
        ("loss -0.5", r"loss ([\d.]+)", -0.5),
        ("loss 1,234.5", r"loss ([\d.]+)", 1234.5),
        ("loss '0.5',", r"loss (\S+)", 0.5),
        ("loss tensor(0.5, grad_fn=<A>)", r"loss (\S+)", 0.5),
        ("\x1b[1mloss\x1b[0m \x1b[1m0.5\x1b[0m", r"loss (\S+)", 0.5),
        ("\x1b[1m0.5\x1b[0m", r"\x1b\[1m(\S+)\x1b", 0.5),
        ("loss 3rd", r"loss (\S+)", "unreadable"),
    ],
)
def test_a_pattern_takes_whole_numbers_and_skips_none(log, pattern, value):
    assert last(log, pattern) == value


def test_a_trial_that_diverged_is_never_best_and_what_cannot_be_read_is_named():
    write("trial.sh", """echo '{"loss": 0.3}'; echo '{"loss":' $2'}'""")
    write("g.yaml", "command: sh trial.sh\nhyperparameters: {x: [NaN, 0.5, None]}")
    done = run("sweep", "g.yaml", "--goal", "loss=min")
    _, *rows, best = output(done).splitlines()
    assert [row.split()[5:] for row in rows] == [["0.5", "0.5"], ["NaN", "nan"], ["None"]] and best.endswith("--x 0.5")
    assert done.stderr.count("the last 'loss' is 'None}', which is not one number") == 1


def test_an_ambiguous_goal_gets_no_number_and_the_way_out_works():
    write("g.yaml", "command: echo val loss 0.9, train loss 0.1")
    done = run("sweep", "g.yaml", "--goal", "loss=min")
    assert "'val loss' and 'train loss'" in done.stderr and shown()["trials"][0]["metrics"] == {}
    assert shown("--goal", "val loss=min")["trials"][0]["metrics"] == {"val loss": 0.9}


@pytest.mark.long
@needs.module("transformers")
def test_the_real_trainer():
    script = """
        import json, sys, torch, transformers

        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": (super().forward(x) - labels).square().mean()}

        (arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
        data = [{"x": torch.tensor([n / 8]), "labels": torch.tensor([n / 4])} for n in range(16)]
        trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        trainer.save_state()
    """
    write("t.py", script)
    text = """
        command: t.py --eval_strategy epoch
        hyperparameters: {learning_rate: [0.1, 1e30]}
        default_parameters: {output_dir: "{trial_dir}", logging_steps: 1, logging_nan_inf_filter: false, use_cpu: true}
        sweep: {booleans: value, goal: [loss=min, eval_loss=min], parallel: 1}
        env: {HF_HUB_OFFLINE: 1}
    """
    output(run("sweep", write("g.yaml", text)))
    good, diverged = (results := shown())["trials"]
    logged = json.loads(read(f"g.sweep/{good['id']}/trainer_state.json"))["log_history"]
    final = {name: [each[name] for each in logged if name in each][-1] for name in ("loss", "eval_loss")}
    assert good["metrics"] == pytest.approx(final, rel=1e-3) and results["best"]["id"] == good["id"]
    assert diverged["metrics"] == {"loss": None, "eval_loss": None}
