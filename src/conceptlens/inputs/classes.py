"""Which output each label stands for. Labels or preprocessing that do not fit are refused here."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.seeding import generator
from conceptlens.core.text import listed
from conceptlens.inputs.checks.agreement import better_outputs, is_above_chance, wins
from conceptlens.inputs.checks.matching import Matching, matchings
from conceptlens.inputs.checks.pictures import at_one_size
from conceptlens.inputs.checks.scaling import LEAST_GAIN, better_normalisation
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.runner import predictions
from conceptlens.network.outputs import output_matrix
from conceptlens.network.tasks import Task, classifier_task, task_of
from conceptlens.network.tasks.classes import real_names
from conceptlens.network.tasks.softmax import Softmax
from conceptlens.readers.bundle import PLAIN_PIXELS
from conceptlens.readers.images import knows_preprocessing, normalisation_remedy

# The model is tried on this many inputs, shared evenly among the classes,
_TRIED = 300
# but on enough of each class to show that it has changed places with another.
_FEWEST_TRIED_OF_A_CLASS = 25
# Each of five normalisations costs a run on this many images.
_RESCALED = 160
# Other outputs must be right this many times as often. With two classes, that refuses a model
# that is right on under a third of the inputs, or under a fifth where both sides name the classes.
_FACTOR_BY_POSITION = 2
_FACTOR_BY_NAME = 4
_LONGEST_ADVICE = 20  # Names in a message.


@dataclass(frozen=True)
class Classes:
    """A labelled set, matched to a model.

    Attributes:
        examples: the set. Its network knows the images' preprocessing, if the labels showed it.
        task: the model's, with the set's names for the classes if the model has none.
        indices: ``(n,)``, the output that each input's label stands for.
        labels: what results call each input's class.
    """

    examples: Examples
    task: Task
    indices: np.ndarray
    labels: list[Any]

    @property
    def targets(self) -> list[Any]:
        """Each input's class as ``target=`` takes it for the model: an own label, or an index."""
        own = self.task.labels or self.examples.network.bundle.class_names or ()
        if len(own) != self.task.count:
            return list(self.indices.tolist())
        pairs = zip(self.examples.labels, self.indices.tolist(), strict=True)
        return [own[k] if self.task.labels or str(label) == own[k] else k for label, k in pairs]


def chooses_one_class(examples: Examples, *, classifies: bool = False) -> bool:
    """Whether the model's outputs are classes that exclude each other, for labels to stand for.

    Args:
        classifies: whether a lone output stands for two classes, unless the model says otherwise.
    """
    examples = _as_plain_pixels(examples)
    network = examples.network
    with network.running():
        output = network(examples.first())
    return isinstance(task_of(network, output, 1, classifies=classifies), Softmax)


def match_classes(
    examples: Examples, *, progress: bool = False, must_beat_chance: bool = False
) -> Classes:
    """Match a set's labels to a trained classifier, and try the model on them.

    Image files reach a model with no known preprocessing as pixels in [0, 1], if the labels bear
    that out.

    Args:
        must_beat_chance: whether to refuse a model at chance even if nothing had to be assumed. A
            shortcut puts a model there on inputs that contradict it, so an audit must not.
    """
    assumes_pixels = _needs_preprocessing(examples)
    is_stated = _has_stated_units(examples)
    examples = at_one_size(_as_plain_pixels(examples), progress=progress)
    task = _task(examples)
    readings = matchings(list(dict.fromkeys(examples.labels)), examples.class_names, task)
    rows = _tried_rows(examples)
    labels = [examples.labels[row] for row in rows]
    predicted = predictions(examples.subset(rows), task, progress=progress)
    readings.sort(key=lambda each: -(_indices(each, labels) == predicted).sum())
    best = readings[0]
    classes = _indices(best, labels)
    works = is_above_chance(classes, predicted)
    if examples.kind == "image" and not (works and is_stated):
        _refuse_other_scale(examples, task, rows, classes, predicted)
    _refuse_other_order(best, task, classes, predicted)
    is_guess = best.basis == "guess" or len(readings) > 1
    if not works and (must_beat_chance or assumes_pixels or is_guess):
        raise _at_chance(examples, best, classes == predicted, assumes_pixels)
    for other in readings[1:]:
        if not wins(classes == predicted, _indices(other, labels) == predicted):
            raise ConceptLensError(
                f"The labels could be read {best.how}, or {other.how}, and the model's answers "
                "do not tell which. Name its outputs, in order, with class_names= (--class-names)."
            )
    accuracy = f"The model is then right on {(classes == predicted).mean():.0%} of those tried."
    if is_guess:
        note_assumption(f"The labels were matched to the model's outputs {best.how}. {accuracy}")
    if assumes_pixels:
        note_assumption(f"The model got the images as pixels in [0, 1]. {accuracy}")
    return _classes(examples, task, best)


