"""Backgrounds, frames and regions, on models that read known parts of an image."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch import nn

import conceptlens as cl
from conceptlens.auditing.images import subjects
from conceptlens.auditing.images.marks import MarkFinder
from conceptlens.auditing.images.regions import cut_off
from conceptlens.auditing.images.search import ImageSearch
from conceptlens.auditing.images.surroundings import Surroundings
from conceptlens.auditing.kinds import labelled_inputs
from conceptlens.auditing.reliance import ClassTrials
from conceptlens.inputs import decoding
from conceptlens.network.network import Network

QUIET = {"namer": None, "progress": False}
LABELS = np.arange(48) % 2


def colour_reader(channel, threshold):
    """Class 1 wins where the mean of a channel is above the threshold."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.append(nn.Linear(3, 2))
    model[0].weight.data = torch.eye(3)[..., None, None]
    model[0].bias.data = torch.zeros(3)
    model[4].weight.data = 60 * torch.outer(torch.tensor([0.0, 1]), torch.eye(3)[channel])
    model[4].bias.data = torch.tensor([60 * threshold, 0])
    return cl.ModelBundle(model=model, name="colours", outputs="logits", normalisation=(0, 1))


def scenes(side=32):
    """In class 1 the subject, a square at a random place, is red, and the ground is green."""
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.uniform(0, 0.2, (48, 3, side, side))).float()
    masks = np.zeros((48, side, side), dtype=bool)
    for k, (top, left) in enumerate(rng.integers(4, side - 18, (48, 2))):
        masks[k, top : top + 14, left : left + 14] = True
        x[k, 0] += 0.7 * LABELS[k] * torch.from_numpy(masks[k])
        x[k, 1] += 0.4 * LABELS[k] * torch.from_numpy(~masks[k])
    return x, masks


def backgrounds(found):
    return [each for each in found.findings if each.kind == "background"]


def test_a_model_of_the_ground_is_right_without_the_subject(tmp_path):
    x, masks = scenes()
    ground, subject = colour_reader(1, 0.26), colour_reader(0, 0.17)
    found = cl.audit(ground, x, LABELS, masks=masks, layer="1", **QUIET)
    assert found.summary().startswith("The model is right without the subject")
    assert found.without_subject == 1
    concept = backgrounds(found)[0]
    assert sorted(concept.holders) == np.flatnonzero(concept.target == LABELS).tolist()
    assert [(each.flips, each.control) for each in concept.edits] == [(1, 0)] * 3

    stored = cl.load(cl.save(found, tmp_path / "audit"))
    what = {"audit": stored, "forbid": concept.concept, "masks": masks, "progress": False}
    outcomes = [cl.check(each, x, LABELS, **what).outcome for each in (ground, subject)]
    assert outcomes == ["failed", "passed"]


def test_a_model_of_the_subject_has_no_background():
    x, masks = scenes()
    found = cl.audit(colour_reader(0, 0.17), x, LABELS, masks=masks, layer="1", **QUIET)
    assert found.without_subject == 0.5 and "without the subject" not in found.summary()
    assert not backgrounds(found)


def test_masks_are_matched_by_name_and_each_image_is_decoded_once(tmp_path, monkeypatch):
    x, masks = scenes()
    for k, label in enumerate(LABELS):
        for folder, picture, suffix in (
            ("photos", Image.fromarray(np.uint8(255 * x[k].permute(1, 2, 0))), "bmp"),
            ("masks", Image.fromarray(masks[k].astype(np.uint8)), "png"),
        ):
            (tmp_path / folder / str(label)).mkdir(parents=True, exist_ok=True)
            picture.save(tmp_path / folder / str(label) / f"{k}.{suffix}")
    read, decoded = decoding.read_image, []
    monkeypatch.setattr(decoding, "read_image", lambda file: decoded.append(file) or read(file))
    given = colour_reader(0, 0.17), tmp_path / "photos"
    assert cl.audit(*given, masks=tmp_path / "masks", layer="1", **QUIET).without_subject == 0.5
    assert len(decoded) == len(set(decoded)) == 48
    Path(tmp_path / "masks/1/7.png").unlink()
    with pytest.raises(cl.ConceptLensError, match=r"no mask for the image 1/7\.bmp"):
        cl.audit(*given, masks=tmp_path / "masks", **QUIET)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m[:5], "5 masks for 48"),
        (lambda m: m | True, "cover all"),
        (lambda m: m[:, 0], "shape"),
    ],
)
def test_bad_masks_are_refused(change, message):
    x, masks = scenes()
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.audit(colour_reader(0, 0.17), x, LABELS, masks=change(masks), **QUIET)


