"""Explanations of images, and of texts under a mask token, beside a plain loop over the masks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import conceptlens as cl
from benchmarks import loops, models

_BUDGET = 4096
_GAMES_FOR_A_SAMPLE = 7


@dataclass(frozen=True)
class Case:
    """``players`` are cells of an 8 × 8 grid, words, or with ``superpixels`` those.

    Several ``games`` go to ``explain_many``, or to ``study`` if they are ``studied``.
    """

    model: str
    players: int = 12
    superpixels: bool = False
    games: int = 1
    studied: bool = False
    device: str = "cpu"

    @property
    def masks(self) -> int:
        return self.games * (2**self.players if self.players <= 15 else _BUDGET)

    @property
    def looped(self) -> np.ndarray:
        """The masks that the loop runs, as booleans. Its time is extrapolated from them."""
        rng = np.random.default_rng(0)
        if self.players > 15:
            return rng.random((_BUDGET, self.players)) < 0.5
        is_slow = self.device == "cpu" and self.model not in ("resnet20", "distilbert")
        numbers = rng.permutation(2**self.players)[: 256 if is_slow else None]
        return numbers[:, None] >> np.arange(self.players) & 1 == 1


def ours(case: Case) -> Callable[[], np.ndarray | None]:
    """On a GPU the second call is timed, since the first also starts its libraries."""
    bundle, inputs, players = _problem(case)
    options = {"players": players, "baseline": None if bundle.tokenizer else 0.0, "progress": False}
    asked = {"target": loops.TARGET, "method": "exact" if case.players <= 15 else "sampled"}
    explain, explain_many, study = cl.explain, cl.explain_many, cl.study

    def work() -> np.ndarray | None:
        if case.studied:
            samples = inputs[: case.games // _GAMES_FOR_A_SAMPLE]
            study(bundle, samples, np.arange(len(samples)) % 2, **options)
            return None
        if case.games > 1:
            found = explain_many(bundle, inputs, **options, **asked)[0]
        else:
            found = explain(bundle, inputs[0], **options, **asked)
        if found.interactions is None:
            return None
        return found.interactions.values[case.looped @ (1 << np.arange(case.players))]

    if case.device != "cpu":
        work()
    return work


def plain_loop(case: Case) -> Callable[[], np.ndarray]:
    bundle, (x, *_), players = _problem(case)
    if isinstance(x, str):
        x = bundle.tokenizer(x, return_tensors="pt").input_ids[0]
        owners = torch.tensor([-2, *range(case.players), -2])
    else:
        owners = torch.from_numpy(players._divide(x.numpy(), 0, seed=0).owners)
    x, owners = x.to(case.device), owners.to(case.device)
    # The last two columns are for what always stays, and what is always masked.
    flags = np.hstack([case.looped, np.tile([True, False], (len(case.looped), 1))])
    masks = torch.from_numpy(flags).to(case.device)

    @torch.inference_mode()
    def score(masks: torch.Tensor) -> torch.Tensor:
        if bundle.tokenizer is None:
            return loops.log_odds(bundle.model(x * masks[:, owners]))
        tokens = x.where(masks[:, owners], bundle.tokenizer.mask_token_id)
        return loops.log_odds(bundle.model(tokens).logits)

    size = loops.best_size(score, masks)
    return lambda: loops.in_batches(score, masks, size).cpu().numpy()


def _problem(case: Case) -> tuple[cl.ModelBundle, torch.Tensor | list[str], object]:
    bundle = models.load(case.model, case.device)
    if bundle.tokenizer is not None:
        return bundle, [models.text(case.model, case.players)], None
    players = cl.Superpixels(case.players) if case.superpixels else models.cells(case.players)
    return bundle, models.images(bundle, case.games), players
