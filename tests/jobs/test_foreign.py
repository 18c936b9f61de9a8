"""W&B's sweep files and Hydra's overrides."""

import json
import math
import os
import shlex
import statistics
import sys
import zlib
from pathlib import Path

import pytest
import yaml

from bindlaunch.errors import InputError
from bindlaunch.jobs.foreign import hydra, wandb, wandb_agent, wandb_log
from bindlaunch.jobs.sweep.description import describe
from bindlaunch.jobs.sweep.printing import command_lines
from bindlaunch.jobs.yamlfile import YamlFile
from tests.support import needs
from tests.support.cluster import PRIVATE_NETWORK
from tests.support.running import BINDLAUNCH, ROOT, call, output, read, run, write


def from_wandb(text):
    return describe(wandb.read_sweep(YamlFile("program: t.py\n" + text, "w.yaml"), {"DATA": "/d"}), {}, ())


def commands(text):
    return [shlex.split(line) for line in command_lines(from_wandb(text))]


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args", ["--lr=0.001", "--on=True", "--off=False", "--n=None", "--s=1", "--opt={'b': [1, 'x']}"]),
        ("args_no_boolean_flags", ["--lr=0.001", "--on", "--n=None"]),
        ("args_no_hyphens", ["lr=0.001"]),
        ("args_no_equals", ["--lr", "0.001"]),
        ("args_append_hydra", ["+lr=0.001"]),
        ("args_override_hydra", ["++lr=0.001"]),
        ("args_json", ['{"lr": 0.001, "on": true, "off": false, "n": null, "s": "1", "opt": {"b": [1, "x"]}}']),
    ],
)
def test_the_macros_spell_values_as_the_agent_does(macro, words):
    (command,) = commands(
        "method: grid\ncommand:\n- ${env}\n- ${interpreter}\n- ${program}\n- ${envvar:DATA}/x\n"
        + f"- ${{{macro}}}\n- last\n"
        + "parameters: {lr: {value: 1e-3}, on: {value: yes}, off: {value: false}, n: {value: null}, s: {value: '1'},\n"
        + "  opt: {parameters: {b: {values: [[1, x]]}}}}"
    )
    assert command[: 4 + len(words)] == ["env", "python", "t.py", "/d/x", *words] and command[-1] == "last"


@pytest.mark.parametrize(
    ("form", "low", "median", "high"),
    [
        ("min: 1, max: 3", 1, 2, 3),
        ("min: 1, max: 3.0", 1, 2, 3),
        ("distribution: log_uniform, min: 0, max: 2", 1, math.e, math.e**2),
        ("distribution: log_uniform_values, min: 1e-4, max: 1e-2", 1e-4, 1e-3, 1e-2),
        ("distribution: inv_log_uniform, min: 0, max: 2", math.e**-2, 1 / math.e, 1),
        ("distribution: inv_log_uniform_values, min: 1, max: 4", 1, 2, 4),
        ("distribution: q_log_uniform_values, min: 16, max: 256, q: 8", 16, 64, 256),
        ("distribution: q_uniform, min: 0, max: 1, q: 0.25", 0, 0.5, 1),
        ("distribution: normal, mu: 10, sigma: 1", 5, 10, 15),
        ("distribution: log_normal, mu: 1, sigma: 0.5", 0, math.e, 40),
        ("distribution: beta, a: 1, b: 3", 0, 1 - 0.5 ** (1 / 3), 1),
        ("values: [1, 2, 9], probabilities: [0, 0.1, 0.9]", 2, 9, 9),
    ],
)
def test_distributions(form, low, median, high):
    sweep = from_wandb(f"method: random\nrun_cap: 2000\nparameters:\n  x: {{{form}}}\n  any: {{min: 0.0, max: 1.0}}")
    texts = [trial.parameters["x"] for trial in sweep.trials()]
    values = list(map(float, texts))
    assert len(values) == 2000 and low <= min(values) and max(values) <= high
    assert statistics.median(values) == pytest.approx(median, rel=0.15)
    assert all(map(str.isdigit, texts)) == (form.endswith((", max: 3", "q: 8", "0.9]")))


def test_a_grid_takes_whole_ranges_and_stops_at_its_cap():
    text = "method: grid\nrun_cap: 4\nparameters:\n"
    text += "  a: {min: 1, max: 3}\n  b: {distribution: q_uniform, min: 0, max: 1, q: .5}"
    assert [" ".join(words[2:]) for words in commands(text)] == [
        "--a=1 --b=0.0",
        "--a=1 --b=0.5",
        "--a=2 --b=0.0",
        "--a=2 --b=0.5",
    ]


