import json
from collections import OrderedDict

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import nnls
from scipy.stats import beta, false_discovery_control
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.discovery import searched
from conceptlens.discovery.evaluation.ablation import encode
from conceptlens.discovery.evaluation.significance import against_random_directions
from conceptlens.discovery.methods import ace
from conceptlens.discovery.pieces import phrase_spans

RED = torch.tensor([1.0, 0, 0])[:, None, None]


def pictures(count, *, marked=True, seed=0):
    """Smooth dull noise with a red square, and the squares' corners."""
    random = torch.Generator().manual_seed(seed)
    images = nn.functional.interpolate(
        0.25 + 0.5 * torch.rand(count, 3, 4, 4, generator=random), 24, mode="bilinear"
    )
    corners = 4 * torch.randint(5, (count, 2), generator=random)
    for image, (y, x) in zip(images, corners, strict=True):
        if marked:
            image[:, y : y + 8, x : x + 8] = RED
    return images, corners.numpy()


def red_reader(*, signed=False):
    """Four of 40 channels see pure red, and the head reads only those."""
    with seeded_torch(0):
        conv, head = nn.Conv2d(3, 40, 4, stride=4), nn.Linear(40, 2)
    with torch.no_grad():
        conv.weight[:4], conv.bias[:4] = (2 * RED - 1) / 16, -0.5
        head.weight.zero_()
        head.weight[1, :4], head.bias[:] = 20, torch.tensor([1.0, 0])
        if signed:
            conv.weight[4:] *= -1
    act = nn.LeakyReLU(0.01) if signed else nn.ReLU()
    pool = nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(OrderedDict(conv=conv, act=act, pool=pool, flat=nn.Flatten(), head=head))


def linear(weights):
    head = nn.Linear(len(weights), 1, bias=False)
    head.weight.data = torch.tensor(weights).float()[None]
    return nn.Sequential(OrderedDict(layer=nn.Identity(), head=head))


@pytest.fixture(scope="module")
def found():
    plain = pictures(12, marked=False, seed=1)[0]
    labelled = {"plain": plain, "red": RED.expand(6, 3, 24, 24)}
    return cl.discover(red_reader(), pictures(30)[0], random=plain, name_from=labelled)


