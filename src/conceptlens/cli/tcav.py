"""``conceptlens tcav``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conceptlens.cli import options
from conceptlens.cli.inputs import open_model, saved_concepts, without_columns
from conceptlens.cli.output import (
    REPORT_FILE,
    RESULT_FILE,
    keep,
    output_diverted,
    output_folder,
    show,
)
from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.interplay.measured import MEASURES, measures_on

if TYPE_CHECKING:
    from conceptlens.core.result import Result

_LABELLED = measures_on("labelled")


def tcav(
    model: options.Model,
    inputs: Annotated[
        Path,
        typer.Option(
            metavar="PATH",
            help="The examples in question: a folder of images, a file of sentences or a table.",
        ),
    ],
    concept: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="One concept's examples, named after it. Repeatable."),
    ] = None,
    saved: Annotated[
        Path | None,
        typer.Option("--concepts", metavar="FILE", help="Saved concepts, such as discover's."),
    ] = None,
    random: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Ordinary examples; several hundred work well."),
    ] = None,
    target: options.Target = None,
    layer: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Repeatable. Default: three across the depth."),
    ] = None,
    concept_column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Make concepts from this column of the --random table."),
    ] = None,
    label_column: options.LabelColumns = None,
    score: Annotated[
        str, typer.Option(metavar="KIND", help="logit, log_probability, log_odds or probability.")
    ] = "logit",
    method: Annotated[
        str, typer.Option(metavar="KIND", help="ridge, logistic, hinge or mean_difference.")
    ] = "ridge",
    relative: Annotated[
        bool, typer.Option("--relative", help="Set each concept against the other concepts.")
    ] = False,
    test: Annotated[
        str, typer.Option(metavar="KIND", help="permutation, one_sample_t or two_sample_t.")
    ] = "permutation",
    shuffles: Annotated[
        int | None, typer.Option(metavar="N", help="Shuffles in the test. Default: up to 9,999.")
    ] = None,
    pooling: Annotated[
        str, typer.Option(metavar="KIND", help="auto, flatten, mean, first or last.")
    ] = "auto",
    measure: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help=f"Also measure: {', '.join(MEASURES)}. Repeatable."),
    ] = None,
    labelled: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help=f"For {' and '.join(_LABELLED)}: class folders, or a table with its "
            "--label-column. Default: the model's own predictions on the inputs and the random "
            "examples.",
        ),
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
    """Test whether a model uses concepts that you give by examples."""
    if saved and (concept or concept_column):
        raise ConceptLensError("Give either saved --concepts or concepts by examples, not both.")
    if not concept and not concept_column and not saved:
        raise ConceptLensError("No concept was given. Give --concept a folder or file of examples.")
    _check_measures(measure or [], labelled)

    def work() -> tuple[Result, list[str]]:
        from conceptlens.cli.measures import Measurer, labelled_set
        from conceptlens.directions.sets import named_paths
        from conceptlens.directions.tcav.call import tcav
        from conceptlens.network.network import Network

        bundle = open_model(model, weights, class_names, outputs, device, trust_remote_code)
        network, columns = Network(bundle, batch_size=batch_size), label_column or []
        examples = without_columns(network, inputs, columns, required=labelled is None)
        concepts = named_paths(concept or []) | _from_columns(random, concept_column or [])
        classes = None if labelled is None else labelled_set(network, examples, labelled, columns)
        result = tcav(
            bundle,
            examples,
            concepts=saved_concepts(saved) if saved else concepts,
            random=random,
            layers=layer or None,
            target=target,
            score=score,
            method=method,
            relative=relative,
            test=test,
            shuffles=shuffles,
            pooling=pooling,
            seed=seed,
            batch_size=batch_size,
        )
        if not measure:
            return result, []
        others = list(concepts.values()) if relative else [random]
        return Measurer(network, result, examples, others, classes).measure(measure)

    with output_folder("tcav", out) as folder, output_diverted():
        result, failures = work()
        keep({RESULT_FILE: result}, folder)
    if failures:
        raise ConceptLensError(f"{' '.join(failures)} The rest is in {folder / REPORT_FILE}.")
    show(result, folder, as_json=as_json)


def _check_measures(measures: list[str], labelled: Path | None) -> None:
    for measure in measures:
        check_choice("measure", measure, MEASURES)
    if labelled is not None and set(measures).isdisjoint(_LABELLED):
        raise ConceptLensError(
            f"--labelled is read only by --measure {' and --measure '.join(_LABELLED)}. Add one."
        )


def _from_columns(table: Path | None, columns: list[str]) -> dict[str, Any]:
    from conceptlens.directions.sets import concepts_by_label

    if columns and table is None:
        raise ConceptLensError("--concept-column names a column of a table. Give it as --random.")
    return {
        name: rows for column in columns for name, rows in concepts_by_label(table, column).items()
    }
