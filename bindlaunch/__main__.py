import os
import sys

if __name__ == "__main__":
    # `python -m` puts the job's folder first, where a file such as signal.py or yaml.py would shadow what we import.
    try:
        if sys.path[0] == os.getcwd():
            sys.path.append(sys.path.pop(0))
    except FileNotFoundError:  # the folder has been deleted, and Python has left it out
        pass

    from bindlaunch.cli.main import main

    main()
