"""Variables, placeholders, linked axes, exclusions, nested names and `env`."""

import shlex

import pytest

from bindlaunch.jobs.jobfile import read_job
from bindlaunch.jobs.sweep.description import describe
from bindlaunch.jobs.sweep.printing import command_lines
from bindlaunch.jobs.yamlfile import YamlFile
from tests.support.machines import Machine
from tests.support.running import EXAMPLES, output, read, refusal, run, write


def printed(text, *options):
    return output(run("sweep", write("g.yaml", text), "--print", *options)).splitlines()


VARIABLES = """
    variables:
      WORK: work/{SRC}-{TRG}
      SRC: de
      TRG: en
      RATES: [1, 2]
      EXTRA: []
      FAST: false
    command: p {WORK}/in {EXTRA} ${SRC} {{SRC}} {unknown}
    hyperparameters:
      lr: {RATES}
    default_parameters: {out: "{WORK}/{lr}", fast: "{FAST}"}
"""


def test_variables_use_each_other_and_other_braces_stay_text():
    assert printed(VARIABLES) == [
        f"p work/de-en/in '${{SRC}}' '{{{{SRC}}}}' '{{unknown}}' --lr {lr} --out work/de-en/{lr}" for lr in "12"
    ]


def test_set_changes_them_and_a_value_stays_one_word():
    changes = ("SRC=a b;$x", "RATES=3", "EXTRA=n=1 'c d'", "FAST=true")
    (line,) = printed(VARIABLES, *(f"--set={change}" for change in changes))
    words = shlex.split(line)
    assert words[:4] == ["p", "work/a b;$x-en/in", "n=1", "c d"] and words[-3:] == [
        "--out",
        "work/a b;$x-en/3",
        "--fast",
    ]
    assert "did you mean SRC?" in refusal(run("sweep", "g.yaml", "--set", "SRCC=fi"))


def test_a_file_of_the_first_format_keeps_its_braces_and_either_has_the_same_ids():
    text = "command: p {trial_id}\nhyperparameters: {lr: [1]}\ndefault_parameters: {out: 'runs/{lr}', name: '{name}'}"
    (new,), (old,) = printed("format: 2\n" + text), printed("format: 1\n" + text)
    assert new.endswith("--out runs/1 --name '{name}'") and old == new.replace("runs/1", "'runs/{lr}'")


@pytest.mark.parametrize(
    ("more", "out"), [("", "1"), ("exclude: []", "1"), ("format: 1", "{lr}"), ("format: 1\nexclude: []", "{lr}")]
)
def test_only_a_stated_format_1_keeps_a_parameters_name_as_text(more, out):
    text = "default_parameters: {out: '{epoch}-{lr}'}\nhyperparameters:\n  lr: [1]\n" + more
    file = read_job(YamlFile(text, "g"), {})
    (line,) = command_lines(describe(file, {"env": ("E={lr}",)}, ["p"]))
    assert line.startswith("env E=1 p") and line.endswith(f"--out '{{epoch}}-{out}'") and not file.warnings


def test_a_variable_that_hides_an_axis_gets_a_warning():
    (warning,) = read_job(YamlFile("variables: {lr: 5}\nhyperparameters: {lr: [1]}", "g"), {}).warnings
    assert warning.text == "g, line 2: {lr} stands for the variable, and not for this axis"


def test_a_typed_command_is_filled_in_on_request():
    text, target = "variables: {A: x}\nhyperparameters: {lr: [1]}", ("--", "p", "{A}/{lr}")
    assert printed(text, "--expand", *target) == ["p x/1 --lr 1"]
    assert "--expand fills it in" in run("sweep", "g.yaml", "--print", *target).stderr


def test_linked_axes_exclusions_and_nested_names():
    text = """
        command: p
        hyperparameters:
          model, batch: [[s, 64], [l, 8]]
          fp16: [true, false]
          optimizer:
            lr: {min: 0.1, max: 0.2, step: 0.1}
        exclude:
          - {model: l, fp16: false}
          - {batch: [8, 64], optimizer: {lr: 2e-1}}
        default_parameters:
          data: {path: d}
    """
    starts = ("--model s --batch 64 --fp16", "--model s --batch 64", "--model l --batch 8 --fp16")
    expected = [f"p {start} --optimizer.lr 0.1 --data.path d" for start in starts]
    assert printed(text) == expected
    assert sorted(printed(text, "--search-type", "random", "--trials", 9)) == sorted(expected)


def test_env_reaches_each_trial_and_is_part_of_its_id():
    text = "variables: {V: a}\ncommand: sh -c 'echo $NAME $MORE >> ran'\nenv: {NAME: '{V}-{x}-{rank}'}\n"
    write("g.yaml", text + "hyperparameters: {x: [1, 2]}")
    for value in "aab":
        output(run("sweep", "g.yaml", "--parallel", 1, "--set", f"V={value}", "--env", "MORE=m"))
    assert read("ran").splitlines() == ["a-1-0 m", "a-2-0 m", "b-1-0 m", "b-2-0 m"]
    assert output(run("sweep", "g.yaml", "--print")).startswith("env NAME=a-1-0 sh -c")


@pytest.mark.parametrize(("kind", "is_aligned"), [("transformer-align", True), ("transformer", False)])
def test_the_example_of_a_whole_workflow(kind, is_aligned):
    machine = Machine().nvidia(1, 0, model="Tesla V100-SXM2-32GB").write()
    changes = ("--set", f"MODEL_TYPE={kind}", "--set", "SRC=fi", "--set", "VALID_FREQ=5")
    line = output(run("sweep", EXAMPLES / "sweeps/translate.yaml", "--print", "--topology", machine, *changes))
    assert f"work/fi-en/corpus.{kind}.model1.npz" in line and "--save-freq 5 " in line
    assert ("--guided-alignment work/fi-en/" in line) == is_aligned
