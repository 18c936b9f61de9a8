"""Any input gives a result or a clear refusal. `--hypothesis-profile long` looks harder."""

import contextlib
import gzip
import io
import json
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bindlaunch.ascend.hccn import parse_hccn_conf
from bindlaunch.ascend.reader import parse_table
from bindlaunch.ascend.writer import merged, table_text
from bindlaunch.cli.parser import split_with_click
from bindlaunch.cli.run import LAUNCH_OPTIONS, run_command
from bindlaunch.cli.words import split_if_plain
from bindlaunch.context.detect import detect
from bindlaunch.context.hostfile import parse_hostfile
from bindlaunch.context.hostlist import count_at, hosts
from bindlaunch.context.model import Process
from bindlaunch.context.platforms import find_pod
from bindlaunch.errors import BindlaunchError
from bindlaunch.idlist import format_ids, parse_ids, parse_mask
from bindlaunch.jobs.jobfile import read_job
from bindlaunch.jobs.sweep.arguments import arguments, shell_line
from bindlaunch.jobs.sweep.description import describe
from bindlaunch.jobs.yamlfile import YamlFile
from bindlaunch.notes import Notes
from bindlaunch.options.jobs import SLURM_OPTIONS, SWEEP_OPTIONS
from bindlaunch.planning.envfile import parse_env_file
from bindlaunch.policies.mapfile import CPU_ARRAYS, parse_map
from bindlaunch.report.machine import machine_matrix, machine_tree
from bindlaunch.report.picture import picture
from bindlaunch.topology.capture import capture
from bindlaunch.topology.hwloc import source_from_xml
from bindlaunch.topology.probe import open_source, probe
from bindlaunch.topology.processor import read_processor
from bindlaunch.topology.vendors import VISIBILITY_VARIABLES, npu_smi
from bindlaunch.userfile import decode
from tests.context.test_tasks import OPEN_MPI, STEP, TORCHRUN
from tests.support.damage import damaged, result_or_refusal, with_one_value_replaced
from tests.support.hwloc import XML
from tests.support.machines import Machine, atlas, four_gpus, gpu_uuid, npu_smi_info, plan_on
from tests.support.tables import table


def used(source, env=None):
    topology = probe(source, env or {})
    machine_tree(topology, read_processor(source))
    machine_matrix(topology)
    picture(topology, plan_on(topology, 2, ib="single"))


@given(st.sets(st.integers(0, 3000)))
def test_lists_and_masks_round_trip(ids):
    assert parse_ids(format_ids(ids)) == parse_mask(f"{sum(1 << number for number in ids):#x}") == ids


@pytest.mark.parametrize(
    ("parse", "samples"),
    [
        (parse_ids, ["0-3,8,16-31:2"]),
        (parse_mask, ["0x0000ffff,,0x1"]),
        (lambda text: next(hosts(text), None), ["rack[0-1]_n[01-04,07],login"]),
        (lambda text: count_at(text, 3), ["2(x3),1"]),
        (lambda text: parse_hccn_conf(text, "f"), ["address_0=10.0.0.1\nnetmask_0=255.0.0.0"]),
        (
            lambda text: Machine().plan(2, cpu=parse_map(text, "f", CPU_ARRAYS)),
            ["bind_cpu_cores=([0]=\"+0-1\" [1]='!2') # x\nbind_mem[1]=0"],
        ),
        (npu_smi.parse_info, [npu_smi_info([(0, "0 0", 1), (1, "0 1", None)], "Phy-ID")]),
        (npu_smi.parse_mapping, ["NPU ID  Chip ID  Chip Logic ID  Chip Name\n0  0  0  Ascend 910\n0  1  -  Mcu"]),
        (npu_smi.parse_affinities, ["NPU0  CPU Affinity\nNPU0  X  0-23"]),
        (lambda text: used(source_from_xml(text, "f")), [XML.format(version="2.0")]),
        (npu_smi.parse_processes, [npu_smi_info([(0, "0", 1)])]),
        (lambda text: parse_hostfile(text, "f"), ["a slots=2 max_slots=4 # x\nuser@b.c:2\nb.c"]),
        (lambda text: parse_env_file(text, "f", {}, Notes()), ["export A='b c'\nD = \"$A\\n\" # f\nG=${H:-$A}"]),
        (lambda text: find_pod({"SM_HOSTS": text, "SM_CURRENT_HOST": "b"}), ['["a", "b"]']),
        (
            lambda text: find_pod({"CLUSTER_SPEC": text}),
            ['{"cluster": {"workerpool0": ["a:1"], "other": ["b:2"]}, "task": {"type": "workerpool0", "index": 0}}'],
        ),
    ],
)
@given(data=st.data())
def test_text_formats(parse, samples, data):
    with result_or_refusal():
        parse(data.draw(damaged(*samples)))


@given(
    st.lists(
        st.sampled_from(
            [
                "--label",
                "--label=1",
                "--cpu",
                "--cpu=",
                "--cpu_list=1",
                "--log-dir",
                "--stage",
                "--",
                "-",
                "-m",
                "--x",
                "a",
                "",
            ]
        )
    )
)
def test_the_shortcut_past_click_reads_a_line_as_click_does(words):
    if plain := split_if_plain(run_command, words):
        given, rest = split_with_click(run_command, words, "run")
        assert plain == (given, list(rest))


