"""Looking into a trained bottleneck: one prediction, and the worth of corrections."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.inputs.types import Example, Inputs
from conceptlens.network.network import Network
from conceptlens.trainable.annotations import ConceptLabels
from conceptlens.trainable.bottleneck import backbones
from conceptlens.trainable.bottleneck.model import ConceptBottleneck, check_bottleneck
from conceptlens.trainable.bottleneck.results import BottleneckPrediction, InterventionCurve
from conceptlens.trainable.bottleneck.vocabulary import Vocabulary


@with_notes
def intervention_curve(
    model: ConceptBottleneck,
    inputs: Inputs,
    concept_labels: ConceptLabels,
    labels: ArrayLike,
    *,
    repeats: int = 5,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> InterventionCurve:
    """Measure accuracy as more and more concepts are corrected to their true values.

    Concepts are corrected in a random order, and also with the most uncertain first. The most
    uncertain concept is the one whose likeliest option has the lowest probability; continuous
    concepts come last. A concept without a label is skipped.

    Args:
        repeats: the number of random orders.

    Examples:
        The class is the concept, but half of the inputs mislead the model about it.

        >>> model = cl.ConceptBottleneck(nn.Identity(), features=1, concepts=["striped"], classes=2)
        >>> truth, labels = torch.tensor([[0.0], [0], [1], [1]]), [0, 0, 1, 1]
        >>> model = cl.fit_bottleneck(model, truth, truth, labels, epochs=100)
        >>> misleading = torch.tensor([[0.0], [1], [0], [1]])
        >>> cl.intervention_curve(model, misleading, truth, labels).uncertain.tolist()
        [0.5, 1.0]
    """
    check_bottleneck(model)
    check_count("repeats", repeats)
    vocabulary = model._vocabulary
    shuffler = generator(seed, "intervention order")
    examples = model._examples(inputs, batch_size, labels=labels)
    known = vocabulary.labels(concept_labels, len(examples))
    classes = model._positions(examples).numpy()
    missing = np.isnan(known)
    if missing.all():
        raise ConceptLensError("Every concept label is missing. Give some to correct with.")
    targets = model._targets(known, len(examples))
    truth = model._corrected(torch.zeros_like(targets), targets)
    activations = model._activations(
        backbones.read_features(model.backbone, examples, progress=progress)
    )
    readings = model._readings(activations.detach())
    truth = torch.where(targets.isnan(), readings, truth)

    def curve(priority: np.ndarray) -> list[float]:
        order = np.argsort(np.where(missing, np.inf, priority), axis=1, kind="stable")
        turn = torch.from_numpy(order.argsort(axis=1)[:, vocabulary.owner]).to(truth.device)
        accuracies = []
        for count in range(len(model.names) + 1):
            logits = model._classify(torch.where(turn < count, truth, readings))
            accuracies.append(float(np.mean(logits.argmax(dim=1).cpu().numpy() == classes)))
        advance(1)
        return accuracies

    with (
        Network(model.head).running(),
        track("Correcting concepts", repeats + 1, enabled=progress) as advance,
    ):
        uncertain = curve(_certainty(vocabulary, _array(activations)))
        random = [curve(shuffler.random(known.shape)) for _ in range(repeats)]
    if missing.any():
        note_doubt(
            f"{missing.sum():,} of {missing.size:,} concept labels are missing, "
            "and stay uncorrected."
        )
    return InterventionCurve(
        random=np.array(random),
        uncertain=np.array(uncertain),
        inputs=len(examples),
        regime=model.regime,
        seed=seed,
    )


@with_notes
def explain_bottleneck(
    model: ConceptBottleneck, x: Example, *, batch_size: int | None = None, progress: bool = True
) -> BottleneckPrediction:
    """Explain a bottleneck's prediction for one sample ``x`` (no batch axis) by its concepts.

    Examples:
        >>> model = cl.ConceptBottleneck(
        ...     nn.Identity(), features=1, concepts=["striped"], classes=["horse", "zebra"]
        ... )
        >>> inputs = torch.tensor([[0.0], [1.0]])
        >>> model = cl.fit_bottleneck(model, inputs, inputs, ["horse", "zebra"], epochs=100)
        >>> print(cl.explain_bottleneck(model, inputs[1]).summary())
        The model predicts “zebra” (...%). Its strongest reason against “horse” is “striped: yes”.
    """
    check_bottleneck(model)
    inputs: Inputs = [x]
    rows = 1
    if isinstance(x, torch.Tensor | np.ndarray):
        inputs = x[None]
        rows = len(x)
    examples = model._examples(inputs, batch_size)
    features = backbones.read_features(model.backbone, examples, progress=progress)
    if rows > 1 and features.shape[1] == rows * model.concept_layer.in_features:
        raise ConceptLensError(f"x contains {rows} samples. Give one, without a batch axis.")
    with Network(model.head).running():
        activations = model._activations(features)
        readings = model._readings(activations)
        model._corrected(readings, torch.zeros_like(readings))  # Refuses an uncalibrated model.
        logits = model._classify(readings)
    weight = bias = None
    if type(model.head) is torch.nn.Linear:
        weight = _array(model.head.weight)
        bias = np.zeros(len(weight)) if model.head.bias is None else _array(model.head.bias)
    return BottleneckPrediction(
        concepts=dict(model._vocabulary.kinds),
        classes=model.classes,
        logits=_array(logits[0]),
        values=_array(model._values(activations)[0]),
        readings=_array(readings[0]),
        absent=_array(model.absent),
        present=_array(model.present),
        centre=_array(model.centre),
        scale=_array(model.scale),
        weight=weight,
        bias=bias,
        preview=examples.preview(0),
        regime=model.regime,
    )


def _certainty(vocabulary: Vocabulary, activations: np.ndarray) -> np.ndarray:
    """``(m, k)``: the log-odds of each concept's likeliest option."""
    activations = np.where(vocabulary.grouped, activations, np.abs(activations))
    activations[:, vocabulary.continuous] = np.finfo(float).max
    return np.stack([activations[:, units].max(axis=1) for units in vocabulary.units], axis=1)


def _array(values: torch.Tensor) -> np.ndarray:
    return values.detach().to("cpu", torch.float64, copy=True).numpy()
