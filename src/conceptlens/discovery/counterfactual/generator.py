"""The generator G(x, j, α), and its training against the frozen classifier f.

G moves the code z of a variational autoencoder, and adds the difference that this makes::

    G(x, j, α) = x + decode(z + t · d_j(z)) − decode(z),    t = (logit α − logit f(x)) · gain

So it returns x itself for α = f(x), keeps whatever the autoencoder blurs, and can only make the
changes that the autoencoder has seen among real inputs, which rules out adversarial noise.
Shapes use m inputs and K concepts.
"""

import itertools
import math

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.nn import functional

from conceptlens.core.batching import in_batches, is_out_of_memory
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import generator, seeded_torch
from conceptlens.edits.vae import BATCH, vae_for
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output, output_matrix
from conceptlens.network.tasks import Target, classifier_task
from conceptlens.network.training import train

_PROBED = 64  # Inputs on which the gradient is checked, since a few may well have none.
_SUREST = 1e-12  # How near a probability may be to 0 or 1, so that its log-odds are finite.
HIGHEST_REQUEST = 0.95  # Well inside the class. The log-odds of 1 could never be reached.
_CORRECTIONS = 8  # Bisections, which set a step's length to within 0.3%.
_SHORTEST_EDIT = 1e-6  # Shorter ones have no direction to compare.
_SHORTEST_SHIFT = 1e-3  # The same in the code, where it also bounds the gradient.

# The rest are settings of this generator's training. They are tuned, and have no other source.
_HIDDEN = 64
_RATE = 1e-2
_BETAS = (0.9, 0.99)
_EDITS_IN_A_BATCH = 64
_LEAST_REQUEST = 0.1  # Of the way to the highest, since a request for no change teaches nothing.
# The first directions are the centres of clusters of gradients.
_CLUSTERED = 1000
_CLUSTER_STARTS = 5
_CLUSTER_NOISE = 0.01  # It parts the clusters of a linear model, whose gradients can all be equal.
_START_NOISE = 0.05
# The networks that adjust a step.
_DAMPING = 8  # It divides their outputs, so that they learn more slowly than the directions.
_LARGEST_LOG_GAIN = 2
_USUAL_LOG_ODDS = 3  # Those of the highest request, which brings that input to about 1.
# Shares of the training.
_WARM_UP = 0.1  # Until the penalties have their full weight.
_STRAIGHT = 0.4  # Until the directions may bend.
_DIVERGENCE_WARM_UP = 1 / 3
# The weights of the losses.
_DIVERGENCE = 0.25  # Below 1, so that the code keeps factors that cover few pixels.
_REQUEST = 8
_HUBER_WIDTH = 0.5  # In log-odds.
_PENALTIES = {"size": 2.0, "shift": 0.02, "spread": 1.0, "overlap": 2.0, "naming": 0.5}
# In standard deviations. It makes no edit at all count as the most spread out, not the least.
_SIZE_FLOOR = 0.003


class Classifier:
    """The log-odds of one class. A model with one output has the classes 0 and 1."""

    def __init__(self, network: Network, data: Tensor, target: Target | None) -> None:
        self.network = network
        self.batch_size = network.batch_size(data[:1])

        def read(rows: slice) -> Tensor:
            return output_matrix(network(data[rows]), rows.stop - rows.start).cpu()

        with network.running():
            outputs = torch.cat(list(in_batches(len(data), self.batch_size, read)))
        task = classifier_task(network, outputs)
        if target is None and task.count > 2:
            raise ConceptLensError(
                f"The model has {task.count:,} classes. Give target=, the one to lead inputs into."
            )
        score = "probability" if task.gives_probabilities else "log_odds"
        self.scorer = task.scorer(
            outputs, len(data), target=1 if target is None else target, score=score
        )
        self.log_odds = self._log_odds(outputs, len(data))
        self._check_gradient(data[: min(_PROBED, self.batch_size)])

    def __call__(self, x: Tensor) -> Tensor:
        """``(m,)`` on the CPU, with gradients. Call it inside ``network.running``."""
        return torch.cat(
            [self._log_odds(self.network(b), len(b)) for b in x.split(self.batch_size)]
        )

    def _log_odds(self, output: Output, rows: int) -> Tensor:
        scores = self.scorer(output, rows)
        return (scores.logit(_SUREST) if self.scorer.task.gives_probabilities else scores).float()

    def score(self, x: Tensor) -> Tensor:
        """``(m,)``, without gradients."""
        with self.network.running():
            return torch.cat(list(in_batches(len(x), self.batch_size, lambda rows: self(x[rows]))))

    def gradient(self, x: Tensor) -> Tensor:
        """The gradient of each input's log-odds."""

        def work(rows: slice) -> Tensor:
            batch = x[rows].clone().requires_grad_()
            return torch.autograd.grad(self(batch).sum(), batch)[0]

        with self.network.running(gradients=True):
            return torch.cat(list(in_batches(len(x), self.batch_size, work)))

    def _check_gradient(self, probed: Tensor) -> None:
        try:
            gradient = self.gradient(probed)
        except (RuntimeError, ConceptLensError) as error:
            if is_out_of_memory(error):
                raise
            raise ConceptLensError(
                "DISSECT trains on the model's gradient, and none reaches the input. Give a "
                "PyTorch model that does not detach its input or call NumPy."
            ) from error
        if not gradient.any():
            raise ConceptLensError(
                "The model's gradient is zero on the first inputs, so DISSECT has nothing to "
                "follow. Give a model that returns logits and does not round its input."
            )


