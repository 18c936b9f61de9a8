"""The command on machines and in shells that are not as tidy as a developer's."""

import os
import sys
import sysconfig

import pytest

from bindlaunch.cli.registry import COMMANDS
from tests.support import needs
from tests.support.running import BINDLAUNCH, ROOT, call, lines, output, run, write

TOUR = """
    bindlaunch() { "$PYTHON" -m bindlaunch "$@"; }
    bindlaunch --nproc-per-node 2 --label echo "$WORD" | sort
    bindlaunch exec --rank-table 表.json -- echo "$WORD"
    bindlaunch plan --format shell echo "$WORD" | sh | cat
    bindlaunch sweep 表.yaml --print echo
    bindlaunch topo --format svg > /dev/null
    bindlaunch submit --print echo "$WORD" > /dev/null
"""
TOURED = "[0] 训练\n[1] 训练\n训练\n训练\necho --name '训练'\n"


def tour(*prefix, env=None, python=sys.executable):
    write(
        "表.json",
        '{"version": "1.0", "server_list": [{"server_id": "甲", "device": [{"device_id": "0", "rank_id": "0"}]}]}',
    )
    write("表.yaml", "default_parameters: {name: 训练}")
    script = TOUR.replace("bindlaunch plan", "bindlaunch plan --mem off").replace("exec ", "exec --vendor none ")
    done = call(*prefix, "sh", "-ec", script, env={"PYTHON": python, "WORD": "训练", **(env or {})})
    assert output(done) == TOURED and "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize("env", [{"LC_ALL": "C"}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}])
def test_in_the_c_locale(env):
    tour(env=env)


@needs.programs("localedef")
def test_in_a_chinese_locale():
    if call("localedef", "-i", "zh_CN", "-f", "UTF-8", "./zh_CN.UTF-8").returncode:
        pytest.skip("needs the sources of the locales")
    tour(env={"LOCPATH": os.getcwd(), "LC_ALL": "zh_CN.UTF-8"})


def test_the_ranks_locale_is_left_alone():
    assert (
        output(
            call("env", "-u", "LC_ALL", "-u", "LC_CTYPE", "LANG=C", *BINDLAUNCH, "sh", "-c", "echo ${LC_CTYPE-unset}")
        )
        == "unset\n"
    )


def test_with_no_home_and_no_tmpdir():
    tour("env", "-u", "HOME", "TMPDIR=/nowhere")


@needs.namespaces
def test_as_a_user_who_is_not_root_with_a_read_only_home():
    # Python, the project and this folder may lie below root's own folders, so they are mounted for others.
    places = {
        sys.base_prefix: "python",
        sysconfig.get_path("purelib"): "packages",
        str(ROOT): "project",
        os.getcwd(): "home",
    }
    mounts = "".join(f"mkdir /mnt/{name}; mount --bind -o ro '{path}' /mnt/{name}; " for path, name in places.items())
    os.chmod(".", 0o755)
    enter = (
        f'mount -t tmpfs none /mnt; {mounts} cd /mnt/home; exec setpriv --reuid 54321 --regid 54321 --clear-groups "$@"'
    )
    env = {
        "HOME": "/mnt/home",
        "PYTHONPATH": "/mnt/project:/mnt/packages",
        "LD_LIBRARY_PATH": "/mnt/python/lib",
        "PATH": "/usr/bin:/bin",
    }
    python = "/mnt/python/" + os.path.relpath(os.path.realpath(sys.executable), os.path.realpath(sys.base_prefix))
    tour("unshare", "--mount", "sh", "-ec", enter, "-", env=env, python=python)


@needs.namespaces
@pytest.mark.parametrize("folders", ["/sys", "/sys /proc"])
def test_without_sys_or_proc(folders):
    hide = f'for folder in {folders}; do mount -t tmpfs none $folder; done; exec "$@"'
    assert "/sys cannot be read" in tour("unshare", "--mount", "sh", "-ec", hide, "-").stderr
    done = call("unshare", "--mount", "sh", "-ec", hide, "-", *BINDLAUNCH, "capture", "node.tar.gz")
    assert done.returncode == 125 and "nothing to capture" in done.stderr


def imported_by(*arguments):
    imported = [
        line.rpartition("|")[2].strip()
        for line in call(sys.executable, "-X", "importtime", *arguments).stderr.splitlines()
        if "|" in line
    ]
    return set(imported)


@pytest.mark.parametrize("command", ["run", "exec"])
def test_a_plain_launch_imports_no_library(command):
    imported = imported_by("-m", "bindlaunch", command, "--vendor", "none", "true")
    assert "bindlaunch.policies.planner" in imported
    libraries = {"click", "cpuinfo", "mpi4py", "psutil", "pynvml", "rich", "torch", "yaml", "zmq"}
    assert not libraries & imported


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_fits_two_screens_and_has_examples(command):
    text = output(run(*command, "--help")).splitlines()
    assert "Examples:" in text and len(text) <= 80 and max(map(len, text)) <= 100


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("su", ["submit", "survey"]),
        ("--nproc", ["--nproc-per-node"]),
        ("--label --cpu e", ["exclusive"]),
        ("plan --format s", ["shell", "svg"]),
        ("sweep --retr", ["--retries", "--retry-failed"]),
        ("ranktable m", ["merge"]),
    ],
)
def test_completion_in_bash(typed, expected):
    script = f"""
        eval "$(_BINDLAUNCH_COMPLETE=bash_source bindlaunch)"
        COMP_WORDS=(bindlaunch {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _bindlaunch_completion bindlaunch; printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    assert lines(call("bash", "-c", script)) == expected
