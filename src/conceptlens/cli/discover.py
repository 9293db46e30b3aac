"""``conceptlens discover``."""

from pathlib import Path

import conceptlens as cl
from conceptlens.cli.options import LABEL_COLUMNS, LEVEL, TARGET, Run, analysis, option, switch
from conceptlens.core.result import Result
from conceptlens.discovery.methods import METHODS


@analysis
def discover(
    run: Run,
    inputs: Path = option(
        "PATH",
        "Examples of the class: a folder of images, a file of sentences or a table.",
        default=...,
    ),
    target: str | None = TARGET,
    layer: str | None = option("NAME", "Default: the last stage with a feature map or tokens."),
    method: str = option("KIND", f"auto, {', '.join(METHODS)}.", default="auto"),
    count: int | None = option("N", "Concepts to look for. Default: 10, or 25 for ACE."),
    concepts: Path | None = option(
        "RESULT", "Evaluate saved concepts, in place of finding new ones."
    ),
    random: Path | None = option("PATH", "Examples of other classes, to compare the inputs with."),
    name_from: list[Path] | None = option(
        "PATH", "A concept's examples, to suggest its name. Repeatable."
    ),
    label_column: list[str] | None = LABEL_COLUMNS,
    score: str | None = option("KIND", "log_odds, logit, log_probability or probability."),
    level: float = LEVEL,
    rank: str = option(
        "KIND", "importance, or tcav, which needs --method ace and --random.", default="importance"
    ),
    mask_inputs: bool = switch("--mask-inputs", "Also delete the concepts from the inputs."),
) -> Result:
    """Find the concepts that a model uses, with no concept labels."""
    from conceptlens.cli.inputs import saved_concepts, without_columns
    from conceptlens.network.network import Network

    given = None if concepts is None else saved_concepts(concepts)
    bundle = run.open_model()
    return cl.discover(
        bundle,
        without_columns(Network(bundle), inputs, label_column or []),
        target=target,
        layer=layer,
        method=method,
        count=count,
        concepts=given,
        random=random,
        name_from=name_from or None,
        score=score,
        level=level,
        rank=rank,
        mask_inputs=mask_inputs,
        seed=run.seed,
        batch_size=run.batch_size,
    )
