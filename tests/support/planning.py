"""Plan a launch for a machine and a task that are only described."""

from bindlaunch.options.declaration import as_given, options_of, read
from bindlaunch.options.launch import LaunchOptions
from bindlaunch.planning import plan as planning
from bindlaunch.planning.host import host_with
from bindlaunch.planning.observe import observe


def launch_on(topology, as_task, options):
    wanted = read(LaunchOptions, as_given(options, options_of(LaunchOptions)))
    return planning.plan(observe(wanted, ["true"], host_with(topology, wanted, "rank" if as_task else "node")))
