"""Kubeflow describes a pod's place in the variables from which torchrun takes its options' defaults."""

from __future__ import annotations

from collections.abc import Mapping

OPTIONS = (
    "nnodes",
    "nproc_per_node",
    "node_rank",
    "master_addr",
    "master_port",
    "rdzv_endpoint",
    "rdzv_backend",
    "rdzv_id",
)


def pod_options(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name in OPTIONS if (value := env.get(f"PET_{name.upper()}"))}


def place_of_pod(env: Mapping[str, str]) -> dict[str, str]:
    """Return only what numbers the pod, and nothing if that is left to torchrun's rendezvous."""
    options = pod_options(env)
    if "node_rank" not in options or ":" in options.get("nnodes", ""):
        return {}
    return {name: value for name, value in options.items() if name != "nproc_per_node"}
