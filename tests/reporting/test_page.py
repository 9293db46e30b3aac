import re
from dataclasses import replace

import numpy as np
import pytest

import conceptlens as cl
from conceptlens.inputs.views import CloudView, SeriesView, TextView
from conceptlens.reporting import passages, scenes
from conceptlens.reporting.figures import Axis
from conceptlens.reporting.sections.games import order_chart
from conceptlens.reporting.style import abridged, number


def test_the_page_opens_with_the_finding_and_then_the_notes(planted):
    result = planted.explanation(("Dr. No", "b", "c"), notes=("Mind the baseline.",))
    html = cl.report(result).html
    body = re.sub("<[^>]*>", "", html.partition("<body>")[2])
    assert " ".join(body.split()).startswith(
        f"Why this prediction? {result.summary()} Mind the baseline."
    )
    assert 'by 4.<span class="detail">' in html
    assert "default-src &#39;none&#39;" in html
    assert "unsafe-" not in html


def test_saving_writes_utf8_and_spells_out_what_cannot_be_shown(planted, tmp_path):
    report = cl.report(planted.explanation(("é\ud800", "a\u202eb", "c")))
    saved = report.save(tmp_path / "new" / "page.html").read_text(encoding="utf-8")
    assert saved == report.html
    assert r"é\ud800" in saved
    assert "\u202e" not in saved
    with pytest.raises(cl.ConceptLensError, match="Cannot write"):
        report.save(tmp_path)


def test_a_loaded_result_gives_the_same_page(planted, tmp_path):
    result = planted.explanation(view=planted.view("image"))
    cl.save(result, tmp_path / "result")
    assert cl.report(cl.load(tmp_path / "result")).html == cl.report(result).html


@pytest.mark.parametrize(
    ("given", "message"), [((), "at least one"), (([],), "own argument"), ((3,), "type int")]
)
def test_what_is_no_result_is_refused(given, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.report(*given)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("level", [0.0, 7.0, 1e30])
def test_a_constant_game_and_a_flat_input_are_drawn(planted, level):
    game = cl.harsanyi(np.full(8, level))
    flat = {"concepts": (), "active_interactions": game, "intercept": level, "prediction": level}
    cloud = CloudView(np.ones((3, 3)), np.arange(3))
    series = SeriesView(np.ones((1, 3)), np.ones((1, 3)), np.arange(3)[None])
    results = [game, *(planted.explanation(view=view, **flat) for view in (cloud, series))]
    assert not re.search(r"\b(nan|inf)\b", cl.report(*results).html)
    assert cl.plot(game)._repr_png_()
    assert cl.plot(results[1])._repr_png_()


@pytest.mark.parametrize("ends", [(0, 1), (-3e-9, 2e-9), (1e6, 1e6 + 3), (1, 1 + 1e-6), (5, 5)])
def test_an_axis_holds_its_values_and_its_labels_tell_the_truth(ends):
    axis = Axis.linear("", ends)
    assert all(0 < axis.share(end) < 1 for end in ends)
    assert 2 <= len(axis.ticks) <= 7
    for at, label in axis.ticks:
        read = float(label.replace("−", "-").replace(",", ""))
        assert read == pytest.approx(at, abs=1e-6 * (axis.high - axis.low), rel=0)


def test_sections_name_their_model_only_if_the_models_differ(planted):
    first, second = planted.tcav(), replace(planted.tcav(), model="other")
    heading = r'class="kicker">[^<]*<bdi>(\w+)'
    assert re.findall(heading, cl.report(first, second).html) == ["planted", "other"]
    assert re.findall(heading, cl.report(first, first).html) == []


def test_a_sentence_gets_true_minus_signs_outside_names(planted):
    html = cl.report(planted.explanation(notes=("“a -1” at block-2 (-3.5)",))).html
    assert "“<bdi>a -1</bdi>” at block-2 (−3.5)" in html


def test_a_figure_says_how_to_see_it(planted):
    with pytest.raises(cl.ConceptLensError, match="savefig"):
        cl.plot(planted.explanation()).show()


def test_what_rounds_to_zero_has_no_sign():
    shown = [number(value, 1, signed=True) for value in (-0.04, 0.04, -0.06, 0.06, 10)]
    assert shown == ["0.0", "0.0", "−0.1", "+0.1", "+10.0"]


def test_only_numbered_names_are_abridged():
    assert abridged(["steps 0–9", "steps 10–19"]) == ["steps 0–9", "10–19"]
    assert abridged(["not bad", "not good"]) == ["not bad", "not good"]


def test_orders_near_the_floor_get_a_logarithmic_axis():
    additive = np.float32(np.arange(64) * 0.1)
    assert order_chart(cl.harsanyi(additive)).y.log
    assert not order_chart(cl.harsanyi([0.0, 1, 2, 8])).y.log


def test_inputs_are_ranked_only_at_a_layer_where_they_differ(planted):
    result = planted.tcav()
    tied = result.sensitivities.copy()
    tied[:, 0] = 100
    html = cl.report(replace(result, sensitivities=tied)).html
    assert "highest sensitivity at late" in html
    assert "highest sensitivity at early" not in html
    tied[:, 1] = 1
    assert "highest sensitivity" not in cl.report(replace(result, sensitivities=tied)).html


def test_a_label_sits_inside_a_ring():
    radius = np.hypot(*np.mgrid[-20:21, -20:21])
    ring = (radius > 10) & (radius < 18)
    x, y = scenes.centre_of(ring)
    assert ring[int(y), int(x)]


def test_a_long_series_keeps_its_spike_in_a_short_path():
    values = np.zeros((1, 100_000))
    values[0, 31_415] = 1
    (shape,) = scenes.scene_of(SeriesView(values, 0 * values, np.zeros((1, 100_000), int))).shapes
    x, y = np.array(shape.marks[1:].split(), dtype=float).reshape(-1, 2).T
    assert len(x) < 1300
    assert x[y.argmin()] == pytest.approx(600 * 0.31415, abs=0.1)


def test_spans_in_any_order_and_overlapping_keep_the_text_whole():
    view = TextView("one two three", ((8, 13), (0, 5), (4, 7)))
    assert "".join(text for text, _ in passages.blocks_of(view, (), 0)[0][1]) == view.text
