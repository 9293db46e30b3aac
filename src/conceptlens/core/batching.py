"""The one batching loop."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.progress import track

_T = TypeVar("_T")
# As CUDA and its libraries, MPS, and the CPU's allocators on each system put it.
_NO_MEMORY = (
    "out ?of ?memory|alloc_failed|invalid buffer size|can't allocate memory|not enough memory"
    "|bad.alloc"
)


def in_batches(total: int, size: int, work: Callable[[slice], _T]) -> Iterator[_T]:
    """Yield ``work(rows)`` over ``range(total)``, halving ``size`` whenever memory runs out."""
    start = 0
    while start < total:
        rows = slice(start, min(start + size, total))
        try:
            done = work(rows)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            size = (rows.stop - rows.start) // 2
            if size == 0:
                raise ConceptLensError(
                    "Memory ran out on a batch of one example. "
                    "Use a smaller input or a device with more memory."
                ) from error
            continue
        start = rows.stop
        yield done


def map_batches(
    title: str, total: int, size: int, work: Callable[[slice], _T], *, progress: bool
) -> list[_T]:
    """All that ``in_batches`` yields, with progress shown under ``title``."""
    found = []
    with track(title, total, enabled=progress) as advance:
        for count, done in in_batches(total, size, lambda at: (at.stop - at.start, work(at))):
            found.append(done)
            advance(count)
    return found


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a class for this on CUDA only, matched by name; elsewhere, a message."""
    said = f"{type(error).__name__} {error}"
    return isinstance(error, MemoryError) or bool(re.search(_NO_MEMORY, said, re.IGNORECASE))
