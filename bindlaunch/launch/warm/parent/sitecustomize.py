"""The hook. It loads this folder as a package, and takes itself out of Python's sight."""

import contextlib
import os
import sys


def _become_the_parent() -> None:
    folder = os.path.dirname(__file__)
    sys.path.remove(folder)
    del sys.modules[__name__], sys.path_importer_cache[folder]
    with contextlib.suppress(ImportError):
        __import__("sitecustomize")  # the installation's own
    early = {name.partition(".")[0] for name in sys.modules}
    package = sys.modules["_bindlaunch_warm"] = type(sys)("_bindlaunch_warm")
    package.__path__ = [folder]
    try:
        __import__("_bindlaunch_warm.startup").startup.main(early)
    except KeyboardInterrupt:  # it has waited for a new rank to unblock its signals
        os._exit(130)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # `site` would go on, and run the script


if __name__ == "sitecustomize":
    _become_the_parent()
    __import__("sitecustomize")  # `site` is to find the real one, or to hear that there is none
