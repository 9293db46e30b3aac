"""A page that names regions shows where they lie."""

import re

import pytest
import torch

import conceptlens as cl

NAMES = ("cell 1", "cell 2", "cell 3")


@pytest.mark.parametrize("kind", ["image", "series", "cloud"])
def test_dividends_and_indices_keep_their_input(planted, kind, tmp_path):
    explanation = planted.explanation(NAMES, view=planted.view(kind))
    for result in (explanation.interactions, explanation.index("FSII")):
        page = cl.report(cl.load(cl.save(result, tmp_path / "result"))).html
        assert f'class="scene {kind}' in page and "Where the strongest lie" in page


def test_words_need_no_key(planted):
    explanation = planted.explanation(view=planted.view("text"))
    assert "Where the strongest lie" not in cl.report(explanation.interactions).html


def test_each_of_many_pictures_is_shown():
    pictures = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    many = cl.explain_many(lambda x: x[:, 0, 0, 0], pictures, players=cl.Patches(2))
    page = cl.report(many).html
    pictured = re.findall(r'<pattern id="([^"]+-real)"', page)
    assert len(set(pictured)) == 2
