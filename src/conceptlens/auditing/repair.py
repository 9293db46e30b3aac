"""``repair``: a copy of a model that no longer uses a concept, and the evidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.auditing.comparison import Comparison, HeldOutTrial
from conceptlens.auditing.findings import Finding
from conceptlens.auditing.harm import Correctness, CrossValidation, harms
from conceptlens.auditing.kinds import labelled_inputs
from conceptlens.auditing.labelled import Labelled, Masks
from conceptlens.auditing.presence import Presences
from conceptlens.auditing.refit import LastLayer, TrainingSet, Weights
from conceptlens.auditing.result import Audit
from conceptlens.auditing.reuse import AuditedConcepts
from conceptlens.auditing.safeguards import (
    check_every_class,
    check_order,
    check_taught,
    check_units,
)
from conceptlens.auditing.verdicts import Repair
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.directions.paired_sets import Pairs, paired_sets
from conceptlens.edits.base import EDITED, PLAIN, Edit
from conceptlens.edits.kinds.delete import deletion_between
from conceptlens.edits.kinds.pairs import GivenPairs
from conceptlens.edits.trial import Trial, paired_trial
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.runner import Outputs
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.network import Network
from conceptlens.readers.bundle import Model

# A quarter of the inputs is held out: most are left to fit, and each class has two to test.
_FOLDS = 4
# Further folds are held out in turn, until a fall of five points would stand out from chance.
_ENOUGH_HELD_OUT = 500
# The inputs that a concept is added to. The counts are judgements, which set the cost.
_ADDED_TO_FIT = 160
_ADDED_TO_TEST = 96
_ADDED_TO_WATCH = 24  # For a concept that is not removed, but may take over.
_MOST_WATCHED = 8
# The held-out quarter needs two pairs for a standard error.
_FEWEST_PAIRS = 2 * _FOLDS


@dataclass(frozen=True)
class _Trials:
    """Adds an audit's concepts to inputs, keeping those that are held out apart from the rest."""

    data: Labelled
    last: LastLayer
    outputs: Outputs
    is_held: np.ndarray

    def to_fit(self, found: Finding) -> Trial:
        among = (self.data.classes != found.target) & ~self.is_held
        rows = self.data.drawn_to_edit(_ADDED_TO_FIT, "fitted", among)
        return self._on(rows, found, only=[EDITED])

    def held_out(self, found: Finding, count: int) -> HeldOutTrial:
        is_own = self.data.classes == found.target
        rows = self.data.drawn_to_edit(count, "tested", ~is_own & self.is_held)
        own = self.data.drawn_to_edit(count, "own hosts", is_own & self.is_held)
        return HeldOutTrial(
            found.title,
            found.target,
            trial=self._on(rows, found),
            own_trial=self._on(own, found, only=[EDITED]),
            classes=self.data.classes[rows],
            is_mark=found.kind == "mark",
        )

    def _on(self, rows: np.ndarray, found: Finding, only: list[str] | None = None) -> Trial:
        inputs = self.data.take(rows)
        plain = self.outputs[rows]
        edit = self.data.edit_for(found.addition, rows)
        return paired_trial(self.last.runner, edit, inputs, plain=plain, only=only)


