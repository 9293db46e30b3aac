"""``players="auto"``: a long text by its sentences, and its strongest sentences by their words."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from conceptlens.core.notes import Assumption, annotated, note_assumption
from conceptlens.inputs.masking.words import Sentences
from conceptlens.inputs.views import TextView
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.options import Options
from conceptlens.network.network import Network
from conceptlens.network.tasks import Target

# A judgement: past this, the model's score is spread over more words than a short list can name.
_MOST_WORDS_OF_A_SHORT_TEXT = 40
# With fewer, "which sentence?" says too little to be worth asking.
_FEWEST_SENTENCES = 3
# About one ordinary sentence, or two short ones.
_MOST_WORDS_IN_A_CLOSER_LOOK = 20
# A judgement: about a tenth of the default budget, so that the second look adds little time.
_CLOSER_LOOK_BUDGET = 384
# These scores are read at one position of the text, which deleting a sentence would move.
_POSITIONAL_OUTPUTS = ("token_labels", "masked_token")


def is_auto(players: object) -> bool:
    """Whether the inputs' length is to choose the players."""
    return isinstance(players, str) and players == "auto"


def players_by_length(network: Network, inputs: Iterable[object]) -> Sentences | None:
    """Sentences if all ``inputs`` are long texts, and otherwise None, for their default players."""
    if network.outputs in _POSITIONAL_OUTPUTS or not all(map(_is_long_text, inputs)):
        return None
    note_assumption(
        "The text is long, so its sentences are the players. "
        'For words, give players="words" (--players words).'
    )
    return Sentences()


def with_closer_look(
    whole: Explanation, options: Options, explain: Callable[[str, Options], Explanation]
) -> Explanation:
    """Add to an explanation by sentences one by the words of its strongest sentences."""
    assert isinstance(whole.view, TextView)
    sentences = [whole.view.text[start:end] for start, end in whole.view.spans]
    chosen = _strongest(sentences, whole.shapley())
    by_words = replace(
        options,
        players=None,
        target=_target_of(whole) if options.target is None else options.target,
        method="auto",
        budget=options.budget or _CLOSER_LOOK_BUDGET,
    )
    look = explain(" ".join(sentences[k] for k in chosen), by_words)
    numbers = ", ".join(str(k + 1) for k in chosen)
    scope = (
        f"These are the words of the strongest sentences ({numbers}), without the rest of the text."
    )
    return replace(whole, closer_look=annotated(look, [Assumption(scope)]))


def _is_long_text(x: object) -> bool:
    if not isinstance(x, str) or len(x.split()) <= _MOST_WORDS_OF_A_SHORT_TEXT:
        return False
    return len(Sentences()._spans(x)) >= _FEWEST_SENTENCES


def _strongest(sentences: list[str], effects: np.ndarray) -> list[int]:
    """The positions of as many as fit a closer look, and at least one, in the text's order."""
    order = np.argsort(-np.abs(effects), kind="stable")
    words = np.cumsum([len(sentences[k].split()) for k in order])
    fitting = np.count_nonzero(words <= _MOST_WORDS_IN_A_CLOSER_LOOK)
    return sorted(order[: max(fitting, 1)].tolist())


def _target_of(whole: Explanation) -> Target | None:
    """What ``whole`` explains. A continuation has no ``leading`` classes, and goes by its text."""
    if whole.target_name and not whole.leading:
        return whole.target_name
    return whole.target
