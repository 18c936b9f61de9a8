"""What is seen of ranks that stand at given stacks."""

from bindlaunch.job.stacks import ProcessView, RankView

C10D = "torch/distributed/distributed_c10d.py"
PLACES = {
    "w": [f"all_reduce ({C10D}:3250)", "wrapper (torch/distributed/c10d_logger.py:83)", "step (train.py:9)"],
    "b": [f"barrier ({C10D}:5350)", "save (train.py:20)"],
    "k": ["_engine_run_backward (torch/autograd/graph.py:8)", "backward (torch/_tensor.py:6)", "step (train.py:8)"],
    "l": ["select (selectors.py:415)", "__next__ (torch/utils/data/dataloader.py:700)", "step (train.py:5)"],
    "i": ["log_loss (train.py:30)"],
    "x": ["augment (train.py:40)"],
    "y": ["augment (train.py:41)"],
    "m": ["log_loss (train.py:30) at .item()"],
    "t": ["step (train.py:6) at .to()"],
    "-": [],
}


def job(*histories):
    """A letter is a sample. A capital first letter stops the rank, a * lets it spin, and a digit is its status."""
    views = []
    for rank, history in enumerate(histories):
        view = RankView(rank, f"node{rank // 2}", 100 + rank)
        if history.isdigit():
            views.append(view._replace(status=int(history)))
        else:
            samples = [PLACES[letter] for letter in history.lower().rstrip("*")]
            state = "stopped" if history[0].isupper() else "running" if "*" in history else "sleeping"
            process = ProcessView(100 + rank, "python", state)
            views.append(view._replace(processes=[process._replace(threads=samples[:1])], samples=samples))
    return views