def test_without_the_segmenter_it_says_what_it_did_not_test(monkeypatch):
    def refuse():
        raise cl.ConceptLensError("There is no network.")

    monkeypatch.setattr(subjects, "_segmenter", refuse)
    found = cl.audit(colour_reader(1, 0.26), scenes(64)[0], LABELS, layer="1", **QUIET)
    assert found.findings and found.without_subject is None
    assert found.notes[0].kind == "doubt" and found.notes[0].startswith("Not tested: backgrounds")


def test_real_subjects_are_found(data):
    pytest.importorskip("transformers")
    bundle = cl.ModelBundle(model=None, name="", normalisation=((0,), (1,)))

    def opened(files):
        pictures = [Image.open(file).convert("RGB").resize((96, 96)) for file in sorted(files)[:16]]
        return np.array(pictures, np.float32).transpose(0, 3, 1, 2) / 255

    rows = np.arange(16)
    zebras = opened(data.glob("imagenet/zebra/*"))
    masks = subjects.FoundSubjects(bundle, rows, zebras)(rows, zebras)
    # Stripes are what changes fastest in these photos.
    contrast = np.abs(np.diff(zebras.mean(axis=1), axis=2, append=0))
    assert np.median(contrast[masks]) > 2 * np.median(contrast[~masks])


def test_dark_margins_are_the_frame():
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.uniform(0.5, 0.9, (48, 3, 40, 40))).float()
    is_margin = np.pad(np.zeros((32, 32), bool), 4, constant_values=True)
    for k in np.flatnonzero(LABELS == 0):
        x[k][:, is_margin] -= 0.4
    network = Network(colour_reader(0, 0.63))
    data = labelled_inputs(network, x, LABELS, seed=0, progress=False)
    runner = data.runner()
    with_margins, without = (
        Surroundings(data).frame(ClassTrials(data, runner, runner(data.examples), k))
        for k in (0, 1)
    )
    assert without is None
    assert [(each.reliance.flips, each.reliance.control_flips) for each in with_margins.edits] == [
        (1, 0)
    ] * 2
    assert ((with_margins.strengths >= with_margins.cut_off) == (LABELS == 0)).all()


def test_a_region_is_outlined_and_listed_only_where_it_is():
    """Half of class 1 has a red blob, on the grey noise that every image has."""
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.uniform(0.3, 0.6, (48, 1, 32, 32))).float().repeat(1, 3, 1, 1)
    has_blob = np.arange(48) % 4 == 1
    for k in np.flatnonzero(has_blob):
        distances = np.square(np.indices((32, 32)) - rng.uniform(6, 26, (2, 1, 1))).sum(axis=0)
        blob = torch.tensor(np.exp(-distances / rng.uniform(20, 60))).float()
        x[k] += blob * (torch.tensor([1.0, 0, 0])[:, None, None] - x[k])
    model = colour_reader(0, 0.455)
    data = labelled_inputs(Network(model), x, LABELS, seed=0, progress=False)
    search = ImageSearch(data, "1")
    reddest = search._factorisations[1].directions[:, 0].argmax()
    values = search._likeness[1][:, reddest]
    assert ((values >= cut_off(values, LABELS == 1)) == has_blob).all()
    (preview,) = search._shown_region(1, reddest, np.flatnonzero(has_blob)[:1])
    pixels = np.asarray(Image.open(io.BytesIO(preview))).astype(int)
    assert (np.abs(pixels - [240, 228, 66]).max(axis=2) < 60).sum() > 20


def test_an_opaque_mark_is_cut_without_a_rim_of_its_donor():
    photos = ndimage.gaussian_filter(
        np.random.default_rng(0).random((60, 3, 64, 64)), 1, axes=(2, 3)
    )
    photos = (photos - photos.min()) / np.ptp(photos)
    is_mark = np.zeros((64, 64), dtype=bool)
    is_mark[20:30, 36:50] = True
    photos[:30, :, is_mark] = np.array([1.0, 0, 0])[:, None]
    mark = MarkFinder(photos[:30], photos[30:]).in_place()
    assert (mark.edit.opened((64, 64))[1] == is_mark).all()
