"""The placement promises, on generated machines and grants."""

from collections import Counter

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bindlaunch.context.model import Job, Task
from bindlaunch.errors import PlacementError
from bindlaunch.notes import Notes
from bindlaunch.options.placement import Placement
from bindlaunch.policies.tasks import place_task
from tests.support.machines import Machine, plan_on


@st.composite
def machines(draw, gpus=(1, 8)):
    sockets, nodes, l3 = draw(st.integers(1, 3)), draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, 3, 4]))
    machine = Machine(
        sockets, nodes, l3 * draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, 4])), l3, draw(st.booleans())
    )
    places = st.tuples(st.integers(0, sockets * nodes - 1), st.integers(0, 2))
    for bus, (node, switch) in enumerate(draw(st.lists(places, min_size=gpus[0], max_size=gpus[1])), 1):
        machine.nvidia(bus, node, switch and f"{node}.{switch}")
    for number, (node, switch) in enumerate(draw(st.lists(places, max_size=5))):
        machine.nic(f"mlx5_{number}", 0x80 + number, node, switch and f"{node}.{switch}")
    return machine


@st.composite
def with_any_grant(draw, gpus=(0, 8)):
    topology = draw(machines(gpus)).probe()
    cpus = draw(st.sets(st.sampled_from(sorted(topology.grant.cpus)), min_size=1) | st.just(topology.grant.cpus))
    nodes = draw(
        st.sets(st.sampled_from(sorted(topology.grant.memory_nodes)), min_size=1) | st.just(topology.grant.memory_nodes)
    )
    return topology._replace(grant=topology.grant._replace(cpus=frozenset(cpus), memory_nodes=frozenset(nodes)))


def cores_of(topology, rank):
    return [core for core in topology.cores if set(core.cpus) & set(rank.cpus)]


def socket_of(topology, device):
    return next(core.socket for core in topology.cores if core.node == device.location.node)


def has_a_core_for_each_device(topology):
    cores = Counter(core.socket for core in topology.cores)
    return all(
        count <= cores[socket] for socket, count in Counter(socket_of(topology, d) for d in topology.devices).items()
    )


@settings(max_examples=settings.default.max_examples * 3)
@given(machines())
def test_on_a_whole_machine_ranks_are_exclusive_local_full_and_keep_caches_whole(machine):
    topology = machine.probe()
    assume(has_a_core_for_each_device(topology))
    plan = plan_on(topology, "gpu")
    assert [rank.devices for rank in plan.ranks] == [(device,) for device in topology.devices]
    assert max(Counter(cpu for rank in plan.ranks for cpu in rank.cpus).values()) == 1
    for rank, device in zip(plan.ranks, topology.devices):
        cores, socket, node = cores_of(topology, rank), socket_of(topology, device), device.location.node
        on_socket = [core for core in topology.cores if core.socket == socket]
        peers = [other for other in plan.ranks if socket_of(topology, other.devices[0]) == socket]
        share = len(on_socket) // len(peers)
        due = min(
            share,
            sum(core.node == node for core in on_socket) // sum(d.location.node == node for d in topology.devices),
        )
        assert set(rank.cpus) == {cpu for core in cores for cpu in core.cpus}
        assert set(cores) <= set(on_socket) and len(cores) in (share, share + 1)
        assert sum(len(cores_of(topology, peer)) for peer in peers) == len(on_socket)
        assert sum(core.node == node for core in cores) >= due
        assert set(rank.memory.nodes) == {core.node for core in cores}
        width = Counter(core.l3 for core in on_socket)[cores[0].l3]
        if share % width == due % width == len(on_socket) % len(peers) == 0:
            assert set(Counter(core.l3 for core in cores).values()) == {width}


@given(with_any_grant(), st.integers(1, 10))
def test_any_grant_is_kept_to_and_a_narrow_one_is_dealt_out_in_full_and_evenly(topology, ranks):
    plan, grant = plan_on(topology, ranks), topology.grant
    granted = [core for core in topology.cores if set(core.cpus) & grant.cpus]
    for rank in plan.ranks:
        assert rank.cpus and set(rank.cpus) <= grant.cpus
        assert rank.memory.nodes and set(rank.memory.nodes) <= grant.memory_nodes
    users = Counter(core for rank in plan.ranks for core in cores_of(topology, rank))
    assert (max(users.values()) == 1) == (ranks <= len(granted))
    assert any("must share cores" in note for note in plan.warnings) == (ranks > len(granted))
    if ranks <= len(granted) and (len(granted) < 0.9 * len(topology.cores) or not topology.devices):
        sizes = [len(cores_of(topology, rank)) for rank in plan.ranks]
        assert {cpu for rank in plan.ranks for cpu in rank.cpus} == grant.cpus and max(sizes) - min(sizes) <= 1
        for rank in plan.ranks if topology.devices else ():
            node = rank.devices[0].location.node
            fair = sum(core.node == node for core in granted) // sum(
                r.devices[0].location.node == node for r in plan.ranks
            )
            assert sum(core.node == node for core in cores_of(topology, rank)) >= min(fair, min(sizes))


