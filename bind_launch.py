"""`python -m bind_launch`: the command line of MLPerf's launcher of that name, carried out by bindlaunch."""

from __future__ import annotations

import os
import sys

VALUE_OPTIONS = (
    "--nnodes", "--node_rank", "--nproc_per_node", "--master_addr", "--master_port",
    "--nsockets_per_node", "--ncores_per_socket",
)  # fmt: skip
FLAGS = ("--no_hyperthreads", "--no_membind")
AS_THE_ORIGINAL = ("--run-path", "--local-rank-arg=underscore", "--threads=off")


def translated(arguments: list[str]) -> list[str]:
    """Return bindlaunch's arguments. The original's parser also took any unique start of an option's name."""
    words, place = list(arguments), 0
    while place < len(words) and words[place].startswith("--") and words[place] != "--":
        name, equals, value = words[place].partition("=")
        known = [option for option in (*VALUE_OPTIONS, *FLAGS) if option.startswith(name)]
        if len(known) == 1:
            words[place] = known[0] + equals + value
        has_value = place + 1 < len(words) and not equals and not words[place + 1].startswith("--")
        place += 2 if has_value and words[place] not in FLAGS else 1
    return ["run", *AS_THE_ORIGINAL, *words]


if __name__ == "__main__":
    if sys.path[0] == os.getcwd():  # the job's own files must not shadow what we import
        sys.path.append(sys.path.pop(0))

    from bindlaunch.cli.main import main

    main(translated(sys.argv[1:]))
