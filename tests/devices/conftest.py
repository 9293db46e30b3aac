"""These tests run on a GPU where there is one, and always on a simulated device.

Registering that device changes PyTorch for the whole process, so it gets a process of its own.
"""

import os

import pytest
import torch

from tests.devices import simulated

if os.environ.get(simulated.SWITCH):
    simulated.device()


@pytest.fixture
def device():
    if os.environ.get(simulated.SWITCH):
        return simulated.device()
    if not torch.cuda.is_available():
        pytest.skip("no GPU; test_on_a_simulated_device runs this instead")
    return torch.device("cuda")


@pytest.fixture
def counts(device):
    """The simulated device's copies and operations since the last ``clear``."""
    if device.type == "cuda":
        pytest.skip("only the simulated device counts")
    simulated.COUNTS.clear()
    return simulated.COUNTS
