"""Tasks: what a model's outputs mean. Each has a file of its own, and a line in ``TASKS``."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output, custom_scores, output_matrix, precision_of
from conceptlens.network.tasks.base import Score, Scorer, Task, check_score
from conceptlens.network.tasks.classes import Target
from conceptlens.network.tasks.next_token import NextToken, last_logits
from conceptlens.network.tasks.placed import AnswerSpan, MaskedToken, TokenLabels, first_place
from conceptlens.network.tasks.replies import Replies
from conceptlens.network.tasks.sigmoids import Sigmoids
from conceptlens.network.tasks.softmax import Softmax
from conceptlens.network.tasks.values import Margins, Similarity, Values
from conceptlens.network.tokens import NO_PROMPT, Prompt
from conceptlens.readers.replies import are_replies

__all__ = [
    "Score",
    "Scorer",
    "Target",
    "Task",
    "check_score",
    "choose_scorer",
    "classifier_task",
    "task_of",
]

# By the name in ``Network.outputs``: the task, and how it finds its numbers in an output.
TASKS: dict[str, tuple[Callable[..., Task], Callable[[Output, int], torch.Tensor]]] = {
    "logits": (Softmax, output_matrix),
    "probabilities": (partial(Softmax, gives_probabilities=True), output_matrix),
    "multi_label_logits": (Sigmoids, output_matrix),
    "multi_label_probabilities": (partial(Sigmoids, gives_probabilities=True), output_matrix),
    "values": (Values, output_matrix),
    "margins": (Margins, output_matrix),
    "next_token": (NextToken, last_logits),
    "answer_span": (AnswerSpan, first_place),
    "token_labels": (TokenLabels, first_place),
    "masked_token": (MaskedToken, first_place),
    "similarity": (Similarity, output_matrix),
}
_ENDINGS = {
    "sigmoid": "multi_label_probabilities",
    "softmax": "probabilities",
    "log_softmax": "logits",
}
# Probabilities sum to 1 within these: a judgement, well above the rounding of such a sum.
_LEAST_SUM_TOLERANCE = 1e-5
_EPSILONS_IN_A_SUM = 8
_ROUNDED_DECIMALS = (2, 3, 4, 5)  # Finer rounding is of the order of that tolerance.
_FLOAT32_ERROR = 2e-7  # Relative, for a decimal that is stored in float32, whose epsilon is 1.2e-7.
_SLACK = 1e-6  # So that a sum that is off by exactly the most that rounding allows still passes.
# However many the classes, a sum that is further from 1 than this is not put down to rounding.
_MOST_LOST_TO_ROUNDING = 0.05


def task_of(
    network: Network, output: Output, rows: int, *, classifies: bool = False, beside: Output = None
) -> Task:
    """The task that the model declares, or else the one that a first ``output`` suggests.

    Args:
        classifies: whether the caller needs classes, so that a lone output stands for two.
        beside: the output for as many other rows, since one row may sum to 1 by chance.
    """
    if are_replies(output) and network.estimator is None:
        precision = torch.finfo(torch.float32).eps
        return Replies(
            bundle=network.bundle, width=1, precision=precision, gives_probabilities=True
        )
    kind, read = TASKS.get(network.outputs or "", (None, output_matrix))
    read = read if network.estimator is None else network.estimator.matrix
    values = read(output, rows).detach()
    facts = {
        "bundle": network.bundle,
        "width": values.shape[1],
        "precision": precision_of(values),
        "labels": () if network.estimator is None else network.estimator.labels,
        "read": read,
    }
    if kind is not None:
        return kind(**facts)
    if beside is not None:
        values = torch.cat([values, read(beside, rows)])
    name, is_inferred = _inferred(network, values)
    if values.shape[1] == 1 and not classifies:
        kind = partial(Values, gives_probabilities=name == "probabilities")
    return (kind or TASKS[name][0])(**facts, is_inferred=is_inferred)


def classifier_task(
    network: Network, outputs: torch.Tensor, *, multi_label: bool | None = None
) -> Task:
    """The task for a method that needs classes, from the ``output_matrix`` of a whole set.

    Args:
        multi_label: whether each output is a yes or no of its own, if the labels or the user say.
    """
    task = task_of(network, outputs, len(outputs), classifies=True)
    independent = task.width > 1 and (task.independent if multi_label is None else multi_label)
    if not (task.has_classes or independent):
        raise ConceptLensError(
            "The model's outputs are regressed values, and this method needs classes. If it is a "
            "classifier, say what its outputs are with outputs= (--outputs)."
        )
    if task.is_inferred and (independent or task.width == 1) and len(outputs) > 1:
        # Sigmoids that were not seen, such as one column of a softmax, show over a whole set.
        if ((outputs >= 0) & (outputs <= 1)).all():
            task = replace(task, gives_probabilities=True)
    elif independent != task.independent:
        task = replace(task, gives_probabilities=task.gives_probabilities and independent)
    return (Sigmoids if independent else Softmax)(**vars(task))


def choose_scorer(
    network: Network,
    output: Output,
    rows: int,
    *,
    target: Target | None,
    score: Score,
    prompt: Prompt = NO_PROMPT,
    beside: Output = None,
) -> Scorer:
    """Fit a scorer to a first batch's ``output``. ``prompt`` is that of a lone text."""
    check_score(score)
    if callable(score):
        read = partial(custom_scores, score)
        precision = precision_of(read(output, rows))
        task: Task = Values(bundle=network.bundle, width=1, precision=precision, read=read)
        return Scorer(task, "custom")
    task = task_of(network, output, rows, beside=beside)
    if task.count == 1 and network.outputs is None and not isinstance(task, Replies):
        # Asking for a class or for a probability says that the lone output is a classifier's.
        names = network.bundle.class_names or ()
        output_names = names if len(names) == 1 else ()
        is_class = target not in (None, 0, "0", *output_names)
        is_class = is_class or (len(names) == 2 and target is not None)
        if is_class or score.endswith("probability"):
            task = task_of(network, output, rows, classifies=True, beside=beside)
            if target in (0, "0") and not is_class:
                raise ConceptLensError(
                    "The model has one output, so the target 0 could be that output or class 0. "
                    "For class 1 give target=1. For class 0 also set ModelBundle(outputs=) or "
                    "--outputs to logits or probabilities."
                )
            target = target if is_class else 1
    return task.scorer(output, rows, target=target, score=score, prompt=prompt)


