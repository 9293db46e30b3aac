"""The loops that a user would write: masks made on the device, at the best batch size."""

import time
from collections.abc import Callable

import torch

# From bitmasks, or rows of tokens, on the device to their float64 scores there.
Score = Callable[[torch.Tensor], torch.Tensor]

TARGET = 1


def log_odds(logits: torch.Tensor, target: int = TARGET) -> torch.Tensor:
    logits = logits.float().clone()
    own = logits[:, target].double()
    logits[:, target] = -torch.inf
    return own - logits.logsumexp(dim=1).double()


def best_size(score: Score, rows: torch.Tensor) -> int:
    """Each size is warmed and then timed. Float32 stays float32, as it does in conceptlens."""
    torch.backends.cudnn.allow_tf32 = False
    seconds: dict[int, float] = {}
    for size in (4, 8, 16, 32, 64, 128, 256, 512) if rows.is_cpu else (64, 256, 1024, 4096):
        batch = rows[torch.arange(size) % len(rows)]
        try:
            for _ in range(2):
                started = time.perf_counter()
                score(batch).cpu()
                seconds[size] = (time.perf_counter() - started) / size
        except torch.OutOfMemoryError:
            break
        if seconds[size] * size > 1:
            break
    return min(seconds, key=seconds.__getitem__)


def in_batches(score: Score, rows: torch.Tensor, size: int) -> torch.Tensor:
    return torch.cat([score(batch) for batch in rows.split(size)])
