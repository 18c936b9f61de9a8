"""Read hwloc XML, 1.x to 3.x, by laying it out as the sysfs files that it was made from."""

from __future__ import annotations

import re
from collections.abc import Iterable
from xml.etree.ElementTree import Element, ParseError, fromstring

from bindlaunch.errors import InputError
from bindlaunch.idlist import format_ids, parse_mask
from bindlaunch.topology.cpus import CPU
from bindlaunch.topology.nics import ACTIVE, AMAZON, RDMA, SLINGSHOT
from bindlaunch.topology.numa import NODE
from bindlaunch.topology.pci import DEVICES, normal_address
from bindlaunch.topology.source import NOTES, MemorySource, Source
from bindlaunch.topology.vendors import kfd, nvidia

MAX_DEPTH = 64
MAX_OBJECTS = 200_000
INFINIBAND_CLASSES = ("0207", "0208", "0280", "0c06")
SLINGSHOT_IDS = ("17db:0501", "1590:0371")
SPEED_MEASURES = {"LinuxCapacity": "cpu_capacity", "FrequencyMaxMHz": "cpufreq/cpuinfo_max_freq"}


def source_from_xml(text: str, path: str) -> Source:
    remedy = "write it again with `lstopo --of xml`"
    try:
        if "<!ENTITY" in text or text.count("<object") > MAX_OBJECTS:
            raise InputError(f"it defines entities, or more than {MAX_OBJECTS} objects")
        root = fromstring(re.sub(r"^\s*<\?xml[^>]*>", "", text))
        machine = root.find("object")
        if root.tag == "system":
            remedy = "give NCCL's XML to --locality"
        if root.tag != "topology" or machine is None:
            raise InputError("it has no <topology> with a machine in it")
        if root.get("version", "1").partition(".")[0] not in ("1", "2", "3"):
            raise InputError(f"its version is {root.get('version')}, and 1.x to 3.x are known")
        return _Layout(root, machine).source()
    except KeyError as error:
        cause = f"an object lacks {error}"
    except (InputError, ParseError, ValueError, OverflowError) as error:
        cause = str(error)
    raise InputError(f"{path} is not hwloc XML that can be used: {cause}", remedy=remedy)


def _cpus(element: Element) -> frozenset[int]:
    return parse_mask(element.get("cpuset", "0"))


def _infos(element: Element) -> dict[str, str]:
    return {info.get("name", ""): info.get("value", "") for info in element.findall("info")}


