"""``repair``: a copy of a model that no longer uses a concept, and the evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.auditing.findings import ADD, REMOVE, SWAP, Finding, TestedEdit
from conceptlens.auditing.groups import group_columns, groups_of
from conceptlens.auditing.kinds import labelled_inputs
from conceptlens.auditing.labelled import Labelled, Masks
from conceptlens.auditing.reliance import ClassTrials, hosts_of
from conceptlens.auditing.repairing import judging
from conceptlens.auditing.repairing.choice import FOLDS, Chooser, Refit, out_of_fold
from conceptlens.auditing.repairing.edited_inputs import EditedInputs, HeldOutTrial
from conceptlens.auditing.repairing.judging import Groups
from conceptlens.auditing.repairing.last_layer import LastLayer, Weights, last_layer
from conceptlens.auditing.repairing.real_inputs import RealInputs
from conceptlens.auditing.repairing.refit import Refitter
from conceptlens.auditing.repairing.removals import Concept, Presence
from conceptlens.auditing.repairing.result import Repair
from conceptlens.auditing.repairing.safeguards import (
    check_every_class,
    check_order,
    check_taught,
    check_units,
)
from conceptlens.auditing.result import Audit
from conceptlens.auditing.reuse import AuditedConcepts
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, note_doubt, with_notes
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

# The inputs that each edit is made on. The counts are judgements, which set the cost.
_EDITED_TO_FIT = 160
_EDITED_TO_TEST = 96
_EDITED_TO_WATCH = 24  # For a concept that is not removed, but may take over.
_MOST_WATCHED = 8
# The held-out quarter needs two pairs for a standard error.
_FEWEST_PAIRS = 2 * FOLDS
# With fewer real inputs against the shortcut, weighting them or choosing by them would fit noise.
_FEWEST_CONTRADICTING = 20
_DONE = {ADD: "", REMOVE: ", removed", SWAP: ", swapped"}


@dataclass(frozen=True)
class _Trials:
    """Makes an audit's edits, keeping the inputs that are held out apart from the rest."""

    data: Labelled
    last: LastLayer
    outputs: Outputs
    is_held: np.ndarray

    def to_fit(self, found: Finding) -> list[Trial]:
        """The addition first. Words that are deleted are so in all the inputs, and not here."""
        edits = sorted(found.edits, key=lambda each: each.action != ADD)
        edits = [each for each in edits if each.edit is not found.deletion]
        hosts = [
            hosts_of(self.data, found.target, each, _EDITED_TO_FIT, ~self.is_held) for each in edits
        ]
        trials = self._trials(found)
        twins = zip(edits, hosts, strict=True)
        return [trials.trial(each.edit, rows, only=[EDITED]) for each, rows in twins if len(rows)]

    def held_out(self, found: Finding, tested: TestedEdit, count: int) -> HeldOutTrial | None:
        rows = hosts_of(self.data, found.target, tested, count, self.is_held)
        if len(rows) < 2:
            return None
        trials = self._trials(found)
        drift = None
        if tested.action == ADD:
            own = self.data.drawn_to_edit(count, "own hosts", trials.is_own & self.is_held)
            drift = trials.trial(tested.edit, own, only=[EDITED])
        return HeldOutTrial(
            found.title + _DONE[tested.action],
            found.target,
            trial=trials.trial(tested.edit, rows),
            own_trial=drift,
            classes=self.data.classes[rows],
            is_mark=found.kind == "mark",
            away=tested.action != ADD,
        )

    def _trials(self, found: Finding) -> ClassTrials:
        return ClassTrials(self.data, self.last.runner, self.outputs, found.target)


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
    groups: Any = None,
    test: tuple[Inputs, ArrayLike | str | None] | Inputs | None = None,
    masks: Masks | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Repair:
    """Remove a shortcut from a copy of a model, by refitting its last layer.

    The refit is made blind to the concepts' edits, and gives more weight to real inputs that
    contradict the shortcut. It is judged on real inputs: ``test``, or else those held out in turn.
    If it failed or did harm, it has ``problems``, and its ``model`` keeps the old weights.

    Args:
        model: a PyTorch classifier that ends in a linear layer, or a pipeline of scikit-learn that
            ends in a linear model. It is not changed.
        inputs: as in ``audit``, but of every class of the model. The training split works best,
            or plenty of inputs like it.
        labels: as in ``audit``.
        audit: an audit of this model.
        remove: the names or numbers of the audit's concepts to remove.
        pairs: in place of ``remove``, ``(without, with_it)``: the same inputs without and with
            the artefact, in the same order. A dictionary of those names the artefacts.
        groups: as in ``audit``. Each class's groups then count alike. They may stand alone.
        test: ``(inputs, labels)``, or a labelled set: real inputs that the model was not trained
            on, as it will meet them in use.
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
    ways = bool(pairs) + (remove is not None)
    if ways > 1 or (not ways and groups is None) or (remove is not None and audit is None):
        raise ConceptLensError(
            "Say what to remove in one way: audit= with remove= (--audit, --remove), or pairs= "
            "(--without, --with). Or give known groups= (--groups)."
        )
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    options: dict[str, Any] = {"seed": seed, "progress": progress, "hidden": group_columns(groups)}
    data = labelled_inputs(network, inputs, labels, must_beat_chance=True, masks=masks, **options)
    check_every_class(data)
    known_groups = (
        None if groups is None else Groups.of(data.classes, groups_of(data.examples, groups))
    )
    test_data = None if test is None else _test_set(data, test, labels, group_columns(groups))
    audited = None if audit is None else AuditedConcepts(data, audit)
    findings = [] if audited is None or remove is None else audited.named(remove)
    others = [] if audited is None else audited.suspects(findings)[:_MOST_WATCHED]
    sets = paired_sets(
        data.examples, pairs or {}, seed, unnamed="the artefact", fewest=_FEWEST_PAIRS
    )
    last = last_layer(data)
    outputs = last.runner(data.examples)
    check_order(data, outputs.values)
    folds = _folds(data)
    is_held = folds == 0

    concepts: list[Concept] = []
    removed: list[HeldOutTrial] = []
    for name, (without, with_it) in sets.items():
        trial = paired_trial(last.runner, GivenPairs(with_it), without)
        is_tested = generator(seed, "pairs").permutation(len(trial)) % FOLDS == 0
        target = _favoured_class(last.weights, trial)
        concepts.append(
            Concept(name, target, [trial[~is_tested]], _deletion(data, without, with_it))
        )
        removed.append(HeldOutTrial(name, target, trial[is_tested]))
    trials = _Trials(data, last, outputs, is_held)
    watched: dict[Concept, HeldOutTrial] = {}
    with track("Editing inputs", len(findings) + len(others), enabled=progress) as advance:
        for found in (*findings, *others):
            assert audited is not None
            about = found.deletion, audited.holders(found)
            if found in findings:
                concepts.append(Concept(found.title, found.target, trials.to_fit(found), *about))
                tests = (trials.held_out(found, each, _EDITED_TO_TEST) for each in found.edits)
                removed += filter(None, tests)
            else:
                addition = next(each for each in found.edits if each.action == ADD)
                held = trials.held_out(found, addition, _EDITED_TO_WATCH)
                assert held is not None
                watched[Concept(found.title, found.target, [held.trial], *about)] = held
            advance(1)
    if not all(any(shifts.any() for shifts in each.shifts) for each in concepts):
        raise ConceptLensError(
            "The model sees no difference within the pairs. Check that one side has the artefact."
        )

    presence = Presence(data, last.runner, outputs, concepts, is_audited=True)
    refit = _refit(presence, last, folds, known_groups)
    new = last.as_held(refit.weights)
    _check_inputs(presence, last, refit, known_groups)
    if test_data is None:
        real = _on_held_out(presence, last, refit, known_groups, list(watched))
    else:
        runner = test_data.runner(last.capture)
        there = Presence(test_data, runner, runner(test_data.examples), concepts, is_audited=False)
        test_groups = None
        if known_groups is not None and test_data.examples.hidden:
            test_groups = Groups(groups_of(test_data.examples, groups), known_groups.rare)
        real = judging.on_test(there, last.weights, new, test_groups)
    both = last.weights, new
    edited = EditedInputs(data, both, outputs.features[is_held], data.classes[is_held])
    problems = _problems(refit, real, edited, removed, list(watched.values()))
    return Repair(
        candidate=last.copy_with(new),
        _unchanged=last.copy_with(last.weights) if problems else None,
        original=data.network.bundle.name,
        removed=tuple(each.name for each in concepts),
        layer=last.name,
        rows=(
            *real.rows(),
            *edited.accuracies(removed),
            *edited.reliances([*removed, *watched.values()]),
        ),
        problems=problems,
        is_proved=real.is_proved and not problems,
        has_test=test_data is not None,
        seed=seed,
    )


def _test_set(data: Labelled, test: Any, labels: Any, hidden: Sequence[str]) -> Labelled:
    """It may be chosen to mislead the model, so its labels are matched as the inputs' were."""
    has_labels = isinstance(test, tuple) and len(test) == 2
    inputs, own = test if has_labels else (test, labels if isinstance(labels, str) else None)
    examples = Examples.with_labels(data.network, inputs, own, name="the test set", hidden=hidden)
    return data.with_examples(examples)


