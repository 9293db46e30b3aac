"""The stored result of every kind, whose names are hostile, in a page, a figure and a terminal."""

import io
import re
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.text import Text
from PIL import Image

import conceptlens as cl

FILES = sorted((Path(__file__).parents[1] / "storage").glob("*/*.conceptlens"))
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\u202e]")
SPELT_OUT = r'script><img src=x onerror="alert(1)">\x1b[2J\u202eשלום'


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def path(request):
    return request.param


def test_the_page_keeps_text_as_text_and_fits_a_phone(show, path):
    page = show(cl.load(path))
    text = page.inner_text("main").replace("\t", " ")
    # These two kinds show none of the user's words.
    assert (SPELT_OUT in text) != (path.stem in ("corrections", "leakage"))
    assert not CONTROLS.search(text)
    assert page.locator("[onerror], [download], [href]:not(link, use, image)").count() == 0
    assert page.evaluate("[...document.images].every(each => each.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth - innerWidth") == 0


@pytest.mark.filterwarnings("error")
def test_the_figure_keeps_text_as_text(path):
    figure = cl.plot(cl.load(path))
    figure.savefig(io.BytesIO(), format="png", dpi=40)  # It would fail on the broken TeX.
    assert not any(CONTROLS.search(text.get_text()) for text in figure.findobj(Text))


def test_the_terminal_gets_no_control_character(command, path):
    run = command("report", path, "--out", "again")
    assert run.status == 0
    assert not CONTROLS.search(run.out + run.err + repr(cl.load(path)) + cl.load(path).summary())
    assert {file.name for file in Path("again").glob("[!.]*")} == {
        "report.html",
        "result.conceptlens",
    }


def test_a_folder_without_the_usual_result_has_its_files_listed(command):
    Path("empty").mkdir()
    assert "has no result.conceptlens" in command("report", "empty").err
    assert FILES[0].name in command("report", FILES[0].parent).err


@pytest.mark.parametrize("threshold", [0.01, 5.0])
def test_the_figure_of_a_check_shows_its_threshold(threshold):
    check = cl.load(next(file for file in FILES if file.stem == "check"))
    (axes,) = cl.plot(replace(check, limits=threshold + 0 * check.limits)).axes
    assert list(axes.lines[-1].get_xdata()) == [threshold, threshold]
    assert axes.get_xlim()[0] < threshold < axes.get_xlim()[1]


def test_a_preview_is_opened_only_as_a_jpeg():
    found = cl.load(next(file for file in FILES if file.stem == "discovery"))
    other = io.BytesIO()
    Image.new("RGB", (8, 8)).save(other, "png")
    found = replace(found, input_previews=dict.fromkeys(found.input_previews, other.getvalue()))
    with pytest.raises(cl.ConceptLensError, match="cannot identify"):
        cl.report(found)
