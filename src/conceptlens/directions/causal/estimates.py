"""The effect of each value of a concept: under an edit, or as it is observed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.moments import RunningMoments
from conceptlens.directions.causal.result import CausalEffect
from conceptlens.edits.base import Edit
from conceptlens.edits.kinds.generated import ConceptVAE, Generate
from conceptlens.edits.kinds.pairs import GivenPairs
from conceptlens.edits.trial import Watch, against_the_rest, mean_contrasts, paired_trial
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds import preview
from conceptlens.inputs.runner import Runner
from conceptlens.network.batches import Batch, leaves, length, pick, split
from conceptlens.network.oracle import check_batches
from conceptlens.network.tasks import Score, Scorer, Target, choose_scorer, task_of

# Each value costs a pass over the inputs. A column with more is most likely a continuous measure.
MOST_VALUES = 50
# The inputs that a report shows under each value: one row of thumbnails.
_PREVIEWS = 4
# The inputs that show what the outputs mean, and vote for a language model's default target.
_FIRST_INPUTS = 8


@dataclass(frozen=True)
class Estimate:
    """Effects and their standard errors, ``(V, K)``, with previews by the value's name."""

    effects: np.ndarray
    standard_errors: np.ndarray
    previews: dict[str, tuple[bytes | str, ...]]


def scorer_for(examples: Examples, target: Target | None, score: Score) -> Scorer:
    """For the target or, if none is given, for every class."""
    network = examples.network
    few = slice(0, min(len(examples), network.given_batch_size or _FIRST_INPUTS))
    _, first = network.unpadded(examples.batches(few)[0])[0]
    check_batches(network, first, score if callable(score) else None)
    with network.running():
        output = network(first)
    rows = length(first)
    if callable(score):
        return choose_scorer(network, output, rows, target=None, score=score)
    # The probability is only a default here, so it says nothing of a lone output.
    scorer = task_of(network, output, rows).scorer(output, rows, target=target, score=score)
    has_classes = scorer.target is not None and network.outputs != "next_token"
    return replace(scorer, every_class=target is None and has_classes)


def result_of(runner: Runner, estimates: dict[str, Estimate], **fields: Any) -> CausalEffect:
    """From the estimates by method. ``fields`` name the concept and its values."""
    scorer = runner.scorer
    targets = tuple(range(scorer.task.count)) if scorer.every_class else (scorer.target,)
    return CausalEffect(
        methods=tuple(estimates),
        targets=targets,
        target_names=tuple(replace(scorer, target=each).target_name for each in targets),
        effects=np.array([each.effects for each in estimates.values()]),
        standard_errors=np.array([each.standard_errors for each in estimates.values()]),
        inputs=len(runner.examples),
        model=runner.network.bundle.name,
        score=scorer.name,
        seed=runner.examples.seed,
        previews={method: each.previews for method, each in estimates.items() if each.previews},
        **fields,
    )


def intervened(runner: Runner, edit: Edit, values: Sequence[Any]) -> Estimate:
    """Under the user's own edit, which is refused if it changes nothing."""
    differs = False

    def watch(versions: Sequence[Batch]) -> None:
        nonlocal differs
        differs = differs or not all(_same(versions[0], other) for other in versions[1:])

    estimate = _under(runner, edit, "Intervening", watch=watch)
    if not differs:
        raise ConceptLensError(
            "intervene returned the same inputs for every value, so nothing was tested. "
            f"Make it set the concept to its second argument, one of {list(values)!r}."
        )
    return estimate


def paired(runner: Runner, with_it: Examples, names: Sequence[str]) -> Estimate:
    """Within the user's own pairs, of which the runner has those without the concept."""
    trial = paired_trial(runner, GivenPairs(with_it), runner.examples)
    moments = RunningMoments()
    moments.add(trial.contrasts())
    shown = range(min(_PREVIEWS, len(with_it)))
    sides = zip(names, (runner.examples, with_it), strict=True)
    previews = {name: tuple(map(side.preview, shown)) for name, side in sides}
    return Estimate(moments.mean, moments.standard_error, previews)


def generated(
    runner: Runner, vae: ConceptVAE, names: Sequence[str], method: str, comparator: str
) -> Estimate:
    """Under a VAE's edit, by the method ``"dec"`` or ``"encdec"``."""
    rows = np.arange(len(vae.data))
    if method == "dec":
        edit = Generate(vae, names, rows, latents=vae.prior_draws())
    else:
        edit = Generate(vae, names, rows, keeps_originals=comparator == "original")
    return _under(runner, edit, "Evaluating generated inputs", read=lambda some: [vae.data[some]])


def observed(runner: Runner, codes: np.ndarray) -> Estimate:
    """The difference between the mean scores of inputs that happen to have each value."""
    groups = [RunningMoments() for _ in range(codes.max() + 1)]

    def work(rows: slice) -> None:
        scores = np.concatenate([runner(batch).scores for batch in runner.examples.batches(rows)])
        for code, group in enumerate(groups):
            group.add(scores[codes[rows] == code])

    runner.in_windows("Evaluating the inputs", work)
    weights = against_the_rest(len(groups))
    means = np.array([group.mean for group in groups])
    variances = np.array([group.standard_error**2 for group in groups])
    return Estimate(weights @ means, np.sqrt(weights**2 @ variances), previews={})


def _under(
    runner: Runner,
    edit: Edit,
    title: str,
    *,
    read: Callable[[slice], list[Batch]] | None = None,
    watch: Watch | None = None,
) -> Estimate:
    previews: dict[str, tuple[bytes | str, ...]] = {}

    def look(versions: Sequence[Batch]) -> None:
        if watch is not None:
            watch(versions)
        if not previews:
            for name, version in zip(edit.names, versions, strict=True):
                first = split(pick(version, slice(0, _PREVIEWS)))
                previews[name] = tuple(preview(runner.network, each) for each in first)

    moments = mean_contrasts(runner, edit, title, read=read, watch=look)
    return Estimate(moments.mean, moments.standard_error, previews)


def _same(first: Batch, second: Batch) -> bool:
    def equal(a: Any, b: Any) -> bool:
        if isinstance(a, pd.DataFrame):
            return a.equals(b)
        return bool(torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b)

    return all(map(equal, leaves(first), leaves(second)))
