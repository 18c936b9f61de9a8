import pytest

from bindlaunch.context.detect import detect
from bindlaunch.context.hostlist import count_at, hosts
from bindlaunch.context.model import Ancestor, Process, derived_port
from bindlaunch.errors import InputError
from bindlaunch.idlist import parse_ids

BATCH = {
    "SLURM_JOB_ID": "7",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NTASKS": "5",
    "SLURM_NTASKS_PER_NODE": "4",
}
STEP = {
    **BATCH,
    "SLURM_STEP_ID": "2",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "n[08-09]",
}
STEP.update(SLURM_STEP_TASKS_PER_NODE="3,2", SLURM_NODEID="1", SLURM_PROCID="3", SLURM_LOCALID="1")
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "6", "LOCAL_RANK": "2", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}


def world(prefix):
    return {f"{prefix}_RANK": "6", f"{prefix}_SIZE": "8", f"{prefix}_LOCAL_RANK": "2", f"{prefix}_LOCAL_SIZE": "4"}


OPEN_MPI = {**world("OMPI_COMM_WORLD"), "OMPI_MCA_orte_launch": "1"}


def task(env, cpus="0-7", *ancestors):
    above = [
        Ancestor(100 + step, name, variables, parse_ids(mask)) for step, (name, variables, mask) in enumerate(ancestors)
    ]
    return detect(Process(env, parse_ids(cpus), 99, lambda: above))


@pytest.mark.parametrize(
    "env",
    [
        OPEN_MPI,
        TORCHRUN,
        world("MV2_COMM_WORLD"),
        world("JSM_NAMESPACE"),
        {"PMI_RANK": "6", "PMI_SIZE": "8", "MPI_LOCALRANKID": "2", "MPI_LOCALNRANKS": "4"},
        {"PALS_RANKID": "6", "PMI_SIZE": "8", "PALS_LOCAL_RANKID": "2", "PALS_LOCAL_SIZE": "4"},
        {"FLUX_TASK_RANK": "6", "FLUX_JOB_SIZE": "8", "FLUX_TASK_LOCAL_ID": "2", "FLUX_JOB_NNODES": "2"},
    ],
)
@pytest.mark.parametrize("outer", [{}, BATCH, STEP])
def test_each_launcher_gives_the_place_whatever_slurm_left_behind(env, outer):
    found = task({**outer, **env})
    assert (found.rank, found.size, found.local_rank, found.local_size, found.nnodes) == (6, 8, 2, 4, 2)