def _refit(presence: Presence, last: LastLayer, folds: np.ndarray, groups: Groups | None) -> Refit:
    shifts = [each for concept in presence.concepts for each in concept.shifts]
    refitter = Refitter(
        last.weights,
        presence.data.classes,
        presence.rows,
        presence.deleted,
        shifts,
        is_held=folds == 0,
        has_bias=last.has_bias,
    )
    has_cells = groups is not None or presence.contradicts.sum() >= _FEWEST_CONTRADICTING
    cells = judging.cells_of(presence, groups) if has_cells else None
    return Chooser(refitter, presence.rows, folds, cells).best(
        last.weights,
        has_edits=bool(shifts),
        deletes=presence.deleted is not None,
        progress=presence.data.progress,
    )


def _check_inputs(presence: Presence, last: LastLayer, refit: Refit, groups: Groups | None) -> None:
    """Refuse inputs that a refit shows to be unlike the model's own."""
    data = presence.data
    classes = data.classes[refit.is_tested]
    old, aided = (
        last.weights.predicted(rows[refit.is_tested]) == classes
        for rows in (presence.rows, presence.estimated(aided=True))
    )
    aided |= old | judging.contradicting(presence, groups)[refit.is_tested]
    new = out_of_fold(refit.siblings, refit.folds, presence.rows).argmax(axis=1) == classes
    known_units = data.has_known_units(data.network.bundle.normalisation)
    check_taught(old, aided, new, known_units=known_units)
    if not known_units:
        check_units(data, last, presence.rows, refit.weights)