@pytest.mark.parametrize("method", ["auto", "ace", "kmeans"])
def test_a_planted_patch_leads(method):
    images, corners = pictures(30)
    result = cl.discover(red_reader(), images, method=method, count=5)
    assert (result.layer, result.target) == ("act", 1)
    assert result.drops[0] > 1 and result.q_values[0] < 0.01 and result.stability[0] > 0.9
    assert len(result.firings[0]) == 4
    for firing in result.firings[0]:
        peak = 4 * np.array(np.unravel_index(firing.heat.argmax(), firing.heat.shape))
        assert ((peak - corners[firing.input]) // 8 == 0).all()
    assert result.closest[0][0].startswith(b"\xff\xd8")


def test_principal_components_are_the_planted_axes():
    inputs = np.random.default_rng(0).normal(size=(600, 5)) * [1, 9, 1, 4, 1] + [0, 20, 50, -20, 0]
    result = cl.discover(linear([0, 1, 0, -0.1, 0]), inputs, layer="layer", method="pca", count=2)
    assert result.concepts.directions == pytest.approx(np.eye(5)[[1, 3]] * [[1], [-1]], abs=0.1)


def test_deleting_the_patch_removes_the_class_and_keeping_it_suffices(found):
    delete, keep = found.curves.delete, found.curves.keep
    assert delete["top"][:2].tolist() == [1, 0] and keep["top"][:2].tolist() == [0, 1]
    assert delete["top"][3] < delete["random"][3] < delete["reversed"][3]
    assert found.completeness > 0.99 and found.importance[0] == pytest.approx(1, abs=0.1)


def test_other_examples_give_selectivity_and_a_name(found):
    assert found.selectivity[0] == 1 and found.suggestions[0] == (("red", 1.0),)
    assert found.to_frame().suggestion[0] == "red"


def test_a_linear_head_has_closed_forms():
    """Its total indices are tₖ²/Σt², where tₖ is a concept's part of the score."""
    weights, row = np.array([3.0, -2, 1, 0.5]), np.array([1, 1.2, 2, 4])
    given = cl.Concepts(np.eye(4)[:3], names=list("abc"), layer="layer")
    result = cl.discover(linear(weights), np.tile(row, (16, 1)), concepts=given)
    parts = (weights * row)[[0, 2, 1]]
    assert result.names == ("a", "c", "b")
    assert result.importance == pytest.approx(parts**2 / (parts**2).sum(), abs=0.02)
    assert result.drops == pytest.approx(parts, abs=1e-5)
    assert result.effects == pytest.approx(2 * weights[[0, 2, 1]] / np.linalg.norm(weights))
    assert result.tcav_scores.tolist() == [1, 1, 0]
    assert result.interactions["a", "c"] == pytest.approx(0, abs=1e-5)


def test_completeness_is_the_share_of_squares_that_the_concepts_carry():
    """Each row holds one of two concepts, so a decoder cannot guess the missing one."""
    inputs, given = np.eye(2)[np.arange(120) % 2], cl.Concepts([[1, 0]], layer="layer")
    result = cl.discover(linear([2.0, 1.0]), inputs, concepts=given)
    share = result.curves.delete_score["top"][0] - 1  # Of held-out rows that hold the first.
    assert result.completeness == pytest.approx(4 * share / (3 * share + 1), abs=1e-5)


def test_concepts_that_act_only_together():
    class Product(nn.Module):
        def forward(self, x):
            return x[:, :1] * x[:, 1:2]

    model = nn.Sequential(OrderedDict(layer=nn.Identity(), head=Product()))
    given = cl.Concepts(np.eye(2), names=["a", "b"], layer="layer")
    game = cl.discover(model, torch.tensor([[2.0, 3]] * 8), concepts=given).interactions
    assert (game["a"], game["b"], game["a", "b"]) == pytest.approx((0, 0, 6))


def test_p_values_are_calibrated_when_the_head_ignores_the_concepts():
    """Real clusters exist, but untrained heads favour none: 5% should reach 0.05."""
    images, model, p_values = pictures(10)[0], red_reader(), []
    for seed in range(30):
        with seeded_torch(seed):
            model.head = nn.Sequential(nn.Linear(40, 16), nn.ReLU(), nn.Linear(16, 2))
        p_values.append(cl.discover(model, images, layer="act", method="pca", seed=seed).p_values)
    p_values = np.concatenate(p_values)
    for level in (0.05, 0.5):
        error = np.sqrt(level * (1 - level) / len(p_values))
        assert abs((p_values <= level).mean() - level) < 3 * error


def test_the_null_is_that_of_drawn_directions():
    random = np.random.default_rng(0)
    gradient, drawn = random.normal(size=9), random.normal(size=(40_000, 9))
    live = np.arange(9) < 7
    effects, p_values = against_random_directions(drawn, gradient, live)
    assert effects.std() == pytest.approx(1, abs=0.02)
    assert np.quantile(p_values, [0.01, 0.05, 0.5]) == pytest.approx([0.01, 0.05, 0.5], rel=0.15)


def test_held_out_inputs_form_nothing():
    """Each input has a channel of its own, so a direction shows which inputs formed it."""
    result = cl.discover(linear(np.ones(12)), torch.eye(12), layer="layer", method="kmeans")
    assert (np.abs(result.concepts.directions).max(axis=0) > 1e-3).sum() == 12 - result.held_out
    assert result.completeness == pytest.approx(0, abs=1e-4)


def test_non_negative_scores_match_scipy():
    random = np.random.default_rng(0)
    directions = cl.Concepts(random.random((5, 12)), layer="layer").directions
    vectors = random.normal(size=(20, 12)) + 0.5
    expected = np.array([nnls(directions.T, each)[0] for each in vectors])
    scores = encode(torch.from_numpy(vectors), directions, "non_negative")
    assert scores.numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("method", "coding"), [("pca", "signed"), ("kmeans", "nearest")])
def test_concepts_that_are_given_back_keep_their_coding(method, coding, tmp_path):
    model, inputs = linear([1.0, -2, 3, 1]), np.random.default_rng(0).normal(size=(60, 4))
    first = cl.discover(model, inputs, layer="layer", method=method, count=3)
    stored = cl.load(cl.save(first.concepts, tmp_path / "concepts"))
    again = cl.discover(model, inputs, concepts=stored)
    assert again.concepts.coding == coding
    assert dict(zip(again.names, again.drops, strict=True)) == pytest.approx(
        dict(zip(first.names, first.drops, strict=True))
    )
    assert again.completeness == pytest.approx(first.completeness)


