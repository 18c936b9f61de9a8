"""Print what this rank really got, as the kernel tells it. It needs nothing but Python 3.6."""

import os
import sys


def kernel_says(name):
    try:
        with open("/proc/self/" + name) as file:
            return file.read()
    except OSError:
        return ""


cpus = kernel_says("status").partition("Cpus_allowed_list:")[2].split()[0]
policy = kernel_says("numa_maps").replace(" (many)", "-many").split()[1:2] or ["unknown"]
get = os.environ.get
sys.stdout.write(  # one write, so that the lines of different ranks stay apart
    f"rank {get('RANK')} of {get('WORLD_SIZE')} on {os.uname().nodename}: CPUs {cpus}, memory {policy[0]}, "
    f"device {get('DEVICE_ID')}, threads {get('OMP_NUM_THREADS', 'unset')}, adapter {get('UCX_NET_DEVICES', 'any')}\n"
)
