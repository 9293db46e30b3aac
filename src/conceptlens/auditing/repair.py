"""``repair``: a copy of a model that no longer uses a concept, and the evidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.auditing.candidates import Detectors, cut_between
from conceptlens.auditing.comparison import Comparison, EditedHosts, Outcomes
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.refit import LastLayer, Weights
from conceptlens.auditing.result import Audit, Finding
from conceptlens.auditing.reuse import Reused
from conceptlens.auditing.safeguards import (
    check_every_class,
    check_order,
    check_taught,
    check_units,
    has_known_units,
)
from conceptlens.auditing.verdicts import Repair
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.directions.sets import beside
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.readers.bundle import Model
from conceptlens.readers.models import as_bundle

_FOLDS = 4
# Further folds are held out in turn, until a fall of five points would stand out from chance.
_ENOUGH_HELD_OUT = 500
# The inputs that a concept is added to: to fit its removal, to test that, and to watch another.
_FITTED_HOSTS = 160
_TESTED_HOSTS = 96
_OTHER_HOSTS = 24
_OTHER_CONCEPTS = 8
_FEWEST_PAIRS = 8


@dataclass(frozen=True)
class _Removal:
    """A concept of the class ``target``, as the last layer sees it.

    Attributes:
        shifts: ``(pairs, d)``, what adding it does to the layer's input.
        amounts: ``(n,)``, how much of it each input has, from 0 to 1.
        holds: ``(n,)``, whether each input counts as having it.
    """

    target: int
    shifts: np.ndarray
    amounts: np.ndarray
    holds: np.ndarray


@torch.inference_mode(False)
@with_notes
def repair(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike | str | None = None,
    *,
    audit: Audit | None = None,
    remove: str | int | Sequence[str | int] | None = None,
    pairs: tuple[Inputs, Inputs] | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Repair:
    """Remove concepts from a copy of a model, by projecting them out and refitting its last layer.

    A quarter of the inputs and of the pairs is held out, to compare the model before and after.
    If the repair failed or did harm, it has ``problems``, and its ``model`` keeps the old weights.

    Args:
        model: a PyTorch classifier that ends in a linear layer. It is not changed.
        inputs: as in ``audit``, but of every class of the model. The training split works best,
            or plenty of inputs like it.
        labels: as in ``audit``.
        audit: an audit of this model.
        remove: the names or numbers of the audit's concepts to remove.
        pairs: in place of ``remove``, ``(without, with_it)``: the same inputs without and with
            the artefact, in the same order.

    Examples:
        Each image has two pixels, the object and a mark, and the model reads only the mark.

        >>> labels = torch.arange(80) % 2
        >>> images = labels.float().view(80, 1, 1, 1).repeat(1, 1, 1, 2)
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2))
        >>> model[1].weight.data = torch.tensor([[0.0, 0], [0, 8]])
        >>> model[1].bias.data = torch.tensor([4.0, 0])
        >>> without, marked = (images.index_fill(3, torch.tensor(1), value) for value in (0, 1))
        >>> repaired = cl.repair(model, images, labels, pairs=(without, marked)).model
        >>> [each(marked[:4]).argmax(dim=1).tolist() for each in (model, repaired)]
        [[1, 1, 1, 1], [0, 1, 0, 1]]
    """
    if (pairs is None) == (remove is None) or (remove is not None and audit is None):
        raise ConceptLensError(
            "Say what to remove in one way: audit= with remove= (--audit, --remove), or pairs= "
            "(--without, --with)."
        )
    bundle = as_bundle(model, tokenizer=tokenizer)
    data = Labelled(
        bundle,
        inputs,
        labels,
        tokenizer=tokenizer,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
        must_beat_chance=True,
    )
    check_every_class(data)
    reused = None if audit is None else Reused(data, audit)
    findings = [] if reused is None or remove is None else reused.named(remove)
    others = [] if reused is None else reused.suspects(findings)[:_OTHER_CONCEPTS]
    last = LastLayer(data)
    sides = None if pairs is None else _sides(data, last, pairs)
    seen, folds = data.run(capture=last.capture), _folds(data)
    check_order(data, seen)
    rows, is_held = seen.rows, folds == 0
    fitted, removed = [], []
    if sides is not None:
        is_tested = generator(seed, "pairs").permutation(len(sides[0])) % _FOLDS == 0
        plain, edited = map(last.weights, sides)
        target = int((edited.logits - plain.logits).mean(axis=0).argmax())
        fitted.append((target, sides[0][~is_tested], sides[1][~is_tested]))
        without, with_it = (each[is_tested] for each in sides)
        removed.append(EditedHosts("the artefact", target, without, with_it, without))
    with track("Editing inputs", len(findings) + len(others), enabled=progress) as advance:
        for each in findings:
            hosts = data.hosts((data.classes != each.target) & ~is_held, _FITTED_HOSTS, "fitted")
            edited_rows = data.run(each.edit(data.take(hosts))[0], last.capture).rows
            fitted.append((each.target, rows[hosts], edited_rows))
            removed.append(_edited(data, last, each, rows, is_held, _TESTED_HOSTS))
            advance(1)
        watched = []
        for each in others:
            watched.append(_edited(data, last, each, rows, is_held, _OTHER_HOSTS))
            advance(1)
    detectors = Detectors(rows, data.classes)
    removals = [_removal(*each, detectors, rows) for each in fitted]
    refits = _refits(data, last, rows, folds, removals)
    new, outcomes = refits[0], _outcomes(last.weights, refits, rows, data.classes, folds, removals)
    known_units = has_known_units(data, bundle.normalisation)
    check_taught(outcomes, known_units=known_units)
    if not known_units:
        check_units(data, last, rows, new)
    holds = np.any([each.holds for each in removals], axis=0)
    comparison = Comparison(
        data, (last.weights, new), rows[is_held], data.classes[is_held], holds[is_held], outcomes
    )
    comparison.note_risen(watched)
    problems = *comparison.harms(), *comparison.failures(removed)
    return Repair(
        candidate=last.copy_with(new),
        _unchanged=last.copy_with(last.weights) if problems else None,
        original=data.network.bundle.name,
        removed=tuple(each.name for each in removed),
        layer=last.name,
        rows=(*comparison.accuracies(removed), *comparison.reliances(removed + watched)),
        problems=problems,
        seed=seed,
    )


def _folds(data: Labelled) -> np.ndarray:
    """Each input's fold. Every class is spread evenly over them."""
    order = data.drawn(np.ones(len(data.classes), dtype=bool), len(data.classes), "held out")
    return np.argsort(order) % _FOLDS


