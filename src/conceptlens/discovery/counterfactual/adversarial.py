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

_BINS, _BATCH, _CHANNELS, _HIDDEN = 10, 32, 16, 64
_RECONSTRUCTION, _NAMING = 100, 10
_RATE, _BETAS = 2e-3, (0.0, 0.9)


class AdversarialGenerator(nn.Module):
    """Edits inputs into the class and out of it, in each of ``concepts`` ways."""

    middle: Tensor
    radius: Tensor

    def __init__(self, data: Tensor, concepts: int, seed: int, *, is_image: bool) -> None:
        super().__init__()
        self.concepts, self._seed, self._is_picture = concepts, seed, is_image
        axes = (0, 2, 3) if self._is_picture else (0,)
        low, high = data.amin(axes, keepdim=True), data.amax(axes, keepdim=True)
        self.register_buffer("middle", (low + high) / 2)
        self.register_buffer("radius", (high - low) / 2)
        size, width = (data.shape[1], _CHANNELS) if self._is_picture else (data[0].numel(), _HIDDEN)
        with seeded_torch(seed, "generator", wait=True):
            self.encoder = self._reader(size)
            self.conditions = nn.Sequential(
                nn.Linear(_HIDDEN + concepts * (_BINS + 1), _HIDDEN),
                nn.LeakyReLU(0.2),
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
        film, h = film.view(len(x), 2, 2, -1, *[1] * (x.ndim - 2)), x
        for k in range(2):
            h = functional.leaky_relu(self.decoder[k](h) * (1 + film[:, k, 0]) + film[:, k, 1], 0.2)
        change: Tensor = self.decoder[2](h)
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
        device, judging = self.middle.device, list(self.discriminator.parameters())
        judge, step = torch.optim.Adam(judging, _RATE, _BETAS), itertools.count()

        def loss(rows: Tensor) -> Tensor:
            x, own = self._scaled(data[rows]), log_odds[rows].to(device)
            concepts, bins = (
                torch.randint(n, (len(x),)).to(device) for n in (self.concepts, _BINS)
            )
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
        pooling = [nn.AdaptiveAvgPool2d(4), nn.Flatten()] if self._is_picture else []
        return nn.Sequential(
            *(self._layer(size, width, 2), nn.LeakyReLU(0.2)),
            *(self._layer(width, width, 2), nn.LeakyReLU(0.2), *pooling),
            *(nn.Linear(width * (16 if pooling else 1), _HIDDEN), nn.LeakyReLU(0.2)),
        )


def _bins_of(log_odds: Tensor) -> Tensor:
    return (log_odds.sigmoid() * _BINS).long().clamp(max=_BINS - 1)


def _ordinal(bins: Tensor) -> Tensor:
    """``(m, bins + 1)``: a constant, and a 1 for every bin up to the given one."""
    return (torch.arange(-1, _BINS, device=bins.device) <= bins[:, None]).float()
