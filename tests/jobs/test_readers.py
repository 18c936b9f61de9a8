"""Whatever a sweep reads gives a result or a clear refusal."""

import json
import re
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.errors import InputError
from bindlaunch.jobs.foreign import hydra, wandb, wandb_log
from bindlaunch.jobs.jobfile import read_job
from bindlaunch.jobs.sweep import history, store
from bindlaunch.jobs.sweep.description import describe
from bindlaunch.jobs.sweep.words import TrialWords
from bindlaunch.jobs.yamlfile import YamlFile
from bindlaunch.options.declaration import read
from bindlaunch.options.jobs import Results
from tests.support.damage import damaged, result_or_refusal
from tests.support.running import write

JOB = """variables: {A: "x{B}", B: 1, L: [1, 2], C: {by: B, 1: p, other: null}}
command: p {A} {L} {m}
hyperparameters:
  m, n: [[s, 1], [l, 2]]
  o: {lr: "{L}"}
exclude: [{m: [l], o: {lr: 2}}]
default_parameters: {out: "{C}/{o.lr}"}
env: {E: "{out}"}
slurm: {setup: ["cd {A}"]}
"""
WANDB = """program: t.py
method: random
run_cap: 3
command: ["${env}", "${program}", "${args_json}"]
metric: {name: loss, goal: maximize, target: 1}
early_terminate: {type: hyperband, max_iter: 27, s: 2, eta: 3}
parameters:
  a: {distribution: q_log_uniform_values, min: 1, max: 9, q: 2}
  b: {parameters: {c: {values: [1, [x]], probabilities: [0.5, 0.5]}}}
  d: {distribution: log_normal, mu: 0, sigma: 1}
  e: {min: 1, max: 3}
"""
WANDB_GRID = "method: grid\nparameters: {a: {distribution: q_uniform, min: 0, max: 1, q: 0.5}, b: {value: '[1]'}}"
OPTUNA = """defaults: [_self_, {override hydra/sweeper: optuna}, {override hydra/sweeper/sampler: random}]
hydra:
  sweeper:
    sampler: {seed: 1}
    direction: [minimize, maximize]
    n_trials: 3
    search_space: {a: {type: int, low: 1, high: 5, step: 2}, b: {type: categorical, choices: [x, 1]}}
"""
HYDRA = "hydra: {mode: MULTIRUN, sweeper: {params: {a: 'range(0,1,0.5)', +b: 'x,[1,2]'}}}"
OVERRIDES = ("a=tag(log,int(interval(1,9)))", "+a=choice('x,y',{b:1})", "a=range(start=1,stop=9,step=2)", "~a")


def use(file, options=()):
    sweep = describe(file, dict(options), ())
    for trial in islice(sweep.trials(), 3):
        words = TrialWords(sweep)
        texts = [*words.of(trial, sweep.command), *words.env(trial, None).values(), *words.files(trial, {})[1]]
        assert all(isinstance(text, str) for text in texts)


@pytest.mark.parametrize(
    ("reader", "samples"),
    [
        (lambda text: use(read_job(YamlFile(text, "f"), {})), [JOB]),
        (lambda text: use(read_job(YamlFile(JOB, "f"), {"L": text, "B": text})), ["3 '4 {A}'"]),
        (lambda text: use(wandb.read_sweep(with_key(text, "parameters"), {})), [WANDB, WANDB_GRID]),
        (lambda text: use(hydra.read_overrides(["app.py"], with_key(text, "hydra"))), [HYDRA, OPTUNA]),
        (lambda text: use(hydra.read_overrides(["app.py", text]), {"search_type": "random", "trials": "2"}), OVERRIDES),
    ],
    ids=["job", "set", "wandb", "hydra", "overrides"],
)
@given(data=st.data())
def test_sweep_files(reader, samples, data):
    with result_or_refusal():
        reader(data.draw(damaged(*samples)))


def with_key(text, key):
    """The key by which a kind of file is known."""
    file = YamlFile(text, "f")
    if key not in file.pairs(file.root, "the file"):
        raise InputError("this is another kind of file")
    return file


@given(st.lists(st.tuples(st.sampled_from([1, 2, 4]), st.binary(max_size=12)), max_size=3), st.integers(0, 60))
def test_wandbs_log_gives_its_numbers_whatever_follows_and_wherever_it_is_cut(chunks, cut):
    record = b"\x12\x0e\x0a\x0c\x0a\x04loss\x82\x01\x030.5"
    data = bytes(7) + b"".join(wandb_log.CHUNK.pack(0, len(each), part) + each for part, each in [(1, record), *chunks])
    Path("log").write_bytes(data[:cut])
    logged = wandb_log.Logged("loss", "log")
    numbers = list(logged.new_numbers())
    Path("log").write_bytes(data)
    assert [*numbers, *logged.new_numbers()] == [0.5]


@given(damaged(json.dumps({"options": {"goal": ["a=min"], "metric": ["a=(b)"], "over": "", "reduce": "best"}})))
def test_what_a_folder_remembers(text):
    Path("sweep.json").write_bytes(text.encode(errors="replace"))
    with result_or_refusal():
        read(Results, history.recalled({"dir": "."}))


def test_a_remembered_option_may_be_edited_by_hand():
    write("sweep.json", '{"options": {"goal": "a=max"}}')
    assert read(Results, history.recalled({"dir": "."})).goal == (("a", -1),)
    write("sweep.json", '{"options": {"goal": 3}}')
    with pytest.raises(InputError, match=re.escape("sweep.json: --goal")):
        history.recalled({"dir": "."})


@pytest.mark.parametrize("attempts", [[], [{}], [1], 3])
def test_a_status_of_the_wrong_shape_is_damaged(attempts):
    write("t/status.json", json.dumps({"state": "succeeded", "attempts": attempts}))
    with pytest.raises(InputError, match="is damaged"):
        store.TrialFolder(".", "t").status()
