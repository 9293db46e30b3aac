from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.discovery import methods, searched
from conceptlens.discovery.methods.complete import concept_activations, regulariser

discover = partial(cl.discover, layer="features", method="completeness", count=2, progress=False)
WORDS = ("[PAD]", "great", "awful", "the", "film", "plot", "cast", "was", "seems", "rather")


def vectors(unread):
    """One for each word or patch. Only the first two real ones are read; they have length 1."""
    table = torch.eye(len(WORDS), 24) * torch.tensor([0, 1, 1, *[unread] * 7])[:, None]
    return table + 0.02 * torch.rand(table.shape, generator=torch.Generator().manual_seed(0))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Embedding.from_pretrained(vectors(unread=1))

    def forward(self, input_ids, attention_mask):
        return self.features(input_ids).amax(dim=1)[:, 1:3]


class Tokenizer:
    pad_token_id = 0

    def __call__(self, sentences, **options):
        ids = [[WORDS.index(word) for word in sentence.split()] for sentence in sentences]
        return {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}


class Viewer(nn.Module):
    """Each pixel's value is the number of a kind of patch."""

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(len(WORDS), 24, 1, bias=False)
        self.features.weight.data = vectors(unread=3).T[..., None, None].contiguous()

    def forward(self, pictures):
        kinds = (pictures == torch.arange(len(WORDS))[:, None, None]).float()
        return self.features(kinds).amax(dim=(2, 3))[:, 1:3]


def pictures():
    return torch.tensor(np.random.default_rng(0).integers(1, len(WORDS), (120, 1, 3, 3))).float()


def matches(result):
    """The best cosine of a concept with each of the two channels that are read."""
    return result.concepts.directions[:, 1:3].max(axis=0)


def test_quiet_patches_that_the_model_reads_are_found_where_nmf_finds_loud_ones():
    model = Viewer()
    found = discover(model, pictures(), target=0)
    assert matches(found).min() > 0.8 and found.completeness > 0.9
    assert matches(discover(model, pictures(), target=0, method="nmf")).max() < 0.3
    assert isinstance(found.closest[0][0], bytes)
    assert model.features.weight.requires_grad and model.features.weight.grad is None


def test_phrases_hold_the_words_that_the_model_reads():
    random = np.random.default_rng(0)
    sentences = [" ".join(random.choice(WORDS[1:], random.integers(3, 9))) for _ in range(120)]
    found = discover(Reader(), sentences, tokenizer=Tokenizer(), target=0)
    assert matches(found).min() > 0.8
    assert all("great" in phrase for phrase in found.closest[0][:3])
    assert all("awful" in phrase for phrase in found.closest[1][:3])


def test_scores_and_regulariser_match_their_formulas():
    random = np.random.default_rng(0)
    parts, units = random.normal(size=(12, 5)), random.normal(size=(3, 5))
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    cosines = np.array([[a @ c / np.linalg.norm(a) for c in units] for a in parts])
    scores = concept_activations(torch.tensor(parts[None]), torch.tensor(units), 0.2)[0]
    np.testing.assert_allclose(scores, np.where(cosines > 0.2, parts @ units.T, 0), atol=1e-12)
    near = np.mean([sorted(column)[-4:] for column in cosines.T])
    alike = sum(max(units[j] @ units[k], 0) for j in range(3) for k in range(3) if j != k) / 9
    found = regulariser(torch.tensor(units), torch.tensor(parts), 4)
    assert float(found) == pytest.approx(0.1 * alike - 0.1 * near)


def test_a_score_that_never_changes_is_refused():
    same = pictures()
    same[:, 0, 0, :2] = torch.tensor([1.0, 2.0])
    with pytest.raises(cl.ConceptLensError, match="same for all inputs"):
        discover(Viewer(), same, target=0)


class MaskedReader(Reader):
    """Its head reads the mask, so it cannot run without the rest of the model."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(24, 512), nn.Linear(512, 512), nn.Linear(512, 2))

    def forward(self, input_ids, attention_mask):
        return (self.head(self.features(input_ids)) * attention_mask[..., None]).sum(dim=1)


def test_a_costly_head_of_linear_layers_gets_a_brief_fit_and_a_note(monkeypatch):
    monkeypatch.setattr(searched, "_CHEAP_OPERATIONS", 2e6)  # The middle layer exceeds it.
    once = replace(methods.METHODS["completeness"], refits=0)
    monkeypatch.setitem(methods.METHODS, "completeness", once)
    random = np.random.default_rng(0)
    sentences = [" ".join(random.choice(WORDS[1:], random.integers(16, 20))) for _ in range(8)]
    found = discover(MaskedReader(), sentences, tokenizer=Tokenizer(), target=0)
    assert any("only briefly" in note for note in found.notes)
