"""--shield-cores: which cores the plan shields, and which real processes are kept off them."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import bindlaunch
from bindlaunch.errors import InputError
from bindlaunch.system import family
from bindlaunch.system.family import Family, Member
from tests.support import needs
from tests.support.machines import Machine, dgx_a100
from tests.support.running import lines, output, planned, refusal, run, write

SHIELD = ("--vendor", "none", "--cores-per-rank", 2, "--shield-cores", 1)
TRAINER = """
    import multiprocessing, os, subprocess, sys, threading, time
    ALL = os.sched_getaffinity(0)

    def masks(pid):
        return {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir(f"/proc/{pid}/task")}

    def load():
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        time.sleep(600)

    def work_until_moved(pid):
        limit = time.monotonic() + 30
        while time.monotonic() < limit and not all(mask < ALL for mask in masks(pid)):
            assert masks(os.getpid()) == {frozenset(ALL)}
        print("child", *(sorted(mask) for mask in masks(pid)), "main", sorted(os.sched_getaffinity(0)), flush=True)

    if __name__ == "__main__":
        time.sleep(float(sys.argv[1]))
        for method in sys.argv[2:]:
            if method == "program":
                child = subprocess.Popen(["sleep", "600"])
            else:
                (child := multiprocessing.get_context(method).Process(target=load)).start()
            work_until_moved(child.pid)
            child.kill()
"""


def expected():
    (rank,) = planned(*SHIELD, "true")["ranks"]
    return f"child {sorted(set(rank['cpus']) - set(rank['shielded_cpus']))} main {rank['cpus']}"


def test_whole_cores_next_to_the_device_are_shielded_and_priority_cores_first():
    machine = dgx_a100()
    for options, cpus in (({}, (48, 49, 176, 177)), ({"priority_cpus": frozenset((*range(8), *range(64, 72)))}, None)):
        plan, plain = machine.plan(8, shield_cores=2, **options), machine.plan(8, **options)
        assert [rank.cpus for rank in plan.ranks] == [rank.cpus for rank in plain.ranks] and not plain.ranks[0].shielded
        assert plan.ranks[0].shielded == (cpus or tuple(cpu for cpu in plan.ranks[0].cpus if cpu % 128 < 8))


@pytest.mark.parametrize("follow", [("--nproc-per-node", 2), ("--follow",)])
def test_the_table_and_the_picture_show_it(follow):
    options = ("plan", "--topology", Machine().nvidia(1, 0).nvidia(2, 1).write(), *follow)
    assert "SHIELDED" in output(run(*options, "--shield-cores", 1)) and "SHIELDED" not in output(run(*options))
    assert output(run(*options, "--shield-cores", 3, "--format", "svg")).count(", shielded</title>") == 6


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--shield-cores 8", "ask for 7 or fewer"),
        ("--shield-cores 1 --nproc-per-node 8", "start fewer ranks"),
        ("--shield-cores 1 --nproc-per-node 9", "start fewer ranks"),
        ("--shield-cores 1 --cpu node", "--cpu exclusive"),
    ],
)
def test_a_shield_that_leaves_no_core_or_is_shared_is_refused(options, remedy):
    assert remedy in refusal(run("plan", "--topology", Machine().write(), *options.split()))


def test_bind_has_no_supervisor_and_does_not_take_it():
    with pytest.raises((InputError, TypeError), match="shield"):
        bindlaunch.bind(shield_cores=1)


@needs.two_cpus
def test_each_epochs_children_are_moved_with_their_threads_and_the_main_thread_never():
    done = run(*SHIELD, write("t.py", TRAINER), 0, "fork", "spawn", "forkserver", "program")
    assert lines(done) == [expected()] * 4


@needs.two_cpus
@pytest.mark.parametrize(
    "wrapper",
    [
        ("sh", "-c", '(timeout 60 "$@" | cat); true', "-"),
        (sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:], timeout=60)"),
        ("--follow", "sh", "-c", 'LOCAL_RANK=0 "$@"; true', "-"),
    ],
    ids=["shell", "python", "follow"],
)
def test_a_trainer_below_a_wrapper_keeps_all_cores(wrapper):
    assert lines(run(*SHIELD, *wrapper, sys.executable, write("t.py", TRAINER), 0.7, "fork")) == [expected()]


@needs.two_cpus
@pytest.mark.parametrize("start", [("--warm",), ("exec",), ("--max-restarts", 1)])
def test_it_works_in_a_warm_rank_under_exec_and_after_a_restart(start):
    crash = "    import os\n    assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'" if 1 in start else ""
    assert lines(run(*start, *SHIELD, write("t.py", crash + TRAINER), 0, "fork")) == [expected()]


def process(pid, parent, is_fork=False, pages=100, ticks=0, name="python"):
    return Member(pid, parent, name, 0, ticks, 0, pages, is_fork)


@pytest.mark.parametrize(
    ("ticks", "below", "known", "background"),
    [
        (0, [process(2, 1, is_fork=True), process(3, 1), process(4, 3)], (), {2, 3, 4}),
        (0, [process(2, 1)], (), set()),
        (1, [process(2, 1)], (), set()),
        (50, [process(2, 1)], (), {2}),
        (0, [process(2, 1)], {2}, {2}),
        (0, [process(2, 1, pages=900)], {2}, set()),
        (0, [process(2, 1, is_fork=True, pages=900)], {2}, set()),
        (0, [process(2, 1, is_fork=True), process(3, 2, is_fork=True)], {2}, {3}),
        (0, [process(2, 1, pages=900, name="pt_data_worker")], (), {2}),
    ],
    ids=[
        "a trainer that waits for its forks",
        "a wrapper",
        "a wrapper that relays",
        "a trainer at work",
        "a trainer that pauses",
        "a child that has grown into the trainer",
        "a forked trainer",
        "a forked trainer with a loader",
        "a large loader",
    ],
)
def test_who_is_background(monkeypatch, ticks, below, known, background):
    monkeypatch.setattr(family, "_is_python", lambda pid: True)
    earlier, now = (Family(1, {each.pid: each for each in (process(1, 0, ticks=n), *below)}) for n in (0, ticks))
    assert now.background(earlier, 1, known) == background


def test_a_thread_is_no_member():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: family.read_member(threading.get_native_id())).result() is None
    assert family.read_member(os.getpid()).parent == os.getppid()


LOADING = """
    import os, sys, time, torch

    class Masks(torch.utils.data.IterableDataset):
        def __iter__(self):
            limit = time.monotonic() + 30
            while len(os.sched_getaffinity(0)) == self.cpus and time.monotonic() < limit:
                time.sleep(0.01)
            yield sorted(os.sched_getaffinity(0))

    def train(_):
        masks = Masks()
        masks.cpus = len(os.sched_getaffinity(0))
        for method in ("fork", "fork", "spawn", "forkserver"):
            for mask in torch.utils.data.DataLoader(masks, None, num_workers=1, multiprocessing_context=method):
                print("child", mask, "main", sorted(os.sched_getaffinity(0)), flush=True)

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train) if sys.argv[1:] else train(0)
"""


@needs.two_cpus
@needs.module("torch")
@pytest.mark.long
@pytest.mark.parametrize("how", [(), ("spawned",)])
def test_a_data_loaders_workers_are_moved_however_they_and_the_trainer_start(how):
    assert lines(run(*SHIELD, write("t.py", LOADING), *how)) == [expected()] * 4
