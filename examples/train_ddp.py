"""Train a small network with DistributedDataParallel: NCCL where there are GPUs, gloo on CPUs.

With --checkpoint, SIGUSR1 makes it save at the next step, and a later run resumes from there.
"""

import argparse
import hashlib
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn


def say(text):
    sys.stdout.write(f"rank {dist.get_rank()}: {text}\n")
    sys.stdout.flush()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--checkpoint", help="the file to save to on SIGUSR1, and to resume from")
    parser.add_argument("--local_rank", "--local-rank", type=int, help="as bind_launch passes it; DEVICE_ID is used")
    return parser.parse_args()


def train(arguments, device, warnings):
    torch.manual_seed(0)
    teacher = torch.randn(16, 1).to(device)
    network = nn.Sequential(nn.Linear(16, arguments.width), nn.Tanh(), nn.Linear(arguments.width, 1)).to(device)
    first_step = 0
    if arguments.checkpoint and os.path.exists(arguments.checkpoint):
        saved = torch.load(arguments.checkpoint, map_location=device)
        network.load_state_dict(saved["weights"])
        first_step = saved["step"]
        say(f"resumed at step {first_step}")
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr)
    torch.manual_seed(1 + dist.get_rank())  # each rank sees other data
    losses, began = [], time.perf_counter()
    for step in range(first_step, max(arguments.steps, first_step + 1)):
        inputs = torch.randn(128, 16, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs @ teacher)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == first_step:
            say("training")
        if warnings and arguments.checkpoint:
            warnings.clear()
            if dist.get_rank() == 0:  # the weights are equal on all ranks
                torch.save({"weights": network.state_dict(), "step": step + 1}, arguments.checkpoint + ".tmp")
                os.replace(arguments.checkpoint + ".tmp", arguments.checkpoint)
            say(f"checkpoint at step {step + 1}")
    weights = torch.cat([parameter.detach().flatten().cpu() for parameter in network.parameters()])
    digest = hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()[:16]
    speed = len(losses) / (time.perf_counter() - began)
    say(
        f"world {dist.get_world_size()}, loss {losses[0]:.4f} -> {losses[-1]:.4f}, "
        f"weights {digest}, {speed:.1f} steps/s"
    )
    return {"loss": losses[-1], "steps_per_s": speed}


def main():
    arguments, warnings = parse_arguments(), []
    signal.signal(signal.SIGUSR1, lambda number, frame: warnings.append(number))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("DEVICE_ID", os.environ["LOCAL_RANK"])))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    metrics = train(arguments, device, warnings)
    if dist.get_rank() == 0 and "BINDLAUNCH_METRICS" in os.environ:  # a sweep collects this file
        with open(os.environ["BINDLAUNCH_METRICS"], "w") as file:
            json.dump(metrics, file)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
