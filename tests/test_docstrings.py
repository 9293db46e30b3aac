"""Every public function has an example in its docstring, and the example prints what it says."""

import inspect

import pytest

from tests.manual import example_in, prints_what_it_says
from tests.public import public_objects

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
    example = example_in(inspect.getdoc(DOCUMENTED[name]), name)
    assert any(f"cl.{name}(" in step.source for step in example.examples), "It is never called."
    assert any(step.want for step in example.examples), "The example shows no result."
    assert prints_what_it_says(example)
