"""From the user's arguments to ``Material``, with the cheap checks first."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import generator
from conceptlens.discovery.material import Material, parts_of
from conceptlens.inputs.examples import Examples
from conceptlens.layers.activations import read_unpooled
from conceptlens.layers.axes import Activation, choose_pooling
from conceptlens.layers.calls import Call, default_layers, trace
from conceptlens.layers.hooks import Taps
from conceptlens.layers.naming import Layer
from conceptlens.network.batches import leaves
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Scorer, Target, choose_scorer
from conceptlens.readers.images import list_images, picture_to_input, read_image

_MOST_INPUTS = 1000
_LEAST_READ = 64
_MOST_VALUES = 2**27


def at_one_size(network: Network, inputs: Any) -> tuple[Network, tuple[str, ...]]:
    """A network that resizes pictures of mixed sizes, if this one has no preprocessing."""
    bundle = network.bundle
    is_folder = isinstance(inputs, str | os.PathLike) and Path(inputs).is_dir()
    if bundle.preprocess is not None or bundle.tokenizer is not None:
        return network, ()
    files = list_images(inputs) if is_folder else inputs
    if not isinstance(files, list) or not all(isinstance(file, os.PathLike) for file in files):
        return network, ()
    sizes = [read_image(file).size for file in files]
    if len(set(sizes)) < 2:
        return network, ()
    width, height = map(int, np.median(sizes, axis=0))
    resizing = replace(
        bundle, preprocess=lambda picture: picture_to_input(bundle, picture.resize((width, height)))
    )
    note = f"The pictures differ in size, so all were resized to {width} × {height}."
    return Network(resizing, batch_size=network.given_batch_size), (note,)


def default_layer(examples: Examples) -> str:
    """The last hidden stage; for pictures, the last that still has a map."""
    network, one = examples.network, examples.first()
    tree = trace(network, one)
    stages, calls = default_layers(network, one, tree), [call for _, call in tree.walk()]
    if _kind(examples) != "pictures":
        return stages[-1]

    def has_positions(call: Call, axes: tuple[int, ...]) -> bool:
        shape = call.shapes[0] if call.shapes else ()
        return len(shape) in axes and sum(size > 1 for size in shape[1:]) > 1

    found = [call for call in calls if call.name in stages and has_positions(call, (3, 4))]
    found = found or [call for call in calls if has_positions(call, (4,))]
    return found[-1].name if found else stages[-1]


def read_material(
    taps: Taps,
    examples: Examples,
    random: Examples | None,
    *,
    target: Target | None,
    score: Score | None,
    width: int | None,
    seed: int,
    progress: bool,
) -> tuple[Material, np.ndarray]:
    """The material, and where its inputs stand among those given, of which it may take a sample.

    Args:
        width: that of given directions, which may span the whole layer.
    """
    network, seen = taps.network, []

    def look(layer: Layer, activation: Activation) -> None:
        is_whole = width and choose_pooling(activation, layer.name, "auto", width) == "flatten"
        seen.append((activation.values.numel(), "flatten" if is_whole else "mean"))

    with network.running():
        first = _scorer(examples, taps.run(examples.first(), 1, look), 1, target, score)
    size, pooling = seen[-1]
    most = int(np.clip(_MOST_VALUES // size, _LEAST_READ, _MOST_INPUTS))
    sample, positions = _sample(examples, most, seed)
    found = read_unpooled(taps, sample, progress=progress)
    if callable(score):
        scorer = first
    else:
        scorer = _scorer(examples, found.outputs, len(sample), target, score)
    parts, real = parts_of(found.activation, pooling)
    material = Material(
        found, parts, real, _kind(examples), scorer, seed, progress, pooling=pooling
    )
    if random is not None:
        material.random = read_unpooled(taps, _sample(random, most, seed)[0], progress=progress)
    _find_what_is_read(material)
    return material, positions


def _sample(examples: Examples, most: int, seed: int) -> tuple[Examples, np.ndarray]:
    rows = np.sort(generator(seed, "sample").permutation(len(examples))[:most])
    if len(rows) == len(examples):
        return examples, rows
    name = f"a sample of {examples.name}"
    return Examples(
        examples.network, Subset(cast(Dataset, examples), rows.tolist()), name=name, seed=seed
    ), rows


def _scorer(
    examples: Examples, output: Any, rows: int, target: Target | None, score: Score | None
) -> Scorer:
    """By default the log-odds, in which evidence for all classes alike cancels out."""
    network = examples.network
    scorer = choose_scorer(network, output, rows, target=target, score=score or "log_odds")
    if score is None and scorer.task.gives_probabilities:
        return choose_scorer(network, output, rows, target=target, score="probability")
    return scorer


def _kind(examples: Examples) -> str:
    example = examples[0]
    first, has_tokenizer = leaves(example)[0], examples.network.bundle.tokenizer is not None
    if isinstance(example, str) or (
        has_tokenizer and isinstance(example, Mapping) and "input_ids" in example
    ):
        return "text"
    is_picture = torch.is_tensor(first) and first.ndim == 3 and len(first) <= 4
    return "pictures" if is_picture and min(first.shape[1:]) > 1 else "other"


def _find_what_is_read(material: Material) -> None:
    """After a transformer's last block, the head often reads the class token alone."""
    rows = generator(material.seed, "probed").permutation(len(material.parts))[:16]
    reached = torch.stack([each.any(dim=2).any(dim=0) for each in material.gradients(rows)]).any(0)
    if not reached.any():
        raise ConceptLensError(
            f"The score does not respond to the layer {material.layer!r}: its gradient is zero. "
            'Choose another layer, or score="logit" if a probability has saturated.'
        )
    if material.found.activation.is_sequence and len(reached) > 1 and not reached[1:].any():
        material.pooling = "first"
        material.real[:, 1:] = False
