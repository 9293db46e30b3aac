import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

from tests.devices import simulated


@pytest.mark.skipif(bool(os.environ.get(simulated.SWITCH)), reason="this is that process")
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this PyTorch has no devices written in Python",
)
def test_on_a_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(Path(__file__).parent)]
    done = subprocess.run(command, env=os.environ | {simulated.SWITCH: "1"}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-8000:]


def test_the_device_is_as_strict_as_a_gpu(device):
    there = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
