from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import conceptlens as cl

WIDTH = 30
RANDOM = np.random.default_rng(0)
INPUTS, POOL = (torch.tensor(RANDOM.normal(size=(count, WIDTH))).float() for count in (20, 200))
SETS = {
    name: torch.tensor(RANDOM.normal(size=(40, WIDTH)) + 6 * np.eye(WIDTH)[column]).float()
    for column, name in enumerate(["picture", "<caption>"])
}
OPTIONS = {"concepts": SETS, "random": POOL, "layers": "features", "shuffles": 499}


def reader_of(column, layer="features"):
    head = nn.Linear(WIDTH, 1, bias=False)
    head.weight.data = torch.eye(WIDTH)[[column]]
    return nn.Sequential(OrderedDict({layer: nn.Identity(), "head": head}))


def test_each_concept_scores_in_the_model_that_reads_it():
    result = cl.model_contrast(reader_of(0), reader_of(1), iter(INPUTS), **OPTIONS)
    assert result.contrasts.ravel().tolist() == [0.5, -0.5]
    swapped = cl.model_contrast(reader_of(1), reader_of(0), INPUTS, **OPTIONS)
    assert np.array_equal(swapped.contrasts, -result.contrasts)
    same = cl.model_contrast(reader_of(0), reader_of(0), INPUTS, **OPTIONS)
    assert not same.contrasts.any() and "the same" in same.summary()


def test_how_insignificant_scores_count():
    zero, half, keep = (
        cl.model_contrast(reader_of(0), reader_of(1), INPUTS, insignificant=rule, **OPTIONS)
        for rule in ("zero", "half", "keep")
    )
    assert zero.scores[..., 0].tolist() == [[1, 0], [0, 1]]
    assert half.scores[..., 0].tolist() == [[1, 0.5], [0.5, 1]] and "as 0.5" in half.summary()
    assert np.array_equal(keep.scores[1], cl.tcav(reader_of(1), INPUTS, **OPTIONS).scores)


def test_planted_directions_in_layers_of_different_names():
    first, second = (
        cl.Concepts(np.eye(WIDTH)[:2], names=list(SETS), layer=layer) for layer in ("a", "b")
    )
    models = reader_of(0, "a"), reader_of(1, "b")
    result = cl.model_contrast(
        *models, INPUTS, concepts=first, second_concepts=second, random=POOL, shuffles=199
    )
    assert result.layers == ("a / b",) and result.contrasts.ravel().tolist() == [0.5, -0.5]
    assert not result.tests[0].sensitivities[1].any() and not result.tests[1].sensitivities[0].any()
    with pytest.raises(cl.ConceptLensError, match="belong to one model"):
        cl.model_contrast(*models, INPUTS, concepts=first, random=POOL)
    with pytest.raises(cl.ConceptLensError, match="concepts differ"):
        cl.model_contrast(
            *models, INPUTS, concepts=first, second_concepts=second["picture"], random=POOL
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": 1}, "Give a pair"),
        ({"second_layers": ["features", "head"]}, "same number for each"),
        ({"insignificant": "drop"}, "Choose from"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.model_contrast(reader_of(0), reader_of(1), INPUTS, **OPTIONS, **options)


MASKS = RANDOM.random((6, 20, 20)) < 0.2
MAPS = RANDOM.normal(size=(2, 6, 3, 20, 20))


def test_an_oracle_scores_one_and_a_blind_method_zero():
    speck = np.zeros_like(MASKS)
    speck[:, 3, 4] = True
    for masks in (MASKS, speck):
        assert cl.attribution_contrast(masks, ~masks, masks=masks).contrasts.item() == 1
        assert cl.attribution_contrast(~masks, masks, masks=masks).contrasts.item() == -1
    assert cl.attribution_contrast(MAPS[0], MAPS[0], masks=MASKS).contrasts.item() == 0
    assert cl.attribution_contrast(MASKS, 0 * MASKS, masks=MASKS).contrasts.item() == 1


def test_maps_against_the_formula():
    def inside(attribution, mask):
        plane = np.maximum(attribution, 0).sum(axis=0)
        scaled = (plane - plane.min()) / (np.percentile(plane, 99) - plane.min())
        return np.minimum(scaled, 1)[mask].mean()

    gaps = [inside(MAPS[0, k], MASKS[k]) - inside(MAPS[1, k], MASKS[k]) for k in (0, 2, 3, 5)]
    tensors = torch.tensor(MAPS, requires_grad=True)
    result = cl.attribution_contrast(*tensors, masks=MASKS[:, None], correct=[1, 0, 1, 1, 0, 1])
    assert result.contrasts.item() == pytest.approx(np.mean(gaps))
    assert result.standard_errors.item() == pytest.approx(np.std(gaps, ddof=1) / 2)
    raw = cl.attribution_contrast(-3.0 * MASKS, 2.0 * MASKS, masks=MASKS, normalise=False)
    assert raw.contrasts.item() == -5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": MASKS[:, 1:]}, "same size"),
        ({"masks": MASKS * 0.5}, "booleans"),
        ({"masks": MASKS & False}, "input 0 is empty"),
        ({"correct": np.zeros(6)}, "keep at least 2"),
        ({"first": MAPS[0] * np.nan}, "NaN"),
        ({"first": MAPS[0, 0, 0]}, r"Give \(n, h, w\)"),
    ],
)
def test_bad_maps(options, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.attribution_contrast(**{"first": MAPS[0], "second": MAPS[1], "masks": MASKS} | options)


def test_saved_plotted_and_reported(tmp_path):
    names = ("$a$_{", "<i>")
    for result in (
        cl.model_contrast(reader_of(0), reader_of(1), INPUTS, names=names, **OPTIONS),
        cl.attribution_contrast(*MAPS, masks={"<caption>": MASKS}, names=names),
    ):
        loaded = cl.load(cl.save(result, tmp_path / result.layers[0]))
        assert repr(loaded) == repr(result)
        cl.plot(loaded).savefig(tmp_path / "contrast.png", dpi=30)
        page = cl.report(loaded).html
        assert "&lt;caption&gt;" in page and "<i>" not in page