def _removal(
    target: int, without: np.ndarray, with_it: np.ndarray, detectors: Detectors, rows: np.ndarray
) -> _Removal:
    if not (with_it - without).any():
        raise ConceptLensError(
            "The model sees no difference within the pairs. Check that one side has the artefact."
        )
    strengths = detectors.of_pairs(without, with_it)(rows)
    holds = strengths >= cut_between(strengths)
    return _Removal(target, with_it - without, holds * strengths.clip(0, 1), holds)


def _refits(
    data: Labelled, last: LastLayer, rows: np.ndarray, folds: np.ndarray, removals: list[_Removal]
) -> list[Weights]:
    """A refit without each of the first few folds. The first is the repair."""
    count = min(_FOLDS, math.ceil(_FOLDS * _ENOUGH_HELD_OUT / len(rows)))
    shifts, refits = [each.shifts for each in removals], []
    with track("Refitting the last layer", count, enabled=data.progress) as advance:
        for fold in range(count):
            refits.append(last.refitted(rows[folds != fold], data.classes[folds != fold], shifts))
            advance(1)
    return refits


def _outcomes(
    old: Weights,
    refits: list[Weights],
    rows: np.ndarray,
    classes: np.ndarray,
    folds: np.ndarray,
    removals: list[_Removal],
) -> Outcomes:
    """A concept is put into an input, or taken out of it, by its mean shift of the features."""
    clean, aided = rows.astype(float), rows.astype(float)
    for each in removals:
        is_own, shift = classes == each.target, each.shifts.mean(axis=0)
        clean -= np.outer(is_own * each.amounts, shift)
        aided += np.outer(is_own - each.amounts, shift)
    predicted = np.full(len(rows), -1)
    for fold, weights in enumerate(refits):
        predicted[folds == fold] = weights(rows[folds == fold]).predicted
    held = folds < len(refits)
    right, right_clean, right_aided = (
        old(each[held]).predicted == classes[held] for each in (rows, clean, aided)
    )
    return Outcomes(
        classes=classes[held],
        old=right,
        old_clean=right_clean,
        old_aided=right | right_aided,
        new=(predicted == classes)[held],
    )


def _sides(data: Labelled, last: LastLayer, pairs: tuple[Inputs, Inputs]) -> list[np.ndarray]:
    if not isinstance(pairs, tuple | list) or len(pairs) != 2:
        raise ConceptLensError("Give pairs as two sets of examples: (without, with_it).")
    names = "the inputs without the artefact", "the inputs with the artefact"
    sets = [
        beside(data.examples, each, name, data.seed, labelled=True)
        for each, name in zip(pairs, names, strict=True)
    ]
    if len(sets[0]) != len(sets[1]) or len(sets[0]) < _FEWEST_PAIRS:
        raise ConceptLensError(
            f"The pairs have {len(sets[0]):,} inputs without the artefact and {len(sets[1]):,} "
            f"with it. Give as many of each, and at least {_FEWEST_PAIRS}; 100 work well."
        )
    return [data.run(each, last.capture).rows for each in sets]


def _edited(
    data: Labelled,
    last: LastLayer,
    found: Finding,
    rows: np.ndarray,
    is_held: np.ndarray,
    count: int,
) -> EditedHosts:
    is_own = data.classes == found.target
    hosts = data.hosts(~is_own & is_held, count, "tested")
    edited, control = (data.run(each, last.capture).rows for each in found.edit(data.take(hosts)))
    own = data.hosts(is_own & is_held, count, "own hosts")
    own_edited = data.run(found.edit(data.take(own))[0], last.capture).rows
    return EditedHosts(
        found.title,
        found.target,
        rows[hosts],
        edited,
        control,
        own=(rows[own], own_edited),
        classes=data.classes[hosts],
    )
