"""--follow, with real processes on two CPUs. The GPUs are those of a made-up machine, with GPU 0 next to CPU 1."""

import contextlib
import json
import os
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bindlaunch
from bindlaunch.errors import PlacementError
from bindlaunch.launch.follow.places import Places, Signs
from bindlaunch.launch.follow.wire import fields_of, packet_of
from bindlaunch.topology.source import LiveSource
from bindlaunch.topology.vendors import ascend, nvidia
from tests.support import needs
from tests.support.machines import KFD, Machine, atlas, dgx_a100, stand_in_nvml
from tests.support.running import ROOT, lines, output, planned, read, refusal, run, wait_for, wait_for_files, write

pytestmark = needs.two_cpus
FOLLOWED = ROOT / "tests/support/followed.py"
SHOW = "import os; print(os.environ.get('LOCAL_RANK'), sorted(os.sched_getaffinity(0)), flush=True)"
START_TWO = 'for i in 0 1; do LOCAL_RANK=$i LOCAL_WORLD_SIZE=2 "$@" & done; wait'


def two_cores():
    return Machine(cores=1, threads=1)


def on(machine):
    if not {0, 1} <= os.sched_getaffinity(0):
        pytest.skip("needs CPUs 0 and 1")
    return "--follow", "--mem", "off", "--topology", machine.write()


def with_gpus():
    return two_cores().nvidia(0x10, 1, "a").nic("mlx5_0", 0x11, 1, "a").nvidia(0x20, 0, "b").nic("mlx5_1", 0x21, 0, "b")


def test_the_target_has_all_devices_and_no_rank_variables_and_its_workers_get_what_ranks_would():
    options = ("--topology", dgx_a100().write(), "--ib", "single")
    followed, ranks = planned(*options, "--follow", "true"), planned(*options, "--nproc-per-node", 8)["ranks"]
    (target,) = followed["ranks"]
    assert len(target["devices"]) == 8 and target["env"] == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    places = [[(each["cpus"], each["memory"], each["nics"]) for each in some] for some in (followed["workers"], ranks)]
    assert places[0] == places[1]


@pytest.mark.parametrize(
    "target",
    [
        "torchrun x.py",
        "deepspeed x.py",
        "accelerate launch x.py",
        "-m torch.distributed.run",
        "python -u -m torch.distributed.launch",
        "python3 bin/torchrun",
    ],
)
def test_other_launchers_imply_it_and_keep_the_platforms_variables_to_themselves(target):
    plan = planned("--vendor", "none", *target.split(), env={"PET_NNODES": "2:4", "PET_MODULE": "1"})
    assert plan["workers"] and "RANK" not in plan["ranks"][0]["env"]
    assert not planned("accelerate", "env")["workers"]


@pytest.mark.parametrize("option", ["--framework jax", "--local-rank-arg dash"])
def test_what_is_only_for_our_own_ranks_is_refused(option):
    assert option.split()[0] in refusal(run("plan", "--follow", *option.split(), "true"))


def test_a_local_rank_binds_a_python_before_its_first_line():
    done = run(*on(two_cores()), "sh", "-c", START_TWO, "-", sys.executable, "-c", SHOW)
    assert (lines(done), done.stderr) == (["0 [0]", "1 [1]"], "")


def test_a_workers_own_visibility_variable_counts():
    script = 'CUDA_VISIBLE_DEVICES=1,0 LOCAL_RANK=0 "$@"; CUDA_VISIBLE_DEVICES=0 "$@"; LOCAL_RANK=1 "$@"; "$@"'
    done = run(*on(with_gpus()), "sh", "-c", script, "-", sys.executable, "-c", SHOW)
    assert output(done).splitlines() == ["0 [0]", "None [1]", "1 [0]", "None [0, 1]"]


@needs.module("torch")
@pytest.mark.long
def test_mp_spawn_binds_by_its_index_and_the_parent_stays_free():
    assert lines(run(*on(two_cores()), FOLLOWED, "fork", "forkserver", "spawn")) == [
        *(f"{method} {index} [{index}] " for method in ("fork", "forkserver") for index in (0, 1)),
        "parent [0, 1] ",
        *(f"spawn {index} from the start [{index}] [{index}] " for index in (0, 1)),
    ]


@needs.module("torch")
def test_a_choice_of_device_binds_all_threads_and_one_that_has_no_place_is_named():
    done = run(*on(with_gpus()), "--ib", "single", FOLLOWED, "choose")
    assert output(done).splitlines() == [
        "first [1] mlx5_0:1",
        "second [0] mlx5_1:1",
        "both [0] mlx5_1:1",
        "foreign [0, 1] ",
        "parent [0, 1] ",
    ]
    several, foreign = done.stderr.splitlines()
    assert "uses several devices" in several and "left alone" in foreign and "(pid " in foreign


