"""The kinds of input that can be audited. The set's own kind chooses among them, here alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from conceptlens.auditing.candidates import Search
from conceptlens.auditing.images.labelled import LabelledImages
from conceptlens.auditing.images.search import ImageSearch
from conceptlens.auditing.labelled import Labelled, Masks
from conceptlens.auditing.rows.labelled import LabelledRows
from conceptlens.auditing.rows.search import RowSearch
from conceptlens.auditing.texts.labelled import LabelledTexts
from conceptlens.auditing.texts.search import PASSES_FOR_A_CLASS, TextSearch
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.progress import announce
from conceptlens.inputs.classes import match_classes
from conceptlens.inputs.examples import Examples
from conceptlens.network.network import Network


@dataclass(frozen=True)
class AuditedKind:
    """How inputs of one kind are handed to an edit, and how their concepts are found."""

    labelled: type[Labelled]
    search: type[Search]


# By ``Examples.kind``.
AUDITED_KINDS = {
    "image": AuditedKind(LabelledImages, ImageSearch),
    "text": AuditedKind(LabelledTexts, TextSearch),
    "pair": AuditedKind(LabelledTexts, TextSearch),
    "row": AuditedKind(LabelledRows, RowSearch),
}


def labelled_inputs(
    network: Network,
    inputs: Any,
    labels: Any,
    *,
    seed: int,
    progress: bool,
    must_beat_chance: bool = False,
    hidden: Sequence[str] = (),
    masks: Masks | None = None,
) -> Labelled:
    """Read the inputs of ``audit``, ``repair`` or ``check``, and match their labels to the model.

    Args:
        must_beat_chance: whether to refuse a model at chance, though its labels and preprocessing
            may be right. Weights that are fitted to labels need it.
        hidden: columns of a table that the model does not take.
        masks: the user's own, of the images' subjects.
    """
    seed = check_count("seed", seed, least=0)
    examples = Examples.with_labels(network, inputs, labels, seed=seed, hidden=hidden)
    if examples.kind not in AUDITED_KINDS:
        raise ConceptLensError(
            "This works on images, as files or of shape (channels, h, w), on texts, on pairs "
            "of texts and on the rows of a table. For other inputs use discover."
        )
    examples.keep_decoded()
    if network.is_served:
        examples = _for_a_served_model(examples)
    data = labelled_set(examples, progress=progress, must_beat_chance=must_beat_chance)
    if masks is not None:
        data.use_masks(masks)
    return data


def _for_a_served_model(examples: Examples) -> Examples:
    """Its classes are the names that it replies with. By default they are the labels."""
    bundle = examples.network.bundle
    if examples.kind not in ("text", "pair"):
        raise ConceptLensError("A served model reads text. Give texts, or pairs of texts.")
    names = bundle.class_names or examples.class_names or sorted(set(examples.labels), key=str)
    if not all(isinstance(each, str) for each in names):
        raise ConceptLensError(
            "A served model replies in words, and the labels are numbers. Give the words in the "
            "labels' order as class_names= to load_model (--class-names)."
        )
    announce(
        f"This makes a call to {bundle.name} for each of the {len(examples):,} texts, and up to "
        f"about {PASSES_FOR_A_CLASS * len(names):,} for edits of them."
    )
    return examples.for_bundle(replace(bundle, class_names=tuple(names)))


def labelled_set(examples: Examples, *, progress: bool, must_beat_chance: bool = False) -> Labelled:
    """The same for a set that has been read."""
    matched = match_classes(examples, progress=progress, must_beat_chance=must_beat_chance)
    data = AUDITED_KINDS[examples.kind].labelled(matched, progress=progress)
    data.check_counts()
    return data
