"""The HTML report: one file that needs no network."""

import base64
import hashlib
import re
from dataclasses import dataclass
from functools import cache
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike, write_atomically
from conceptlens.core.notes import by_kind
from conceptlens.core.result import Result
from conceptlens.core.text import printable
from conceptlens.reporting import style
from conceptlens.reporting.sections import describer, showing
from conceptlens.reporting.sections.base import Section

# A full stop inside a quoted name does not end the sentence.
_FIRST_SENTENCE = re.compile(r"(?:“[^”]*”|[^“])*?\.(?= )")
_QUOTED_OR_MINUS = re.compile(r"“([^“”]+)”|(?<=[ (])-(?=\d)")
_COMMON_SETTINGS = {"Model": "model", "Explained": "subject", "Layer": "layer", "Inputs": "inputs"}


@dataclass(frozen=True, repr=False)
class Report:
    """A self-contained page. ``html`` is its source; a notebook shows it in place."""

    html: str

    def save(self, path: PathLike) -> Path:
        """Write the page to ``path``, whole or not at all, and return that path."""
        return write_atomically(path, self.html.encode())

    def __repr__(self) -> str:
        return f"<Report of {len(self.html.encode()) / 1000:,.0f} kB: keep it with .save(path)>"

    def _repr_html_(self) -> str:
        return (
            '<iframe sandbox="allow-scripts" title="conceptlens report" '
            'style="width:100%;height:760px;border:0;resize:vertical" '
            f'srcdoc="{escape(self.html)}"></iframe>'
        )


def report(*results: Result) -> Report:
    """One HTML page that shows all ``results``, in the order given.

    Examples:
        >>> game = cl.harsanyi([0.0, 1, 2, 8], players=["salt", "pepper"])
        >>> path = cl.report(game).save("report.html")
        >>> path.name, "pepper" in path.read_text(encoding="utf-8")
        ('report.html', True)
    """
    if not results:
        raise ConceptLensError("There is nothing to report. Give at least one result.")
    results = tuple(each for whole in results for each in (whole, *getattr(whole, "_parts", ())))
    # A repair's ``model`` is the new module, not a name.
    models = [getattr(each, "original", None) or getattr(each, "model", None) for each in results]
    differ = len({str(model) for model in models if model is not None}) > 1
    parts = [
        _part(each, f"r{k + 1}", models[k] if differ else None) for k, each in enumerate(results)
    ]
    names = dict.fromkeys(name for section, _ in parts for name in section.assets)
    scripts = [Markup(_asset(name)) for name in names if name.endswith(".js")]
    sheets = [_asset(name) for name in ("page.css", *names) if name.endswith(".css")]
    css = Markup(style.css_variables() + "".join(sheets))
    policy = _policy(css, scripts)
    return Report(str(_render("page", parts=parts, css=css, scripts=scripts, policy=policy)))


def _part(result: Result, uid: str, model: str | None) -> tuple[Section, Markup]:
    """A result's section, and its article."""
    describe = describer(result)
    doubts, assumptions = by_kind(result)
    with showing(result):
        section = describe(result)
        summary = result.summary()
        first = _FIRST_SENTENCE.match(summary)
        cut = first.end() if first else len(summary)
        return section, _render(
            "article",
            uid=uid,
            section=section,
            settings=_settings(result, section),
            model=model,
            finding=_typeset(summary[:cut]),
            detail=_typeset(summary[cut:]),
            doubts=[_typeset(doubt) for doubt in doubts],
            assumptions=_typeset(" ".join(assumptions)),
            versions=getattr(result, "versions", {}),
            body=_render(describe.__name__, **{"result": result, "uid": uid, **section.content}),
        )


def _settings(result: Any, section: Section) -> dict[str, object]:
    common = {
        title: section.settings.get(title) or getattr(result, name, None)
        for title, name in _COMMON_SETTINGS.items()
    }
    seed = str(result.seed) if hasattr(result, "seed") else None
    return common | section.settings | {"Seed": section.settings.get("Seed", seed)}


def _typeset(sentence: str) -> Markup:
    """With true minus signs, and quoted names that cannot reorder the numbers beside them."""
    text = escape(printable(sentence), quote=False)
    return Markup(_QUOTED_OR_MINUS.sub(lambda m: f"“<bdi>{m[1]}</bdi>”" if m[1] else "−", text))


def _render(template: str, /, **variables: Any) -> Markup:
    return Markup(_templates().get_template(f"{template}.html").render(variables))


def _policy(css: str, scripts: list[Markup]) -> str:
    """Allow the page's own style, scripts and embedded images, and nothing else."""
    allowed = " ".join(map(_digest, scripts)) or "'none'"
    return (
        f"default-src 'none'; img-src data:; style-src {_digest(css)}; script-src {allowed}; "
        "base-uri 'none'; form-action 'none'"
    )


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _asset(name: str) -> str:
    return (resources.files("conceptlens.reporting") / "assets" / name).read_text(encoding="utf-8")


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("conceptlens.reporting"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for helper in (style.abridged, style.decimals_for, style.number, style.percent, style.tone):
        environment.filters[helper.__name__] = helper
    environment.filters["typeset"] = _typeset
    environment.globals["ui"] = environment.get_template("macros.html").module
    return environment
