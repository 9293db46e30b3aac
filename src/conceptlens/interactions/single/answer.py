"""What each part of a language model's answer owes to each player."""

from typing import Any

import numpy as np
from scipy.special import log_expit

from conceptlens.core.notes import note_doubt
from conceptlens.games.attribution.dividends import Interactions
from conceptlens.games.transform import every_coalition, mobius
from conceptlens.inputs.masking.words import Words
from conceptlens.interactions.game.model_game import ModelGame
from conceptlens.interactions.single.explanation import AnswerParts
from conceptlens.network.tasks.next_token import NextToken

# A judgement: sampling from the model would give such a token once in a thousand tries.
_UNLIKELY = 1e-3
# Each word gets a table of all masks. This is as many players as the default budget makes exact.
_MOST_PAIRED_PLAYERS = 12
# A line through fewer masks than this for each player would mostly fit noise. A rule of thumb.
_FEWEST_MASKS_FOR_A_SLOPE = 2


def answer_parts(game: ModelGame, scored: int) -> AnswerParts | None:
    """None unless the target has several words, and no mask's score came from a cache."""
    task = game.scorer.task
    n = len(game.masker.players)
    if not isinstance(task, NextToken) or not task.tokens or len(game.steps) < scored:
        return None
    words, owners = _words(task)
    masks = np.array([np.frombuffer(key, dtype=bool) for key in game.steps])
    is_exact = n <= _MOST_PAIRED_PLAYERS and len(masks) == 1 << n
    if is_exact:
        masks = every_coalition(n)
    if len(words) < 2 or (not is_exact and len(masks) <= _FEWEST_MASKS_FOR_A_SLOPE * n):
        return None
    steps = log_expit([game.steps[mask.tobytes()] for mask in masks])
    values = steps @ (owners[:, None] == np.arange(len(words)))
    whole = values[masks.all(axis=1)][0]
    ends: dict[str, Any] = {
        "words": words,
        "log_probabilities": whole,
        "with_none": values[~masks.any(axis=1)][0],
    }
    if not is_exact:
        slopes = np.linalg.lstsq(masks - masks.mean(axis=0), values - values.mean(axis=0))[0]
        return AnswerParts(**ends, effects=slopes.T)
    games = [Interactions(dividends=mobius(each), players=game.masker.players) for each in values.T]
    effects = np.array([each.shapley() for each in games])
    pairs = np.array([each._pair_matrix() for each in games], dtype=np.float32)
    return AnswerParts(**ends, effects=effects, pairs=pairs)


def note_unlikely(game: ModelGame) -> None:
    """Say so if the model would hardly write the target, whose score then means little."""
    task = game.scorer.task
    if not isinstance(task, NextToken) or game.scorer.target is None:
        return
    if task.tokens:
        whole = np.ones(len(game.masker.players), dtype=bool)
        chances = np.exp(log_expit(game.steps[whole.tobytes()]))
        token = task.tokens[chances.argmin()]
        chance = chances.min()
    else:
        token = game.scorer.target
        chance = dict(game.leading)[game.scorer.label(token)]
    tokenizer = task.bundle.tokenizer
    if chance < _UNLIKELY and tokenizer is not None:
        note_doubt(
            f"The model finds this answer very unlikely: it gives “{tokenizer.decode([token])}” a "
            f"probability of {chance:.1g}. So this explains an answer that it would not give. "
            "Leave the target out to explain the model's own answer, or check the target's "
            "spelling and whether it needs a leading space."
        )


def _words(task: NextToken) -> tuple[tuple[str, ...], np.ndarray]:
    """The answer cut where a token starts a word, and the word of each token."""
    assert task.bundle.tokenizer is not None
    decode = task.bundle.tokenizer.decode
    tokens = task.tokens
    text = decode(tokens)
    # A token may end inside a character, which then decodes as U+FFFD.
    starts = [len(decode(tokens[:k]).rstrip("\ufffd")) for k in range(len(tokens))]
    word_ends = {end for _, end in Words()._spans(text)}
    cuts = sorted({0, *word_ends.intersection(starts)} - {len(text)}) or [0]
    words = tuple(text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True))
    return words, np.searchsorted(cuts, starts, side="right") - 1
