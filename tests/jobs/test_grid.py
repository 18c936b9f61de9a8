import os
import shlex
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

from bindlaunch.errors import InputError
from bindlaunch.jobs.jobfile import read_job
from bindlaunch.jobs.sweep.description import describe
from bindlaunch.jobs.sweep.printing import command_lines
from bindlaunch.jobs.yamlfile import YamlFile
from bindlaunch.options.declaration import as_given
from bindlaunch.options.jobs import SWEEP_OPTIONS, TRIAL_OPTIONS
from bindlaunch.userfile import decode
from tests.support import needs
from tests.support.machines import Machine
from tests.support.running import BINDLAUNCH, EXAMPLES, call, output, refusal, run, write


def job(text):
    return read_job(YamlFile(text, "g.yaml"), {})


def sweep(text, **options):
    return describe(job(text), as_given(options, {**SWEEP_OPTIONS, **TRIAL_OPTIONS}), ["p"])


def printed(text, **options):
    return [line[2:] for line in command_lines(sweep(text, **options))]


def axes(*entries):
    return "hyperparameters:\n" + "".join(f"  {entry}\n" for entry in entries)


def test_the_last_axis_varies_fastest_and_the_defaults_follow():
    assert printed("default_parameters: {z: 0.0}\n" + axes("a: [1, 2]", "b_c: [x, y]")) == [
        f"--a {a} --b_c {b} --z 0.0" for a in "12" for b in "xy"
    ]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("fp16: [true, False]", ["--fp16", ""]),
        ("lang: [en, no, on, 'true']", ["--lang en", "--lang no", "--lang on", "--lang true"]),
        ("on: 1", ["--on 1"]),
        (
            "v: [1e-3, 1.0e-3, 0.00001, 3.10, 010, 1:30]",
            [f"--v {v}" for v in ("1e-3", "1.0e-3", "0.00001", "3.10", "010", "1:30")],
        ),
        ("lr: 1e-3", ["--lr 1e-3"]),
        ("lr: [null, 1]", ["", "--lr 1"]),
        ("t: ['a b', '', 'x;y', d*, $HOME]", ["--t 'a b'", "--t ''", "--t 'x;y'", "--t 'd*'", "--t '$HOME'"]),
        ("betas: [[0.9, 0.98]]", ["--betas 0.9 0.98"]),
        ("n: [-1e-3]", ["--n=-1e-3"]),
        ("-w: [-1]", ["-w -1"]),
        ("data: ['~/my data']", ["--data ~/'my data'"]),
        ('t: ["a\\nb"]', ["--t $'a\\nb'"]),
        ("x: {values: [1, 2]}", ["--x 1", "--x 2"]),
        ("x: {min: 0.1, max: 0.3, step: 0.1}", ["--x 0.1", "--x 0.2", "--x 0.3"]),
        ("x: {min: 0, max: 100, step: 50}", ["--x 0", "--x 50", "--x 100"]),
    ],
)
def test_values_keep_their_spelling_and_stay_text(entry, expected):
    assert printed(axes(entry)) == expected


