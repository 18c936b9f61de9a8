"""Which place a worker gets, by what it has shown of itself. This is pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bindlaunch.context.model import MAX_LOCAL_RANKS, Job
from bindlaunch.environment.providers import OF_A_WORKER, variables
from bindlaunch.environment.subject import Subject
from bindlaunch.errors import PlacementError, counted
from bindlaunch.idlist import whole_number
from bindlaunch.notes import Notes, warning
from bindlaunch.policies.plan import Following, RankPlan
from bindlaunch.policies.planner import place_node
from bindlaunch.topology.model import Device
from bindlaunch.topology.vendors import BY_NAME
from bindlaunch.topology.vendors.kfd import ROCR

NO_WORKER = warning(
    "--follow found no worker on this node, so none was bound",
    remedy="a worker must run below the target, not through ssh or a daemon, and have a LOCAL_RANK or choose a device",
)
THROUGH_PDSH = warning(
    "the target starts its workers through pdsh, where they cannot be found, so none is bound",
    remedy="run `bindlaunch deepspeed --no_ssh --node_rank N ...` on each node",
)


class Signs(NamedTuple):
    number: int | None = None  # its local rank, or its index in mp.spawn
    siblings: int | None = None  # how many workers this node has
    world: int | None = None
    chosen: int | None = None  # the device that it has set, among those that it sees
    visible: str = ""  # the selectors of the devices that it sees
    address: str | None = None  # of the device on which the driver lists it


class Places:
    def __init__(self, following: Following, inherited: Mapping[str, str]) -> None:
        self._following, self._inherited, self._devices = following, inherited, following.area.devices
        self._by_count: dict[int, Sequence[RankPlan]] = {len(following.workers): following.workers}
        self.variables = BY_NAME[self._devices[0].vendor].visibility_variables if self._devices else ()

    def visible(self, env: Mapping[str, str]) -> str:
        """ROCr filters first. HIP's or CUDA's numbers count within that, and our selectors within the target's."""
        inner = next(filter(None, (env.get(name) for name in self.variables if name != ROCR)), "")
        outer, targets = _entries(env.get(ROCR, "")), _entries(self._inherited.get(ROCR, ""))
        if ROCR not in self.variables or outer in ([], targets):
            return inner
        numbers = [
            number for number in map(whole_number, _entries(inner)) if number is not None and number < len(outer)
        ]
        seen = [outer[number] for number in numbers] or outer
        return ",".join(str(targets.index(entry)) if entry in targets else entry for entry in seen)

    def of(self, signs: Signs) -> RankPlan | None:
        """Return None for a process that is no worker, and raise for a worker that has no place."""
        device, places = self._device(signs), self._for_all(signs)
        fitting = [place for place in places if device and any(_is_same(device, own) for own in place.devices)]
        if device and not fitting:
            raise PlacementError("its device has no place in the plan", remedy="leave --nproc-per-node out")
        if fitting:
            return next((place for place in fitting if place.local_rank == signs.number), fitting[0])
        if signs.number is not None and signs.number >= len(places):
            raise PlacementError(
                f"its local rank is {signs.number}, and the cores are divided among {counted(len(places), 'worker')}",
                remedy="correct its LOCAL_WORLD_SIZE" if signs.siblings else "give their number with --nproc-per-node",
            )
        return None if signs.number is None else places[signs.number]

    def _device(self, signs: Signs) -> Device | None:
        """What a worker does outranks what it was told."""
        entries = _entries(signs.visible)
        if not self._devices:
            return None
        if signs.address:
            found = [device for device in self._devices if device.location.pci == signs.address]
        elif entries and (signs.chosen is not None or signs.number is not None or len(entries) == 1):
            index = signs.number if signs.chosen is None else signs.chosen
            entry = entries[(index or 0) % len(entries)]
            found = [device for device in self._devices if device.selector == entry]
        elif signs.chosen is not None:
            found = [device for device in self._devices if device.index == signs.chosen]
        else:
            return None
        if not found:
            raise PlacementError("its device is none of this job's", remedy="see `bindlaunch plan --follow`")
        return found[0]

    def _for_all(self, signs: Signs) -> Sequence[RankPlan]:
        """Each device keeps its share, however few workers there are. Without devices, all cores are dealt out."""
        planned, devices = len(self._following.workers), len(self._devices)
        said = signs.siblings or (signs.world if not devices and planned == 1 else None)
        if said and said > MAX_LOCAL_RANKS:
            raise PlacementError(
                f"it counts {said} workers, and a node can have {MAX_LOCAL_RANKS}",
                remedy="correct its LOCAL_WORLD_SIZE",
            )
        count = planned if said == planned else max(said or 0, devices) or planned
        if count not in self._by_count:
            self._by_count[count] = self._placed(count)
        return self._by_count[count]

    def _placed(self, count: int) -> list[RankPlan]:
        area, options, job = self._following.area, self._following.options, Job(tuple(range(count)), count)
        placement = options.placement._replace(nproc_per_node=count, devices=None, devices_per_rank=None)
        return [
            place._replace(env=variables(Subject(place, job, options, area, self._inherited, Notes()), OF_A_WORKER))
            for place in place_node(area, placement, job, self._inherited, Notes())
        ]


def _entries(variable: str) -> list[str]:
    return [entry.strip() for entry in variable.split(",") if entry.strip()]


def _is_same(one: Device, other: Device) -> bool:
    return (one.selector, one.location) == (other.selector, other.location)