def classes_in_training(examples: Examples, task: Task | None = None) -> Classes:
    """As ``match_classes``, for a model that is still learning, and so can confirm nothing."""
    task = task or _task(examples)
    readings = matchings(list(dict.fromkeys(examples.labels)), examples.class_names, task)
    is_open = readings[0].basis == "guess" or (
        len(readings) > 1 and isinstance(examples.labels[0], str)
    )
    if is_open and examples.class_names is None:
        raise ConceptLensError(
            f"The labels could be read {readings[-1].how}, but a model in training cannot confirm "
            f"that. Give the outputs' indices, from 0 to {task.count - 1}, or name the outputs."
        )
    return _classes(examples, task, readings[0])


def _needs_preprocessing(examples: Examples) -> bool:
    return examples.holds_pictures and not knows_preprocessing(examples.network.bundle)


def _has_stated_units(examples: Examples) -> bool:
    """Whether the user has said how images are normalised, and these images are so.

    A published preprocessing may be out of date after fine-tuning, but not the user's own word.
    Nothing applies it to tensors, though, and centred images would have negative values.
    """
    bundle = examples.network.bundle
    if examples.kind != "image" or bundle.normalisation is None or bundle.preprocess is not None:
        return False
    mean, _ = bundle.normalisation
    if examples.holds_pictures or max(mean) <= 0:
        return True
    return any(examples[row].min() < 0 for row in _tried_rows(examples))


def _as_plain_pixels(examples: Examples) -> Examples:
    if not _needs_preprocessing(examples):
        return examples
    return examples.for_bundle(replace(examples.network.bundle, normalisation=PLAIN_PIXELS))


def _task(examples: Examples) -> Task:
    network = examples.network
    with network.running():
        output = network(examples.first())
    if network.estimator is not None:
        return task_of(network, output, 1, classifies=True)
    task = classifier_task(network, output_matrix(output, 1))
    if task.independent:
        raise ConceptLensError(
            "This needs classes that exclude each other, and the model is multi-label. "
            "Use discover on the inputs of one label."
        )
    return task


def _indices(matching: Matching, labels: list[Any]) -> np.ndarray:
    return np.array([matching.outputs[label] for label in labels])


