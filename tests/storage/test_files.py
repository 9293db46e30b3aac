import dataclasses
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

import conceptlens as cl
from conceptlens.storage import files
from conceptlens.storage.codec import encode

STORED = sorted(Path(__file__).parent.glob("*/*.conceptlens"))
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def assert_same(first, second):
    assert type(first) is type(second)
    if dataclasses.is_dataclass(first):
        names = [field.name for field in dataclasses.fields(first)]
        assert_same(*(tuple(getattr(each, name) for name in names) for each in (first, second)))
    elif isinstance(first, dict):
        assert_same(tuple(first.items()), tuple(second.items()))
    elif isinstance(first, tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_equal(first, second)


@pytest.fixture
def explanation():
    image = np.random.default_rng(0).random((3, 8, 8))
    return cl.explain(lambda x: x.max(axis=(1, 2, 3)), image, players=cl.Patches(2))


arrays = st_numpy.arrays(
    st.sampled_from([bool, np.uint8, np.int64, np.float32, np.float64]),
    st_numpy.array_shapes(min_dims=0, min_side=0),
)
trees = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | arrays,
    lambda inner: st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=12,
)


def forge(path, tree, arrays=None):
    """A file with a true checksum and any content."""
    arrays = arrays or {}
    header = {"conceptlens": "1", "tree": tree, "sha256": files._checksum(tree, arrays)}
    safetensors.numpy.save_file(arrays, path, metadata=header)
    return path


@in_one_folder
@given(trees)
def test_any_tree_survives(tmp_path, tree):
    game = cl.Interactions(dividends=np.arange(2.0), players=("a",), versions=tree)
    assert_same(cl.load(cl.save(game, tmp_path / "result")).versions, tree)


def test_an_array_survives_whatever_its_layout(tmp_path):
    game = cl.Interactions(dividends=np.arange(8, dtype=">f8")[::-2], players=("a", "b"))
    assert cl.load(cl.save(game, tmp_path / "result")).dividends.tolist() == [7, 5, 3, 1]


def test_an_explanation_survives(explanation, tmp_path):
    assert_same(cl.load(cl.save(explanation, tmp_path / "new" / "result")), explanation)


@settings(in_one_folder, max_examples=300)
@given(st.sampled_from(STORED), st.randoms(use_true_random=True))
def test_any_truncation_or_changed_byte_is_noticed(tmp_path, stored, random):
    whole, path = stored.read_bytes(), tmp_path / "result"
    place = random.randrange(len(whole))
    # The spaces that pad the header carry nothing, so other white space may stand for them.
    byte = random.choice([each for each in range(256) if each not in (whole[place], *b"\t\n\r")])
    for content in (whole[:place], whole[:place] + bytes([byte]) + whole[place + 1 :]):
        path.write_bytes(content)
        with pytest.raises(cl.ConceptLensError):
            cl.load(path)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (pickle.dumps(Trap()), "is not a conceptlens result"),
        (b"<!doctype html><title>A report</title>", "is not a conceptlens result"),
        (safetensors.numpy.save({"weight": np.ones(2)}), "safetensors file, but not a"),
        (STORED[0].read_bytes()[:-1], "truncated or damaged"),
    ],
    ids=["empty", "pickle", "html", "weights", "truncated"],
)
def test_a_foreign_file_is_named_and_never_run(command, content, message):
    Path("file").write_bytes(content)
    run = command("report", "file")
    assert (run.status, message in run.err) == (2, True)
    assert not Path("sprung").exists()


def test_a_folder_and_a_missing_file_are_told_apart(tmp_path):
    with pytest.raises(cl.ConceptLensError, match="is a folder"):
        cl.load(tmp_path)
    with pytest.raises(cl.ConceptLensError, match="There is no file"):
        cl.load(tmp_path / "missing")


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ("3", "type int"),
        ("{", "not a valid result"),
        ("[" * 100_000 + "]" * 100_000, "not a valid result"),
        ('[{"bytes":"0"},{"bytes":"0"}]', r"not a valid result \('0'\)"),
        ('{"kind":"interactions","fields":{}}', "not a valid result"),
        ('{"kind":"interactions","fields":{"dividends":1,"players":2}}', "not a valid result"),
        ('{"kind":"text_view","fields":{"text":"","spans":[]}}', "type TextView"),
        ('{"kind":"os.system","fields":{"command":"true"}}', "“os.system”, from a newer"),
        ('{"kind":"concepts","fields":{"\\u001b":0}}', r"“concepts.\\x1b”, from a newer"),
    ],
    ids=lambda text: text[:24],
)
def test_nonsense_with_a_true_checksum_is_refused(tmp_path, tree, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.load(forge(tmp_path / "result", tree, {"0": np.ones(1)}))


@pytest.mark.filterwarnings("ignore")
@settings(in_one_folder, max_examples=60)
@given(st.sampled_from(STORED), st.randoms(use_true_random=True), trees)
def test_nonsense_in_any_field_gives_no_traceback(command, stored, random, nonsense):
    arrays = {}
    tree = encode(cl.load(stored), arrays)
    fields = tree["fields"]
    fields[random.choice(list(fields))] = encode(nonsense, arrays)
    path = forge(Path("forged"), json.dumps(tree), arrays)
    assert command("report", path, "--out", "again", "--json").status in (0, 2)


def test_a_name_that_promises_another_format_is_refused(explanation, tmp_path):
    with pytest.raises(cl.ConceptLensError, match="to_json"):
        cl.save(explanation, tmp_path / "result.JSON")


@in_one_folder
@given(trees)
def test_any_tree_survives_outside_the_header(tmp_path, monkeypatch, tree):
    monkeypatch.setattr(files, "_LARGEST_HEADER", 0)
    game = cl.Interactions(dividends=np.arange(2.0), players=("a",), versions=tree)
    assert_same(cl.load(cl.save(game, tmp_path / "result")).versions, tree)


def test_more_text_than_a_header_takes_is_saved(tmp_path):
    name = "я" * 15_000_000  # Seven bytes a letter in the header.
    game = cl.Interactions(dividends=np.arange(2.0), players=("a",), versions={"long": name})
    assert cl.load(cl.save(game, tmp_path / "result")).versions["long"] == name


def test_damage_outside_the_header_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_HEADER", 0)
    path = cl.save(cl.harsanyi([0, 0, 0, 3]), tmp_path / "result")
    whole = path.read_bytes()
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(cl.ConceptLensError):
            cl.load(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "newer", metadata={"conceptlens": "99"})
    with pytest.raises(cl.ConceptLensError, match=r"version 99.*Upgrade"):
        cl.load(tmp_path / "newer")


def test_a_full_disk_leaves_the_earlier_file_whole(explanation, tmp_path, monkeypatch):
    path = cl.save(explanation.interactions, tmp_path / "result")
    before = path.read_bytes()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(cl.ConceptLensError, match="No space"):
        cl.save(explanation, path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]
