"""``conceptlens causal``."""

from pathlib import Path

import conceptlens as cl
from conceptlens.cli.options import Run, analysis, option
from conceptlens.core.result import Result
from conceptlens.core.text import decoded


@analysis
def causal(
    run: Run,
    inputs: Path = option("PATH", "A file or table of texts that contain the words.", default=...),
    swap: list[str] = option(
        "WORD[,WORD]",
        "The words for one value of the concept, such as France, or he,his. Give at least two.",
        default=...,
    ),
    name: str = option("S", "What the report calls the concept.", default="the word"),
    target: str | None = option(
        "CLASS", "A label, an index, or a language model's continuation. Default: every class."
    ),
    score: str = option(
        "KIND", "probability, log_odds, log_probability or logit.", default="probability"
    ),
) -> Result:
    """Measure what swapping a word does to a text model, with everything else unchanged."""
    return cl.causal_effect(
        run.open_model(),
        inputs,
        swap=[decoded(each).split(",") for each in swap],
        name=decoded(name),
        target=target and decoded(target),
        score=score,
        seed=run.seed,
        batch_size=run.batch_size,
    )
