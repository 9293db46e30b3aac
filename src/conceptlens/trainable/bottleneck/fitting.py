"""Training a bottleneck, from the start or on a frozen model's concepts."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import with_notes
from conceptlens.directions.checks import concept_layer
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.sets import open_inputs
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.network.training import train
from conceptlens.readers.bundle import Model
from conceptlens.trainable.annotations import ConceptLabels
from conceptlens.trainable.bottleneck import backbones
from conceptlens.trainable.bottleneck.model import ConceptBottleneck, check_bottleneck
from conceptlens.trainable.fitting import batches_at, check_positive

# Training settings. They are defaults that work, and have no other source.
_EPOCHS = 30
_RATE = 1e-3  # Adam's own default.
# On frozen features a step is cheap, and 30 epochs of a small set leave the layer undertrained.
_FROZEN_STEPS = 1000
_FROZEN_RATE = 0.05  # Over √features, since Adam moves every weight at once.
# The head is small and its inputs are fixed, so it takes large batches at a high rate.
_HEAD_STEPS = 400
_HEAD_LEAST_EPOCHS = 10
_HEAD_BATCH = 256
_HEAD_RATE = 0.03
_HEAD_DECAY = 1e-4  # It keeps the weights finite when the concepts separate the classes.


@with_notes
def fit_bottleneck(
    model: ConceptBottleneck,
    inputs: Inputs,
    concept_labels: ConceptLabels,
    labels: ArrayLike,
    *,
    epochs: int | None = None,
    learning_rate: float | None = None,
    concept_weight: float = 1.0,
    batch_size: int = 64,
    seed: int = 0,
    progress: bool = True,
) -> ConceptBottleneck:
    """Train ``model`` in its regime with Adam, calibrate it, and return it in evaluation mode.

    A joint model minimises ``model.loss``. The others learn the concepts first and then the head.
    A backbone with no trainable weights is run only once, and the concept layer is then fitted
    afresh to its standardised features.

    Args:
        concept_labels: ``(m, k)``, or a table or dictionary by name; NaN where unknown.
        labels: ``(m,)``, classes by position or name.
        epochs: by default 30; on a frozen backbone, more if 1,000 steps need it.
        learning_rate: by default 0.001; on a frozen backbone, 0.05 / √features.
        concept_weight: the weight λ of the concepts' loss in the joint regime.

    Examples:
        >>> inputs = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])  # Also the concept labels.
        >>> labels = [0, 0, 0, 1]  # A zebra is striped and has legs.
        >>> names = ["striped", "legs"]
        >>> model = cl.ConceptBottleneck(nn.Identity(), features=2, concepts=names, classes=2)
        >>> model = cl.fit_bottleneck(model, inputs, inputs, labels, epochs=200)
        >>> model(inputs).argmax(dim=1).tolist()
        [0, 0, 0, 1]
        >>> model(inputs, corrections={"striped": 1}).argmax(dim=1).tolist()
        [0, 1, 0, 1]
    """
    check_bottleneck(model)
    if not model.concept_layer.weight.requires_grad:
        raise ConceptLensError(
            "The concept layer is frozen, as posthoc_bottleneck leaves it. "
            "To train it, call model.concept_layer.requires_grad_()."
        )
    frozen = backbones.is_frozen(model.backbone)
    examples = model._examples(inputs, batch_size, seed, labels)
    known = model._vocabulary.labels(concept_labels, len(examples))
    classes = model._positions(examples)
    if epochs is None:
        batches = math.ceil(len(examples) / batch_size)
        epochs = max(_EPOCHS, _FROZEN_STEPS // batches) if frozen else _EPOCHS
    if learning_rate is None:
        learning_rate = _FROZEN_RATE / model.concept_layer.in_features**0.5 if frozen else _RATE
    check_count("epochs", epochs)
    check_positive("learning_rate", learning_rate)
    check_positive("concept_weight", concept_weight)
    model._vocabulary.check_learnable(known)

    def learn(features: Callable[[torch.Tensor], torch.Tensor]) -> None:
        model.standardise(known)
        targets = model._targets(known, len(examples))

        def loss(rows: torch.Tensor) -> torch.Tensor:
            activations = model._activations(features(rows))
            if model.regime == "joint":
                return model._loss(activations, targets[rows], classes[rows], concept_weight)
            return model._concept_loss(activations, targets[rows])

        model.train()
        train(
            loss,
            torch.optim.Adam(model.parameters(), learning_rate),
            examples=len(examples),
            epochs=epochs,
            batch_size=batch_size,
            seed=seed,
            progress=progress,
            description="Training the bottleneck",
            anneal=True,
        )
        model.eval()

    if frozen:
        features = backbones.read_features(model.backbone, examples, progress=progress)
        model._activations(features[:1])  # Refuses the wrong width before any weight changes.
        with _standardised(features, model.concept_layer) as standard:
            learn(standard.__getitem__)
    else:
        run = partial(backbones.features_of, model.backbone, examples.network)
        learn(lambda rows: torch.cat([run(batch) for batch in batches_at(examples, rows)]))
        features = backbones.read_features(model.backbone, examples, progress=progress)
    activations = model._activations(features).detach()
    if model.regime != "joint":
        readings = model._training_readings(activations, model._targets(known, len(examples)))
        _fit_head(model, readings, classes, seed, progress)
    model._calibrate(activations, known)
    return model


@with_notes
def posthoc_bottleneck(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike,
    *,
    concepts: Concepts,
    concept_labels: ConceptLabels | None = None,
    classes: int | Sequence[str] | None = None,
    tokenizer: Tokenizer | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> ConceptBottleneck:
    """Turn a trained model into a bottleneck over ``concepts`` (Yuksekgonul et al., 2023).

    The model stays frozen. Its activations are projected onto the concepts' directions, and a
    linear head learns the classes from those concept activations.

    Args:
        concept_labels: values from 0 to 1, or NaN. With them each concept is binary, and its
            log-odds are a linear function of its projection. Without them it is continuous: the
            projection itself.
        classes: their number or names; by default, those in the labels.

    Examples:
        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 2))
        >>> striped = cl.Concepts([[1, 0]], names=["striped"], layer="0")
        >>> inputs = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
        >>> labels = ["horse", "horse", "zebra", "zebra"]
        >>> bottleneck = cl.posthoc_bottleneck(model, inputs, labels, concepts=striped)
        >>> [bottleneck.classes[k] for k in bottleneck(inputs).argmax(dim=1)]
        ['horse', 'horse', 'zebra', 'zebra']
    """
    examples = open_inputs(model, inputs, tokenizer, batch_size, seed, labels=labels)
    concept_layer(examples, concepts, independent=False)
    kind = "continuous" if concept_labels is None else "binary"
    if classes is None:
        classes = examples.class_names or _classes_in(np.array(examples.labels))
    result = ConceptBottleneck(
        backbones.Projections(examples.network, concepts),
        features=len(concepts),
        concepts=dict.fromkeys(concepts.names, kind),
        classes=classes,
        regime="sequential",
        seed=seed,
    ).to(examples.network.device)
    positions = result._positions(examples)
    if concept_labels is not None:
        concept_labels = result._vocabulary.labels(concept_labels, len(examples))
        result.standardise(concept_labels)
    projections = backbones.read_features(result.backbone, examples, progress=progress)
    along = projections.double().numpy()
    is_constant = np.ptp(along, axis=0) == 0
    if is_constant.any():
        name = concepts.names[is_constant.argmax()]
        raise ConceptLensError(
            f"Every input has the same activation of the concept {name!r}, so it "
            "cannot help to predict. Add inputs that contain it, or leave it out."
        )
    slopes, offsets = _lines(along, concept_labels)
    if concept_labels is None:
        concept_labels = along
        result.standardise(concept_labels)
    with torch.no_grad():
        result.concept_layer.weight.copy_(torch.from_numpy(np.diag(slopes)))
        result.concept_layer.bias.copy_(torch.from_numpy(offsets))
    activations = result._activations(projections).detach()
    result.concept_layer.requires_grad_(False)
    _fit_head(result, activations, positions, seed, progress)
    result._calibrate(activations, concept_labels)
    return result


@contextmanager
def _standardised(features: torch.Tensor, layer: torch.nn.Linear) -> Iterator[torch.Tensor]:
    """Clear ``layer`` to learn from standardised features; then make it take the raw ones."""
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    if (features == features[0]).all():
        raise ConceptLensError(
            "The backbone gives every input the same features. Check the backbone and the inputs."
        )
    centre, spread = features.mean(dim=0), features.std(dim=0, correction=0)
    # A feature that hardly varies must not be blown up to the size of the others.
    spread = spread.clamp(min=spread[(features != features[0]).any(dim=0)].median())
    weight, bias = layer.weight.detach().zero_(), layer.bias.detach().zero_()
    yield (features - centre) / spread
    weight /= spread.to(weight)
    bias -= weight @ centre.to(weight)


def _fit_head(
    model: ConceptBottleneck,
    readings: torch.Tensor,
    classes: torch.Tensor,
    seed: int,
    progress: bool,
) -> None:
    classes = classes.to(readings.device)
    batches = math.ceil(len(readings) / _HEAD_BATCH)
    model.head.train()
    train(
        lambda rows: functional.cross_entropy(model._classify(readings[rows]), classes[rows]),
        torch.optim.Adam(model.head.parameters(), _HEAD_RATE, weight_decay=_HEAD_DECAY),
        examples=len(readings),
        epochs=max(_HEAD_STEPS // batches, _HEAD_LEAST_EPOCHS),
        batch_size=_HEAD_BATCH,
        seed=seed,
        progress=progress,
        description="Training the head",
        anneal=True,
    )
    model.eval()


def _classes_in(labels: np.ndarray) -> int | list[str]:
    if labels.dtype.kind in "biuf":
        return max(int(labels.max()) + 1, 2)
    return sorted(set(map(str, labels)))


def _lines(along: np.ndarray, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Slopes and offsets from projections to log-odds, or without labels to standardised values."""
    from sklearn.linear_model import LogisticRegression

    mean, spread = along.mean(axis=0), along.std(axis=0)
    slopes, offsets = np.ones_like(mean), np.zeros_like(mean)
    for k, column in enumerate(() if labels is None else labels.T):
        known = ~np.isnan(column)
        standard = (along[known, k, None] - mean[k]) / spread[k]
        # Each example counts once as absent and once as present, so labels may be probabilities.
        states = np.repeat([0, 1], known.sum())
        weights = np.r_[1 - column[known], column[known]]
        line = LogisticRegression().fit(np.tile(standard, (2, 1)), states, sample_weight=weights)
        slopes[k], offsets[k] = line.coef_.item(), line.intercept_.item()
    return slopes / spread, offsets - slopes * mean / spread
