"""Time and peak memory of one piece of work, in a process of its own."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

# Does its set-up, such as loading a model, and returns the work to be timed.
Prepare = Callable[[], Callable[[], Any]]


@dataclass(frozen=True)
class Measurement:
    """``gigabytes`` is the peak of the whole process, libraries and model included.

    ``on_device`` is the peak of its tensors on a GPU, in gigabytes too.
    """

    seconds: float
    gigabytes: float
    on_device: float
    result: Any


def measure(prepare: Prepare) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_here, prepare).result()


def _here(prepare: Prepare) -> Measurement:
    work = prepare()
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    unit = 1 if sys.platform == "darwin" else 1024
    peak, torch = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit,
        sys.modules.get("torch"),
    )
    on_device = torch.cuda.max_memory_allocated() if torch and torch.cuda.is_initialized() else 0
    return Measurement(seconds, peak / 1e9, on_device / 1e9, result)
