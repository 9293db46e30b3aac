import numpy as np
import pytest
import torch
from skimage import data as pictures
from skimage.measure import label

import conceptlens as cl
from conceptlens.inputs import kinds
from conceptlens.network.network import Network

RNG = np.random.default_rng(0)
SENTIMENT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def masker_of(x, model=print, **options):
    return kinds.masker_of(x, Network(model), kinds.Masking(**options))


def only(masker, *present):
    return masker(np.isin(np.arange(len(masker.players)), present)[None])


def test_cells_are_row_major_and_the_others_stay_masked():
    masker = masker_of(torch.ones(3, 16, 16), players=cl.Patches(8, [10, 9]), baseline=0.0)
    expected = torch.zeros(3, 16, 16)
    expected[:, 2:4, 4:6] = 1
    assert torch.equal(only(masker, 0)[0], expected)
    assert only(masker, 0, 1).sum() == 24


@pytest.mark.parametrize(
    "shape", [(3, 64, 80), (64, 80, 3), (1, 28, 28), (28, 28), (200, 3), (50, 4), (2, 100), (12,)]
)
def test_default_players_cover_the_input(shape):
    x = RNG.random(shape)
    masker = masker_of(x, baseline=-1.0)
    assert 8 <= len(masker.players) <= 12
    np.testing.assert_array_equal(only(masker, *range(12))[0], x)
    assert (only(masker) == -1).all()
    assert masker.view() is not None


def test_superpixels_are_twelve_connected_regions():
    regions = masker_of(pictures.chelsea()[::2, ::2] / 255, players="superpixels").view().regions
    assert label(regions + 1).max() == regions.max() + 1 == 12


def test_own_masks_leave_a_rest():
    top = np.zeros((6, 6), dtype=bool)
    top[:2] = True
    masker = masker_of(np.ones((3, 6, 6)), players=cl.Regions({"top": top}), baseline=0)
    assert masker.players == ("top", "rest")
    assert only(masker, 0).sum() == 36
    with pytest.raises(cl.ConceptLensError, match="overlap"):
        masker_of(np.ones((3, 6, 6)), players=cl.Regions([top, top]))
    with pytest.raises(cl.ConceptLensError, match="differ in shape"):
        masker_of(np.ones((3, 6, 6)), players=cl.Regions({"a": top, "b": top[:3]}))
    with pytest.raises(cl.ConceptLensError, match="rows, columns"):
        masker_of(np.ones((3, 6, 6)), players=cl.Patches((2, 2, 2)))


def test_a_clouds_absent_parts_collapse_to_its_centre():
    cloud, parts = RNG.normal(size=(30, 3)), np.repeat([0, 2], 15)
    masker = masker_of(cloud, players=cl.Regions(parts, names=["seat", "light", "wheel"]))
    assert masker.players == ("seat", "wheel")
    np.testing.assert_allclose(only(masker, 0)[0], [*cloud[:15], *[cloud.mean(axis=0)] * 15])


def test_clusters_find_separate_blobs():
    cloud = RNG.normal(size=(60, 3)) + 50 * np.repeat(np.eye(3), 20, axis=0)
    regions = masker_of(cloud, players=cl.Clusters(3)).view().regions
    assert sorted(tuple(set(blob)) for blob in regions.reshape(3, 20)) == [(0,), (1,), (2,)]


def test_windows_and_channels():
    series = np.ones((8, 2))
    windows = masker_of(series, players=cl.Windows(4), baseline=0)
    assert windows.players[1] == "steps 2–3"
    assert only(windows, 1)[0].T.tolist() == [[0, 0, 1, 1, 0, 0, 0, 0]] * 2
    assert only(masker_of(series, players="channels", baseline=0), 1)[0].tolist() == [[0, 1]] * 8


def test_baselines_from_reference_data():
    x, reference = np.array([5.0, 0.5, -9.0]), np.array([[-1.0, -1, -2], [1, 1, 2]] * 2)

    def baseline(kind, reference=reference):
        return only(masker_of(x, baseline=kind, reference=reference))[0].tolist()

    assert baseline(cl.Tau(2.0)) == [3, 0, -5]
    assert baseline(None) == baseline("mean") == [0, 0, 0]
    assert baseline("mode", reference[1:]) == [1, 1, 2]
    dataset = torch.utils.data.TensorDataset(torch.tensor(reference), torch.zeros(4))
    for form in (dataset, torch.utils.data.DataLoader(dataset, batch_size=3), list(reference)):
        assert baseline(cl.Tau(2.0), form) == [3, 0, -5]


def test_blur_keeps_colours_apart_and_removes_detail():
    image = np.zeros((3, 64, 64))
    image[0, ::2] = 1
    blurred = only(masker_of(image, players="patches", baseline="blur"))[0]
    np.testing.assert_allclose(blurred[0, 16:48], 0.5, atol=0.01)
    assert not blurred[1:].any()