def requests(log_odds: Tensor, shares: Tensor) -> Tensor:
    """The probabilities that lie ``shares`` of the way from the input's own to the highest."""
    own = log_odds.sigmoid()
    return own + shares * (HIGHEST_REQUEST - own)


def overlaps(edits: Tensor, gradients: Tensor) -> Tensor:
    """``(K, K)``: the mean |cosine| between the concepts' edit × gradient, both ``(m, K, ...)``.

    The edits alone could be made to differ by changing something that the classifier ignores.
    """
    units = functional.normalize((edits * gradients).flatten(2), dim=-1, eps=_SHORTEST_EDIT)
    return (units @ units.mT).abs().mean(0) * (1 - torch.eye(edits.shape[1], device=edits.device))


class Generator(nn.Module):
    """Edits inputs along each of ``concepts`` directions, given the ``data`` to learn from."""

    unit: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self, data: Tensor, log_odds: Tensor, concepts: int, seed: int, *, is_image: bool
    ) -> None:
        super().__init__()
        self.concepts, self._seed = concepts, seed
        self._usual_gap = float(log_odds.std().clamp_min(1))
        self.register_buffer("unit", unit_of(data, is_image=is_image))
        axes = (0, 2, 3) if is_image else (0,)
        self.register_buffer("low", data.amin(axes, keepdim=True))
        self.register_buffer("high", data.amax(axes, keepdim=True))
        with seeded_torch(seed, "generator", wait=True):
            self.vae = vae_for(data, _unconditional(data), is_image=is_image)
            latents = self.vae.latents
            self.directions = nn.Parameter(_START_NOISE * torch.randn(concepts, latents))
            self.bends = _starting_at_zero(latents, concepts * latents)
            self.gains = _starting_at_zero(latents + 2, concepts)
            self.disentangler = nn.Linear(latents, concepts)

    def forward(
        self, x: Tensor, log_odds: Tensor, wanted: Tensor, stretch: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The edited inputs ``(m, K, ...)`` for the ``wanted`` log-odds, and the codes' shifts."""
        z = self._encode(x)
        gap = (wanted - log_odds) / self._usual_gap
        facts = torch.stack([gap, wanted / _USUAL_LOG_ODDS], 1)
        log_gains = _LARGEST_LOG_GAIN * (self.gains(torch.cat([z, facts], 1)) / _DAMPING).tanh()
        lengths = stretch * gap[:, None] * log_gains.exp()
        bends = self.bends(z).unflatten(1, self.directions.shape) / _DAMPING
        shifts = lengths[..., None] * (self.directions + bends)
        moved = self._decode((z[:, None] + shifts).flatten(0, 1)).unflatten(0, shifts.shape[:2])
        edited = moved + (x - self._decode(z))[:, None]
        # An input that is itself out of range stays as it is.
        low, high = torch.minimum(self.low, x)[:, None], torch.maximum(self.high, x)[:, None]
        return edited.clamp(low, high), shifts

    @torch.no_grad()
    def edited(self, x: Tensor, log_odds: Tensor, wanted: Tensor) -> Tensor:
        """``(m, K, ...)`` for the ``wanted`` log-odds, on the CPU, with no correction."""
        edited: Tensor = self(*(each.to(self.unit.device) for each in (x, log_odds, wanted)))[0]
        return edited.cpu()

    @torch.no_grad()
    def corrected(
        self, classifier: Classifier, x: Tensor, log_odds: Tensor, wanted: Tensor
    ) -> Tensor:
        """As ``edited``, with each step's length corrected against the model.

        Bisection rescales each step, by at most two either way, to meet the request. Asking that
        precision of training instead makes the concepts borrow from each other.
        """
        x, log_odds, wanted = (each.to(self.unit.device) for each in (x, log_odds, wanted))
        powers = x.new_zeros(len(x), self.concepts)
        for turn in range(1, _CORRECTIONS + 1):
            reached = classifier.score(self(x, log_odds, wanted, 2**powers)[0].flatten(0, 1))
            powers += (wanted[:, None] - reached.view_as(powers).to(powers)).sign() / 2**turn
        edited: Tensor = self(x, log_odds, wanted, 2**powers)[0]
        return edited.cpu()

    def learn_inputs(self, data: Tensor, steps: int, *, progress: bool) -> None:
        """Train the autoencoder, and freeze it."""

        def warming(rows: Tensor, step: int) -> tuple[Tensor, Tensor, float]:
            x = data[rows]
            warmth = min(step / steps / _DIVERGENCE_WARM_UP, 1)
            return x, _unconditional(x), _DIVERGENCE * warmth

        epochs = epochs_for(steps, len(data), BATCH)
        self.vae.fit(warming, len(data), epochs, seed=self._seed, progress=progress)
        self.vae.requires_grad_(False)

    def learn_concepts(
        self,
        classifier: Classifier,
        starts: Tensor,
        log_odds: Tensor,
        steps: int,
        *,
        progress: bool,
    ) -> None:
        """Train the directions on ``starts``, the inputs outside the class."""
        device = self.unit.device
        step = itertools.count()
        self._start_directions(classifier, starts[:_CLUSTERED])

        def loss(rows: Tensor) -> Tensor:
            done = next(step) / steps
            # Bent too early, a concept settles on different factors for different inputs.
            self.bends.requires_grad_(done > _STRAIGHT)
            shares = _LEAST_REQUEST + (1 - _LEAST_REQUEST) * torch.rand(len(rows))
            wanted = requests(log_odds[rows], shares).logit()
            x, own, wanted = (each.to(device) for each in (starts[rows], log_odds[rows], wanted))
            terms = self._losses(classifier, x, own, wanted)
            # At full weight from the start, the penalties would shrink the edits to nothing.
            penalty = sum(weight * terms[name] for name, weight in _PENALTIES.items())
            return terms["request"] + min(done / _WARM_UP, 1) * penalty

        size = max(min(_EDITS_IN_A_BATCH, classifier.batch_size) // self.concepts, 1)
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        with classifier.network.running(gradients=True):
            train(
                loss,
                torch.optim.Adam(weights, _RATE, betas=_BETAS, fused=True),
                examples=len(starts),
                epochs=epochs_for(steps, len(starts), size),
                batch_size=size,
                seed=self._seed,
                progress=progress,
                description="Learning the concepts",
                anneal=True,
            )

    def _start_directions(self, classifier: Classifier, starts: Tensor) -> None:
        """Start the directions at the centres of clusters of the classifier's gradients in z.

        From random directions, all concepts tend to settle on the one that is easiest to change.
        """
        slopes = []
        for x in starts.split(BATCH):
            outer = classifier.gradient(x).to(self.unit)
            z = self._encode(x.to(self.unit))
            slopes.append(torch.autograd.functional.vjp(self._decode, z, outer)[1].cpu())
        units = functional.normalize(torch.cat(slopes), dim=1).numpy()
        random = generator(self._seed, "first directions")
        units = units + random.normal(0, _CLUSTER_NOISE, units.shape)
        clusters = KMeans(
            self.concepts, n_init=_CLUSTER_STARTS, random_state=int(random.integers(2**31))
        )
        centres = torch.from_numpy(clusters.fit(units).cluster_centers_).to(self.unit)
        self.directions.data += functional.normalize(centres, dim=1)

    def _losses(
        self, classifier: Classifier, x: Tensor, own: Tensor, wanted: Tensor
    ) -> dict[str, Tensor]:
        edited, shifts = self(x, own, wanted)
        flat = edited.flatten(0, 1)
        reached = classifier(flat).to(x.device).view(len(x), -1)
        (gradients,) = torch.autograd.grad(reached.sum(), edited, retain_graph=True)
        sizes = ((edited - x[:, None]) / self.unit).flatten(2).abs() + _SIZE_FLOOR
        # The disentangler sees the edited input's own code, not the shift that was asked for.
        seen = self._encode(flat).view_as(shifts) - self._encode(x)[:, None]
        names = self.disentangler(functional.normalize(seen, dim=-1, eps=_SHORTEST_SHIFT))
        truth = torch.arange(self.concepts, device=x.device).expand(len(x), -1)
        # Relative to the distance to go, so that the balance holds for a model of any confidence.
        aims = wanted[:, None].expand_as(reached)
        missed = functional.smooth_l1_loss(reached, aims, beta=_HUBER_WIDTH)
        return {
            "request": missed * _REQUEST / self._usual_gap,
            "size": sizes.mean(),
            "shift": shifts.square().sum(-1).mean(),
            "spread": (sizes.mean(-1).log() - sizes.square().mean(-1).log() / 2).mean(),
            "overlap": overlaps(edited - x[:, None], gradients).sum(1).mean(),
            "naming": functional.cross_entropy(names.mT, truth),
        }

    def _encode(self, x: Tensor) -> Tensor:
        return self.vae.encode(x, _unconditional(x))[0]

    def _decode(self, z: Tensor) -> Tensor:
        return self.vae.decode(z, _unconditional(z))


def unit_of(data: Tensor, *, is_image: bool) -> Tensor:
    """What a change is measured in: one standard deviation for all pixels, or one per feature."""
    variances = data.var(0)
    spread = (variances.mean() if is_image else variances).sqrt()
    return torch.where(spread > 0, spread, 1)


def epochs_for(steps: int, examples: int, batch_size: int) -> int:
    return max(round(steps / math.ceil(examples / batch_size)), 1)


def _unconditional(batch: Tensor) -> Tensor:
    return batch.new_ones(len(batch), 1)


def _starting_at_zero(inputs: int, outputs: int) -> nn.Sequential:
    last = nn.Linear(_HIDDEN, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, _HIDDEN), nn.SiLU(), last)
