"""The one training loop."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator, seeded_torch


def train(
    loss: Callable[[torch.Tensor], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    *,
    examples: int,
    epochs: int,
    batch_size: int,
    seed: int,
    progress: bool,
    description: str = "Training",
    anneal: bool = False,
    after_epoch: Callable[[int], None] | None = None,
    shuffle: Callable[[int], torch.Tensor] | None = None,
) -> list[float]:
    """Minimise ``loss(rows)`` over shuffled batches of row numbers; return each epoch's mean loss.

    Args:
        anneal: let the learning rate fall to zero along a cosine.
        after_epoch: called with the number of finished epochs.
        shuffle: gives an epoch's order. The caller then seeds that, and dropout, in its own way.
    """
    # Batches of nearly equal size, since batch norm fails on a last batch of one.
    batches = math.ceil(check_count("examples", examples) / check_count("batch_size", batch_size))
    steps = check_count("epochs", epochs) * batches
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps) if anneal else None
    shuffler = generator(seed, "training order")
    history = []
    with (
        seeded_torch(seed, "training noise", wait=True) if shuffle is None else nullcontext(),
        torch.enable_grad(),
        track(description, steps, enabled=progress) as advance,
    ):
        for epoch in range(1, epochs + 1):
            total = 0.0
            order = (
                shuffle(examples) if shuffle else torch.from_numpy(shuffler.permutation(examples))
            )
            for rows in order.tensor_split(batches):
                total += _step(loss(rows), optimizer, description)
                if schedule is not None:
                    schedule.step()
                advance(1)
            history.append(total / batches)
            if after_epoch is not None:
                after_epoch(epoch)
    return history


def _step(loss: torch.Tensor, optimizer: torch.optim.Optimizer, description: str) -> float:
    if not loss.isfinite():
        raise ConceptLensError(
            f"{description}: the loss became {loss.item()}. "
            "Check the data for NaN, or lower the learning rate."
        )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
