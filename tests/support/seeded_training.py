"""Tiny trainings under a fixed seed. Each rank writes down its losses and what it sees of its libraries."""

import json
import os
import random
import sys

import numpy
import torch
import torch.distributed as dist


def draws():
    return [random.random(), numpy.random.rand(), torch.rand(1).item()]


def in_a_spawn(_, queue):
    queue.put([os.environ["RANK"], torch.get_num_threads(), torch.ones(3).sum().item()])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, _):
        return torch.randn(4)


def ddp():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for batch in torch.utils.data.DataLoader(Noisy(), batch_size=4, num_workers=1):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    dist.barrier()
    return losses  # and the process group is left for the exit to deal with, as many scripts do


def spawn():
    queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(in_a_spawn, (queue,))
    return queue.get()


def transformers():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2))
    samples = [{"input_ids": words, "labels": words} for words in torch.randint(32, (16, 8))]
    settings = {"use_cpu": True, "ddp_backend": "gloo", "max_steps": 3, "save_strategy": "no", "report_to": []}
    arguments = TrainingArguments("out", per_device_train_batch_size=2, logging_steps=1, **settings)
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    return [trainer.is_world_process_zero(), *(each["loss"] for each in trainer.state.log_history if "loss" in each)]


def lightning():
    import lightning
    from lightning.pytorch.utilities import rank_zero_only

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())

        def training_step(self, batch):
            losses.append((loss := self.layers(batch).square().mean()).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    losses = [rank_zero_only.rank]  # which it has read from RANK while it was imported
    lightning.seed_everything(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(Noisy(), batch_size=2))
    return losses


if __name__ == "__main__":
    with open("/proc/self/maps") as maps:
        own = {"is_warm": "bindlaunch-inherited" in maps.read(), "draws": draws()}
    seen = {
        "threads": [torch.get_num_threads(), torch.get_num_interop_threads(), torch.__config__.parallel_info()],
        "product": (numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0] + torch.ones(1 << 20).sum().item(),
        "results": [globals()[name]() for name in sys.argv[1:]],
        "cpus": sorted({cpu for each in os.listdir("/proc/self/task") for cpu in os.sched_getaffinity(int(each))}),
    }
    # A library holds the file, and nobody closes it.
    torch.unflushed = open(f"seen.{os.environ['RANK']}", "w")  # noqa: SIM115
    torch.unflushed.write(json.dumps([own, seen]))
