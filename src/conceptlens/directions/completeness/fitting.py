"""Training the decoders of many coalitions together."""

import numpy as np
import torch

from conceptlens.core.progress import Advance, track
from conceptlens.directions.completeness.decoder import HIDDEN, Decoders
from conceptlens.directions.completeness.problem import Problem
from conceptlens.network.training import train

STEPS = 400

_BATCH = 64
_RATE = 0.03
_CHECKS = 10
_VALUES_AT_ONCE = 2**23


def held_out_hits(
    problem: Problem,
    directions: np.ndarray,
    coalitions: np.ndarray,
    *,
    steps: int,
    seed: int,
    progress: bool,
) -> np.ndarray:
    """Fit a decoder for each boolean row of ``coalitions`` over the ``directions``.

    Returns which held-out predictions each gets right, ``(coalitions, held out, labels)``.
    """
    rows = problem.scoring.held_out
    batches = -(-len(problem.scoring.fitting) // _BATCH)
    epochs, hits = -(-steps // batches), []
    total = len(coalitions) * epochs * batches
    with problem.running(), track("Fitting decoders", total, enabled=progress) as advance:
        scores = problem.scores(directions)
        moments = problem.moments(scores)
        present = torch.tensor(coalitions).repeat(1, scores.shape[2] // len(directions))
        values = max(_BATCH * scores.shape[1], HIDDEN) * (len(moments.spread) + HIDDEN)
        together = max(1, min(problem.rows_at_once // _BATCH, _VALUES_AT_ONCE // values))
        for group in present.split(together):
            decoders = Decoders(group, moments, seed=seed)
            _fit(problem, decoders, scores, epochs=epochs, seed=seed, advance=advance)
            hits.append(
                problem.scoring.answers.hits(_outputs(problem, decoders, scores, rows), rows)
            )
    return torch.cat(hits).numpy()


def _fit(
    problem: Problem,
    decoders: Decoders,
    scores: torch.Tensor,
    *,
    epochs: int,
    seed: int,
    advance: Advance,
) -> None:
    """Leave each decoder as it was when it did best on the choosing examples."""
    scoring = problem.scoring
    answers, fitting, choosing = scoring.answers, scoring.fitting, scoring.choosing
    weights = list(decoders.parameters())
    kept = [weight.detach().clone() for weight in weights]
    best = torch.full((len(weights[0]),), -torch.inf, dtype=torch.float64)

    def loss(places: torch.Tensor) -> torch.Tensor:
        rows = fitting[places]
        advance(len(best))
        # A sum, so that each decoder's gradient is what it would be alone.
        return answers.losses(problem.outputs(decoders(scores[rows]), rows), rows).sum()

    def keep_best(epoch: int) -> None:
        if epoch % -(-epochs // _CHECKS) and epoch != epochs:
            return
        outputs = _outputs(problem, decoders, scores, choosing)
        right = answers.hits(outputs, choosing).sum(dim=(1, 2))
        merit = right + 1 / (2 + answers.losses(outputs, choosing).double())  # Loss breaks ties.
        better = merit > best
        best[better] = merit[better]
        for copy, weight in zip(kept, weights, strict=True):
            copy[better] = weight.detach()[better]

    keep_best(0)
    train(
        loss,
        torch.optim.Adam(weights, _RATE, betas=(0.9, 0.99), fused=True),
        examples=len(fitting),
        epochs=epochs,
        batch_size=_BATCH,
        seed=seed,
        progress=False,
        description="Fitting decoders",
        anneal=True,
        after_epoch=keep_best,
    )
    for copy, weight in zip(kept, weights, strict=True):
        weight.detach().copy_(copy)


@torch.no_grad()
def _outputs(
    problem: Problem, decoders: Decoders, scores: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    batches = [problem.outputs(decoders(scores[each]), each) for each in rows.split(_BATCH)]
    return torch.cat(batches, dim=1)
