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
import bindlaunch, click, psutil, pynvml

bundle, library = sys.argv[1], sysconfig.get_path("stdlib")
home = os.path.join(bundle, os.path.relpath(library, sys.base_prefix))
shutil.copytree(library, home, ignore=shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc"))
os.mkdir(f"{bundle}/bin")
shutil.copy(os.path.realpath(sys.executable), f"{bundle}/bin/python")
for shared in glob.glob(f"{sys.base_prefix}/lib/libpython3*.so*") + glob.glob(f"{sys.base_prefix}/lib/libffi.so*"):
    shutil.copy(shared, f"{bundle}/lib")
for package in (bindlaunch, click, psutil):
    shutil.copytree(package.__path__[0], f"{home}/{package.__name__}")
shutil.copy(pynvml.__file__, home)
END
cat > "$bundle/bindlaunch" <<'END'
#!/bin/sh
# -I keeps the image's PYTHONPATH and PYTHONHOME away from us, and leaves them to the ranks, which run its Python.
here=$(dirname "$(readlink -f "$0")")
export PYTHON_EXEC="${PYTHON_EXEC:-python3}"
for library in "$here"/lib/libpython3*.so.*; do
    [ ! -e "$library" ] || export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$here/lib"
done
exec "$here/bin/python" -I -m bindlaunch "$@"
END
chmod +x "$bundle/bindlaunch"
