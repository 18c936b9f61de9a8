"""One tiny training for each framework. Each worker prints `placed RANK of SIZE on CPUS`, and all must end alike."""

import os
import sys
import time


def show(rank, size, result):
    masks = {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}
    os.write(1, f"\nplaced {rank} of {size} on {sorted(frozenset().union(*masks))}: {float(result):.6f}\n".encode())


def samples():
    import torch

    torch.manual_seed(0)
    return [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(16)]


def model():
    import torch

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).pow(2).mean()}

    torch.manual_seed(0)
    return Model(4, 1)


def lightning(waits=False):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_epoch_end(self):
            if waits:  # Lightning saves within its signal handler, which hangs in the middle of a collective
                open(f"training.{self.global_rank}", "a").close()
                time.sleep(1000)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module = Module()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(samples(), batch_size=4))
    show(trainer.global_rank, trainer.world_size, module.model.weight.detach().sum())


def accelerate():
    import accelerate
    import torch

    accelerator, net = accelerate.Accelerator(cpu=True), model()
    loader = torch.utils.data.DataLoader(samples(), batch_size=4)
    wrapped, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1), loader)
    for batch in loader:
        accelerator.backward(wrapped(**batch)["loss"])
        optimizer.step()
    show(accelerator.process_index, accelerator.num_processes, net.weight.detach().sum())
    accelerator.end_training()


def transformers():
    import transformers

    settings = {"use_cpu": True, "ddp_backend": "gloo", "max_steps": 2, "save_strategy": "no", "report_to": []}
    arguments, net = transformers.TrainingArguments("out", per_device_train_batch_size=4, **settings), model()
    transformers.Trainer(net, arguments, train_dataset=samples()).train()
    show(arguments.process_index, arguments.world_size, net.weight.detach().sum())


def deepspeed(*_):
    import deepspeed
    import torch

    net = model()
    deepspeed.ops.__compatible_ops__.clear()  # or it spends minutes compiling its own collectives
    deepspeed.init_distributed("gloo")
    engine, _, loader, _ = deepspeed.initialize(
        model=net,
        optimizer=torch.optim.SGD(net.parameters(), lr=0.1),
        training_data=samples(),
        config={"train_micro_batch_size_per_gpu": 4},
    )
    for batch in loader:
        engine.backward(engine(**batch)["loss"])
        engine.step()
    show(engine.global_rank, engine.world_size, net.weight.detach().sum())


def jax():
    import jax
    from jax.experimental.multihost_utils import process_allgather

    jax.distributed.initialize()
    show(jax.process_index(), jax.process_count(), process_allgather(jax.numpy.array(jax.process_index() + 1)).sum())


if __name__ == "__main__":
    name, *arguments = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    globals()[name](*arguments)
