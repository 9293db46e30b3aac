"""Many small exact games in one call of the model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.batching import is_out_of_memory
from conceptlens.core.errors import ConceptLensError
from conceptlens.games.transform import coalitions_of
from conceptlens.interactions.language import PromptMasker
from conceptlens.interactions.masking.base import Masker
from conceptlens.interactions.model_game import ModelGame
from conceptlens.interactions.options import Question
from conceptlens.interactions.shared_scores import can_share, gains_from_sharing
from conceptlens.network.batches import Batch, leaves
from conceptlens.network.network import Network
from conceptlens.network.tasks.scores import choose_scorer, output_matrix


class PackedGame(ModelGame):
    """A game whose outputs, one row for each bitmask, came from a batch shared with others."""

    def __init__(
        self, question: Question, network: Network, masker: Masker, outputs: torch.Tensor
    ) -> None:
        self._outputs = outputs
        score = (lambda scores: scores) if callable(question.score) else question.score
        super().__init__(network, masker, target=question.target, score=score, path="plain")
        self._table = super().tabulate(lambda steps: None)
        del self._outputs

    def tabulate(self, advance: Any) -> np.ndarray:
        advance(max(len(self._table) - 2, 0))
        return self._table

    def _output(self, coalitions: np.ndarray) -> torch.Tensor:
        return self._outputs[coalitions @ (1 << np.arange(len(self.active)))]


def packs(question: Question, network: Network, maskers: list[Masker]) -> Iterator[list[int]]:
    """Groups of two or more inputs, by position, whose masks all fit one batch."""
    alike: dict[Any, list[int]] = defaultdict(list)
    for position, masker in enumerate(maskers):
        if _is_packable(question, network, masker):
            alike[_form(_whole(masker))].append(position)
    for positions in alike.values():
        pack: list[int] = []
        rows, room = 0, 0
        for position in positions:
            cost, size = (
                question.cost(maskers[position]),
                network.batch_size(_whole(maskers[position])),
            )
            if rows + cost > min(room, size):
                if len(pack) > 1:
                    yield pack
                pack, rows, room = [], 0, size
            pack, rows, room = [*pack, position], rows + cost, min(room, size)
        if len(pack) > 1:
            yield pack


def packed_outputs(
    question: Question, network: Network, maskers: list[Masker]
) -> list[torch.Tensor] | None:
    """Each game's outputs by bitmask, or None if the games must be run apart to see what fails."""
    sizes, random_state = [question.cost(masker) for masker in maskers], torch.get_rng_state()
    try:
        output = network(_joined([_every_mask(masker) for masker in maskers]))
        if callable(question.score):
            scorer = choose_scorer(
                network.bundle, output, sum(sizes), target=None, score=question.score
            )
            precision = {torch.finfo(t).eps: t for t in (torch.half, torch.bfloat16, torch.float)}
            output = scorer(output, sum(sizes)).to(precision.get(scorer.precision, torch.double))
        outputs = list(output_matrix(output, sum(sizes)).split(sizes))
    except (ConceptLensError, MemoryError, RuntimeError) as error:
        if isinstance(error, ConceptLensError) or is_out_of_memory(error):
            return None
        raise
    # A game run alone warns of a model that draws random numbers.
    return outputs if torch.equal(random_state, torch.get_rng_state()) else None


def _is_packable(question: Question, network: Network, masker: Masker) -> bool:
    shares = (
        question.path != "plain"
        and can_share(network, masker)
        and (
            question.path == "shared" or gains_from_sharing(network, masker, question.cost(masker))
        )
    )
    runs_apart = shares or bool(masker.inner) or isinstance(masker, PromptMasker)
    return question.is_exact(masker) and not runs_apart


def _whole(masker: Masker) -> Batch:
    return masker(np.ones((1, len(masker.players)), dtype=bool))


def _every_mask(masker: Masker) -> Batch:
    active = int(np.count_nonzero(~masker.inert))
    coalitions = np.ones((1 << active, len(masker.players)), dtype=bool)
    coalitions[:, ~masker.inert] = coalitions_of(np.arange(1 << active), active)
    return masker(coalitions)


def _form(batch: Batch) -> tuple[Any, ...]:
    """Equal for batches that can be joined with no padding and no change of type."""

    def form(leaf: Any) -> Any:
        if isinstance(leaf, pd.DataFrame):
            return tuple(leaf.dtypes.items())
        if isinstance(leaf, np.ndarray | torch.Tensor):
            return str(leaf.dtype), tuple(leaf.shape)
        # Any other argument, such as a flag, has no rows to join.
        return "texts" if isinstance(batch, list) else object()

    return (tuple(batch) if isinstance(batch, Mapping) else type(batch), *map(form, leaves(batch)))


def _joined(batches: list[Batch]) -> Batch:
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: _joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(parts)) for parts in zip(*batches, strict=True))
    if isinstance(first, pd.DataFrame):
        return pd.concat(batches, ignore_index=True)
    if isinstance(first, list):
        return [text for batch in batches for text in batch]
    return torch.cat(batches) if isinstance(first, torch.Tensor) else np.concatenate(batches)
