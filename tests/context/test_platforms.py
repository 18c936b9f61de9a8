"""A pod, or a host of a hostfile, finds its place in the job with nothing more typed."""

import json
import os
from pathlib import Path

import pytest

from tests.support.running import lines, planned, refusal, run, write

MASTER = {"MASTER_ADDR": "m0", "MASTER_PORT": "23456"}
BY_RANK = {"RANK": "1", "WORLD_SIZE": "3", **MASTER}
POOLS = {"workerpool0": ["m0:2222"], "workerpool1": ["w0:2222", "w1:2222"], "workerpool2": ["ps:2222"]}
SPEC = json.dumps({"cluster": POOLS, "task": {"type": "workerpool1", "index": 0}})
TWO_TASKS = {"VC_TASK_INDEX": "0", "VC_WORKER_HOSTS": "j-worker-0.j,j-worker-1.j", "VC_MASTER_HOSTS": "m0"}
SECOND_OF_THREE = {
    "PAI-DLC": ({"DLC_JOB_ID": "dlc1", "NPROC_PER_NODE": "8", **BY_RANK}, "23456"),
    "Volcano's pytorch plugin": ({**BY_RANK, **TWO_TASKS}, "23456"),
    "Volcano, one task": ({"VK_TASK_INDEX": "1", "VC_WORKER_HOSTS": "m0,w1,w2", "VC_WORKER_NUM": "3"}, "29500"),
    "Volcano, two tasks": ({**TWO_TASKS, "HOSTNAME": "j-worker-0"}, "29500"),
    "Kubeflow": (
        {"PET_NNODES": "3", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "m0", **BY_RANK, "WORLD_SIZE": "6"},
        "23456",
    ),
    "Trainer": ({"PET_NNODES": "3", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "m0", "PET_MASTER_PORT": "7"}, "7"),
    "Azure ML": ({"AZUREML_RUN_ID": "r", "NODE_RANK": "1", "LOCAL_RANK": "0", **BY_RANK}, "23456"),
    "Azure ML without its mark": ({"NODE_RANK": "1", "LOCAL_RANK": "0", **BY_RANK}, "23456"),
    "SageMaker": ({"SM_HOSTS": '["m0","algo-2","algo-3"]', "SM_CURRENT_HOST": "algo-2"}, "29500"),
    "Vertex AI": ({"CLUSTER_SPEC": SPEC, "CLOUD_ML_JOB_ID": "1", **BY_RANK}, "23456"),
    "Vertex AI by its spec": ({"CLUSTER_SPEC": SPEC}, "2222"),
    "SkyPilot": ({"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NUM_NODES": "3", "SKYPILOT_NODE_IPS": "m0\nw1\nw2"}, "29500"),
    "LeaderWorkerSet": ({"LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "m0"}, "29500"),
    "ModelArts": ({"MA_NUM_HOSTS": "3", "VC_TASK_INDEX": "1", "VC_WORKER_HOSTS": "m0,w1,w2"}, "29500"),
    "ascend-operator": (
        {"MINDX_TASK_ID": "t", "LOCAL_RANK": "0,1", "LOCAL_WORLD_SIZE": "2", **BY_RANK, "WORLD_SIZE": "6"},
        "23456",
    ),
    "ascend-operator by its list": ({"LOCAL_RANK": "0,1", **BY_RANK, "WORLD_SIZE": "6"}, "23456"),
}


def place(*options, env=None, ranks=2):
    plan = planned("--vendor", "none", *(["--nproc-per-node", ranks] if ranks else []), *options, env=env)
    first = plan["ranks"][0]["env"]
    return [rank["rank"] for rank in plan["ranks"]], plan["world_size"], first["MASTER_ADDR"], first["MASTER_PORT"]


def said(*options, env):
    done = run("--vendor", "none", "--cpu", "off", "--nproc-per-node", 2, *options, "printenv", "WORLD_SIZE", env=env)
    return lines(done), done.stderr


@pytest.mark.parametrize("platform", SECOND_OF_THREE)
def test_a_pod_finds_its_place_unless_told_to_run_alone(platform):
    env, port = SECOND_OF_THREE[platform]
    assert place(env=env) == ([2, 3], 6, "m0", port)
    assert place("--standalone", env=env)[:3] == ([0, 1], 2, "127.0.0.1")


def test_only_sagemakers_training_hosts_are_nodes():
    def on(host, training):
        hosts = {"SM_HOSTS": '["data","b","a"]', "SM_TRAINING_ENV": json.dumps({"distribution_hosts": training})}
        return place(env={**hosts, "SM_CURRENT_HOST": host})[:3]

    assert on("b", ["a", "b"]) == ([2, 3], 4, "a")
    assert on("data", ["a", "b"]) == ([0, 1], 2, "127.0.0.1")
    assert on("b", []) == ([2, 3], 6, "data")


def test_what_is_typed_wins():
    assert place("--nnodes", 1, env=BY_RANK)[:2] == ([0, 1], 2)
    assert place("--node-rank", 2, "--master-addr", "other", env=BY_RANK)[:3] == ([4, 5], 6, "other")


def test_exec_in_a_pod_is_that_pods_one_rank():
    done = run("exec", "printenv", "RANK", "WORLD_SIZE", env=SECOND_OF_THREE["SkyPilot"][0])
    assert lines(done) == ["1", "3"]


def test_an_index_alone_joins_nothing_and_says_what_to_add():
    env = {"JOB_COMPLETION_INDEX": "1"}
    sizes, message = said(env=env)
    assert sizes == ["2", "2"] and "node 1" in message and "--nnodes" in message
    assert place("--nnodes", 3, "--master-addr", "m0", env=env)[:3] == ([2, 3], 6, "m0")


@pytest.mark.parametrize("master", [{}, {"MASTER_ADDR": "localhost"}])
def test_a_scripts_exports_for_one_node_still_run_there_and_are_named(master):
    sizes, message = said(env={"RANK": "0", "WORLD_SIZE": "2", **master})
    assert sizes == ["2", "2"] and "WORLD_SIZE=2" in message and "--nnodes 2" in message


def test_a_launch_within_some_launchers_rank_is_no_pod():
    assert said(env={**BY_RANK, "LOCAL_RANK": "1"}) == (["2", "2"], "")


@pytest.mark.parametrize(
    ("env", "way_out"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, "--master-addr"),
        ({**TWO_TASKS, "HOSTNAME": "renamed"}, "--node-rank"),
        ({"SM_HOSTS": "[algo-1"}, "--nnodes"),
        ({"CLUSTER_SPEC": "[]"}, "--nnodes"),
        ({"CLUSTER_SPEC": "{}"}, "'cluster' is missing"),
        ({"CLUSTER_SPEC": SPEC.replace("2222", "99999")}, "99999 is not a port"),
        ({**BY_RANK, "WORLD_SIZE": "1000001"}, "more than 1000000 nodes"),
        ({**BY_RANK, "RANK": "3"}, "node 3 of 3, but nodes count from 0"),
        ({"AZUREML_RUN_ID": "r", "NODE_RANK": "0", **BY_RANK}, "bindlaunch exec"),
        ({"PET_MAX_RESTARTS": "many"}, "PET_MAX_RESTARTS"),
    ],
)
def test_a_pod_that_cannot_tell_its_place_does_not_train_alone(env, way_out):
    assert way_out in refusal(run("--nproc-per-node", 2, "true", env=env))


def test_torchruns_other_options_are_read_from_its_variables():
    env = {"PET_MAX_RESTARTS": "3", "PET_ROLE": "trainer", "PET_MODULE": "1", "PET_NO_PYTHON": "0"}
    (rank,) = planned("train", env=env)["ranks"]
    assert [rank["env"]["TORCHELASTIC_MAX_RESTARTS"], rank["env"]["ROLE_NAME"]] == ["3", "trainer"]
    assert rank["argv"][-2:] == ["-m", "train"]
    typed = planned("--role", "", "--max-restarts", 0, env=env)["ranks"][0]["env"]
    assert [typed["TORCHELASTIC_MAX_RESTARTS"], typed["ROLE_NAME"]] == ["0", ""]


@pytest.mark.parametrize(
    "text",
    [
        "m0 slots=2\n{us} slots=2 # us\n\nw2 slots=2\n",
        "\ufeff# hosts\r\nm0\tslots = 2 max_slots=4\r\nuser@{us}.example.org slots=2\r\nw2 slots=2",
        "m0\nm0\n{us}\n{us}\nw2\nw2\n",
        "m0:2\n127.0.0.1:2\nw2:2\n",
    ],
)
def test_a_hostfile_gives_the_place_by_this_hosts_name(text):
    Path("hosts").write_bytes(text.format(us=os.uname().nodename.partition(".")[0]).encode())
    assert place("--hostfile", "hosts", ranks=None) == ([2, 3], 6, "m0", "29500")
    assert place("--hostfile", "hosts", "--nnodes", 2, ranks=1)[:2] == ([1], 2)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("a\nb\n", (), "is none of those in hosts (a, b)"),
        ("a\nlocalhost\n", ("--nnodes", 1), "is none of those in the first 1 of hosts (a)"),
        ("a\nb\n", ("--node-rank", 2), "--node-rank 2 is beyond hosts (a, b)"),
        ("a\nb slots=x\n", (), "hosts, line 2"),
        ("a slots=4096\na\n", (), "line 2: a has more than 4096 slots"),
        ("# none\n", (), "no host"),
    ],
)
def test_a_bad_hostfile(text, options, cause):
    write("hosts", text)
    assert cause in refusal(run("plan", "--hostfile", "hosts", *options))
