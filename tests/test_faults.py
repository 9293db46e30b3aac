"""Ctrl-C, a full disk and a kill leave earlier results whole, and the model as it was."""

import copy
import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch

with seeded_torch(0):
    X = torch.randn(128, 3, 8, 8)
    CONCEPTS = cl.Concepts(torch.randn(2, 4), layer="2")
LABELS = (X.mean(dim=(1, 2, 3)) > 0).long()


class Interruptible(nn.Module):
    """Stands for a press of Ctrl-C in the middle of a chosen pass."""

    def __init__(self):
        super().__init__()
        self.passes, self.stop = [], None

    def forward(self, x):
        self.passes.append(None)
        if len(self.passes) == self.stop:
            raise KeyboardInterrupt
        return x


def network():
    with seeded_torch(0):
        model = nn.Sequential(
            *(nn.Conv2d(3, 4, 3), nn.Sequential(Interruptible(), nn.BatchNorm2d(4)), nn.ReLU()),
            *(nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
        )
    with torch.no_grad():
        model[-1].bias[1] -= model.eval()(X).diff(dim=1).median()
    model[0].bias.requires_grad_(False)
    model[1][0].passes.clear()
    return model.train()


def state(model):
    modules = list(model.modules())
    return {
        "hooks": [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules],
        "modes": [m.training for m in modules],
        "gradients": [(p.requires_grad, p.grad) for p in model.parameters()],
        "weights": [each.tolist() for each in model.state_dict().values()],
        "switches": (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
        "random": torch.get_rng_state().tolist(),
        "threads": sum(each.name.startswith("ThreadPool") for each in threading.enumerate()),
    }


CALLS = {
    "explain": lambda m: cl.explain(m, X[0], players=cl.Patches(2), path="shared"),
    "explain_many": lambda m: cl.explain_many(m, X[:3], players=cl.Patches(2)),
    "study": lambda m: cl.study(m, X[:2], LABELS[:2], players=cl.Patches(2), draws=2),
    "tcav": lambda m: cl.tcav(m, X[:8], concepts={"a": X[:8] + 1}, random=X, shuffles=99),
    "completeness": lambda m: cl.completeness(m, X, concepts=CONCEPTS, training_steps=1),
    "integrated": lambda m: cl.integrated_sensitivity(m, X[:8], concepts=CONCEPTS),
    "concept_interactions": lambda m: cl.concept_interactions(m, X[0], concepts=CONCEPTS),
    "causal_effect": lambda m: cl.causal_effect(m, X, intervene=lambda x, on: x + on),
    "discover": lambda m: cl.discover(m, X[:8], layer="2", count=2),
    "dissect": lambda m: cl.dissect(m, X, training_steps=1),
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_in_any_pass_leaves_the_model_as_it_was(name):
    model = network()
    before, switch = state(model), model[1][0]
    CALLS[name](model)
    total = len(switch.passes)
    assert total > 0 and state(model) == before
    for stop in sorted({*range(1, min(total, 8) + 1), total // 2 + 1, total}):
        switch.passes.clear()
        switch.stop = stop
        with pytest.raises(KeyboardInterrupt) as caught:
            CALLS[name](model)
        # A notebook keeps the traceback, and with it every frame, so nothing may wait for that.
        assert caught.tb is not None and state(model) == before, stop


def test_a_batch_norm_that_insists_on_training_keeps_its_statistics():
    class Stubborn(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(True)

    model = nn.Sequential(Stubborn(3), nn.Flatten(), nn.Linear(192, 2))
    before = copy.deepcopy(model.state_dict())
    cl.explain(model, X[0], players=cl.Patches(2))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


MODEL = """
import os, signal

def build():
    def model(rows):
        if name := os.environ.get("SIGNAL"):
            os.kill(os.getpid(), signal.Signals[name])
        return rows.a * rows.b
    return model
"""
EXPLAIN = ["explain", "model.py:build", "--table", "rows.csv", "--out", "out", "--row"]


@pytest.fixture
def earlier(command, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n3,7\n")
    assert command(*EXPLAIN, 0).status == 0
    return contents(tmp_path / "out")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("full_at", [1, 2])
def test_a_full_disk_spares_both_earlier_files(command, earlier, tmp_path, monkeypatch, full_at):
    writes = itertools.count(1)

    def fsync(descriptor):
        if next(writes) >= full_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    run = command(*EXPLAIN, 1)
    assert run.status == 2 and "free space" in run.err
    assert contents(tmp_path / "out") == earlier


def test_a_second_run_replaces_both_files(command, earlier, tmp_path):
    assert command(*EXPLAIN, 1).status == 0
    later = contents(tmp_path / "out")
    assert later.keys() == earlier.keys() and all(later[k] != earlier[k] for k in later)


def test_ctrl_c_ends_a_command_quietly(command, earlier, tmp_path, monkeypatch):
    monkeypatch.setenv("SIGNAL", "SIGINT")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run = command(*EXPLAIN, 1)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert run.status == 130 and "Traceback" not in run.err
    assert contents(tmp_path / "out") == earlier


def test_a_kill_while_writing_spares_the_earlier_files(earlier, tmp_path):
    script = (
        "import os, sys; from conceptlens.cli import main; "
        "os.fsync = lambda _: os.kill(os.getpid(), 9); main(sys.argv[1:])"
    )
    run = subprocess.run([sys.executable, "-c", script, *EXPLAIN, "1"], cwd=tmp_path)
    assert run.returncode == -signal.SIGKILL
    assert {name: (tmp_path / "out" / name).read_bytes() for name in earlier} == earlier


@pytest.mark.parametrize("out", ["a-file/out", "a-file", "taken"])
@pytest.mark.parametrize(
    "arguments",
    [
        ["demo"],
        ["explain", "absent.py:build", "--text", "a"],
        ["tcav", "absent.py:build", "--inputs", "a", "--concept", "b"],
        ["discover", "absent.py:build", "--inputs", "a"],
        ["study", "absent.py:build", "--images", "a"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_an_unwritable_folder_is_refused_before_any_work(command, tmp_path, arguments, out):
    (tmp_path / "a-file").touch()
    (tmp_path / "taken" / "report.html").mkdir(parents=True)
    run = command(*arguments, "--out", out)
    assert run.status == 2 and "--out a writable folder" in run.err


def test_odd_bytes_in_and_out_spoil_nothing(tmp_path):
    (tmp_path / "model.py").write_text(
        "import os\n"
        "def build(): return lambda texts: [len(text) + 0 * os.write(1, b'!') for text in texts]"
    )
    arguments = ["explain", "model.py:build", "--json", "--text", "café good".encode()]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run = subprocess.run(
        [sys.executable, "-m", "conceptlens", *arguments],
        cwd=tmp_path,
        env=ascii_only,
        capture_output=True,
    )
    assert json.loads(run.stdout)["players"] == ["café", "good"] and b"!" in run.stderr


def test_an_error_of_the_file_system_gives_no_traceback(command):
    run = command("report", "x" * 300)
    assert run.status == 2 and "too long" in run.err


def test_a_label_column_must_be_in_the_table_or_its_reference(command, earlier, tmp_path):
    (tmp_path / "known.csv").write_text("a,b,label\n0,0,1\n2,2,0\n")
    arguments = [*EXPLAIN, 0, "--reference", "known.csv", "--label-column"]
    assert command(*arguments, "label").status == 0
    run = command(*arguments, "lable")
    assert run.status == 2 and "no column 'lable'" in run.err
