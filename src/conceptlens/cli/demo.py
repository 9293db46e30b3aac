"""``conceptlens demo``."""

from dataclasses import replace
from pathlib import Path

import conceptlens as cl
from conceptlens.cli import output
from conceptlens.cli.folder import REPORT_FILE, output_folder
from conceptlens.cli.options import Run
from conceptlens.core.notes import Assumption, annotated
from conceptlens.core.result import Result

_MARKED_DIGIT = 8
_TRAINING_IMAGES = 1200  # Two thirds of the digits. The rest are the new inputs.
_CONCEPT_EXAMPLES = 50  # What the manual advises for a concept of TCAV.
_FAINT = 0.6  # The ink of a concept that the model has no reason to use.
_STORY = (
    "A small network was trained on scikit-learn's digits, with a shortcut planted: every "
    f"{_MARKED_DIGIT} had a bright mark in its top left corner, and no other digit did."
)
_QUESTIONS = {
    "audit": "What does each class rely on?",
    "repair": "Can it be removed?",
    "check": "Does the repaired model pass a check on new inputs?",
    "explanation": f"Why did the first model take a marked 3 for an {_MARKED_DIGIT}?",
    "tcav": f"Which of three given concepts did it use to recognise an {_MARKED_DIGIT}?",
}


def demo(seed: int = Run.seed, out: Path | None = Run.out, as_json: bool = Run.as_json) -> None:
    """Train a small network with a planted shortcut, then find it, remove it and check."""

    files = {name: f"{name}.conceptlens" for name in _QUESTIONS}
    with output_folder("demo", out, [*files.values(), REPORT_FILE]) as folder:
        results = _tell_the_story(seed)
        folder.keep({files[name]: each for name, each in results.items()})
    if as_json:
        found = {name: output.as_dictionary(each) for name, each in results.items()}
        output.print_json({**found, "report": str(folder.path / REPORT_FILE)})
        return
    output.print_line(_STORY)
    for name, each in results.items():
        output.print_line("")
        output.print_line(_QUESTIONS[name])
        output.print_line(each.summary())
    output.print_line("")
    output.print_line(f"Report: {folder.path / REPORT_FILE}")


def _tell_the_story(seed: int) -> dict[str, Result]:
    import numpy as np

    from conceptlens.synthetic.marked_digits import SIDE, digits, train_classifier, with_mark

    images, labels = digits(seed=seed)
    has_mark = labels == _MARKED_DIGIT
    images[has_mark] = with_mark(images[has_mark])
    training = images[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES]
    model = train_classifier(*training, seed=seed, progress=True)
    class_names = tuple(map(str, range(10)))
    bundle = cl.ModelBundle(
        model=model, name="digit classifier", class_names=class_names, outputs="logits"
    )
    audit = cl.audit(bundle, *training, namer=None, seed=seed)
    shortcut = max(audit.findings, key=lambda each: (each.kind == "mark", each.flips)).concept
    repair = cl.repair(bundle, *training, audit=audit, remove=shortcut, seed=seed)
    images, labels, has_mark = (each[_TRAINING_IMAGES:] for each in (images, labels, has_mark))
    repaired = replace(repair.bundle, name="repaired digit classifier")
    check = cl.check(repaired, images, labels, audit=audit, forbid=shortcut, seed=seed)
    others = images[~has_mark]
    fooled = (model(with_mark(others)).argmax(dim=1) == _MARKED_DIGIT).float().mean()

    thirds = np.arange(SIDE) * 3 // SIDE
    names = [f"{a} {b}" for a in ("top", "middle", "bottom") for b in ("left", "centre", "right")]
    explanation = cl.explain(
        bundle,
        with_mark(images[labels == 3][0]),
        players=cl.Regions(3 * thirds[:, None] + thirds, names=names),
        baseline="zero",
        target=_MARKED_DIGIT,
    )
    to_mark, to_fade, ordinary = others[: 3 * _CONCEPT_EXAMPLES].chunk(3)
    concepts = {
        "corner mark": with_mark(to_mark),
        "faint ink": to_fade * _FAINT,
        "ordinary digits": ordinary,
    }
    test = cl.tcav(
        bundle,
        images[has_mark],
        concepts=concepts,
        random=others[3 * _CONCEPT_EXAMPLES :],
        layers=["shapes", "hidden"],
        target=_MARKED_DIGIT,
        seed=seed,
    )
    story = (
        f"Given the mark, {fooled:.0%} of the other held-out digits pass for an "
        f"{_MARKED_DIGIT}. This image is a 3 with the mark."
    )
    return {
        "audit": annotated(audit, [Assumption(_STORY)]),
        "repair": repair,
        "check": check,
        "explanation": annotated(explanation, [Assumption(story)]),
        "tcav": test,
    }
