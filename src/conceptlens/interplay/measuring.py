"""``measure_concepts``: several importance measures of a test's CAVs, in one table."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

import conceptlens
from conceptlens.core.errors import ConceptLensError, check_choice, check_names
from conceptlens.core.notes import note_assumption, note_doubt, pass_on, with_notes
from conceptlens.directions.sets import beside, open_inputs
from conceptlens.directions.tcav.result import TCAVResult
from conceptlens.inputs.classes import match_classes
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.interplay.measured import MEASURES, MeasuredConcepts, measures_on
from conceptlens.network.batches import Batch
from conceptlens.network.tasks import Score, Target, check_score, choose_scorer
from conceptlens.readers.bundle import Model


@with_notes
def measure_concepts(
    model: Model,
    inputs: Inputs,
    result: TCAVResult,
    *,
    measures: Sequence[str],
    random: Inputs | None = None,
    labelled: Inputs | tuple[Inputs, Any] | None = None,
    score: Score | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> MeasuredConcepts:
    """Add importance measures to the ``result`` of ``tcav``, for its CAVs at each of its layers.

    A measure that fails at a layer leaves its cells empty, and a note gives the cause.

    Args:
        inputs: the examples whose score is explained, as ``tcav`` got them.
        measures: any of ``"ics"``, ``"basis"``, ``"completeness"``, ``"shap"`` and
            ``"interactions"``.
        random: the examples that the concepts were set against. They are the ``reference`` of the
            measures that take one.
        labelled: for completeness and ConceptSHAP, ``(inputs, labels)``, or a set with labels of
            its own, such as a folder of classes. Without it, they measure agreement with the
            model's predictions on ``inputs`` and ``random``.
        score: by default that of ``result``. If it was a function, give it again.

    Examples:
        The logit of class 0 is feature 0, and the concept's examples are high in that feature.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(8, 2))
        >>> model[1].weight.data = torch.eye(2, 8)
        >>> inputs, random, striped = torch.randn(400, 8).split([50, 300, 50])
        >>> striped[:, 0] += 5
        >>> result = cl.tcav(model, inputs, concepts={"striped": striped}, random=random, target=0)
        >>> measured = cl.measure_concepts(model, inputs, result, measures=["basis"])
        >>> measured.to_frame()["basis_share"].item() > 0.9
        True
    """
    _check(result, measures, labelled)
    examples = open_inputs(model, inputs, tokenizer, batch_size, seed)
    network = examples.network
    others = [] if random is None else [beside(examples, random, "the random examples", seed)]
    if score is None:
        score = _score_of(result)
    offered = {
        "target": result.target,
        "score": score,
        "reference": others[0].as_inputs() if others else None,
        "seed": seed,
        "batch_size": batch_size,
        "progress": progress,
    }
    pass_on(result.notes)

    needed = {MEASURES[name].on for name in measures}
    arguments: dict[str, tuple[Any, ...]] = {}
    if "inputs" in needed:
        arguments["inputs"] = (examples.as_inputs(),)
    if "labelled" in needed:
        arguments["labelled"] = _labelled_set(examples, others, labelled, progress)
    if "median" in needed:
        arguments["median"] = (_median_input(examples, result.target, score, progress),)

    found: dict[str, dict[str, Any]] = {name: {} for name in measures}
    failures = []
    for name, by_layer in found.items():
        measure = MEASURES[name]
        function = getattr(conceptlens, measure.function)
        options = _taken_by(function, offered) | dict(measure.options)
        for layer, concepts in result.cavs.items():
            try:
                by_layer[layer] = function(
                    network.bundle, *arguments[measure.on], concepts=concepts, **options
                )
            except ConceptLensError as error:
                failure = f"There is no {name} at {layer}. {error}"
                note_doubt(failure)
            else:
                pass_on(by_layer[layer].notes, prefix=f"{name} at {layer}: ")
        if not by_layer:
            failures.append(failure)
    return MeasuredConcepts(
        tcav=result,
        measures=found,
        failures=tuple(failures),
        model=result.model,
        target=result.target,
        target_name=result.target_name,
        score=result.score,
        seed=seed,
    )


def joined(sets: Sequence[Examples]) -> Inputs:
    """Several sets as one. Image files stay paths, so that they are read only when needed."""
    columns = sets[0].columns
    if columns is not None:
        tables = [pd.DataFrame(each.as_inputs(), columns=columns) for each in sets]
        return pd.concat(tables, ignore_index=True)
    items: list[Any] = []
    for each in sets:
        items += each.as_inputs() if each.holds_pictures else [each[k] for k in range(len(each))]
    return items


def _check(result: object, measures: Sequence[str], labelled: object) -> None:
    if not isinstance(result, TCAVResult):
        raise ConceptLensError(f"The result is a {type(result).__name__}. Give that of tcav.")
    check_names("measures", measures)
    for name in measures:
        check_choice("measure", name, MEASURES)
    readers = measures_on("labelled")
    if labelled is not None and set(measures).isdisjoint(readers):
        raise ConceptLensError(f"labelled= is read only by {' and '.join(readers)}. Add one.")


def _score_of(result: TCAVResult) -> Score:
    try:
        check_score(result.score)
    except ConceptLensError as error:
        raise ConceptLensError(
            "The test's score was a function, which a result does not keep. Give it as score=."
        ) from error
    return result.score


def _taken_by(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


def _labelled_set(
    examples: Examples, others: list[Examples], labelled: Any, progress: bool
) -> tuple[Any, ...]:
    """The inputs and the labels on which completeness is measured."""
    if labelled is None:
        beside_them = " and the examples that the concepts were set against" if others else ""
        note_assumption(
            f"With no labelled set (--labelled), {' and '.join(measures_on('labelled'))} measure "
            f"agreement with the model's own predictions, on the inputs{beside_them}."
        )
        return (joined([examples, *others]),)
    if isinstance(labelled, tuple) and len(labelled) == 2:
        return labelled
    known = Examples.with_labels(
        examples.network, labelled, name="the labelled set", columns=examples.columns
    )
    classes = match_classes(known, progress=progress)
    return classes.examples.as_inputs(), classes.indices


def _median_input(examples: Examples, target: Target | None, score: Score, progress: bool) -> Any:
    network = examples.network
    scores = np.zeros(len(examples))

    def work(rows: np.ndarray, batch: Batch) -> None:
        output = network(batch)
        scorer = choose_scorer(network, output, len(rows), target=target, score=score)
        scores[rows] = scorer(output, len(rows)).float().numpy(force=True)

    with network.running():
        examples.each_batch(work, progress=progress)
    row = int(scores.argsort(kind="stable")[len(scores) // 2])
    note_assumption(
        f"Interactions are those of {examples.describe(row)}, which has the median score."
    )
    return examples[row]
