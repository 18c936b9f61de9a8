import csv
import hashlib
import io
import json
import os
import select
import signal
from pathlib import Path

import pytest

from bindlaunch.jobs.sweep.placing import Placer, plan_sweep
from bindlaunch.jobs.sweep.sources import open_sweep
from bindlaunch.notes import Notes
from bindlaunch.options.jobs import Source
from bindlaunch.options.placement import Placement
from bindlaunch.policies.slots import Packing, plan_slots
from tests.support import needs
from tests.support.cluster import PRIVATE_NETWORK
from tests.support.machines import Machine, dgx_a100
from tests.support.running import (
    BINDLAUNCH,
    PATIENCE_S,
    TRAIN,
    call,
    output,
    read,
    refusal,
    run,
    wait_for,
    wait_for_files,
    write,
)


def grid(script, values="1, 2, 3"):
    """A trial runs the script with its value in $2."""
    write("trial.sh", f"echo $2 >> ran; {script}")
    return write("g.yaml", f"command: sh trial.sh\nhyperparameters:\n  x: [{values}]\n")


def ran():
    return sorted(read("ran").split())


def results(*options):
    return json.loads(output(run("sweep", "g.yaml", "--results", "--format", "json", *options)))["trials"]


def states():
    return [(trial["state"], trial["attempts"]) for trial in results()]


def slots(machine, packing, **placement):
    return plan_slots(machine.probe(), Placement(**placement), packing, {}, Notes())


@pytest.mark.parametrize(
    ("packing", "placement", "visible"),
    [
        (Packing(99), {"nproc_per_node": 1}, list("01234567")),
        (Packing(2), {"nproc_per_node": 1}, ["0", "1"]),
        (Packing(99), {"nproc_per_node": 3}, ["0,1,2", "4,5,6"]),
        (Packing(99), {"nproc_per_node": 1, "devices_per_rank": 4}, ["0,1,2,3", "4,5,6,7"]),
        (Packing(99, per_device=2), {"nproc_per_node": 1, "devices": (6, 7)}, ["6", "7", "6", "7"]),
    ],
)
def test_each_slot_has_its_devices_and_cores_of_its_own_beside_them(packing, placement, visible):
    found = slots(dgx_a100(), packing, **placement)
    assert [",".join(device.selector for device in slot[0].visible_devices) for slot in found] == visible
    cpus = [cpu for slot in found for rank in slot for cpu in rank.cpus]
    assert len(cpus) == len(set(cpus))
    assert all(rank.devices[0].location.node in rank.memory.nodes for slot in found for rank in slot)


def test_cpu_slices_keep_to_the_grant():
    machine = Machine(threads=1).granted("2-7")
    assert [slot[0].cpus for slot in slots(machine, Packing(99), cores_per_rank=2)] == [(2, 3), (4, 5), (6, 7)]
    assert [slot[0].cpus for slot in slots(machine, Packing(99, at_once=2))] == [(2, 3, 4), (5, 6, 7)]


def test_a_trials_folder_and_a_second_run_that_has_nothing_to_do():
    for _ in range(2):
        output(run("sweep", grid("echo hello $BINDLAUNCH_TRIAL_ID")))
    folder = Path("g.sweep", results()[0]["id"])
    assert ran() == ["1", "2", "3"] and read(folder / "attempt-1.log") == f"hello {folder.name}\n"
    assert json.loads(read(folder / "trial.json"))["parameters"] == {"x": "1"}
    assert json.loads(read(folder / "plan.json"))["ranks"][0]["argv"] == ["sh", "trial.sh", "--x", "1"]


def test_slots_are_refilled_as_they_free_up_and_have_different_ports(jobs):
    script = "echo $MASTER_PORT > port.$2; [ $2 != 1 ] || until [ -e port.4 ]; do sleep 0.01; done; setsid sleep 1000 &"
    assert jobs.run("sweep", grid(script, "1, 2, 3, 4"), "--parallel", 2, "--nproc-per-node", 2) == 0
    assert read("port.1") not in {read(f"port.{n}") for n in (2, 3, 4)} and not jobs.alive()


