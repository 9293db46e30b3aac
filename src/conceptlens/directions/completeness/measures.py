"""Completeness and ConceptSHAP (Yeh et al. 2020; equation 1 and section 4.3 of Yeh et al. 2022)."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import collecting, with_notes
from conceptlens.core.seeding import generator
from conceptlens.directions.checks import check_concepts, concept_layer
from conceptlens.directions.completeness.answers import as_labels, data_answers, model_answers
from conceptlens.directions.completeness.fitting import STEPS, held_out_hits
from conceptlens.directions.completeness.problem import (
    DataProblem,
    ModelProblem,
    Problem,
    data_parts,
)
from conceptlens.directions.completeness.result import Completeness, ConceptSHAP
from conceptlens.directions.completeness.scoring import Scoring, check_division
from conceptlens.directions.completeness.shapley import ExactDesign, SampledDesign
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.layers.activations import LayerActivations
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output, output_matrix

_MOST_EXACT = 14


@with_notes
def completeness(
    model: Any,
    inputs: Any,
    labels: Any = None,
    *,
    concepts: Concepts,
    random_sets: int = 3,
    held_out: float = 0.3,
    training_steps: int = STEPS,
    multi_label: bool | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Completeness:
    """How much of the model's accuracy above chance survives when it sees only concept scores.

    A decoder is fitted from the scores back to the layer, through the model's own frozen head.

    Args:
        model: a PyTorch module, or None to ask whether the concepts suffice for the data alone.
        labels: a class for each input, or a row of 0 and 1. None takes the model's predictions.
        random_sets: how many sets of as many random directions to score beside the concepts.
        held_out: the share of inputs that are scored, and that no decoder sees.
        training_steps: the least number for a decoder.
        multi_label: whether each output is a yes or no of its own. By default the model tells,
            or else the labels.
    """
    check_count("random_sets", random_sets, least=0)
    check_count("training_steps", training_steps)
    count = len(check_concepts(concepts))
    network = None if model is None else Network(model, tokenizer=tokenizer, batch_size=batch_size)
    problem, source = _pose(
        network, inputs, labels, concepts, held_out, multi_label, seed, progress
    )

    def fit(directions: np.ndarray) -> np.ndarray:
        sets = np.eye(len(directions) // count, dtype=bool).repeat(count, axis=1)
        return held_out_hits(
            problem, directions, sets, steps=training_steps, seed=seed, progress=progress
        )

    shape = (random_sets * count, concepts.width)
    random = generator(seed, "random directions").normal(size=shape) / concepts.width**0.5
    return Completeness(
        **_recovery(problem.scoring, fit(concepts.directions)[0]),
        **source,
        training_steps=training_steps,
        random_scores=problem.scoring.scores(fit(random)) if random_sets else np.zeros(0),
    )


@with_notes
def concept_shap(
    model: Any,
    inputs: Any,
    labels: Any = None,
    *,
    concepts: Concepts,
    method: str = "auto",
    budget: int | None = None,
    held_out: float = 0.3,
    training_steps: int = STEPS,
    multi_label: bool | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> ConceptSHAP:
    """Each concept's Shapley value in the game whose value is a coalition's completeness.

    Every coalition gets a decoder of its own. The other options are those of ``completeness``.

    Args:
        method: ``"exact"``, ``"sampled"``, or ``"auto"``: exact if 2ᵏ fits the budget.
        budget: the most coalitions to fit; by default 256, or 16 a concept if that is more.
    """
    check_count("training_steps", training_steps)
    count = len(check_concepts(concepts))
    budget = max(256, 16 * count) if budget is None else check_count("budget", budget, least=3)
    method = _choose_method(method, count, budget)
    network = None if model is None else Network(model, tokenizer=tokenizer, batch_size=batch_size)
    problem, source = _pose(
        network, inputs, labels, concepts, held_out, multi_label, seed, progress
    )
    scoring = problem.scoring
    targets = scoring.answers.targets[scoring.held_out]
    classes = range(targets.shape[1]) if targets.shape[1] > 1 else targets.unique().tolist()
    design = ExactDesign(count) if method == "exact" else SampledDesign(count, budget, seed)
    hits = held_out_hits(
        problem,
        concepts.directions,
        design.coalitions,
        steps=training_steps,
        seed=seed,
        progress=progress,
    )
    class_values = design.shapley(scoring.by_class(hits)[:, classes])
    by_fold = design.shapley(scoring.by_fold(hits))
    variances = by_fold.var(axis=0, ddof=1) / len(by_fold) + design.variances(scoring.scores(hits))
    return ConceptSHAP(
        **_recovery(scoring, hits[-1]),
        **source,
        training_steps=training_steps,
        coalitions=len(hits),
        values=class_values.sum(axis=0),
        standard_errors=np.sqrt(variances),
        class_values=class_values,
        classes=tuple(scoring.answers.classes[k] for k in classes),
        method=method,
    )


def _choose_method(method: str, count: int, budget: int) -> str:
    check_choice("method", method, ("auto", "exact", "sampled"))
    if method == "exact" and count > _MOST_EXACT:
        raise ConceptLensError(
            f"Exact values of {count} concepts need 2^{count} decoders; the limit is "
            f'{_MOST_EXACT} concepts. Use method="sampled".'
        )
    fits = count <= _MOST_EXACT and 2**count <= budget
    return "exact" if method == "exact" or count == 1 or (method == "auto" and fits) else "sampled"


@torch.inference_mode(False)
def _pose(
    network: Network | None,
    inputs: Any,
    labels: Any,
    concepts: Concepts,
    held_out: float,
    multi_label: bool | None,
    seed: int,
    progress: bool,
) -> tuple[Problem, dict[str, Any]]:
    """The problem, and the fields of a result that say where it came from."""
    source = {"names": tuple(concepts.names), "seed": seed, "model": None, "layer": None}
    if network is None:
        if labels is None:
            raise ConceptLensError(
                "With neither a model nor labels, nothing is predicted. Give one."
            )
        parts = data_parts(inputs, concepts.width)
        check_division(len(parts), held_out)
        answers = data_answers(as_labels(labels, len(parts)), multi_label)
        scoring = Scoring(answers, None, held_out=held_out, seed=seed)
        return DataProblem(parts, scoring), source | {"against": "data"}
    examples = Examples(network, inputs, name="the inputs", seed=seed, labelled=labels is not None)
    check_division(len(examples), held_out)
    labels = None if labels is None else as_labels(labels, len(examples))
    notes: dict[str, None] = {}
    with collecting(notes):
        hooks = concept_layer(examples, concepts)
        layer = LayerActivations(
            hooks, examples, width=concepts.width, read=_class_scores, progress=progress
        )
        answers = model_answers(network, layer.outputs, labels, multi_label)
    scoring = Scoring(
        answers, answers.task.matrix(layer.outputs, len(examples)), held_out=held_out, seed=seed
    )
    source |= {"model": network.bundle.name, "layer": layer.name, "assumptions": tuple(notes)}
    return ModelProblem(layer, scoring), source | {
        "against": "predictions" if labels is None else "labels"
    }


def _class_scores(output: Output, rows: int) -> torch.Tensor:
    with suppress(ConceptLensError):
        if not (matrix := output_matrix(output, rows)).isnan().any():
            return matrix
    raise ConceptLensError(
        "The model's output holds NaN, or is not one row of class scores an input. "
        "Give a classifier, or wrap the model so that it returns its logits."
    )


def _recovery(scoring: Scoring, hits: np.ndarray) -> dict[str, Any]:
    return {
        "score": float(scoring.scores(hits[None])[0]),
        "standard_error": scoring.error(hits),
        "accuracy": float(hits.mean()),
        "model_accuracy": scoring.model_accuracy,
        "chance": scoring.chance,
        "inputs": len(scoring.answers.targets),
        "held_out": len(scoring.held_out),
    }
