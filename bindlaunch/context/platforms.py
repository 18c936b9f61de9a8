"""Platforms that start one pod, or machine, for each node, and say in variables which one this is."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Optional

from bindlaunch.context.model import MAX_NODES, Process
from bindlaunch.errors import InputError

Env = Mapping[str, str]


class Pod(NamedTuple):
    nnodes: Optional[int]
    node_rank: Optional[int]
    hosts: Sequence[str] = ()  # the master first; all of them where the platform lists them
    port: Optional[int] = None


def _named(count: str, index: str, hosts: str = "MASTER_ADDR") -> Callable[[Env], Pod]:
    def read(env: Env) -> Pod:
        return Pod(Process(env).number(count), Process(env).number(index), _listed(env, hosts))

    return read


def _listed(env: Env, name: str) -> list[str]:
    return env.get(name, "").replace(",", " ").split()


def _sagemaker(env: Env) -> Pod:
    """In a cluster of several instance groups, only the distribution's hosts train. The others serve data."""
    training = _json(env, "SM_TRAINING_ENV").get("distribution_hosts") if env.get("SM_TRAINING_ENV") else None
    everyone, own = [str(host) for host in _json(env, "SM_HOSTS")], env.get("SM_CURRENT_HOST")
    hosts = [str(host) for host in training or everyone]
    if own in everyone and own not in hosts:
        return Pod(1, 0)
    return Pod(len(hosts), hosts.index(own) if own in hosts else None, hosts)


def _vertex(env: Env) -> Pod:
    """The third and fourth pools serve parameters and evaluate; they do not train."""
    if "RANK" in env:
        return _by_rank(env)
    spec, pools = _json(env, "CLUSTER_SPEC"), ("workerpool0", "workerpool1")
    members = [(pool, index, name) for pool in pools for index, name in enumerate(spec["cluster"].get(pool, ()))]
    own = spec["task"]["type"], spec["task"]["index"]
    places = [place for place, member in enumerate(members) if member[:2] == own]
    if not places:
        return Pod(1, 0)
    hosts, _, ports = zip(*(name.rpartition(":") for _, _, name in members))
    return Pod(len(members), places[0], hosts, int(ports[0]))


def _json(env: Env, name: str) -> Any:
    import json  # only these platforms need it

    return json.loads(env[name])


def _azure(env: Env) -> Pod:
    process = Process(env)
    if process.number("RANK") not in (None, process.number("NODE_RANK")):
        raise InputError(
            f"Azure ML has started a process for each rank (RANK={env['RANK']}, NODE_RANK={env['NODE_RANK']})",
            remedy="use `bindlaunch exec`, or set process_count_per_instance to 1",
        )
    return _named("WORLD_SIZE", "NODE_RANK")(env)


def _ascend_operator(env: Env) -> Pod:
    """Its sizes count ranks, while its ranks count pods."""
    process = Process(env)
    ranks = process.number("WORLD_SIZE", "MS_WORKER_NUM")
    each = process.number("LOCAL_WORLD_SIZE", "MS_LOCAL_WORKER") or len(_listed(env, "LOCAL_RANK"))
    nnodes = ranks // each if ranks and each and ranks % each == 0 else None
    hosts = _listed(env, "MASTER_ADDR") or _listed(env, "MS_SCHED_HOST")
    return Pod(nnodes, process.number("RANK", "MS_NODE_RANK"), hosts, process.number("MASTER_PORT", "MS_SCHED_PORT"))


def _volcano(env: Env) -> Pod:
    """Each of a job's tasks counts its pods from 0, so among several tasks only the pod's name tells its place."""
    lists = sorted(name for name in env if name.startswith("VC_") and name.endswith("_HOSTS"))
    lists.sort(key=lambda name: name not in ("VC_MASTER_HOSTS", "VC_CHIEF_HOSTS"))
    hosts = [host for name in lists for host in _listed(env, name)]
    if len(lists) < 2:
        return Pod(len(hosts) or None, Process(env).number("VC_TASK_INDEX", "VK_TASK_INDEX"), hosts)
    pods = [host.partition(".")[0] for host in hosts]
    return Pod(len(hosts), pods.index(env["HOSTNAME"]) if env["HOSTNAME"] in pods else None, hosts)


