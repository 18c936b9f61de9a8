"""Made-up machines, as the files that a kernel and the vendors' drivers would show."""

import os
from pathlib import Path

import pynvml

from bindlaunch.idlist import format_ids
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.options.placement import Placement
from bindlaunch.options.rules import settled
from bindlaunch.planning.host import Host
from bindlaunch.planning.observe import Observed
from bindlaunch.planning.plan import plan
from bindlaunch.topology.probe import probe
from bindlaunch.topology.source import MemorySource

CPU, NODE = "sys/devices/system/cpu", "sys/devices/system/node"
KFD = "sys/class/kfd/kfd/topology/nodes"


class Machine:
    def __init__(self, sockets=2, nodes=1, cores=4, threads=2, l3=None, interleaved=False, slow=0):
        """`nodes` are per socket; `cores` per node, of which the last `slow` are slow; `l3` is cores per cache."""
        self.files, self.links, self._switches, self._kfd_nodes = {}, {}, {}, 0
        count = sockets * nodes
        self.files[f"{CPU}/online"] = f"0-{count * cores * threads - 1}"
        for node in range(count):
            firsts = [core * count + node if interleaved else node * cores + core for core in range(cores)]
            siblings = [[first + thread * count * cores for thread in range(threads)] for first in firsts]
            for core, cpus in enumerate(siblings):
                start = core - core % (l3 or cores)
                for cpu in cpus:
                    folder = f"{CPU}/cpu{cpu}"
                    self.files[f"{folder}/topology/thread_siblings_list"] = format_ids(cpus)
                    self.files[f"{folder}/topology/physical_package_id"] = node // nodes
                    self.files[f"{folder}/cache/index3/level"] = 3
                    sharers = (cpu for cpus in siblings[start : start + (l3 or cores)] for cpu in cpus)
                    self.files[f"{folder}/cache/index3/shared_cpu_list"] = format_ids(sharers)
                    if slow:
                        self.files[f"{folder}/cpu_capacity"] = 600 if core >= cores - slow else 1024 - core
            self.node(node, format_ids(cpu for cpus in siblings for cpu in cpus))
            row = (10 if other == node else 12 if other // nodes == node // nodes else 32 for other in range(count))
            self.files[f"{NODE}/node{node}/distance"] = " ".join(map(str, row))

    def node(self, number, cpus="", gibibytes=128):
        self.files[f"{NODE}/node{number}/cpulist"] = cpus
        self.files[f"{NODE}/node{number}/meminfo"] = f"Node {number} MemTotal: {gibibytes << 20} kB"
        return self

    def having(self, files):
        self.files.update(files)
        return self

    def lacking(self, *fragments):
        self.files = {path: text for path, text in self.files.items() if not any(part in path for part in fragments)}
        return self

    def granted(self, cpus):
        return self.having({"proc/self/status": f"Name:\tpython\nCpus_allowed_list:\t{cpus}"})

    def quota(self, cpus):
        return self.having({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{int(cpus * 100000)} 100000"})

    def pci(self, bus, ids, pci_class, node, switch=None, driver=None):
        """Add a function on `bus`, which may be a whole address, and return its address."""
        address = bus if isinstance(bus, str) else f"{bus >> 8:04x}:{bus & 255:02x}:00.0"
        ports = self._switches.setdefault(switch or address, [])
        domain = f"{0xE000 + list(self._switches).index(switch or address):04x}"
        folder = f"sys/devices/pci{domain}:00/{domain}:00:01.0"
        if switch:
            folder += f"/{domain}:01:00.0/{domain}:02:{len(ports):02x}.0"
            ports.append(address)
        folder += f"/{address}"
        facts = {"vendor": f"0x{ids[:4]}", "device": f"0x{ids[5:]}", "class": f"0x{pci_class}00", "numa_node": node}
        self.files.update({f"{folder}/{name}": value for name, value in facts.items()})
        self.links[f"sys/bus/pci/devices/{address}"] = f"../../../{folder[4:]}"
        if driver:
            self.links[f"{folder}/driver"] = "../" * folder.count("/") + f"bus/pci/drivers/{driver}"
        return address

    def folder_of(self, address):
        return "sys/" + self.links[f"sys/bus/pci/devices/{address}"][9:]

    def nvidia(self, bus, node, switch=None, minor=None, opens=True, model="NVIDIA A100-SXM4-80GB"):
        address = self.pci(bus, "10de:20b2", "0302", node, switch, "nvidia")
        minor = sum("nvidia/gpus" in path for path in self.files) if minor is None else minor
        self.files[f"proc/driver/nvidia/gpus/{address}/information"] = (
            f"Model: \t\t {model}\nGPU UUID: \t {gpu_uuid(minor)}\nVideo BIOS: \t 92.00.36\n"
            f"Bus Location: \t {address}\nDevice Minor: \t {minor}\nGPU Excluded:\t No"
        )
        return self.having({"dev/nvidiactl": "", **({f"dev/nvidia{minor}": ""} if opens else {})})

    def kfd(self, bus, node, ids="1002:740f", pci_class="0380", parts=1, opens=True, **properties):
        self.pci(bus, ids, pci_class, node, driver="amdgpu")
        self.files.update({f"{KFD}/0/properties": "cpu_cores_count 8\nsimd_count 0", "dev/kfd": ""})
        for part in range(parts):
            self._kfd_nodes += 1
            minor = 127 + self._kfd_nodes
            fields = {"simd_count": 416, "vendor_id": int(ids[:4], 16), "device_id": int(ids[5:], 16), "domain": 0}
            fields.update(location_id=bus << 8 | part, drm_render_minor=minor, unique_id=0xAB00000000001234 | bus << 48)
            text = "\n".join(
                f"{name} {value}" for name, value in {**fields, "hive_id": 987654321, **properties}.items()
            )
            self.files[f"{KFD}/{self._kfd_nodes}/properties"] = text
            if opens:
                self.files[f"dev/dri/renderD{minor}"] = ""
        return self

    def ascend(self, places, present=None):
        """`places` gives bus and node by physical id; a container has only those that are `present`."""
        present = range(len(places)) if present is None else present
        for bus, node in places:
            self.pci(bus, "19e5:d802", "1200", node, driver="devdrv_device_driver")
        self.files["commands/npu-smi_info"] = npu_smi_info([(card, "0", places[card][0]) for card in present])
        return self.having({"dev/davinci_manager": "", **{f"dev/davinci{card}": "" for card in present}})

    def nic(self, name, bus, node, switch=None, layer="InfiniBand", gbps=200, ports=(True,), ids="15b3:101b"):
        folder = self.folder_of(self.pci(bus, ids, "0207", node, switch)) + f"/infiniband/{name}"
        self.links[f"sys/class/infiniband/{name}"] = f"../../{folder[4:]}"
        self.links[f"{folder}/device"] = "../.."
        self.files[f"{folder}/node_guid"] = "0c42:a103:0065:4321"
        for port, active in enumerate(ports, 1):
            self.files[f"{folder}/ports/{port}/state"] = "4: ACTIVE" if active else "1: DOWN"
            self.files[f"{folder}/ports/{port}/link_layer"] = layer
            if gbps:
                self.files[f"{folder}/ports/{port}/rate"] = f"{gbps} Gb/sec (4X HDR)"
        return self

    def source(self):
        return MemorySource({path: f"{text}\n".encode() for path, text in self.files.items()}, self.links)

    def probe(self, vendor=None, locality=None, **env):
        return probe(self.source(), env, vendor, locality and str(locality))

    def plan(self, ranks=None, env=None, **options):
        return plan_on(self.probe(**(env or {})), ranks, env, **options)

    def write(self, root="machine"):
        root = Path(root).absolute()
        for path in (*self.files, *self.links):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
        for path, text in self.files.items():
            (root / path).write_text(f"{text}\n")
        for path, target in self.links.items():
            os.symlink(target, root / path)
        return root


def plan_on(topology, ranks=None, env=None, **options):
    wanted = settled(LaunchOptions(Placement(nproc_per_node=ranks, **options)), {})
    return plan(Observed(wanted, env or {}, Host(topology))).plan


def stand_in_nvml(monkeypatch, gpus):
    """Put the real pynvml's constants, and functions that answer from `gpus`, where the NVML program finds them."""
    code = f"""
import runpy, types
real = runpy.run_path({pynvml.__file__!r})
globals().update((name, value) for name, value in real.items() if name.startswith("NVML"))
GPUS = {gpus!r}
def nvmlInit(): pass
def nvmlDeviceGetCount(): return len(GPUS)
def nvmlDeviceGetHandleByIndex(index):
    if isinstance(GPUS[index], int): raise NVMLError(GPUS[index])
    return GPUS[index]
def __getattr__(name):
    if name not in {[name for name in dir(pynvml) if name.startswith("nvmlDeviceGet")]!r}: raise AttributeError(name)
    def answer(gpu, *arguments):
        try:
            value = gpu[name[13:]][arguments[0]] if "NvLink" in name else gpu[name[13:]]
        except LookupError:
            raise NVMLError(NVML_ERROR_NOT_SUPPORTED) from None
        if name.endswith("Processes"): return [types.SimpleNamespace(**each) for each in value]
        return types.SimpleNamespace(busId=value) if name.endswith("PciInfo") else value
    return answer
"""
    Path("library").mkdir(exist_ok=True)
    Path("library/pynvml.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("library"))


def cpus_of(plan):
    return [format_ids(rank.cpus) for rank in plan.ranks]


def buses(devices):
    return [int(device.location.pci[-7:-5], 16) if device.location.pci else None for device in devices]


def gpu_uuid(minor):
    return f"GPU-{0xAAAA0000 + minor:08x}-1111-2222-3333-444444444444"


def npu_smi_info(chips, second_heading="", name="910B3"):
    """`chips` has the card, the first cell of the second row, and the bus."""
    rows = [
        "| NPU   Name | Health | Power(W) Temp(C) |",
        f"| Chip  {second_heading} | Bus-Id | AICore(%) |",
        "+===+===+===+",
    ]
    for card, ids, bus in chips:
        address = "NA" if bus is None else f"0000:{bus:02X}:00.0"
        rows += [
            f"| {card}     {name} | OK | 90.1  40  0/ 0 |",
            f"| {ids}   | {address} | 0  3000/ 65536 |",
            "+===+===+===+",
        ]
    rows += [
        "| NPU  Chip | Process id | Process name | Process memory(MB) |",
        "| 0   0 | 4242 | alices_secret_job | 100 |",
    ]
    return "\n".join(rows)


def dgx_a100(times=1):
    """The shape of a DGX A100: GPUs and adapters in pairs below four switches, on every other node."""
    machine = Machine(sockets=2 * times, nodes=4, cores=16, threads=2, l3=4)
    for copy in range(times):
        pairs = [(3, 0x07, 0x0F, 0), (1, 0x47, 0x4E, 2), (7, 0x87, 0x90, 6), (5, 0xB7, 0xBD, 8)]
        for node, *gpus, first_nic in pairs:
            for step, bus in enumerate(gpus):
                place = (8 * copy + node, f"{copy}.{node}")
                machine.nvidia(copy << 8 | bus, *place).nic(
                    f"mlx5_{10 * copy + first_nic + step}", copy << 8 | bus + 3, *place
                )
        for step in (0, 1):
            machine.nic(f"mlx5_{10 * copy + 4 + step}", f"{copy:04x}:61:00.{step}", 8 * copy)
    return machine.having(
        {"proc/cpuinfo": "model name\t: AMD EPYC 7742 64-Core Processor\nflags\t: sse4_2 avx avx2 fma"}
    )


def gh200():
    machine = Machine(sockets=4, cores=72, threads=1)
    for module in range(4):
        machine.nvidia(module << 12 | 0x901, module, model="NVIDIA GH200 120GB")
    for node in range(4, 36):
        machine.node(node, gibibytes=95 if node % 8 == 4 else 0)
    return machine


def laptop():
    return Machine(sockets=1, cores=10, threads=2, slow=4).nvidia(1, -1, model="NVIDIA GeForce RTX 4060 Laptop GPU")


ATLAS_PLACES = [(0xC1, 6), (0x01, 0), (0xC2, 6), (0x02, 0), (0x81, 4), (0x41, 2), (0x82, 4), (0x42, 2)]


def atlas(present=None):
    """The shape of a 910B server, whose ids follow neither the bus nor the nodes."""
    return Machine(sockets=4, nodes=2, cores=4, threads=1).ascend(ATLAS_PLACES, present)


def four_gpus(**options):
    """Two sockets of four cores, with the first two GPUs on the second."""
    machine = Machine(**options)
    for bus, node in ((0x10, 1), (0x20, 1), (0x30, 0), (0x40, 0)):
        machine.nvidia(bus, node)
    return machine
