"""``conceptlens study``."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

import conceptlens as cl
from conceptlens.cli.options import Run, analysis, option
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.files import shareable
from conceptlens.core.result import Result
from conceptlens.core.text import unique_names

_CACHE = Path("conceptlens-out") / "games"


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
    from conceptlens.cli.inputs import array_baseline, features
    from conceptlens.inputs.classes import chooses_one_class, match_classes
    from conceptlens.inputs.examples import Examples
    from conceptlens.interactions.cache.cache import has_weights
    from conceptlens.network.network import Network

    bundles = [run.open_model()]
    if compare or compare_weights:
        second = replace(run, model=compare or run.model, weights=compare_weights)
        bundles.append(second.open_model())
    games = run.out / "games" if run.out else _CACHE
    files = checkpoint or []
    earlier = dict(zip(unique_names(file.stem for file in files), files, strict=True))

    def study_of(bundle: cl.ModelBundle, checkpoints: dict[str, Path]) -> cl.Study:
        names = label_column or []
        network = Network(bundle, batch_size=run.batch_size)
        examples = Examples.with_labels(
            network, source, next(iter(names), None), seed=run.seed, hidden=names[1:]
        )
        labels = examples.labels
        if chooses_one_class(examples):
            # All the inputs show a misfit better than the few that are studied.
            classes = match_classes(examples, progress=True)
            bundle = replace(classes.examples.network.bundle, class_names=classes.task.names)
            labels = classes.labels
        most = check_count("--per-class", per_class or (10 if examples.kind == "image" else 50))
        rows = examples.some_of_each_class(most)
        typical: Any = None
        masking: Any = baseline
        if examples.kind not in ("text", "pair"):
            typical = examples.as_inputs() if reference is None else reference
            if reference and examples.kind == "row":
                (typical,) = features([reference], bundle.model, label_column or [], required=False)
            masking = array_baseline(baseline or "tau", examples.kind == "image")
        return cl.study(
            bundle,
            examples.subset(rows).as_inputs(),
            [labels[row] for row in rows],
            players=players,
            baseline=masking,
            reference=typical,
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

    studies = list(map(study_of, bundles, [earlier, {}]))
    if len(studies) == 1:
        return studies[0]
    sources = run.weights or run.model, compare_weights or compare or run.model
    names = unique_names(map(shareable, sources))
    return cl.compare_studies(dict(zip(names, studies, strict=True)))
