"""Running a bottleneck's backbone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from conceptlens.core.errors import ConceptLensError
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Tokenizer
from conceptlens.layers.axes import LayerTensor
from conceptlens.layers.gathering import refuse_nan
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.naming import module_of
from conceptlens.network.batches import Batch, in_order
from conceptlens.network.network import Network
from conceptlens.trainable.padding import unpadded


class Projections(nn.Module):
    """How far a frozen model's activations lie along each concept's direction, ``(m, k)``."""

    directions: torch.Tensor

    def __init__(self, network: Network, concepts: Concepts) -> None:
        super().__init__()
        self.model = module_of(network)
        self.bundle = network.bundle
        self.layer = concepts.layer
        self.pooling = concepts.pooling
        directions = torch.tensor(concepts.directions, dtype=torch.float32, device=network.device)
        self.register_buffer("directions", directions)

    def train(self, mode: bool = True) -> "Projections":
        """The model is still the user's, so its mode is left alone."""
        self.training = mode
        return self

    def forward(self, batch: Batch) -> torch.Tensor:
        network, width = Network(self.bundle), self.directions.shape[1]
        hooks = HookedLayers(network, self.layer)

        def pooled(seen: LayerTensor) -> torch.Tensor:
            return seen.padded(width).rows(seen.pooling(self.pooling, width)).to(self.directions)

        with network.running():
            rows = unpadded(network, batch, lambda part: hooks.read(part, pooled)[hooks.name])
        return rows @ self.directions.T


def call(backbone: nn.Module, batch: Batch) -> Any:
    """A tuple or a dictionary holds the backbone's several arguments."""
    if isinstance(backbone, Projections) or not isinstance(batch, tuple | Mapping):
        return backbone(batch)
    return backbone(*batch) if isinstance(batch, tuple) else backbone(**batch)


def network_of(
    backbone: nn.Module, tokenizer: Tokenizer | None, batch_size: int | None = None
) -> Network:
    """What prepares the backbone's inputs."""
    model = backbone.bundle if isinstance(backbone, Projections) else backbone
    return Network(model, tokenizer=tokenizer, batch_size=batch_size)


def features_of(backbone: nn.Module, network: Network, batch: Batch) -> torch.Tensor:
    """The features of a batch that may still need tokenizing, or moving to the device."""
    if isinstance(backbone, Projections):
        return as_features(backbone(batch), batch)
    return unpadded(network, batch, lambda part: as_features(network(part), part))


def as_features(output: Any, batch: Batch) -> torch.Tensor:
    """A backbone's output as one row per example. Without a pooler, tokens are averaged."""
    features = output if torch.is_tensor(output) else getattr(output, "pooler_output", None)
    tokens = getattr(output, "last_hidden_state", None)
    if features is None and tokens is not None and tokens.ndim == 3:
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        is_real = torch.ones_like(tokens[..., :1]) if mask is None else mask[..., None].to(tokens)
        features = (tokens * is_real).sum(dim=1) / is_real.sum(dim=1)
    if features is None:
        raise ConceptLensError(
            f"The backbone returns a {type(output).__name__}. "
            "Wrap it in a module that returns one tensor of features."
        )
    return features.reshape(len(features), -1)


def is_frozen(backbone: nn.Module) -> bool:
    """Whether training leaves the backbone's features as they are."""
    learns = any(weight.requires_grad for weight in backbone.parameters())
    return isinstance(backbone, Projections) or not learns


def read_features(backbone: nn.Module, examples: Examples, *, progress: bool) -> torch.Tensor:
    """The features ``(m, width)`` of every example in evaluation mode, on the CPU."""
    parts = []

    def keep(rows: np.ndarray, batch: Batch) -> None:
        parts.append((rows, features_of(backbone, examples.network, batch).cpu()))

    with examples.network.running():
        examples.each_batch(keep, progress=progress)
    features = in_order(parts)
    refuse_nan(features, "features", "backbone", examples, np.arange(len(features)))
    return features
