"""The causal concept effect, E[f(x) | do(C = 1)] − E[f(x) | do(C = 0)]."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from conceptlens.core.arrays import one_each
from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.text import unique_names
from conceptlens.directions.causal.adjusted import are_several
from conceptlens.directions.causal.estimates import (
    MOST_VALUES,
    Estimate,
    generated,
    intervened,
    observed,
    result_of,
    scorer_for,
)
from conceptlens.directions.causal.given import first_side, of_pairs, of_several
from conceptlens.directions.causal.result import CausalEffect
from conceptlens.directions.causal.vae_checks import check_vae
from conceptlens.directions.paired_sets import Pairs
from conceptlens.edits.kinds.function import Intervention
from conceptlens.edits.kinds.generated import FEWEST_IN_A_CELL, ConceptVAE
from conceptlens.edits.kinds.swap import WordSwap
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.runner import Runner
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target, check_score
from conceptlens.readers.bundle import Model

_BY_A_VAE = ("dec", "encdec")
_METHODS = ("intervention", *_BY_A_VAE)
# About one batch. A VAE would learn fewer by rote, and then pass its checks on them.
_FEWEST_FOR_A_VAE = 50


@with_notes
def causal_effect(
    model: Model,
    inputs: Inputs | None = None,
    *,
    pairs: Pairs | None = None,
    concept_labels: ArrayLike | Mapping[str, ArrayLike] | None = None,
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
        pairs: in place of ``inputs``, ``(without, with_it)``: the same examples in the same order,
            differing only in the concept. For several concepts, a dictionary of those by name.
        concept_labels: the concept's value for each input. A variational autoencoder (VAE) learns
            from them to set the concept, and the result also gives the observed difference. Or a
            frame or a dictionary with a column for each of several concepts, for any kind of
            input: a regression then adjusts each concept for the others.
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
    if (inputs is None) == (pairs is None):
        raise ConceptLensError("Give inputs, or else pairs=(without, with_it), and not both.")
    if pairs is not None or are_several(concept_labels):
        beside = None if pairs is None else concept_labels
        _refuse_beside(
            pairs,
            intervene=intervene,
            swap=swap,
            labels=labels,
            methods=methods,
            concept_labels=beside,
        )
        network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
        source = inputs if pairs is None else first_side(pairs)
        examples = Examples(network, source, name="the inputs", seed=seed, labelled=True)
        runner = Runner(examples, scorer_for(examples, target, score), progress=progress)
        if pairs is None:
            return of_several(runner, concept_labels, values)
        return of_pairs(runner, pairs, name, values)
    word_swap = None
    if swap is not None:
        if any(each is not None for each in (intervene, values, concept_labels)):
            raise ConceptLensError(
                "swap sets the concept itself. Leave out intervene, values and concept_labels."
            )
        word_swap = WordSwap(swap)
        values = list(word_swap.values)
    chosen = _methods(methods, concept_labels, word_swap or intervene)
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    if labels is None:
        examples = Examples(
            network,
            inputs,
            name="the inputs",
            seed=seed,
            labelled=concept_labels is not None,
            itemised=word_swap is not None,
        )
    else:
        examples = Examples.with_labels(network, inputs, labels, seed=seed)
    if word_swap is not None:
        kept = [examples[row] for row in word_swap.holders(examples)]
        examples = Examples(network, kept, name="the inputs", seed=seed, itemised=True)
    if len(examples) < 2:
        raise ConceptLensError("One input gives no standard error. Give at least 2.")
    codes, values = _concept_codes(concept_labels, values, len(examples))
    names = unique_names(values)
    scorer = scorer_for(examples, target, score)
    runner = Runner(examples, scorer, progress=progress)

    # The VAE's inputs are checked, and the user's function is tried, before the long training.
    vae = None if chosen == ["intervention"] else _untrained_vae(examples, codes, progress)
    estimates: dict[str, Estimate] = {}
    if word_swap is not None:
        estimates["intervention"] = intervened(runner, word_swap, values)
    elif intervene is not None and "intervention" in chosen:
        as_arrays = isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf"
        edit = Intervention(intervene, values, as_arrays)
        estimates["intervention"] = intervened(runner, edit, values)
    about_vae: dict[str, Any] = {}
    if vae is not None:
        about_vae = _train_and_check(vae, runner, epochs, must_pass=not estimates)
        for method in chosen:
            if method in _BY_A_VAE:
                estimates[method] = generated(runner, vae, names, method, comparator)
    if concept_labels is not None:
        estimates["observed"] = observed(runner, codes)
    return result_of(
        runner,
        estimates,
        concept=str(name),
        values=names,
        comparator=comparator if "encdec" in chosen else None,
        **about_vae,
    )


def _refuse_beside(pairs: object, **others: object) -> None:
    given = [name for name, value in others.items() if value is not None]
    if given:
        what = "The labels of several concepts" if pairs is None else "The pairs"
        raise ConceptLensError(f"{what} are enough by themselves. Leave out {given[0]}=.")


def _methods(methods: str | Sequence[str] | None, concept_labels: Any, intervene: Any) -> list[str]:
    if not methods:
        methods = _BY_A_VAE if intervene is None else "intervention"
    methods = [methods] if isinstance(methods, str) else methods
    for method in methods:
        check_choice("method", method, _METHODS)
    if "intervention" in methods and not callable(intervene):
        raise ConceptLensError(
            "There is no function to intervene with. Give intervene=, which takes a batch and a "
            "value, and returns the batch with the concept set to that value."
        )
    if concept_labels is None and set(methods) != {"intervention"}:
        raise ConceptLensError(
            "Nothing says what the concept is. Give concept_labels= (the concept's value for each "
            "input) for a VAE to learn from, or use only intervene= (a function that sets it) or "
            "pairs=."
        )
    return [method for method in _METHODS if method in methods]


def _concept_codes(concept_labels: Any, values: Any, count: int) -> tuple[np.ndarray, list[Any]]:
    """Each input's value as a position in the list of values, and that list."""
    codes = np.zeros(0, int)
    present: list[Any] = []
    if concept_labels is not None:
        codes, present = _codes("concept labels", concept_labels, count)
    if values is None:
        values = present or [False, True]
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    distinct = len({str(value) for value in values})
    if not 2 <= len(values) <= MOST_VALUES or distinct < len(values):
        raise ConceptLensError(
            f"The concept has {distinct:,} distinct values. Give 2 to "
            f"{MOST_VALUES}, each once; cut a continuous measure into a few bins."
        )
    if concept_labels is None:
        return codes, values
    unlisted = [value for value in present if value not in values]
    if unlisted:
        raise ConceptLensError(f"Some inputs have the value {unlisted[0]!r}. Add it to values.")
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


