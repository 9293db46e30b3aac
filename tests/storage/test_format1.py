"""Files that format version 1 wrote, which every later release must open. See samples.py."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import conceptlens as cl
from conceptlens.storage import kinds

FILES = sorted(Path(__file__).parent.glob("*/*.conceptlens"))


def tree_of(path):
    with safetensors.safe_open(path, framework="numpy") as file:
        return file.metadata()["tree"]


def assert_arrived(stored, loaded, arrays):
    """Reads the tree as docs/results.md describes it, without the library's decoder."""
    match stored:
        case {"kind": kind, "fields": fields}:
            assert kinds.kind_of(type(loaded)) == kind
            for name, item in fields.items():
                if name == "assumptions":  # Completeness kept some of its notes there.
                    assert set(item) <= set(loaded.notes)
                elif name == "notes" and all(isinstance(note, str) for note in item):
                    assert list(loaded.notes) == item
                else:
                    assert_arrived(item, getattr(loaded, name), arrays)
        case {"assumption": text} | {"doubt": text}:
            assert stored == {loaded.kind: text} and loaded == text
        case {"array": key}:
            np.testing.assert_array_equal(loaded, arrays[key], strict=True)
        case {"bytes": key}:
            assert loaded == arrays[key].tobytes()
        case {"float": text}:
            assert str(loaded) == text
        case {"dict": pairs}:
            assert_arrived(pairs, loaded.items(), arrays)
        case list():
            for pair in zip(stored, loaded, strict=True):
                assert_arrived(*pair, arrays)
        case _:
            assert (type(loaded), loaded) == (type(stored), stored)


def test_every_kind_is_on_record():
    stored = re.findall(r'"kind":"(\w+)","fields"', "".join(map(tree_of, FILES)))
    assert set(stored) == set(kinds._CLASSES), "Add the kind to samples.py, and run it."


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_stored_result_loads_whole(path):
    result = cl.load(path)
    assert_arrived(json.loads(tree_of(path)), result, safetensors.numpy.load_file(path))
    expected = json.loads(path.with_suffix(".json").read_text())
    # A later release may add columns. JSON turns the tuples in a table into lists.
    table = json.loads(json.dumps(result.to_frame()[list(expected)].to_dict("list")))
    pd.testing.assert_frame_equal(pd.DataFrame(table), pd.DataFrame(expected))
