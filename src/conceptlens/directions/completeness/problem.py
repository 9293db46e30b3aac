"""Labelled inputs at a layer, read once, and the decoders of many coalitions trained on them."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.core.arrays import finite_numbers
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.progress import Advance, track
from conceptlens.directions.checks import concept_layer
from conceptlens.directions.completeness.decoder import HIDDEN, Decoders, Moments
from conceptlens.directions.completeness.scoring import (
    Scoring,
    as_labels,
    check_division,
    data_answers,
    model_answers,
)
from conceptlens.directions.concepts import Concepts
from conceptlens.directions.tcav.span import ACTIVATION_ROUNDINGS
from conceptlens.inputs.classes import chooses_one_class, match_classes
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.sets.labels import is_matrix
from conceptlens.inputs.types import Inputs
from conceptlens.layers.split import SplitModel
from conceptlens.network.modes import differentiable
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output, output_matrix
from conceptlens.network.training import train

# The training settings are judgements. Decoders start from least squares, on standardised scores,
# so they need few steps and bear a high rate.
STEPS = 400
_BATCH = 64
_RATE = 0.03
_BETAS = (0.9, 0.99)  # Adam's usual 0.999 averages over more steps than there are.
_CHECKS = 10  # How often each decoder is tried on the choosing examples, which costs a pass.
# Bounds on the memory of the decoders that train together: rows through the head, and values.
_MOST_ROWS = 4096
_VALUES_AT_ONCE = 2**23


class DecodingProblem:
    """Decoded activations pass through the model's own head.

    Inputs that come with no model are their own activations, and a decoder gives the logits.

    Attributes:
        source: the fields of a result that say where it came from.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        network: Network | None,
        inputs: Inputs,
        labels: ArrayLike | None,
        concepts: Concepts,
        *,
        held_out: float,
        steps: int,
        multi_label: bool | None,
        seed: int,
        progress: bool,
    ) -> None:
        self._steps = check_count("training_steps", steps)
        self._seed = seed
        self._progress = progress
        self._layer: SplitModel | None = None
        if network is not None:
            examples, labels = _open(network, inputs, labels, multi_label, seed)
            check_division(len(examples), held_out)
            known = None if labels is None else as_labels(labels, len(examples))
            layer = _read_layer(examples, concepts, progress)
            self._layer = layer
            answers = model_answers(network, layer.outputs, known, multi_label)
            self._parts = layer.values
            is_real = layer.is_real | layer.activation.reads_padding
            outputs = layer.outputs
            against = "predictions" if labels is None else "labels"
        elif labels is None:
            raise ConceptLensError(
                "With neither a model nor labels, there is nothing to predict. Give one of them."
            )
        else:
            self._parts = _data_parts(inputs, concepts.width)
            check_division(len(self._parts), held_out)
            answers = data_answers(as_labels(labels, len(self._parts)), multi_label)
            is_real = torch.ones(self._parts.shape[:2])
            outputs = None
            against = "data"
        self._is_real = is_real[..., None].float()
        self._is_padded = not is_real.all()
        self.scoring = Scoring(answers, outputs, held_out=held_out, seed=seed)
        self.source: dict[str, Any] = {
            "names": tuple(concepts.names),
            "model": None if network is None else network.bundle.name,
            "layer": None if self._layer is None else self._layer.name,
            "against": against,
            "training_steps": steps,
            "seed": seed,
        }

    def held_out_hits(self, directions: np.ndarray, coalitions: np.ndarray) -> np.ndarray:
        """Fit a decoder for each boolean row of ``coalitions`` over the ``directions``.

        Returns which held-out predictions each gets right, ``(coalitions, held out, labels)``.
        """
        layer = self._layer
        scoring = self.scoring
        hits = []
        batches = math.ceil(len(scoring.fitting) / _BATCH)
        epochs = math.ceil(self._steps / batches)
        total = len(coalitions) * epochs * batches
        with (
            layer.network.running(gradients=True) if layer else differentiable(torch.nn.Identity()),
            track("Fitting decoders", total, enabled=self._progress) as advance,
        ):
            scores = self._scores(directions)
            if layer:
                moments = Moments.of(scores, self._parts, self._is_real, scoring.fitting)
            else:
                moments = Moments.none(scores.shape[2], len(scoring.answers.classes))
            present = torch.tensor(coalitions).repeat(1, scores.shape[2] // len(directions))
            for group in present.split(self._decoders_at_once(scores.shape[1], moments)):
                decoders = Decoders(group, moments, seed=self._seed)
                self._fit(decoders, scores, epochs, advance)
                outputs = self._predict(decoders, scores, scoring.held_out)
                hits.append(scoring.answers.hits(outputs, scoring.held_out))
        return torch.cat(hits).numpy()

    def _decoders_at_once(self, positions: int, moments: Moments) -> int:
        values_each = max(_BATCH * positions, HIDDEN) * (len(moments.spread) + HIDDEN)
        rows = min(self._layer.head.batch_size, _MOST_ROWS) if self._layer else _MOST_ROWS
        return max(1, min(rows // _BATCH, _VALUES_AT_ONCE // values_each))

    def _scores(self, directions: np.ndarray) -> torch.Tensor:
        """Standardised scores ``(n, p, f)``, in which score j belongs to direction j mod k.

        They are plain dot products: least-squares coefficients would let one concept's score
        carry what only another direction sees.
        """
        parts = self._parts
        is_real = self._is_real
        fitting = self.scoring.fitting
        products = parts @ parts.new_tensor(directions).T
        if self._layer is None:
            products = products.flatten(1)[:, None]
            is_real = is_real[:, :1]
        elif products.shape[1] > 1:
            # Equation 1 lets a part depend on all the others; their mean is a cheap view of them.
            total = (products * is_real).sum(dim=1, keepdim=True)
            mean = total / is_real.sum(dim=1, keepdim=True).clamp(min=1)
            products = torch.cat([products, mean.expand_as(products)], dim=2)
        seen = products[fitting][is_real[fitting, :, 0] > 0].double()
        # A score that varies by rounding alone must not be magnified into a signal.
        size = max(float(parts.max()), -float(parts.min()))
        varies = seen.std(dim=0) > ACTIVATION_ROUNDINGS * torch.finfo(parts.dtype).eps * size
        scale = torch.where(varies, 1 / seen.std(dim=0), 0)
        return ((products - seen.mean(dim=0)) * scale * is_real).float()

    def _fit(self, decoders: Decoders, scores: torch.Tensor, epochs: int, advance: Advance) -> None:
        """Leave each decoder as it was when it did best on the choosing examples."""
        answers = self.scoring.answers
        fitting = self.scoring.fitting
        choosing = self.scoring.choosing
        weights = list(decoders.parameters())
        kept = [weight.detach().clone() for weight in weights]
        best = torch.full((len(weights[0]),), -torch.inf, dtype=torch.float64)

        def loss(places: torch.Tensor) -> torch.Tensor:
            rows = fitting[places]
            advance(len(best))
            # A sum, so that each decoder's gradient is what it would be alone.
            return answers.losses(self._outputs(decoders(scores[rows]), rows), rows).sum()

        def keep_best(epoch: int) -> None:
            if epoch % math.ceil(epochs / _CHECKS) and epoch != epochs:
                return
            outputs = self._predict(decoders, scores, choosing)
            right = answers.hits(outputs, choosing).sum(dim=(1, 2))
            # The loss adds at most a half, so it only breaks ties.
            merit = right + 1 / (2 + answers.losses(outputs, choosing).double())
            better = merit > best
            best[better] = merit[better]
            for copy, weight in zip(kept, weights, strict=True):
                copy[better] = weight.detach()[better]

        keep_best(0)
        train(
            loss,
            torch.optim.Adam(weights, _RATE, betas=_BETAS, fused=True),
            examples=len(fitting),
            epochs=epochs,
            batch_size=_BATCH,
            seed=self._seed,
            progress=False,
            description="Fitting decoders",
            anneal=True,
            after_epoch=keep_best,
        )
        for copy, weight in zip(kept, weights, strict=True):
            weight.detach().copy_(copy)

    @torch.no_grad()
    def _predict(
        self, decoders: Decoders, scores: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        batches = [self._outputs(decoders(scores[each]), each) for each in rows.split(_BATCH)]
        return torch.cat(batches, dim=1)

    def _outputs(self, decoded: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """``(g, rows, outputs)`` from decoded parts ``(g, rows, p, d)``."""
        layer = self._layer
        if layer is None:
            return decoded[:, :, 0]
        decoded = decoded * self._is_real[rows] if self._is_padded else decoded
        matrix = self.scoring.answers.task.matrix
        parts = decoded.flatten(0, 1).split(layer.head.batch_size)
        owners = rows.repeat(len(decoded)).split(layer.head.batch_size)
        found = torch.cat([layer.output(*pair, matrix) for pair in zip(parts, owners, strict=True)])
        if decoded.requires_grad and not found.requires_grad:
            raise ConceptLensError(
                "No gradient passes from the model's output to the concepts' layer, so a decoder "
                "cannot be fitted. Choose a layer after any hard threshold, detach or no_grad."
            )
        return found.cpu().float().unflatten(0, (len(decoded), len(rows)))


def _open(
    network: Network, inputs: Inputs, labels: Any, multi_label: bool | None, seed: int
) -> tuple[Examples, Any]:
    """The inputs, with labels that stand for the model's outputs, or with none."""
    if labels is None or is_matrix(labels):
        labelled = labels is not None
        return Examples(network, inputs, name="the inputs", seed=seed, labelled=labelled), labels
    examples = Examples.with_labels(network, inputs, labels, seed=seed)
    are_classes = not any(isinstance(label, float) for label in examples.labels)
    if multi_label or not are_classes or not chooses_one_class(examples, classifies=True):
        return examples, examples.labels
    classes = match_classes(examples)
    return classes.examples, classes.targets


def _read_layer(examples: Examples, concepts: Concepts, progress: bool) -> SplitModel:
    hooks = concept_layer(examples, concepts)
    layer = SplitModel(hooks, examples, width=concepts.width, read=_class_scores, progress=progress)
    if not layer.head.is_cut:
        raise ConceptLensError(
            f"The model's output also depends on paths that bypass the layer {layer.name!r}, such "
            "as a skip connection, so any set of concepts could look complete. Find the "
            "concepts at a layer that everything passes through, such as a whole block."
        )
    return layer


def _class_scores(output: Output, rows: int) -> torch.Tensor:
    with suppress(ConceptLensError):
        matrix = output_matrix(output, rows)
        if not matrix.isnan().any():
            return matrix
    raise ConceptLensError(
        "The model's output contains NaN, or is not one row of logits or probabilities per input. "
        "Give a classifier, or wrap the model so that it returns its logits."
    )


def _data_parts(inputs: Inputs, width: int) -> torch.Tensor:
    """An array of inputs as ``(n, p, width)``; channels are last of three axes, else on axis 1."""
    values = torch.from_numpy(finite_numbers("the inputs", inputs))
    if values.ndim < 2 or not values.numel():
        raise ConceptLensError("Without a model, give the inputs as rows of numbers.")
    if values[0].numel() != width:
        axis = -1 if values.ndim == 3 and values.shape[-1] == width else 1
        if values.shape[axis] != width:
            raise ConceptLensError(
                f"The directions are {width:,} wide, and an input has shape "
                f"{tuple(values.shape[1:])}. Without a model, give directions in input space."
            )
        values = values.movedim(axis, -1)
    return values.reshape(len(values), -1, width)
