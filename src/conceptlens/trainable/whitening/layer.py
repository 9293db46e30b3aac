"""The layer that takes batch norm's place.

Activations a have C channels on axis 1, and every position of every example is one observation.
With mean μ, standard deviations D and correlations P, the axes are R·P^(−1/2)·D⁻¹(a − μ). R is
orthogonal, and its row j belongs to concept j.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from conceptlens.core.errors import ConceptLensError, check_choice, check_count

Moments = tuple[Tensor, Tensor]

_POOLINGS = ("mean", "max", "positive_mean", "max_pool")
_MAX_POOLS = (nn.functional.max_pool1d, nn.functional.max_pool2d, nn.functional.max_pool3d)
_RIDGE = 1e-6  # On the correlations, so it means the same at any scale.
_CONSTANT = 1e-10  # A channel with less variance is centred but not scaled.
_MOMENTUM = 0.05  # Half of batch norm's, since a covariance is noisier than a variance.
_OBSERVATIONS_A_CHANNEL = 2  # With fewer, a batch's own covariance is near to singular.
_POOL_WINDOW = 3  # As in the code of Chen et al. (2020).


class _Channels(nn.Identity):
    """A place to read values. It states its width as batch norm does, so channels are on axis 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.num_features = channels


class ConceptWhitening(nn.Module):
    """Batch norm that also decorrelates the channels, and aligns the first ones with concepts.

    It takes ``(m, channels, ...)``. The task's loss trains the scale and shift that follow the
    axes, but never the rotation, which ``align_whitening`` updates. The submodule ``axes`` returns
    the whitened, rotated values, so it can be named as a layer.

    Args:
        concepts: the names of the first axes.
        pooling: how a feature map becomes one concept activation: ``"mean"``, ``"max"``,
            ``"positive_mean"``, or ``"max_pool"``, the mean after max-pooling in windows of three.
        affine: follow the axes by a learned scale and shift for each channel.

    Attributes:
        rotation: the orthogonal ``(channels, channels)`` matrix.
        running_mean: the mean that evaluation mode uses.
        running_covariance: the covariance that evaluation mode uses.
        weight: the scale of each channel; None unless ``affine``.
        bias: the shift of each channel; None unless ``affine``.

    Examples:
        Two correlated channels come out uncorrelated, and with variance 1.

        >>> correlated = torch.randn(500, 2) @ torch.tensor([[1.0, 1.0], [0.0, 1.0]])
        >>> whitened = cl.ConceptWhitening(2, concepts=["striped"])(correlated)
        >>> torch.allclose(whitened.T.cov(), torch.eye(2), atol=0.01)
        True
    """

    running_mean: Tensor
    running_covariance: Tensor
    num_batches_tracked: Tensor
    rotation: Tensor

    def __init__(
        self,
        channels: int,
        *,
        concepts: Iterable[str] = (),
        pooling: str = "max_pool",
        affine: bool = True,
    ) -> None:
        super().__init__()
        check_choice("pooling", pooling, _POOLINGS)
        self.channels = check_count("channels", channels)
        self.pooling = pooling
        self.concepts = (concepts,) if isinstance(concepts, str) else tuple(map(str, concepts))
        if len(self.concepts) > channels or len(set(self.concepts)) < len(self.concepts):
            raise ConceptLensError(
                f"There are {len(self.concepts)} concepts for {channels} channels. "
                "Give distinct names, and a layer with at least one channel per concept."
            )
        self._incoming, self.axes = _Channels(channels), _Channels(channels)
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_covariance", torch.eye(channels))
        self.register_buffer("num_batches_tracked", torch.tensor(0))
        self.register_buffer("rotation", torch.eye(channels))

    def forward(self, activations: Tensor) -> Tensor:
        """The whitened, rotated, scaled and shifted activations, in the same shape."""
        if activations.ndim < 2 or activations.shape[1] != self.channels:
            raise ConceptLensError(
                f"Concept whitening got activations of shape {tuple(activations.shape)}. "
                f"Give a batch with {self.channels} channels on axis 1."
            )
        values = self._incoming(activations)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        with torch.autocast(values.device.type, enabled=False):
            mean, covariance = self._statistics(values)
            matrix = self.rotation.to(values) @ _whitening_matrix(covariance)
            axes = (values.movedim(1, -1) - mean) @ matrix.T
        axes = self.axes(axes.movedim(-1, 1).contiguous().to(activations.dtype))
        if self.weight is None or self.bias is None:
            return axes
        shape = (-1, *[1] * (axes.ndim - 2))
        return (axes * self.weight.view(shape) + self.bias.view(shape)).to(axes.dtype)

    def extra_repr(self) -> str:
        return f"{self.channels}, concepts={self.concepts}, pooling={self.pooling!r}"

    def _statistics(self, values: Tensor) -> Moments:
        running = self.running_mean.to(values), self.running_covariance.to(values)
        if not self.training or not values.numel():
            return running
        batch = moments(values)
        # Few observations leave the covariance singular, so earlier batches make up the rest.
        observations = values.numel() / self.channels
        share = min(1.0, observations / (_OBSERVATIONS_A_CHANNEL * self.channels))
        used = batch if share == 1 else mix(running, batch, share)
        with torch.no_grad():
            self.num_batches_tracked += 1
            # At most its share, or a small first batch would leave a singular covariance behind.
            weight = min(share, max(_MOMENTUM * share, 1 / int(self.num_batches_tracked)))
            mean, covariance = mix(running, batch, weight)
        # New tensors, since the old ones may be part of a graph that awaits its backward pass.
        self.running_mean = mean.to(self.running_mean)
        self.running_covariance = covariance.to(self.running_covariance)
        return used


