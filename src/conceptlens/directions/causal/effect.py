"""The causal concept effect, E[f(x) | do(C = 1)] − E[f(x) | do(C = 0)]."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from conceptlens.core.arrays import one_each
from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.text import unique_names
from conceptlens.directions.causal.generated import FEWEST_IN_A_CELL, Generated
from conceptlens.directions.causal.outcomes import Outcomes, intervened, observed
from conceptlens.directions.causal.result import CausalEffect
from conceptlens.edits.kinds.swap import WordSwap
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target, check_score
from conceptlens.readers.bundle import Model

_CAUSAL = ("intervention", "dec", "encdec")
_MOST_VALUES = 50
_FEWEST_FOR_A_VAE = 50
_LEAST_EXPLAINED = 0.5
_LEAST_AGREEMENT = 0.9
_MOST_LEAKAGE = 0.2


@with_notes
def causal_effect(
    model: Model,
    inputs: Inputs,
    *,
    concept_labels: ArrayLike | None = None,
    intervene: Callable[[Any, Any], Any] | None = None,
    swap: Sequence[str | Sequence[str]] | None = None,
    values: Sequence[Any] | None = None,
    labels: ArrayLike | None = None,
    methods: str | Sequence[str] | None = None,
    comparator: str = "reconstruction",
    name: str = "the concept",
    target: Target | None = None,
    score: Score = "probability",
    epochs: int | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> CausalEffect:
    """Measure how the score changes when only a concept is changed (Goyal et al., 2019).

    Args:
        model: a PyTorch module, a scikit-learn estimator, a function of a batch, or a spec.
        inputs: a set of examples, in any form that ``tcav`` takes.
        concept_labels: the concept's value for each input. A variational autoencoder (VAE) learns
            from them to set the concept, and the result also gives the observed difference.
        intervene: ``intervene(batch, value)`` returns the batch with the concept set to ``value``.
            It gets a copy, and may edit it in place.
        swap: for texts, in place of ``intervene``: the words that replace each other, as in
            ``["France", "Iraq"]`` or ``[["he", "his"], ["she", "her"]]``.
        values: the concept's values. With two, the effect is that of the second against the first.
            By default those in ``concept_labels``, sorted, or else ``False`` and ``True``.
        labels: each input's class, which the VAE holds fixed. The VAE changes anything else that is
            correlated with the concept, so the labels should distinguish every known confounder.
            A VAE needs them.
        methods: any of ``"intervention"``, ``"dec"`` (decode draws from the prior) and ``"encdec"``
            (encode and decode the inputs). By default the first if ``intervene`` is given, and
            otherwise the other two.
        comparator: what ``"encdec"`` compares an edited input with: its ``"reconstruction"``,
            which cancels the VAE's blur, or the ``"original"``, as in the paper.
        name: what the result calls the concept.
        target: a class's index or label. By default, every class. For a language model, a
            continuation; by default the commonest next token.
        epochs: how long to train the VAE. By default, enough for about 3,000 steps.

    Examples:
        Column 0 is the concept, and adds 2 to the output. Column 1 goes with it, and adds 3.

        >>> model = lambda batch: 2 * batch[:, 0] + 3 * batch[:, 1]
        >>> inputs = np.array([[0.0, 0.0], [0.0, 0.0], [1.0, 1.0], [1.0, 1.0]])
        >>> def set_concept(batch, value):
        ...     batch[:, 0] = value
        ...     return batch
        >>> result = cl.causal_effect(
        ...     model, inputs, intervene=set_concept, concept_labels=inputs[:, 0]
        ... )
        >>> result.effect("intervention").item(), result.effect("observed").item()
        (2.0, 5.0)
    """
    check_score(score)
    check_choice("comparator", comparator, ("original", "reconstruction"))
    if epochs is not None:
        check_count("epochs", epochs)
    if swap is not None:
        if any(each is not None for each in (intervene, values, concept_labels)):
            raise ConceptLensError(
                "swap sets the concept itself. Leave out intervene, values and concept_labels."
            )
        intervene = WordSwap(swap)
        values = list(intervene.values)
    chosen = _methods(methods, concept_labels, intervene)
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    labelled = concept_labels is not None
    are_texts = swap is not None
    if labels is None:
        examples = Examples(
            network, inputs, name="the inputs", seed=seed, labelled=labelled, itemised=are_texts
        )
    else:
        examples = Examples.with_labels(network, inputs, labels, seed=seed)
        labels = examples.labels
    if isinstance(intervene, WordSwap):
        kept = [examples[row] for row in intervene.holders(examples)]
        examples = Examples(network, kept, name="the inputs", itemised=True)
    if len(examples) < 2:
        raise ConceptLensError("One input gives no standard error. Give at least 2.")
    codes, values = _concept_codes(concept_labels, values, len(examples))
    outcomes = Outcomes(examples, target=target, score=score, seed=seed, progress=progress)

    generated = None
    if chosen != ["intervention"]:
        classes = _held_fixed(labels, len(codes))
        _check_overlap(codes, classes)
        generated = Generated(outcomes, codes, classes, seed)
    found = {}
    if intervene is not None and "intervention" in chosen:
        as_arrays = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf"
        found["intervention"] = intervened(outcomes, intervene, values, as_arrays=as_arrays)
    checks: dict[str, Any] = {}
    if generated is not None:
        epochs = generated.fit(epochs)
        checks = generated.checks()
        faults = list(_faults(**checks))
        if faults and "intervention" not in found:
            raise ConceptLensError(f"No effect can be estimated. {' '.join(faults)}")
        for fault in faults:
            note_doubt(fault)
        found |= {each: generated.changes(each, comparator) for each in chosen if each not in found}
    estimates = {
        method: (changes.mean, changes.standard_error) for method, (changes, _) in found.items()
    }
    if concept_labels is not None:
        estimates["observed"] = observed(outcomes, codes)

    names = unique_names(values)
    return CausalEffect(
        concept=str(name),
        methods=tuple(estimates),
        values=names,
        targets=outcomes.targets,
        target_names=outcomes.names,
        effects=np.array([effect for effect, _ in estimates.values()]),
        standard_errors=np.array([error for _, error in estimates.values()]),
        inputs=len(examples),
        model=network.bundle.name,
        score=outcomes.scorer.name,
        seed=seed,
        comparator=comparator if "encdec" in chosen else None,
        previews={key: dict(zip(names, shown, strict=True)) for key, (_, shown) in found.items()},
        epochs=None if generated is None else epochs,
        **checks,
    )


def _methods(methods: str | Sequence[str] | None, concept_labels: Any, intervene: Any) -> list[str]:
    if not methods:
        methods = _CAUSAL[1:] if intervene is None else _CAUSAL[:1]
    methods = [methods] if isinstance(methods, str) else methods
    for method in methods:
        check_choice("method", method, _CAUSAL)
    if "intervention" in methods and not callable(intervene):
        raise ConceptLensError(
            "There is no function to intervene with. Give intervene=, which takes a batch and a "
            "value, and returns the batch with the concept set to that value."
        )
    if concept_labels is None and set(methods) != {"intervention"}:
        raise ConceptLensError(
            "Nothing says what the concept is. Give concept_labels= (the concept's value for each "
            "input) for a VAE to learn from, or use only intervene= (a function that sets it)."
        )
    return [method for method in _CAUSAL if method in methods]


def _concept_codes(concept_labels: Any, values: Any, count: int) -> tuple[np.ndarray, list[Any]]:
    """Each input's value as a position in the list of values, and that list."""
    codes, present = np.zeros(0, int), list[Any]()
    if concept_labels is not None:
        codes, present = _codes("concept labels", concept_labels, count)
    if values is None:
        values = present or [False, True]
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    if not 2 <= len(values) <= _MOST_VALUES or len(set(map(str, values))) < len(values):
        raise ConceptLensError(
            f"The concept has {len(set(map(str, values))):,} distinct values. Give 2 to "
            f"{_MOST_VALUES}, each once; cut a continuous measure into a few bins."
        )
    if concept_labels is None:
        return codes, values
    if strangers := [value for value in present if value not in values]:
        raise ConceptLensError(f"Some inputs have the value {strangers[0]!r}. Add it to values.")
    codes = np.array([values.index(value) for value in present])[codes]
    counts = np.bincount(codes, minlength=len(values))
    if counts.min() < 2:
        raise ConceptLensError(
            f"Only {counts.min()} of the inputs have the value {values[counts.argmin()]!r}. "
            "Give at least 2 with each value; cut a continuous measure into a few bins."
        )
    return codes, values


