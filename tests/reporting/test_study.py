import io

import matplotlib
import numpy as np
import pytest
import torch

import conceptlens as cl
from conceptlens.interactions.study.result import METRICS, Study, compare_studies

MARKUP = ('<img src=x onerror="alert(1)">' * 4, r"$\broken{$")


def study(earlier=("early",), orders=4, **changes):
    """Checkpoint k of n has the value s·k/n/10 at order s, ± 0.01, with a spread of 0.05."""
    count = len(earlier) + 1
    values = np.outer(np.arange(1, count + 1) / count, np.arange(1, orders + 1)) / 10
    by_order = {"floor": np.full_like(values, 1e-3)}
    for name in METRICS:
        by_order |= {
            name: values.copy(),
            f"{name} low": values - 0.01,
            f"{name} high": values + 0.01,
            f"{name} spread": np.full_like(values, 0.05),
            f"{name} left_out": np.zeros_like(values),
        }
    fields = {
        "checkpoints": (*earlier, "final"),
        "players": tuple(f"p{k}" for k in range(orders)),
        "by_order": by_order,
        "by_concept": {},
        "by_sample": {"strength": np.ones((count, 1, orders))},
        "histogram": np.tile([0.75, *[0] * 18, 0.25], (count, 1)),
        "curve": np.tile(1 / np.arange(1, 2**orders), (count, 1)),
        "omitted": {},
        "samples": 8,
        "noise": 1.0,
        "draws": 5,
        "tau": 2.0,
        "attack": None,
        "model": "planted",
        "score": "log-odds",
        "baseline": "tau",
        "seed": 0,
    }
    return Study(**fields | changes)


def panels(result):
    return {axes.get_title("left"): axes for axes in cl.plot(result).axes}


def lines(axes):
    return {line.get_label(): list(line.get_ydata()) for line in axes.lines}


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def test_variance_has_its_floor_and_both_laws_of_growth():
    drawn = panels(study())
    variance = lines(drawn["Variance under noise"])
    assert drawn["Variance under noise"].get_yscale() == "log"
    assert variance["Rounding floor²"] == pytest.approx([1e-6] * 4)
    assert variance["Independent noise, 2ˢ"] == pytest.approx([0.1, 0.2, 0.4, 0.8])
    assert variance["Theorem 3"] == pytest.approx([0.4 * (1.25**s - 1) for s in (1, 2, 3, 4)])
    assert lines(drawn["Strength"])["Rounding floor"] == pytest.approx([1e-3] * 4)
    assert list(lines(drawn["Similarity to the final model"])) == ["early"]
    assert "Theorem 3" not in lines(panels(study(tau=None))["Variance under noise"])


def test_bands_are_the_final_models_spread_and_interval():
    spread, interval = panels(study())["Stability"].patches
    for band, half in ((spread, 0.05), (interval, 0.01)):
        x, y = band.get_xy().T
        assert y[x == 3] == pytest.approx([0.3 - half, 0.3 + half])


def test_a_line_breaks_where_a_value_is_missing(show):
    result = study(())
    result.by_order["stability"][0, 2] = np.nan
    result.by_order["consistency left_out"][0] = [0, 2, 1, 0]
    result.by_order["adversarial"][:] = np.nan
    assert [list(line.get_xdata()) for line in panels(result)["Stability"].lines] == [[1, 2], [4]]
    page = show(result)
    assert card(page, "Stability").locator("g.joined").count() == 2
    assert card(page, "Sensitivity to attack").count() == 0
    text = card(page, "Left out").inner_text()
    assert "Stability. No value at order 3." in text
    assert "Concepts left out: 3 in the final model" in text
    assert "no earlier checkpoint" in text


def test_twenty_checkpoints_darken_in_order_under_a_short_key(show):
    page = show(study([f"epoch {k}" for k in range(19)]))
    chart = card(page, "Stability")
    strokes = chart.locator("g:is(.thin, .joined) polyline").evaluate_all(
        "all => all.map(e => getComputedStyle(e).stroke.match(/\\d+/g).map(Number))"
    )
    lightness = (np.array(strokes) / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722]
    assert len(strokes) == 20
    assert np.all(np.diff(lightness) < 0)
    keys = chart.locator(".key").all_inner_texts()
    assert keys[2:] == [*(f"epoch {k}" for k in range(0, 19, 3)), "final"]


def test_a_comparison_overlays_final_models_of_different_sizes():
    drawn = panels(compare_studies({"small": study(orders=1), "large": study(orders=3)}))
    assert lines(drawn["Stability"]) == {"small": [0.1], "large": [0.1, 0.2, 0.3]}
    assert "Similarity to the final model" not in drawn


def test_names_stay_text_and_fit_a_phone(show):
    one = study(MARKUP, orders=1, model=MARKUP[0])
    results = one, compare_studies({MARKUP[0]: one, MARKUP[1]: study()})
    page = show(*results)
    assert all(
        name in text for text in page.locator("article").all_inner_texts() for name in MARKUP
    )
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth - innerWidth") == 0
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cl.plot(one).savefig(drawing, format="svg")
    assert f"{MARKUP[1]}</text>" in drawing.getvalue()


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_a_real_study_says_why_a_metric_is_omitted(show, weight):
    model = torch.nn.Linear(3, 2)
    model.load_state_dict({"weight": weight * torch.eye(2, 3), "bias": torch.zeros(2)})
    inputs = torch.arange(12.0).reshape(4, 3)
    result = cl.study(model, inputs, [0, 1, 0, 1], reference=inputs, attack=None, progress=False)
    assert result.omitted["adversarial"] in card(show(result), "Left out").inner_text()
    assert "Sensitivity to attack" not in panels(result)
