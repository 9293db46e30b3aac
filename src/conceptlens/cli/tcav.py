"""``conceptlens tcav``."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import conceptlens as cl
from conceptlens.cli.options import LABEL_COLUMNS, LEVEL, TARGET, Run, analysis, option, switch
from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.notes import note_assumption
from conceptlens.core.result import Result
from conceptlens.core.text import decoded
from conceptlens.interplay.measured import MEASURES, measures_on

if TYPE_CHECKING:
    from conceptlens.network.network import Network

_LABELLED = measures_on("labelled")


@analysis
def tcav(
    run: Run,
    inputs: Path = option(
        "PATH",
        "The inputs to test on: a folder of images, a file of sentences or a table.",
        default=...,
    ),
    concept: list[Path] | None = option(
        "PATH", "One concept's examples, named after it. Repeatable."
    ),
    word: list[str] | None = option(
        "TEXT", "A concept whose examples are sought among crops of your images. Repeatable."
    ),
    namer: str | None = option(
        "MODEL", "The image-text model that finds the examples of each --word. Default: SigLIP."
    ),
    with_it: list[Path] | None = typer.Option(
        None, "--with", metavar="PATH", help="Examples with a concept, named after it. Repeatable."
    ),
    without: list[Path] | None = option(
        "PATH", "For each --with, the same examples without the concept, in the same order."
    ),
    saved: Path | None = typer.Option(
        None, "--concepts", metavar="RESULT", help="Saved concepts, such as discover's."
    ),
    random: Path | None = option("PATH", "Ordinary examples; several hundred work well."),
    target: str | None = TARGET,
    layer: list[str] | None = option("NAME", "Repeatable. Default: three across the depth."),
    concept_column: list[str] | None = option(
        "NAME", "Make concepts from this column of the --random table."
    ),
    label_column: list[str] | None = LABEL_COLUMNS,
    score: str = option(
        "KIND", "logit, log_probability, log_odds or probability.", default="logit"
    ),
    method: str = option(
        "KIND", "ridge, logistic, hinge, or mean_difference for Pattern-CAVs.", default="ridge"
    ),
    relative: bool = switch("--relative", "Fit each CAV against the other concepts' examples."),
    test: str = option("KIND", "permutation, one_sample_t or two_sample_t.", default="permutation"),
    shuffles: int | None = option("N", "Shuffles in the test. Default: up to 9,999."),
    level: float = LEVEL,
    pooling: str = option("KIND", "auto, flatten, mean, first or last.", default="auto"),
    measure: list[str] | None = option("KIND", f"Also measure: {', '.join(MEASURES)}. Repeatable."),
    labelled: Path | None = option(
        "PATH",
        f"For {' and '.join(_LABELLED)}: class folders, or a table with its --label-column. "
        "Default: the model's own predictions on the inputs and the random examples.",
    ),
) -> Result:
    """Test whether a model uses concepts that you give by examples."""
    if len(with_it or ()) != len(without or ()):
        raise ConceptLensError("Pairs have two sides. Give one --without for each --with.")
    if saved and (concept or concept_column or with_it or word):
        raise ConceptLensError("Give either saved --concepts or concepts by examples, not both.")
    if not (concept or concept_column or saved or with_it or word):
        raise ConceptLensError("No concept was given. Give --concept a folder or file of examples.")
    if concept_column and random is None:
        raise ConceptLensError("--concept-column names a column of a table. Give it as --random.")
    _check_measures(measure or [], labelled)
    from conceptlens.cli.inputs import labelled_classes, saved_concepts, without_columns
    from conceptlens.directions.sets import named_paths
    from conceptlens.network.network import Network

    network = Network(run.open_model(), batch_size=run.batch_size)
    columns = label_column or []
    examples = without_columns(network, inputs, columns, required=labelled is None)
    concepts = named_paths(concept or [])
    for column in concept_column or ():
        concepts |= cl.concepts_by_label(random, column)
    ordinary: Any = random
    if word:
        found, crops = _among_crops(word, namer, [inputs, random] if random else [inputs], run.seed)
        concepts |= found
        if random is None and not relative:
            ordinary = crops
            note_assumption(
                "The random examples are crops of the inputs. --random would widen the search."
            )
    edited = named_paths(with_it or [])
    pairs = {name: (plain, edited[name]) for name, plain in zip(edited, without or (), strict=True)}
    known = None
    if labelled is not None:
        # It is read first, since its labels may show how the model wants its images.
        classes = labelled_classes(network, labelled, columns, getattr(examples, "columns", None))
        network = classes.examples.network
        known = classes.examples.as_inputs(), classes.indices
    result = cl.tcav(
        network.bundle,
        examples,
        concepts=saved_concepts(saved) if saved else concepts or None,
        random=ordinary,
        pairs=pairs,
        layers=layer or None,
        target=target,
        score=score,
        method=method,
        relative=relative,
        test=test,
        shuffles=shuffles,
        level=level,
        pooling=pooling,
        seed=run.seed,
        batch_size=run.batch_size,
    )
    if not measure:
        return result
    if relative:
        ordinary = _as_one_set(network, examples, list(concepts.values()))
    elif ordinary is None and without:
        ordinary = _as_one_set(network, examples, without)
    measured = cl.measure_concepts(
        network.bundle,
        examples,
        result,
        measures=measure,
        random=ordinary,
        labelled=known,
        seed=run.seed,
        batch_size=run.batch_size,
    )
    run.failures = list(measured.failures)
    return measured


def _among_crops(
    words: list[str], namer: str | None, folders: list[Path], seed: int
) -> tuple[dict[str, Any], list[Any]]:
    """Each word's examples, and all the crops among which they were sought."""
    from conceptlens.auditing.naming import DEFAULT_NAMER, checked_words, crops_of, examples_among

    words = checked_words([decoded(word) for word in words])
    crops = crops_of(folders, seed)
    return examples_among(crops, words, namer or DEFAULT_NAMER), crops


def _as_one_set(network: "Network", inputs: Any, sources: list[Any]) -> Any:
    from conceptlens.directions.sets import beside
    from conceptlens.inputs.examples import Examples
    from conceptlens.interplay.measuring import joined

    examples = Examples(network, inputs, name="the inputs")
    return joined([beside(examples, source, "the examples", seed=0) for source in sources])


def _check_measures(measures: list[str], labelled: Path | None) -> None:
    for measure in measures:
        check_choice("measure", measure, MEASURES)
    if labelled is not None and set(measures).isdisjoint(_LABELLED):
        raise ConceptLensError(
            f"--labelled is read only by --measure {' and --measure '.join(_LABELLED)}. Add one."
        )