def _codes(option: str, given: Any, count: int) -> tuple[np.ndarray, list[Any]]:
    codes, values = pd.factorize(one_each(option, given, count), sort=True)
    return codes, values.tolist()


def _held_fixed(labels: Any, count: int) -> np.ndarray:
    """Each input's label as a number, if there is enough to train a VAE on."""
    if count < _FEWEST_FOR_A_VAE:
        raise ConceptLensError(
            f"{count} inputs are too few to train a VAE. Give at least {_FEWEST_FOR_A_VAE}, "
            "and thousands if you can; or give intervene=."
        )
    if labels is None:
        raise ConceptLensError(
            "Without labels the VAE would also change whatever is correlated with the concept, "
            "and its estimates would not be causal. Give labels=, each input's class, or "
            "intervene=. If nothing is correlated with the concept, give all inputs one label."
        )
    return _codes("labels", labels, count)[0]


def _check_overlap(codes: np.ndarray, classes: np.ndarray) -> None:
    """A VAE can only learn to part a concept from a label where the data parts them."""
    cells = pd.crosstab(classes, codes).to_numpy()
    if (cells > 0).sum(axis=1).max() == 1:
        raise ConceptLensError(
            "Each label comes with only one value of the concept, so no data can tell their "
            "effects apart. Add inputs that break the pattern, or give intervene=."
        )
    rare = int((cells < FEWEST_IN_A_CELL).sum())
    if rare:
        note_doubt(
            f"{rare} of the {cells.size} combinations of label and concept value have fewer than "
            f"{FEWEST_IN_A_CELL} inputs, so the VAE has to guess what they look like."
        )


def _faults(explained: float, agreement: float | None, leakage: float) -> Iterator[str]:
    if explained < _LEAST_EXPLAINED:
        yield (
            f"The VAE's reconstructions keep only {max(explained, 0):.0%} of the inputs' variance, "
            "so its estimates are unreliable. Give more inputs or epochs, or intervene=."
        )
    if agreement is not None and agreement < _LEAST_AGREEMENT:
        yield (
            f"The VAE's reconstructions keep the model's prediction for only {agreement:.0%} of "
            "the inputs, so its estimates are unreliable. Give more inputs or epochs, or "
            "intervene=."
        )
    if leakage > _MOST_LEAKAGE:
        yield (
            f"The VAE's latent code gives away the concept (leakage {leakage:.2f}), so its edits "
            "may be incomplete and its effects too small. Give more epochs, or intervene=."
        )
