"""``repair``: a copy of a model that no longer uses a concept, and the evidence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.auditing.findings import Finding
from conceptlens.auditing.groups import group_columns, groups_of
from conceptlens.auditing.headline import on_proxies
from conceptlens.auditing.holders import feature_shifts
from conceptlens.auditing.kinds import labelled_inputs
from conceptlens.auditing.labelled import Labelled, Masks
from conceptlens.auditing.repairing import judging
from conceptlens.auditing.repairing.choice import FOLDS, Chooser, Refit, out_of_fold
from conceptlens.auditing.repairing.edited_inputs import EditedInputs, HeldOutTrial
from conceptlens.auditing.repairing.judging import Groups
from conceptlens.auditing.repairing.last_layer import LastLayer, Weights, has_last_layer, last_layer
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
from conceptlens.auditing.repairing.trials import Trials
from conceptlens.auditing.result import Audit
from conceptlens.auditing.reuse import AuditedConcepts
from conceptlens.auditing.rows.labelled import LabelledRows
from conceptlens.auditing.rows.proxies import proxies_of
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, note_doubt, with_notes
from conceptlens.directions.paired_sets import Pairs, paired_sets
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.network import Network
from conceptlens.readers.bundle import Model

# The held-out quarter needs two pairs for a standard error.
_FEWEST_PAIRS = 2 * FOLDS
# With fewer real inputs against the shortcut, weighting them or choosing by them would fit noise.
_FEWEST_CONTRADICTING = 20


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
        masks: as in ``audit``, for a background in ``inputs``. Nothing in ``test`` is edited.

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
    sets = paired_sets(
        data.examples, pairs or {}, seed, unnamed="the artefact", fewest=_FEWEST_PAIRS
    )
    if not has_last_layer(network):
        remedy = _retraining(data, audit, findings, known_groups)
        raise ConceptLensError(
            f"{network.bundle.name} is not a PyTorch module, nor a pipeline that ends in a linear "
            f"model, so it has no layer to refit. {remedy}"
        )
    last = last_layer(data)
    outputs = last.runner(data.examples)
    check_order(data, outputs.values)
    folds = _folds(data)
    is_held = folds == 0

    trials = Trials(data, last, outputs, is_held)
    for name, (without, with_it) in sets.items():
        trials.add_pairs(name, without, with_it)
    if audited is not None:
        trials.add_findings(audited, findings)
    concepts, removed, watched = trials.concepts, trials.tested, trials.watched
    if not all(any(shifts.any() for shifts in each.shifts) for each in concepts):
        raise ConceptLensError(
            "The model sees no difference within the pairs. Check that one side has the artefact."
        )

    presence = Presence(data, last.runner, outputs, concepts, is_audited=True)
    shifts = [each for concept in concepts for each in concept.shifts]
    refitter = _refitter(presence, last, shifts, is_held)
    refit = _chosen(refitter, presence, last, folds, known_groups)
    new = tested = last.as_held(refit.on_all(refitter, presence.rows))
    if sets:  # The user's pairs are few, so the weights that are kept learn from all of them.
        shifts = [
            np.vstack([*each.shifts, feature_shifts(held.trial)])
            for each, held in zip(concepts, removed, strict=True)
        ]
        new = last.as_held(refit.on_all(_refitter(presence, last, shifts, is_held), presence.rows))
    _check_inputs(presence, last, refit, new, known_groups)
    if test_data is None:
        real = _on_held_out(presence, last, refit, known_groups, list(watched))
    else:
        runner = test_data.runner(last.capture)
        there = Presence(test_data, runner, runner(test_data.examples), concepts, is_audited=False)
        test_groups = None
        if known_groups is not None and test_data.examples.hidden:
            test_groups = Groups(groups_of(test_data.examples, groups), known_groups.rare)
        real = judging.on_test(there, last.weights, new, test_groups)
    both = last.weights, tested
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


def _retraining(
    data: Labelled, audit: Audit | None, findings: list[Finding], groups: Groups | None
) -> str:
    """What to leave out when the model is trained again."""
    if not isinstance(data, LabelledRows):
        return "Train it again without the inputs or the words that the audit lists."
    if audit is not None and findings:
        return audit._columns_to_drop(findings)
    proxies = (
        ()
        if groups is None
        else proxies_of(data, groups.names, data.runner()(data.examples).scores)
    )
    if not proxies:
        return "Audit it to see which columns to drop, and train it again."
    return f"{on_proxies(proxies)} Drop those that should not count, and train it again."


def _test_set(data: Labelled, test: Any, labels: Any, hidden: Sequence[str]) -> Labelled:
    """It may be chosen to mislead the model, so its labels are matched as the inputs' were."""
    has_labels = isinstance(test, tuple) and len(test) == 2
    inputs, own = test if has_labels else (test, labels if isinstance(labels, str) else None)
    examples = Examples.with_labels(data.network, inputs, own, name="the test set", hidden=hidden)
    return data.with_examples(examples)


def _refitter(
    presence: Presence, last: LastLayer, shifts: list[np.ndarray], is_held: np.ndarray
) -> Refitter:
    inputs = presence.data.classes, presence.rows, presence.deleted
    return Refitter(last.weights, *inputs, shifts, is_held=is_held, has_bias=last.has_bias)


def _chosen(
    refitter: Refitter,
    presence: Presence,
    last: LastLayer,
    folds: np.ndarray,
    groups: Groups | None,
) -> Refit:
    # A column is removed outright. A leak would always look better kept, as the inputs have it too.
    is_weighted = not isinstance(presence.data, LabelledRows)
    has_cells = is_weighted and presence.contradicts.sum() >= _FEWEST_CONTRADICTING
    has_cells |= groups is not None
    cells = judging.cells_of(presence, groups) if has_cells else None
    return Chooser(refitter, presence.rows, folds, cells).best(
        last.weights,
        has_edits=bool(presence.concepts),
        deletes=presence.deleted is not None,
        has_groups=groups is not None,
        progress=presence.data.progress,
    )


def _check_inputs(
    presence: Presence, last: LastLayer, refit: Refit, weights: Weights, groups: Groups | None
) -> None:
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
        check_units(data, last, presence.rows, weights)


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
    if failure is not None and not refit.recipe.uses_edits:
        note_doubt(
            f"The repair is partial: {failure} Real inputs fared clearly worse when the edits were "
            "fitted, so it only gives more weight to those that contradict the shortcut."
        )
    elif failure is not None and real.is_proved:
        note_doubt(f"The repair is partial: {failure}")
    elif failure is not None:
        problems.append(f"The repair did not work: {failure}")
    return tuple(problems)


def _folds(data: Labelled) -> np.ndarray:
    """Each input's fold. Every class is spread evenly over them."""
    order = data.drawn(len(data.classes), "held out")
    return np.argsort(order) % FOLDS