@needs.module("numpy")
@pytest.mark.parametrize("numbers", [(0, 1, 0.25), (0.1, 0.4, 0.1), (0, 0.3, 0.1), (2, 9, 2), (16, 64, 16)])
def test_a_q_uniform_grid_has_the_values_of_numpys_arange_as_in_wandb(numbers):
    import numpy

    form = "distribution: q_uniform, min: {}, max: {}, q: {}".format(*numbers)
    values = [float(words[2][4:]) for words in commands(f"method: grid\nparameters: {{x: {{{form}}}}}")]
    assert values == pytest.approx(numpy.arange(*numbers).tolist())


def test_the_metric_and_hyperband_become_options():
    text = "method: bayes\nmetric: {name: acc, goal: maximize, target: 0.9}\nparameters: {a: {min: 1, max: 2}}\n"
    options = from_wandb(text + "early_terminate: {type: hyperband, max_iter: 27, s: 2}").options
    assert (options.results.goal, set(options.stopping.early_stop), options.stopping.target) == (
        (("acc", -1),),
        {3, 9},
        0.9,
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("method: custom\nparameters: {}", "line 2: the method 'custom' is not supported"),
        ("method: grid\nparameters:\n  a: {min: 0.0, max: 1}", "line 4: a grid cannot"),
        ("method: random\nparameters:\n  a: {distribution: cauchy}", "line 4: .*'cauchy' is not supported"),
        ("method: random\nparameters:\n  a: {distribution: log_uniform_values, min: 0, max: 1}", "line 4: .*signs"),
        ("parameters: {}", "line 2: .*needs a `method`.*hyperparameters"),
        ("method: grid\nparameters:\n  a: [1, 2]", "line 4: .*values: "),
        ("method: grid\nparameters:\n  a.b: {value: 1}\n  a: {parameters: {b: {value: 2}}}", "line 5: .*dotted"),
        ("method: random\nparameters:\n  a: {values: [1, 2], probabilities: [0, 0]}", "line 4: .*probability"),
        ("method: grid\nparameters: {}\ncommand:\n- ${argz}", "line 5: the macro .* did you mean args"),
        ("method: grid\nparameters: {}\nearly_terminate: {type: envelope}", "line 4: only `type: hyperband`"),
    ],
)
def test_what_a_wandb_file_cannot_have_is_named_with_its_line(text, said):
    with pytest.raises(InputError, match=f"^w.yaml, {said}"):
        commands(text)


def test_a_wandb_sweep_runs_offline_with_its_values_in_a_file_and_ends_at_its_target():
    script = """
        import os, yaml
        config = yaml.safe_load(open(os.environ["WANDB_SWEEP_PARAM_PATH"]))
        print("val/loss", config["lr"]["value"] * 2, "wandb:   loss", config["lr"]["value"], os.environ["WANDB_MODE"])
    """
    write("t.py", script)
    text = "program: t.py\nmethod: grid\nproject: p\nscheduler: {}\nmetric: {name: loss, target: 1e-4}\n"
    done = run(
        "sweep", write("w.yaml", text + "parameters: {lr: {values: [1, 1e-5, 0]}}"), "--parallel", 1, "--format", "json"
    )
    trials = json.loads(output(done))["trials"]
    assert [trial["metrics"].get("loss") for trial in trials] == [1e-5, 1, None]
    assert "line 4: 'scheduler' in the file is not supported" in done.stderr and "project" not in done.stderr
    assert read(f"w.sweep/{trials[0]['id']}/attempt-1.log").endswith(" offline\n")


@pytest.mark.long
@needs.module("wandb")
@needs.module("optuna")
@needs.namespaces
def test_a_script_that_speaks_only_to_the_real_wandb_is_measured_and_stopped():
    script = """
        import time, wandb
        run = wandb.init()
        for step in range(1, 1001):
            wandb.log({"val/loss": run.config["opt"]["lr"] / step, "padding": "x" * 100})
        time.sleep(1000 if run.config["opt"]["lr"] == 3 else 0)
    """
    write("t.py", script)
    text = "program: t.py\nmethod: grid\nmetric: {name: val/loss}\nearly_terminate: {type: hyperband, min_iter: 2}\n"
    write("w.yaml", text + "parameters: {opt: {parameters: {lr: {values: [1e-5, 3]}}}}")
    done = call(*PRIVATE_NETWORK, *BINDLAUNCH, "sweep", "w.yaml", "--parallel", 1, "--format", "json")
    good, bad = json.loads(output(done))["trials"]
    assert (good["state"], good["metrics"], bad["state"]) == ("succeeded", {"val/loss": 1e-5 / 1000}, "stopped")
    mean = json.loads(output(run("sweep", "w.sweep", "--reduce", "mean", "--format", "json")))["trials"][0]["metrics"]
    assert mean["val/loss"] == pytest.approx(statistics.mean(1e-5 / step for step in range(1, 1001)), abs=1e-15)