def _untrained_vae(examples: Examples, codes: np.ndarray, progress: bool) -> ConceptVAE:
    """Refuses inputs from which a VAE cannot learn to set the concept alone."""
    count = len(examples)
    if count < _FEWEST_FOR_A_VAE:
        raise ConceptLensError(
            f"{count} inputs are too few to train a VAE. Give at least {_FEWEST_FOR_A_VAE}, "
            "and thousands if you can; or give intervene=."
        )
    if not examples.labels:
        raise ConceptLensError(
            "Without labels the VAE would also change whatever is correlated with the concept, "
            "and its estimates would not be causal. Give labels=, each input's class, or "
            "intervene=. If nothing is correlated with the concept, give all inputs one label."
        )
    classes, _ = _codes("labels", examples.labels, count)
    _check_overlap(codes, classes)
    return ConceptVAE(examples, codes, classes, progress=progress)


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


def _train_and_check(
    vae: ConceptVAE, runner: Runner, epochs: int | None, *, must_pass: bool
) -> dict[str, Any]:
    """The fields of a ``CausalEffect`` that describe the VAE."""
    epochs = vae.fit(epochs)
    checks = check_vae(vae, runner)
    faults = list(checks.faults())
    if faults and must_pass:
        raise ConceptLensError(f"No effect can be estimated. {' '.join(faults)}")
    for fault in faults:
        note_doubt(fault)
    return {"epochs": epochs, **asdict(checks)}
