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
from conceptlens.core.notes import note, with_notes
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

    It reads only the model's outputs. A direction that a repair removed would show no reliance
    even while the concept still reached the output another way. An edit that hides part of an
    input moves any model towards its decision boundary, so what the edit takes from the class's own
    inputs is subtracted from what it gives to the others.

    Args:
        inputs, labels: as in ``audit``. They need not be the audited ones.
        forbid: concepts of the audit.
        threshold: the largest share of a class's lead in log-odds that a concept may give.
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
                f"The model cannot tell the class {each.label!r}: it gives it to {recall:.0%} of "
                f"its inputs, and {false:.0%} of the others. Check its weights and preprocessing."
            )
        some = hosts.inputs[:: -(-len(hosts.inputs) // _SHOWN)]
        shown.append(data.previews(each.edit(some)[0]))
        if abs(trial.reliance - threshold) < 2 * trial.standard_error:
            note(f"The reliance on {each.concept} is within two standard errors of the threshold.")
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