@pytest.mark.long
@needs.module("wandb")
@needs.namespaces
def test_a_real_run_has_what_the_agent_gives_and_its_summary_counts():
    from wandb.proto.wandb_internal_pb2 import Record

    script = """
        import json, os, wandb
        run = wandb.init(project="ignored")
        run.define_metric("top", summary="max")
        run.define_metric("two", summary="min,max")
        for value in (1, 3, 2):
            run.summary["early"] = 9
            run.log(dict.fromkeys(("set", "top", "two", "early"), value) | {"lost": value if value != 2 else None})
        run.summary["set"] = 7
        run.summary["only"] = {"x": 0.5}
        json.dump([run.project, run.entity, run.id == os.environ["WANDB_RUN_ID"], run.sweep_id], open("seen", "w"))
        run.finish()
    """
    write("t.py", script)
    write("w.yaml", "program: t.py\nmethod: grid\nproject: p\nentity: e\nparameters: {a: {value: 1}}")
    expected = {"set": 7, "top": 3, "two.min": 1, "early": 2, "only.x": 0.5}
    goals = [f"--goal={name}=max" for name in (*expected, "lost")]
    done = call(*PRIVATE_NETWORK, *BINDLAUNCH, "sweep", "w.yaml", *goals, "--format", "json")
    assert json.loads(output(done))["trials"][0]["metrics"] == expected and "the last 'lost' is 'null'" in done.stderr
    assert json.loads(read("seen")) == ["p", "e", True, wandb_agent.sweep_id("w.sweep")]

    # For `wandb sync`, the run is in no sweep, and the checksums hold.
    (path,) = Path().glob("w.sweep/*/wandb/offline-*/*.wandb")
    runs = [Record.FromString(each).run for each in wandb_log.Logged("", str(path))._new_records()]
    assert {(each.project, each.sweep_id) for each in runs if each.run_id} == {("p", "")}
    data = path.read_bytes()
    for start, _, chunk in wandb_log._chunks(str(path), 7):
        assert int.from_bytes(data[start : start + 4], "little") == zlib.crc32(data[start + 6 : start + 7] + chunk)


APP = """
    import os, hydra
    from omegaconf import OmegaConf

    @hydra.main(config_path=".", config_name="config", version_base=None)
    def main(config):
        with open("ran", "a") as file:
            file.write(repr(OmegaConf.to_container(config, resolve=True)) + "\\n")

    main()
"""


@needs.module("hydra")
@pytest.mark.parametrize(
    ("section", "overrides"),
    [
        ("", ["a=range(0.1,0.3,0.1)", "b='x,y',[1,2]", "+c=choice(7)", "+e=null", "~gone", "++d=${a}\\,z"]),
        ("hydra: {mode: MULTIRUN, sweeper: {params: {a: 'range(2)', b: '7,8,9'}}}", ["b=5"]),
    ],
)
def test_a_multirun_gives_the_configurations_that_hydra_itself_gives(section, overrides):
    write("app.py", APP)
    write("config.yaml", "a: 0\nb: 0\ngone: 1\n" + section)
    output(call(sys.executable, "app.py", "-m", *overrides))
    expected = read("ran")
    Path("ran").unlink()
    output(run("sweep", "--parallel", 1, *(["config.yaml"] if section else []), "--", "app.py", "-m", *overrides))
    assert read("ran") == expected and len(list(Path().glob("*.sweep/*/hydra/.hydra"))) == expected.count("\n") > 1


@needs.module("hydra")
def test_the_hydra_style_passes_null_and_awkward_folders():
    write("app.py", APP)
    write("config.yaml", "a: 0\nb: 0")
    write("g.yaml", "command: app.py\nhyperparameters: {a: [null]}\ndefault_parameters: {b: '{trial_dir}'}")
    output(run("sweep", "g.yaml", "--style", "hydra", "--dir", "it's, (here)"))
    (saved,) = Path("it's, (here)").absolute().glob("*/hydra/.hydra/config.yaml")
    assert yaml.safe_load(read(saved)) == {"a": None, "b": str(saved.parents[2])}


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("a=glob(*)", "glob"),
        ("a=sort(1,2)", "sort"),
        ("hydra/launcher=joblib", "hydra/launcher"),
        ("a='1", "not closed"),
        ("a=[1,2", "not closed"),
        ("a=1),2", "not closed"),
        ("a=1,", "a value is missing"),
        ("a=choice()", "a value is missing"),
        ("a=range(1,1e9)", "1000000"),
    ],
)
def test_what_hydras_overrides_cannot_have_is_named(override, said):
    with pytest.raises(InputError, match=said):
        hydra.read_overrides(["app.py", override])


