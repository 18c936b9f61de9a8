"""The ranks of the GPU set: `job.py NAME`. Without a GPU, each does the nearest thing on CPUs."""

import json
import os
import sys
import time

import torch


def device():
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else "cpu"


def answer(**facts):
    print("answer", json.dumps(facts), flush=True)


def identify():
    """Older releases of PyTorch do not give the PCI address."""
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    answer(
        torch=torch.__version__,
        cuda=torch.version.cuda,
        uuids=[f"GPU-{gpu.uuid}" for gpu in gpus],
        addresses=[
            f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
            for gpu in gpus
            if hasattr(gpu, "pci_bus_id")
        ],
        planned=os.environ.get("BINDLAUNCH_DEVICES", "").split(","),
    )


def train():
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64).to(device())
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        optimizer.zero_grad()
        loss = model(torch.randn(32, 64, device=device())).square().mean()
        loss.backward()
        optimizer.step()
    with open("/proc/self/stat") as stat:
        flags = int(stat.read().rpartition(") ")[2].split()[6])
    answer(loss=loss.item().hex(), device=loss.device.type, is_fork=bool(flags & 0x40))


def worker(index):
    if torch.cuda.is_available():
        torch.cuda.set_device(index)
    torch.ones(1, device=device()).item()
    masks = {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}
    answer(cpus=sorted(frozenset().union(*masks)), is_placed="BINDLAUNCH_CPUS" in os.environ)


def spawn():
    torch.multiprocessing.spawn(worker, nprocs=1)


class Costly(torch.utils.data.Dataset):
    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        return torch.full((64,), float(sum(range(40_000 * (1 + index % 5))) % 7))


def host_bound(steps="300"):
    """Many small kernels, beside more loaders than the rank has CPUs."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(40))).to(device())
    cpus = len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(Costly(), batch_size=cpus, num_workers=2 * cpus)
    for step, batch in zip(range(-20, int(steps)), loader):
        if step == 0:
            began = time.perf_counter()
            open("ready", "w").close()
        loss = layers(batch.to(device())).sum()
        loss.backward()
    loss.item()
    print(f"step {(time.perf_counter() - began) / int(steps) * 1000:.3f} ms")


def collectives():
    """The job then hangs. NCCL dumps when it is asked through its pipe; gloo has none, so the rank dumps by itself."""
    import torch.distributed as dist

    is_nccl = torch.cuda.is_available()
    dist.init_process_group("nccl" if is_nccl else "gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
    total = torch.ones(4, device=device())
    for _ in range(3):
        dist.all_reduce(total)
    total, pipe = total.sum().item(), os.environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
    if not is_nccl:
        with open(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + "0", "wb") as dump:
            dump.write(torch._C._distributed_c10d._dump_fr_trace())
    time.sleep(1)
    answer(total=total, has_pipe=bool(pipe) and os.path.exists(f"{pipe}0.pipe"))
    time.sleep(600)


def index_out_of_range():
    torch.nn.Embedding(4, 4).to(device())(torch.tensor([9], device=device())).sum().item()


def too_much_memory():
    torch.empty(1 << 48, dtype=torch.uint8, device=device())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
