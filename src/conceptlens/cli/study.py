"""``conceptlens study``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conceptlens.cli import options
from conceptlens.cli.inputs import (
    array_baseline,
    features,
    labelled,
    open_model,
    some_of_each_class,
)
from conceptlens.cli.output import run_command
from conceptlens.core.errors import ConceptLensError

if TYPE_CHECKING:
    from conceptlens.core.result import Result

_CACHE = Path("conceptlens-out") / "games"


def study(
    model: options.Model,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Rows or sentences, with their labels.")
    ] = None,
    label_column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The column of true labels. Repeat to leave out others."),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder for each class, named after it.")
    ] = None,
    per_class: Annotated[
        int | None,
        typer.Option(metavar="N", help="Samples of each class. Default: 50 rows or 10 images."),
    ] = None,
    checkpoint: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Earlier weights, named after the file. Repeatable."),
    ] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A second model to set beside the first.")
    ] = None,
    compare_weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The second model's weights.")
    ] = None,
    players: Annotated[str | None, typer.Option(metavar="KIND", help="As for explain.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="KIND", help="As for explain. Default: the paper's tau.")
    ] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Typical inputs. Default: all the inputs.")
    ] = None,
    score: Annotated[
        str, typer.Option(metavar="KIND", help="log_odds, logit or probability.")
    ] = "log_odds",
    noise: Annotated[float, typer.Option(metavar="SIGMA", help="0 skips the noisy games.")] = 0.02,
    draws: Annotated[int, typer.Option(metavar="N", help="Draws of noise.")] = 5,
    attack: Annotated[bool, typer.Option(help="Measure the sensitivity to PGD.")] = True,
    cache: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keeps finished games. Default: games/ beside the output."
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to play the games on.")
    ] = None,
    weights: options.Weights = None,
    class_names: options.ClassNames = None,
    outputs: options.Outputs = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = False,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """How stable, consistent, early and robust are a model's concepts, by order?"""
    source = table or images
    if source is None or (table and images) or bool(table) != bool(label_column):
        raise ConceptLensError(
            "Give the samples: --table FILE --label-column NAME, or --images DIR."
        )

    def work() -> Result:
        import conceptlens as cl
        from conceptlens.core.text import unique_names
        from conceptlens.interactions.study.store import has_weights

        loading = class_names, outputs, device, trust_remote_code
        bundles = [open_model(model, weights, *loading)]
        if compare or compare_weights:
            bundles.append(open_model(compare or model, compare_weights, *loading))
        files = checkpoint or []
        earlier = dict(zip(unique_names(file.stem for file in files), files, strict=True))

        def study_of(bundle: cl.ModelBundle) -> cl.Study:
            inputs, labels = labelled(source, label_column or [], bundle.model)
            typical: Any = None
            masking: Any = baseline
            if bundle.tokenizer is None:
                typical = inputs if reference is None else reference
                if reference and table:
                    (typical,) = features(
                        [reference], bundle.model, label_column or [], required=False
                    )
                masking = array_baseline(baseline or "tau", images is not None)
            return cl.study(
                bundle,
                *some_of_each_class(inputs, labels, per_class or (50 if table else 10), seed=seed),
                players=players,
                baseline=masking,
                reference=typical,
                checkpoints=earlier if bundle is bundles[0] else None,
                score=score,
                noise=noise,
                draws=draws,
                attack=cl.PGD() if attack else None,
                cache=cache
                or ((out / "games" if out else _CACHE) if has_weights(bundle) else None),
                client=scheduler,
                seed=seed,
                batch_size=batch_size,
            )

        studies = list(map(study_of, bundles))
        names = unique_names([weights or model, compare_weights or compare])
        return (
            cl.compare_studies(dict(zip(names, studies, strict=True)))
            if studies[1:]
            else studies[0]
        )

    run_command("study", work, out=out, as_json=as_json)
