"""How a rank's libraries learn of its devices, adapters and threads."""

from __future__ import annotations

from bindlaunch.environment.subject import Subject, Values
from bindlaunch.idlist import format_ids
from bindlaunch.policies.nics import WITHOUT_VERBS, candidates
from bindlaunch.policies.plan import PLANNED_CPUS, PLANNED_DEVICES


def devices(subject: Subject) -> Values:
    rank, runtime = subject.rank, subject.topology.runtime
    if not rank.devices:
        return {}
    if len({device.model for device in subject.topology.devices}) > 1:
        for name, value in subject.unless_inherited(dict(runtime.defaults)).items():
            subject.notes.remark(
                f"the devices are of different models; {name}={value} makes their runtime count as the plan does"
            )
    selection = ",".join(device.selector for device in rank.visible_devices)
    return {
        **_yielding(subject, dict(runtime.defaults)),
        **_yielding(subject, {} if subject.options.placement.cpu == "off" else dict(runtime.when_bound)),
        **dict.fromkeys(runtime.visibility_variables if selection else (), selection),
        **{theirs: rank.env[ours] for theirs, ours in runtime.synonyms if ours in rank.env},
    }


def adapters(subject: Subject) -> Values:
    topology, placement, nics, env = subject.topology, subject.options.placement, subject.rank.nics, {}
    # This one is the same for all: NCCL fails to build its rings if the ranks of a node name different adapters.
    named = candidates(topology, placement, subject.inherited, subject.notes) if placement.ib_devices else []
    if labels := [nic.label for nic in named if nic.kind not in WITHOUT_VERBS]:
        env["NCCL_IB_HCA"] = "=" + ",".join(labels)
    if slingshots := [nic.name for nic in nics if nic.kind == "slingshot"]:
        env["FI_CXI_DEVICE_NAME"] = ",".join(slingshots)
        subject.notes.remark(
            "FI_CXI_DEVICE_NAME hides the other adapters from NCCL's plugin too, which may not bear that",
            remedy="if it fails, leave out --ib",
        )
    if verbs := [nic for nic in nics if nic.kind not in WITHOUT_VERBS]:
        env["UCX_NET_DEVICES"] = ",".join(nic.label for nic in verbs)
        with_more_ports = {nic.name for nic in topology.nics if nic.port > 1}  # their name alone would mean all
        names = (nic.label if nic.name in with_more_ports else nic.name for nic in verbs)
        env["OMPI_MCA_btl_openib_if_include"] = ",".join(names)
    return _yielding(subject, env)


def threads(subject: Subject) -> Values:
    return {"OMP_NUM_THREADS": subject.rank.threads} if subject.rank.threads else {}


def audit(subject: Subject) -> Values:
    """What `check` holds a rank to."""
    addresses = ",".join(device.location.pci for device in subject.rank.devices if device.location.pci)
    return {PLANNED_CPUS: format_ids(subject.rank.cpus), **({PLANNED_DEVICES: addresses} if addresses else {})}


def _yielding(subject: Subject, wanted: Values) -> Values:
    """Keep what the user has set, and note where that is not what we would have."""
    for name, value in wanted.items():
        if subject.inherited.get(name, value) != value:
            subject.notes.remark(f"{name} was set already and is kept")
    return subject.unless_inherited(wanted)