@torch.inference_mode(False)
@with_notes
def repair(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike | str | None = None,
    *,
    audit: Audit | None = None,
    remove: str | int | Sequence[str | int] | None = None,
    pairs: Pairs | None = None,
    masks: Masks | None = None,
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
            the artefact, in the same order. A dictionary of those names the artefacts.
        masks: as in ``audit``, for a background.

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
    has_pairs = pairs is not None and len(pairs) > 0
    if has_pairs == (remove is not None) or (remove is not None and audit is None):
        raise ConceptLensError(
            "Say what to remove in one way: audit= with remove= (--audit, --remove), or pairs= "
            "(--without, --with)."
        )
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    data = labelled_inputs(
        network, inputs, labels, seed=seed, progress=progress, must_beat_chance=True, masks=masks
    )
    check_every_class(data)
    findings: list[Finding] = []
    others: list[Finding] = []
    if audit is not None:
        concepts = AuditedConcepts(data, audit)
        findings = [] if remove is None else concepts.named(remove)
        others = concepts.suspects(findings)[:_MOST_WATCHED]
    last = LastLayer(data)
    given = {}
    deletions = {}
    if pairs is not None:
        sets = paired_sets(data.examples, pairs, seed, unnamed="the artefact", fewest=_FEWEST_PAIRS)
        for name, (without, with_it) in sets.items():
            given[name] = paired_trial(last.runner, GivenPairs(with_it), without)
            deletions[name] = _deletion(data, without, with_it)
    outputs = last.runner(data.examples)
    check_order(data, outputs.values)
    rows = outputs.features
    folds = _folds(data)
    is_held = folds == 0

    presences = Presences(data, last, rows)
    trials = _Trials(data, last, outputs, is_held)
    removals = []
    removed = []
    watched = []
    remaining = {}
    for name, trial in given.items():
        is_tested = generator(seed, "pairs").permutation(len(trial)) % _FOLDS == 0
        target = _favoured_class(last.weights, trial)
        removals.append(presences.of(target, trial[~is_tested], deletions[name]))
        removed.append(HeldOutTrial(name, target, trial[is_tested]))
    with track("Editing inputs", len(findings) + len(others), enabled=progress) as advance:
        for found in findings:
            removals.append(presences.of(found.target, trials.to_fit(found), found.deletion))
            removed.append(trials.held_out(found, _ADDED_TO_TEST))
            advance(1)
        for found in others:
            test = trials.held_out(found, _ADDED_TO_WATCH)
            watched.append(test)
            remaining[test.name] = presences.of(found.target, test.trial, found.deletion)
            advance(1)
    if not all(each.shifts.any() for each in removals):
        raise ConceptLensError(
            "The model sees no difference within the pairs. Check that one side has the artefact."
        )

    deleted = presences.deleted(removals)
    training = TrainingSet(rows, deleted, data.classes, [each.shifts for each in removals])
    refits = _refits(last, training, folds, progress=progress)
    new = refits[0]
    validation = CrossValidation(folds, refits)
    right = Correctness.of(last.weights, validation, data.classes, rows, deleted, removals)
    known_units = data.has_known_units(network.bundle.normalisation)
    check_taught(right, known_units=known_units)
    if not known_units:
        check_units(data, last, rows, new)
    holds = np.any([each.holds for each in removals], axis=0)
    comparison = Comparison(
        data, (last.weights, new), rows[is_held], data.classes[is_held], holds[is_held], right
    )
    comparison.note_risen(watched)
    problems = (
        *harms(data, right, remaining),
        *comparison.shifts_to_marks(watched),
        *comparison.failures(removed),
    )
    table = (*comparison.accuracies(removed), *comparison.reliances(removed + watched))
    return Repair(
        candidate=last.copy_with(new),
        _unchanged=last.copy_with(last.weights) if problems else None,
        original=data.network.bundle.name,
        removed=tuple(each.name for each in removed),
        layer=last.name,
        rows=table,
        problems=problems,
        seed=seed,
    )


def _folds(data: Labelled) -> np.ndarray:
    """Each input's fold. Every class is spread evenly over them."""
    order = data.drawn(len(data.classes), "held out")
    return np.argsort(order) % _FOLDS


def _favoured_class(weights: Weights, trial: Trial) -> int:
    """The class whose logit the edit raises most."""
    edited = weights.logits(trial.outputs[EDITED].features)
    plain = weights.logits(trial.outputs[PLAIN].features)
    return int((edited - plain).mean(axis=0).argmax())


def _refits(
    last: LastLayer, training: TrainingSet, folds: np.ndarray, *, progress: bool
) -> list[Weights]:
    """A refit without each of the first few folds. The first is the repair."""
    count = min(_FOLDS, math.ceil(_FOLDS * _ENOUGH_HELD_OUT / len(folds)))
    refits = []
    with track("Refitting the last layer", count, enabled=progress) as advance:
        ridge = last.best_ridge(training[folds > 1], training[folds == 1])
        for fold in range(count):
            refits.append(last.refitted(training[folds != fold], ridge))
            advance(1)
    return refits


def _deletion(data: Labelled, without: Examples, with_it: Examples) -> Edit | None:
    """For pairs of texts that differ only by added words, the edit that deletes those."""
    if data.examples.kind != "text":
        return None
    before, after = ([side[k] for k in range(len(side))] for side in (without, with_it))
    return deletion_between(before, after)
