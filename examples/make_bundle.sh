#!/bin/sh
# Copy a Python that has bindlaunch into one folder, which can be mounted read-only anywhere in a container:
#   sh make_bundle.sh .venv/bin/python /shared/bindlaunch
# For an old image, start from a Python built for old systems, such as conda's or uv's.
set -eu
python=$1
bundle=$2
mkdir "$bundle"
"$python" - "$bundle" <<'END'
import glob, os, shutil, sys, sysconfig
import bindlaunch, click, cpuinfo, dotenv, psutil, pynvml, rich, yaml

bundle, library = sys.argv[1], sysconfig.get_path("stdlib")
home = os.path.join(bundle, os.path.relpath(library, sys.base_prefix))
shutil.copytree(library, home, ignore=shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc"))
os.mkdir(f"{bundle}/bin")
shutil.copy(os.path.realpath(sys.executable), f"{bundle}/bin/python")
for shared in glob.glob(f"{sys.base_prefix}/lib/libpython3*.so*") + glob.glob(f"{sys.base_prefix}/lib/libffi.so*"):
    shutil.copy(shared, f"{bundle}/lib")
for package in (bindlaunch, click, cpuinfo, dotenv, psutil, rich, yaml):
    shutil.copytree(package.__path__[0], f"{home}/{package.__name__}")
shutil.copy(pynvml.__file__, home)
with open(f"{home}/sitecustomize.py", "w") as file:
    file.write("""# The loader has read the library path by now, and the ranks must get the image's.
import os, sys
os.environ.pop("LD_LIBRARY_PATH", None)
if outer := os.environ.pop("BUNDLE_OUTER_PATH", ""):
    os.environ["LD_LIBRARY_PATH"] = outer
sys.executable = os.path.join(os.path.dirname(os.path.dirname(sys.executable)), "python")
""")
END
cat > "$bundle/python" <<'END'
#!/bin/sh
# -I keeps the image's PYTHONPATH and PYTHONHOME away from us, and leaves them to the ranks, which run its Python.
here=$(dirname "$(readlink -f "$0")")
export BUNDLE_OUTER_PATH="$LD_LIBRARY_PATH" LD_LIBRARY_PATH="$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$here/bin/python" -I "$@"
END
cat > "$bundle/bindlaunch" <<'END'
#!/bin/sh
export PYTHON_EXEC="${PYTHON_EXEC:-python3}"
exec "$(dirname "$(readlink -f "$0")")/python" -m bindlaunch "$@"
END
chmod +x "$bundle/python" "$bundle/bindlaunch"
