"""``check``: does a model rely on a concept that it must not use?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.result import Audit
from conceptlens.auditing.reuse import Reused
from conceptlens.auditing.trial import Hosts
from conceptlens.auditing.verdicts import THRESHOLD, Check
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.readers.bundle import Model

_HOSTS, _SHOWN, _LEAST_SKILL = 128, 4, 0.1


@with_notes
def check(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike | str | None = None,
    *,
    audit: Audit,
    forbid: str | int | Sequence[str | int],
    threshold: float = THRESHOLD,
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
    data = Labelled(
        model,
        inputs,
        labels,
        tokenizer=tokenizer,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )
    findings, seen = Reused(data, audit).named(forbid), data.run()
    trials, shown = [], []
    for each in findings:
        hosts = Hosts.of(data, seen, each.target, _HOSTS)
        is_own, is_chosen = data.classes == each.target, seen.predicted == each.target
        own = data.hosts(is_own, _HOSTS, "own hosts")
        edited = data.run(each.edit(data.take(own))[0])
        losses = seen[own].log_odds(each.target) - edited.log_odds(each.target)
        trials.append(trial := replace(hosts.tried(each.edit), losses=losses))
        recall, false = is_chosen[is_own].mean(), is_chosen[~is_own].mean()
        # A model with no weights, or the wrong preprocessing, relies on nothing.
        if trial.reliance <= threshold and recall - false < _LEAST_SKILL:
            raise ConceptLensError(
                f"The model cannot tell the class {each.label!r} from the others: it predicts it "
                f"for {recall:.0%} of that class's inputs, and for {false:.0%} of the rest. Check "
                "its weights and preprocessing."
            )
        some = hosts.inputs[:: -(-len(hosts.inputs) // _SHOWN)]
        shown.append(data.previews(each.edit(some)[0]))
        if abs(trial.reliance - threshold) < 2 * trial.standard_error:
            note_doubt(
                f"The reliance on {each.concept} is within two standard errors of the threshold."
            )
    return Check(
        concepts=tuple(each.title for each in findings),
        labels=tuple(each.label for each in findings),
        reliance=np.array([each.reliance for each in trials]),
        standard_errors=np.array([each.standard_error for each in trials]),
        flips=np.array([each.flips(each.edited) for each in trials]),
        control=np.array([each.flips(each.control) for each in trials]),
        edited=tuple(shown),
        threshold=float(threshold),
        model=data.network.bundle.name,
        seed=seed,
    )