def moments(values: Tensor) -> Moments:
    """The mean ``(C,)`` and covariance ``(C, C)`` of activations ``(m, C, ...)``."""
    rows = values.movedim(1, -1).reshape(-1, values.shape[1])
    origin = rows[0].detach()  # About this point a constant channel is exactly zero.
    rows = rows - origin
    offset = rows.mean(dim=0)
    rows = rows - offset
    covariance = rows.T @ rows / len(rows)
    if not covariance.isfinite().all():
        raise ConceptLensError(
            "The activations that reach concept whitening contain NaN or infinity. "
            "Check the data, or lower the learning rate."
        )
    return origin + offset, covariance


def mix(first: Moments, second: Moments, share: float) -> Moments:
    """The moments of a mixture that has this ``share`` of the second."""
    gap = second[0] - first[0]
    between = share * (1 - share) * gap.outer(gap)
    return first[0].lerp(second[0], share), first[1].lerp(second[1], share) + between


def pool(maps: Tensor, pooling: str, is_real: Tensor | None = None) -> Tensor:
    """One number for each example and channel of ``(m, C, ...)``, from its real tokens."""
    if maps.ndim == 2:
        return maps
    if is_real is not None and is_real.shape == maps[:, 0].shape and not is_real.all():
        # An example that is all padding has nothing else to pool.
        kept = (is_real | ~is_real.any(dim=1, keepdim=True)).to(maps.device)
        texts = (own[None, :, tokens] for own, tokens in zip(maps, kept, strict=True))
        return torch.cat([pool(text, pooling) for text in texts])
    if pooling == "max_pool":
        maps = _MAX_POOLS[maps.ndim - 3](maps, _POOL_WINDOW, ceil_mode=True)
    maps = maps.flatten(2)
    if pooling == "positive_mean":
        return maps.relu().sum(dim=2) / (maps > 0).sum(dim=2).clamp(min=1)
    return maps.amax(dim=2) if pooling == "max" else maps.mean(dim=2)


def _whitening_matrix(covariance: Tensor) -> Tensor:
    # Whitening the correlations gives the white output that is nearest to batch norm's.
    constant = covariance.diagonal() < _CONSTANT
    scale = covariance.diagonal().masked_fill(constant, 1).rsqrt()
    correlations = covariance * scale.outer(scale) + constant.to(covariance).diag()
    return _InverseRoot.apply(correlations) * scale


class _InverseRoot(torch.autograd.Function):
    """P^(−1/2), with a gradient that is finite where eigenvalues repeat, unlike that of ``eigh``.

    With roots sᵢ of the eigenvalues, the divided differences are −1 / (sᵢsⱼ(sᵢ + sⱼ)).
    """

    @staticmethod
    def forward(context: Any, matrix: Tensor) -> Tensor:
        # Apple's GPUs have no float64.
        exact = (matrix.cpu() if matrix.device.type == "mps" else matrix).double()
        values, vectors = torch.linalg.eigh(exact)
        roots = (values.clamp(min=0) + _RIDGE).sqrt()
        context.save_for_backward(roots, vectors)
        return (vectors / roots @ vectors.T).to(matrix)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        roots, vectors = context.saved_tensors
        rotated = vectors.T @ gradient.to(vectors.device).double() @ vectors
        rotated = -rotated / (roots.outer(roots) * (roots[:, None] + roots))
        return (vectors @ rotated @ vectors.T).to(gradient)