def test_argument_styles():
    text = "default_parameters: {lr: 1e-3, amp: false, betas: [1, 2], name: 'a,b c'}"
    assert printed(text, style="equals") == ["--lr=1e-3 --betas 1 2 '--name=a,b c'"]
    assert printed(text, booleans="value") == ["--lr 1e-3 --amp false --betas 1 2 --name 'a,b c'"]
    *words, folder = shlex.split(printed(text, style="hydra")[0])
    assert words == ["lr=1e-3", "amp=false", "betas=[1,2]", "name='a,b c'"] and folder.startswith("hydra.run.dir=/")
    assert printed("default_parameters: {a: null, hydra.run.dir: null}", style="hydra") == ["a=null"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (axes("a: []"), "line 2: 'a' has no values"),
        (axes("a:"), "line 2: 'a' has no values"),
        (axes("a: [1, 1]"), "line 2: .* twice"),
        (axes("a: {min: 1, max: 2}"), "line 2: .* without a step"),
        (axes("a: {low: 1}"), "line 2: .*'low' is not supported"),
        (axes("a: [1]", "a: [2]"), "line 3: 'a' stands on line 2 too"),
        (axes("a: [1]") + "default_parameters:\n  a: 2", "line 4: 'a' is swept on line 2"),
        (axes("a: [1"), "line 3: .* from line 2"),
        (axes("a: !!python/object/apply:os.system x"), "line 2: the tag"),
        ("default_parameters:\n  a: {b: 1}\n  a.b: 2", "line 3: 'a.b' stands on line 2 too"),
        (axes("a, b: [[1, 2], [3]]"), "line 2: linked axes need 2 values"),
        (axes("a, b: [[1, 2]]", "b: 3"), "line 3: 'b' is swept on line 2"),
        (axes("lr: [1, 2]") + "exclude:\n  - {lrr: 1}", "line 4: 'lrr' is not an axis; did you mean lr"),
        ("variables:\n  A: x{B}\n  B: y{A}", "line 2: .*A -> B -> A"),
        ("variables: {H: 48}\nslurm:\n  time: {H}", "line 3: slurm: --time.*no unit"),
        ("default_parameters:\n  out: {A}/x", "line 2: .*put quotes around"),
        (
            "variables:\n  A0: xxxxxxxx\n" + "".join(f"  A{n + 1}: x{{A{n}}}{{A{n}}}\n" for n in range(50)),
            "line 16: its var",
        ),
        ("hyperparameter: {}", "line 1: .*did you mean hyperparameters?"),
        ("launch:\n  cpu: fast", "line 2: launch: --cpu"),
        ("command: a | b", "line 1: .*no shell"),
        ("command: |\n  a\n  b", "line 1: .*no shell"),
        ("command: A=1 b", "line 1: .*env"),
        (axes("a: [1]") + "default_parameters:\n  --a: 2", "line 4: '--a' is swept"),
        ("format: 3", "line 1: .*upgrade"),
        ("- a", "line 1"),
        ("a: " + "[" * 5000, "line 1: it nests"),
    ],
)
def test_errors_name_file_and_line(text, message):
    with pytest.raises(InputError, match=f"^g.yaml, {message}"):
        printed(text)


def test_aliases_work_and_ones_that_explode_are_refused():
    assert printed("x-base: &base {a: 1, b: 2}\ndefault_parameters: {<<: *base, b: 3}") == ["--a 1 --b 3"]
    wide = (
        f"x-v: &v [{', '.join(map(str, range(1000)))}]\n"
        f"hyperparameters: {{{', '.join(f'k{n}: *v' for n in range(1000))}}}"
    )
    deep = "x-0: &m0 {a: 1}\n" + "".join(f"x-{n}: &m{n} {{<<: [{f'*m{n - 1}, ' * 9}]}}\n" for n in range(1, 12))
    for text in (wide, deep + "default_parameters: *m11", "default_parameters: &self {<<: *self}"):
        with pytest.raises(InputError):
            printed(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(encoding):
    text = (
        "---\r\nhyperparameters:\r\n\tname:\t[é, b]\t# two\r\ndefault_parameters:\r\n"
        "\xa0\xa0steps:\xa0100\xa0 \r\n\r\n...\r\n"
    )
    assert printed(decode(text.encode(encoding), "g.yaml")) == ["--name 'é' --steps 100", "--name b --steps 100"]
    assert "line 5" in job(decode(text.encode(encoding), "g.yaml")).warnings[0].text


def test_a_file_as_it_is_pasted_or_half_edited():
    text = "```yaml\ndefault_parameters:\n  a: 'x:\ty'\n\tb: 2\n  forgotten:\n```\n"
    assert printed(text) == ["--a 'x:\ty' --b 2"]
    assert "line 5: 'forgotten' has no value" in job(text).warnings[0].text


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"a\",' + '\tb"', 'a",\tb'),
        ('"a\n\tb,\tc:\xa0d"', "a b,\tc:\xa0d"),
        ("'it''s -\tso'", "it's -\tso"),
        ("[it's, 'a,\tb']", ("it's", "a,\tb")),
    ],
)
def test_a_tab_within_quotes_is_kept(written, value):
    file = job(f"# don't\ndefault_parameters:\n\tx:\t{written}\n\ty:\t'z'\t# so")
    assert (file.defaults, file.warnings) == ({"x": value, "y": "z"}, ())


