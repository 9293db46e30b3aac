import io
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.discovery.result import Firing
from conceptlens.reporting.passages import lit_words
from conceptlens.reporting.pictures import spotlight

MARKUP = (
    "</script><script>alert(1)</script>",
    '<img src=x onerror="alert(1)">\'\n$x^$',
    "{{7*7}}" * 20,
)


@pytest.fixture(scope="module")
def case():
    with seeded_torch(0):
        maps = nn.Sequential(nn.Conv2d(3, 12, 4, stride=4), nn.ReLU())
        head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 2))
        pictures = nn.functional.interpolate(torch.rand(80, 3, 4, 4), 16)
    model = nn.Sequential(OrderedDict(maps=maps, head=head))
    found = cl.discover(model, pictures[:24], layer="maps", count=4, progress=False)
    return {"model": model, "inputs": pictures[24:40], "others": pictures[40:], "found": found}


def as_text(found):
    count = len(found.names)
    firing = Firing(input=0, heat=np.array([0, 1, 0.0]), words=MARKUP)
    return replace(
        found.rename(dict(zip(found.names, MARKUP, strict=False))),
        closest=(MARKUP,) * count,
        firings=((firing,),) * count,
        input_previews={0: " ".join(MARKUP)},
        suggestions=(((MARKUP[0], 0.9),),) * count,
    )


def overflow(page):
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def test_the_concepts_that_matter_come_first_and_largest(show, case):
    found = replace(
        case["found"],
        importance=np.array([0.05, 0.02, 0.03, 0.7]),
        drops=np.array([0.5, 0.2, 0.1, -3]),
        q_values=np.array([0.04, 0.3, np.nan, 0.0001]),
    )
    page = show(found)
    cards = page.locator(".concept")
    assert cards.locator("h3").all_inner_texts() == [found.names[3], found.names[0]]
    for card, expected in zip(
        cards.all(), [("lowers", "q < 0.001", "0.70"), ("raises", "q = 0.04", "0.05")], strict=True
    ):
        assert all(words in card.inner_text() for words in expected)
        assert card.locator(".closest img").count() and card.locator(".maps img").count()
    assert page.locator(".minor h3").all_inner_texts() == [found.names[2], found.names[1]]
    assert page.locator(".minor figcaption").all_inner_texts() == [
        "Importance 0.03",
        "Importance 0.02, not significant",
    ]
    assert page.evaluate("[...document.images].every(each => each.naturalWidth > 0)")
    assert page.locator(".shares .value").first.inner_text() == f"{found.completeness:.2f}".replace(
        "-", "−"
    )
    assert page.locator(".chart").count() == 2
    assert page.locator(".card").first.locator("img").count()
    assert overflow(page) == 0


def test_a_curve_shows_the_score_when_the_share_in_the_class_stays_put(show, case):
    curves = case["found"].curves
    flat, falling = (dict.fromkeys(curves.keep, np.linspace(1, end, 5)) for end in (1, 0))
    page = show(replace(case["found"], curves=replace(curves, keep=flat, delete=falling)))
    titles = page.locator(".chart figcaption > :first-child").all_inner_texts()
    assert titles == ["Mean score", "Share in the class"]


def test_text_stays_text_and_the_word_that_fires_is_marked(show, case):
    found = as_text(case["found"])
    page = show(found)
    assert page.locator("img, script").count() == 0
    assert MARKUP[0] in page.locator("h3").all_inner_texts()
    marked = page.locator(".concept").first.locator("mark").all_inner_texts()
    assert marked == [MARKUP[1].replace("\n", "\\n")]
    assert overflow(page) == 0
    cl.plot(found).savefig(io.BytesIO(), dpi=30)


@pytest.mark.parametrize("count", [1, 3, 4])
def test_the_lines_of_python_run_as_shown(show, case, count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = as_text(case["found"])
    found = found.drop(*found.names[count:])
    cl.save(found, "result.conceptlens")
    exec(show(found).inner_text(".code"), dict(case))
    assert cl.load("named.conceptlens").names == ("my name", "both")[:count]


def test_an_edited_set_shows_no_figure_that_it_lacks(show, case):
    merged = case["found"].merge(*case["found"].names[:2])
    page = show(merged)
    assert page.locator(".chart, .shares").count() == 0
    assert page.locator(".concept").first.locator("dd, .signed").count() == 0
    assert "not measured" in [text.get_text() for text in cl.plot(merged).axes[0].texts]
    cl.plot(case["found"]).savefig(io.BytesIO(), dpi=30)


def test_trajectories_fit_a_phone(show, case):
    pictures = torch.cat([case["inputs"], case["others"]])
    pictures = torch.cat([pictures, 1 - pictures])
    result = cl.dissect(
        lambda x: 40 * (x.mean((1, 2, 3)) - 0.5), pictures, training_steps=2, progress=False
    )
    page = show(result)
    shown = page.locator(".steps").first.locator("li").all_inner_texts()
    assert shown == [f"{chance:.2f}" for chance in result.reached[0, 0]]
    assert overflow(page) == 0


def test_a_map_lights_the_part_where_the_concept_fires():
    file, heat = io.BytesIO(), np.zeros((4, 4))
    Image.new("RGB", (112, 56), "white").save(file, "JPEG")
    heat[0, 3] = 1
    pixels = spotlight(file.getvalue(), heat)
    assert pixels[6, 98].min() == 255
    elsewhere = pixels[[6, 49, 49], [14, 14, 98]] / 255
    assert ((elsewhere > 0.6) & (elsewhere < 0.8)).all()


def test_a_long_text_is_cut_around_its_peak():
    shown = lit_words(tuple(map(str, range(300))), np.eye(300)[200])
    assert ("200", 4) in shown and len(shown) < 50 and shown[0] == shown[-1] == ("…", 0)
