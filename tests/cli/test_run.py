import json
import os
import socket
import sys
import venv

import pytest

from tests.support import needs
from tests.support.machines import Machine, dgx_a100, four_gpus
from tests.support.running import BINDLAUNCH, ROOT, call, lines, output, planned, refusal, run, write

ARGV = "import json, sys\nsys.stdout.write(json.dumps(sys.argv[1:]) + '\\n')\n"


def environments(*arguments, **options):
    done = run(
        "--label", *arguments, sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))", **options
    )
    return [json.loads(line.partition(" ")[2]) for line in lines(done)]


def arguments_of(done):
    return [json.loads(line) for line in lines(done)]


def test_a_launch_that_goes_as_asked_prints_nothing():
    done = run("true")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_environment_contract():
    first, second = environments(
        "--nproc_per_node", 2, env={"TORCHELASTIC_USE_AGENT_STORE": "True", "RANK": "9", "KEPT": "é"}
    )
    expected = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK", "RANK_ID", "DEVICE_ID", "GROUP_WORLD_SIZE"), "1")
    expected.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE", "RANK_SIZE"), "2"))
    expected.update(
        GROUP_RANK="0", ROLE_NAME="default", MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="False", KEPT="é"
    )
    assert {name: second[name] for name in expected} == expected
    assert (
        first["MASTER_PORT"] == second["MASTER_PORT"]
        and first["TORCHELASTIC_ERROR_FILE"] != second["TORCHELASTIC_ERROR_FILE"]
    )


def test_a_busy_port_is_refused_if_it_was_asked_for_and_avoided_if_not():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        assert f"port {port} is in use" in refusal(run("--master-port", port, "touch", "started"))
        assert environments(env={"MASTER_PORT": port})[0]["MASTER_PORT"] != port
    assert not os.path.exists("started")


def test_several_nodes_by_hand_and_the_address_is_passed_on_unchanged():
    ranks = environments(
        "--nnodes", 3, "--node_rank", 2, "--nproc_per_node", 2, "--master_addr", "127.0.0.9", "--master_port", 1234
    )
    names = ("RANK", "WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
    assert [[env[name] for name in names] for env in ranks] == [[rank, "6", "2", "127.0.0.9", "1234"] for rank in "45"]


def test_a_kubeflow_pod_needs_no_options():
    pod = {
        "PET_NNODES": "2",
        "PET_NODE_RANK": "1",
        "PET_NPROC_PER_NODE": "2",
        "PET_MASTER_ADDR": "job-0.job",
        "PET_MASTER_PORT": "23456",
    }
    ranks = planned(env={**pod, "RANK": "1", "WORLD_SIZE": "2"})["ranks"]
    assert [(rank["rank"], rank["env"]["MASTER_ADDR"], rank["env"]["WORLD_SIZE"]) for rank in ranks] == [
        (n, "job-0.job", "4") for n in (2, 3)
    ]


def test_what_follows_the_target_reaches_the_rank_byte_for_byte():
    words = ["--mo", "0.9", "--log", "--", "-m", "", "a b", "$$", "${local_rank}", "{rank}", "*", "--help", "\udcff"]
    script = write("argv.py", ARGV)
    assert (
        arguments_of(run(script, *map(os.fsencode, words)))
        == arguments_of(run("--", script, *map(os.fsencode, words)))
        == [words]
    )


def test_expand_fills_in_placeholders_and_leaves_other_braces():
    words = ["{rank}/{world_size}", "{device_ids}", "--gpus={device_ids}", "{cores}", '{"a": {lr}}', "${local_rank}"]
    plan = planned(
        "--topology", four_gpus().write(), "--nproc-per-node", 2, "--devices-per-rank", 2, "--expand", "prog", *words
    )
    assert plan["ranks"][1]["argv"] == ["prog", "1/2", "2", "3", "--gpus=2,3", "4", '{"a": {lr}}', "1"]


@pytest.mark.parametrize(("style", "passed"), [("dash", "--local-rank=0"), ("underscore", "--local_rank=0")])
def test_the_local_rank_is_passed_only_on_request(style, passed):
    assert arguments_of(run("--local-rank-arg", style, write("argv.py", ARGV), "x")) == [[passed, "x"]]
    assert arguments_of(run("--local-rank-arg", style, "python", "-B", "argv.py", "x")) == [[passed, "x"]]


def test_only_the_first_word_names_a_command():
    write("bin/tune", "echo mine", 0o755)
    path = {"PATH": f"bin:{os.environ['PATH']}"}
    assert [output(run(*before, "tune", env=path)) for before in (["run"], ["--"], ["--cpu=off"])] == ["mine\n"] * 3


def test_modules_and_the_choice_of_interpreter():
    write("argv.py", ARGV)
    assert arguments_of(run("-m", "argv", "-m")) == [["-m"]]
    assert output(run("argv.py", "x", env={"PYTHON_EXEC": "echo"})) == "-u argv.py x\n"
    assert output(run("--no-python", write("tool.py", "#!/bin/sh\necho shell", 0o755))) == "shell\n"


@pytest.mark.parametrize(
    ("marker", "expected"), [("pipx_metadata.json", "project"), ("uv-receipt.toml", "project"), ("other", "tool")]
)
def test_a_command_in_a_tool_environment_uses_the_python_on_path(marker, expected):
    venv.create("tool", symlinks=True)
    write(f"tool/{marker}", "")
    write("project/bin/python", "#!/bin/sh\necho project", 0o755)
    command = write("tool/bin/bindlaunch", "from bindlaunch.cli.main import main\nmain()\n")
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "PATH": f"{command.parent}:project/bin"}
    assert (
        output(call(command.with_name("python"), command, write("which.py", "print('tool')"), env=env))
        == f"{expected}\n"
    )


