"""DISSECT's own generator G(x, j, α): a conditional GAN (Ghandeharioun et al., 2022).

With x′ = G(x, j, α), α₀ the bin of f(x), and x″ = G(x′, j, α₀), it minimises

    hinge GAN + CE(f(x′), α) + CE(f(x″), f(x)) + 100·(|G(x, j, α₀) − x| + |x″ − x|) + 10·naming,

where a second network names j from (x, x′) and (x′, x″), and nothing from a reconstruction.
Inside, inputs are scaled to [−1, 1]. Shapes use m inputs and K concepts.
"""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from conceptlens.core.seeding import seeded_torch
from conceptlens.discovery.counterfactual.generator import Classifier, epochs_for
from conceptlens.network.training import train

# The paper's weights of the losses, and Adam's usual settings for a hinge GAN.
_RECONSTRUCTION = 100
_NAMING = 10
_BETAS = (0.0, 0.9)
_LEAK = 0.2  # The slope of the leaky ReLUs, as is customary in GANs.
# These depart from the paper, to suit a short training on a processor.
_RATE = 2e-3  # Ten times its own.
_BINS = 10
_BATCH = 32
_CHANNELS = 16
_HIDDEN = 64
_POOLED_SIDE = 4  # An image of any size is read at this many cells a side.