@given(machines(), st.randoms(use_true_random=False))
def test_a_devices_share_does_not_depend_on_which_devices_a_job_sees_or_their_order(machine, random):
    whole = machine.probe()
    assume(has_a_core_for_each_device(whole))
    shares = {rank.devices[0].location: rank.cpus for rank in plan_on(whole, "gpu").ranks}
    chosen = random.sample(range(len(whole.devices)), random.randint(1, len(whole.devices)))
    by_variable = machine.plan("gpu", {"CUDA_VISIBLE_DEVICES": ",".join(map(str, chosen))})
    for plan in (by_variable, machine.plan("gpu", devices=tuple(chosen))):
        assert [rank.devices[0].location for rank in plan.ranks] == [whole.devices[index].location for index in chosen]
        assert all(rank.cpus == shares[rank.devices[0].location] for rank in plan.ranks)


@given(machines())
def test_each_rank_has_one_of_its_nearest_adapters_and_ties_are_spread(machine):
    topology = machine.probe()
    assume(topology.nics)
    nearest, single = (plan_on(topology, "gpu", ib=policy).ranks for policy in ("near", "single"))
    load = Counter(rank.nics[0] for rank in single)
    for options, rank in zip(nearest, single):
        here = rank.devices[0].location
        same_switch = [
            nic for nic in topology.nics if here.bridges[2:3] and nic.location.bridges[2:3] == here.bridges[2:3]
        ]
        same_node = [nic for nic in topology.nics if nic.location.node == here.node]
        same_socket = [nic for nic in topology.nics if socket_of(topology, nic) == socket_of(topology, rank.devices[0])]
        assert list(options.nics) == (same_switch or same_node or same_socket or list(topology.nics))
        assert rank.nics[0] in options.nics and load[rank.nics[0]] <= min(load[nic] for nic in options.nics) + 1


@given(st.integers(2, 16), st.integers(1, 15), st.integers(1, 8))
def test_fast_and_slow_cores_are_shared_evenly(cores, slow, ranks):
    assume(slow < cores and ranks <= cores)
    topology = Machine(sockets=1, cores=cores, slow=slow).probe()
    for kind in (True, False):
        counts = [
            sum(core.fast == kind for core in cores_of(topology, rank)) for rank in plan_on(topology, ranks).ranks
        ]
        assert max(counts) - min(counts) <= 1


@given(with_any_grant(), st.integers(2, 6), st.booleans())
def test_tasks_that_each_plan_alone_share_no_core(step, tasks, private):
    assume(sum(bool(set(core.cpus) & step.grant.cpus) for core in step.cores) >= tasks)
    held = Counter()
    for local_rank in range(tasks):
        task = Task(
            "srun", (), local_rank, local_rank, tasks, tasks, step_cpus=step.grant.cpus, private_devices=private
        )
        seen = step._replace(grant=step.grant._replace(cpus=frozenset([min(step.grant.cpus)])))
        if private and step.devices:
            seen = seen._replace(devices=(step.devices[local_rank % len(step.devices)]._replace(index=0),))
        placed = place_task(seen, Placement(tasks), Job(tuple(range(tasks)), tasks), task, {}, Notes())
        (rank,) = (rank for rank in placed if rank.local_rank == local_rank)
        assert set(rank.cpus) <= step.grant.cpus
        held.update(cores_of(step, rank))
    assert max(held.values()) == 1


OPTIONS = {
    "cpu": st.sampled_from(["auto", "exclusive", "exclusive,nosmt", "l3", "node", "socket", "off"]),
    "scope": st.sampled_from(["auto", "node", "socket", "machine"]),
    "share": st.sampled_from(["auto", "device", "grant"]),
    "cores_per_rank": st.integers(1, 5),
    "devices_per_rank": st.integers(1, 3),
    "no_hyperthreads": st.booleans(),
    "mem": st.sampled_from(["node", "interleave", "off"]),
    "ib": st.sampled_from(["single", "near"]),
}


@settings(max_examples=settings.default.max_examples * 4)
@given(
    with_any_grant(),
    st.integers(1, 9) | st.sampled_from(["auto", "numa", "socket", "cpu"]),
    st.fixed_dictionaries({}, optional=OPTIONS),
)
def test_every_mix_of_options_is_met_or_refused(topology, ranks, options):
    try:
        plan = plan_on(topology, ranks, **options)
    except PlacementError as error:
        assert "; " in str(error)
        return
    assert plan == plan_on(topology, ranks, **options)
    assert all(rank.cpus and set(rank.cpus) <= topology.grant.cpus for rank in plan.ranks)
    if options.get("cpu", "").startswith("exclusive") or "cores_per_rank" in options:
        assert max(Counter(core for rank in plan.ranks for core in cores_of(topology, rank)).values()) == 1
        for rank in plan.ranks:
            cores = cores_of(topology, rank)
            assert len(cores) == options.get("cores_per_rank", len(cores))
            if options.get("scope") == "node" and rank.devices:
                assert {core.node for core in cores} <= {device.location.node for device in rank.devices}
