"""The checks, which use only the command line. Each returns what it saw, or raises."""

import contextlib
import json
import os
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path

JOB = Path(__file__).with_name("job.py")
VISIBLE = "CUDA_VISIBLE_DEVICES"
PATIENCE_S = 90


class Failed(Exception):
    pass


class NotRun(Exception):
    pass


def expect(holds, complaint):
    if not holds:
        raise Failed(complaint)


class Machine:
    """Runs bindlaunch in the current folder, and never beyond the deadline."""

    def __init__(self, env, deadline, options=()):
        self.env, self.deadline, self.options = env, deadline, options
        self.has_gpu = False  # as PyTorch sees it

    @contextlib.contextmanager
    def started(self, command, *arguments, **env):
        """Its output goes to the file COMMAND.out, and its messages to COMMAND.err."""
        options = () if command == "why" else self.options
        words = [sys.executable, "-m", "bindlaunch", command, *map(str, (*options, *arguments))]
        with open(f"{command}.out", "w") as out, open(f"{command}.err", "w") as err:
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env={**self.env, **env})
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()

    def run(self, command, *arguments, statuses=(0,), limit_s=PATIENCE_S, **env):
        limit_s = min(limit_s, self.deadline - time.monotonic())
        with self.started(command, *arguments, **env) as process, contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(limit_s)
            said = " ".join(Path(f"{command}.err").read_text(errors="replace").strip().splitlines()[-3:])
            expect(process.returncode in statuses, f"{command} exited with status {process.returncode}: {said}")
            return Path(f"{command}.out").read_text(errors="replace")
        raise Failed(f"{command} took more than {limit_s:.0f} s")

    def document(self, command, *arguments, **options):
        return json.loads(self.run(command, "--format", "json", *arguments, **options))

    def answer(self, *arguments, **options):
        found = re.search(r"^answer (.*)", self.run("run", *arguments, **options), re.MULTILINE)
        expect(found, "the rank ended without an answer")
        return json.loads(found[1])

    def listed(self):
        """Return each GPU's PCI address by its UUID, as nvidia-smi has them."""
        if not self.has_gpu:
            raise NotRun("PyTorch sees no GPU")
        query = ["nvidia-smi", "--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"]
        rows = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30, env=self.env).stdout
        return {uuid: address[-12:].lower() for uuid, address in (row.split(", ") for row in rows.splitlines())}


def launch(machine):
    seen = machine.answer(JOB, "identify")
    machine.has_gpu = bool(seen["uuids"])
    return f"PyTorch {seen['torch']}, CUDA {seen['cuda'] or 'none'}, GPUs: {len(seen['uuids'])}"


def probe(machine):
    listed, topology, seen = machine.listed(), machine.document("topo"), machine.answer(JOB, "identify")
    ours, theirs = [device["pci"] for device in topology["devices"]], [listed[uuid] for uuid in seen["uuids"]]
    expect(ours == theirs, f"the probe has {ours}, and nvidia-smi puts PyTorch's GPUs at {theirs}")
    expect(seen["addresses"] in ([], ours), f"the probe has {ours}, and PyTorch {seen['addresses']}")
    first, witnesses = topology["devices"][0], "nvidia-smi and PyTorch" if seen["addresses"] else "nvidia-smi"
    where = f"NUMA node {first['node']} of {len(topology['nodes'])}, by {topology['locality']}"
    return f"{first['model']} is where {witnesses} have it; {where}"


def visibility(machine):
    listed, uuid = machine.listed(), machine.answer(JOB, "identify")["uuids"][-1]
    for name, value in (
        ("index", str(sorted(listed.values()).index(listed[uuid]))),
        ("UUID", uuid),
        ("prefix", uuid[:12]),
    ):
        seen = machine.answer(JOB, "identify", **{VISIBLE: value})
        expect(seen["uuids"] == [uuid], f"by {name}, PyTorch sees another GPU")
        expect(seen["planned"] == [listed[uuid]], f"by {name}, the plan has {seen['planned']} for {listed[uuid]}")
    expect(not machine.document("topo", **{VISIBLE: ""})["devices"], "an empty list leaves a device")
    return "by index, UUID and its prefix"


def warm(machine):
    began, cold = time.monotonic(), machine.answer(JOB, "train")
    between, forked = time.monotonic(), machine.answer("--warm", JOB, "train")
    expect(forked.pop("is_fork") and not cold.pop("is_fork"), "the rank of --warm has started cold")
    expect(forked == cold, f"cold gives {cold}, and warm {forked}")
    return f"the same loss on {cold['device']}; cold {between - began:.1f} s, warm {time.monotonic() - between:.1f} s"


def follow(machine):
    place, seen = machine.document("plan", "--follow", JOB)["workers"][0], machine.answer("--follow", JOB, "spawn")
    expect(seen["is_placed"], "the worker was not found")
    expect(set(seen["cpus"]) <= set(place["cpus"]), f"its threads may use CPUs {seen['cpus']}, not {place['cpus']}")
    return f"all threads of a spawned worker are on its {len(place['cpus'])} CPUs"


