"""Small libraries of our own making. Each notes the pid that imported it, which shows who did."""

from tests.support.running import lines, run, write

TWO = ("--nproc-per-node", 2)
# Prints those of the libraries that came from the parent.
REPORT = """
import os, sys
names = [name for name, module in sys.modules.items() if getattr(module, "PID", os.getpid()) != os.getpid()]
sys.stdout.write(" ".join(["warm:", *sorted(names)]) + "\\n")
"""


def install(name, text=""):
    write(f"site-packages/{name}.py", f"import os, sys\nPID = os.getpid()\n{text}\n")


def script(text, name="train.py"):
    write(name, f"{text}\n{REPORT}")
    return name


def warm(*arguments, **options):
    """Return the libraries that a rank had from the parent, and what the launcher said."""
    done = run("--warm", *arguments, **options)
    (names,) = {line for line in lines(done) if line.startswith("warm:")}
    return names.split()[1:], done.stderr
