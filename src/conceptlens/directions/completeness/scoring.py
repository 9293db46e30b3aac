"""The held-out examples, and equation 1 on them."""

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import generator
from conceptlens.directions.completeness.answers import Answers

_LEAST_EXAMPLES = 16
_CHOOSING_SHARE = 0.2
_FOLDS = 30


class Scoring:
    """η = (accuracy through the concepts − chance) / (the model's accuracy − chance).

    Chance is the accuracy of always giving the commonest answer, so no concepts score exactly 0.

    Args:
        outputs: the model's, for every example. Without them, the model's accuracy counts as 1.

    Attributes:
        fitting, choosing, held_out: the examples that train decoders, that choose when to stop,
            and that are scored. Each has the classes in the proportions of the whole.
    """

    def __init__(
        self, answers: Answers, outputs: torch.Tensor | None, *, held_out: float, seed: int
    ) -> None:
        self.answers = answers
        everyone = torch.arange(len(answers.targets))
        rest, self.held_out = _divide(answers, everyone, held_out, seed)
        self.fitting, self.choosing = _divide(answers, rest, _CHOOSING_SHARE, seed)
        guessed = (answers.targets == answers.targets.mode(dim=0).values).double()
        right = (
            torch.ones_like(guessed)
            if outputs is None
            else answers.hits(outputs, everyone).double()
        )
        _check_above_chance(right, guessed, self.held_out)
        self._guessed, self._right = guessed[self.held_out].numpy(), right[self.held_out].numpy()
        self.chance, self.model_accuracy = float(self._guessed.mean()), float(self._right.mean())

    def by_class(self, hits: np.ndarray) -> np.ndarray:
        """Each class's part of η, ``(decoders, classes)``, from ``(decoders, held out, labels)``.

        Chance is shared among classes by their size, so the parts add up to η.
        """
        if hits.shape[2] > 1:
            gains = (hits.mean(axis=1) - self._guessed.mean(axis=0)) / hits.shape[2]
        else:
            targets = self.answers.targets[self.held_out].numpy()
            members = targets == np.arange(len(self.answers.classes))
            gains = (hits[..., 0] - self.chance) @ members / len(members)
        return np.asarray(gains / (self.model_accuracy - self.chance))

    def scores(self, hits: np.ndarray) -> np.ndarray:
        """η for each decoder."""
        return np.asarray(
            (hits.mean(axis=(1, 2)) - self.chance) / (self.model_accuracy - self.chance)
        )

    def by_fold(self, hits: np.ndarray) -> np.ndarray:
        """``(decoders, folds)``: to first order, η on each of some parts of the held-out set."""
        scores, folds = self.scores(hits), min(_FOLDS, hits.shape[1])

        def excess(right: np.ndarray) -> np.ndarray:
            means = [right[:, fold::folds].mean(axis=(1, 2)) for fold in range(folds)]
            return np.asarray(np.stack(means, axis=1) - right.mean(axis=(1, 2))[:, None])

        moves = excess(hits) - scores[:, None] * excess(self._right[None])
        return np.asarray(scores[:, None] + moves / (self.model_accuracy - self.chance))

    def error(self, hits: np.ndarray) -> float:
        """The standard error of one decoder's η over held-out examples, by the delta method."""
        score, gap = self.scores(hits[None])[0], self.model_accuracy - self.chance
        # The guess's accuracy is fixed by the classes' proportions, so it adds no noise.
        residuals = (hits - score * self._right).mean(axis=1)
        return float(residuals.std(ddof=1) / np.sqrt(len(residuals)) / gap)


def check_division(examples: int, held_out: float) -> None:
    """Refuse a set that cannot be divided, before the model runs."""
    if not isinstance(held_out, float) or not 0.1 <= held_out <= 0.7:
        raise ConceptLensError(f"held_out is {held_out!r}. Give a share from 0.1 to 0.7.")
    if examples < _LEAST_EXAMPLES:
        raise ConceptLensError(
            f"There are {examples} inputs, too few to fit a decoder on some and score it on "
            f"others. Give at least {_LEAST_EXAMPLES}, and hundreds if you can."
        )


def _divide(
    answers: Answers, rows: torch.Tensor, share: float, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Take evenly spaced examples from a shuffled list that is sorted by answer."""
    shuffled = generator(seed, "held out", len(rows)).permutation(rows.numpy())
    ordered = torch.from_numpy(shuffled[np.lexsort(answers.targets[shuffled].numpy().T)])
    count = max(2, round(share * len(rows)))
    taken = torch.zeros(len(rows), dtype=torch.bool)
    taken[((torch.arange(count) + 0.5) * len(rows) / count).long()] = True
    return ordered[~taken], ordered[taken]


def _check_above_chance(right: torch.Tensor, guessed: torch.Tensor, held_out: torch.Tensor) -> None:
    if guessed.all():
        raise ConceptLensError(
            "Every input has the same label, or without labels the same prediction, so nothing "
            "can do better than chance. Give inputs of at least two classes."
        )
    gains = (right - guessed).mean(dim=1)
    noise = right.mean(dim=1).std() / len(gains) ** 0.5
    if gains.mean() <= 2 * noise or gains[held_out].mean() <= 1e-9:
        raise ConceptLensError(
            f"The model is no better than chance, as far as these inputs show: its accuracy is "
            f"{right.mean():.1%}, and always giving the commonest answer scores "
            f"{guessed.mean():.1%}. Check that the labels follow the model's classes, give more "
            "inputs of the rarer classes, or give labels=None to explain its own predictions."
        )
