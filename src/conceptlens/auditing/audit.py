"""``audit``: what does each class rely on, and what does that cost?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.auditing.candidates import Candidate
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.naming import DEFAULT_NAMER, checked_words, open_namer
from conceptlens.auditing.pictures import PictureSearch
from conceptlens.auditing.result import Audit, Finding
from conceptlens.auditing.texts import TextSearch
from conceptlens.core.notes import note_assumption, note_doubt, with_notes
from conceptlens.core.progress import track
from conceptlens.core.text import listed
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.layers.naming import LayerSpec
from conceptlens.readers.bundle import Model

_SHOWN = 4
_LEAST_RECALL = 0.25  # Below it, a class's concepts mostly describe inputs that the model misses.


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
    data = Labelled(
        model,
        inputs,
        labels,
        tokenizer=tokenizer,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )
    words = checked_words(vocabulary)
    naming = None if data.is_text else open_namer(namer, progress=progress)
    search = TextSearch(data) if data.is_text else PictureSearch(data, layer)
    findings: list[Finding] = []
    targets = np.unique(data.classes).tolist()
    with track("Auditing the classes", len(targets), enabled=progress) as advance:
        for target in targets:
            hosts = data.take(data.hosts(data.classes != target, _SHOWN, "shown"))
            for candidate in search.candidates(target):
                if naming is not None:
                    names = naming.names(data.network.bundle, candidate.edit, hosts, words)
                    candidate = replace(candidate, names=names)
                findings.append(_finding(data, candidate, f"concept {len(findings) + 1}", hosts))
            advance(1)
    _note_missed_classes(data, search.seen.predicted)
    if naming is not None and (unnamed := [each.concept for each in findings if not each.names]):
        note_assumption(
            f"No name in the vocabulary fits {listed(unnamed)}. Judge by the examples, or give "
            "names of your own as vocabulary= (--vocabulary)."
        )
    found = Audit(
        findings=tuple(findings),
        inputs=tuple(data.origins),
        texts=tuple(data.take(np.arange(len(data.labels))) if data.is_text else ()),
        normalisation=data.network.bundle.normalisation,
        levels=None if data.is_text else data.levels,
        labels=tuple(data.labels),
        classes=data.classes,
        predicted=search.seen.predicted,
        architecture=(data.task.count, search.width if isinstance(search, PictureSearch) else 0),
        layer=search.hooks.name if isinstance(search, PictureSearch) else None,
        model=data.network.bundle.name,
        seed=seed,
    )
    return found._without_unreported()


def _note_missed_classes(data: Labelled, predicted: np.ndarray) -> None:
    sizes, right = np.bincount(data.classes), np.bincount(data.classes, predicted == data.classes)
    missed = [
        f"{right[target] / sizes[target]:.0%} of “{data.label_of(target)}”"
        for target in np.flatnonzero(right < _LEAST_RECALL * sizes).tolist()
    ]
    if missed:
        note_doubt(
            f"The model is right on only {listed(missed)}. "
            "Check that the labels match its outputs, and its preprocessing."
        )


def _finding(data: Labelled, candidate: Candidate, concept: str, hosts: Any) -> Finding:
    trial, strengths = candidate.trial, candidate.strengths
    holders = np.flatnonzero(strengths >= candidate.cut_off)
    holders = holders[np.argsort(-strengths[holders], kind="stable")]
    own = holders[data.classes[holders] == trial.target]
    # From the strongest down to the cut-off, so that a reader sees whether that is too low.
    shown = own[np.linspace(0, len(own) - 1, min(len(own), 2 * _SHOWN)).astype(int)]
    edited, controls = map(data.previews, candidate.edit(hosts))
    return Finding(
        concept=concept,
        label=data.label_of(trial.target),
        target=trial.target,
        kind=candidate.kind,
        names=candidate.names,
        importance=candidate.importance,
        flips=trial.flips(trial.edited),
        control=trial.flips(trial.control),
        hosts=len(trial.plain.logits),
        cut_off=candidate.cut_off,
        # With many classes, these lists are most of a saved audit.
        holders=holders.astype(np.min_scalar_type(-len(strengths))),
        strengths=strengths[holders].astype(np.float32),
        edit=candidate.edit,
        examples=tuple(map(data.examples.preview, shown.tolist())),
        edited=edited,
        controls=controls,
    )
