import io
import itertools

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import r2_score

import conceptlens as cl
from tests.literal import all_coalitions

MARKUP = ("</script><script>alert(1)</script>", '<img src=x onerror="alert(1)">', "{{7*7}}" * 20)


def shown(page, name):
    return page.locator(f"[data-show={name}]").inner_text().replace("−", "-")


def lit(page):
    return page.eval_on_selector_all("[role=switch].lit", "all => all.map(e => +e.dataset.player)")


def overflow(page):
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def test_the_panel_shows_the_model_and_the_concepts_for_every_mask(show, planted):
    result = planted.explanation(view=planted.view("text"))
    page = show(result)
    switches = page.get_by_role("switch")
    for mask in itertools.product([False, True], repeat=3):
        for player, on in enumerate(mask):
            switches.nth(player).set_checked(on)
        assert float(shown(page, "model")) == planted.true_score(mask)
        assert float(shown(page, "sum")) == result.predict(mask)[0]


def test_a_sampled_game_shows_only_the_scores_that_it_has(show, planted):
    names = [f"word{k}" for k in range(500)]
    page = show(planted.explanation(names, exact=False, view=planted.view("text", names)))
    assert shown(page, "model") == "3.00"
    page.get_by_role("switch").nth(1).click()
    assert (shown(page, "model"), shown(page, "sum")) == ("unknown", "-1.00")
    assert "not known" in shown(page, "missing")
    page.get_by_role("switch").nth(499).click()
    assert shown(page, "sum") == "1.00"
    page.get_by_text("All off", exact=True).click()
    assert (shown(page, "model"), shown(page, "missing")) == ("1.00", "")
    assert overflow(page) == 0


def test_a_large_exact_game_keeps_the_nearby_scores_in_a_small_page(show, planted):
    result = planted.explanation([f"p{k}" for k in range(18)])
    assert len(cl.report(result).html) < 150_000
    page = show(result)
    for player, score in [(1, "-0.75"), (17, "1.25"), (5, "unknown")]:
        page.get_by_role("switch").nth(player).click()
        assert shown(page, "model") == score


def test_hover_focus_and_tap_light_a_concepts_players(show, planted):
    page = show(planted.explanation(view=planted.view("table")))
    first, second = page.locator("button.ranked").all()
    assert lit(page) == [0, 1]
    second.hover()
    assert lit(page) == [1, 2]
    page.mouse.move(0, 0)
    assert lit(page) == [0, 1]
    second.tap()
    second.blur()
    assert lit(page) == [1, 2]
    first.focus()
    assert lit(page) == [0, 1]


def test_the_panel_turns_log_odds_into_a_probability(show, planted):
    page = show(planted.explanation())
    assert shown(page, "probability") == "95.3%"
    page.get_by_role("switch").nth(1).click()
    assert (shown(page, "model"), shown(page, "probability")) == ("-0.75", "32.1%")
    assert "Probability" not in show(planted.explanation(score="logit")).inner_text("main")


@pytest.mark.parametrize("method", ["exact", "sampled"])
def test_a_column_that_equals_its_baseline_is_no_switch(show, method):
    row = pd.Series([0.0, *range(1, 14)], index=[f"column {k}" for k in range(14)])
    options = {
        "baseline": "zero",
        "method": method,
        "budget": 1000 if method == "sampled" else None,
    }
    page = show(cl.explain(lambda x: x.sum(axis=1), row, **options))
    assert page.get_by_role("switch").count() == 13
    assert "the same" in page.inner_text(".inert")
    page.get_by_text("All off", exact=True).click()
    page.get_by_role("switch").nth(4).click()
    assert float(shown(page, "model")) == 5
    assert page.eval_on_selector(".record", "box => box.scrollHeight - box.clientHeight") == 0


def test_the_slider_refits_and_gives_the_fidelity_of_what_it_shows(show):
    weights = np.random.default_rng(0).normal(size=(7, 4))

    def model(x):
        return np.tanh((x - 0.5) @ weights).sum(axis=1)

    result = cl.explain(model, np.ones(7), baseline=0)
    page, masks = show(result), all_coalitions(7)
    slider, rows = page.get_by_role("slider"), page.locator("button.ranked:visible")
    assert rows.count() == len(result.brief().concepts) < len(result.concepts)
    for key, expected in (("Home", result.brief(max_concepts=1)), ("End", result)):
        slider.press(key)
        effects = [float(t.replace("−", "-")) for t in rows.locator(".value").all_inner_texts()]
        assert effects == pytest.approx([each.effect for each in expected.concepts], abs=0.01)
        fidelity = r2_score(model(masks), expected.predict(masks))
        assert float(shown(page, "fidelity")) == pytest.approx(fidelity, abs=1e-3)


def test_a_long_text_scrolls_to_the_concept(show, planted):
    names = [f"word{k}" for k in range(300)]
    concepts = tuple(cl.InteractiveConcept._of([k], "and", 1, names) for k in (0, 250))
    view = planted.view("text", names)
    page = show(planted.explanation(names, exact=False, view=view, concepts=concepts))
    page.locator("button.ranked").nth(1).focus()
    box, word = (page.locator(each).bounding_box() for each in (".passage", ".lit"))
    assert box["y"] < word["y"] < box["y"] + box["height"]


def test_the_keyboard_switches_players(show, planted):
    page = show(planted.explanation(view=planted.view("text")))
    page.locator("button.ranked:visible").last.focus()
    for key in ("Tab", "ArrowRight", "Space"):
        page.keyboard.press(key)
    assert [each.is_checked() for each in page.get_by_role("switch").all()] == [True, False, True]


