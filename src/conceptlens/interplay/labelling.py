"""``label_interactions``: which human concepts do an explanation's regions or words express?"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.core.seeding import generator
from conceptlens.core.significance import DEFAULT_LEVEL, check_level
from conceptlens.directions.checks import concept_layer
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Example, Inputs, Tokenizer
from conceptlens.inputs.views import ImageView, TextView
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interplay.labels import InteractionLabels
from conceptlens.interplay.players import one_example
from conceptlens.layers.axes import LayerTensor
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.reader import LayerReader
from conceptlens.network.batches import leaves
from conceptlens.network.network import Network
from conceptlens.network.tokens import special_tokens
from conceptlens.readers.bundle import Model

# From a set, a row of it and the shape of the layer's positions, to weights (players, positions):
# how much of a position each player covers.
Weights = Callable[[Examples, int, tuple[int, ...]], np.ndarray]

_ROUNDING = 1e-5  # Relative differences below this may come from float32 and batching alone.
_MOST_EXTRA_TOKENS = 8  # Before the patches: a class token, a distillation token, a few registers.


@with_notes
def label_interactions(
    model: Model,
    x: Example,
    explanation: Explanation,
    *,
    concepts: Concepts,
    reference: Inputs,
    level: float = DEFAULT_LEVEL,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> InteractionLabels:
    """Label the regions or words in an explanation of ``x`` with the concepts that they express.

    A player's concept activation is the mean over its positions in the layer. It is compared with
    the same region of each reference image, or a random run of as many tokens in each reference
    text. Its p-value is the share of all inputs whose largest standardised concept activation, over
    all players and concepts, is at least as large.

    Args:
        concepts: directions in a layer that still has positions, such as a feature map.
        reference: inputs of no concept in particular; at least 19, and about 200 work well.
        level: the significance level: the chance that an input like the reference ones gets any
            label at all.

    Examples:
        >>> model = nn.Sequential(nn.Identity(), nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
        >>> x, reference = torch.zeros(3, 8, 8), torch.rand(50, 3, 8, 8) / 10
        >>> x[0, :4, :4] = 1  # The top left quarter is red.
        >>> e = cl.explain(model, x, players=cl.Patches(2), baseline=0.5)
        >>> colours = cl.Concepts(np.eye(3), names=["red", "green", "blue"], layer="0")
        >>> result = cl.label_interactions(model, x, e, concepts=colours, reference=reference)
        >>> list(result.by_player.values())
        [('red',), (), (), ()]
    """
    level = check_level(level)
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
    activations = [
        _by_player(hooks, concepts, sample, own, progress=False),
        _by_player(hooks, concepts, others, alike, progress=progress),
    ]
    strengths, p_values = _test(np.concatenate(activations))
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


def _test(activations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For activations ``(inputs, players, k)``, the first input's strengths and p-values.

    It is standardised together with the rest, since treating all alike keeps the test exact.
    """
    spread = activations.std(axis=0)
    varies = spread > _ROUNDING * np.abs(activations).max(axis=(0, 2))[:, None]
    strengths = np.where(varies, activations - activations.mean(axis=0), 0) / np.where(
        varies, spread, 1
    )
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
            "Words can be labelled only in one text, not in a pair. Use concept_interactions."
        )
    view = explanation.view
    if isinstance(view, ImageView):
        regions = _regions(view, len(explanation.players))
        return regions, regions
    if not isinstance(view, TextView):
        raise ConceptLensError(
            "Only regions of an image and words of a text have positions in a layer. "
            "Give an explanation of one of those, or use concept_interactions."
        )
    if not isinstance(x, str) or x != view.text:
        raise ConceptLensError("The explanation is of another text. Give the x that it explains.")
    tokenizer = network.bundle.tokenizer
    if tokenizer is None or not getattr(tokenizer, "is_fast", False):
        raise ConceptLensError(
            "Matching words to tokens needs character offsets. Give a fast tokenizer as tokenizer=."
        )
    words = _word_weights(tokenizer, view)
    random = generator(seed, "reference words")
    special = special_tokens(tokenizer)

    def runs(examples: Examples, row: int, positions: tuple[int, ...]) -> np.ndarray:
        ((_, tokens),) = network.unpadded(examples.batches(slice(row, row + 1))[0])
        is_word = ~np.isin(tokens["input_ids"][0].numpy(force=True), special)
        is_word &= tokens["attention_mask"][0].bool().numpy(force=True)
        return _run_weights(is_word, words.sum(axis=1).astype(int), random)

    return lambda *_: words, runs