@given(st.binary(max_size=20))
def test_any_bytes_are_text_or_are_refused(data):
    with contextlib.suppress(BindlaunchError):
        assert "\r" not in decode(data, "file")


@pytest.mark.parametrize("options", [LAUNCH_OPTIONS, SWEEP_OPTIONS, SLURM_OPTIONS])
@given(text=damaged("1h30m", "2-03:00:00", "nproc=unlimited", "[::1]:80", "0:1,1:2", "USR1@60", "a=(b+)", "64G", "1:4"))
def test_option_values(options, text):
    for option in options.values():
        with result_or_refusal():
            option.parse(text)


@given(st.sampled_from([STEP, OPEN_MPI, TORCHRUN]), st.data())
def test_launchers_variables(env, data):
    env = {**env, "SLURM_CPU_BIND_LIST": "0x1,0x2", "SLURM_JOB_CPUS_PER_NODE": "4(x2)"}
    name = data.draw(st.sampled_from(sorted(env)))
    with result_or_refusal():
        detect(Process({**env, name: data.draw(damaged(env[name]))}, frozenset([1])))


@given(
    st.sampled_from([four_gpus(), atlas(), Machine().kfd(1, 0, parts=2).kfd(2, 1)]),
    st.dictionaries(
        st.sampled_from(VISIBILITY_VARIABLES), damaged("0,2,1", gpu_uuid(1), "GPU-ab01", f"MIG-{gpu_uuid(0)}/1/0")
    ),
)
def test_visibility_variables(machine, env):
    topology = machine.probe(**env)
    assert len(set(topology.devices)) == len(topology.devices) and plan_on(topology, "auto").ranks


@given(
    st.sampled_from(
        [atlas(), Machine(slow=1).quota(2).granted("0-9").kfd(1, 0, parts=2).nvidia(2, 1, "a").nic("mlx5_0", 3, 0, "a")]
    ),
    st.data(),
)
def test_any_file_of_a_capture_may_be_damaged(machine, data):
    broken = Machine()
    broken.files, broken.links = dict(machine.files), machine.links
    first_of_each_name = {path.rpartition("/")[2]: path for path in sorted(machine.files, reverse=True)}
    for path in data.draw(st.lists(st.sampled_from(sorted(first_of_each_name.values())), max_size=3)):
        broken.files[path] = data.draw(damaged(str(machine.files[path]))).encode(errors="replace").decode()
    with result_or_refusal():
        used(broken.source())


ARCHIVE = gzip.decompress(capture(Machine(sockets=1, cores=1).nvidia(1, 0).source()))


@given(st.lists(st.tuples(st.integers(0, len(ARCHIVE) - 1), st.integers(0, 255)), max_size=4), st.booleans())
def test_archives(changes, is_packed):
    data = bytearray(gzip.compress(ARCHIVE, mtime=0) if is_packed else ARCHIVE)
    for at, byte in changes:
        data[at % len(data)] = byte
    Path("archive").write_bytes(data)
    with result_or_refusal():
        used(open_source("archive"))


@given(
    st.lists(
        st.tuples(
            *[st.lists(st.sampled_from(["sys", "devices", "..", ".", "a"]), min_size=1, max_size=4).map("/".join)] * 2
        )
    )
)
def test_links_in_archives(links):
    packed = io.BytesIO(ARCHIVE)
    with tarfile.open(fileobj=packed, mode="a") as archive:
        for name, target in links:
            member = tarfile.TarInfo(f"machine/{name}")
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    Path("archive").write_bytes(packed.getvalue())
    with result_or_refusal():
        used(open_source("archive"))


TABLES = [
    table(
        ("a", (0, 1)),
        ("b", (0,)),
        version="1.2",
        super_pod_list=[{"super_pod_id": "0", "server_list": [{"server_id": n} for n in "ab"]}],
    ),
    {
        "group_list": [
            {
                "device_count": "1",
                "instance_list": [{"server_id": "a", "pod_name": "p", "devices": [{"device_id": "0"}]}],
            }
        ]
    },
    {
        "version": "2.0",
        "rank_list": [{"rank_id": 0, "local_id": 0, "device_id": 0, "level_list": [{"net_instance_id": "a"}]}],
    },
]


@given(damaged(*map(json.dumps, TABLES)) | st.sampled_from(TABLES).flatmap(with_one_value_replaced).map(json.dumps))
def test_rank_tables(text):
    with result_or_refusal():
        found = parse_table(text, "f")
        assert parse_table(table_text(merged([found])), "g").size == found.size


GRID = """command: p --x {rank}
x-a: &a {k: [1, 2]}
hyperparameters:
  lr: {min: 1e-3, max: 1, log: true}
  n: {min: 1, max: 9, step: 2}
  b: [true, "s", [1, 2], ~]
default_parameters: {<<: *a, d: {cores}}
sweep: {search_type: random, trials: 3}
launch: {devices: [0, 1], label: true}
"""


@given(damaged(GRID), st.sampled_from(["space", "equals", "hydra"]))
def test_job_files(text, style):
    with result_or_refusal():
        trial = next(iter(describe(read_job(YamlFile(text, "f"), {}), {}, ()).trials()))
        assert "\n" not in shell_line(arguments(trial.parameters, style, "flag"))