def test_a_worker_of_an_unknown_number_is_named_and_runs():
    done = run(*on(two_cores()), "env", "LOCAL_RANK=3", sys.executable, "-c", SHOW)
    assert output(done) == "3 [0, 1]\n" and "--nproc-per-node" in done.stderr


def test_the_hook_takes_any_call_that_pytorch_would():
    write("torch/cuda.py", "def set_device(device): pass")
    write("torch/multiprocessing/spawn.py", "def start_processes(fn, args=(), nprocs=1): fn()")
    code = """if True:
        import os, sys
        class OldFinder: find_module = staticmethod(lambda *_: None)
        sys.meta_path.insert(1, OldFinder)
        import torch.cuda, torch.multiprocessing.spawn as mp
        os.environ.clear()
        mp.start_processes(fn=lambda: torch.cuda.set_device(device=1), nprocs=2)
        print(os.sched_getaffinity(0))
    """
    write("torch/__init__.py", "def set_num_threads(count): pass")
    assert output(run(*on(with_gpus()), sys.executable, "-c", code)) == "{0}\n"


def test_an_existing_sitecustomize_still_runs_and_the_path_is_as_it_was():
    write("own/sitecustomize.py", "import builtins; builtins.greeting = 'hello'")
    code = "import sys, sitecustomize; print(greeting, sitecustomize.__file__, sys.path)"
    printed = [
        output(run(*extra, sys.executable, "-c", code, env={"PYTHONPATH": "own"})) for extra in ([], ["--follow"])
    ]
    assert printed[0] == printed[1] and printed[0].startswith("hello")


WAIT_TO_BE_BOUND = 'while grep -q "Cpus_allowed_list.*0-1" /proc/$$/status; do sleep 0.05; done'
SHOW_IN_SHELL = 'echo "$LOCAL_RANK" $(grep Cpus_allowed_list /proc/$$/status | cut -f2)'


def test_a_worker_that_is_not_python_is_found_by_its_variables():
    done = run(*on(two_cores()), "sh", "-c", START_TWO, "-", "sh", "-c", f"{WAIT_TO_BE_BOUND}; {SHOW_IN_SHELL}")
    assert lines(done) == ["0 0", "1 1"]


def test_a_shell_around_a_worker_is_no_second_worker_and_a_late_worker_is_found_too(jobs):
    write("early.py", "import os, signal; open(f'up.{os.getpid()}', 'w').close(); signal.pause()")
    write("late.sh", f"{WAIT_TO_BE_BOUND}; touch late.$$; exec sleep 1000")
    script = f"""export LOCAL_WORLD_SIZE=3
        LOCAL_RANK=0 sh -c '{sys.executable} early.py; true' &
        until [ -e up.* ]; do sleep 0.05; done
        LOCAL_RANK=1 sh late.sh &
        until [ -e late.[0-9]* ]; do sleep 0.05; done
        LOCAL_RANK=2 sh late.sh & wait"""
    launcher = jobs.start(*on(two_cores()), "sh", "-c", script)
    wait_for_files("late.[0-9]*", 2)
    ranks = json.loads(run("check", "--format", "json", launcher.pid).stdout)["ranks"]
    assert [rank["rank"] for rank in ranks] == [0, 1, 2] and os.path.exists(f"up.{ranks[0]['pid']}")
    launcher.terminate()


def test_a_worker_that_shows_nothing_is_found_in_the_drivers_list():
    machine = two_cores().kfd(0x10, 1).kfd(0x20, 0)
    nodes = sorted(path for path, text in machine.files.items() if path.startswith(KFD) and "drm_render_minor" in text)
    options = on(machine.having({path.replace("properties", "gpu_id"): 70 + at for at, path in enumerate(nodes)}))
    use = "D=machine/sys/class/kfd/kfd/proc/$$; mkdir -p $D; echo 9000 > $D/vram_71; echo 5 > $D/vram_70"
    assert output(run(*options, "sh", "-c", f"{use}; {WAIT_TO_BE_BOUND}; {SHOW_IN_SHELL}")) == " 0\n"


def test_each_trials_workers_stay_within_its_slot():
    write("grid.yaml", "hyperparameters: {a: [1, 2]}")
    write("one.sh", f'LOCAL_RANK=0 {sys.executable} -c "{SHOW}" > "seen.$CUDA_VISIBLE_DEVICES"')
    output(run("sweep", "grid.yaml", *on(with_gpus()), "--", "sh", "one.sh"))
    assert (read("seen.0"), read("seen.1")) == ("0 [1]\n", "0 [0]\n")
    assert "--follow" in output(run("submit", "--print", "--follow", "--gpus", 8, "true"))