@pytest.mark.parametrize("start", ["", ">\n  ", "|\n  ", ">- # a \\ b\n  ", "'", '"'])
@pytest.mark.parametrize("end", ["\n", " \n"])
def test_a_backslash_continues_a_command_in_every_style(start, end):
    command = f"python my\\ t.py \\{end}  --a 1 \\{end}  --b c\\\\"
    command = command.replace("\\", "\\\\") if start == '"' else command
    text = f"command: {start}{command}{start if len(start) == 1 else ''}\n"
    assert job(text).command == ("python", "my t.py", "--a", "1", "--b", "c\\")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (axes("lr: 0.1, 0.2"), "'0.1, 0.2' is one value; write [0.1, 0.2]"),
        (axes("opt: adam,sgd"), "write [adam, sgd]"),
        (axes("lr: [0.1\uff0c0.2]"), "write [0.1, 0.2]"),
        (axes("lr: \u30100.1\u30010.2\u3011"), "write [0.1, 0.2]"),
        (axes("lr: [0.1 0.2]"), "write [0.1, 0.2]"),
        ("default_parameters:\n  betas: (0.9, 0.98)", "write [0.9, 0.98]"),
        (axes("n: [“a”]"), "curly quotes, which are passed on as text; write ' or \""),
        (axes("“n”: [a]"), "curly quotes"),
        ("---\ncommand: echo --name=“a b”", "curly quotes"),
        ("---\ncommand: sh\xa0t.sh", "non-breaking"),
        ("---\ncommand: [echo, “a”]", "curly quotes"),
    ],
)
def test_a_likely_slip_gets_a_warning_with_the_way_to_write_it(text, said):
    (warning,) = map(str, job(text).warnings)
    assert warning.startswith("g.yaml, line 2: ") and said in warning


def test_a_command_that_is_a_placeholder_stays_one():
    assert job("command: {trial_id}").command == ("{trial_id}",)


def test_commas_and_quotes_that_are_meant_get_no_warning():
    text = axes("a: '0.1, 0.2'", "b: ['“a”', l\u2019eau]", "c:\n    - 64,128") + "default_parameters:\n  gpus: 0,1"
    assert job(text).warnings == ()


def test_ids_do_not_depend_on_the_order_or_the_size_of_the_grid():
    small, large = (
        {trial.id for trial in sweep(text).trials()}
        for text in (axes("a: [1, 2]", "b: 3"), axes("b: [3]", "a: [0, 2, 1]"))
    )
    assert len(small) == 2 and small < large


def test_the_id_of_a_stored_trial_never_changes():
    (trial,) = sweep(axes("lr: 1e-3") + "default_parameters: {amp: true, betas: [1, 2]}").trials()
    assert trial.id == "7b43a40e23909e46"


def test_a_random_search_is_seeded_distinct_and_keeps_its_earlier_trials():
    text = axes(
        "lr: {min: 1e-5, max: 1e-1, log: true}", "depth: {min: 2, max: 9}", *(f"k{n}: [1, 2, 3]" for n in range(40))
    )
    few, more, other = (
        printed(text, search_type="random", trials=n, seed=seed) for n, seed in ((5, 0), (200, 0), (5, 1))
    )
    assert few == more[:5] != other and len(set(more)) == 200
    rates = sorted(float(line.split()[1]) for line in more)
    assert 1e-5 <= rates[0] < rates[100] < 1e-2 < rates[-1] <= 1e-1 and {line.split()[3] for line in more} == set(
        "23456789"
    )
    assert sorted(printed(axes("a: [1, 2, 3]"), search_type="random", trials=99)) == ["--a 1", "--a 2", "--a 3"]


def test_a_grid_is_never_built():
    assert (
        len(
            list(islice(command_lines(sweep(axes(*(f"k{n}: {{min: 1, max: 1000000, step: 1}}" for n in range(9))))), 3))
        )
        == 3
    )


def test_a_shell_reads_the_printed_line_back_as_the_trials_arguments():
    write("g.yaml", 'default_parameters: {a: "it\'s $x `y` \\"z\\"\\n\\\\", data: ~/d*}')
    target = ("--", sys.executable, "-c", "import sys; print(sys.argv[1:])")
    (line,) = output(run("sweep", "g.yaml", "--print", *target)).splitlines()
    output(run("sweep", "g.yaml", *target))
    expected = str(["--a", 'it\'s $x `y` "z"\n\\', "--data", os.path.expanduser("~/d*")]) + "\n"
    assert output(call("bash", "-c", line)) == next(Path().rglob("attempt-1.log")).read_text() == expected


