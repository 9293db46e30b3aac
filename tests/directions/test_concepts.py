import numpy as np
import pandas as pd
import pytest
import torch

import conceptlens as cl

SKEWED = cl.Concepts([[2, 0, 0], [1, 1, 0]], names=["a", "b"], layer="x")


def test_encode_inverts_decode_for_skewed_directions():
    scores = np.array([[3.0, -2.0]])
    np.testing.assert_allclose(np.linalg.norm(SKEWED.directions, axis=1), 1)
    np.testing.assert_allclose(SKEWED.encode(SKEWED.decode(scores) + 7 * np.eye(3)[2]), scores)
    np.testing.assert_allclose(SKEWED["b"].directions, [[0.5**0.5, 0.5**0.5, 0]])


def test_channel_directions_apply_at_each_position():
    maps = torch.randn(2, 3, 4, 5)
    scores = SKEWED.encode(maps)
    assert scores.shape == (2, 4, 5, 2)
    expected = maps * torch.tensor([1, 1, 0])[:, None, None]
    torch.testing.assert_close(SKEWED.decode(scores, shape=maps.shape), expected)
    with pytest.raises(cl.ConceptLensError, match="3 wide"):
        SKEWED.encode(np.ones((2, 5)))


def test_concepts_are_saved_on_their_own(tmp_path):
    loaded = cl.load(cl.save(SKEWED, tmp_path / "c"))
    assert (loaded.names, loaded.layer) == (("a", "b"), "x")
    np.testing.assert_array_equal(loaded.directions, SKEWED.directions)


@pytest.mark.parametrize(
    ("directions", "names", "message"),
    [([[0, 0]], ["a"], "zero"), ([[np.nan, 1]], ["a"], "NaN"), (np.eye(2), ["a", "a"], "distinct")],
)
def test_bad_directions_are_refused(directions, names, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.Concepts(directions, names=names, layer="x")


def test_concepts_from_labels():
    table = pd.DataFrame({"x": [1, 2, 3], "kind": ["b", "a", "b"], "old": [True, False, True]})
    groups = cl.concepts_by_label(table, "kind")
    assert {name: rows.x.tolist() for name, rows in groups.items()} == {
        "kind=a": [2],
        "kind=b": [1, 3],
    }
    assert cl.concepts_by_label(table, "old")["old"].x.tolist() == [1, 3]
    assert cl.concepts_by_label(torch.arange(3), ["p", "q", "p"])["p"].tolist() == [0, 2]
    gapped = table.assign(size=pd.array([2, None, 3], dtype="Int64"))
    assert list(cl.concepts_by_label(gapped, "Size")) == ["size=2", "size=3"]
    with pytest.raises(cl.ConceptLensError, match="one for each of the 3"):
        cl.concepts_by_label(table, ["a", "b"])
    with pytest.raises(cl.ConceptLensError, match="Did you mean 'kind'"):
        cl.concepts_by_label(table, "kinds")
