"""Telling what the model takes from the labels and other fields that come with it.

Whatever might have been meant for the model is left out only with a note.
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image

from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import listed
from conceptlens.inputs.decoding import is_image_and_text
from conceptlens.network.network import Network
from conceptlens.network.tasks.classes import real_names
from conceptlens.readers.categories import text_columns
from conceptlens.readers.chats import Chat
from conceptlens.readers.inspection import is_huggingface

Text = str | tuple[str, str]

LABEL_KEYS = ("label", "labels", "target", "targets")
_WORDS_IN_A_SENTENCE = 4  # Names, dates and categories have fewer.
# As in GLUE, and in the data sets of Hugging Face and Sentence Transformers.
_PAIR_COLUMNS = (
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    *((f"{stem}1", f"{stem}2") for stem in ("text", "sentence", "question")),
    *((f"{stem}_a", f"{stem}_b") for stem in ("text", "sentence")),
    *product(("query", "question"), ("passage", "document", "context", "sentence")),
)


def is_group(item: Any) -> bool:
    """Whether ``item`` is a tuple or a list of arguments, as opposed to a row of numbers."""
    if not isinstance(item, tuple | list) or not item or Chat.of(item):
        return False
    first = item[0]
    while isinstance(first, list) and first:
        first = first[0]
    if not isinstance(first, int | float | np.number):
        return True
    return isinstance(item, tuple) and isinstance(item[0], list)  # A row and its label.


def without_labels(network: Network, item: Any, *, batched: bool) -> Any:
    """The model's arguments in ``(x, y)``, ``(a, b, y)`` or a dictionary with labels."""
    takes = inspect.signature(getattr(network.module, "forward", network)).parameters
    if isinstance(item, Mapping):
        return _read_fields(network, item, takes, batched)
    if not is_group(item):
        return item
    count = network.caller.required_arguments
    label_axes = 1 if batched else 0
    # An optional argument, such as a mask, has more axes than a label.
    while count < min(len(item), len(takes)) and getattr(item[count], "ndim", 0) > label_axes:
        note_assumption(
            f"Part {count + 1} of each example was passed as the model's optional "
            f"{[*takes][count]}. If it is a label, give the inputs without it."
        )
        count += 1
    has_room = count < len(takes) and not is_huggingface(network.module)
    if len(item) > count and (has_room or len(item) > count + 1 or not is_class(item[-1], batched)):
        note_assumption(
            f"Each example has {len(item)} parts. The model got the first {count}, and the rest "
            "was taken for a label. To pass it too, give dictionaries of the model's arguments."
        )
    if count > 1:
        return tuple(item[:count])
    if isinstance(item[0], Mapping):
        return without_labels(network, item[0], batched=batched)
    return tuple(item[0]) if is_group(item[0]) else item[0]  # A loader makes lists of tuples.


def _read_fields(
    network: Network, item: Mapping[str, Any], takes: Mapping[str, inspect.Parameter], batched: bool
) -> Any:
    """A dictionary less its labels, and less the text beside its tokens; or its one image."""
    needed = [name for name, each in takes.items() if each.default is each.empty]
    kept = {key: part for key, part in item.items() if key not in LABEL_KEYS or key in needed}
    if not is_huggingface(network.module):
        _note_unread([*kept], [key for key in item if key in takes], " It was taken for a label.")
    if "input_ids" in kept:
        return {key: part for key, part in kept.items() if key in takes or np.ndim(part) > batched}
    takes_one = len(needed) < 2 and len(kept.keys() & takes.keys()) < 2 and network.towers is None
    if takes_one and torch.is_tensor(kept.get("pixel_values")):
        return kept["pixel_values"]  # A transform leaves the raw image beside it.
    pictures = [key for key, part in kept.items() if isinstance(part, Image)]
    if len(pictures) != 1 or pictures[0] in takes or len(needed) > 1:
        return kept
    _note_unread(pictures, kept)
    return kept[pictures[0]]


def is_matrix(labels: Any) -> bool:
    """Whether labels have a column for each output, as those of a multi-label model do."""
    return np.ndim(labels) == 2 and np.shape(labels)[1] > 1


def is_class(value: Any, batched: bool = False) -> bool:
    """Whether it is one whole number for each example."""
    if not isinstance(value, int | float | np.number | np.bool_ | np.ndarray | torch.Tensor):
        return False
    return np.ndim(value) == batched and bool((to_numpy(value) % 1 == 0).all())