def test_a_parameter_that_a_hydra_config_leaves_empty_is_refused():
    with pytest.raises(InputError, match="'a' has no values"):
        hydra.read_overrides(["app.py"], YamlFile("hydra:\n sweeper:\n  params:\n   a:\n   b: 1", "c.yaml"))


def test_ranges_are_limited_together(monkeypatch):
    for module in (hydra, wandb):
        monkeypatch.setattr(module, "MAX_TRIALS", 15)
    with pytest.raises(InputError, match=r"'b=range.*more than 15 values"):
        hydra.read_overrides(["app.py", "a=range(9)", "b=range(9)"])
    with pytest.raises(InputError, match="more than 15 values"):
        from_wandb("method: grid\nparameters: {a: &a {distribution: q_uniform, min: 1, max: 9}, b: *a}")


def test_an_interval_is_a_range_for_a_search():
    line = ("--search-type", "random", "--trials", 20, "--print", "--multirun", "--", "python", "-m", "app")
    lines = output(run("sweep", *line, "lr=tag(log,interval(1e-4,1))", "n=int(interval(1,2))")).splitlines()
    assert all(each.startswith("python -m app lr=") for each in lines) and len(set(lines)) == 20
    assert {each.split()[4] for each in lines} == {"n=1", "n=2"}


SEARCH = """
    defaults:
      - _self_
      - override hydra/sweeper: optuna
      - override hydra/sweeper/sampler: %s
    hydra:
      sweeper:
        sampler: {seed: 1}
        direction: maximize
        n_trials: %d
        params:
          a: %s
          b: choice(-1, 1)
    a: 0
    b: 0
"""
TASK = APP.replace("\n\n    main()", "\n        return config.a * config.b / 3\n\n    main()")


def search_of(*overrides):
    file = hydra.read_overrides(["app.py", *overrides])
    return describe(file, {}, ())


def test_a_config_of_the_optuna_sweeper_is_found_and_becomes_that_search():
    write("app.py", TASK)
    write("config.yaml", SEARCH % ("random", 20, "range(0, 4, 2)"))
    sweep = search_of("-m")
    assert {trial.parameters["a"] for trial in sweep.trials()} == {"0", "2", "4"}
    assert (sweep.options.grid[:3], sweep.options.results.goal) == (("random", 20, 1), (("return_value", -1),))
    sweep = search_of("hydra/sweeper/sampler=tpe", "hydra.sweeper.n_trials=5", "a=interval(0,1)")
    assert (sweep.options.grid[:2], sweep.command) == (("bayes", 5), ("app.py",))
    with pytest.raises(InputError, match="this sweeper is not supported"):
        search_of("hydra/sweeper=ax")


@needs.module("hydra")
@needs.module("optuna")
def test_the_metric_of_a_search_is_what_the_task_returns():
    write("app.py", TASK)
    write("config.yaml", "a: 0\nb: 2")
    line = ("app.py", "-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "a=interval(1,2)")
    results = json.loads(output(run("sweep", "--format", "json", "--", *line)))
    returned = [trial["metrics"]["return_value"] for trial in results["trials"]]
    assert returned == sorted(float(trial["parameters"]["a"]) * 2 / 3 for trial in results["trials"])
    assert len(returned) == 2 and "callbacks" not in " ".join(results["best"]["command"])


SWEEPERS_PYTHON = Path(os.environ.get("HYDRA_SWEEPER_PYTHON", ROOT / ".venv/hydra-sweeper/bin/python"))


@pytest.mark.long
@pytest.mark.skipif(not SWEEPERS_PYTHON.exists(), reason="needs Hydra's Optuna sweeper, which .ci/run-long installs")
@pytest.mark.parametrize(("sampler", "trials"), [("random", 60), ("tpe", 60), ("grid", 20)])
def test_a_search_has_the_points_and_the_best_value_of_the_real_sweeper(sampler, trials):
    write("app.py", TASK)
    text = SEARCH % (sampler, trials, "range(0, 4, 2)")
    write("config.yaml", text.replace("sampler: {seed: 1}", "") if sampler == "grid" else text)
    output(call(SWEEPERS_PYTHON, "app.py", "-m", "hydra.sweep.dir=real"))
    expected = set(read("ran").splitlines())
    Path("ran").unlink()
    results = json.loads(output(run("sweep", "config.yaml", "--format", "json", "--", SWEEPERS_PYTHON, "app.py")))
    best = yaml.safe_load(read("real/optimization_results.yaml"))["best_value"]
    assert set(read("ran").splitlines()) == expected and results["trials"][0]["metrics"] == {"return_value": best}