def test_a_large_dictionary_is_screened_and_corrected_as_a_whole():
    atoms = np.vstack([np.random.default_rng(0).normal(size=(199, 40)), np.arange(40) < 4])
    given = cl.Concepts(atoms, layer="act")
    model, images = red_reader(), pictures(12)[0]
    result = cl.discover(model, images, concepts=given, count=4)
    assert result.names[0] == "concept 199" and len(result.names) == 4
    live = (model[:2](images).amax(dim=(0, 2, 3)) > 0).numpy()
    units = cl.Concepts(atoms[:, live], layer="act").directions
    cosines = units @ units[-1]  # The last atom is the gradient itself.
    p_values = beta.sf(cosines**2, 0.5, (live.sum() - 1) / 2)
    rows = [given.names.index(name) for name in result.names]
    assert result.q_values == pytest.approx(false_discovery_control(p_values)[rows], abs=1e-6)


def test_directions_over_a_whole_layer():
    flat = (np.arange(40) < 4).repeat(36)
    given = cl.Concepts(flat, layer="act")
    result = cl.discover(red_reader(), pictures(8)[0], concepts=given)
    assert result.drops[0] == pytest.approx(20 * 4 * 0.5 / 9, rel=1e-3)


def test_negative_values_need_no_choice_but_refuse_plain_nmf():
    model, images = red_reader(signed=True), pictures(12)[0]
    result = cl.discover(model, images)
    assert result.method == "signed_nmf" and result.curves.delete["top"][1] == 0
    with pytest.raises(cl.ConceptLensError, match="after a ReLU"):
        cl.discover(model, images, method="nmf")


def test_a_layer_without_a_map_is_read_by_crops():
    images, corners = pictures(12)
    result = cl.discover(red_reader(), images, layer="flat", count=3)
    for firing in result.firings[0]:
        y, x = (corners[firing.input] + 4) // 6
        assert firing.heat[y, x] > firing.heat.mean()


