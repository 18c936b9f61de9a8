"""Marks for tests that need more than Python. With BINDLAUNCH_NO_SKIPS set, as in CI, only an excused skip passes."""

import importlib.util
import os
import platform
import shutil
import subprocess
from functools import cache

import pytest

from tests.support.running import ROOT

EXCUSED = "(not part of the project)"
OUTSIDE = ROOT.parent / "shared"


def _installed(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def programs(*names):
    missing = [name for name in names if not _installed(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def module(name):
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs the Python package {name}")


@cache
def _may_unshare():
    command = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "true"]
    return bool(_installed("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


namespaces = pytest.mark.skipif(not _may_unshare(), reason="needs root, to make namespaces")
two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
numa_kernel = pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="needs a kernel with NUMA")
x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason=f"needs an x86-64 processor {EXCUSED}")
outside_files = pytest.mark.skipif(not (OUTSIDE / "machines").is_dir(), reason=f"needs public captures {EXCUSED}")
gpu = pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason=f"needs an NVIDIA GPU {EXCUSED}")
