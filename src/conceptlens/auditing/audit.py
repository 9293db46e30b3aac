"""``audit``: what does each class rely on, and what does that cost?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.auditing.candidates import LEAST_IMPORTANCE, MOST_IN_A_CLASS, Candidate, Show
from conceptlens.auditing.errors import with_errors
from conceptlens.auditing.facts import facts_of
from conceptlens.auditing.findings import Finding, TestedEdit
from conceptlens.auditing.groups import group_columns, groups_of
from conceptlens.auditing.kinds import AUDITED_KINDS, labelled_inputs
from conceptlens.auditing.labelled import Labelled, Masks
from conceptlens.auditing.naming import DEFAULT_NAMER, checked_words, open_namer
from conceptlens.auditing.previous import Previous
from conceptlens.auditing.result import Audit
from conceptlens.auditing.showing import illustrated, named
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.progress import track
from conceptlens.core.text import listed
from conceptlens.edits.terms import sides_of
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.naming import LayerSpec
from conceptlens.network.network import Network
from conceptlens.readers.bundle import Model

# Below this recall, a class's concepts mostly describe inputs that the model misses.
_LEAST_RECALL = 0.25


@torch.inference_mode(False)
@with_notes
def audit(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike | str | None = None,
    *,
    groups: Any = None,
    previous: Model | None = None,
    masks: Masks | None = None,
    layer: LayerSpec | None = None,
    namer: Model | None = DEFAULT_NAMER,
    vocabulary: Sequence[str] | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Audit:
    """Find the concepts that each class relies on, and test each by editing real inputs.

    Args:
        model: a classifier of images, texts, pairs of texts or rows. For images, a PyTorch module.
        inputs: images, texts, pairs or rows; a folder with one folder for each class; or a table.
        labels: each input's class, or a table's column. A folder of classes needs none.
        groups: known groups, such as sites: a value for each input, a frame, or the names of a
            table's columns. The result then has the accuracy ``by_group``, and for a table its
            ``proxies``.
        previous: an earlier version of the model. The result then leads with what is new.
        masks: for images, each one's subject: a folder of files named as the images are, or an
            array or file for each. By default a small pretrained model finds the subjects.
        layer: where to look for the concepts of images. By default, the last stage that gives a
            feature map.
        namer: the image-text model that suggests names for them, or None for no names.
        vocabulary: the names to choose from, in place of the built-in ones.

    Examples:
        This spam filter reads one word. Adding that word to other texts flips all of them.

        >>> def spam_filter(texts):
        ...     return [[0.0, 6.0 * ("iPhone" in text) - 3] for text in texts]
        >>> texts = [f"note {k}" for k in range(10)] + [f"note {k} iPhone" for k in range(10)]
        >>> found = cl.audit(spam_filter, texts, [0] * 10 + [1] * 10)
        >>> found.to_frame()[["label", "name", "flips", "control"]].to_dict("records")
        [{'label': 1, 'name': 'iPhone', 'flips': 1.0, 'control': 0.0}]
    """
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    data = labelled_inputs(
        network,
        inputs,
        labels,
        seed=seed,
        progress=progress,
        hidden=group_columns(groups),
        masks=masks,
    )
    known_groups = () if groups is None else groups_of(data.examples, groups)
    words = None if vocabulary is None else checked_words(vocabulary)
    search_type = AUDITED_KINDS[data.examples.kind].search
    has_names = search_type.needs_names and namer is not None
    # The user's own is refused before the work. The default one waits, to spare memory.
    naming = open_namer(namer, progress=progress) if has_names and namer != DEFAULT_NAMER else None
    old = None if previous is None else Previous(data, previous, tokenizer)
    result = audit_of(data, layer=layer, previous=old, groups=known_groups)
    if has_names:
        naming = naming or open_namer(namer, progress=progress)
    if naming is None:
        return result
    with_names = named(data, result._ranked(), naming, words)
    findings = (with_names.get(each.concept, each) for each in result.findings)
    return replace(result, findings=tuple(findings))


def audit_of(
    data: Labelled,
    *,
    layer: LayerSpec | None = None,
    previous: Previous | None = None,
    groups: tuple[str, ...] = (),
) -> Audit:
    """The audit of a set that has been read, without names for the concepts of images."""
    search = AUDITED_KINDS[data.examples.kind].search(data, layer)
    search.previous = None if previous is None else previous.scores

    findings: list[Finding] = []
    shows: dict[str, Show] = {}
    targets = np.unique(data.classes).tolist()
    with track("Auditing the classes", len(targets), enabled=data.progress) as advance:
        for target in targets:
            candidates = sorted(search.candidates(target), key=lambda each: -each.importance)
            for place, candidate in enumerate(candidates):
                found = _finding(data, target, candidate, f"concept {len(findings) + 1}")
                if _is_kept(found, place):
                    findings.append(found if previous is None else previous.compared(found))
                    shows[found.concept] = candidate.show
            advance(1)
    _note_missed_classes(data, search.outputs.predicted)
    result = Audit(
        findings=tuple(findings),
        inputs=tuple(data.examples.origins),
        texts=tuple(" | ".join(sides_of(text)) for text in data.texts),
        normalisation=data.network.bundle.normalisation,
        levels=data.levels,
        labels=tuple(data.labels),
        classes=data.classes,
        predicted=search.outputs.predicted,
        architecture=(data.task.count, search.width),
        layer=search.layer,
        input_kind=data.examples.kind,
        without_subject=search.without_subject,
        facts=(*search.facts, *facts_of(data)),
        weak_slices=search.slices(),
        proxy_shares=search.proxies(groups),
        groups=groups,
        previous=None if previous is None else previous.predicted,
        model=data.network.bundle.name,
        seed=data.seed,
    )

    # The ranking decides which concept an error is credited to, and what the report shows.
    finished = {}
    unexplained = search.outputs.predicted != data.classes
    with track("Trying the errors", len(findings), enabled=data.progress) as advance:
        for found in result._ranked():
            finished[found.concept] = with_errors(found, search.trials(found.target), unexplained)
            advance(1)
    leading, minor = result._reported()
    for found in (*leading, *minor):
        show = shows[found.concept]
        finished[found.concept] = illustrated(data, finished[found.concept], show, found in leading)
    return replace(result, findings=tuple(finished[each.concept] for each in findings))


def _is_kept(found: Finding, place: int) -> bool:
    """A class's strongest, the next few that matter, and any whose kind alone is suspicious."""
    if found.kind == "column":  # So that any of them can be forbidden.
        return True
    if place == 0 or (found.family and found.is_incidental and found.deserves_a_look):
        return True
    return place < MOST_IN_A_CLASS and found.importance >= LEAST_IMPORTANCE


