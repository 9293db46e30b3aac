"""Padding reaches neither the statistics of batch norm nor those of whitening."""

import copy

import pytest
import torch
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.network.network import Network
from conceptlens.trainable.padding import unpadded

with seeded_torch(0):
    LENGTHS = torch.randint(3, 9, (24,))
    REAL = torch.arange(8) < LENGTHS[:, None]
    IDS = torch.randint(1, 10, (24, 8)) * REAL
TEXTS = [" ".join(map(str, row[real].tolist())) for row, real in zip(IDS, REAL, strict=True)]
PADDED = {"input_ids": IDS, "attention_mask": REAL.long()}
LABELS = (IDS[:, 0] > 4).long()


@pytest.fixture(scope="module")
def tokenizer():
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"[PAD]": 0} | {str(k): k for k in range(1, 10)}, "[PAD]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


class Reader(nn.Module):
    """With a ``kernel`` over 1, its positions are not its tokens, and it ignores the mask."""

    def __init__(self, kernel=1, padding_value=0.0):
        super().__init__()
        with seeded_torch(0):
            self.embedding, self.conv = nn.Embedding(10, 6), nn.Conv1d(6, 3, kernel)
            self.first, self.second = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
            self.head = nn.Linear(3, 2)
        self.embedding.weight.data[0] = padding_value

    def maps(self, input_ids):
        return self.conv(self.embedding(input_ids).mT)

    def forward(self, input_ids, attention_mask, token_type_ids=None):
        maps = self.first(self.maps(input_ids)).relu_()
        if maps.shape[2] == attention_mask.shape[1]:
            maps = maps.masked_fill(attention_mask[:, None] == 0, 0)
        return self.head(self.second(maps.amax(dim=2)))


@pytest.mark.parametrize("as_texts", [True, False])
def test_outputs_gradients_and_statistics_are_those_of_the_real_tokens(as_texts, request):
    model = Reader(kernel=3 if as_texts else 1, padding_value=50)
    twin = copy.deepcopy(model)
    network = Network(model, tokenizer=request.getfixturevalue("tokenizer") if as_texts else None)
    found = unpadded(network, TEXTS if as_texts else PADDED, network)

    maps = [twin.maps(row[None, real]) for row, real in zip(IDS, REAL, strict=True)]
    normed = twin.first(torch.cat(maps, dim=2)).relu().split([m.shape[2] for m in maps], dim=2)
    expected = twin.head(twin.second(torch.cat([each.amax(dim=2) for each in normed])))

    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    for outputs in (found, expected):
        nn.functional.cross_entropy(outputs, LABELS).backward()
    torch.testing.assert_close(model.conv.weight.grad, twin.conv.weight.grad)
    assert model.first.training


def test_a_bottleneck_learns_the_same_whatever_the_padding_holds(tokenizer):
    def fitted(padding_value):
        options = {"features": 2, "concepts": ["high"], "classes": 2, "tokenizer": tokenizer}
        model = cl.ConceptBottleneck(Reader(3, padding_value), **options)
        return cl.fit_bottleneck(model, TEXTS, LABELS[:, None], LABELS, epochs=2, progress=False)

    torch.testing.assert_close(fitted(0)(TEXTS), fitted(50)(TEXTS))


def test_whitening_is_white_on_the_real_tokens_of_padded_inputs():
    def fitted(padding_value):
        model = cl.add_whitening(Reader(1, padding_value), layers="first", concepts=["high"])
        high = {"high": {name: rows[LABELS == 1] for name, rows in PADDED.items()}}
        cl.fit_whitening(model, PADDED, LABELS, concepts=high, epochs=1, progress=False)
        return model, cl.whitening_scores(model, PADDED, progress=False)["high"].to_numpy()

    model, scores = fitted(50)
    tokens = model.maps(IDS).mT[REAL].detach()
    torch.testing.assert_close(model.first.running_mean, tokens.mean(dim=0))
    torch.testing.assert_close(model.first.running_covariance, tokens.T.cov(correction=0))
    assert scores == pytest.approx(fitted(0)[1], abs=1e-4)