def _on_held_out(
    presence: Presence,
    last: LastLayer,
    refit: Refit,
    groups: Groups | None,
    watched: list[Concept],
) -> RealInputs:
    if refit.plain is not None:
        note_assumption(
            "The model seems to have been trained on these inputs, which would flatter it. So on "
            "real inputs, “before” is a plain refit of its last layer that never saw them. To "
            "compare the model itself, give test= (--test)."
        )
    return judging.held_out(presence, last.weights, refit, groups, watched)


def _problems(
    refit: Refit,
    real: RealInputs,
    edited: EditedInputs,
    removed: list[HeldOutTrial],
    watched: list[HeldOutTrial],
) -> tuple[str, ...]:
    """Real inputs have the last word: edits that still act do not undo a gain on those."""
    edited.note_risen(watched)
    problems = [*real.harms(), *edited.shifts_to_marks(watched)]
    failure = edited.failure(removed)
    if failure is not None and not refit.uses_edits:
        failure += " The edits were not fitted, since real inputs fared better without them."
    if failure is not None and real.is_proved:
        note_doubt(f"The repair is partial: {failure}")
    elif failure is not None:
        problems.append(f"The repair did not work: {failure}")
    return tuple(problems)


def _folds(data: Labelled) -> np.ndarray:
    """Each input's fold. Every class is spread evenly over them."""
    order = data.drawn(len(data.classes), "held out")
    return np.argsort(order) % FOLDS


def _favoured_class(weights: Weights, trial: Trial) -> int:
    """The class whose logit the edit raises most."""
    edited = weights.logits(trial.outputs[EDITED].features)
    plain = weights.logits(trial.outputs[PLAIN].features)
    return int((edited - plain).mean(axis=0).argmax())


def _deletion(data: Labelled, without: Examples, with_it: Examples) -> Edit | None:
    """For pairs of texts that differ only by added words, the edit that deletes those."""
    if data.examples.kind != "text":
        return None
    before, after = ([side[k] for k in range(len(side))] for side in (without, with_it))
    return deletion_between(before, after)
