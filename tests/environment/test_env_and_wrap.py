"""--env, --env-file and --wrap."""

from pathlib import Path

import pytest

import bindlaunch
from tests.support.machines import four_gpus
from tests.support.running import call, lines, output, planned, read, refusal, run, write

TWO = ("--vendor", "none", "--nproc-per-node", 2)


def test_a_variable_is_filled_in_wins_over_ours_and_meets_no_shell():
    options = ["--env", "A=r{rank}/{other} $HOME `x`=*", "--env", "OMP_NUM_THREADS=7", "--env", "EMPTY="]
    assert lines(run(*TWO, *options, "sh", "-c", 'echo "$A $OMP_NUM_THREADS ${EMPTY-unset}."')) == [
        f"r{rank}/{{other}} $HOME `x`=* 7 ." for rank in (0, 1)
    ]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_of_variables_as_users_save_it(encoding, end):
    text = ["# keys", "", "export A='x y'", "B = ${OUTER}/é # why", 'C="{rank}"', "D=file"]
    Path("job.env").write_bytes(end.join(text).encode(encoding))
    done = run(*TWO, "--env", "D=typed", "--env-file", "job.env", "sh", "-c", 'echo "$A|$B|$C|$D"', env={"OUTER": "o"})
    assert lines(done) == [f"x y|o/é|{rank}|typed" for rank in (0, 1)]


def test_a_file_of_variables_is_expanded_as_a_shell_would():
    write("first.env", "A=$OUTER:$A/bin\nEMPTY=")
    write(
        "second.env",
        r"""
        B="${A}x $A.y"
        C='$A ${A}'
        D=${EMPTY:-${OUTER}/d}${A:-no}
        E=/lib${OUTER:+:$OUTER}${UNSET:+:$UNSET}
        F="\$A costs 5$"
        """,
    )
    env = {"OUTER": "$EMPTY", "A": "a"}
    done = run("--env-file", "first.env", "--env-file", "second.env", "printenv", *"ABCDEF", env=env)
    by_shell = call("sh", "-ac", ". ./first.env; . ./second.env; printenv A B C D E F", env=env)
    assert (output(done), done.stderr) == (output(by_shell), "")


def test_a_dollar_that_names_no_variable_is_said_without_the_value():
    done = run("--env-file", write("job.env", "NEW=$NEW:x\nPASSWORD=pa$sword"), "true")
    assert done.stderr.count("is not set") == 1 and "line 2" in done.stderr and "sword" not in done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "exec --env-file job.env",
        "run --env-file job.env --log-dir logs",
        "run --env-file job.env --warm",
        "run --env-file job.env --follow",
        "sweep job.yaml",
        "sweep job.yaml --warm",
    ],
)
def test_a_value_that_the_locale_cannot_spell_arrives_as_utf_8(line):
    Path("job.env").write_bytes("A=é".encode())
    Path("job.yaml").write_bytes("hyperparameters: {a: [é]}\nenv: {A: '{a}'}".encode())
    Path("save.py").write_text("import os, pathlib; pathlib.Path('seen').write_bytes(os.environb[b'A'])")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "cold" not in (done := run(*line.split(), "save.py", env=ascii_only, encoding="utf-8")).stderr
    assert (done.returncode, Path("seen").read_bytes()) == (0, "é".encode())


@pytest.mark.parametrize(
    "line",
    [
        "s3cret",
        "A='s3cret",
        "my key=s3cret",
        "A=${s3cret%x}",
        "A=s3cret" + "$PATH" * 100_000,
        "A=s3cret" + "x" * 100_000,
    ],
    ids=lambda line: line[:12],
)
def test_a_bad_line_is_named_and_not_shown(line):
    write("job.env", f"A=1\n\n{line}\n")
    message = refusal(run("--env-file", "job.env", "true"))
    assert "job.env, line 3" in message and "s3cret" not in message


def test_a_visibility_variable_that_could_undo_the_binding_is_said():
    def notes(value):
        return planned("--topology", machine, "--env", f"CUDA_VISIBLE_DEVICES={value}")["notes"]

    machine = four_gpus().write()
    assert "--devices" in notes("2,3")[0] and not notes("{device_ids}")


def test_only_the_chosen_ranks_are_wrapped_and_the_wrapper_is_bound():
    write("profile", '#!/bin/sh\necho "$BINDLAUNCH_CPUS" > "$1"; shift; exec "$@"', 0o755)
    options = (*TWO, "--wrap", "./profile 'r {rank}.out'", "--wrap-ranks", 1)
    assert lines(run(*options, "--rank-dir", "R{rank}", "true")) == []
    assert [str(path) for path in Path().glob("*/*.out")] == ["R1/r 1.out"]
    assert read("R1/r 1.out").strip() == planned(*options)["ranks"][1]["env"]["BINDLAUNCH_CPUS"]


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--env", "DEBUG"], 125, "NAME=VALUE"),
        (["--wrap", "nsys > log"], 125, "no shell"),
        (["--wrap", "no-such-profiler"], 127, "no-such-profiler"),
        (["--wrap-ranks", "0"], 125, "add --wrap"),
        (["--wrap", "env", "--wrap-ranks", "2"], 125, "choose from 0-1"),
    ],
)
def test_mistakes(options, status, cause):
    assert cause in refusal(run(*TWO, *options, "true"), status)


def test_the_api_takes_a_mapping_and_a_list():
    (rank,) = bindlaunch.make_plan(["true"], env={"A": 1}, wrap=["env", "B=it's so"]).ranks
    assert (rank.env["A"], rank.argv) == ("1", ("env", "B=it's so", "true"))


def test_trials_take_them_with_their_own_placeholders():
    write("grid.yaml", "command: [sh, -c, 'echo $OUT > $OUT/seen']\nhyperparameters: {a: [1]}")
    output(run("sweep", "grid.yaml", "--env", "OUT={trial_dir}"))
    (seen,) = Path().glob("grid.sweep/*/seen")
    assert read(seen).strip() == str(seen.parent.absolute())


def test_a_secret_reaches_the_rank_and_not_the_run_record():
    write("job.env", "HF_TOKEN=s3cret\nSEED=7")
    assert output(run("--env-file", "job.env", "--log-dir", "logs", "sh", "-c", "echo ${#HF_TOKEN}")) == "6\n"
    (record,) = Path().glob("logs/*/run.json")
    assert "s3cret" not in read(record) and '"SEED": "***"' in read(record)
