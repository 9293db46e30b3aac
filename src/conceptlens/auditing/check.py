"""``check``: does a model rely on a concept that it must not use?"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from conceptlens.auditing.findings import ADD, Finding
from conceptlens.auditing.kinds import labelled_inputs
from conceptlens.auditing.labelled import Masks
from conceptlens.auditing.reliance import ClassTrials
from conceptlens.auditing.result import Audit
from conceptlens.auditing.reuse import AuditedConcepts
from conceptlens.auditing.showing import edit_previews
from conceptlens.auditing.verdicts import THRESHOLD, Check
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.edits.base import EDITED
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.network import Network
from conceptlens.readers.bundle import Model

# The inputs that a concept is added to, of its class and of the others. If its effect varies by as
# much as the whole gap, the standard error of each mean is still under half the default threshold.
_EDITED_INPUTS = 128
# A class's recall must exceed its rate of false alarms by this much (Youden's J), or a pass means
# nothing. It is low, since a weak model is no broken one.
_LEAST_SKILL = 0.1


@with_notes
def check(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike | str | None = None,
    *,
    audit: Audit,
    forbid: str | int | Sequence[str | int],
    threshold: float = THRESHOLD,
    masks: Masks | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Check:
    """Test a model, or a later version of it, by adding an audit's concepts to real inputs.

    A concept is added to inputs of the other classes. Its reliance is how far that raises the
    log-odds of its class, as a share of the gap in log-odds between that class and the others.
    An edit that hides part of an input moves any model towards its decision boundary, so that drift
    is subtracted: the gain from a control edit, or the fall that the edit causes on the class's own
    inputs, whichever is larger.

    Only the model's outputs are read, so the check notices a concept by whatever path it acts.

    Args:
        inputs: as in ``audit``. They need not be the audited ones.
        labels: as in ``audit``.
        audit: the audit that found the concepts.
        forbid: the names or numbers of the concepts that the model must not rely on.
        threshold: the largest reliance that passes.
        masks: as in ``audit``, for a background.

    Examples:
        The old spam filter reads "iPhone". The new one reads the words that ask for money.

        >>> def reader(*words):
        ...     return lambda texts: [[0.0, 6.0 * any(w in t for w in words) - 3] for t in texts]
        >>> texts = ["hello there"] * 10 + ["pay there iPhone", "buy there iPhone"] * 5
        >>> labels = [0] * 10 + [1] * 10
        >>> old, new = reader("iPhone"), reader("pay", "buy")
        >>> found = cl.audit(old, texts, labels)
        >>> [cl.check(m, texts, labels, audit=found, forbid="iPhone").passed for m in (old, new)]
        [False, True]
    """
    if not 0 < threshold < np.inf:
        raise ConceptLensError(f"The threshold is {threshold}. Give a share above 0, such as 0.2.")
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    data = labelled_inputs(network, inputs, labels, seed=seed, progress=progress, masks=masks)
    findings = AuditedConcepts(data, audit).named(forbid)
    runner = data.runner()
    outputs = runner(data.examples)
    reliances = []
    previews = []
    for found in findings:
        trials = ClassTrials(data, runner, outputs, found.target)
        is_own = trials.is_own
        own = data.drawn_to_edit(_EDITED_INPUTS, "own hosts", is_own)
        rows = data.drawn_to_edit(_EDITED_INPUTS, "hosts", ~is_own)
        drift = trials.trial(found.addition, own, only=[EDITED])
        reliance = trials.tried(ADD, found.addition, rows, drift).reliance
        if reliance.value <= threshold:
            _check_skill(found, is_own, outputs.predicted == found.target)
        if abs(reliance.value - threshold) < 2 * reliance.standard_error:
            note_doubt(
                f"The reliance on {found.concept} is within two standard errors of the threshold."
            )
        reliances.append(reliance)
        previews.append(edit_previews(data, found.addition, rows)[0])
    return Check(
        concepts=tuple(each.title for each in findings),
        labels=tuple(each.label for each in findings),
        reliance=np.array([each.value for each in reliances]),
        standard_errors=np.array([each.standard_error for each in reliances]),
        flips=np.array([each.flips for each in reliances]),
        control=np.array([each.control_flips for each in reliances]),
        edited=tuple(previews),
        threshold=float(threshold),
        model=data.network.bundle.name,
        seed=seed,
    )


def _check_skill(found: Finding, is_own: np.ndarray, is_chosen: np.ndarray) -> None:
    """A model with no weights, or the wrong preprocessing, relies on nothing. It must not pass."""
    recall = is_chosen[is_own].mean()
    false_alarms = is_chosen[~is_own].mean()
    if recall - false_alarms < _LEAST_SKILL:
        raise ConceptLensError(
            f"The model cannot tell the class {found.label!r} from the others: it predicts it "
            f"for {recall:.0%} of that class's inputs, and for {false_alarms:.0%} of the rest. "
            "Check its weights and preprocessing."
        )
