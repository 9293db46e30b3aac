import io
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import conceptlens as cl
from conceptlens.directions.tcav.result import TCAVResult
from conceptlens.games.fitted import Fitted
from conceptlens.inputs import views

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def true_score(on):
    """1 + 4·(p0 AND p1) − 2·(p1 OR the last), and a term of 0.25 that the concepts leave out."""
    on = np.asarray(on, dtype=bool).T
    return 1 + 4.0 * (on[0] & on[1]) - 2.0 * (on[1] | on[-1]) + 0.25 * (on[0] & ~on[1])


def explanation(players=("not", "bad", "film"), *, exact=True, **changes):
    concepts = (
        cl.InteractiveConcept._of([0, 1], "and", 4, players),
        cl.InteractiveConcept._of([1, len(players) - 1], "or", -2, players),
    )
    fields = {
        "concepts": concepts,
        "players": tuple(players),
        "intercept": 1.0,
        "prediction": 3.0,
        "fidelity": 0.99,
        "evaluations": 8,
        "active_interactions": cl.harsanyi(true_score, players=players, progress=False)
        if exact
        else None,
        "method": "exact" if exact else "sampled",
        "model": "planted",
        "target": 1,
        "target_name": "good",
        "score": "log_odds",
        "baseline": "zeros",
        "seed": 0,
    }
    fields |= changes
    fitted = fields.keys() & {"concepts", "fidelity", "active_interactions", "sampling"}
    return cl.Explanation(fit=Fitted(**{name: fields.pop(name) for name in fitted}), **fields)


def view(kind, names=("not", "bad", "film")):
    """Three players, from left to right where the input has a left and a right."""
    rng = np.random.default_rng(0)
    thirds = np.tile(np.arange(30) // 10, (20, 1))
    if kind == "image":
        red, blue = (np.full((20, 30, 3), c, np.uint8) for c in ([255, 0, 0], [0, 0, 255]))
        return views.ImageView(red, blue, thirds)
    if kind == "cloud":
        owners = np.arange(400) // 100 - 1
        return views.CloudView(rng.normal(size=(400, 3)) + 4 * owners[:, None], owners)
    if kind == "series":
        return views.SeriesView(rng.normal(size=(2, 30)), np.zeros((2, 30)), thirds[:2])
    if kind == "table":
        return views.TableView(tuple(names), tuple(names[::-1]))
    ends = np.cumsum([len(name) + 1 for name in names]) - 1
    spans = tuple((int(end) - len(name), int(end)) for name, end in zip(names, ends, strict=True))
    return views.TextView(" ".join(names), spans) if kind == "text" else None


def tcav(names=("striped", "dotted", "plain"), layers=("early", "late")):
    """Effects of exactly 5, −4 and 0.5 at each layer; the first two are significant."""
    means = np.array([5, -4, 0.5])[:, None, None]
    q_values = np.array([[0.001], [0.01], [0.6]]).repeat(2, axis=1)
    picture = io.BytesIO()
    Image.new("RGB", (8, 8), "teal").save(picture, "jpeg")
    return TCAVResult(
        names=tuple(names),
        layers=tuple(layers),
        sensitivities=np.broadcast_to(means + np.linspace(-1, 1, 6), (3, 2, 6)),
        null=np.broadcast_to(np.tile([-1.0, 1.0], 50), (3, 2, 100)),
        p_values=q_values / 2,
        q_values=q_values,
        accuracies=np.full((3, 2), np.nan),
        cavs={},
        model="planted",
        target=1,
        target_name="zebra",
        score="logit",
        seed=0,
        concept_previews={names[0]: (picture.getvalue(),), names[1]: (names[0],)},
        input_previews=dict.fromkeys(range(6), picture.getvalue()),
    )


@pytest.fixture(scope="session")
def planted():
    """Builders of results whose every number is known."""
    return SimpleNamespace(explanation=explanation, view=view, tcav=tcav, true_score=true_score)


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("chromium is not on PATH: install it to test the pages")
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """``show(*results)`` opens their report on a phone; any error or request fails the test."""
    page = browser.new_page(viewport={"width": 375, "height": 740}, offline=True, has_touch=True)
    page.set_default_timeout(10_000)
    path, problems = tmp_path / "report.html", []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda sent: sent.url == path.as_uri() or problems.append(sent.url))

    def open_report(*results, in_notebook=False):
        report = cl.report(*results)
        path.write_text(report._repr_html_() if in_notebook else report.html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert problems == []
