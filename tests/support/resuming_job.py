"""DDP whose last rank is killed in the first attempt. It resumes, and then trains once more without a break."""

import os
import signal

import torch
import torch.distributed as dist


def train(checkpoint=None):
    torch.manual_seed(0)
    network, first = torch.nn.Linear(8, 1), 0
    if checkpoint and os.path.exists(checkpoint):
        first, weights = torch.load(checkpoint)
        network.load_state_dict(weights)
        print(f"resumed at step {first}")
    model = torch.nn.parallel.DistributedDataParallel(network)
    for step in range(first, 30):
        if checkpoint and (step, dist.get_rank()) == (10, 0):
            torch.save((step, network.state_dict()), checkpoint)
        if checkpoint and (first, step, dist.get_rank()) == (0, 15, dist.get_world_size() - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        torch.manual_seed(100 * step + dist.get_rank())
        inputs = torch.randn(16, 8)
        network.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        for parameter in network.parameters():
            parameter.data -= 0.05 * parameter.grad
    return network.weight.tolist()


dist.init_process_group("gloo")
print(f"final weights {train('state.pt')}")
print(f"undisturbed weights {train()}")
dist.barrier()
dist.destroy_process_group()
