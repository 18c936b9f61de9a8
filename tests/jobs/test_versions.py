"""A sweep whose code or settings have changed since trials finished."""

import json
from pathlib import Path

import pytest

from bindlaunch.jobs.sweep import code
from tests.support.running import output, read, refusal, run, write

GRID = "command: sh trial.sh\nsweep: {parallel: 1}\nhyperparameters: {x: [%s]}"


def versions():
    trials = json.loads(output(run("sweep", "g.yaml", "--results", "--format", "json")))["trials"]
    return [trial["version"] for trial in trials]


def test_a_change_stops_the_sweep_and_is_named_and_other_edits_do_not():
    write("trial.sh", "echo $2 >> ran")
    write(".env", "B=1\nC=$NODE")
    sweep = ("sweep", write("g.yaml", GRID % "1"), "--env", "A=1", "--env-file", ".env")
    output(run(*sweep, env={"NODE": "a"}))
    write(".env", "C=$NODE\n# a comment\nB=1")
    write("g.yaml", GRID % "1, 2")
    output(run(*sweep, "--timeout", "1h", "--nproc-per-node", 1, env={"NODE": "b"}))
    assert versions() == [1, 1]

    write("g.yaml", GRID % "1, 2, 3")
    said = refusal(run(*sweep, "--env", "A=2"))
    assert (
        "the variable A has changed since 2 finished trials" in said and "--rerun" in said and "--keep-results" in said
    )
    write(".env", "B=2\nC=$NODE")
    write("trial.sh", "echo $2 new >> ran")
    said = refusal(run(*sweep, "--nproc-per-node", 2))
    assert "the variable B, --nproc-per-node, trial.sh have changed" in said and read("ran") == "1\n2\n"


def test_kept_results_show_their_version_and_a_rerun_keeps_the_earlier_logs():
    write("trial.sh", "echo old")
    output(run("sweep", write("g.yaml", GRID % "1")))
    write("trial.sh", "echo new")
    done = run("sweep", write("g.yaml", GRID % "1, 2"), "--keep-results")
    assert "version" in output(done).split() and "version 2 differs from 1 in trial.sh" in done.stderr
    assert "nothing ran" in run("sweep", "g.yaml").stderr and versions() == [1, 2]
    write("trial.sh", "echo newer")
    assert "since 2 finished trials" in refusal(run("sweep", "g.yaml"))
    assert "version" not in output(run("sweep", "g.yaml", "--rerun"))
    assert sorted(map(read, Path().rglob("attempt-*.log"))) == ["new\n", "newer\n", "newer\n", "old\n"]


def test_a_config_counts_for_the_trials_that_name_it_and_an_output_for_none():
    for name in ("a.yaml", "b.yaml", "out.json"):
        write(name, "1")
    write("trial.sh", "echo $2 > out.json")
    output(run("sweep", write("g.yaml", GRID % "a.yaml, b.yaml")))
    assert "nothing ran" in run("sweep", "g.yaml").stderr and versions() == [1, 1]
    write("b.yaml", "2")
    assert "b.yaml has changed since 1 finished trial" in refusal(run("sweep", "g.yaml"))


FILES = {
    "run.sh": '# python unused.py\npython "$HERE/tools/train.py"',
    "tools/train.py": """
        import json, beside as b
        from pkg.a import (
            one,  # a comment
        )
        from spaced import (first, second)
        sys.path.append("lib")

        def later():
            import in_lib, yaml
            importlib.import_module(f"plugins.{name}")
            open("settings.toml"), open("results.json")
    """,
    "tools/beside.py": "import top",
    "top.py": "",
    "pkg/__init__.py": "",
    "pkg/a.py": "",
    "pkg/inner/__init__.py": "",
    "spaced/first.py": "from .sibling import x",
    "spaced/second.py": "",
    "spaced/sibling.py": "",
    "lib/in_lib.py": "",
    "plugins/any.py": "",
    "settings.toml": "",
}
HYDRA_FILES = {
    "app.py": '@hydra.main(config_path="conf", config_name="main")',
    "conf/main.yaml": "defaults:\n  - model: small\nother: 1",
    "conf/model/small.yaml": "_target_: nets.Small",
    "conf/experiment/x.yaml": "",
    "nets.py": "",
}


@pytest.mark.parametrize(
    ("words", "used"),
    [
        (["bash", "run.sh"], FILES),
        (["python", "-m", "spaced.first"], ["spaced/first.py", "spaced/sibling.py"]),
        (["app.py", "+experiment"], HYDRA_FILES),
    ],
)
def test_the_files_that_a_command_uses(words, used):
    unused = dict.fromkeys(("unused.py", "results.json", "spaced/third.py", "conf/other/a.yaml"), "")
    for name, text in {**FILES, **HYDRA_FILES, **unused}.items():
        write(name, text)
    code._places.cache_clear(), code._package.cache_clear()
    assert sorted(code.own_files(words, [])) == sorted(used)


def test_variables_from_a_pipe_count_too():
    write("trial.sh", "echo $A >> ran")
    sweep = ("sweep", write("g.yaml", GRID % "1"), "--env-file", "/dev/stdin")
    output(run(*sweep, input="A=1"))
    assert "the variable A has changed" in refusal(run(*sweep, input="A=2")) and read("ran") == "1\n"
