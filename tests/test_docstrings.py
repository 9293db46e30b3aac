"""Every public function has an example in its docstring, and the example prints what it says."""

import doctest
import inspect

import numpy as np
import pandas as pd
import pytest
import torch

import conceptlens as cl
from tests.public import public_objects

# docs/api.md tells the reader that the examples assume these.
IMPORTS = {"cl": cl, "np": np, "pd": pd, "torch": torch, "nn": torch.nn}
DOWNLOADS = {"concepts_from_words": "hf:google/siglip-base-patch16-224"}
DOCUMENTED = {
    name: each
    for name, each in public_objects().items()
    if inspect.isfunction(each) or ">>>" in (each.__doc__ or "")
}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_example_runs(name, tmp_path, monkeypatch, hub):
    if name in DOWNLOADS:
        hub(DOWNLOADS[name])
    if name == "gym_simulator":
        pytest.importorskip("gymnasium")
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(DOCUMENTED[name])
    example = doctest.DocTestParser().get_doctest(text, dict(IMPORTS), name, None, 0)
    assert any(f"cl.{name}(" in step.source for step in example.examples), "It is never called."
    assert any(step.want for step in example.examples), "The example shows no result."
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert not runner.run(example).failed
