"""Texts of many lengths reach a model without padding, whichever method reads its layers."""

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch

WORDS = ["good", "bad", "a", "film", "plot", "very"]
_DRAWS = np.random.default_rng(0)
TEXTS = [" ".join(_DRAWS.choice(WORDS, 2 + k % 4)) for k in range(64)]
GOOD = np.array(["good" in text for text in TEXTS], dtype=int)
QUIET = {"progress": False}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    vocabulary = tmp_path_factory.mktemp("words") / "vocab.txt"
    vocabulary.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    return transformers.BertTokenizerFast(str(vocabulary))


class Reader(nn.Module):
    """It would average any padding in, so it records that it saw some."""

    def __init__(self, outputs=2, norm=None, read=lambda tokens: tokens.mean(dim=1)):
        super().__init__()
        with seeded_torch(0):
            self.embed, self.mix = nn.Embedding(11, 8), nn.RNN(8, 8, batch_first=True)
            self.tokens, self.norm, self.out = nn.Tanh(), norm, nn.Linear(8, outputs)
        self.read, self.saw_padding = read, False

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        self.saw_padding |= not attention_mask.all()
        features = self.read(self.tokens(self.mix(self.embed(input_ids))[0]))
        return self.out(features if self.norm is None else self.norm(features))


def alone(model, tokenizer):
    with torch.no_grad():
        return torch.cat([model.eval()(**tokenizer(text, return_tensors="pt")) for text in TEXTS])


def test_a_head_gives_each_text_its_own_score(tokenizer):
    model, given = Reader(), cl.Concepts(np.eye(8)[:2], layer="tokens")
    options = {"concepts": given, "tokenizer": tokenizer, "target": 1, **QUIET}
    found = cl.integrated_sensitivity(model, TEXTS, **options)
    cl.discover(model, TEXTS, **options)
    assert not model.saw_padding
    np.testing.assert_allclose(found.scores, alone(model, tokenizer)[:, 1], atol=1e-6)


def test_a_bottleneck_gives_each_text_its_own_features(tokenizer):
    backbone = Reader(outputs=4)
    model = cl.ConceptBottleneck(
        backbone, features=4, concepts=["good"], classes=2, tokenizer=tokenizer
    )
    cl.fit_bottleneck(model, TEXTS, GOOD[:, None], GOOD, epochs=1, **QUIET)
    found = model.predict_concepts(TEXTS)["good"]
    assert not backbone.saw_padding
    expected = model.concept_layer(alone(backbone, tokenizer)).sigmoid()[:, 0]
    torch.testing.assert_close(found, expected)


def test_debiased_cavs_and_a_bottleneck_on_them_read_each_text_alone(tokenizer):
    model, options = Reader(), {"tokenizer": tokenizer, **QUIET}
    cavs = cl.debiased_cavs(model, TEXTS, GOOD, GOOD, layer="tokens", **options)
    single = cl.debiased_cavs(model, TEXTS, GOOD, GOOD, layer="tokens", batch_size=1, **options)
    np.testing.assert_allclose(cavs.directions, single.directions, atol=1e-3)
    bottleneck = cl.posthoc_bottleneck(model, TEXTS, GOOD, concepts=cavs, **options)
    torch.testing.assert_close(bottleneck(TEXTS), torch.cat([bottleneck([t]) for t in TEXTS]))
    assert not model.saw_padding


def test_whitening_measures_each_text_alone(tokenizer):
    model = Reader(norm=cl.ConceptWhitening(8, concepts=["good"]))
    options = {"tokenizer": tokenizer, **QUIET}
    concepts = {"good": np.array(TEXTS)[GOOD == 1].tolist()}
    cl.fit_whitening(model, TEXTS, GOOD, concepts=concepts, epochs=1, align_every=1, **options)
    scores = cl.whitening_scores(model, TEXTS, **options)
    assert not model.saw_padding
    model.out, model.norm.weight = nn.Identity(), None
    np.testing.assert_allclose(scores["good"], alone(model, tokenizer)[:, 0], atol=1e-5)


@pytest.mark.parametrize(("end", "place"), [("first", 0), ("last", -1)])
def test_discover_reads_the_token_that_tcav_reads(tokenizer, end, place):
    model = Reader(read=lambda tokens: tokens[:, place])
    options = {"tokenizer": tokenizer, "target": 1, "score": "logit", **QUIET}
    given = cl.Concepts(np.eye(8)[:1], layer="tokens", pooling="auto")
    sets = {"concepts": {"good": TEXTS[:8]}, "random": TEXTS[8:], "shuffles": 19}
    if end == "last":  # Every text has the same first token, and so no CAV there.
        tested = cl.tcav(model, TEXTS, layers="tokens", **sets, **options)
        assert tested.cavs["tokens"].pooling == end
    found = cl.discover(model, TEXTS[3:4] * 8, concepts=given, **options)
    assert found.concepts.pooling == end
    ids = tokenizer(TEXTS[3], return_tensors="pt")["input_ids"]
    token = model.mix(model.embed(ids))[0].tanh()[0, place].detach()
    assert found.drops[0] == pytest.approx(float(token[0].relu() * model.out.weight[1, 0].detach()))
