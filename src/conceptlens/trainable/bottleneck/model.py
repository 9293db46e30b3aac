"""The concept bottleneck model of Koh et al. (2020).

For each of the u units (see ``vocabulary``), the concept activation is the log-odds that it is on,
or a standardised value if it is continuous. A *reading* is what the head is given.
"""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.nn import functional

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.seeding import seeded_torch
from conceptlens.inputs.classes import classes_in_training
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.batches import Batch, is_pairs, is_text, is_tokenized
from conceptlens.network.tasks.softmax import Softmax
from conceptlens.readers.bundle import ModelBundle
from conceptlens.trainable.annotations import ConceptLabels, class_positions
from conceptlens.trainable.bottleneck import backbones
from conceptlens.trainable.bottleneck.vocabulary import Vocabulary, choice_names
from conceptlens.trainable.fitting import check_positive

REGIMES = ("independent", "sequential", "joint")
_TAIL = 0.05  # Koh et al. correct a concept to the 5th or 95th percentile of its log-odds.
_START_SCALE = 0.01  # Of the usual first weights; see ``_near_zero``.


class ConceptBottleneck(nn.Module):
    """A classifier that predicts through named concepts, which a person can correct.

    Its steps are: backbone → linear layer → concept activations → head → class logits.

    Args:
        backbone: any module that returns ``features`` numbers per example.
        concepts: names of binary concepts; or a dictionary from each name to ``"binary"``,
            ``"continuous"``, or the list of a group's mutually exclusive options.
        classes: their number, or their names.
        regime: how the head is trained. An ``"independent"`` head learns from the true concepts,
            and is then given predicted probabilities. A ``"sequential"`` head learns from predicted
            log-odds. So does a ``"joint"`` head, whose loss also trains the layers before it.
        head: a module from ``(m, u)`` to ``(m, classes)``, where u counts one per concept, or one
            per option for a group. It is linear by default.
        tokenizer: lets every call take sentences. A Hugging Face backbone finds its own.
        seed: for the initial weights.

    Attributes:
        backbone: the module from inputs to features.
        concept_layer: the linear layer from features to concept activations.
        head: the module from concept activations to class logits.
        classes: the classes' names.

    Examples:
        >>> concepts = {"striped": "binary", "colour": ["black", "brown", "white"]}
        >>> model = cl.ConceptBottleneck(nn.Linear(5, 8), features=8, concepts=concepts, classes=2)
        >>> predicted = model.predict_concepts(torch.randn(4, 5))  # Train it with fit_bottleneck.
        >>> {name: tuple(values.shape) for name, values in predicted.items()}
        {'striped': (4,), 'colour': (4, 3)}
    """

    absent: torch.Tensor
    present: torch.Tensor
    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        backbone: nn.Module,
        *,
        features: int,
        concepts: Sequence[str] | Mapping[str, str | Sequence[str]],
        classes: int | Sequence[str],
        regime: str = "independent",
        head: nn.Module | None = None,
        tokenizer: Tokenizer | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_choice("regime", regime, REGIMES)
        if not isinstance(backbone, nn.Module):
            raise ConceptLensError(
                f"The backbone is a {type(backbone).__name__}. Give a PyTorch module, "
                "or nn.Identity() if the inputs are features already."
            )
        if isinstance(classes, Integral):
            classes = [f"class {k}" for k in range(check_count("classes", classes, least=2))]
        self.backbone = backbone
        self.regime = regime
        self._vocabulary = Vocabulary(concepts)
        self.classes = choice_names("classes", classes)
        self._tokenizer = backbones.network_of(backbone, tokenizer).bundle.tokenizer
        units = len(self._vocabulary.owner)
        with seeded_torch(seed, "bottleneck", wait=True):
            self.concept_layer = _near_zero(check_count("features", features), units)
            self.head = _near_zero(units, len(self.classes)) if head is None else head
        # The readings that a correction writes. Log-odds have none until they are calibrated.
        off, on = (0.0, 1.0) if regime == "independent" else (torch.nan, torch.nan)
        for name, value in {"absent": off, "present": on, "centre": 0.0, "scale": 1.0}.items():
            self.register_buffer(name, torch.full((units,), value))

    @property
    def names(self) -> tuple[str, ...]:
        """The concepts, in the order of the labels' columns."""
        return self._vocabulary.names

    def forward(self, x: Batch, *, corrections: ConceptLabels | None = None) -> torch.Tensor:
        """Class logits ``(m, classes)``.

        Args:
            corrections: a dictionary from names to one value, or to one for each example; or
                concept labels ``(m, k)``. NaN keeps the model's own prediction.
        """
        activations = self._activations(self._features(x))
        readings = self._readings(activations)
        if corrections is not None:
            readings = self._corrected(readings, self._targets(corrections, len(activations)))
        return self._classify(readings)

    def predict_concepts(self, x: Batch) -> dict[str, torch.Tensor]:
        """For each concept: its probability or value ``(m,)``, or a group's ``(m, options)``."""
        values = self._values(self._activations(self._features(x)))
        pairs = zip(self.names, self._vocabulary.units, strict=True)
        return {name: values[:, units].squeeze(1) for name, units in pairs}

    def loss(
        self,
        x: Batch,
        concept_labels: ConceptLabels,
        labels: ArrayLike,
        *,
        concept_weight: float = 1.0,
    ) -> torch.Tensor:
        """The regime's loss on a batch, (L_y + λ Σ_j L_j) / (1 + λk) with λ = ``concept_weight``.

        L_j is concept j's cross-entropy or squared error, averaged over its known labels. Only in
        the joint regime does the class loss L_y train the concept layer and the backbone.
        """
        activations = self._activations(self._features(x))
        classes = class_positions(labels, self.classes, len(activations))
        return self._loss(
            activations, self._targets(concept_labels, len(activations)), classes, concept_weight
        )

    def standardise(self, concept_labels: ConceptLabels) -> None:
        """Before training: check that each concept varies, and scale the continuous ones.

        An untrained model also starts each concept at its base rate, which rare ones need.
        """
        labels = self._vocabulary.labels(concept_labels)
        self._vocabulary.check_learnable(labels)
        targets = self._vocabulary.targets(labels)
        continuous = self._vocabulary.continuous
        self.centre.copy_(torch.from_numpy(np.where(continuous, np.nanmean(targets, axis=0), 0)))
        self.scale.copy_(torch.from_numpy(np.where(continuous, np.nanstd(targets, axis=0), 1)))
        if not self.concept_layer.bias.any():
            rates = np.where(continuous, 0.5, np.nanmean(targets, axis=0))
            start = np.log(rates / np.where(self._vocabulary.grouped, 1, 1 - rates))
            self.concept_layer.bias.detach().copy_(torch.from_numpy(start))

    def calibrate(
        self,
        inputs: Inputs,
        concept_labels: ConceptLabels,
        *,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        """After training: find the log-odds that a correction sets a concept to.

        Call it on the training split. Absent and present are the 5th and 95th percentiles of the
        predicted log-odds. For a state that under a tenth of the examples have, that percentile
        could mean the opposite state, so the median over those examples is used.
        """
        examples = self._examples(inputs, batch_size)
        labels = self._vocabulary.labels(concept_labels, len(examples))
        self._vocabulary.check_learnable(labels)
        if self.regime != "independent":
            features = backbones.read_features(self.backbone, examples, progress=progress)
            self._calibrate(self._activations(features), labels)

    def _calibrate(self, activations: torch.Tensor, labels: np.ndarray) -> None:
        if self.regime == "independent":
            return
        found = activations.detach().cpu().double().numpy()
        targets = self._vocabulary.targets(labels)
        for state, written, quantile in ((0, self.absent, _TAIL), (1, self.present, 1 - _TAIL)):
            values = np.quantile(found, quantile, axis=0)
            chances = targets if state else 1 - targets
            rare = np.nanmean(chances, axis=0) < 2 * _TAIL
            for unit in np.flatnonzero(rare & ~self._vocabulary.continuous):
                weights = np.nan_to_num(chances[:, unit])
                values[unit] = np.quantile(
                    found[:, unit], 0.5, weights=weights, method="inverted_cdf"
                )
            written.copy_(torch.from_numpy(values))

    def _examples(
        self, inputs: Inputs, batch_size: int | None, seed: int = 0, labels: Any = None
    ) -> Examples:
        network = backbones.network_of(self.backbone, self._tokenizer, batch_size)
        if labels is not None:
            return Examples.with_labels(network, inputs, labels, seed=seed)
        return Examples(network, inputs, name="the inputs", labelled=True, seed=seed)

    def _positions(self, examples: Examples) -> torch.Tensor:
        """``(m,)``: the class of each labelled example, by its position in ``classes``."""
        bundle = ModelBundle(model=self, name="the bottleneck", class_names=self.classes)
        task = Softmax(bundle=bundle, width=len(self.classes), precision=0)
        return torch.from_numpy(classes_in_training(examples, task).indices)

    def _features(self, x: Batch) -> torch.Tensor:
        if not (is_text(x) or is_pairs(x) or is_tokenized(x)):
            return backbones.as_features(backbones.call(self.backbone, x), x)
        network = backbones.network_of(self.backbone, self._tokenizer)
        return backbones.features_of(self.backbone, network, x)

    def _activations(self, features: torch.Tensor) -> torch.Tensor:
        if features.shape[1] != self.concept_layer.in_features:
            raise ConceptLensError(
                f"The backbone gives {features.shape[1]} numbers per example, not "
                f"{self.concept_layer.in_features}. Pass features={features.shape[1]}."
            )
        logits = self.concept_layer(features.to(self.concept_layer.weight))
        activations = logits.clone()
        for units in self._vocabulary.groups:
            itself = torch.eye(units.stop - units.start, dtype=torch.bool, device=logits.device)
            others = logits[:, None, units].masked_fill(itself, -torch.inf).logsumexp(dim=2)
            activations[:, units] = logits[:, units] - others
        return activations

    @property
    def _continuous(self) -> torch.Tensor:
        return torch.from_numpy(self._vocabulary.continuous).to(self.centre.device)

    def _values(self, activations: torch.Tensor) -> torch.Tensor:
        return torch.where(
            self._continuous, self.centre + self.scale * activations, activations.sigmoid()
        )

    def _readings(self, activations: torch.Tensor) -> torch.Tensor:
        if self.regime != "independent":
            return activations
        return torch.where(self._continuous, activations, activations.sigmoid())

    def _targets(self, concept_labels: ConceptLabels, rows: int) -> torch.Tensor:
        targets = self._vocabulary.targets(self._vocabulary.labels(concept_labels, rows))
        return (torch.from_numpy(targets).to(self.centre) - self.centre) / self.scale

    def _corrected(self, readings: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        written = self.absent.lerp(self.present, targets)
        written = torch.where(self._continuous, targets, written)
        known = ~targets.isnan()
        if written[known].isnan().any():
            raise ConceptLensError(
                f"This {self.regime} model is not calibrated, so the log-odds that stand for a "
                "present and an absent concept are not known yet. After training, call "
                "model.calibrate(inputs, concept_labels) with the training set."
            )
        return torch.where(known, written, readings)

    def _classify(self, readings: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(readings)
        if logits.shape != (len(readings), len(self.classes)):
            raise ConceptLensError(
                f"The head returns shape {tuple(logits.shape)}. "
                f"Give one that returns a logit for each of the {len(self.classes)} classes."
            )
        return logits

    def _training_readings(self, activations: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The readings that the head learns from. Predictions stand in for missing labels."""
        readings = self._readings(activations if self.regime == "joint" else activations.detach())
        return self._corrected(readings, targets) if self.regime == "independent" else readings

    def _concept_loss(self, activations: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        known, targets = ~targets.isnan(), targets.nan_to_num()
        # In a group, the true option's term alone is the softmax cross-entropy.
        entropy = functional.binary_cross_entropy_with_logits(
            activations, targets, reduction="none"
        )
        entropy = entropy * torch.where(known.new_tensor(self._vocabulary.grouped), targets, 1)
        each = torch.where(self._continuous, (activations - targets) ** 2, entropy)
        return ((each * known).sum(dim=0) / known.sum(dim=0).clamp(min=1)).sum()

    def _loss(
        self, activations: torch.Tensor, targets: torch.Tensor, classes: torch.Tensor, weight: float
    ) -> torch.Tensor:
        check_positive("concept_weight", weight)
        logits = self._classify(self._training_readings(activations, targets))
        task = functional.cross_entropy(logits, classes.to(logits.device))
        concepts = self._concept_loss(activations, targets)
        return (task + weight * concepts) / (1 + weight * len(self.names))


def _near_zero(inputs: int, outputs: int) -> nn.Linear:
    """A layer that starts near zero. A random joint head can teach a concept its own opposite."""
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.mul_(_START_SCALE)
        layer.bias.zero_()
    return layer


def check_bottleneck(model: object) -> None:
    """Refuse any other model."""
    if not isinstance(model, ConceptBottleneck):
        raise ConceptLensError(
            f"The model is a {type(model).__name__}. Give a ConceptBottleneck; "
            "posthoc_bottleneck makes one from a trained model."
        )
