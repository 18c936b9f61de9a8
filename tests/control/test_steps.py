"""Steps, read from output of the forms that tqdm 4.70, Transformers 5, Lightning 2.6 and Megatron-LM print."""

import re

import pytest

from bindlaunch.launch.progress.output import OutputReader

LOSS = "\r   \r{'loss': '1.644', 'grad_norm': '9.464', 'learning_rate': '4.167e-05', 'epoch': '0.5'}\n"


def bar(steps, total, name="", unit="it", end="", more=""):
    """The first of the steps is the state that is drawn before any update."""
    start = f"\r{name}{': ' if name else ''}{'' if total == '?' else ' 50%'}|██▋  | "
    rates = ["?", *[" 6.84"] * len(steps)]
    return [f"{start}{step}/{total} [00:00<00:01, {rate}{unit}/s{more}]{end}" for step, rate in zip(steps, rates)]


def evaluation(steps=(0, 2, 30)):
    return ["\n", *bar(steps, 30, end="\x1b[A\n")]


def rich(epoch, batch):
    return f"\r\x1b[2KEpoch {epoch}/4  \x1b[35m━━\x1b[0m╺━━ {batch}/3 \x1b[2m0:00:00 • -:--:--\x1b[0m 0.00it/s"


def megatron(step):
    return f" [2026-01-01 10:00:00] iteration {step:8d}/{500:8d} | consumed samples: {step * 8:12d} |\n"


def steps(pieces, pattern=None):
    """A piece comes each second. Return the first step and its second, and the same of the last."""
    reader = OutputReader(pattern and re.compile(pattern), pytest.fail)
    for second, piece in enumerate(pieces):
        reader.read("rank 0", 1, piece.encode(), second)
    count = reader.count(len(pieces))
    return count and (*count.first, *count.last)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (bar([0, 1, 2, 2], 6), (1, 1, 2, 2)),
        (bar([40, 41, 42], 60), (41, 1, 42, 2)),
        ([*bar([0, 1, 3], 6), LOSS, *evaluation([0, 2, 9, 14, 20])], (1, 1, 3, 2)),
        ([*bar([0], 6), *evaluation(), *bar([0, 4, 5], 6)[1:]], (4, 5, 5, 6)),
        ([*bar([0, 2], 2, "Loading weights"), *bar([0, 9], 9, unit=" examples"), *bar([0, 1, 2], 6)], (1, 5, 2, 6)),
        ([*bar([0, 50], 50), *bar([0, 1, 2], 6)], (1, 3, 2, 4)),
        ([*bar([0, 1, 2, 6], 6, more=", loss=1.2"), *bar([0, 1, 2, 3, 4, 5], 30)], (1, 1, 6, 3)),
        ([*bar([0, 1], 2, "Sanity Checking DataLoader 0"), *bar([0, 1, 3], 3, "Epoch 0")], (1, 3, 3, 4)),
        (
            [*bar([0, 3], 3, "Epoch 1"), *bar([0, 3], 3, "Validation DataLoader 0"), *bar([0, 2], 3, "Epoch 2")],
            (6, 1, 8, 5),
        ),
        ([*bar([0, 2, 3], "?", "Training"), *bar([0, 1], 3, "Epoch 2")], (5, 1, 7, 4)),
        (bar([0, 1, 2], 9, "Epoch 2/10 val_acc 0.5"), (19, 1, 20, 2)),
        ([rich(0, 0), rich(0, 1), rich(1, 2), rich(1, 2)], (1, 1, 5, 2)),
        ([megatron(10), " validation loss at iteration 10 | lm loss value: 2 |\n", megatron(20)], (10, 0, 20, 2)),
        ([megatron(10)[:41], megatron(10)[41:]], (10, 1, 10, 1)),
    ],
)
def test_the_trainings_steps_are_found(pieces, expected):
    assert steps(pieces) == expected


@pytest.mark.parametrize(
    "pieces",
    [
        ["step 1\n", "step 2\n"],
        bar([0], 6),
        bar([0, 1, 2], 6, "Evaluating"),
        bar([0, 1, 2], 6, "model.safetensors", unit="MB"),
        [*bar([0, 1, 6], 6, "Training"), *bar([0, 4], 6, "Training")],
        [*bar([0, 1, 6], 6), *["a line of the training's own\n"] * 5],
        [*bar([0, 1], 6), *evaluation([0, 1, 2, 3, 4])],
        [*bar([0, 1, 3], 3, "Epoch 0"), *bar([0, 1], 4, "Epoch 1")],
        bar([0, 2, 3], "?", "Training"),
        [rich(1, 3)],
    ],
)
def test_what_may_not_be_the_trainings_step_is_unknown(pieces):
    assert steps(pieces) is None


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["step 0\n", "step 1\nstep 2\n", "step 2\n"], (0, 0, 2, 1)),
        (["step 1", "2\n", "step 1,300\n"], (12, 1, 1300, 2)),
        (["\rstep 7", "\rstep 8", *bar([0, 50], 60)], (7, 0, 8, 1)),
        (["step 9\n", "step 11\n", "step 10\n"], (9, 0, 11, 1)),
        (["step 8\n", "step 9\n", "step 0\n", "step 1\n"], None),
        (["step ,\n", f"step {'9' * 20}\n"], None),
    ],
)
def test_a_group_named_step_gives_the_steps(pieces, expected):
    assert steps(pieces, r"step (?P<step>[\d,]+)") == expected
