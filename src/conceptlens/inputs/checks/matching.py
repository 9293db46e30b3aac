"""The ways in which a set's labels could stand for a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.text import listed
from conceptlens.network.tasks import Task
from conceptlens.network.tasks.classes import find_name, own_label, real_names
from conceptlens.readers.wordnet import is_wordnet_id, wordnet_outputs

_MOST_LISTED = 12  # Labels in a message.


@dataclass(frozen=True)
class Matching:
    """The output of each label.

    Attributes:
        basis: ``"name"`` if both sides name the classes, ``"index"`` if the labels are positions,
            or ``"guess"`` for a convention, which only the model's answers can confirm.
        how: the basis in a message's words.
    """

    outputs: dict[Any, int]
    basis: Literal["name", "index", "guess"]
    how: str


def matchings(labels: Sequence[Any], order: Sequence[str] | None, task: Task) -> list[Matching]:
    """Every reading of the distinct ``labels`` that is worth trying, the likeliest first.

    Args:
        order: the set's own order of its classes, if it numbers them.
    """
    names = real_names(task.names)
    by_name = {label: _by_name(label, task) for label in labels}
    known = {label: output for label, output in by_name.items() if output is not None}
    if len(known) == len(labels):
        return [Matching(known, "name", "by name")]
    found = []
    if all(map(is_wordnet_id, labels)) and (names or task.count > len(order or labels)):
        outputs = wordnet_outputs(labels, task.count, names)
        if outputs is not None:
            by_id = dict(zip(labels, outputs, strict=True))
            return [Matching(by_id, "name" if names else "index", "as ImageNet's WordNet ids")]
    if order is not None:
        own = {label: order.index(label) for label in labels}
        found.append(Matching(own, "guess" if names else "index", "in the data set's own order"))
    numbers = {label: _number(label) for label in labels}
    are_numbers = None not in numbers.values()
    if are_numbers:
        indices = {label: int(label) for label in labels}
        found.append(Matching(indices, "index", "as the outputs' indices"))
        as_names = {label: find_name(str(label), names or ()) for label in labels}
        found += _complete(as_names, "as the classes' names")
    if len(labels) == task.count and (names is None or are_numbers):
        if are_numbers:
            found.append(_in_order(sorted(labels, key=int), "in numeric order"))
        if all(isinstance(label, str) for label in labels):
            found.append(_in_order(sorted(labels), "sorted as text, as ImageFolder sorts them"))
    if names is not None and not are_numbers:
        starts = {label: _by_start(str(label), names) for label in labels}
        found += _complete(starts | known, "by the start of their names")
    distinct: dict[tuple[int, ...], Matching] = {}
    for each in found:
        outputs = [each.outputs[label] for label in labels]
        agrees = are_numbers or known.items() <= each.outputs.items()
        if agrees and all(0 <= output < task.count for output in outputs):
            distinct.setdefault(tuple(outputs), each)
    if not distinct:
        raise _no_such_class(labels, known, task)
    return list(distinct.values())


def _by_name(label: Any, task: Task) -> int | None:
    own = own_label(label, task.labels if len(task.labels) == task.count else ())
    if own is None and isinstance(label, str):
        return find_name(label, task.names or ())
    return own


def _number(label: Any) -> int | None:
    is_whole = isinstance(label, int) or (isinstance(label, str) and label.strip().isdecimal())
    return int(label) if is_whole else None


def _by_start(label: str, names: Sequence[str]) -> int | None:
    """The one name that starts with the label, as for "neg", or that starts it, as for "cats"."""
    label = label.casefold()
    plain = [name.casefold() for name in names]
    found = [k for k, name in enumerate(plain) if name.startswith(label) or label.startswith(name)]
    return found[0] if len(found) == 1 else None


def _in_order(labels: Sequence[Any], how: str) -> Matching:
    return Matching({label: output for output, label in enumerate(labels)}, "guess", how)


def _complete(outputs: dict[Any, int | None], how: str) -> list[Matching]:
    """A guess, if it gives each label an output of its own."""
    found = {label: output for label, output in outputs.items() if output is not None}
    return [Matching(found, "guess", how)] if len(set(found.values())) == len(outputs) else []


def _no_such_class(labels: Sequence[Any], known: dict[Any, int], task: Task) -> ConceptLensError:
    """Blames a label that no reading explains, and never one that only keeps it company."""
    names = real_names(task.names)
    unknown = [label for label in labels if label not in known]
    strangers = [
        label
        for label in unknown
        if _number(label) not in range(task.count) and _by_start(str(label), names or ()) is None
    ]
    label = (strangers or unknown)[0]
    given = task.bundle.class_names
    names = real_names(task.names)
    if given is not None and task.names is None:
        cause = f"{len(given)} names were given for {task.count} outputs."
    elif _number(label) is not None:
        cause = f"Its outputs are numbered from 0 to {task.count - 1}."
    elif names is not None:
        cause = suggest(label, [part.strip() for name in names for part in name.split(",")])
    else:
        return ConceptLensError(
            f"The model's {task.count} outputs have no names, and the inputs have {len(labels)} "
            f"classes: {listed([repr(each) for each in labels], limit=_MOST_LISTED)}. Give inputs "
            "of exactly its classes, or name its outputs, in order, with class_names= "
            "(--class-names)."
        )
    return ConceptLensError(
        f"The label or folder {label!r} is not one of the model's classes. {cause} Change the "
        "label, leave its inputs out, or name the model's outputs, in order, with class_names= "
        "(--class-names)."
    )