def few_cores(machine):
    """The loaders can only get in the way where cores are short."""
    cores = machine.document("plan", JOB)["ranks"][0]["cores"]
    if cores < 2:
        raise NotRun("a rank has only one core")
    return "--cores-per-rank", min(cores, 4), "--threads", 1


def check(machine):
    options = (*few_cores(machine), "--shield-cores", 1)
    (planned,), limit = machine.document("plan", *options, JOB)["ranks"], time.monotonic() + PATIENCE_S
    with machine.started("run", *options, JOB, "host_bound", 1 << 19) as launcher:
        while not os.path.exists("ready"):
            expect(launcher.poll() is None and time.monotonic() < min(limit, machine.deadline), "the job did not start")
            time.sleep(0.1)
        time.sleep(1)
        audit = machine.document("check", "--interval", 2, launcher.pid, statuses=(0, 1))
    (rank,), kinds = audit["ranks"], sorted({finding["kind"] for finding in audit["findings"]})
    main, *threads = rank["threads"]
    loaders = [thread for thread in threads if thread["name"] == "pt_data_worker"]
    expect(main["cpus"] == planned["cpus"], "the main thread was narrowed")
    expect(loaders and all(set(each["cpus"]).isdisjoint(planned["shielded_cpus"]) for each in loaders), "no shield")
    expect(not {"left-the-plan", "main-thread-pinned"}.intersection(kinds), f"findings: {', '.join(kinds)}")
    expect(bool(rank["device"]) == machine.has_gpu, "it shows another device than PyTorch has")
    return f"loaders are off the shielded core; cpu_wait {rank['cpu_wait']}; findings: {', '.join(kinds) or 'none'}"


def doctor(machine):
    diagnosis = machine.document("doctor", statuses=(0, 1))
    kinds = ", ".join(sorted({finding["kind"] for finding in diagnosis["findings"]})) or "none"
    expect(not any(finding["broken"] for finding in diagnosis["findings"]), f"it would refuse this node: {kinds}")
    expect(not machine.has_gpu or "devices" in diagnosis["sound"], "it has not checked the GPU")
    return (
        f"{len(diagnosis['sound'])} sound; findings: {kinds}; not checked: {', '.join(diagnosis['unread']) or 'none'}"
    )


def recorder(machine):
    dump, by_hand = Path("dumps/trace_0").absolute(), {} if machine.has_gpu else {"TORCH_FR_BUFFER_SIZE": "100"}
    dump.parent.mkdir()
    options = ("--hang-timeout", 20, "--log-dir", "logs")
    env = {"TORCH_FR_DUMP_TEMP_FILE": str(dump)[:-1], **by_hand}
    seen = machine.answer(*options, JOB, "collectives", statuses=range(1, 125), **env)
    expect(seen["total"] == 4, f"all_reduce gave {seen['total']}")
    expect(seen["has_pipe"] == machine.has_gpu, "NCCL has made no pipe")
    expect(dump.exists(), "the hang has brought no dump")
    calls = [entry["profiling_name"] for entry in pickle.loads(dump.read_bytes())["entries"]]
    expect(sum("all_reduce" in name for name in calls) == 3, f"the dump holds {calls}")
    account = machine.document("why", "logs")
    expect(account["state"] == "hung", f"why calls the job {account['state']}")
    expect(not machine.document("why", dump.parent)["cause"], "why blames a rank whose collectives have all ended")
    return "NCCL has dumped through its pipe at a hang" if machine.has_gpu else "gloo's dump is read; no pipe on CPUs"


def verdict(machine, job, failure):
    machine.run("run", "--log-dir", "logs", JOB, job, statuses=range(1, 256))
    cause = machine.document("why", "logs")["cause"] or {}
    found = cause.get("rank"), cause.get("failure"), cause.get("fault")
    expect(found == (0, failure, "program"), f"the verdict is {found}: {cause.get('text')}")
    return f"{failure}, the program's fault"


def device_assert(machine):
    return verdict(machine, "index_out_of_range", "device-assert" if machine.has_gpu else "bug")


def out_of_memory(machine):
    return verdict(machine, "too_much_memory", "device-oom" if machine.has_gpu else "host-oom")


def tune(machine):
    """It reports a measurement, so any answer passes."""
    options = (*few_cores(machine), "--warm", "--try=--shield-cores 1", "--metric", r"step (\S+) ms", "--repeat", 10)
    found = machine.document("tune", *options, JOB, "host_bound", limit_s=300)
    medians = ", ".join(f"{each['options']} {each['median']:.2f} ms" for each in found["settings"])
    return f"{medians} a step; {'; '.join(found['conclusion'].splitlines())}"


CHECKS = (launch, probe, visibility, warm, follow, check, doctor, recorder, device_assert, out_of_memory, tune)
