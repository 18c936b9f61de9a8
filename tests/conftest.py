import compileall
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support import nodes
from tests.support.needs import EXCUSED
from tests.support.running import ROOT, Jobs
from tests.support.terminal import Terminal

# What a scheduler or a shell profile left in the environment must not decide a test.
INHERITED = (
    "SLURM", "PMI", "OMPI_", "PET_", "TORCHELASTIC", "MASTER_", "RANK", "LOCAL_", "WORLD_SIZE", "OMP_", "KMP_", "CUDA_",
    "ROCR_", "HIP_", "ASCEND_", "HCCL_", "NCCL_", "UCX_", "PYTHON_EXEC", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE",
    "BINDLAUNCH_KEY", "BINDLAUNCH_HISTORY", "KUBERNETES_",
)  # fmt: skip
# `pytest -m quick` runs these: the pure code, and the common cases of each command with real processes.
QUICK = (
    "ascend", "context/test_tasks", "control", "job/", "options", "planning", "policies", "report", "test_api",
    "test_masking", "cli/test_run", "inspect/test_history", "jobs/test_grid", "jobs/test_results", "join/test_random",
    "launch/test_binding", "launch/test_loop", "launch/test_random", "launch/test_restarts", "launch/test_stopping",
    "launch/warm/test_series", "topology/test_ascend", "topology/test_cpus", "topology/test_kfd",
)  # fmt: skip

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile("quick")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith(INHERITED)]:
        del os.environ[name]
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    # Started with & or nohup, we would hand these on ignored, and launchers rightly keep them so.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    compileall.compile_dir(ROOT / "bindlaunch", quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_quick = str(item.path.relative_to(ROOT / "tests")).startswith(QUICK)
        if is_quick and not item.get_closest_marker("long"):
            item.add_marker(pytest.mark.quick)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("BINDLAUNCH_NO_SKIPS") and EXCUSED not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"a skip is a failure here: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = tmp_path_factory.getbasetemp() / "homes" / tmp_path.name  # so that no test touches the user's journals or key
    monkeypatch.setenv("XDG_STATE_HOME", str(own / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(own / "config"))


@pytest.fixture
def jobs():
    """Starts launchers, and fails the test if any of their processes is left at its end."""
    with Jobs() as started:
        yield started


@pytest.fixture
def terminal(jobs):
    shell = Terminal(jobs)
    yield shell
    shell.close()


@pytest.fixture(scope="module")
def network():
    with nodes.network(4) as made:
        yield made


@pytest.fixture(scope="module")
def servers(network, tmp_path_factory):
    with nodes.ssh_servers(network, tmp_path_factory.mktemp("ssh")) as folder:
        yield folder