def holds_text(network: Network, item: Any) -> bool:
    """Whether an example is a string or a pair, with or without a label or other fields."""
    if is_image_and_text(item, network):
        return False
    if isinstance(item, Mapping | pd.Series):
        has_text = isinstance(item, pd.Series) or any(isinstance(p, str) for p in item.values())
        return network.takes_text and "input_ids" not in item and has_text
    while isinstance(item, tuple | list) and item:
        item = item[0]
    takes_one = network.takes_text or network.caller.required_arguments == 1
    return isinstance(item, str) and takes_one


def texts_of(network: Network, items: Sequence[Any]) -> list[Text]:
    """The texts or pairs in examples that ``holds_text``. One reading serves the whole set."""
    if isinstance(items[0], Mapping | pd.Series):
        return list(texts_in(pd.DataFrame(list(items))))
    rows = [item if isinstance(item, tuple | list) else (item,) for item in items]
    if isinstance(rows[0][0], tuple | list):
        if any(map(is_group, rows[0][1:])):
            raise ConceptLensError(
                "The list contains batches of pairs of texts. Give the loader itself, or a flat "
                "list of pairs."
            )
        rows = [(*row[0], *row[1:]) for row in rows]
    counts = {sum(isinstance(part, str) for part in row[:2]) for row in rows}
    if len(counts) > 1 or not all(isinstance(row[0], str) for row in rows):
        raise ConceptLensError(
            "The examples are of mixed kinds. Give only single texts, or only pairs of texts."
        )
    count = 1 if counts == {1} or _are_labels(network, [row[1] for row in rows]) else 2
    rest = rows[0][max(counts) :]
    if len(rest) > 1 or not all(map(is_class, rest)):
        note_assumption("What follows the text in each example was taken for a label.")
    return [row[0] if count == 1 else (row[0], row[1]) for row in rows]


def texts_in(table: pd.DataFrame) -> pd.Series:
    """The texts of a table, by its index: two columns named as a pair, ``text``, or the longest."""
    texts = [name for name in text_columns(table) if any(isinstance(c, str) for c in table[name])]
    labels = [name for name in texts if str(name).casefold() in LABEL_KEYS]
    others = [name for name in texts if name not in labels]
    names = {str(name).casefold(): name for name in others or texts}
    if not names:
        raise ConceptLensError("The model reads text, but the table has none. Give sentences.")
    pairs = ([names[key] for key in pair] for pair in _PAIR_COLUMNS if set(pair) <= names.keys())
    longest = max(names.values(), key=lambda name: table[name].astype(str).str.len().mean())
    read = next(pairs, None) or [names.get("text", longest)]
    prose = [name for name in names.values() if _is_prose(table[name])]
    if len(read) == 1 and "text" not in names and len(prose) > 1:
        raise ConceptLensError(
            f"The columns {listed([repr(name) for name in prose])} all hold sentences. Call the "
            "one that the model reads text, or call a pair text and text_pair."
        )
    sentences = [
        n for n in texts if n not in labels or table[n].astype(str).str.count(" ").max() > 1
    ]
    _note_unread(read, sentences, " For pairs, name the columns text and text_pair.")
    rows = table[read].dropna()
    if len(rows) < len(table):
        note_assumption(
            f"Rows with no text were left out: {len(table) - len(rows):,} of {len(table):,}."
        )
    return rows.apply(tuple, axis=1, result_type="reduce") if len(read) > 1 else rows[read[0]]


def _is_prose(column: pd.Series) -> bool:
    return bool(column.dropna().astype(str).str.split().str.len().median() >= _WORDS_IN_A_SENTENCE)


def _are_labels(network: Network, seconds: list[str]) -> bool:
    """Whether the second texts of a set are classes' names, or single words that recur."""
    names = real_names(network.bundle.class_names)
    classes = [name.casefold() for name in names or ()]
    are_classes = all(
        any(name.startswith(second.casefold()) for name in classes) for second in set(seconds)
    )
    if not are_classes and any(len(second.split()) > 1 for second in seconds):
        return False
    are_labels = are_classes or 2 * len(set(seconds)) <= len(seconds)
    if are_labels and names and not are_classes:
        raise ConceptLensError(
            f"The second texts, such as {seconds[0]!r}, recur as labels do, but are not the "
            'model\'s classes. Give {"text": ..., "text_pair": ...} or {"text": ..., "label": ...}.'
        )
    reading = "a label" if are_labels else "the second side of a pair"
    note_assumption(
        f"The second text of each example was taken for {reading}. To be explicit, give "
        '{"text": ..., "text_pair": ...} or {"text": ..., "label": ...}.'
    )
    return are_labels


def _note_unread(read: Sequence[object], among: Iterable[object], remedy: str = "") -> None:
    unread = [repr(name) for name in among if name not in read]
    if unread:
        note_assumption(
            f"The model got {' and '.join(map(repr, read))}, and not {listed(unread)}.{remedy}"
        )
