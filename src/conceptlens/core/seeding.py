"""The one way to get random numbers. Global generators are left alone."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from conceptlens.core.errors import check_count

_SEEDED = threading.RLock()


def generator(seed: int, *purpose: object) -> np.random.Generator:
    """A generator that depends only on ``seed`` and ``purpose``.

    Each purpose has its own stream, so adding a random step never changes another's draws.
    """
    digest = hashlib.sha256("/".join(map(str, purpose)).encode()).digest()
    return np.random.default_rng([check_count("seed", seed, least=0), int.from_bytes(digest[:8])])


def random_state(seed: int, *purpose: object) -> int:
    """A seed for a library that takes no generator, such as scikit-learn."""
    return int(generator(seed, *purpose).integers(2**31))


@contextmanager
def seeded_torch(seed: int, *purpose: object, wait: bool = False) -> Iterator[None]:
    """Seed PyTorch's generators, of the CPU and of an accelerator in use, and restore them after.

    All threads share them, so one at a time may seed them.

    Args:
        wait: for the turn of a block that is sure to draw, as training is. Otherwise the block
            runs unseeded beside another thread's, so that reading examples never waits.
    """
    import torch

    with ExitStack() as stack:
        if _SEEDED.acquire(blocking=wait):
            stack.callback(_SEEDED.release)
            value = int(generator(seed, *purpose).integers(2**63))
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(value)
            for kind, index in _accelerators():
                backend = torch.get_device_module(kind)
                stack.callback(backend.set_rng_state, backend.get_rng_state(index), index)
                seeded = torch.Generator(torch.device(kind, index)).manual_seed(value)
                backend.set_rng_state(seeded.get_state(), index)
        yield


def _accelerators() -> list[tuple[str, int]]:
    """The devices whose generators can be read without starting a driver."""
    import torch

    started = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_initialized()]
    if torch.backends.mps.is_available():
        started.append("mps")
    return [
        (kind, index) for kind in started for index in range(getattr(torch, kind).device_count())
    ]
