"""``conceptlens study``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import conceptlens as cl
from conceptlens.cli.options import Run, analysis, option
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.files import shareable
from conceptlens.core.result import Result
from conceptlens.core.text import unique_names

if TYPE_CHECKING:
    from conceptlens.inputs.examples import Examples

_CACHE = Path("conceptlens-out") / "games"
# A judgement of what a laptop finishes in one sitting. An image's masks cost far more than a row's.
_ROWS_PER_CLASS = 50
_IMAGES_PER_CLASS = 10


@analysis
def study(
    run: Run,
    table: Path | None = option("FILE", "Rows or sentences, with their labels."),
    label_column: list[str] | None = option(
        "NAME", "The column of true labels. Repeat it to hide more columns from the model."
    ),
    images: Path | None = option("DIR", "A folder with one subfolder per class."),
    per_class: int | None = option("N", "Samples per class. Default: 50 rows or 10 images."),
    checkpoint: list[Path] | None = option(
        "FILE", "An earlier checkpoint, named after its file. Repeatable."
    ),
    compare: str | None = option("MODEL", "A second model to compare with the first."),
    compare_weights: Path | None = option("FILE", "The second model's weights."),
    players: str | None = option("KIND", "As for explain."),
    baseline: str | None = option("KIND", "As for explain. Default: the paper's tau."),
    reference: Path | None = option("PATH", "Typical inputs. Default: all the inputs."),
    score: str = option("KIND", "log_odds, logit or probability.", default="log_odds"),
    noise: float = option(
        "SIGMA", "Standard deviation of the input noise. 0 skips it.", default=0.02
    ),
    draws: int = option("N", "Draws of noise.", default=5),
    attack: bool = typer.Option(True, help="Measure the sensitivity to PGD."),
    cache: Path | None = option(
        "DIR",
        "A folder for the scores, so that a stopped run can resume. Default: games/ in the output.",
    ),
    scheduler: str | None = option("ADDRESS", "A Dask scheduler to evaluate the masks on."),
) -> Result:
    """Compare simple and complex concepts: stability, consistency, learning and robustness."""
    source = table or images
    if source is None or (table and images) or bool(table) != bool(label_column):
        raise ConceptLensError(
            "Give the samples: --table FILE --label-column NAME, or --images DIR."
        )
    if per_class is not None:
        check_count("--per-class", per_class)

    from conceptlens.inputs.examples import Examples
    from conceptlens.interactions.cache.cache import has_weights
    from conceptlens.network.network import Network

    label = label_column[0] if label_column else None
    hidden = label_column[1:] if label_column else []
    games = run.out / "games" if run.out else _CACHE

    def study_of(bundle: cl.ModelBundle, checkpoints: dict[str, Path]) -> cl.Study:
        network = Network(bundle, batch_size=run.batch_size)
        examples = Examples.with_labels(network, source, label, seed=run.seed, hidden=hidden)
        usual_count = _IMAGES_PER_CLASS if examples.kind == "image" else _ROWS_PER_CLASS
        return cl.study(
            bundle,
            images or examples.as_inputs(),  # A folder also gives the order of its classes.
            None if images else examples.labels,
            per_class=per_class or usual_count,
            players=players,
            **_masking(examples, baseline, reference, label_column or []),
            checkpoints=checkpoints,
            score=score,
            noise=noise,
            draws=draws,
            attack=cl.PGD() if attack else None,
            cache=cache or (games if has_weights(bundle) else None),
            client=scheduler,
            seed=run.seed,
            batch_size=run.batch_size,
        )

    first = run.open_model()
    files = checkpoint or []
    earlier = dict(zip(unique_names(file.stem for file in files), files, strict=True))
    if not (compare or compare_weights):
        return study_of(first, earlier)
    second = replace(run, model=compare or run.model, weights=compare_weights).open_model()
    sources = run.weights or run.model, compare_weights or compare or run.model
    first_name, second_name = unique_names(map(shareable, sources))
    return cl.compare_studies(
        {first_name: study_of(first, earlier), second_name: study_of(second, {})}
    )


def _masking(
    examples: "Examples", baseline: str | None, reference: Path | None, labels: list[str]
) -> dict[str, Any]:
    """The baseline and the reference. For numbers they are the paper's τ, and all the inputs."""
    from conceptlens.cli.inputs import array_baseline, features

    if examples.kind in ("text", "pair"):
        return {"baseline": baseline}
    typical: Any = reference
    if reference is None:
        typical = examples.as_inputs()
    elif examples.kind == "row":
        (typical,) = features([reference], examples.network.bundle.model, labels, required=False)
    is_image = examples.kind == "image"
    return {"baseline": array_baseline(baseline or "tau", is_image), "reference": typical}