class AdversarialGenerator(nn.Module):
    """Edits inputs into the class and out of it, in each of ``concepts`` ways."""

    middle: Tensor
    radius: Tensor

    def __init__(self, data: Tensor, concepts: int, seed: int, *, is_image: bool) -> None:
        super().__init__()
        self.concepts = concepts
        self._seed = seed
        self._is_picture = is_image
        axes = (0, 2, 3) if self._is_picture else (0,)
        low, high = data.amin(axes, keepdim=True), data.amax(axes, keepdim=True)
        self.register_buffer("middle", (low + high) / 2)
        self.register_buffer("radius", (high - low) / 2)
        size = data.shape[1] if is_image else data[0].numel()
        width = _CHANNELS if is_image else _HIDDEN
        with seeded_torch(seed, "generator", wait=True):
            self.encoder = self._reader(size)
            self.conditions = nn.Sequential(
                nn.Linear(_HIDDEN + concepts * (_BINS + 1), _HIDDEN),
                nn.LeakyReLU(_LEAK),
                nn.Linear(_HIDDEN, 4 * width),
            )
            sizes = (size, width), (width, width), (width, size)
            self.decoder = nn.ModuleList(self._layer(*each) for each in sizes)
            self.disentangler = nn.Sequential(self._reader(2 * size), nn.Linear(_HIDDEN, concepts))
            self.discriminator = nn.Sequential(self._reader(size), nn.Linear(_HIDDEN, _BINS + 1))
            for module in list(self.discriminator.modules()):
                if isinstance(module, nn.Linear | nn.Conv2d):
                    spectral_norm(module)

    def forward(self, x: Tensor, concepts: Tensor, bins: Tensor) -> Tensor:
        """Scaled inputs ``(m, ...)``, each edited by its own concept towards its own bin."""
        asked = functional.one_hot(concepts, self.concepts)[:, :, None] * _ordinal(bins)[:, None]
        film = self.conditions(torch.cat([self.encoder(x), asked.flatten(1)], dim=1))
        # A scale and a shift for each channel of the two hidden layers (FiLM).
        film = film.view(len(x), 2, 2, -1, *[1] * (x.ndim - 2))
        hidden = x
        for k in range(2):
            scale, shift = film[:, k].unbind(dim=1)
            hidden = functional.leaky_relu(self.decoder[k](hidden) * (1 + scale) + shift, _LEAK)
        change: Tensor = self.decoder[2](hidden)
        return x + change

    @torch.no_grad()
    def edited(self, x: Tensor, log_odds: Tensor, wanted: Tensor) -> Tensor:
        """``(m, K, ...)`` for the ``wanted`` log-odds, on the CPU."""
        scaled, bins = self._scaled(x), _bins_of(wanted).to(self.middle.device)
        each = [self(scaled, torch.full_like(bins, k), bins) for k in range(self.concepts)]
        return torch.stack([self._unscaled(one.clamp(-1, 1)) for one in each], dim=1).cpu()

    def learn(
        self, classifier: Classifier, data: Tensor, log_odds: Tensor, steps: int, *, progress: bool
    ) -> None:
        """Train on inputs from both sides of the decision, towards every bin."""
        device = self.middle.device
        judge = torch.optim.Adam(self.discriminator.parameters(), _RATE, _BETAS)
        step = itertools.count()

        def loss(rows: Tensor) -> Tensor:
            x, own = self._scaled(data[rows]), log_odds[rows].to(device)
            concepts = torch.randint(self.concepts, (len(x),)).to(device)
            bins = torch.randint(_BINS, (len(x),)).to(device)
            edited = self(x, concepts, bins)
            real, fake = self._realness(x, _bins_of(own)), self._realness(edited.detach(), bins)
            judge.zero_grad()
            torch.autograd.backward(((1 - real).relu() + (1 + fake).relu()).mean())
            judge.step()
            asked, rebuilt = self._losses(classifier, x, own, edited, concepts, bins)
            # At full weight from the start, reconstruction would hold G at the identity.
            return asked + _RECONSTRUCTION ** min(next(step) / steps, 1) * rebuilt

        size = min(_BATCH, classifier.batch_size)
        weights = [each for name, each in self.named_parameters() if "discriminator" not in name]
        with classifier.network.running(gradients=True):
            train(
                loss,
                torch.optim.Adam(weights, _RATE, _BETAS),
                examples=len(data),
                epochs=epochs_for(steps, len(data), size),
                batch_size=size,
                seed=self._seed,
                progress=progress,
                description="Learning the concepts",
                anneal=True,
            )

    def _losses(
        self, f: Classifier, x: Tensor, own: Tensor, edited: Tensor, concepts: Tensor, bins: Tensor
    ) -> tuple[Tensor, Tensor]:
        both = self(torch.cat([x, edited]), concepts.repeat(2), _bins_of(own).repeat(2))
        same, back = both.chunk(2)
        reached = f(self._unscaled(torch.cat([edited, back]))).to(x)
        asked = torch.cat([(bins + 0.5) / _BINS, own.sigmoid()])
        # An edit towards the input's own bin changes nothing, so it has no concept to name.
        named = functional.one_hot(concepts, self.concepts) * (bins != _bins_of(own))[:, None]
        pairs = torch.cat([torch.cat([x, edited, x, x]), torch.cat([edited, back, same, back])], 1)
        names = torch.cat([named, named, 0 * named, 0 * named]).to(x)
        entropy = functional.binary_cross_entropy_with_logits
        total = 2 * entropy(reached, asked) + _NAMING * entropy(self.disentangler(pairs), names)
        rebuilt = ((same - x).abs() + (back - x).abs()).mean()
        return total - self._realness(edited, bins).mean(), rebuilt

    def _realness(self, x: Tensor, bins: Tensor) -> Tensor:
        """A projection discriminator, whose bins share what the lower ones have learned."""
        votes: Tensor = self.discriminator(x)
        return (votes * _ordinal(bins)).sum(dim=1)

    def _scaled(self, x: Tensor) -> Tensor:
        scaled = (x.to(self.middle) - self.middle) / torch.where(self.radius > 0, self.radius, 1)
        return scaled if self._is_picture else scaled.flatten(1)

    def _unscaled(self, x: Tensor) -> Tensor:
        shaped = x if self._is_picture else x.view(len(x), *self.middle.shape[1:])
        return shaped * self.radius + self.middle

    def _layer(self, inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        if self._is_picture:
            return nn.Conv2d(inputs, outputs, 3, stride, padding=1, padding_mode="replicate")
        return nn.Linear(inputs, outputs)

    def _reader(self, size: int) -> nn.Module:
        width = _CHANNELS if self._is_picture else _HIDDEN
        layers = [
            self._layer(size, width, stride=2),
            nn.LeakyReLU(_LEAK),
            self._layer(width, width, stride=2),
            nn.LeakyReLU(_LEAK),
        ]
        if self._is_picture:
            layers += [nn.AdaptiveAvgPool2d(_POOLED_SIDE), nn.Flatten()]
            width *= _POOLED_SIDE**2
        return nn.Sequential(*layers, nn.Linear(width, _HIDDEN), nn.LeakyReLU(_LEAK))


def _bins_of(log_odds: Tensor) -> Tensor:
    return (log_odds.sigmoid() * _BINS).long().clamp(max=_BINS - 1)


def _ordinal(bins: Tensor) -> Tensor:
    """``(m, bins + 1)``: a constant, and a 1 for every bin up to the given one."""
    return (torch.arange(-1, _BINS, device=bins.device) <= bins[:, None]).float()