def test_the_api_follows_too():
    command = ["sh", "-c", f"{START_TWO} > /dev/null", "-", "sh", "-c", f'{sys.executable} -c "{SHOW}" >> seen']
    assert bindlaunch.run(bindlaunch.make_plan(command, follow=True, vendor="none", cpu_list="0,1")) == 0
    assert sorted(read("seen").splitlines()) == ["0 [0]", "1 [1]"]


DEAF_PARENT = """
    import os, signal, subprocess, sys, time
    if "LOCAL_RANK" not in os.environ:
        signal.signal(signal.SIGTERM, lambda *_: None)
        workers = [
            subprocess.Popen([sys.executable, __file__], env={**os.environ, "LOCAL_RANK": i, "LOCAL_WORLD_SIZE": "2"})
            for i in "01"
        ]
        sys.exit(max(worker.wait() for worker in workers))
    loader = subprocess.Popen(["sleep", "1000"])
    def save(*_):
        open(f"saved.{os.environ['LOCAL_RANK']}", "w").write(str(loader.poll()))
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    open(f"up.{os.environ['LOCAL_RANK']}", "w").write(str(os.getpid()))
    time.sleep(1000)
"""


def test_check_why_and_a_stop_see_the_workers_as_ranks(jobs):
    launcher = jobs.start(*on(two_cores()), write("parent.py", DEAF_PARENT))
    wait_for_files("up.*", 2)
    pids = [int(wait_for(lambda rank=rank: read(f"up.{rank}"))) for rank in (0, 1)]
    for command in ("check", "why"):
        ranks = json.loads(run(command, "--format", "json", launcher.pid).stdout)["ranks"]
        assert [(rank["rank"], rank["pid"]) for rank in ranks] == list(enumerate(pids)), command
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait() == 143 and [read("saved.0"), read("saved.1")] == ["None", "None"]


SAVING_WORKERS = """
    import os, signal, time, torch.multiprocessing
    def work(index):
        def save(number, _):
            time.sleep(0.5)  # the parent's death would interrupt this
            open(f"saved.{number}.{index}", "w").close()
            if number == signal.SIGTERM:
                os._exit(0)
        signal.signal(signal.SIGUSR1, save), signal.signal(signal.SIGTERM, save)
        open(f"up.{index}", "w").close()
        time.sleep(1000)
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    time.sleep(1000)
"""


@needs.module("torch")
def test_workers_of_mp_spawn_hear_a_notice_and_save_before_their_parent_is_stopped(jobs):
    launcher = jobs.start(*on(two_cores()), "--grace", "10m", write("parent.py", SAVING_WORKERS))
    wait_for_files("up.*", 2)
    launcher.send_signal(signal.SIGUSR1)
    wait_for_files(f"saved.{signal.SIGUSR1:d}.*", 2)
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(60) == 143 and os.path.exists("saved.15.0") and os.path.exists("saved.15.1")


@pytest.mark.parametrize("options", [[], ["--label"]])
def test_a_lone_rank_that_wanted_to_start_its_own_is_pointed_to_the_option(options):
    write("train.py", "# lightning.Trainer(devices=2)\nraise ValueError('2 does not match the world size (1).')")
    write("other.py", "raise ValueError")
    assert ["--follow" in run(*options, script).stderr for script in ("train.py", "other.py")] == [True, False]


def test_the_lists_of_nvml_and_npu_smi(monkeypatch):
    on_gpu = [{"pid": 41, "usedGpuMemory": 9000}, {"pid": 42, "usedGpuMemory": None}]
    stand_in_nvml(monkeypatch, [{"PciInfo": "00000000:10:00.0", "ComputeRunningProcesses": on_gpu}])
    assert list(nvidia.users(LiveSource())) == [(41, "0000:10:00.0", 9000), (42, "0000:10:00.0", 0)]
    assert list(ascend.users(atlas().source())) == [(4242, "0000:c1:00.0", 100)]


@given(st.dictionaries(st.text("AB _é", min_size=1), st.text("1= é\n"), min_size=1))
def test_a_packet_keeps_its_fields(fields):
    assert fields_of(packet_of(fields)) == fields


@pytest.mark.parametrize("machine", [two_cores, with_gpus])
def test_whatever_a_worker_shows_it_gets_cores_of_the_job_or_a_reason(machine):
    places = Places(bindlaunch.make_plan(["true"], follow=True, topology=machine().write()).following, {})
    number = st.sampled_from([None, 0, 1, 2, 5, 10**19])

    @given(st.builds(Signs, number, number, number, number, st.text("01,- G"), st.sampled_from([None, "0000:10:00.0"])))
    def check(signs):
        with contextlib.suppress(PlacementError):
            place = places.of(signs)
            assert {0, 1} >= set(place.cpus) > set() if place else signs.number is None

    check()