def test_files_of_the_job_do_not_shadow_our_imports():
    for name in ("signal", "select", "click", "gettext"):
        write(f"{name}.py", "raise SystemExit(9)")
    assert run("--label", "true").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "status", "hint"),
    [
        ((), 125, "--help"),
        (("--nproc-per-node", 2), 125, "nothing to run"),
        (("--nproc-per-node",), 125, "requires an argument"),
        (("--nproc", 2, "true"), 125, "did you mean --nproc-per-node?"),
        (("--lable", "true"), 125, "did you mean --label?"),
        (("--nproc-per-node", 0, "true"), 125, "1 to 4096"),
        (("--cpu", "exlusive", "true"), 125, "did you mean exclusive?"),
        (("--cpu", "missing.sh", "true"), 125, "missing.sh"),
        (("--cpu-list", "0-99999999999", "true"), 125, "65535"),
        (("--cpu-list", "60000", "true"), 125, "leaves no CPU"),
        (("--devices", "best", "true"), 125, "best:4"),
        (("--grace", "soon", "true"), 125, "5m"),
        (("--no-membind", "--mem", "node", "true"), 125, "only one"),
        (("--stdin-rank", 3, "true"), 125, "local ranks are 0"),
        (("--topology", "missing", "true"), 125, "missing"),
        (("--log-dir", "/dev/null/x", "true"), 125, "cannot create"),
        (("--nnodes", 2, "true"), 125, "--master-addr"),
        (("--node-rank", 1, "true"), 125, "--nnodes 2"),
        (("--nnodes", "4:1", "true"), 125, "smaller number first"),
        (("--nnodes", "1:4", "--join", "off", "true"), 125, "--no-python bindlaunch exec"),
        (("--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "h", "--join=off", "true"), 125, "--node-rank"),
        (("missing.py",), 127, "missing.py"),
        (("no-such-program",), 127, "PATH"),
        (("\N{EN DASH}nproc_per_node", 2, "true"), 127, "two plain hyphens"),
        (("plna",), 127, "did you mean plan?"),
        (("exec", "no-such-program"), 127, "PATH"),
        (("/etc/passwd",), 126, "chmod"),
        (("/etc",), 126, "folder"),
    ],
)
def test_bad_input_gets_one_message(arguments, status, hint):
    assert hint in refusal(run(*arguments), status)


def test_a_program_that_cannot_be_loaded_is_reported_once():
    script = write("crlf.sh", "#!/bin/sh\r\n", 0o755)
    assert "line ends" in refusal(run("--nproc-per-node", 4, "--cpu", "off", script), 127)


def test_exclusive_cores_that_do_not_suffice_are_refused_with_the_numbers():
    two_cores = Machine(sockets=1, cores=2).write()
    assert "8 ranks 1 core each: this job may use 2 cores" in refusal(
        run("plan", "--topology", two_cores, "--nproc-per-node", 8, "--cpu", "exclusive")
    )


def test_an_empty_grant_is_refused():
    assert "no CPU" in refusal(run("plan", "--topology", Machine().granted("99").write()))


def test_verbose_prints_the_table_of_plan():
    assert run("--verbose", "true").stderr == output(run("plan"))


def test_the_keys_of_a_plan():
    plan = planned("--topology", dgx_a100().write(), "--nproc-per-node", 8, "--ib", "single", "train.py")
    rank = plan["ranks"][0]
    assert (plan["format"], plan["notes"], rank["rank"], rank["local_rank"], rank["cpus"][:2]) == (
        1,
        [],
        0,
        0,
        [32, 33],
    )
    assert rank["memory"] == {"policy": "preferred", "nodes": [2, 3]} and rank["argv"] == [
        sys.executable,
        "-u",
        "train.py",
    ]
    assert rank["devices"][0].items() >= {"index": 0, "pci": "0000:07:00.0", "vendor": "nvidia", "node": 3}.items()
    assert rank["nics"][0].items() >= {"name": "mlx5_0", "port": 1}.items() and "PATH" not in rank["env"]


def test_another_system_gets_one_message():
    assert "needs Linux" in refusal(
        call(
            sys.executable,
            "-c",
            "import sys; from bindlaunch.cli.main import main; sys.platform = 'darwin'; main(['true'])",
        )
    )


TORCHRUN_LINES = [
    "--standalone --nnodes=1 --nproc-per-node=2",
    "--nnodes 1:1 --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint localhost:0 --rdzv_id 7 --max_restarts 0",
    "--nproc-per-node 2 --numa-binding node --monitor-interval 5 --start-method spawn --role trainer --run-path",
    "--nproc-per-node 2 --rdzv-conf timeout=900 --local-addr localhost --event-log-handler null --redirects 0 --tee 0",
]


@pytest.mark.parametrize("line", TORCHRUN_LINES)
def test_a_static_torchrun_line_works_with_the_name_changed(line):
    assert arguments_of(run(*line.split(), write("argv.py", ARGV), "--lr", 1)) == [["--lr", "1"]] * 2


@pytest.mark.parametrize("command", ["exec", "run", "plan"])
@pytest.mark.parametrize(
    "line",
    [
        "--cpu=exclusive,nosmt --mem=node --ib=single --cluster=selene",
        "--cpu= --mem= --ib= --cluster=",
        "--cpu=map.sh --mem map.sh",
        "--cpu off --cpu node",
    ],
)
def test_bind_shs_options_are_taken(command, line):
    write("map.sh", 'bind_cpu_cores=([0]="+0")\r\nbind_mem=([0]="+0")\r\n')
    assert run(command, *line.split(), "--", "true").returncode == 0


def bind_launch(*arguments):
    return call(sys.executable, "-m", "bind_launch", *arguments)


def test_bind_launch_passes_the_local_rank_first_leaves_threads_alone_and_checks_the_counts():
    script = write(
        "train", "import os, sys\nsys.stdout.write(f\"{sys.argv[1:]} {os.environ.get('OMP_NUM_THREADS')}\\n\")\n"
    )
    done = bind_launch(
        "--nsockets_per_node", 64, "--ncores=999", "--nproc", 2, "--no_hyper", "--no_membind", script, "--nproc", "--"
    )
    assert lines(done) == [f"['--local_rank={rank}', '--nproc', '--'] None" for rank in (0, 1)]
    assert "--nsockets_per_node 64 --ncores_per_socket 999 does not match" in done.stderr


def test_bind_launch_returns_the_failing_ranks_status():
    assert bind_launch("--nproc_per_node", 2, write("train.py", "raise SystemExit(7)")).returncode == 7


def test_exec_keeps_its_pid_and_its_descriptors():
    done = call(
        "sh",
        "-c",
        'echo $$; exec "$@" 7</dev/null',
        "-",
        *BINDLAUNCH,
        "exec",
        "sh",
        "-c",
        "echo $$; readlink /proc/$$/fd/7",
    )
    before, after, descriptor = output(done).split()
    assert (after, descriptor) == (before, "/dev/null")


@needs.programs("taskset")
@pytest.mark.parametrize(("statuses", "expected"), [("0", 0), ("$((RANK * 2 + 3))", 3)])
def test_the_shell_lines_return_the_status_of_the_lowest_rank_that_fails(statuses, expected):
    options = ("--format", "shell", "--nproc-per-node", 2, "--mem", "off")
    assert call("sh", "-c", output(run("plan", *options, "sh", "-c", f"exit {statuses}"))).returncode == expected


def test_the_help_keeps_a_long_option_apart_from_its_text():
    assert "--give-up-on STATUS|PATTERN no retry" in output(run("run", "--help-all"))
