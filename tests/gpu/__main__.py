"""Try bindlaunch on this machine's NVIDIA GPU, and print a report that names neither the machine nor you."""

import argparse
import configparser
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.gpu.checks import CHECKS, Failed, Machine, NotRun

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "wheels"
LIMIT_S = 570
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
PRIVATE = (
    r"(?:GPU-|MIG-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|GPU-[0-9a-f-]+",  # UUIDs
    r"(?<![\w/])/[^\s'\",]+",  # paths
    r"\b[0-9]{1,3}(?:\.[0-9]{1,3}){3}\b|(?:[0-9a-f]{0,4}:){3,}[0-9a-f]{1,4}|\b[0-9]{12,}\b",  # addresses, serials
)


def anonymous(text):
    host = platform.node()
    names = filter(None, (host, host.partition(".")[0], os.environ.get("USER"), Path.home().name))
    return re.sub("|".join([*PRIVATE, *(rf"\b{re.escape(name)}\b" for name in names)]), "<...>", text)


def fetch(version):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    needed = setup["options"]["install_requires"].strip().splitlines()
    choice = ["--only-binary", ":all:", "--python-version", version]
    return subprocess.run([*PIP, "download", "--dest", WHEELS, *choice, *needed]).returncode


def environment(folder):
    """The checkout comes first on the path, then the carried wheels. Nothing is installed outside `folder`."""
    site = folder / "site"
    if wheels := sorted(WHEELS.glob("*.whl")):
        install = [*PIP, "install", "--no-index", "--no-deps", "--target", site, *wheels]
        if subprocess.run(install, env={**os.environ, "PIP_ROOT_USER_ACTION": "ignore"}).returncode:
            sys.exit(f"empty {WHEELS}, and fill it with --fetch {'.'.join(platform.python_version_tuple()[:2])}")
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), str(site), os.environ.get("PYTHONPATH")))),
        "PATH": os.pathsep.join((str(site / "bin"), os.environ.get("PATH", os.defpath))),
        "BINDLAUNCH_HISTORY": str(folder / "history"),
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def outcome(check, machine):
    try:
        if time.monotonic() > machine.deadline:
            raise Failed("the time was up")
        return "ok", check(machine)
    except NotRun as reason:
        return "not run", str(reason)
    except Exception as error:  # a surprise in one check must not cost the others
        return "FAILED", str(error) if isinstance(error, Failed) else repr(error)


def main():
    checks = {check.__name__.replace("_", "-"): check for check in CHECKS}
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--fetch", metavar="X.Y", help="only download the wheels for this Python, to carry them along")
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"run only these: {', '.join(checks)}")
    given = parser.parse_args()
    if unknown := set(given.names) - checks.keys():
        parser.error(f"there is no check {', '.join(sorted(unknown))}; choose from {', '.join(checks)}")
    if given.fetch:
        return fetch(given.fetch)
    began, states = time.monotonic(), []
    with tempfile.TemporaryDirectory(prefix="bindlaunch-gpu-") as folder:
        machine = Machine(environment(Path(folder)), began + LIMIT_S)
        version = re.search(r'__version__ = "(.*)"', (ROOT / "bindlaunch/__init__.py").read_text())[1]
        kernel, cpus = re.match(r"[0-9.]*", platform.release())[0], len(os.sched_getaffinity(0))
        print(f"bindlaunch {version}, Python {platform.python_version()}, Linux {kernel}, {cpus} CPUs, {os.uname()[4]}")
        for name in dict.fromkeys(["launch", *(given.names or checks)]):
            os.chdir(tempfile.mkdtemp(dir=folder))
            state, text = outcome(checks[name], machine)
            states.append(state)
            print(f"{name:14}{state:9}{anonymous(text)[:400]}", flush=True)
    where = "on a GPU" if machine.has_gpu else "on CPUs alone, which says nothing about a GPU"
    print(f"{states.count('ok')} of {len(states)} ok in {time.monotonic() - began:.0f} s, {where}")
    return int("FAILED" in states)


if __name__ == "__main__":
    sys.exit(main())