def test_many_inputs_are_sampled_and_keep_their_positions(monkeypatch):
    monkeypatch.setattr(searched, "_MOST_INPUTS", 12)
    images, corners = pictures(40)
    result = cl.discover(red_reader(), images, count=3)
    assert result.inputs == 12 and "12 of the 40" in " ".join(result.notes)
    for firing in result.firings[0]:
        assert firing.heat[tuple(corners[firing.input] // 4)] > 0.9


def test_phrases_with_a_planted_word_lead():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.counts, self.head = nn.Identity(), nn.Linear(len(vocabulary), 2, bias=False)
            self.head.weight.data.zero_()[1, 0] = 5

        def forward(self, texts):
            rows = [[float(word in text.split()) for word in vocabulary] for text in texts]
            return self.head(self.counts(torch.tensor(rows)))

    vocabulary, random = ["superb", *"abcdefg"], np.random.default_rng(0)
    texts = [" ".join(random.permutation(vocabulary)) for _ in range(20)]
    result = cl.discover(Words(), texts, layer="counts", count=8)
    assert all("superb" in phrase and len(phrase.split()) == 5 for phrase in result.closest[0])
    firing = result.firings[0][0]
    assert firing.heat[firing.words.index("superb")] == pytest.approx(firing.heat.max(), abs=0.1)


def test_phrases_stay_within_clauses():
    words = ["dull", ",", "but", "a", "very", "fine", "cast", "saves", "it."]
    assert phrase_spans(words) == [(0, 1), (2, 7), (4, 9)]
    assert phrase_spans(["..."]) == [(0, 1)] and phrase_spans([]) == [(0, 0)]


def test_ace_filters_as_in_the_paper():
    assert ace.recurs(26, 26, 50) and ace.recurs(51, 13, 50) and ace.recurs(101, 1, 50)
    assert not (ace.recurs(50, 25, 50) or ace.recurs(100, 12, 50))
    masks = ace.superpixels((pictures(1)[0][0].permute(1, 2, 0) * 255).byte().numpy())
    assert np.any(masks, axis=0).all() and np.sum(masks, axis=0).max() > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": pictures(7)[0]}, "at least 8"),
        ({"inputs": torch.ones(8, 3, 24, 24) * RED}, "more varied"),
        ({"inputs": pictures(8, marked=False)[0], "layer": "conv"}, "no gradient at the layer"),
        ({"method": "nfm"}, "Unknown method"),
        ({"count": 0}, "count is 0"),
        ({"target": 7}, "7"),
        ({"layer": ["conv", "act"]}, "one layer"),
        ({"name_from": {"red": pictures(2)[0]}}, "second named set"),
        ({"concepts": cl.Concepts(np.eye(3), layer="act")}, "3 wide"),
        ({"concepts": cl.Concepts(np.eye(40), layer="act"), "method": "pca"}, "Leave both out"),
    ],
)
def test_mistakes_name_a_remedy(options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.discover(red_reader(), **{"inputs": pictures(8)[0], **options})


def test_no_cluster_survives_when_inputs_share_nothing():
    with pytest.raises(cl.ConceptLensError, match="Ask for fewer"):
        cl.discover(linear(np.ones(12)), torch.eye(12), layer="layer", method="ace")


def test_editing_keeps_only_the_figures_that_still_hold(found, tmp_path):
    named = found.rename({"concept 1": "red"})
    assert named.names[0] == named.interactions.players[0] == "red"
    edited = named.drop("concept 2").merge("concept 3", "concept 4", name="background")
    assert edited.names[:3] == ("red", "background", "concept 5")
    assert edited.drops[0] == found.drops[0] and edited.drops[2] == found.drops[4]
    assert np.isnan(edited.p_values[1]) and edited.curves is edited.completeness is None
    total = found.concepts.directions[2:4].sum(axis=0)
    assert edited.concepts.directions[1] == pytest.approx(total / np.linalg.norm(total))
    for result in (found, edited):
        cl.save(result, tmp_path / "saved")
        assert repr(cl.load(tmp_path / "saved")) == repr(result)
    again = cl.discover(red_reader(), pictures(10, seed=5)[0], concepts=edited.concepts)
    assert again.names[0] == "red" and np.isfinite(again.p_values).all()
    for mistake in (
        lambda: named.rename({"concept 2": "red"}),
        lambda: named.drop("blue"),
        lambda: named.drop(*named.names),
        lambda: named.merge("red"),
    ):
        with pytest.raises(cl.ConceptLensError):
            mistake()


def test_a_seed_fixes_the_result_and_global_generators_rest():
    images, model, state = pictures(10)[0], red_reader(), torch.get_rng_state()
    first, second = (cl.discover(model, images, count=3, seed=4).to_frame() for _ in range(2))
    assert first.equals(second) and torch.equal(state, torch.get_rng_state())


def test_the_command_finds_concepts_that_tcav_then_uses(command, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    return nn.Sequential(nn.Conv2d(3, 40, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1),\n"
        "                         nn.Flatten(), nn.Linear(40, 2))\n"
    )
    weights = zip(
        ("0.weight", "0.bias", "4.weight", "4.bias"), red_reader().parameters(), strict=True
    )
    torch.save({name: each.detach() for name, each in weights}, tmp_path / "net.pt")
    marked = pictures(30)[0]
    mixed = torch.cat([pictures(10, seed=1)[0], pictures(20, marked=False, seed=2)[0]])
    for name, images in (("marked", marked), ("mixed", mixed)):
        (tmp_path / name).mkdir()
        for k, image in enumerate(images):
            pixels = (image.permute(1, 2, 0) * 255).byte().numpy()
            Image.fromarray(pixels).save(tmp_path / name / f"{k}.png")
    shared = ("net.py:build", "--weights", "net.pt", "--inputs", "marked", "--target", 1, "--json")
    shared += ("--normalisation", "0/1")
    run = command("discover", *shared, "--out", "found")
    assert run.status == 0, run.err
    top = json.loads(run.out)["rows"][0]
    assert top["importance"] > 0.9 and top["q_value"] < 0.01
    saved = ("--concepts", "found/result.conceptlens")
    run = command("tcav", *shared, *saved, "--random", "mixed", "--out", "tested")
    assert run.status == 0, run.err
    assert [json.loads(run.out)["rows"][0][key] for key in ("concept", "score")] == ["concept 1", 1]
    run = command("discover", *shared, "--concepts", "tested/result.conceptlens")
    assert run.status == 2 and "result of discover" in run.err
    state = torch.load(tmp_path / "net.pt")
    torch.save(state | {"0.weight": state["0.weight"].flip(0)}, tmp_path / "net.pt")
    for name in ("tcav", "discover"):
        run = command(name, *shared, *saved, "--random", "mixed")
        assert run.status == 2 and "other weights" in run.err