def _note_missed_classes(data: Labelled, predicted: np.ndarray) -> None:
    sizes = np.bincount(data.classes)
    right = np.bincount(data.classes, weights=predicted == data.classes)
    missed = [
        f"{right[target] / sizes[target]:.0%} of “{data.label_of(target)}”"
        for target in np.flatnonzero(right < _LEAST_RECALL * sizes).tolist()
    ]
    if missed:
        note_doubt(
            f"The model is right on only {listed(missed)}. "
            "Check that the labels match its outputs, and its preprocessing."
        )


def _finding(data: Labelled, target: int, candidate: Candidate, concept: str) -> Finding:
    strengths = candidate.strengths
    holders = np.flatnonzero(strengths >= candidate.cut_off)
    holders = holders[np.argsort(-strengths[holders], kind="stable")]
    edits = [each.summarised() for each in candidate.edits]
    first, *others = sorted(edits, key=lambda each: -_decisiveness(each))
    return Finding(
        **vars(first),
        other_edits=tuple(others),
        concept=concept,
        label=data.label_of(target),
        target=target,
        kind=candidate.kind,
        names=candidate.names,
        family=candidate.family,
        importance=candidate.importance,
        cut_off=candidate.cut_off,
        # With many classes, these lists are most of a saved audit.
        holders=holders.astype(np.min_scalar_type(-len(strengths))),
        strengths=strengths[holders].astype(np.float32),
    )


def _decisiveness(tested: TestedEdit) -> float:
    """Many flips go before any shift. On its training split a model may be too sure to flip."""
    if tested.flips_many:
        return 1 + tested.flips - tested.control
    return min(tested.shift, 1)
