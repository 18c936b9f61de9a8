"""The kinds of failure that we know: how each shows, whose fault it is, and what helps."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, Optional, Union

from bindlaunch.job.cause import Advice, Fault

ANY = "*"  # in `explains`: every failure that is not the program's fault


class Failure(NamedTuple):
    name: str
    pattern: str  # searched for in an error's message; empty if only a signal or evidence shows it
    fault: Union[Fault, Literal["victim"]]
    advice: Advice
    remedy: str
    source: str  # of the text
    is_logged: bool = False  # a library prints it outside any exception
    is_local: bool = False  # it is the node's fault if the ranks of one node alone have it
    may_be_victim: bool = False  # another rank's failure can bring it about
    xids: tuple[int, ...] = ()  # NVIDIA's numbers for it
    explains: tuple[str, ...] = ()  # as evidence, it is the reason for these


_DEVICE_ERRORS = ("device-error", "illegal-access", "peer-memory")
_HARDWARE = (ANY, *_DEVICE_ERRORS)
_WRITES = ("disk-full", "write-failed")
_WAITS = ("collective-timeout", "peer-gone", "peer-late", "ib-completion", "unresponsive")
_REPORT = "leave the node out, and tell its administrator"
_ELSEWHERE = "look for the rank that failed first or printed no error, and then at the network"
_XID = "NVIDIA's Xid catalogue"

# The first row that matches counts, so hardware comes first and Python's own exceptions last.
# fmt: off
FAILURES = (
    # Hardware
    Failure("device-lost", r"fallen off the bus|GPU is lost",
            "node", "swap", f"{_REPORT}: it needs a reboot", _XID, is_logged=True, xids=(79,), explains=_HARDWARE),
    Failure("ecc", r"uncorrectable ECC error",
            "node", "swap", f"{_REPORT}: a GPU's memory is faulty", f"CUDA; {_XID}",
            is_logged=True, xids=(48,), explains=_HARDWARE),
    Failure("uncontained-memory-error", "",
            "node", "swap", f"{_REPORT}: a GPU needs a reset", _XID, xids=(64, 95, 140), explains=_HARDWARE),
    Failure("device-firmware", "",
            "node", "swap", f"{_REPORT}: a GPU needs a reset", _XID,
            xids=(62, 109, 110, 119, 120, 143, 158), explains=_HARDWARE),
    Failure("nvlink", r"uncorrectable NVLink error",
            "node", "swap", f"{_REPORT}: an NVLink is faulty", f"CUDA; {_XID}",
            is_logged=True, xids=(74, 145, 149), explains=_HARDWARE),
    Failure("contained-memory-error", "",
            "passing", "retry", "start again; the GPU has set the bad memory aside", _XID,
            xids=(94,), explains=_HARDWARE),
    Failure("ecc-count", "",
            "node", "swap", f"{_REPORT}: a GPU's memory is faulty", "NVML", explains=_DEVICE_ERRORS),
    Failure("fabric-manager", r"(Error 802|CUDA error): system not yet initialized",
            "node", "swap", "have nvidia-fabricmanager started on the node", "CUDA", is_logged=True),
    Failure("npu-memory", r"UCE ERROR|(?i:HBM MULTI.BIT ECC ERROR)|error code( is |: ?)50705[34]\b",
            "node", "swap", f"{_REPORT}: an NPU's memory is faulty", "torch_npu; CANN", is_logged=True),
    Failure("amd-ecc", r"(HW Exception|Memory access fault) by GPU node-.*\bECC\b",
            "node", "swap", f"{_REPORT}: a GPU's memory is faulty", "ROCR-Runtime", is_logged=True),
    Failure("ib-fatal-event", r"async fatal event",
            "node", "swap", f"{_REPORT}: a network adapter has failed", "NCCL", is_logged=True),
    Failure("port-down", "",
            "node", "swap", f"{_REPORT}: a cable, port or switch has failed", "sysfs", explains=_WAITS),
    Failure("node-failure", r"DUE TO NODE FAILURE",
            "node", "swap", "submit the job again; slurmctld's log names the node", "Slurm", is_logged=True),
    # Memory
    Failure("device-held", "",
            "node", "swap", "end that process, or use another device", "NVML",
            explains=("device-oom", "device-busy")),
    Failure("device-oom",
            r"(CUDA|HIP|XPU) out of memory|(CUDA|HIP) error: out of memory|CUBLAS_STATUS_ALLOC_FAILED"
            r"|Cuda failure (2 )?'out of memory'",
            "program", "once", "use a smaller batch, checkpoint activations, or shard the model", "PyTorch; CUDA"),
    Failure("npu-oom", r"NPU out of memory|\bEL0004\b|\b207001\b",
            "program", "once", "use a smaller batch, checkpoint activations, or shard the model", "torch_npu; CANN"),
    Failure("oom-kill", r"oom[_-]kill event",
            "program", "once", "ask for more memory, or use fewer loader workers", "Slurm; Linux",
            is_logged=True, explains=("killed", "loader-killed")),
    Failure("host-oom", r"DefaultCPUAllocator: (can't allocate|not enough) memory|^MemoryError|std::bad_alloc",
            "program", "once", "ask for more memory, or load less at once", "PyTorch; Python"),
    Failure("nccl-shm", r"failed to extend /dev/shm/nccl-|Error while creating shared memory segment \S*nccl-",
            "program", "stop", "enlarge /dev/shm, as with docker's --shm-size", "NCCL", is_logged=True),
    Failure("shm-full",
            r"Unexpected bus error|unable to allocate shared memory|unable to write to file </torch_"
            r"|is killed by signal: Bus error",
            "program", "stop", "enlarge /dev/shm, as with docker's --shm-size, or use fewer loader workers", "PyTorch",
            is_logged=True, explains=("bus-error", "loader-killed", "disk-full")),
    Failure("loader-killed", r"DataLoader worker \(pid.*\) (is killed by signal|exited unexpectedly)",
            "unknown", "once", "if memory ran out, use fewer loader workers; num_workers=0 shows a crash", "PyTorch"),
    # Files
    Failure("local-disk-full", "",
            "node", "swap", "free space on that node's disk, or write elsewhere", "statvfs", explains=_WRITES),
    Failure("disk-full", r"No space left on device|Disk quota exceeded",
            "program", "stop", "free space on the disk, or write elsewhere", "errno", explains=_WRITES),
    Failure("write-failed", r"PytorchStreamWriter failed|unexpected pos \d+ vs \d+|\d+ requested and \d+ written",
            "program", "once", "a write was cut short: see whether the disk or your quota is full",
            "PyTorch; NumPy"),
    Failure("torn-checkpoint", r"PytorchStreamReader failed",
            "program", "stop", "the checkpoint is damaged: move it away, and resume from the one before", "PyTorch",
            explains=("torn-checkpoint",)),
    Failure("open-files", r"Too many open files|received 0 items of ancdata",
            "program", "once", "raise `ulimit -n`, or use the sharing strategy file_system", "PyTorch; errno"),
    Failure("file-system", r"Stale file handle|Input/output error|Transport endpoint is not connected",
            "passing", "retry", "start again once the file system answers", "errno"),
    # The network's set-up
    Failure("memlock", r"ibv_(reg_mr|create_qp|create_cq)\w* failed",
            "program", "stop", "set `ulimit -l unlimited`, or give docker --ulimit memlock=-1", "NCCL", is_logged=True),
    Failure("gid-index", r"ibv_modify_qp failed.*Invalid argument",
            "program", "stop", "unset NCCL_IB_GID_INDEX, or take its value from show_gids", "NCCL", is_logged=True),
    Failure("no-interface", r"no socket interface found|Unable to find address for",
            "program", "stop", "name an interface of this node in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME",
            "NCCL; gloo", is_logged=True, is_local=True),
    Failure("port-in-use", r"server socket has failed to listen|Address already in use|EADDRINUSE",
            "passing", "retry", "use another port, or end the job that holds this one", "PyTorch; errno"),
    Failure("rank-table", r"\bEI0004\b",
            "program", "stop", "correct the rank table", "CANN", is_logged=True),
    Failure("npu-held", r"\bEJ0001\b",
            "passing", "retry", "end the NPU's last process, and wait 10 s", "CANN", is_logged=True),
    Failure("wrong-device", r"Duplicate GPU detected|invalid device ordinal",
            "program", "once", "start one rank for each device, and give it the device LOCAL_RANK", "NCCL; CUDA"),
    # Collectives that the program has got wrong
    Failure("unused-parameters", r"Expected to have finished reduction",
            "program", "stop", "use every parameter in the loss, or give DDP find_unused_parameters=True", "PyTorch"),
    Failure("collective-mismatch",
            r"Detected mismatch between collectives|\bEI0005\b|op\.preamble\.length <= op\.nbytes",
            "program", "stop", "make all ranks call the same collectives, in one order and with equal shapes",
            "PyTorch; CANN; gloo"),
    # Kernels
    Failure("device-assert", r"device-side assert triggered",
            "program", "once", "look for an index or a label out of range; CUDA_LAUNCH_BLOCKING=1 shows the line",
            "CUDA", is_logged=True),
    Failure("illegal-access", r"illegal memory access",
            "program", "once", "find the kernel with CUDA_LAUNCH_BLOCKING=1; if it is always one GPU, suspect that",
            f"CUDA; {_XID}", is_logged=True, xids=(13, 31), explains=("device-error",)),
    Failure("amd-access-fault", r"Memory access fault by GPU node-",
            "program", "once", "find the kernel with AMD_SERIALIZE_KERNEL=3", "ROCR-Runtime", is_logged=True),
    Failure("amd-hang", r"HW Exception by GPU node-",
            "unknown", "once", "if it is always one GPU, suspect that, and else a kernel", "ROCR-Runtime",
            is_logged=True),
    Failure("npu-core", r"\b5070[13]5\b|aicore exception|vector core exception",
            "unknown", "once", "find the operator with ASCEND_LAUNCH_BLOCKING=1; if it is always one NPU, suspect that",
            "torch_npu; CANN"),
    # Errors that a peer's failure can bring about
    Failure("peer-memory", r"Invalid access of peer GPU memory",
            "unknown", "retry", "look for a rank that died before it, and then at the NVLinks", "CUDA",
            is_logged=True, may_be_victim=True),
    Failure("ib-completion", r"Got completion (from peer|with error)",
            "passing", "retry", "if it recurs, check the link between the two hosts; at the start, check NCCL_IB_HCA",
            "NCCL", is_logged=True, may_be_victim=True),
    Failure("npu-link", r"reason=\[link error\]|error code( is |: ?)507056\b",
            "passing", "retry", "if it recurs, check the links with hccn_tool", "torch_npu; CANN",
            is_logged=True, may_be_victim=True),
    Failure("watchdog-stuck", r"watchdog got stuck",
            "unknown", "once", "look for a thread that holds the GIL, or a call that hangs in the driver", "PyTorch",
            is_logged=True, may_be_victim=True),
    # Victims
    Failure("collective-timeout",
            r"Watchdog caught collective operation timeout|gloo.*Timed out waiting|Application timeout caused pair"
            r"|(failed to pass|successfully reached|timed out in) monitoredBarrier"
            r"|\bEI0002\b|error code( is |: ?)507048\b|fftsplus (task )?timeout",
            "victim", "retry", _ELSEWHERE, "PyTorch; gloo; CANN", is_logged=True),
    Failure("peer-late",
            r"client socket has timed out|seconds waiting for clients|wait timeout after|Socket Timeout"
            r"|connectFullMesh failed|store->get\(.*\) got error|Timed out initializing process group|\bEI0006\b",
            "victim", "retry", "look for a rank that never reached init_process_group, and then at the address",
            "PyTorch; gloo; CANN", is_logged=True),
    Failure("peer-gone",
            r"Connection closed by (remote )?peer|remote process exited|ncclRemoteError|NCCL communicator was aborted"
            r"|gloo.*(Connection reset by peer|Broken pipe|Socket (unexpectedly )?closed)"
            r"|Call to recv from .* failed : (Connection reset|Broken pipe)|suspect remote error"
            r"|Horovod has been shut down"
            r"|DistNetworkError: (Failed to (recv|send)|Connection reset|Broken pipe)",
            "victim", "retry", _ELSEWHERE, "NCCL; gloo; PyTorch; CANN; Horovod", is_logged=True),
    Failure("worker-died",
            r"ChildFailedError|ProcessExitedException|EngineDeadError|WorkerProc initialization failed"
            r"|Engine core initialization failed|Worker failed with error",
            "victim", "retry", "look for the worker's own error, further up", "PyTorch; vLLM"),
    Failure("nccl-system", r"unhandled system error|ncclSystemError",
            "unknown", "retry", "NCCL_DEBUG=WARN shows the reason; in a container it is often a small /dev/shm", "NCCL",
            may_be_victim=True),
    # The scheduler
    Failure("preempted", r"DUE TO (PREEMPTION|JOB REQUEUE)",
            "passing", "retry", "resume from the last checkpoint", "Slurm", is_logged=True),
    Failure("time-limit", r"DUE TO TIME LIMIT",
            "passing", "retry", "ask for more time, or use `bindlaunch submit --continue`", "Slurm", is_logged=True),
    # The program
    Failure("device-busy", r"busy or unavailable",
            "passing", "retry", "end the process that holds the device", "CUDA"),
    Failure("device-error", r"(CUDA|HIP) error|CUBLAS_STATUS_|CUDNN_STATUS_|unhandled cuda error",
            "unknown", "retry", "find the kernel with CUDA_LAUNCH_BLOCKING=1; if it is always one GPU, suspect that",
            "PyTorch"),
    Failure("not-finite", r"(?i:\b(loss|grad\w*|norm)\b.{0,60}\bnan\b|\bnan\b.{0,60}\b(loss|grad))|non-finite",
            "program", "once", "lower the learning rate, or look at the batch", "PyTorch; Megatron-LM"),
    Failure("import", r"^(ModuleNotFound|Import|Syntax|Indentation|Tab)Error\b|: No module named ",
            "program", "once", "correct the code, or install what it imports", "Python", is_local=True),
    Failure("usage",
            r": error: (unrecognized arguments|the following arguments are required|argument \S+: )"
            r"|: can't open file .*\[Errno 2\]",
            "program", "stop", "correct the command line", "Python", is_local=True),
    Failure("missing-file", r"No such file or directory|Permission denied|^FileNotFoundError",
            "program", "once", "correct the path or its permissions, on every node", "errno", is_local=True),
    Failure("connection",
            r"^[\w.]*(Connection\w*Error|Timeout(Error)?|URLError|gaierror)\b|\b(429|50[0234]) (Client|Server) Error",
            "passing", "retry", "start again once the server answers", "Python; requests"),
    Failure("bug",
            r"^(Type|Key|Value|Index|Name|Attribute|Assertion|ZeroDivision|UnboundLocal|NotImplemented|Recursion)Error"
            r"|(shape|size) mismatch|shapes cannot be multiplied|must match the size of tensor"
            r"|Expected all tensors to be on the same device",
            "program", "once", "correct the program or its input", "Python; PyTorch"),
    # Endings without a message
    Failure("crash", r"Fatal Python error: (Segmentation|Illegal|Floating)|Caught signal (4|8|11) ",
            "unknown", "once", "suspect the line that PYTHONFAULTHANDLER=1 shows, or the node if it is always one",
            "Python; UCX", is_logged=True),
    Failure("bus-error", r"Fatal Python error: Bus error|Caught signal 7 ",
            "unknown", "once", "see whether /dev/shm is full, or a mapped file was cut short", "Python; UCX",
            is_logged=True),
    Failure("killed", "",
            "unknown", "retry", "not by bindlaunch, but by a user, the scheduler or a host short of memory", "Linux"),
    Failure("early-exit", "",
            "unknown", "retry", "give all ranks the same number of steps, and let them leave together", "its status"),
    Failure("unresponsive", "",
            "unknown", "retry", "with --hang-timeout, its stack is shown before the others give up", "its silence"),
    Failure("harmless-xid", "",
            "unknown", "retry", "look for another error; these follow one, or report a repair", _XID,
            xids=(43, 45, 63, 92)),
)
# fmt: on
BY_NAME = {row.name: row for row in FAILURES}
BY_XID = {xid: row for row in FAILURES for xid in row.xids}
LOGGED = tuple(row for row in FAILURES if row.is_logged)
# What is on the disks may explain these.
OF_FILES = {*_WRITES, "torn-checkpoint", "shm-full", "nccl-shm", "bus-error", "loader-killed"}
XID_LINE = r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]+)\): (\d{1,4})\b"


def failure_in(text: str, rows: Iterable[Failure] = FAILURES) -> Optional[Failure]:
    """Return the first row that a message matches."""
    xids = {int(number) for _, number in re.findall(XID_LINE, text)}
    for row in rows:
        if (row.explains and xids.intersection(row.xids)) or (row.pattern and re.search(row.pattern, text)):
            return row
    return None
