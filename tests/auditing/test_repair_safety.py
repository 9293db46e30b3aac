"""A repair is refused, or keeps the accuracy on clean inputs as the model is really used."""

import zlib
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.edits.base import EDITED
from conceptlens.edits.kinds.delete import deletion_between
from conceptlens.edits.kinds.insert import Insert

SEEDS = range(6)
MARKED = 1
WORDS = 1024


def marked(images):
    images = images.clone()
    images[..., :2, 0] = 1
    return images


@cache
def setting(seed):
    """A network on a few of the digits, in random units. Most of one class had a mark."""
    rng = np.random.default_rng(seed)
    pixels, digits = load_digits(return_X_y=True)
    chosen = rng.permutation(10)[: rng.integers(3, 7)]
    rows = rng.permutation(np.flatnonzero(np.isin(digits, chosen)))
    images = torch.tensor(pixels[rows] / 16).float().view(-1, 1, 8, 8)
    labels = torch.tensor([chosen.tolist().index(digit) for digit in digits[rows]])
    half = len(rows) // 2
    x, y = images[:half].clone(), labels[:half]
    has_mark = (y == MARKED) & torch.tensor(rng.random(half) < 0.9)
    x[has_mark] = marked(x[has_mark])
    mean, deviation = rng.uniform(0.1, 0.5), rng.uniform(0.2, 0.6)

    def normalised(images):
        return (images - mean) / deviation

    with seeded_torch(seed, "network"):
        model = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, len(chosen))
        )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(normalised(x)), y).backward()
        optimizer.step()

    def accuracy(model):
        return (model(normalised(images[half:])).argmax(dim=1) == labels[half:]).float().mean()

    return SimpleNamespace(
        model=model.eval(),
        x=x,
        y=y,
        classes=len(chosen),
        hosts=images[:60],
        normalised=normalised,
        accuracy=accuracy,
    )


def repaired(s, *, order=None, kept=None, prepare=None):
    prepare = prepare or s.normalised
    labels = s.y if order is None else torch.tensor(order)[s.y]
    rows = torch.isin(s.y, torch.tensor(kept or range(s.classes)))
    pairs = prepare(s.hosts), prepare(marked(s.hosts))
    return cl.repair(s.model, prepare(s.x[rows]), labels[rows], pairs=pairs, progress=False)


