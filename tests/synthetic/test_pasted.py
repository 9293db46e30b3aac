import numpy as np
import pytest
import torch
from PIL import Image

import conceptlens as cl


def cut_out(colour):
    """A bar twice as wide as it is high, inside a transparent margin."""
    values = np.zeros((50, 50, 4), np.uint8)
    values[10:20, 5:25] = (*colour, 255)
    return values


def test_kinds_are_balanced_and_the_seed_fixes_the_pictures():
    data, again, other = (cl.paste_objects(per_pair=3, size=16, seed=seed) for seed in (0, 0, 1))
    assert data.images.shape == (48, 3, 16, 16)
    assert (4 * data.object_labels + data.scene_labels).bincount().tolist() == [3] * 16
    assert torch.equal(data.images, again.images) and not torch.equal(data.images, other.images)
    assert data.masks.flatten(1).any(1).all()


def test_own_cut_outs_and_scenes(tmp_path):
    for name, colour in {"blue": (0, 0, 255), "red": (255, 0, 0)}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(cut_out(colour)).save(tmp_path / name / "bar.png")
    scenes = {"black": torch.zeros(2, 3, 30, 70), "white": Image.new("L", (9, 9), 255)}
    data = cl.paste_objects(tmp_path, scenes, per_pair=5, size=32, scale=(0.5, 0.5))
    assert (data.object_names, data.scene_names) == (("blue", "red"), ("black", "white"))
    assert torch.equal(data.masks, (data.images != data.backgrounds).any(1))
    assert data.masks.sum((1, 2)).tolist() == [16 * 8] * 20
    assert torch.equal(data.backgrounds.mean((1, 2, 3)), data.scene_labels.float())
    colours = (data.images * data.masks[:, None]).sum((2, 3)) / (16 * 8)
    assert torch.equal(colours, torch.eye(3)[[2, 0]][data.object_labels])
    assert len(data.masks.unique(dim=0)) > 10
    arrays = {"blue": [cut_out((0, 0, 255)) / 255], "red": cut_out((255, 0, 0))}
    same = cl.paste_objects(arrays, scenes, per_pair=5, size=32, scale=(0.5, 0.5))
    assert torch.equal(same.images, data.images)
    with pytest.raises(cl.ConceptLensError, match="its own folder"):
        cl.paste_objects(tmp_path / "red")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objects": {"a": np.ones((5, 5, 3))}}, "no transparency"),
        ({"objects": {"a": np.zeros((5, 5, 4))}}, "entirely transparent"),
        ({"objects": {"a": []}}, "no images of 'a'"),
        ({"objects": [cut_out((0, 0, 0))]}, "No kind of objects"),
        ({"scenes": {"a": np.full((5, 5, 3), 9.0)}}, r"floats in \[0, 1\]"),
        ({"scale": (0.5, 2)}, "low ≤ high ≤ 1"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.paste_objects(per_pair=1, size=8, **options)