def test_printing_into_a_closed_pipe_ends_quietly():
    write("g.yaml", axes("a: {min: 1, max: 1e9, step: 1}"))
    done = call(
        "sh",
        "-c",
        '"$@" | head -1',
        "-",
        *BINDLAUNCH,
        "sweep",
        "g.yaml",
        "--print",
        "p",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert done.stdout == "p --a 1\n"


def test_param_file_prints_as_the_generator_does():
    write("g.yaml", axes("a: [1, 2]") + "default_parameters: {job_name: mine, z: 1}")
    first, second = (line.split() for line in output(run("sweep", "--param_file", "g.yaml")).splitlines())
    assert (
        " ".join(first) == f"deepspeed run_pretraining.py --a 1 --current_run_id {first[5]} --job_name mine --z 1"
        and first[5] != second[5]
    )
    given = output(
        run("sweep", "--param_file=g.yaml", "--init_cmd", "srun $X", "--job_name", "b", "--search_type", "grid")
    )
    assert given.startswith("srun $X --a 1 ") and given.endswith(" --job_name b --z 1\n") and os.listdir() == ["g.yaml"]
    assert "--trials" in refusal(run("sweep", "--param_file", "g.yaml", "--search_type", "random"))


@pytest.mark.parametrize(
    ("model", "options", "ending"),
    [
        ("Tesla P100-PCIE-16GB", (), "-w 13000 --devices 0 1 2 3"),
        ("Tesla V100-SXM2-32GB", ("--devices", "2,3"), "-w 24000 --devices 0 1"),
        ("NVIDIA A100", ("--nproc-per-node", 1), "-w 10000 --devices 0"),
        (None, (), "-w 10000 --cpu-threads 8"),
    ],
)
def test_parameters_that_depend_on_the_device(model, options, ending):
    machine = Machine()
    for bus in range(1, 5) if model else ():
        machine.nvidia(bus, 0, model=model)
    command = ("sweep", EXAMPLES / "sweeps/translate.yaml", "--print", "--topology", machine.write())
    done = run(*command, *options)
    assert output(done).endswith(f" {ending}\n") and ("run on CPUs" in done.stderr) == (model is None)
    assert model or "needs an accelerator" in refusal(run(*command, "--devices-per-rank", 4))


@needs.outside_files
def test_published_grid_files():
    samples = needs.OUTSIDE / "samples/sweeps"
    for path in samples.glob("*.actual.txt"):
        ours = output(
            run(
                "sweep",
                "--param_file",
                str(path).replace(".actual.txt", ".yaml"),
                "--job_name",
                "bert_large_experiment",
            )
        )
        words, theirs = ours.split(), path.read_text().split()
        assert [word if other != "RUN_ID" else other for word, other in zip(words, theirs)] == theirs and len(
            words
        ) == len(theirs)
    assert output(run("sweep", "--param_file", samples / "budget-bert-fork-no-axes.yaml")).count("\n") == 1
    for name, count in (("wandb-grid", 27), ("wandb-nested", 8), ("wandb-hyperband", 27)):
        assert output(run("sweep", samples / f"{name}.yaml", "--print")).count("\n") == count
    assert "glob() is not supported" in refusal(run("sweep", samples / "hydra-basic-sweep.yaml", "--print", "p"))


def test_ids_follow_the_spelling_of_the_arguments_and_not_the_device_cases():
    def ids(text, **options):
        return [trial.id for trial in sweep(axes("a: 1") + text, **options).trials()]

    assert ids("") == ids("device_parameters: {H100: {w: 3}}") == ids("", style="space") != ids("", style="hydra")


def test_quoted_operators_blocks_and_home_folders_in_a_file():
    file = job("command: tr ';' ,\ndefault_parameters:\n  t: |\n    a:\tb \nsweep: {dir: ~/runs}")
    assert (file.command, file.defaults) == (("tr", ";", ","), {"t": "a:\tb \n"})
    assert file.sweep["dir"] == os.path.expanduser("~/runs")


@pytest.mark.parametrize(
    "entry", ["opt: \xa0adam", "opt:\xa0\xa0adam", "opt: [\xa0adam\xa0 ]", "opt: adam\xa0  # usual"]
)
def test_non_breaking_spaces_around_a_value_are_dropped_with_a_warning(entry):
    assert printed(axes(entry)) == ["--opt adam"] and "line 2" in job(axes(entry)).warnings[0].text


def test_the_printed_line_of_a_script_runs_in_a_shell():
    write("train.py", "import sys; print(sys.argv[1:])")
    line = output(run("sweep", write("g.yaml", "command: train.py\n" + axes("a: 1")), "--print"))
    assert output(call("sh", "-c", line)) == "['--a', '1']\n"


def test_what_the_locale_cannot_spell_is_printed_as_the_file_has_it():
    Path("g.yaml").write_bytes(axes("a: \u4e2d\U0001f600").encode())
    done = run("sweep", "g.yaml", "--print", "--", "p", env={"PYTHONIOENCODING": "gbk"}, text=False)
    assert done.stdout == "p --a '\u4e2d".encode("gbk") + "\U0001f600'\n".encode()
