"""What frameworks read beyond torchrun's variables."""

from __future__ import annotations

from bindlaunch.context.model import LOOPBACK
from bindlaunch.environment.subject import Subject, Values
from bindlaunch.errors import InputError


def deepspeed(subject: Subject) -> Values:
    """These harm no other framework, so every rank gets them."""
    job, inherited, ours = subject.job, subject.inherited, _as_open_mpi(subject)
    # DeepSpeed asserts that Open MPI's local rank is ours. Where mpirun started a launcher, none of its numbers is.
    is_launchers = inherited.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1") == "1" and len(job.ranks) > 1
    names = ours if is_launchers else ["OMPI_COMM_WORLD_LOCAL_RANK"]
    return {
        "CROSS_RANK": job.node_rank,
        "LOCAL_SIZE": len(job.ranks),
        **({"CROSS_SIZE": job.nnodes} if job.size_is_known else {}),
        **{name: ours[name] for name in names if inherited.get(name, ours[name]) != ours[name]},
    }


def jax(subject: Subject) -> Values:
    """JAX takes a process's number only from a launcher that it knows. It asks Open MPI first, by this one name."""
    if subject.options.program.framework != "jax":
        return {}
    rank = subject.rank
    return {
        "OMPI_MCA_orte_hnp_uri": "unused",
        **_as_open_mpi(subject),
        "JAX_COORDINATOR_ADDRESS": _endpoint(_master(subject), subject.job.master.port),
        **({"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, rank.device_ids))} if rank.devices else {}),
    }


def tensorflow(subject: Subject) -> Values:
    """Every worker is a server, on the master's port plus its local rank."""
    if subject.options.program.framework != "tensorflow":
        return {}
    import json  # off a plain launch

    job, size = subject.job, len(subject.job.ranks)
    hosts = job.hosts if job.nnodes > 1 else [job.master.address or LOOPBACK]
    if len(hosts) * size != job.world_size:
        raise InputError(
            "--framework tensorflow has to list every node, each with as many ranks, and they are not known",
            remedy="name them with --hostfile",
        )
    workers = [_endpoint(host, job.master.port + step) for host in hosts for step in range(size)]
    task = {"type": "worker", "index": job.node_rank * size + subject.rank.local_rank}
    return {"TF_CONFIG": json.dumps({"cluster": {"worker": workers}, "task": task})}


def lightning(subject: Subject) -> Values:
    """It saves and requeues only if it takes itself for a task of Slurm, and not for a rank of torchrun."""
    if subject.options.program.framework != "lightning":
        return {}
    inherited, job = subject.inherited, subject.job
    if "SLURM_JOB_ID" not in inherited or inherited.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return {}
    numbers = {
        "SLURM_PROCID": subject.rank.rank,
        "SLURM_LOCALID": subject.rank.env["LOCAL_RANK"],
        "SLURM_NODEID": job.node_rank,
        "SLURM_NTASKS": job.world_size,
        "SLURM_NTASKS_PER_NODE": len(job.ranks),
    }
    return {"TORCHELASTIC_RUN_ID": None, **numbers}


def _as_open_mpi(subject: Subject) -> dict[str, str]:
    return {
        "OMPI_COMM_WORLD_RANK": str(subject.rank.rank),
        "OMPI_COMM_WORLD_SIZE": str(subject.job.world_size),
        "OMPI_COMM_WORLD_LOCAL_RANK": subject.rank.env["LOCAL_RANK"],
        "OMPI_COMM_WORLD_LOCAL_SIZE": str(len(subject.job.ranks)),
    }


def _master(subject: Subject) -> str:
    master = subject.job.master
    if not (master.address or master.mpi_size):
        raise InputError("--framework jax needs the host of rank 0", remedy="give --master-addr")
    return master.address or ""


def _endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
