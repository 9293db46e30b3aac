"""Putting concept whitening into a trained model."""

import copy
from collections.abc import Iterable

import torch
from torch import nn

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.layers.naming import Layer, Layers, find_layers, module_of
from conceptlens.network.network import Network
from conceptlens.trainable.whitening.layer import ConceptWhitening

_BatchNorm = nn.modules.batchnorm._BatchNorm


def add_whitening(
    model: nn.Module,
    *,
    layers: Layers,
    concepts: Iterable[str],
    pooling: str = "max_pool",
) -> nn.Module:
    """A copy of ``model`` with ``ConceptWhitening`` in place of the batch norms ``layers``.

    Each new layer starts from its batch norm's statistics, scale and shift, so the copy predicts
    as ``model`` does until it is trained, by ``fit_whitening`` or by your own loop.

    Args:
        concepts: the names of the first axes, or a dictionary with those keys.
        pooling: as for ``ConceptWhitening``.
    """
    network = Network(model)
    root = module_of(network)
    names = (concepts,) if isinstance(concepts, str) else tuple(concepts)
    replacements = {
        id(layer.module): _replacement(layer, root, names, pooling)
        for layer in find_layers(network, layers)
    }
    # As deepcopy's memo, they take effect wherever the model refers to the batch norm.
    return copy.deepcopy(root, replacements)


@torch.no_grad()
def _replacement(layer: Layer, root: nn.Module, names: tuple[str, ...], pooling: str) -> nn.Module:
    norm = layer.module
    if not isinstance(norm, _BatchNorm):
        norms = [name for name, each in root.named_modules() if isinstance(each, _BatchNorm)]
        remedy = "The model has none: put a ConceptWhitening layer into it by hand."
        raise ConceptLensError(
            f"The layer {layer.name!r} is a {type(norm).__name__}, not a batch norm. "
            + (suggest(layer.name, norms) if norms else remedy)
        )
    new = ConceptWhitening(norm.num_features, concepts=names, pooling=pooling, affine=norm.affine)
    if (like := next(iter(norm.state_dict().values()), None)) is not None:
        new.to(like)
    if norm.running_mean is not None and norm.running_var is not None:
        new.running_mean.copy_(norm.running_mean)
        new.running_covariance.copy_((norm.running_var + norm.eps).diag())
    for name, parameter in new.named_parameters():
        parameter.copy_(getattr(norm, name)).requires_grad_(getattr(norm, name).requires_grad)
    if type(norm).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        return new.train(norm.training)
    if [name for name, _ in norm.named_children()] == ["drop", "act"]:  # timm's BatchNormAct2d.
        return nn.Sequential(new, *copy.deepcopy(list(norm.children()))).train(norm.training)
    raise ConceptLensError(
        f"The layer {layer.name!r} is a {type(norm).__name__}, which does more than batch norm. "
        "Put a ConceptWhitening layer in its place by hand."
    )