def _counts_pods(env: Env) -> bool:
    """RANK and WORLD_SIZE count pods, unless a LOCAL_RANK shows that they are some launcher's."""
    is_a_rank = "LOCAL_RANK" in env and (env["LOCAL_RANK"], env.get("NODE_RANK")) != ("0", env.get("RANK"))
    return "RANK" in env and "WORLD_SIZE" in env and not is_a_rank


def _having(*names: str) -> Callable[[Env], bool]:
    return lambda env: all(map(env.get, names))


_by_rank = _named("WORLD_SIZE", "RANK")
BY_RANK = "RANK and WORLD_SIZE"  # PAI-DLC, Volcano's pytorch plugin and others, which have no sure mark

# Its name, how it is recognised, and how it is read. The first that fits counts: many are built on later ones.
PLATFORMS: tuple[tuple[str, Callable[[Env], bool], Callable[[Env], Pod]], ...] = (
    ("SageMaker", _having("SM_HOSTS"), _sagemaker),
    ("Azure ML", _having("AZUREML_RUN_ID", "NODE_RANK"), _azure),
    ("Vertex AI", _having("CLUSTER_SPEC"), _vertex),
    ("SkyPilot", _having("SKYPILOT_NODE_RANK"),
        _named("SKYPILOT_NUM_NODES", "SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS")),
    ("ModelArts", _having("MA_NUM_HOSTS"), _named("MA_NUM_HOSTS", "VC_TASK_INDEX", "VC_WORKER_HOSTS")),
    ("LeaderWorkerSet", _having("LWS_GROUP_SIZE"), _named("LWS_GROUP_SIZE", "LWS_WORKER_INDEX", "LWS_LEADER_ADDRESS")),
    ("ascend-operator", lambda env: "MINDX_TASK_ID" in env or "," in env.get("LOCAL_RANK", ""), _ascend_operator),
    ("PAI-DLC", _having("DLC_JOB_ID", "RANK"), _by_rank),
    (BY_RANK, _counts_pods, _by_rank),
    ("Volcano", lambda env: "VC_TASK_INDEX" in env or "VK_TASK_INDEX" in env, _volcano),
    ("an indexed Job", _having("JOB_COMPLETION_INDEX"), _named("", "JOB_COMPLETION_INDEX")),
)  # fmt: skip
JOB_IDS = ("TRAINING_JOB_ARN", "AZUREML_RUN_ID", "CLOUD_ML_JOB_ID", "SKYPILOT_TASK_ID", "MINDX_TASK_ID", "DLC_JOB_ID")


def find_pod(env: Env) -> Optional[tuple[str, Pod]]:
    """Return the platform's name, and what it says. `env` has HOSTNAME."""
    for name, fits, read in PLATFORMS:
        if fits(env):
            try:
                return name, _checked(read(env))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:100]
                raise InputError(
                    f"the variables of {name} cannot be understood ({reason})",
                    remedy="give --nnodes, --node-rank and --master-addr, or --standalone",
                ) from None
    return None


def _checked(pod: Pod) -> Pod:
    if (pod.nnodes or 0) > MAX_NODES:
        raise ValueError(f"they count more than {MAX_NODES} nodes")
    if not 0 <= (pod.port or 0) <= 65535:
        raise ValueError(f"{pod.port} is not a port")
    return pod


def pod_facts(env: Env) -> Optional[str]:
    """Return what the platform tells every pod of this job and no other, or None if we are in no pod.

    RANK and WORLD_SIZE alone are no sign of one: people set them by hand, on machines that they share. Nor is
    Kubernetes alone, whose pod may be somebody's workstation.
    """
    is_known = any(fits(env) for name, fits, _ in PLATFORMS if name != BY_RANK)
    if not (is_known or ("KUBERNETES_SERVICE_HOST" in env and ("PET_NNODES" in env or _counts_pods(env)))):
        return None
    return " ".join(["pod", *(env.get(variable, "") for variable in JOB_IDS)])