def test_clicking_a_region_shows_its_baseline_there(show, planted):
    page = show(planted.explanation(view=planted.view("image"), concepts=()))
    scene = page.locator(".input .scene")
    width = scene.bounding_box()["width"]
    scene.click(position={"x": width / 2, "y": 30})
    assert shown(page, "model") == "-0.75"
    picture = Image.open(io.BytesIO(scene.screenshot())).convert("RGB")
    colours = [picture.getpixel((width * sixths // 6, 30)) for sixths in (1, 3, 5)]
    assert colours == [(255, 0, 0), (0, 0, 255), (255, 0, 0)]


def test_every_kind_keeps_markup_as_text_and_fits_a_phone(show, planted):
    words = {"model": MARKUP[0], "target_name": MARKUP[1], "notes": MARKUP}
    results = [
        planted.explanation(MARKUP, view=planted.view(kind, MARKUP), **words)
        for kind in ("text", "table", "image", "cloud", "series", None)
    ]
    concepts = cl.Concepts(np.eye(3), names=MARKUP, layer=MARKUP[1])
    page = show(*results, results[0].interactions, planted.tcav(MARKUP, MARKUP[1:]), concepts)
    articles = page.locator("article").all_inner_texts()
    assert len(articles) == 9
    assert all(name in text for text in articles for name in MARKUP)
    assert page.locator("img[src=x]").count() == 0
    assert page.locator("script:not([type])").count() == 1
    assert overflow(page) == 0


def test_spans_count_code_points_and_hebrew_runs_from_the_right(show, planted):
    names = ("לא", "😀😀", "רע")
    page = show(planted.explanation(names, view=planted.view("text", names)))
    words = page.get_by_role("switch")
    assert words.all_inner_texts() == list(names)
    lefts = [word.bounding_box()["x"] for word in words.all()]
    assert lefts == sorted(lefts, reverse=True)


def test_a_hebrew_name_in_a_note_leaves_its_number_on_the_right(show, planted):
    page = show(planted.explanation(notes=("Only “שלום” 71",)))
    name, number = page.eval_on_selector(
        ".doubts li",
        """note => {
            const range = document.createRange();
            range.setStart(note.lastChild, note.lastChild.length - 2);
            range.setEnd(note.lastChild, note.lastChild.length);
            return [note.children[0], range].map(each => each.getBoundingClientRect().x);
        }""",
    )
    assert number > name


@pytest.mark.parametrize("steps", [48, 500, 5000])
def test_the_labels_of_a_series_do_not_overprint(show, steps):
    page = show(cl.explain(lambda x: x.sum(axis=(1, 2)), np.ones((2, steps)), baseline="zero"))
    boxes = [label.bounding_box() for label in page.locator(".input .tags text").all()]
    assert len(boxes) > 8
    assert all(a["x"] + a["width"] <= b["x"] for a, b in itertools.pairwise(boxes))


def test_results_on_one_page_keep_their_own_switches(show, planted):
    page = show(planted.explanation(), planted.explanation())
    page.locator("#r2").get_by_role("switch").nth(1).click()
    assert page.locator("[data-show=model]").all_inner_texts() == ["3.00", "−0.75"]


def test_tcav_places_effects_on_the_scale_of_their_null(show, planted):
    page = show(planted.tcav())
    rows = page.locator(".tested:has(circle)").all()[:3]
    for row, effect, marked in zip(rows, (5, -4, 0.5), (True, True, False), strict=True):
        band, dot = (row.locator(shape).bounding_box() for shape in ("rect", "circle"))
        offset = dot["x"] + dot["width"] / 2 - band["x"] - band["width"] / 2
        assert offset / (band["width"] / 2) == pytest.approx(effect, abs=0.05)
        assert ("✓" in row.inner_text()) == marked
    q_value = page.get_by_role("columnheader", name="q_value").bounding_box()
    assert q_value["x"] + q_value["width"] < 375
    assert set(page.eval_on_selector_all("img", "all => all.map(e => e.naturalWidth)")) == {8}


def test_the_page_works_inside_a_notebooks_sandbox(show, planted):
    page = show(planted.explanation(MARKUP), in_notebook=True)
    assert page.locator("iframe").get_attribute("sandbox") == "allow-scripts"
    frame = page.frame_locator("iframe")
    frame.get_by_role("switch").nth(1).press("Space")
    assert shown(frame, "model") == "-0.75"


def test_picking_words_of_an_answer_adds_up_their_effects(show, planted):
    from conceptlens.interactions.single.explanation import AnswerParts

    pairs = np.zeros((3, 3, 3))
    pairs[0, 0, 1] = pairs[0, 1, 0] = 4
    pairs[1, 1, 2] = pairs[1, 2, 1] = -6
    answer = AnswerParts(
        words=("In", " Oban", MARKUP[0]),
        log_probabilities=np.log([0.5, 0.4, 1]),
        effects=np.array([[2.0, 2, 0], [0, 3, 3], [0, 0, 0]]),
        pairs=pairs,
    )
    page = show(planted.explanation(("a", "b", "c"), answer=answer))
    words, reading = page.get_by_role("checkbox"), page.locator("[data-reading]")
    assert reading.inner_text().startswith("The whole answer (probability 20%)")
    assert page.locator("[data-answer] .value").all_inner_texts() == ["+5.00", "+3.00", "+2.00"]
    words.nth(0).click()
    assert reading.inner_text() == "This part (probability 50%) needs a and b together."
    words.nth(0).click()
    words.nth(1).press("Space")
    assert reading.inner_text() == "This part (probability 40%) rests on b or c: either suffices."
    assert overflow(page) == 0