@pytest.mark.parametrize(
    "special", [{}, {"SLURM_STEP_ID": "-5"}, {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"}]
)
def test_a_batch_or_salloc_shell_is_no_step(special):
    assert task({**BATCH, **special}) is None


def test_the_local_size_of_an_uneven_step_is_its_layouts_and_not_the_request():
    found = task({**STEP, "PMI_RANK": "3"})
    assert (found.launcher, found.rank, found.local_size, found.node_rank, found.alone_on_its_node) == (
        "srun",
        3,
        2,
        1,
        False,
    )
    assert not task({**STEP, "SLURM_STEP_TASKS_PER_NODE": "4,1", "SLURM_LOCALID": "0"}).alone_on_its_node


def test_slurms_plugin_for_cray_is_slurm_even_where_no_parent_can_be_seen():
    pals = {"PALS_RANKID": "3", "PALS_LOCAL_RANKID": "1", "PMI_SIZE": "5", "PMI_LOCAL_SIZE": "2"}
    in_a_container = {**STEP, **pals, "SLURM_TASK_PID": "4711"}
    assert task({**in_a_container, "PALS_APID": "7.2"}).host_list == "n[08-09]"
    assert task({**in_a_container, "PALS_APID": "5f0c-4e1b"}).launcher == "PALS"


def test_the_innermost_launcher_wins_in_either_order():
    both = {**TORCHRUN, **OPEN_MPI}
    assert task(both, "0", ("mpirun", TORCHRUN, "0"), ("torchrun", {}, "0")).launcher == "mpirun"
    assert task(both, "0", ("torchrun", OPEN_MPI, "0"), ("mpirun", {}, "0")).launcher == "torchrun"
    assert task({**TORCHRUN, **STEP, "SLURM_TASK_PID": "99"}, "0", ("slurmstepd", {}, "0")).launcher == "srun"


def test_slurms_masks_give_the_steps_cpus_unless_the_user_narrowed_ours():
    env = {**STEP, "SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": "0x000F,0x0F00,0xF000"}
    assert task(env, "8-11").step_cpus == parse_ids("0-3,8-11")
    assert (task(env, "8").step_cpus, task(env, "8").pinned, task(env, "0-15").pinned) == (None, True, False)
    assert task({**env, "SLURM_CPU_BIND_TYPE": "map_cpu:", "SLURM_CPU_BIND_LIST": "3,5"}, "5").step_cpus == {3, 5}
    assert task({**env, "SLURM_CPU_BIND_TYPE": "mask_ldom:"}, "8-11").step_cpus is None


def test_mpiruns_daemon_has_the_steps_cpus_unless_the_user_narrowed_ours():
    pinned, daemon = {**OPEN_MPI, "OMPI_MCA_orte_bound_at_launch": "1"}, ("orted", {}, "0-15")
    assert task(pinned, "2", ("sh", pinned, "2"), daemon).step_cpus == parse_ids("0-15")
    assert task(pinned, "2", ("sh", pinned, "2-3"), daemon).step_cpus is None
    assert task({**pinned, "OMPI_COMMAND": "taskset"}, "2", daemon).step_cpus is None
    assert task(OPEN_MPI, "2", daemon).step_cpus is None
    assert task(pinned, "2", ("bash", {}, "0-15")).step_cpus is None


def test_a_step_far_smaller_than_its_allocation_names_the_option():
    assert (
        "--cpus-per-task=4"
        in task({**STEP, "SLURM_CPUS_PER_TASK": "4", "SLURM_CPUS_ON_NODE": "2"}, "0-1").warnings[0].remedy
    )
    assert not task({**STEP, "SLURM_CPUS_PER_TASK": "4"}, "0-7").warnings


@pytest.mark.parametrize("env", [{"LOCAL_RANK": "-1"}, {"LOCAL_RANK": "x"}, {**TORCHRUN, "LOCAL_RANK": "4"}])
def test_impossible_variables_are_refused(env):
    with pytest.raises(InputError, match="unset"):
        task(env)


def test_host_lists():
    assert list(hosts("gpu[08-10,7],login, r[0-1]_b[1-2]x")) == [
        "gpu08",
        "gpu09",
        "gpu10",
        "gpu7",
        "login",
        "r0_b1x",
        "r0_b2x",
        "r1_b1x",
        "r1_b2x",
    ]
    assert [count_at("2(x3),1", node) for node in range(4)] == [2, 2, 2, 1]


@pytest.mark.parametrize("text", ["n[1-", "n]", "n[3-1]", "n[a]", "n[]", "n[1-1000000000]", "[0-999][0-999][0-999]"])
def test_bad_or_endless_host_lists_are_refused(text):
    with pytest.raises(InputError):
        hosts(text)


def test_neighbouring_jobs_and_steps_get_different_ports():
    ports = {derived_port(f"{job}.{step}") for job in range(1000, 1010) for step in range(5)}
    assert len(ports) == 50 and all(1024 < port < 32768 for port in ports)


def test_a_scripts_copy_of_the_local_rank_does_not_hide_the_launcher():
    above = [("bash", STEP, "0"), ("slurmstepd", {}, "0")]
    assert task({**STEP, "LOCAL_RANK": "1", "WORLD_SIZE": "5"}, "0", *above).launcher == "srun"
    assert task({**STEP, "LOCAL_RANK": "7", "RANK": "15", "WORLD_SIZE": "16"}, "0", *above).rank == 15


def test_flux_does_not_guess_the_local_size_of_an_uneven_job():
    env = {"FLUX_TASK_RANK": "3", "FLUX_JOB_SIZE": "5", "FLUX_TASK_LOCAL_ID": "3", "FLUX_JOB_NNODES": "2"}
    assert task(env).local_size is None


def test_slurms_stale_counts_do_not_stop_an_inner_launcher():
    stale = {**STEP, "SLURM_STEP_TASKS_PER_NODE": "1"}
    assert task({**stale, **OPEN_MPI}).rank == 6
    with pytest.raises(InputError, match="no entry for node 1"):
        task(stale)
