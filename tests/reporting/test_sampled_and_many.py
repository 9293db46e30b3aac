import numpy as np
import pytest

import conceptlens as cl
from conceptlens.reporting import whatif

NAME = "<b>$x^$"


def model(texts):
    return [2.0 * (NAME[1] in text) * ("w1 " in text) + ("w7" in text) for text in texts]


@pytest.fixture(scope="module")
def sampled():
    return cl.explain(model, " ".join(["b", *(f"w{k}" for k in range(1, 40))]), budget=700)


def test_the_page_holds_only_scores_that_were_run(sampled):
    masks = ("".join(map(str, mask.astype(int))) for mask in sampled.sampling.coalitions)
    assert whatif.known_scores(sampled)["listed"] == dict(
        zip(masks, sampled.sampling.values, strict=True)
    )
    drawn, _ = whatif.scored_masks(sampled, limit=600)
    held_out = sampled.sampling.coalitions[sampled.sampling.held_out]
    assert sorted(drawn.tolist()) == sorted(held_out.tolist())


def test_a_poor_fit_warns_and_a_good_one_does_not(show, sampled):
    page = show(sampled)
    assert page.locator(".warning").count() == 0
    assert "±" in page.locator("button.ranked").first.inner_text()
    parity = cl.explain(lambda x: x.sum(axis=1) % 2, np.ones(20), baseline=0, budget=300)
    assert "poor" in show(parity).locator("h1.warning").inner_text()


@pytest.mark.parametrize("function", [lambda x: x[:, 0], lambda x: 0 * x[:, 0]])
def test_many_inputs_and_baselines_fit_a_phone_and_keep_text(show, function):
    options = {"players": [NAME, "other"]}
    results = (
        cl.explain_many(function, np.ones((2, 2)), baseline="zero", **options),
        cl.compare_baselines(function, np.ones(2), baselines={NAME: 0, "b": 2}, **options),
    )
    page = show(*results)
    assert NAME in page.inner_text("main")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    for result in results:
        assert cl.plot(result)._repr_png_().startswith(b"\x89PNG")