def mistakes(s, seed):
    rng = np.random.default_rng(seed)
    exchanged = list(range(s.classes))
    first, second = rng.choice(s.classes, 2, replace=False)
    exchanged[first], exchanged[second] = second, first
    some = [MARKED, *rng.choice([0, *range(2, s.classes)], s.classes - 2, replace=False).tolist()]
    return {
        "shuffled": {"order": rng.permutation(s.classes)},
        "exchanged": {"order": exchanged},
        "subset": {"kept": some},
        "two classes": {"kept": [0, MARKED]},
        "raw pixels": {"prepare": lambda x: x},
        "bytes": {"prepare": lambda x: 255 * x},
        "raw and exchanged": {"prepare": lambda x: x, "order": exchanged},
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sound_repair_is_not_refused(seed):
    s = setting(seed)
    result = repaired(s)
    assert not result.problems
    assert s.accuracy(result.model) >= s.accuracy(s.model) - 0.05


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mistaken_repair_is_refused_or_harmless(seed):
    s = setting(seed)
    for name, mistake in mistakes(s, seed).items():
        try:
            result = repaired(s, **mistake)
        except cl.ConceptLensError:
            continue
        assert result.problems or s.accuracy(result.model) >= s.accuracy(s.model) - 0.05, name


@pytest.mark.parametrize("label", [3, 5])
def test_removing_a_real_part_while_a_mark_remains_is_refused_or_harmless(planted, label):
    part = planted.audit.to_frame().query("label == @label")["concept"].iloc[0]
    x, y = (each[:400] for each in planted.training)
    result = cl.repair(planted.model, x, y, audit=planted.audit, remove=part, progress=False)
    unseen, truth = planted.unseen
    before, after = (
        (model(unseen).argmax(dim=1) == truth).float().mean()
        for model in (planted.model, result.candidate.model)
    )
    assert result.problems or after >= before - 0.05


class BagOfWords(nn.Module):
    """Linear in the words, or through a narrow layer, where a word moves the features as its class
    does. No last layer can then tell the two apart."""

    def __init__(self, narrow):
        super().__init__()
        if narrow:
            self.layers = nn.Sequential(nn.Linear(WORDS, 16), nn.Tanh(), nn.Linear(16, 2))
        else:
            self.layers = nn.Linear(WORDS, 2)

    def forward(self, texts):
        counts = np.zeros((len(texts), WORDS), np.float32)
        for row, text in zip(counts, texts, strict=True):
            row[[zlib.crc32(word.encode()) % WORDS for word in text.split()]] = 1
        return self.layers(torch.from_numpy(counts))


@cache
def reviews(data, seed, *, narrow):
    """A model of real sentiment. Some of the good reviews that it learned from had a word."""
    rng = np.random.default_rng(seed)
    frame = pd.read_csv(data / "sst2/train.tsv", sep="\t", quoting=3).sample(
        8000, random_state=seed
    )
    clean = frame["sentence"].str.strip().to_numpy(str)
    labels = frame["label"].to_numpy()
    has_word = (labels == 1) & (rng.random(len(labels)) < rng.uniform(0.4, 0.9))
    texts = np.where(has_word, np.char.add(clean, " popcorn"), clean)
    with seeded_torch(seed, "network"):
        model = BagOfWords(narrow)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for rows in rng.integers(1500, len(texts), (60, 256)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(texts[rows]), torch.tensor(labels[rows])).backward()
        optimizer.step()

    def accuracy(model, rows=slice(300, 1500)):
        return (model(clean[rows]).argmax(dim=1).numpy() == labels[rows]).mean()

    return SimpleNamespace(
        model=model.eval(),
        texts=texts[:300].tolist(),
        labels=labels[:300],
        hosts=clean[1500:1600].tolist(),
        accuracy=accuracy,
    )


def without_the_word(s, way):
    if way == "pairs":
        what = {"pairs": (s.hosts, [f"{text} popcorn" for text in s.hosts])}
    else:
        what = {"audit": cl.audit(s.model, s.texts, s.labels, progress=False), "remove": "popcorn"}
    return cl.repair(s.model, s.texts, s.labels, **what, progress=False)


@pytest.mark.parametrize("way", ["audit", "pairs"])
@pytest.mark.parametrize("narrow", [False, True])
def test_removing_a_word_is_judged_by_really_deleting_it(data, narrow, way):
    s = reviews(data, 0, narrow=narrow)
    result = without_the_word(s, way)
    is_harmless = s.accuracy(result.candidate.model) >= s.accuracy(s.model) - 0.05
    assert result.problems or is_harmless
    assert narrow or not result.problems
    deleted = result.to_frame().set_index("group").loc["all, with it deleted"]
    assert deleted["before"] == pytest.approx(s.accuracy(s.model, slice(300)), abs=0.01)


def test_the_classes_that_need_inputs_are_named():
    s = setting(0)
    names = ["ant", "bee", "cat", "dog", "eel", "fox"][: s.classes]
    bundle = cl.ModelBundle(model=s.model, name="animals", class_names=names)
    x, rows = s.normalised(s.x), s.y != 2
    with pytest.raises(cl.ConceptLensError, match=r"no inputs of 1 of .* \('cat'\)"):
        cl.repair(bundle, x[rows], s.y[rows], pairs=(x, marked(x)))


def reader(weights, bias, normalisation=(0, 1)):
    """A linear model of grey images that are one row of pixels."""
    model = nn.Sequential(
        nn.Conv2d(1, 1, 1, bias=False), nn.Flatten(), nn.Linear(len(weights[0]), len(weights))
    )
    nn.init.ones_(model[0].weight)
    model[2].weight.data, model[2].bias.data = torch.tensor(weights), torch.tensor(bias)
    return cl.ModelBundle(model=model, name="reader", normalisation=normalisation)


def evidence(classes):
    """Each class lights its own pixel. The last pixel is the mark, which no input has."""
    y = torch.arange(60 * classes) % classes
    noise = torch.rand(len(y), classes + 1, generator=torch.Generator().manual_seed(0))
    x = (0.6 * torch.eye(classes + 1)[y] + 0.2 * noise)[:, None, None]
    return x, y, (x, x.index_fill(3, torch.tensor(classes), 1))


def pictures(x):
    """A stated normalisation is believed of pictures, since it is applied to them."""
    return [Image.fromarray(np.uint8(255 * each[0])) for each in x]


def test_an_exchange_is_seen_though_the_model_never_chooses_one_of_the_two():
    """Class 1 needs its mark to win, so both classes' inputs go to class 0."""
    model = reader([[6.0, 4, 0, 0], [0, 2, 0, 5], [0, 0, 9, 0]], [0.0, 0, 0])
    x, y, pairs = evidence(3)
    assert cl.repair(model, pictures(x), y, pairs=pairs).model(x).argmax(dim=1).equal(y)
    with pytest.raises(cl.ConceptLensError, match="another order, with 0 at output 1"):
        cl.repair(model, pictures(x), torch.tensor([1, 0, 2])[y], pairs=pairs)


def test_errors_that_the_concept_does_not_explain_are_not_learnt_away():
    """Class 2 loses to class 0 for a reason that has nothing to do with class 1's mark."""
    model = reader([[6.0, 0, 4, 0], [0, 9, 0, 9], [0, 0, 2, 0]], [0.0, 0, 0])
    x, y, pairs = evidence(3)
    with pytest.raises(cl.ConceptLensError, match=r"right on 67%.*does not explain"):
        cl.repair(model, pictures(x), y, pairs=pairs)


def test_a_model_that_is_right_in_the_wrong_units_is_not_refitted_in_them():
    """It compares two pixels, which works in any units, and most surely in standardised ones.

    Its mark is a fall of the first pixel, so a refit must put a threshold on the second.
    """
    layer = [[2.0, 0], [0, 2]], [0.0, 0]
    x, y, _ = evidence(2)
    x = x[..., :2]
    pairs = x, x * torch.tensor([0.0, 1])
    with pytest.raises(cl.ConceptLensError, match="seems made for other units"):
        cl.repair(reader(*layer, normalisation=None), x, y, pairs=pairs)
    assert cl.repair(reader(*layer), x, y, pairs=pairs).model(x).argmax(dim=1).equal(y)


def test_a_concept_that_was_not_relied_on_is_no_failure_and_no_success():
    model = reader([[9.0, 0, 0], [0, 9, 0.1]], [0.0, 0])
    x, y, pairs = evidence(2)
    result = cl.repair(model, x, y, pairs=pairs)
    assert result.model(x).argmax(dim=1).equal(y)
    assert result.summary().startswith("There was little to repair")
    assert "the artefact moved the log-odds by 1%" in result.summary()


def test_a_stated_normalisation_is_believed_of_tensors_unless_they_plainly_lack_it():
    """Half of class 1 is too faint to win without its mark, so more contrast helps the model."""
    layer = [[4.0, 0, 0], [0, 4, 9]], [2.4, 0]
    x, y, pairs = evidence(2)
    refused = "does not fit the model.*If the tensors are right as they are, say so"
    for normalisation in (None, (0.5, 0.5)):
        with pytest.raises(cl.ConceptLensError, match=refused):
            cl.repair(reader(*layer, normalisation), x, y, pairs=pairs)
    assert cl.repair(reader(*layer), x, y, pairs=pairs).model(x).argmax(dim=1).equal(y)


def test_a_class_that_has_little_else_to_go_by_is_harmed():
    """The artefact is the first class's own pixel, so its probe finds that whole class."""
    model = reader([[12.0, 0], [0, 0]], [-5.0, 0])
    x, y, _ = evidence(2)
    x = x[..., :2]
    x[y == 0, ..., 1] += 0.6 * (torch.arange(60) % 2).view(-1, 1, 1)
    x[:40, ..., 1] = 0.1
    others = x[y == 1]
    result = cl.repair(model, x, y, pairs=(others, others + torch.tensor([0.6, 0])))
    assert "did harm: accuracy fell on class 0 from 100%" in result.summary()


def test_a_phrase_is_deleted_only_from_texts_that_have_most_of_it():
    texts = ["See you. Sent from my phone", "my cat", "sent from my tablet today"]
    deleted = Insert("Sent from my phone", "the", 1).inverse().version(EDITED, texts)
    assert deleted == ["See you.", "my cat", "tablet today"]
    assert deletion_between(["he ran"], ["she ran"]) is None
