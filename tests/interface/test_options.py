"""The command line of 0.1.0. Later releases may add options and choices, and take none away."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.machines import Machine, atlas
from tests.support.running import ROOT, output, refusal, run, write
from tests.support.tables import saved, table

MACHINE = "--topology capture.tar.gz --vendor nvidia"
PLACEMENT = f"""{MACHINE} --nproc-per-node 2 --devices 0,1 --devices-per-rank 1 --isolate-devices --cpu auto
    --no-hyperthreads --scope auto --share auto --cores-per-rank 1 --cpu-list 0-63 --mem node --ib single
    --ib-devices mlx5_0,mlx5_1:1 --threads 2 --binder native"""
TRIAL = f"""{PLACEMENT} --module -m --no-python --expand --local-rank-arg dash --grace 1 --shutdown-timeout 1
    --failure-grace 1 --on-failure stop --timeout 1h --hang-timeout 1h --signals-to-handle SIGTERM --ulimit core=0
    --label --no-membind --cluster selene"""
LAUNCH = f"""{TRIAL} --nnodes 1 --node-rank 0 --master-addr localhost --master-port 29500 --max-restarts 1 --detach
    --log-dir logs --local-ranks-filter 0 --stdin-rank 0 --rank-dir R{{rank}} --stage src --rank-table hccl.json
    --server-id a --rank-table-timeout 1m --hccn-conf hccn.conf --hccl-connect-timeout 120 --msrun
    --nsockets-per-node 2 --ncores-per-socket 4 --standalone --rdzv-endpoint localhost:0 --rdzv-backend c10d
    --rdzv-id 1 --role a --numa-binding node --virtual-local-rank --run-path --tee 3 -t 3 --redirects 3 -r 3
    --log-line-prefix-template a --duplicate-stdout-filters a --duplicate-stderr-filters a --rdzv-conf a=1
    --local-addr localhost --monitor-interval 1 --use-env --start-method spawn --logs-specs default
    --event-log-handler null"""
SWEEP = """--search-type grid --search grid --trials 1 --seed 1 --style space --booleans flag --dir d --parallel 1
    --trials-per-device 1 --retries 1 --retry-failed --max-failures 1 --metric a=(.) --metrics-file m --sort a"""
SLURM = """--nodes 1 -N 1 --gpus 1 --gres dcu:1 --cores 1 --memory 1G --time 1h --partition a -p a --account a -A a
    --job-name a -J a --modules a --container-image a --container-mounts a:b --launcher a --signal USR1@2m --mpi pmix
    --requeue --sbatch=--qos=high --trials-per-job 1 --max-running 1 --max-array-size 1"""
OPTIONS = {
    "run": f"{LAUNCH} --verbose -v",
    "exec": f"{LAUNCH} --verbose -v",
    "plan": f"{LAUNCH} --verbose -v --format json",
    "topo": f"{MACHINE} --format json",
    "capture": "--topology capture.tar.gz",
    "check": f"{MACHINE} --format json --interval 1",
    "survey": f"{PLACEMENT} --format json",
    "tune": f"{TRIAL} --repeat 1 --warmup 1 --metric (.) --higher-is-better --try=--no-membind --format json",
    "ranktable new": "--devices 0 --server-id a --host-ip 10.0.0.1 --hccn-conf a --topology a --output a -o a",
    "ranktable merge": "--output a -o a",
    "ranktable check": "--topology capture.tar.gz",
    "sweep": f"""{TRIAL} {SWEEP} --manifest a --part 0 --print --dry-run --results --format json --param-file a
        --init-cmd a --job-name a""",
    "submit": f"{LAUNCH} {SWEEP} {SLURM} --print --wait",
}

LIMITS = ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "rtprio", "stack")
# Choices that get on with each other share a line, since each line is a process.
LAUNCHES = [
    "--nproc-per-node auto --cpu auto --scope auto --share auto --mem preferred --ib off --threads auto",
    "--nproc-per-node gpu --cpu exclusive --scope node --share device --mem node --ib single --threads off",
    "--nproc-per-node numa --cpu exclusive,nosmt --scope socket --mem interleave --ib near --threads 3",
    "--nproc-per-node socket --cpu l3 --scope machine --share grant --mem off --format table",
    "--nproc-per-node cpu --vendor none --cpu-list 0-3 --format json",
    "--cpu node --binder native --on-failure stop --local-rank-arg dash --start-method spawn --format shell",
    "--cpu socket --binder numactl --on-failure stacks --local-rank-arg underscore --start-method fork --format svg",
    "--cpu off --binder taskset --on-failure wait --local-rank-arg=--local_rank --start-method forkserver",
    "--cpu map.sh --mem map.sh --nproc-per-node 2",
    "--cpu= --mem= --ib= --cluster= --local-ranks-filter= --rdzv-endpoint= --rdzv-conf=",
    "--cluster selene --ib single --numa-binding node --rdzv-backend static --nnodes 1:1",
    "--cluster circe --numa-binding socket --rdzv-backend c10d --rdzv-endpoint [::1]:29400",
    "--numa-binding exclusive --logs-specs default --event-log-handler null --tee 0:1,1:2 -r 0 --nproc-per-node 2",
    "--numa-binding core-complex --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,usr2,XCPU,SIGALRM",
    "--nsockets_per_node 2 --ncores_per_socket 64 --no_hyperthreads --no_membind --nproc_per_node 8 --use_env",
    "--grace 1.5 --failure-grace 500ms --timeout 1-01:30:00 --hang-timeout 1h30m --monitor-interval 5min",
    "--timeout 0 --hang-timeout 2d " + " ".join(f"--ulimit {name}=unlimited" for name in LIMITS),
]
OTHERS = [
    "topo --topology capture.tar.gz --format tree --vendor nvidia",
    "topo --topology capture.tar.gz --format matrix",
    "topo --topology capture.tar.gz --format svg",
    "sweep finished.yaml --print --search-type grid --style space --booleans flag",
    "sweep finished.yaml --print --search random --trials 2 --style equals --booleans value",
    "sweep finished.yaml --print --style hydra",
    "sweep finished.yaml --dry-run",
    "sweep finished.yaml --results --format table --sort=-loss",
    "sweep finished.yaml --results --format csv --sort loss",
    "sweep --param_file finished.yaml --init_cmd 'python t.py' --job_name a",
    "submit --print --time 1h --signal USR1@2m --gpus 4 --memory 64G true",
    "submit --print --time 2d --signal USR2 --gpus a100:4 --memory 512MiB true",
    "submit --print --time 1:30:00 --signal TERM@60 --gpus 0 --memory 0 --gres dcu:4 true",
    "submit --print --time 90m --signal SIGINT@1m --mpi pmix --nproc-per-node 2 --nodes 2 true",
    "tune --repeat 1 --warmup 0 --format table --try='--threads 1' --try='--threads 2' true",
    "--version",
    "--help",
]


@pytest.fixture(autouse=True)
def _among_stored_files(_in_an_empty_folder):
    shutil.copytree(ROOT / "tests/stored/0.1.0", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_knows_its_options_with_dashes_and_underscores(command):
    dashes = OPTIONS[command].split()
    underscores = [word[:2] + word[2:].replace("-", "_") if "=" not in word else word for word in dashes]
    assert "Usage" in output(run(*command.split(), *dashes, *underscores, "--help", "-h"))


def test_asking_for_help_does_not_excuse_an_unknown_option():
    """The test above would otherwise prove nothing."""
    assert "--no-such" in refusal(run("run", "--no-such", "--help"))


@pytest.mark.parametrize("line", LAUNCHES)
def test_the_choices_of_a_launch_are_taken(line):
    write("map.sh", 'bind_cpu_cores=([0]="48-51" [1]="60-63"); bind_mem=(3 3)')
    assert output(run("plan", "--topology", "capture.tar.gz", *shlex.split(line), "true"))


@pytest.mark.parametrize("line", OTHERS)
def test_the_choices_of_other_commands_are_taken(line):
    assert output(run(*shlex.split(line)))


@pytest.mark.parametrize("vendor", ["amd", "hygon", "ascend"])
def test_a_vendor_is_known_though_the_machine_has_none_of_its_devices(vendor):
    assert "no such device" in refusal(run("topo", "--topology", "capture.tar.gz", "--vendor", vendor))


def test_rank_tables_are_made_merged_and_checked():
    atlas().write("atlas")
    write("hccn.conf", "address_0=192.168.0.1\naddress_1=192.168.0.2\n")
    new = "--topology atlas --hccn-conf hccn.conf --devices 0-1 --server-id 10.0.0.1 -o a.json"
    output(run("ranktable", "new", *new.split()))
    output(run("ranktable", "merge", "a.json", saved(table(("10.0.0.2", [0, 1]))), "-o", "both.json"))
    assert "version 1.0, 2 servers, 4 ranks" in output(run("ranktable", "check", "both.json"))


def test_a_capture_is_written_to_the_file_named():
    Machine().write("machine")
    output(run("capture", "--topology", "machine", "new.tar.gz"))
    assert Path("new.tar.gz").read_bytes().startswith(b"\x1f\x8b")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("true", 0),
        ("--nproc-per-node 2 sh -c '[ $RANK = 1 ] && exit 7; exec sleep 60'", 7),
        ("exec sh -c 'exit 7'", 7),
        ("sh -c 'kill -KILL $$'", 137),
        ("--timeout 0.1 sleep 60", 124),
        ("--hang-timeout 0.1 --grace 0.1 sleep 60", 124),
        ("--cpu nowhere true", 125),
        ("--cores-per-rank 60000 true", 125),
        ("./trial.sh", 126),
        ("no-such-program", 127),
        ("sweep queued.yaml -- false", 1),
    ],
)
def test_the_exit_status(line, status):
    assert run(*shlex.split(line)).returncode == status
