"""The private Slurm cluster, and MPI on loopback."""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

from tests.support import needs
from tests.support.running import PATIENCE_S, ROOT, call, output, read, wait_for

SLURM_UP = ROOT / "tests/lab/slurm-up"
SLURM = [needs.namespaces, needs.programs("slurmctld", "slurmd", "srun", "munged", "ip")]
OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "MPI4PY_MPIABI": "openmpi"}
OPEN_MPI.update(OMPI_MCA_oob_tcp_if_include="lo", OMPI_MCA_btl_tcp_if_include="lo")
# MPI and torch listen on every address, so they get a network that has only loopback.
PRIVATE_NETWORK = (
    "unshare",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$@"',
    "-",
)
PLACE = ("sh", "-c", "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $(uname -n) $MASTER_ADDR")
A_TASK_A_NODE = ("srun", "-N2", "--ntasks-per-node=1")
ALL_REDUCE = """
    import os, sys
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    sys.stdout.write(f"{world.rank} {os.environ['RANK']} of {world.size} sum {world.allreduce(world.rank + 1)}\\n")
"""


def mpich():
    """Return the variables under which mpi4py's wheel finds Debian's MPICH, whose library has another name."""
    Path("lib").mkdir(exist_ok=True)
    if not os.path.lexists("lib/libmpi.so.12"):
        os.symlink(next(Path("/usr/lib").glob("*/libmpich.so.12")), "lib/libmpi.so.12")
    return {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": os.path.abspath("lib")}


@contextlib.contextmanager
def slurm_cluster():
    """Yield the variables with which Slurm's clients reach the cluster."""
    with tempfile.TemporaryDirectory(prefix="slurm.", dir="/tmp") as folder:
        output(call(SLURM_UP, folder))
        try:
            path = os.pathsep.join([f"{folder}/bin", os.path.dirname(sys.executable), os.environ["PATH"]])
            yield {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": path, "GLOO_SOCKET_IFNAME": "lo", **OPEN_MPI}
        finally:
            output(call(SLURM_UP, "stop", folder))


def queued(*arguments, **options):
    return output(call("sbatch", "--parsable", "--output=job.out", *arguments, **options)).strip()


def ended(job):
    """Return the job's state and exit code."""
    wait_for(lambda: not call("squeue", "--noheader", f"--jobs={job}").stdout, 2 * PATIENCE_S)
    return re.search(r"JobState=(\w+).*ExitCode=(\d+)", output(call("scontrol", "-o", "show", "job", job))).groups()


def logs():
    return "".join(read(path) for path in Path().rglob("slurm-*.out"))
