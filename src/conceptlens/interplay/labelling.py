"""``label_interactions``: which human concepts do an explanation's regions or words express?"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.core.seeding import generator
from conceptlens.directions.checks import concept_layer
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.views import ImageView, TextView
from conceptlens.interactions.explanation import Explanation
from conceptlens.interplay.labels import InteractionLabels
from conceptlens.interplay.places import region_weights, run_weights, word_weights
from conceptlens.interplay.players import one_example
from conceptlens.layers.activations import refuse_nan
from conceptlens.layers.axes import Activation, choose_pooling
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import Layer
from conceptlens.network.batches import Batch, leaves
from conceptlens.network.network import Network
from conceptlens.network.tokens import special_tokens

# From a prepared batch, a row of it and the shape of the layer's positions to (players, positions).
Weights = Callable[[Batch, int, tuple[int, ...]], np.ndarray]

_ROUNDING = 1e-5


@with_notes
def label_interactions(
    model: Any,
    x: Any,
    explanation: Explanation,
    *,
    concepts: Concepts,
    reference: Any,
    level: float = 0.05,
    tokenizer: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> InteractionLabels:
    """Label the regions or words in an explanation of ``x`` with the concepts that they express.

    A player's score for a concept is the mean over its positions in the layer. It is compared with
    the same region of each reference picture, or a random run of as many tokens in each reference
    text. Its p-value is the share of all inputs whose largest standardised score, over all players
    and concepts, is at least as large.

    Args:
        concepts: directions in a layer that still has positions.
        reference: inputs of no concept in particular; at least 19, and about 200 work well.
        level: the chance that an input like the reference gets any label at all.
    """
    if not (isinstance(level, float) and 0 < level < 1):
        raise ConceptLensError(f"level is {level!r}. Give a number between 0 and 1, such as 0.05.")
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    sample = one_example(network, x)
    hooks = concept_layer(sample, concepts)
    own, alike = _weights(network, x, explanation, seed)
    others = Examples(network, reference, name="the reference", seed=seed)
    if 1 / (len(others) + 1) > level:
        raise ConceptLensError(
            f"With {len(others):,} reference inputs no label can reach the level {level:g}. "
            f"Give at least {math.ceil(1 / level) - 1:,}."
        )
    scores = [
        _player_scores(hooks, concepts, sample, own, progress=False),
        _player_scores(hooks, concepts, others, alike, progress=progress),
    ]
    strengths, p_values = _test(np.concatenate(scores))
    return InteractionLabels(
        explanation=explanation,
        names=tuple(concepts.names),
        strengths=strengths,
        p_values=p_values,
        level=level,
        layer=concepts.layer,
        references=len(others),
        seed=seed,
    )


def _test(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For scores ``(inputs, players, k)``, the first input's strengths and p-values.

    It is standardised together with the rest, since treating all alike keeps the test exact.
    """
    spread = scores.std(axis=0)
    varies = spread > _ROUNDING * np.abs(scores).max(axis=(0, 2))[:, None]
    strengths = np.where(varies, scores - scores.mean(axis=0), 0) / np.where(varies, spread, 1)
    largest = np.sort(strengths.max(axis=(1, 2)))
    as_large = len(largest) - np.searchsorted(largest, strengths[0] - _ROUNDING)
    return strengths[0], as_large / len(largest)


def _weights(network: Network, x: Any, explanation: object, seed: int) -> tuple[Weights, Weights]:
    """The players' places in ``x``, and like places in a reference input."""
    if not isinstance(explanation, Explanation):
        raise ConceptLensError(
            f"The explanation is a {type(explanation).__name__}. Give the result of explain."
        )
    if isinstance(x, tuple) and isinstance(x[0], str):
        raise ConceptLensError(
            "Words are labelled in one text, not in a pair. Use concept_interactions."
        )
    if isinstance(view := explanation.view, ImageView):
        return (_regions(view, len(explanation.players)),) * 2
    if not isinstance(view, TextView):
        raise ConceptLensError(
            "Only regions of a picture and words of a text have positions in a layer. "
            "Give an explanation of one of those, or use concept_interactions."
        )
    if not isinstance(x, str) or x != view.text:
        raise ConceptLensError("The explanation is of another text. Give the x that it explains.")
    if not getattr(tokenizer := network.bundle.tokenizer, "is_fast", False):
        raise ConceptLensError("Words are tied to tokens by offsets. Give a fast tokenizer=.")
    words, random = word_weights(tokenizer, view), generator(seed, "reference words")
    special = special_tokens(tokenizer)

    def runs(batch: Batch, row: int, positions: tuple[int, ...]) -> np.ndarray:
        is_word = ~np.isin(batch["input_ids"][row].numpy(force=True), special)
        is_word &= batch["attention_mask"][row].bool().numpy(force=True)
        return run_weights(is_word, words.sum(axis=1).astype(int), random)

    return lambda *_: words, runs


def _regions(view: ImageView, players: int) -> Weights:
    found: dict[tuple[int, ...], np.ndarray] = {}

    def weights(batch: Batch, row: int, positions: tuple[int, ...]) -> np.ndarray:
        shape = tuple(leaves(batch)[0].shape[1:])
        if view.regions.shape not in (shape[-2:], shape[:2]):
            raise ConceptLensError(
                f"The explanation is of a picture of shape {view.regions.shape}, and an input has "
                f"shape {shape}. Give the x that it explains, and a reference of the same size."
            )
        if positions not in found:
            found[positions] = region_weights(view.regions, players, positions)
        return found[positions]

    return weights


def _player_scores(
    hooks: HookedLayers, concepts: Concepts, examples: Examples, weights: Weights, *, progress: bool
) -> np.ndarray:
    """``(examples, players, k)``."""
    found: dict[int, np.ndarray] = {}
    duals = torch.from_numpy(np.linalg.pinv(concepts.directions).T.copy())

    def work(rows: np.ndarray, batch: Batch) -> None:
        def read(layer: Layer, activation: Activation) -> None:
            refuse_nan(activation.values, "activations", layer.name, examples, rows)
            for row, scores in enumerate(_position_scores(activation, layer.name, duals)):
                cover = weights(batch, row, scores.shape[:-1])
                scores = scores.reshape(-1, len(concepts))
                if cover.shape[1] != len(scores):
                    raise ConceptLensError(
                        f"The layer {layer.name!r} has {len(scores)} positions for "
                        f"{cover.shape[1]} tokens. Give concepts from a layer with one for each."
                    )
                area = cover.sum(axis=1, keepdims=True)
                found[rows[row]] = cover @ scores / np.where(area > 0, area, 1)

        hooks.run(batch, read, stop=True)

    with hooks.network.running():
        examples.each_batch(work, progress=progress)
    return np.stack([found[row] for row in range(len(examples))])


def _position_scores(activation: Activation, name: str, duals: torch.Tensor) -> np.ndarray:
    """``(m, *positions, k)``. A score over the whole layer is split into each position's term."""
    pooling = choose_pooling(activation, name, "auto", duals.shape[1])
    values = activation.values.movedim(activation.channel_axis, -1).cpu().double()
    if math.prod(values.shape[1:-1]) == 1 and not activation.is_sequence:
        raise ConceptLensError(
            f"The layer {name!r} has no positions, so it cannot tell one player from another. "
            "Give concepts from an earlier layer, before the pooling."
        )
    if pooling == "mean":
        return (values @ duals.T).numpy()
    duals = duals.reshape(-1, *activation.values.shape[1:]).movedim(activation.channel_axis, -1)
    return torch.einsum("m...c,k...c->m...k", values, duals).numpy()