@pytest.mark.parametrize(
    ("text", "players", "expected"),
    [
        ("the cat, the end!", None, ["the", "cat", ",", "the (2)", "end", "!"]),
        ("it 's well-made, isn't it", None, ["it", "'s", "well-made", ",", "isn't", "it (2)"]),
        ("café 3.5 👩🏽‍🚀 हिन्दी", None, ["café", "3.5", "👩🏽‍🚀", "हिन्दी"]),
        ("我喜欢电影 ok", None, ["我", "喜欢", "电影", "ok"]),
        ("กินข้าวดี", cl.Phrases(1), ["กิน", "ข้าว", "ดี"]),
        ("go 🇫🇷🇩🇪 on", None, ["go", "🇫🇷", "🇩🇪", "on"]),
        ("good.But 1,000 x_y?!", None, ["good", ".", "But", "1,000", "x_y", "?!"]),
        ("http://a.org/b", None, ["http", "://", "a", ".", "org", "/", "b"]),
        ("a b c, d e", cl.Phrases(2), ["a b", "c,", "d e"]),
        ("not bad at all", ["at all"], ["not", "bad", "at all"]),
    ],
)
def test_words_and_phrases(text, players, expected):
    masker = masker_of(text, players=players)
    assert list(masker.players) == expected
    assert only(masker, *range(len(expected))) == [text]


def test_a_function_of_strings():
    masker = masker_of("not very bad")
    assert [only(masker, *kept)[0] for kept in [(0, 2), (1,), ()]] == ["not bad", "very", ""]
    assert only(masker_of("not very bad", baseline="_"), 1) == ["_ very _"]


def test_whole_words_are_masked_and_special_tokens_stay(hub):
    bundle = hub(SENTIMENT)

    def shown(masker, *kept):
        return bundle.tokenizer.convert_ids_to_tokens(only(masker, *kept)["input_ids"][0])

    masker = masker_of("an unwatchable film", bundle)
    assert masker.players == ("an", "unwatchable", "film")
    pieces = len(bundle.tokenizer.tokenize("unwatchable"))
    assert pieces > 1
    assert shown(masker, 0, 2) == ["[CLS]", "an", *["[MASK]"] * pieces, "film", "[SEP]"]
    removing = masker_of("an unwatchable film", bundle, baseline="remove")
    assert shown(removing, 2) == ["[CLS]", "film", "[SEP]"]


def test_not_joins_bad(hub):
    bundle, text = hub(SENTIMENT), "the movie is not bad at all"
    e = cl.explain(bundle.model, text, tokenizer=bundle.tokenizer)
    assert any({"not", "bad"} <= set(c.players) for c in e.concepts[:3])
    logits = bundle.model(**bundle.tokenizer(text, return_tensors="pt")).logits[0]
    assert e.prediction == pytest.approx((logits[1] - logits[0]).item(), abs=1e-4)
    assert (e.target_name, e.evaluations) == ("POSITIVE", 128)


def test_padding_changes_nothing(hub):
    bundle = hub(SENTIMENT)
    padded = bundle.tokenizer("not bad", padding="max_length", max_length=9, return_tensors="pt")
    expected = cl.explain(bundle, "not bad").interactions.values
    assert cl.explain(bundle, padded).interactions.values == pytest.approx(expected, abs=1e-4)
    together, alone = (
        cl.explain(bundle, "not so bad", baseline="remove", batch_size=size) for size in (8, 1)
    )
    assert together.interactions.values == pytest.approx(alone.interactions.values, abs=1e-4)


def test_a_text_that_is_too_long_or_empty_is_refused(hub):
    with pytest.raises(cl.ConceptLensError, match=r"602 tokens.*512"):
        cl.explain(hub(SENTIMENT), "good " * 600)
    with pytest.raises(cl.ConceptLensError, match="empty"):
        cl.explain(hub(SENTIMENT), "  ")


@pytest.mark.parametrize("form", [lambda x: x, list, lambda x: iter(x.split(7))])
@pytest.mark.parametrize("baseline", ["mean", cl.Tau(0.5)])
def test_a_large_reference_is_streamed_to_the_same_baseline(form, baseline, monkeypatch):
    monkeypatch.setattr("conceptlens.inputs.masking.references._MOST_STACKED_VALUES", 100)
    reference = 3 + torch.from_numpy(np.random.default_rng(0).normal(size=(40, 2, 4, 4)))
    x, mean, reach = reference[0] + 1, reference.mean(0), reference.std(0, correction=0) / 2
    masked = mean if baseline == "mean" else mean.clamp(x - reach, x + reach)
    e = cl.explain(
        lambda batch: batch.square().sum((1, 2, 3)),
        x,
        players=cl.Patches(2),
        baseline=baseline,
        reference=form(reference),
    )
    assert e.intercept == pytest.approx(masked.square().sum().item(), rel=1e-12)


def test_three_channels_are_a_series_to_a_recurrent_model():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(3, 2, batch_first=True)

        def forward(self, x):
            return self.gru(x)[1][0]

    assert cl.explain(Recurrent(), torch.rand(24, 3)).players[0] == "steps 0–1"