def _tried_rows(examples: Examples) -> list[int]:
    """Equally many of each class, so that a rare class counts, in random order."""
    most = max(_TRIED // len(set(examples.labels)), _FEWEST_TRIED_OF_A_CLASS)
    rows = examples.some_of_each_class(most)
    return list(generator(examples.seed, "tried").permutation(rows).tolist())


def _predicted_of(examples: Examples, task: Task, images: list[torch.Tensor]) -> np.ndarray:
    return predictions(Examples(examples.network, images, name="the images", itemised=True), task)


def _refuse_other_scale(
    examples: Examples, task: Task, rows: list[int], classes: np.ndarray, predicted: np.ndarray
) -> None:
    classes, predicted = classes[:_RESCALED], predicted[:_RESCALED]
    right = classes == predicted
    if right.mean() > 1 - LEAST_GAIN:
        return
    better = better_normalisation(
        [examples[row] for row in rows[:_RESCALED]],
        examples.network.bundle.normalisation if examples.holds_pictures else None,
        classes,
        predicted,
        partial(_predicted_of, examples, task),
    )
    if better is None:
        return
    mean, deviation = (", ".join(f"{x:.4g}" for x in part) for part in better.normalisation)
    remedy = "Normalise the images as in training, in their transform or the model's preprocess."
    if examples.holds_pictures and examples.network.bundle.normalisation == PLAIN_PIXELS:
        stated = normalisation_remedy(better.normalisation)
        remedy = f"Give the normalisation of its training, such as {stated}."
    elif not examples.holds_pictures and is_above_chance(classes, predicted):
        remedy += (
            " If the tensors are right as they are, say so by stating the normalisation that they "
            f"have, which for pixels in [0, 1] is {normalisation_remedy(PLAIN_PIXELS)}."
        )
    raise ConceptLensError(
        f"The images' preprocessing does not fit the model. It is right on {right.mean():.0%} of "
        f"{len(right)} as they are, and on {better.accuracy:.0%} when pixels in [0, 1] are "
        f"normalised with mean {mean} and standard deviation {deviation}. {remedy}"
    )


def _refuse_other_order(
    matching: Matching, task: Task, classes: np.ndarray, predicted: np.ndarray
) -> None:
    by_name = matching.basis == "name"
    factor = _FACTOR_BY_NAME if by_name else _FACTOR_BY_POSITION
    moves = better_outputs(classes, predicted, factor=factor, among_own=by_name)
    better = np.array([moves.get(output, output) for output in classes.tolist()])
    # An order under which the model is still at chance is not one that would fit.
    if not moves or not is_above_chance(better, predicted):
        return
    names = real_names(task.names)
    label_of = {output: label for label, output in matching.outputs.items()}
    changes = [
        f"{label_of[old]!r} is output {new}" + (f" (“{names[new]}”)" if names else "")
        for old, new in moves.items()
    ]
    fitting = {moves.get(output, output): str(label) for output, label in label_of.items()}
    remedy = "Correct the labels, or name the outputs, in order, with class_names= (--class-names)."
    if task.count == len(fitting) <= _LONGEST_ADVICE:
        order = ",".join(fitting[output] for output in range(task.count))
        remedy = (
            f"Correct the labels, or name the outputs {order} with class_names= (--class-names)."
        )
    raise ConceptLensError(
        f"The labels do not fit the order of the model's classes. Read {matching.how}, they make "
        f"it right on {(classes == predicted).mean():.0%} of {len(classes):,} inputs. It is right "
        f"on {(better == predicted).mean():.0%} if {listed(changes)}. {remedy} If the labels are "
        "right, and these inputs were chosen to mislead the model, add ordinary ones."
    )


def _at_chance(
    examples: Examples, matching: Matching, right: np.ndarray, assumes_pixels: bool
) -> ConceptLensError:
    remedy = "Check its weights and the labels"
    remedy += ", and preprocess the images as in training." if examples.kind == "image" else "."
    if assumes_pixels:
        remedy = (
            "The images reached it as pixels in [0, 1]. Check its weights, and state the "
            f"preprocessing of its training, if only as {normalisation_remedy(PLAIN_PIXELS)}."
        )
    if matching.basis != "name":
        remedy += " Name its outputs, in order, with class_names= (--class-names)."
    return ConceptLensError(
        f"The model is no better than chance on {examples.name}: it is right on {right.sum():,} "
        f"of {len(right):,}, with the labels read {matching.how}. So nothing shows that the labels "
        f"and the preprocessing fit it. {remedy}"
    )


def _classes(examples: Examples, task: Task, matching: Matching) -> Classes:
    """A class keeps a label that names it. Otherwise it takes the model's name, if it has one."""
    names = real_names(task.names)
    called = {}
    for label, output in matching.outputs.items():
        is_name = matching.how == "by name" and (isinstance(label, str) or bool(task.labels))
        is_renamed = names is not None and not is_name and names.count(names[output]) == 1
        called[label] = names[output] if names and is_renamed else label
    if names is None and any(str(label) != str(k) for label, k in matching.outputs.items()):
        label_of = {output: str(label) for label, output in matching.outputs.items()}
        given = tuple(label_of.get(output, f"output {output}") for output in range(task.count))
        task = replace(task, bundle=replace(task.bundle, class_names=given))
    labels = [called[label] for label in examples.labels]
    return Classes(examples, task, _indices(matching, examples.labels), labels)
