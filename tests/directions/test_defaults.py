"""Where a default could mislead, it gives the right value or refuses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.directions.importance import integrated
from conceptlens.directions.tcav import significance

QUIET = {"progress": False}
with seeded_torch(0):
    NOISE = torch.randn(300, 40)
AXES = torch.eye(40)


class Head(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def ending_in(function):
    return nn.Sequential(nn.Identity(), Head(function))


@pytest.mark.parametrize("as_pairs", [False, True])
def test_an_absent_concept_is_at_its_level_in_the_examples_without_it(as_pairs, tmp_path):
    model = ending_in(lambda a: (a[:, 0] - 5) * (a[:, 1] - 5))  # Absence is 5, and presence 7.
    plain = 5 + 0.1 * (NOISE - NOISE.mean(dim=0))
    sets = {"a": plain + 2 * AXES[0], "b": plain + 2 * AXES[1]}
    given = {"concepts": sets, "random": plain, "method": "mean_difference"}
    if as_pairs:
        given = {"pairs": {name: (plain, marked) for name, marked in sets.items()}}
    x = 5 + 2 * AXES[0] + 2 * AXES[1]
    found = cl.tcav(model, x + plain[:4] - 5, layers="0", shuffles=19, **given, **QUIET)
    cavs = cl.load(cl.save(found.cavs["0"], tmp_path / "cavs"))

    e = cl.concept_interactions(model, x, concepts=cavs, **QUIET)
    np.testing.assert_allclose(e.interactions.dividends[1:], [0, 0, 4], atol=1e-3)
    only_b = 5 + 2 * AXES[1:2]
    ics = cl.integrated_sensitivity(model, only_b, concepts=cavs["a"], **QUIET)
    assert ics.values == pytest.approx([0], abs=1e-3)


def test_the_integral_takes_as_many_steps_as_it_needs_or_refuses(monkeypatch):
    options = {"concepts": cl.Concepts(AXES[:1], layer="0"), "baseline_activations": 0, **QUIET}
    steep = ending_in(lambda a: torch.sigmoid(400 * (a[:, 0] - 0.5)))
    found = cl.integrated_sensitivity(steep, AXES[:1], **options)
    assert found.values == pytest.approx([1], abs=0.05) and found.steps > 50
    monkeypatch.setattr(integrated, "_MOST_STEPS", 100)
    jumping = ending_in(lambda a: 0.01 * a[:, 0] + (a[:, 0] > 0.5))
    with pytest.raises(cl.ConceptLensError, match="Use reference="):
        cl.integrated_sensitivity(jumping, AXES[:1], **options)


def test_a_lone_effect_among_many_tests_can_be_significant(monkeypatch):
    monkeypatch.setattr(significance, "_MANY_EXAMPLES", 10)  # The usual number is then 1,999.
    unused = NOISE[:110] * (1 - AXES[0])
    concepts = cl.Concepts(torch.cat([AXES[:1], unused]), layer="0")
    model = ending_in(lambda a: a[:, 0])
    found = cl.tcav(model, NOISE[:1], concepts=concepts, random=NOISE[:20], **QUIET)
    assert np.flatnonzero(found.significant).tolist() == [0]


def test_a_test_that_finds_nothing_says_what_it_could_hide():
    model, sets = ending_in(lambda a: a[:, 0]), {"other": NOISE[:50] + 3 * AXES[1]}
    found = cl.tcav(model, NOISE[:4], concepts=sets, random=NOISE[50:], layers="0", **QUIET)
    assert f"reach {np.abs(found.effect_intervals).max():.1f} standard" in found.summary()
    assert "any size would be missed" in replace(found, null=found.null[..., :9]).summary()


def test_pairs_too_few_to_be_significant_are_refused():
    pairs = NOISE[:5], NOISE[:5] + AXES[0]
    with pytest.raises(cl.ConceptLensError, match="at least 6"):
        cl.tcav(ending_in(lambda a: a[:, 0]), NOISE[:4], pairs=pairs, layers="0", **QUIET)


def test_files_are_paired_by_name_where_a_suffix_changes_their_order(tmp_path):
    pixels = np.random.default_rng(0).integers(200, size=(12, 4, 4, 3), dtype=np.uint8)
    for folder, suffix, red in (("plain", "", 0), ("same", "", 9), ("suffixed", "_marked", 9)):
        (tmp_path / folder).mkdir()
        for k, each in enumerate(pixels + np.uint8([red, 0, 0])):
            Image.fromarray(each).save(tmp_path / folder / f"{k}{suffix}.png")
    model = cl.ModelBundle(
        name="red",
        model=ending_in(lambda a: a[:, 0].sum(dim=(1, 2))),
        preprocess=lambda image: torch.tensor(np.array(image)).permute(2, 0, 1) / 255,
    )
    same, suffixed = (
        cl.tcav(model, tmp_path / "plain", pairs=(tmp_path / "plain", tmp_path / side), layers="0")
        for side in ("same", "suffixed")
    )
    assert suffixed.effects == pytest.approx(same.effects) and suffixed.significant.all()


def test_an_unused_concept_contrasts_with_one_that_lowers_the_score():
    lowered, ignored = ending_in(lambda a: -a[:, 0]), ending_in(lambda a: a[:, 1])
    options = {"concepts": {"c": NOISE[:50] + 5 * AXES[0]}, "random": NOISE[50:], "layers": "0"}
    assert cl.model_contrast(lowered, ignored, NOISE[:9], **options, **QUIET).contrasts == -0.5


def test_directions_that_cancel_do_not_inflate_a_drop():
    directions = torch.stack([AXES[1] + 0.02 * AXES[0], -AXES[1] + 0.02 * AXES[0], AXES[2]])
    inputs = AXES[0] + AXES[2] + 0.01 * NOISE[:20]
    model = ending_in(lambda a: a[:, 1] + a[:, 2])  # It is about 1, all from the third direction.
    found = cl.discover(model, inputs, concepts=cl.Concepts(directions, layer="0"), **QUIET)
    assert found.names[0] == "concept 2"
    assert found.drops == pytest.approx([1, 0], abs=0.05)


def test_a_word_with_two_counterparts_is_not_guessed():
    def scorer(texts):  # It dislikes bad grammar, and ignores gender.
        return [0.1 if text.endswith(" his") else 0.9 for text in texts]

    texts = ["I saw her", "I met her", "he left", "she came"]
    swap = [["he", "his", "him"], ["she", "her", "her"]]
    found = cl.causal_effect(scorer, texts, swap=swap, **QUIET)
    assert found.effect("intervention").item() == 0 and found.inputs == 2


def test_a_vae_without_labels_or_that_fails_its_checks_is_refused():
    model, colour = ending_in(lambda a: a[:, :2]), NOISE[:, 2] > 0
    with pytest.raises(cl.ConceptLensError, match="Give labels="):
        cl.causal_effect(model, NOISE, concept_labels=colour, epochs=1, **QUIET)
    with pytest.raises(cl.ConceptLensError, match="No effect can be estimated"):
        cl.causal_effect(model, NOISE, concept_labels=colour, labels=[0] * 300, epochs=1, **QUIET)


def test_debiasing_refuses_to_return_noise_or_one_direction_under_two_names():
    model, labels = ending_in(lambda a: a[:, :2]), (NOISE[:, 0] > 0).long()
    with pytest.raises(cl.ConceptLensError, match="does not clearly predict 'unrelated'"):
        cl.debiased_cavs(model, NOISE, {"unrelated": NOISE[:, 1]}, labels, layer="0", **QUIET)
    two = {"brown": labels + NOISE[:, 1], "small": labels + NOISE[:, 2]}
    with pytest.raises(cl.ConceptLensError, match="one line"):
        cl.debiased_cavs(model, NOISE, two, labels, layer="0", **QUIET)


def test_a_cut_out_with_an_opaque_alpha_channel_is_refused():
    scenes = {"sky": [Image.new("RGB", (8, 8), "blue")], "grass": [Image.new("RGB", (8, 8))]}
    objects = {name: [Image.new("RGBA", (8, 8), name)] for name in ("red", "green")}
    with pytest.raises(cl.ConceptLensError, match="no transparency"):
        cl.paste_objects(objects, scenes, per_pair=1, size=16)