def _regions(view: ImageView, players: int) -> Weights:
    found: dict[Hashable, np.ndarray] = {}

    def weights(examples: Examples, row: int, positions: tuple[int, ...]) -> np.ndarray:
        key = (examples.name, positions)
        if key in found:
            return found[key]
        shape = tuple(leaves(examples[row])[0].shape)
        if view.regions.shape not in (shape[-2:], shape[:2]):
            raise ConceptLensError(
                f"The explanation is of an image of shape {view.regions.shape}, and an input has "
                f"shape {shape}. Give the x that it explains, and a reference of the same size."
            )
        return found.setdefault(key, _region_weights(view.regions, players, positions))

    return weights


def _by_player(
    hooks: HookedLayers, concepts: Concepts, examples: Examples, weights: Weights, *, progress: bool
) -> np.ndarray:
    """``(examples, players, k)``."""
    duals = torch.from_numpy(np.linalg.pinv(concepts.directions).T.copy())
    reader = LayerReader(hooks, progress=progress)
    batches = reader.reduced(examples, partial(_by_position, duals))
    by_row = {row: each for batch in batches for row, each in zip(*batch, strict=True)}
    found = []
    for row in range(len(examples)):  # In order, so that batching changes no random run of words.
        cover = weights(examples, row, by_row[row].shape[:-1])
        activations = by_row[row].reshape(-1, len(concepts))
        if cover.shape[1] != len(activations):
            raise ConceptLensError(
                f"The layer {hooks.name!r} has {len(activations)} positions for {cover.shape[1]} "
                "tokens. Give concepts from a layer with one position per token."
            )
        area = cover.sum(axis=1, keepdims=True)
        found.append(cover @ activations / np.where(area > 0, area, 1))
    return np.stack(found)


def _by_position(duals: torch.Tensor, activation: LayerTensor) -> np.ndarray:
    """``(m, *positions, k)``. A direction over the whole layer gives one term per position."""
    pooling = activation.pooling("auto", duals.shape[1])
    values = activation.values.movedim(activation.channel_axis, -1).cpu().double()
    if math.prod(values.shape[1:-1]) == 1 and not activation.is_sequence:
        raise ConceptLensError(
            f"The layer {activation.layer!r} has no positions, so it cannot tell one player from "
            "another. Give concepts from an earlier layer, before the pooling."
        )
    if pooling == "mean":
        return (values @ duals.T).numpy()
    duals = duals.reshape(-1, *activation.values.shape[1:]).movedim(activation.channel_axis, -1)
    return torch.einsum("m...c,k...c->m...k", values, duals).numpy()


def _region_weights(regions: np.ndarray, players: int, positions: tuple[int, ...]) -> np.ndarray:
    """For a map ``(h, w)``, or for patches in row-major order after a few class tokens."""
    grid = positions if len(positions) == 2 else _patch_grid(regions.shape, positions)
    owners = torch.from_numpy(regions.astype(np.int64))[None]
    cover = [
        adaptive_avg_pool2d((owners == k).double(), (grid[0], grid[1])) for k in range(players)
    ]
    weights = torch.cat(cover).flatten(1).numpy()
    return np.pad(weights, ((0, 0), (math.prod(positions) - weights.shape[1], 0)))


def _word_weights(tokenizer: Any, view: TextView) -> np.ndarray:
    """The tokens that overlap each player's characters."""
    offsets = tokenizer(view.text, return_offsets_mapping=True)["offset_mapping"]
    first, last = np.array(offsets).T
    start, end = np.array(view.spans).T[:, :, None]
    return np.asarray((first < end) & (last > start), dtype=np.float64)


def _run_weights(words: np.ndarray, lengths: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random run of each length among the tokens that the boolean ``words`` marks."""
    ranks = np.cumsum(words) - 1
    count = int(words.sum())
    starts = random.integers(0, np.maximum(count - lengths, 0) + 1)[:, None]
    return np.asarray(words & (ranks >= starts) & (ranks < starts + lengths[:, None]), np.float64)


def _patch_grid(picture: tuple[int, ...], positions: tuple[int, ...]) -> tuple[int, ...]:
    tokens = positions[0] if len(positions) == 1 else 0
    for side in range(1, min(picture) + 1):
        height, width = (size // side for size in picture)
        is_whole = all(size % side == 0 for size in picture)
        if is_whole and 0 <= tokens - height * width <= min(_MOST_EXTRA_TOKENS, height * width - 1):
            return height, width
    raise ConceptLensError(
        f"The layer's positions, of shape {positions}, do not form a grid over an image of shape "
        f"{picture}. Give concepts from a layer with a feature map, or with one token per patch."
    )
