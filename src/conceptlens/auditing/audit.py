"""``audit``: what does each class rely on, and what does that cost?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.auditing.candidates import Candidate, strongest
from conceptlens.auditing.kinds import AUDITED_KINDS, labelled_inputs
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.naming import DEFAULT_NAMER, checked_words, open_namer
from conceptlens.auditing.result import EDITS_SHOWN, LEADING_EXAMPLES, Audit, Finding
from conceptlens.core.notes import note_assumption, note_doubt, with_notes
from conceptlens.core.progress import track
from conceptlens.core.text import listed
from conceptlens.edits.base import CONTROL, EDITED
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
    layer: LayerSpec | None = None,
    namer: Model | None = DEFAULT_NAMER,
    vocabulary: Sequence[str] | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Audit:
    """Find the concepts that each class relies on, and test each by adding it to other classes.

    Args:
        model: a classifier of images or of texts. For images it must be a PyTorch module.
        inputs: images or texts; a folder with one folder for each class; or a table of texts.
        labels: each input's class, or a table's column. A folder of classes needs none.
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
    data = labelled_inputs(network, inputs, labels, seed=seed, progress=progress)
    bundle = data.network.bundle
    words = checked_words(vocabulary)
    search_type = AUDITED_KINDS[data.examples.kind].search
    naming = open_namer(namer, progress=progress) if search_type.needs_names else None
    search = search_type(data, layer)
    findings: list[Finding] = []
    targets = np.unique(data.classes).tolist()
    with track("Auditing the classes", len(targets), enabled=progress) as advance:
        for target in targets:
            shown = data.take(data.drawn_to_edit(EDITS_SHOWN, "shown", data.classes != target))
            for candidate in strongest(search.candidates(target)):
                if naming is not None:
                    names = naming.names(bundle, candidate.edit, shown, words)
                    candidate = replace(candidate, names=names)
                findings.append(_finding(data, candidate, f"concept {len(findings) + 1}", shown))
            advance(1)
    _note_missed_classes(data, search.outputs.predicted)
    unnamed = [each.concept for each in findings if not each.names]
    if naming is not None and unnamed:
        note_assumption(
            f"No name in the vocabulary fits {listed(unnamed)}. Judge by the examples, or give "
            "names of your own as vocabulary= (--vocabulary)."
        )
    found = Audit(
        findings=tuple(findings),
        inputs=tuple(data.examples.origins),
        texts=data.texts,
        normalisation=bundle.normalisation,
        levels=data.levels,
        labels=tuple(data.labels),
        classes=data.classes,
        predicted=search.outputs.predicted,
        architecture=(data.task.count, search.width),
        layer=search.layer,
        model=bundle.name,
        seed=seed,
    )
    return found._without_unreported()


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


def _finding(data: Labelled, candidate: Candidate, concept: str, shown: Any) -> Finding:
    """``shown`` are the inputs of other classes on which the report shows the edit."""
    reliance = candidate.reliance
    strengths = candidate.strengths
    holders = np.flatnonzero(strengths >= candidate.cut_off)
    holders = holders[np.argsort(-strengths[holders], kind="stable")]
    own = holders[data.classes[holders] == reliance.target]
    # From the strongest down to the cut-off, so that a reader sees whether that is too low.
    examples = own[np.linspace(0, len(own) - 1, min(len(own), LEADING_EXAMPLES)).astype(int)]
    versions = dict(zip(candidate.edit.names, candidate.edit(shown), strict=True))
    return Finding(
        concept=concept,
        label=data.label_of(reliance.target),
        target=reliance.target,
        kind=candidate.kind,
        names=candidate.names,
        importance=candidate.importance,
        flips=reliance.flips,
        control=reliance.control_flips,
        hosts=len(reliance.trial),
        cut_off=candidate.cut_off,
        # With many classes, these lists are most of a saved audit.
        holders=holders.astype(np.min_scalar_type(-len(strengths))),
        strengths=strengths[holders].astype(np.float32),
        edit=candidate.edit,
        examples=tuple(data.examples.preview(row) for row in examples.tolist()),
        edited=data.previews(versions[EDITED]),
        controls=data.previews(versions.get(CONTROL, ())),
    )
