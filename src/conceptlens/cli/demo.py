"""``conceptlens demo``."""

from dataclasses import replace
from pathlib import Path

import conceptlens as cl
from conceptlens.cli import output
from conceptlens.cli.options import Run

_MARKED_DIGIT = 8
_TRAINING_IMAGES = 1200
_STORY = (
    "A small network was trained on scikit-learn's digits, with a shortcut planted: every "
    f"{_MARKED_DIGIT} had a bright mark in its top left corner, and no other digit did."
)


def demo(seed: int = Run.seed, out: Path | None = Run.out, as_json: bool = Run.as_json) -> None:
    """Train a small network with a planted shortcut, and expose it in both ways."""

    with output.output_folder("demo", out) as folder:
        explanation, test = _expose_the_shortcut(seed)
        output.keep({"explanation.conceptlens": explanation, "tcav.conceptlens": test}, folder)
    if as_json:
        both = {
            "explanation": output.as_dictionary(explanation),
            "tcav": output.as_dictionary(test),
        }
        output.print_json({**both, "report": str(folder / output.REPORT_FILE)})
        return
    output.print_line(f"Why does the model take this picture for an {_MARKED_DIGIT}?")
    output.print_finding(explanation)
    output.print_line("")
    output.print_line(f"Which concepts does it use to recognise an {_MARKED_DIGIT}?")
    output.print_finding(test)
    output.print_line(f"Report: {folder / output.REPORT_FILE}")


def _expose_the_shortcut(seed: int) -> "tuple[cl.Explanation, cl.TCAVResult]":
    import numpy as np

    from conceptlens.synthetic.marked_digits import SIDE, digits, train_classifier, with_mark

    images, labels = digits(seed=seed)
    has_mark = labels == _MARKED_DIGIT
    images[has_mark] = with_mark(images[has_mark])
    model = train_classifier(
        images[:_TRAINING_IMAGES], labels[:_TRAINING_IMAGES], seed=seed, progress=True
    )
    class_names = tuple(map(str, range(10)))
    bundle = cl.ModelBundle(
        model=model, name="digit classifier", class_names=class_names, outputs="logits"
    )
    images, labels, has_mark = (each[_TRAINING_IMAGES:] for each in (images, labels, has_mark))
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
    concepts = {
        "corner mark": with_mark(others[:50]),
        "faint ink": others[50:100] * 0.6,
        "ordinary digits": others[100:150],
    }
    test = cl.tcav(
        bundle,
        images[has_mark],
        concepts=concepts,
        random=others[150:],
        layers=["shapes", "hidden"],
        target=_MARKED_DIGIT,
        seed=seed,
    )
    story = (
        f"{_STORY} Given the mark, {fooled:.0%} of the other held-out digits pass for an "
        f"{_MARKED_DIGIT}. This picture is a 3 with the mark."
    )
    return replace(explanation, notes=(story, *explanation.notes)), test
