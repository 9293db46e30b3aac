"""Completeness and ConceptSHAP (Yeh et al. 2020; equation 1 and section 4.3 of Yeh et al. 2022)."""

import numpy as np
from numpy.typing import ArrayLike

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.seeding import generator
from conceptlens.directions.checks import check_concepts
from conceptlens.directions.completeness.problem import STEPS, DecodingProblem
from conceptlens.directions.completeness.result import Completeness, ConceptSHAP, Recovery
from conceptlens.directions.completeness.shapley import (
    COALITIONS_PER_CONCEPT,
    ExactDesign,
    SampledDesign,
)
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.network import Network
from conceptlens.readers.bundle import Model

# With fewer, the standard error of an accuracy can be over five points.
_FEW_HELD_OUT = 100
_MOST_EXACT = 14  # A bound on time: that is 16,383 decoders.
_DEFAULT_BUDGET = 256  # All the coalitions of 8 concepts.
_LEAST_BUDGET = 3  # One coalition, its complement, and the full one.


@with_notes
def completeness(
    model: Model | None,
    inputs: Inputs,
    labels: ArrayLike | None = None,
    *,
    concepts: Concepts,
    random_sets: int = 3,
    held_out: float = 0.3,
    training_steps: int = STEPS,
    multi_label: bool | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Completeness:
    """Measure how much of the model's accuracy above chance the concepts alone recover.

    A decoder is trained to rebuild the layer from the concept activations, and the rest of the
    model runs on what it rebuilds. Completeness is 1 if that is as accurate as the model, and 0 if
    it is no better than chance.

    Args:
        model: a PyTorch module, or None to ask whether the concepts suffice for the data alone.
        labels: a class for each input, or a row of 0 and 1. None takes the model's predictions.
        random_sets: how many sets of random directions to evaluate for comparison. Each has one
            direction per concept.
        held_out: the share of inputs that are kept from the decoders, to measure accuracy on.
        training_steps: the minimum number of steps for which a decoder trains.
        multi_label: whether each output is a separate yes or no. By default this is read from the
            model, or else from the labels.

    Examples:
        The model classifies by its first feature, so that direction is all that it needs.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 2, bias=False))
        >>> model[1].weight.data = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
        >>> inputs = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]).repeat(50, 1)
        >>> first = cl.Concepts([[1, 0]], layer="0")
        >>> cl.completeness(model, inputs, concepts=first, training_steps=20).score
        1.0
    """
    check_count("random_sets", random_sets, least=0)
    count = len(check_concepts(concepts))
    network = None if model is None else Network(model, tokenizer=tokenizer, batch_size=batch_size)
    problem = DecodingProblem(
        network,
        inputs,
        labels,
        concepts,
        held_out=held_out,
        steps=training_steps,
        multi_label=multi_label,
        seed=seed,
        progress=progress,
    )

    def fit(directions: np.ndarray) -> np.ndarray:
        sets = np.eye(len(directions) // count, dtype=bool).repeat(count, axis=1)
        return problem.held_out_hits(directions, sets)

    shape = (random_sets * count, concepts.width)
    random = generator(seed, "random directions").normal(size=shape) / concepts.width**0.5
    result = Completeness(
        **problem.scoring.recovery(fit(concepts.directions)[0]),
        **problem.source,
        random_scores=problem.scoring.scores(fit(random)) if random_sets else np.zeros(0),
    )
    if result._is_matched:
        note_doubt(
            "The same number of random directions can do as well, so this completeness is no "
            "evidence that the model uses these particular concepts."
        )
    _note_few_held_out(result)
    return result


@with_notes
def concept_shap(
    model: Model | None,
    inputs: Inputs,
    labels: ArrayLike | None = None,
    *,
    concepts: Concepts,
    method: str = "auto",
    budget: int | None = None,
    held_out: float = 0.3,
    training_steps: int = STEPS,
    multi_label: bool | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> ConceptSHAP:
    """Share the completeness among the concepts, by their Shapley values.

    A coalition is a subset of the concepts, and each one gets a decoder of its own. The other
    options are those of ``completeness``.

    Args:
        method: ``"exact"``, ``"sampled"``, or ``"auto"``, which is exact if all 2ᵏ coalitions of
            the k concepts fit the budget.
        budget: the most coalitions to fit; by default 256, or 16 per concept if that is more.

    Examples:
        The model classifies by its first feature, so that concept gets all the credit.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 2, bias=False))
        >>> model[1].weight.data = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
        >>> inputs = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]).repeat(200, 1)
        >>> concepts = cl.Concepts(np.eye(2), names=["used", "ignored"], layer="0")
        >>> result = cl.concept_shap(model, inputs, concepts=concepts, training_steps=20)
        >>> [round(value) for value in result.values.tolist()]
        [1, 0]
    """
    count = len(check_concepts(concepts))
    if budget is None:
        budget = max(_DEFAULT_BUDGET, COALITIONS_PER_CONCEPT * count)
    budget = check_count("budget", budget, least=_LEAST_BUDGET)
    method = _choose_method(method, count, budget)
    network = None if model is None else Network(model, tokenizer=tokenizer, batch_size=batch_size)
    problem = DecodingProblem(
        network,
        inputs,
        labels,
        concepts,
        held_out=held_out,
        steps=training_steps,
        multi_label=multi_label,
        seed=seed,
        progress=progress,
    )
    scoring = problem.scoring
    targets = scoring.answers.targets[scoring.held_out]
    classes = range(targets.shape[1]) if targets.shape[1] > 1 else targets.unique().tolist()
    design = ExactDesign(count) if method == "exact" else SampledDesign(count, budget, seed)
    hits = problem.held_out_hits(concepts.directions, design.coalitions)
    class_values = design.shapley(scoring.by_class(hits)[:, classes])
    by_fold = design.shapley(scoring.by_fold(hits))
    variances = by_fold.var(axis=0, ddof=1) / len(by_fold) + design.variances(scoring.scores(hits))
    result = ConceptSHAP(
        **scoring.recovery(hits[-1]),
        **problem.source,
        coalitions=len(hits),
        values=class_values.sum(axis=0),
        standard_errors=np.sqrt(variances),
        class_values=class_values,
        classes=tuple(scoring.answers.classes[k] for k in classes),
        method=method,
    )
    _note_few_held_out(result)
    return result


def _note_few_held_out(result: Recovery) -> None:
    if result.held_out < _FEW_HELD_OUT:
        note_doubt(f"Only {result.held_out} inputs were held out, so small differences are noise.")


def _choose_method(method: str, count: int, budget: int) -> str:
    check_choice("method", method, ("auto", "exact", "sampled"))
    if method == "exact" and count > _MOST_EXACT:
        raise ConceptLensError(
            f"Exact values of {count} concepts need 2^{count} decoders; the limit is "
            f'{_MOST_EXACT} concepts. Use method="sampled".'
        )
    fits = count <= _MOST_EXACT and 2**count <= budget
    if count == 1 or (method == "auto" and fits):
        return "exact"
    return "sampled" if method == "auto" else method
