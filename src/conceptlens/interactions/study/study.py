"""``study``: the whole analysis of Liu et al. in one call."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike
from conceptlens.core.notes import with_notes
from conceptlens.interactions.study.attack import PGD
from conceptlens.interactions.study.recorder import PAPER_ATTACK, Recorder
from conceptlens.interactions.study.result import FINAL, Study
from conceptlens.network.tasks import Score
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.models import as_bundle
from conceptlens.readers.weights import load_weights


@with_notes
def study(
    model: Any,
    inputs: Any,
    labels: Any,
    *,
    players: Any = None,
    baseline: Any = None,
    reference: Any = None,
    checkpoints: Mapping[Any, Any] | None = None,
    score: Score = "log_odds",
    noise: float = 0.02,
    draws: int = 5,
    attack: PGD | None = PAPER_ATTACK,
    cache: PathLike | None = None,
    client: Any = None,
    path: str = "auto",
    tokenizer: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Study:
    """How stable, consistent, early and robust a model's concepts are, by order.

    Every input is used, and scored for its true label. Each sample and checkpoint costs
    2 + ``draws`` games of 2ⁿ masks.

    Args:
        players, baseline, reference, score, path: as in ``explain``. For images the default players
            are twelve cells from the centre of an 8 × 8 grid, the same for all samples.
        checkpoints: earlier states by name, in order: models, or files of weights.
        noise: the deviation of Gaussian noise, in deviations of ``reference`` or, without one, in
            the input's units. 0 skips the noisy games.
        attack: the attack's settings, or None to skip it.
        cache: a folder that keeps each finished game, so that a run can be resumed.
        client: a ``distributed.Client``, or a scheduler's address, to play the games on.
    """
    if not isinstance(checkpoints, Mapping | None) or FINAL in (checkpoints or ()):
        raise ConceptLensError(
            f'Give checkpoints by name, as in {{"5": early}}. {FINAL!r} is the model itself.'
        )
    bundle = as_bundle(model, tokenizer=tokenizer)
    recorder = Recorder(
        inputs,
        labels,
        players=players,
        baseline=baseline,
        reference=reference,
        score=score,
        noise=noise,
        draws=draws,
        attack=attack,
        cache=cache,
        client=client,
        path=path,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )
    earlier = {
        str(name): partial(_loaded, bundle, state) for name, state in (checkpoints or {}).items()
    }
    recorder._record_all({**earlier, FINAL: lambda: bundle})
    return recorder.result()


def _loaded(final: ModelBundle, state: Any) -> ModelBundle:
    """A checkpoint, with the final model's preprocessing and class names."""
    if not isinstance(state, str | os.PathLike | Mapping):
        return state if isinstance(state, ModelBundle) else replace(final, model=state)
    if not isinstance(final.model, torch.nn.Module):
        raise ConceptLensError(
            "Weights fit only a PyTorch module. Give each checkpoint as a model."
        )
    module = copy.deepcopy(final.model)
    if not isinstance(state, Mapping):
        load_weights(module, state)
        return replace(final, model=module)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ConceptLensError(f"A checkpoint does not fit the model: {error}") from error
    return replace(final, model=module)
