"""The manual: its snippets run, and its names, commands, links and limits are real."""

import csv
import importlib
import re

import pytest

import conceptlens as cl
from conceptlens.storage import kinds
from tests.manual import FLAGS, ROOT, run_in_order, snippets, text_of, tokens, unknown_words
from tests.public import public_objects

DOCS = ROOT / "docs"
READMES = [ROOT / folder / "README.md" for folder in (".", "examples", "experiments")]
PAGES = [*READMES, *sorted(DOCS.rglob("*.md"))]
EXPERIMENTS = {p.stem.replace("_", "-") for p in ROOT.glob("experiments/catalogue/[!_]*.py")}
LIMITS = {
    "Players, for exact dividends": "games.game.MOST_EXACT_PLAYERS",
    "Players, with sampled masks": "inputs.kinds.base.MOST_PLAYERS",
    "Players in a study": "interactions.study.samples.MOST_STUDIED_PLAYERS",
    "Smallest `budget`": "games.sampled.estimate.SMALLEST_BUDGET",
    "Largest `budget`": "games.sampled.estimate._MOST_FLAGS",
    "Groups in an interaction index": "games.attribution.indices.MOST_GROUPS",
    "Terms in a Taylor expansion": "theory._MOST_TERMS",
    "The result of `explain_many`": "interactions.many.preflight.MOST_RESULT_BYTES",
    "A CAV's examples": "directions.tcav.span._LARGEST_FACTORISATION",
    "Concepts from one column": "directions.sets._MOST_LABELS",
    "Concepts, for exact ConceptSHAP": "directions.completeness.measures._MOST_EXACT",
    "Values of a concept": "directions.causal.estimates.MOST_VALUES",
    "Concepts in `dissect`": "discovery.counterfactual.dissect._MOST_CONCEPTS",
    "Numbers in an input": "discovery.counterfactual.dissect._MOST_VALUES",
    "Concepts × examples²": "trainable.leaks._MOST_KERNEL_VALUES",
    "A text, CSV or TSV file": "readers.text.MAX_TEXT_BYTES",
    "Cells in a table": "readers.grids.MAX_CELLS",
    "Cells in a sparse matrix": "readers.frames._MOST_DENSE_CELLS",
    "Pixels in an image": "readers.images.MAX_PIXELS",
}


def code_lines(page):
    """Each line of a block, with continuations joined, and each piece of inline code."""
    blocks = [fence.content.replace("\\\n", " ") for fence in tokens(page, "fence")]
    return "\n".join([*blocks, *(t.content for t in tokens(page, "code_inline"))]).splitlines()


def anchors(page):
    """As GitHub makes them from headings."""
    lines = text_of(page).splitlines()
    titles = [lines[t.map[0]].lstrip("# ") for t in tokens(page, "heading_open")]
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=name_of)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Blank lines make a traceback point at the page's own line.
    run_in_order(["\n" * (each.map[0] + 1) + each.content for each in snippets(page)], page)


def test_commands_and_flags_exist():
    lines = [line for page in PAGES for line in code_lines(page) if line.startswith("conceptlens ")]
    assert len(lines) > 20
    assert [line for line in lines if unknown_words(line)] == []


def test_flags_named_in_prose_exist():
    experiments = re.findall(r'"(--[\w-]+)"', text_of(ROOT / "experiments/__main__.py"))
    known = set(experiments).union(*FLAGS.values())
    named = {
        (page.name, line.split()[0])
        for page in PAGES
        for line in code_lines(page)
        if re.match(r"--\w", line)
    }
    assert named
    assert {each for each in named if each[1] not in known} == set()


def test_names_under_cl_exist():
    named = {name for page in PAGES for name in re.findall(r"\bcl\.(\w+)", text_of(page))}
    assert named - set(cl.__all__) == set()


def test_experiments_exist():
    pattern = r"python -m experiments ([a-z][\w-]*)"
    assert {name for page in PAGES for name in re.findall(pattern, text_of(page))} <= EXPERIMENTS


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_lead_somewhere(page):
    links = [t.attrs["href"] for t in tokens(page, "link_open")]
    links += [t.attrs["src"] for t in tokens(page, "image")]
    for link in (link for link in links if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_and_the_site_list_every_page():
    pages = {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")}
    manual = text_of(ROOT / "README.md").partition("## Manual")[2]
    assert set(re.findall(r"\(docs/([\w/]+\.md)\)", manual)) == pages
    assert set(re.findall(r"[\w/]+\.md", text_of(ROOT / "mkdocs.yml"))) == pages


def test_the_api_reference_has_every_public_name_and_stored_class():
    listed = set(re.findall(r"(?m)^::: conceptlens\.(\S+)", text_of(DOCS / "api.md")))
    public = set(public_objects())
    stored = {path for path in kinds._CLASSES.values() if path.rpartition(".")[2] not in public}
    assert (public | stored) - listed == set()


def test_the_size_limits_are_those_in_the_code():
    expected = {"Characters in a cell": csv.field_size_limit()}
    for start, path in LIMITS.items():
        module, _, name = path.rpartition(".")
        expected[start] = getattr(importlib.import_module(f"conceptlens.{module}"), name)
    stated = {}
    for what, number, unit in re.findall(
        r"(?m)^\| ([^|]+) \| (\d[\d,]*)( [MG]B)?", text_of(DOCS / "limits.md")
    ):
        start = next((start for start in expected if what.startswith(start)), what)
        stated[start] = int(number.replace(",", "")) * {"": 1, " MB": 10**6, " GB": 10**9}[unit]
    assert stated == expected