def test_retries_a_time_limit_and_redoing_failures_on_request():
    file = grid("case $2 in 1) [ $(grep -c 1 ran) = 2 ];; 2) [ -e mended ];; 3) [ -e mended ] || sleep 1000;; esac")
    options = ("--retries", 1, "--timeout", 1)
    assert [run("sweep", file, *options).returncode for _ in range(2)] == [1, 1]
    assert states() == [("succeeded", 2), ("failed", 2), ("failed", 2)] and [
        trial["status"] for trial in results()
    ] == [0, 1, 124]
    write("mended", "")
    output(run("sweep", file, "--retry-failed"))
    assert states() == [("succeeded", 2), ("succeeded", 3), ("succeeded", 3)]


def test_no_more_trials_start_after_enough_failures():
    assert run("sweep", grid("false"), "--parallel", 1, "--max-failures", 2).returncode == 1
    assert [state for state, _ in states()] == ["failed", "failed", "pending"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_trial_is_done_again_without_using_a_retry_and_a_double_run_is_refused(jobs, number):
    file = grid("trap 'exit 0' TERM; [ $2 != 2 ] || [ -e go ] || { touch waiting; sleep 1000 & wait; }")
    first = jobs.start("sweep", file, "--parallel", 1)
    wait_for_files("waiting", 1)
    assert [state for state, _ in states()] == ["succeeded", "running", "pending"]
    assert number != signal.SIGTERM or "another sweep is running" in refusal(run("sweep", file))
    first.send_signal(number)
    wait_for(lambda: not jobs.alive())
    assert states()[1] == ("interrupted", 1)
    write("go", "")
    output(run("sweep", file))
    assert ran() == ["1", "2", "2", "3"]


@needs.module("torch")
@needs.namespaces
@pytest.mark.long
def test_a_real_sweep_is_killed_halfway_extended_and_finished(jobs):
    text = (
        f"command: {TRAIN}\ndefault_parameters: {{steps: 50}}\nsweep: {{parallel: 1}}\nhyperparameters:\n  lr: [%s]\n"
    )
    command = (*PRIVATE_NETWORK, *BINDLAUNCH, "sweep", write("g.yaml", text % "0.01, 0.02, 0.03"))
    first = jobs.popen(*command)
    wait_for_files("g.sweep/*/attempt-1.log", 2)
    first.kill()
    write("g.yaml", text % "0.05, 0.01, 0.02, 0.03")
    output(call(*command))
    assert states() == [("succeeded", 1), ("succeeded", 1), ("succeeded", 2), ("succeeded", 1)]
    assert results("--sort", "loss")[-1]["parameters"]["lr"] == "0.01"


def test_results_sort_by_number_with_missing_and_nan_last():
    script = (
        """case $2 in 10|9) echo '{"eval": {"acc": '$2'}}' > $BINDLAUNCH_METRICS;; esac; echo loss=5; echo loss=$2"""
    )
    output(run("sweep", grid(script, "nan, 10, none, 9, 1e-3")))
    loss = ("--metric", r"loss=loss=([\de.-]+$|nan)")
    assert [trial["parameters"]["x"] for trial in results(*loss, "--sort", "loss")] == [
        "1e-3",
        "none",
        "9",
        "10",
        "nan",
    ]
    assert [trial["metrics"].get("eval.acc") for trial in results("--sort=-eval.acc")] == [10, 9, None, None, None]
    table = output(run("sweep", "--results", "--dir", "g.sweep", *loss)).splitlines()
    assert (table[0].split(), len(table)) == (
        ["id", "state", "status", "attempts", "seconds", "x", "loss", "eval.acc"],
        6,
    )


def test_text_in_a_csv_never_becomes_a_formula():
    script = """echo '{"=key": "@cmd"}' > $BINDLAUNCH_METRICS"""
    done = run("sweep", grid(script, """'=1+1', '+x', '-2+3', '-1e-3', ' =a', 'a,"b'"""), "--format", "csv")
    header, *rows = csv.reader(io.StringIO(output(done)))
    assert [row[5] for row in rows] == ["'=1+1", "'+x", "'-2+3", "-1e-3", "' =a", 'a,"b'] and (
        header[6],
        rows[0][6],
    ) == ("'=key", "'@cmd")


def test_a_terminal_gets_a_bar_and_a_log_plain_lines(terminal):
    terminal.type(f"bindlaunch sweep {grid('true')}\n")
    terminal.expect("trials.*3/3")
    assert terminal.status() == 0 and "[1/3]" not in terminal.screen
    logged = run("sweep", "g.yaml", "--dir", "other").stderr
    assert "[3/3]" in logged and "\x1b" not in logged


def test_a_dry_run_shows_count_placement_and_commands_and_makes_nothing():
    shown = output(run("sweep", grid("true"), "--dry-run", "--topology", dgx_a100().write()))
    assert (
        shown.startswith("3 trials to run, 3 at a time")
        and "nvidia 2" in shown
        and shown.endswith("sh trial.sh --x 3\n")
    )
    assert not os.path.exists("g.sweep")


def test_results_are_found_without_repeating_the_command():
    output(run("sweep", write("g.yaml", "hyperparameters: {x: [2, 1]}"), "--", "true"))
    assert [(trial["parameters"]["x"], trial["state"]) for trial in results()] == [
        ("2", "succeeded"),
        ("1", "succeeded"),
    ]
    assert "mistyped" in refusal(run("sweep", "g.yaml", "--results", "--dir", "mistyped"))


@pytest.mark.parametrize("pattern", [r"^loss (\d+)", r"^\[1\] loss (\d+)"])
def test_a_pattern_need_not_know_of_the_ranks_labels(pattern):
    output(run("sweep", grid("echo loss $2", "4"), "--nproc-per-node", 2))
    assert results("--metric", f"loss={pattern}")[0]["metrics"] == {"loss": 4}


def test_trials_say_so_if_slurms_gpus_cannot_be_used():
    assert "Slurm has granted" in run("sweep", grid("true"), "--vendor", "none", env={"SLURM_GPUS_ON_NODE": "1"}).stderr


def test_term_ends_a_sweep_whose_messages_nobody_reads(jobs):
    file = grid("true", ", ".join(f"{n}{'x' * 3000}" for n in range(60)))
    reading, writing = os.pipe()
    sweep = jobs.start("sweep", file, stderr=writing, stdout=writing)
    wait_for(lambda: not select.select([], [writing], [], 0)[1])
    sweep.terminate()
    assert sweep.wait(PATIENCE_S) == 143
    os.close(reading), os.close(writing)


def test_a_trial_that_removes_its_own_folder_harms_nobody_and_is_not_run_again():
    for _ in range(2):
        output(run("sweep", grid('[ $2 != 2 ] || rm -r "$BINDLAUNCH_TRIAL_DIR"')))
    assert ran() == ["1", "2", "3"] and states() == [("succeeded", 1)] * 3


@needs.namespaces
@pytest.mark.parametrize(
    ("script", "runs"),
    [
        ("echo loss 0.5; fill", "123"),
        ("printf '%4089s\\n' ''; fill; echo loss 0.5", "1223"),
        ("echo loss 0.5; fill; head -c 9999 /dev/zero > g.sweep/saved.$x || exit 1", "1223"),
    ],
    ids=["whole log", "cut log", "failed"],
)
def test_on_a_full_disk_a_trial_stays_due_unless_it_finished_with_its_whole_log(script, runs):
    logged = "until [ -s $BINDLAUNCH_TRIAL_DIR/attempt-1.log ]; do sleep 0.01; done"
    fill = f"fill() {{ [ $x != 2 ] || [ -e mended ] || {{ {logged}; cat /dev/zero > g.sweep/ballast 2>&-; }}; }}"
    grid(f"x=$2; {fill}; {script}; true")
    commands = """
        mkdir g.sweep; mount -t tmpfs -o size=512k none g.sweep
        bindlaunch sweep g.yaml --parallel 1 --goal loss=min --format json > first; echo $? > status
        rm g.sweep/ballast; touch mended; bindlaunch sweep g.yaml
    """
    done = call("unshare", "--mount", "sh", "-c", commands)
    assert (done.returncode, read("status"), ran()) == (0, "1\n", list(runs)), done.stderr
    assert "was not started: cannot write" in done.stderr and "Traceback" not in done.stderr
    losses = [trial["metrics"].get("loss") for trial in json.loads(read("first"))["trials"]]
    assert (f"quota of {os.getcwd()}/g.sweep was full" in done.stderr, losses[1]) in ((True, None), (False, 0.5))
    assert (losses[1] is None) == (runs == "1223")


def test_a_trial_whose_supervisor_is_killed_is_interrupted():
    assert run("sweep", grid("[ -e mended ] || { kill -KILL $PPID; sleep 1000; }", "1")).returncode == 1
    assert states() == [("interrupted", 1)]


def test_a_few_trials_of_a_huge_grid_are_shown():
    write("g.yaml", "command: 'true'\nhyperparameters:\n" + "".join(f"  k{n}: {list(range(10))}\n" for n in range(8)))
    output(run("sweep", "g.yaml", "--search-type", "random", "--trials", 3))
    assert states() == [("succeeded", 1)] * 3


def test_a_rerun_that_is_cut_short_is_carried_on():
    output(run("sweep", grid("[ ! -e broken ]")))
    write("broken", "")
    run("sweep", "g.yaml", "--rerun", "--parallel", 1, "--max-failures", 1)
    assert states() == [("failed", 2), ("succeeded", 1), ("succeeded", 1)]
    os.remove("broken")
    run("sweep", "g.yaml")
    assert states() == [("failed", 2), ("succeeded", 2), ("succeeded", 2)]


def test_a_detached_sweep_goes_on_and_holds_its_folder(jobs):
    assert jobs.run("sweep", grid("until [ -e go ]; do sleep 0.05; done"), "--detach") == 0
    wait_for(lambda: "running" in dict(states()))
    write("go", "")
    wait_for(lambda: not jobs.alive())
    assert states() == [("succeeded", 1)] * 3 and "3 succeeded" in read(next(Path().rglob("launcher.log")))


def test_two_values_that_give_one_command_are_named():
    assert "two values of 'x' give the same command" in run("sweep", grid("true", "false, null"), "--print").stderr


@pytest.mark.parametrize("start", ["python show.py", "TAG=1 python ~/show.py $WORD"])
def test_the_generators_line_runs_exactly_what_it_prints(start):
    write("show.py", "import sys\nopen('ran', 'a').write(repr(sys.argv[1:]) + '\\n')")
    write("g.yaml", "hyperparameters: {a: [1, 'b c'], f: [true, false]}\ndefault_parameters: {d: ~/x}")
    line, env = ("sweep", "--param_file", "g.yaml", "--init_cmd", start), {"HOME": os.getcwd(), "WORD": "w"}
    output(call("bash", "-ec", output(run(*line, "--job_name", "j")), env=env))
    expected = read("ran")
    os.remove("ran")
    output(run(*line, "--job_name", "j", "--run", "--parallel", 1, "--booleans", "flag", env=env))
    assert read("ran") == expected and expected.count("--current_run_id") == 4


@pytest.mark.parametrize(
    "text",
    ["hyperparameters: {a: [true, false]}", "default_parameters: {a: false}", "device_parameters: {none: {a: false}}"],
)
def test_a_sweep_that_runs_must_say_how_false_is_passed(text):
    write("g.yaml", "command: sh -c 'echo $* >> ran' -\n" + text)
    output(run("sweep", "g.yaml", "--print"))
    assert "`booleans: value` for `--a false`" in refusal(run("sweep", "g.yaml")) and not os.path.exists("g.sweep")
    output(run("sweep", "g.yaml", "--booleans", "value", "--vendor", "none"))
    assert "--a false\n" in read("ran")


@pytest.mark.parametrize(
    ("command", "devices"),
    [
        ("torchrun --standalone --nproc_per_node=4 t.py", 4),
        ("env A=1 python -m torch.distributed.run --nproc-per-node 2 t.py", 2),
        ("deepspeed --num_gpus 4 t.py", 4),
        ("accelerate launch --multi_gpu --num_processes={x} t.py", 2),
        ("sh start.sh", 4),
        ("torchrun t.py --nproc_per_node 4", 1),
        ("torchrun -m t --num_processes 4 -n 8", 1),
        ("python t.py --strategy deepspeed --num_gpus 4", 1),
    ],
)
def test_a_trial_has_a_device_for_each_worker_of_its_own_launcher(command, devices):
    write("start.sh", "# torchrun --nproc_per_node=8\ntorchrun \\\n  --nproc_per_node=4 t.py")
    write("t.py", "")
    write("g.yaml", f"command: {command}\nhyperparameters: {{x: [1, 2], y: [1, 2, 3, 4]}}")
    _, sweep, _ = open_sweep(Source(), {}, ["g.yaml"], None)
    placer = Placer(sweep, plan_sweep(sweep, dgx_a100().probe()))
    plans = [placer.plan(trial, slot, 1000 + n) for n, (trial, slot) in enumerate(zip(sweep.trials(), placer.slots))]
    visible = [plan.ranks[0].env["CUDA_VISIBLE_DEVICES"].split(",") for plan in plans]
    assert {len(each) for each in visible} == {devices} and len({one for each in visible for one in each}) == 8
    assert len({(env := plan.ranks[0].env).get("MASTER_PORT") or env["PET_MASTER_PORT"] for plan in plans}) == len(
        plans
    )


def test_no_secret_is_printed_or_left_where_others_can_read():
    secrets = {name: f"{name.lower()}-{n}Xq" for n, name in enumerate(("FILE", "TYPED", "JOB", "WORD", "PARAMETER"))}
    write(".env", f"PLAIN_F={secrets['FILE']}", 0o600)
    write("trial.sh", 'echo "$PLAIN_F $PLAIN_T $PLAIN_J $PIN $*" >> ran; echo loss $4')
    text = f"""
        command: sh trial.sh --hub_token {secrets["WORD"]}
        hyperparameters: {{x: [1, 2]}}
        default_parameters: {{api_key: {secrets["PARAMETER"]}, max_token: 512}}
        env: {{PLAIN_J: {secrets["JOB"]}}}
        sweep: {{goal: loss=min}}
    """
    sweep = ("sweep", write("g.yaml", text), "--env-file", ".env", "--env", f"PLAIN_T={secrets['TYPED']}")
    sweep += ("--env", "PIN=x7Q1")
    views = (["--dry-run"], [], ["--results", "--format", "json"], ["--best"])
    shown = [output(done) + done.stderr for view in views if (done := run(*sweep, *view, umask=0o022))]
    files = [path for path in Path("g.sweep").rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    public = "".join(map(read, files))
    assert {"plan.json", "trial.json", "status.json", "attempt-1.log"} <= {path.name for path in files}
    for secret in secrets.values():
        assert secret in read("ran") and secret not in public + "".join(shown)
    assert "x7Q1" not in public + "".join(shown[:3]) and "--max_token 512" in shown[3]
    script = output(run(*sweep, "--print"))
    assert call("sh", "-c", script).returncode == 125 and secrets["WORD"] not in script and secrets["JOB"] in script
    for value in ("x7Q1", secrets["FILE"]):
        assert hashlib.sha256(value.encode()).hexdigest()[:16] not in public
    assert secrets["TYPED"] in output(run("sweep", "g.sweep", "--best", "--show-secrets"))
