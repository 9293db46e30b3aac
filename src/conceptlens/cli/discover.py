"""``conceptlens discover``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conceptlens.cli import options
from conceptlens.cli.inputs import open_model, saved_concepts, without_columns
from conceptlens.cli.output import run_command
from conceptlens.discovery.methods import METHODS

if TYPE_CHECKING:
    from conceptlens.core.result import Result


def discover(
    model: options.Model,
    inputs: Annotated[
        Path,
        typer.Option(
            metavar="PATH",
            help="Examples of the class: a folder of images, a file of sentences or a table.",
        ),
    ],
    target: options.Target = None,
    layer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the last that has positions.")
    ] = None,
    method: Annotated[
        str, typer.Option(metavar="KIND", help=f"auto, {', '.join(METHODS)}.")
    ] = "auto",
    count: Annotated[
        int | None, typer.Option(metavar="N", help="Concepts to look for. Default: 10; ACE, 25.")
    ] = None,
    concepts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Judge saved concepts, in place of finding new ones."),
    ] = None,
    random: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Examples of other classes, to compare the inputs with."),
    ] = None,
    name_from: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="A concept's examples, to suggest its name. Repeatable."),
    ] = None,
    label_column: options.LabelColumns = None,
    score: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="log_odds, logit, log_probability or probability."),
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
    """Find the concepts that a model uses, with no concept labels."""

    def work() -> Result:
        from conceptlens.discovery.discover import discover
        from conceptlens.network.network import Network

        given = None if concepts is None else saved_concepts(concepts)
        bundle = open_model(model, weights, class_names, outputs, device, trust_remote_code)
        return discover(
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
            seed=seed,
            batch_size=batch_size,
        )

    run_command("discover", work, out=out, as_json=as_json)