def _decimal_rounding(values: torch.Tensor) -> float:
    """How far a row's sum may be off if a service has rounded its numbers to a few decimals."""
    for decimals in _ROUNDED_DECIMALS:
        scaled = values.cpu().double() * 10**decimals
        if torch.allclose(scaled, scaled.round(), rtol=_FLOAT32_ERROR, atol=0):
            worst = values.shape[1] / 2 * 10.0**-decimals
            return min(worst + _SLACK, _MOST_LOST_TO_ROUNDING)
    return 0


def _inferred(network: Network, values: torch.Tensor) -> tuple[str, bool]:
    """The likeliest entry of ``TASKS``, and whether only the numbers speak for it."""
    in_range = bool(((values >= 0) & (values <= 1)).all())
    if values.shape[1] == 1:
        if network.ending == "sigmoid":
            return "probabilities", False
        # A module's sigmoid would have been seen, unless TorchScript hides it.
        is_seen = network.module is not None and not hasattr(network.module, "graph")
        if in_range and not is_seen:
            return "probabilities", True
        return "logits", True
    if network.ending:
        return _ENDINGS[network.ending], False
    tolerance = max(
        _LEAST_SUM_TOLERANCE, _EPSILONS_IN_A_SUM * precision_of(values), _decimal_rounding(values)
    )
    if in_range and ((values.sum(dim=1) - 1).abs() < tolerance).all():
        return "probabilities", True
    if network.estimator is not None:
        return "values", False
    return "logits", True