class _Layout:
    def __init__(self, root: Element, machine: Element) -> None:
        self._root, self._machine = root, machine
        self._files: dict[str, object] = {}
        self._links: dict[str, str] = {}
        self._online = _cpus(machine) & parse_mask(machine.get("online_cpuset") or machine.attrib["cpuset"])
        self._node_of: dict[int, int] = {}
        self._slingshots = 0

    def source(self) -> Source:
        self._add_cpus()
        self._add_nodes()
        self._add_io(self._machine, self._online, "sys/devices", 0)
        return MemorySource({path: str(value).encode() for path, value in self._files.items()}, self._links)

    def _objects(self, *types: str) -> list[Element]:
        return [element for element in self._machine.iter("object") if element.get("type") in types]

    def _set(self, cpus: Iterable[int], name: str, value: object) -> None:
        self._files.update({f"{CPU}/cpu{cpu}/{name}": value for cpu in cpus})
        if len(self._files) > 10 * MAX_OBJECTS:
            raise InputError("it describes too many CPUs")

    def _add_cpus(self) -> None:
        self._files[f"{CPU}/online"] = format_ids(self._online)
        allowed = parse_mask(self._machine.get("allowed_cpuset") or self._machine.attrib["cpuset"])
        nodes = parse_mask(self._machine.get("allowed_nodeset", "0"))
        self._files["proc/self/status"] = (
            f"Cpus_allowed_list: {format_ids(allowed)}\nMems_allowed_list: {format_ids(nodes)}"
        )
        for number, package in enumerate(self._objects("Package", "Socket")):
            self._set(_cpus(package), "topology/physical_package_id", package.get("os_index", number))
            if model := _infos(package).get("CPUModel"):
                self._files["proc/cpuinfo"] = f"model name: {model}"
        cores = self._objects("Core")
        for cpus in map(_cpus, cores):
            self._set(cpus, "topology/thread_siblings_list", format_ids(cpus))
        if not cores:
            self._files[NOTES] = "the XML lists no cores, so each CPU counts as one"
        for cache in self._objects("L3Cache", "Cache"):
            if cache.get("depth") == "3":
                cpus = _cpus(cache)
                self._set(cpus, "cache/index3/level", 3)
                self._set(cpus, "cache/index3/shared_cpu_list", format_ids(cpus))
        for kind in self._root.iter("cpukind"):
            for name, value in _infos(kind).items():
                if name in SPEED_MEASURES:
                    self._set(_cpus(kind), SPEED_MEASURES[name], value)

    def _add_nodes(self) -> None:
        nodes = {int(node.attrib["os_index"]): node for node in self._objects("NUMANode")}
        near = {number: _cpus(node) for number, node in nodes.items()}
        # From 2.0 on, a node of HBM or GPU memory repeats the CPUs of the node that it is near.
        for number in sorted(nodes, key=lambda number: (len(near[number]), number)):
            own = [cpu for cpu in near[number] if cpu not in self._node_of]
            self._node_of.update(dict.fromkeys(own, number))
            self._files[f"{NODE}/node{number}/cpulist"] = format_ids(own)
            self._files[f"{NODE}/node{number}/meminfo"] = (
                f"MemTotal: {int(nodes[number].get('local_memory', 0)) // 1024} kB"
            )
        if not any("local_memory" in node.attrib for node in nodes.values()):
            for number in nodes:
                del self._files[f"{NODE}/node{number}/meminfo"]
        order, values = self._distances(list(nodes))
        if sorted(order) == sorted(nodes) and len(values) == len(order) ** 2:
            for position, number in enumerate(order):
                row = sorted(zip(order, values[position * len(order) : (position + 1) * len(order)]))
                self._files[f"{NODE}/node{number}/distance"] = " ".join(str(value) for _, value in row)

    def _distances(self, nodes: list[int]) -> tuple[list[int], list[int]]:
        for table in self._root.iter("distances2"):
            if table.get("type") == "NUMANode" and table.get("name", "NUMALatency") == "NUMALatency":
                indexes, values = (
                    [int(word) for part in table.findall(tag) for word in (part.text or "").split()]
                    for tag in ("indexes", "u64values")
                )
                return indexes, values
        for table in self._root.iter("distances"):
            base = float(table.get("latency_base", 10))
            return nodes, [round(base * float(cell.attrib["value"])) for cell in table.findall("latency")]
        return [], []

    def _add_io(self, element: Element, near: frozenset[int], folder: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"its objects nest more than {MAX_DEPTH} deep")
        if element.get("type") in ("Bridge", "PCIDev"):
            address = normal_address(element.get("pci_busid", ""))
            folder += "/" + (
                address or "pci" + re.sub(r"[^0-9a-f:].*", "", element.attrib["bridge_pci"].replace("[", ""))
            )
            if address and element.get("type") == "PCIDev":
                self._add_function(element, address, near, folder)
        for child in element.findall("object"):
            if child.get("type") not in ("Core", "PU"):
                self._add_io(child, _cpus(child) or near, folder, depth + 1)

    def _add_function(self, function: Element, address: str, near: frozenset[int], folder: str) -> None:
        identity = re.match(r"(\w{4}) \[(\w{4}):(\w{4})\]", function.attrib["pci_type"])
        if not identity:
            raise InputError(f"the pci_type of {address} cannot be read")
        pci_class, vendor, device = identity.groups()
        nodes = {self._node_of.get(cpu) for cpu in near}
        self._links[f"{DEVICES}/{address}"] = f"/{folder}"
        facts = {"class": f"{pci_class}00", "vendor": vendor, "device": device}
        if subsystem := re.search(r"\] \[\w{4}:(\w{4})\]", function.attrib["pci_type"]):
            facts["subsystem_device"] = subsystem[1]
        self._files.update({f"{folder}/{name}": value for name, value in facts.items()})
        self._files[f"{folder}/numa_node"] = nodes.pop() if len(nodes) == 1 else -1
        if f"{vendor}:{device}" in SLINGSHOT_IDS:
            self._links[f"{SLINGSHOT}/cxi{self._slingshots}/device"] = f"/{folder}"
            self._slingshots += 1
        gpu: dict[str, str] = {}
        for child in function.findall("object"):
            name, infos = child.get("name", "").replace("/", "_"), _infos(child)
            gpu.update(infos)
            if int(vendor, 16) == AMAZON and name.startswith(("rdma", "efa")):
                infos.setdefault("Port1State", ACTIVE)  # hwloc often records no state for EFA
            if re.fullmatch(r"rsmi[0-9]+", name):
                self._files[f"{kfd.NODES}/{name[4:]}/properties"] = _kfd_properties(address, vendor, device, infos)
            for key, state in infos.items():
                if port := re.fullmatch(r"Port([0-9]+)State", key):
                    self._links[f"{RDMA}/{name}/device"] = f"/{folder}"
                    self._files[f"{RDMA}/{name}/ports/{port[1]}/state"] = state
                    layer = "InfiniBand" if pci_class in INFINIBAND_CLASSES else "Ethernet"
                    self._files[f"{RDMA}/{name}/ports/{port[1]}/link_layer"] = layer
        if "GPUModel" in gpu:
            self._files[f"{folder}/product_name"] = gpu["GPUModel"]
            if vendor == "10de":
                information = f"Model: {gpu['GPUModel']}\nGPU UUID: {gpu.get('NVIDIAUUID', '?')}"
                self._files[f"{nvidia.DRIVER}/gpus/{address}/information"] = information


def _kfd_properties(address: str, vendor: str, device: str, infos: dict[str, str]) -> str:
    domain, bus, slot, function = (int(part, 16) for part in address.replace(".", ":").split(":"))
    properties = {
        "simd_count": 1,
        "domain": domain,
        "location_id": bus << 8 | slot << 3 | function,
        "vendor_id": int(vendor, 16),
        "device_id": int(device, 16),
        "unique_id": int(infos.get("AMDUUID") or "0", 16),
    }
    return "\n".join(f"{name} {value}" for name, value in properties.items())
