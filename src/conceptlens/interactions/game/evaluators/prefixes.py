"""A language model's masked prompts, with the work on their common beginnings shared."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from conceptlens.core.notes import note_assumption
from conceptlens.interactions.game.evaluators.base import Disagreement, Evaluator, Outputs
from conceptlens.network.fast.prefixes import NO_TOKEN, PrefixModel, Tree
from conceptlens.network.tasks.next_token import NextToken
from conceptlens.readers.heads import has_decoder
from conceptlens.readers.inspection import unwrapped

# Fewer prompts seldom share enough to repay the tree and its check. A judgement, of speed alone.
_FEWEST_MASKS = 12
# A token costs a little more in a tree, for the attention that its mask throws away. So the
# tree must leave at most this share of the prompts' tokens.
_MOST_TOKENS_LEFT = 0.85
# Past these lengths a model attends differently, which a tree's mask and positions do not repeat.
_ATTENTION_LIMITS = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings")


@dataclass(frozen=True)
class SharedPrefixes(Evaluator):
    """For the next token or a continuation. A score function might read any position."""

    # The tree by which ``applies`` last decided, under its masks' bytes, for ``outputs`` to run.
    _built: dict[bytes, Tree] = field(default_factory=dict)
    path = "shared"
    checked_once = False

    def applies(self, coalitions: np.ndarray, path: str) -> bool:
        self._built.clear()
        is_language = self.scorer is not None and isinstance(self.scorer.task, NextToken)
        if path == "plain" or not is_language or not self.masker.gives_tokens:
            return False
        if SharedPrefixes in self.network.plans or has_decoder(self.network.module):
            return False
        if path == "shared":
            return True
        tree = self._tree(coalitions)
        saved = tree.lengths.sum() - tree.nodes
        repays_check = len(self._model.last) or saved > self.checked_masks * tree.lengths.max()
        if len(coalitions) < _FEWEST_MASKS and not repays_check:
            return False
        self._built[coalitions.tobytes()] = tree
        return bool(tree.nodes <= _MOST_TOKENS_LEFT * tree.lengths.sum())

    def outputs(self, coalitions: np.ndarray) -> Outputs:
        tree = self._built.pop(coalitions.tobytes(), None) or self._tree(coalitions)
        config = unwrapped(self.network.module, adapters=True).config
        if getattr(config, "window_size", None):  # As in GPT-Neo, where no mask can lift it.
            raise Disagreement("the model's local attention window does not allow it")
        for name in _ATTENTION_LIMITS:
            limit = getattr(config.get_text_config(), name, None) or 0
            if 0 < limit < tree.lengths.max():
                raise Disagreement(f"the prompt is longer than the model's {name}")
        return self._model.logits(tree)

    def give_way(self, cause: Exception) -> None:
        self.network.plans[SharedPrefixes] = "given up"
        why = cause if isinstance(cause, Disagreement) else "the model failed on merged prompts"
        note_assumption(f"No work was shared between masks, which is slower: {why}.")

    @property
    def _appended(self) -> tuple[int, ...]:
        assert self.scorer is not None and isinstance(self.scorer.task, NextToken)
        return self.scorer.task.tokens[:-1]

    @cached_property
    def _model(self) -> PrefixModel:
        return PrefixModel(self.network, 1 + len(self._appended))

    def _tree(self, coalitions: np.ndarray) -> Tree:
        batch = self.masker(coalitions)
        appended = self._appended
        tokens = batch["input_ids"].cpu().numpy()
        is_real = np.ones(tokens.shape, dtype=bool)
        if "attention_mask" in batch:
            is_real = batch["attention_mask"].cpu().numpy() != 0
        lengths = is_real.sum(axis=1, keepdims=True)
        prompts = np.full((len(tokens), tokens.shape[1] + len(appended)), NO_TOKEN)
        prompts[np.arange(prompts.shape[1]) < lengths] = tokens[is_real]
        np.put_along_axis(
            prompts, lengths + np.arange(len(appended)), np.array(appended, int), axis=1
        )
        return Tree.of(prompts, self._model.last, self._model.steps)
