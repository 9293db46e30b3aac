"""DISSECT (Ghandeharioun et al., ICLR 2022): the different ways into a class."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator as random_generator
from conceptlens.discovery.counterfactual import measures
from conceptlens.discovery.counterfactual.adversarial import AdversarialGenerator
from conceptlens.discovery.counterfactual.generator import (
    Classifier,
    Generator,
    overlaps,
    requests,
    unit_of,
)
from conceptlens.discovery.counterfactual.result import FOLLOWS, REALISTIC, SAME, Dissection
from conceptlens.edits.vae import as_numbers, read_data
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.types import Inputs
from conceptlens.network.network import Network
from conceptlens.network.tasks import Target
from conceptlens.readers.bundle import Model, ModelBundle
from conceptlens.readers.images import input_to_pixels

_MOST_VALUES = 3 * 128 * 128  # In one input. The small generators are not made for photographs.
_FEWEST_ON_A_SIDE = 50  # Of the decision, which leaves a dozen to hold out.
_FEWEST_MEASURED = 12  # That dozen, however large the inputs are.
_HELD_OUT = 0.25  # A customary share.
_MOST_CONCEPTS = 12  # They share a batch of 64 edits, and an image's code has only 16 numbers.
_STEPS = 5  # Of a trajectory: the input, and each quarter of the way.
_NOISE = 0.05  # For instability, in standard deviations: small beside any real difference.
# Budgets of time, memory and file size.
_MOST_MEASURED = 500
_MEASURED_VALUES = 2**25  # In all the trajectories: 128 MB.
_KEPT_VALUES = 2**21  # In those that the result keeps: 8 MB.
_PICTURED = 4
_EDITED_AT_ONCE = 32


@torch.inference_mode(False)
@with_notes
def dissect(
    model: Model,
    inputs: Inputs,
    *,
    target: Target | None = None,
    count: int = 2,
    method: str = "autoencoder",
    training_steps: int = 1500,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Dissection:
    """Find distinct, gradual edits that lead inputs into a class of a frozen classifier.

    Args:
        model: a differentiable PyTorch classifier. A single output that is not declared is the
            probability of class 1 if it always lies in [0, 1], and otherwise its logit.
        inputs: small images or vectors, from inside and outside the class. No labels are
            needed. A quarter is held out for the measures and the trajectories.
        target: the class to lead into; class 1 of a binary classifier if left out.
        count: how many different ways to look for.
        method: ``"gan"`` is DISSECT as published. ``"autoencoder"``, inspired by it, moves the
            code of a frozen autoencoder and corrects each step's length against the model.
        training_steps: optimiser steps for the concepts, and as many again for an autoencoder.
            They are rounded to whole epochs.

    Examples:
        The model reads only the second of three features, so the way into the class raises it.

        >>> inputs = torch.randn(400, 3)
        >>> found = cl.dissect(lambda x: 4 * x[:, 1], inputs, count=1, training_steps=60)
        >>> found.features[found.changes[0].argmax()]
        'x1'
    """
    check_choice("method", method, ("autoencoder", "gan"))
    if check_count("count", count) > _MOST_CONCEPTS:
        raise ConceptLensError(f"count is {count}. Give at most {_MOST_CONCEPTS}.")
    check_count("training_steps", training_steps)
    network = Network(model, batch_size=batch_size)
    examples = Examples(network, inputs, name="the inputs", seed=seed)
    data = _read_inputs(examples, seed, progress)
    is_image = examples.kind == "image"
    classifier = Classifier(network, data, target)
    log_odds = classifier.log_odds
    fitted, held = _split(log_odds, seed)

    generator: Generator | AdversarialGenerator
    if method == "gan":
        generator = AdversarialGenerator(data[fitted], count, seed, is_image=is_image)
        generator.to(network.device)
        generator.learn(
            classifier, data[fitted], log_odds[fitted], training_steps, progress=progress
        )
    else:
        generator = Generator(data[fitted], log_odds[fitted], count, seed, is_image=is_image)
        generator.to(network.device)
        generator.learn_inputs(data[fitted], training_steps, progress=progress)
        starts = fitted[log_odds[fitted] < 0]
        generator.learn_concepts(
            classifier, data[starts], log_odds[starts], training_steps, progress=progress
        )

    values = count * _STEPS * data[0].numel()
    measured = int(np.clip(_MEASURED_VALUES // values, _FEWEST_MEASURED, _MOST_MEASURED))
    rows = held[log_odds[held] < 0][:measured]
    inside = held[log_odds[held] >= 0][: len(rows)]
    shares = torch.linspace(0, 1, _STEPS)
    requested = requests(log_odds[rows, None], shares)
    paths = _trajectories(generator, classifier, data[rows], log_odds[rows], requested, progress)
    unit = unit_of(data[fitted], is_image=is_image)
    uncorrected = _GeneratorMeasures(generator, classifier, data, unit, seed)
    reached = classifier.score(paths.flatten(0, 2)).sigmoid().view(paths.shape[:3])
    ends = paths[:, :, -1]
    gradients = classifier.gradient(ends.flatten(0, 1)).view_as(ends)

    scaled, originals = (paths / unit).flatten(3), (data / unit).flatten(1)
    edited = scaled[:, :, 1:].numpy()
    edits = scaled[:, :, 1:] - scaled[:, :, :1]
    features = examples.columns or (f"x{k}" for k in range(data[0].numel()))
    result = Dissection(
        names=tuple(f"concept {k}" for k in range(1, count + 1)),
        rows=rows.numpy(),
        requested=requested.numpy(),
        reached=reached.numpy(),
        trajectories=paths[: max(_KEPT_VALUES // values, _PICTURED)].numpy().copy(),
        pictures=_pictures(network.bundle, paths[:_PICTURED]) if is_image else None,
        features=() if is_image else tuple(map(str, features)),
        changes=edits[:, :, -1].mean(0).view(count, *data.shape[1:]).numpy(),
        influence=measures.influence(requested[:, 1:].numpy(), reached[..., 1:].numpy()),
        uncorrected_error=uncorrected.error(rows, requested[:, 1:]),
        reverse_error=uncorrected.error(inside, 1 - requests(-log_odds[inside, None], shares[1:])),
        instability=uncorrected.instability(rows, requested[:, -1]),
        substitutability=measures.substitutability(
            edited, requested[:, 1:].numpy(), originals[held].numpy(), log_odds[held].numpy(), seed
        ),
        method=method,
        distinctness=measures.distinctness(edits.numpy(), seed),
        overlap=overlaps(ends - paths[:, :, 0], gradients).amax(1).numpy(),
        realism=measures.realism(edited, originals[held].numpy(), originals[fitted].numpy()),
        detectability=measures.detectability(
            edited,
            reached[..., 1:].numpy(),
            originals[held].numpy(),
            log_odds[held].sigmoid().numpy(),
            seed,
        ),
        inputs=len(data),
        training_steps=training_steps,
        **replace(classifier.scorer, name="probability").about(),
        seed=seed,
    )
    _note_doubts(result)
    return result


def _read_inputs(examples: Examples, seed: int, progress: bool) -> Tensor:
    remedy = "For text, use discover."
    first = as_numbers(examples, examples.first(), remedy)
    if not first.is_floating_point():
        raise ConceptLensError("The inputs are integers, which have no gradient. Give floats.")
    if first.numel() > _MOST_VALUES:
        raise ConceptLensError(
            f"An input has the shape {tuple(first.shape[1:])}, and DISSECT's generator makes at "
            f"most {_MOST_VALUES:,} values (128 × 128 in colour). Use discover, or give smaller "
            "images and a model that enlarges them."
        )
    return read_data(examples, remedy, seed=seed, progress=progress)


def _split(log_odds: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """The rows to train on and to hold out, each with its share of both sides of the decision."""
    order = torch.from_numpy(random_generator(seed, "held out").permutation(len(log_odds)))
    outside, inside = order[log_odds[order] < 0], order[log_odds[order] >= 0]
    if min(len(outside), len(inside)) < _FEWEST_ON_A_SIDE:
        raise ConceptLensError(
            f"The model gives the class a probability of 0.5 or more for {len(inside):,} inputs, "
            f"and less for {len(outside):,}. DISSECT learns how the two differ, so give at least "
            f"{_FEWEST_ON_A_SIDE} of each; thousands are better."
        )
    cuts = [(side, round(_HELD_OUT * len(side))) for side in (outside, inside)]
    return torch.cat([side[at:] for side, at in cuts]), torch.cat([side[:at] for side, at in cuts])


@dataclass(frozen=True)
class _GeneratorMeasures:
    """Measures of the generator's own edits, ``(K,)`` each, on the inputs ``rows`` of ``data``."""

    generator: Generator | AdversarialGenerator
    classifier: Classifier
    data: Tensor
    unit: Tensor
    seed: int

    def error(self, rows: Tensor, requested: Tensor) -> np.ndarray:
        """The mean gap between the ``requested`` probabilities ``(n, S)`` and those reached."""
        gaps = [self._reached(self.data[rows], each) - each[:, None] for each in requested.T]
        return torch.stack(gaps).abs().mean((0, 1)).numpy()

    def instability(self, rows: Tensor, requested: Tensor) -> np.ndarray:
        """The mean change of the reached probability when the input gets slight noise."""
        x = self.data[rows]
        noise = torch.from_numpy(random_generator(self.seed, "noise").normal(0, _NOISE, x.shape))
        plain, noisy = (self._reached(each, requested) for each in (x, x + noise.to(x) * self.unit))
        return (plain - noisy).abs().mean(0).numpy()

    def _reached(self, x: Tensor, requested: Tensor) -> Tensor:
        parts = []
        for rows in torch.arange(len(x)).split(_EDITED_AT_ONCE):
            own, wanted = self.classifier.score(x[rows]), requested[rows].logit()
            parts.append(
                self.classifier.score(self.generator.edited(x[rows], own, wanted).flatten(0, 1))
            )
        return torch.cat(parts).sigmoid().view(len(x), -1)


def _trajectories(
    generator: Generator | AdversarialGenerator,
    classifier: Classifier,
    x: Tensor,
    log_odds: Tensor,
    requested: Tensor,
    progress: bool,
) -> Tensor:
    """``(n, K, S, ...)``, from the inputs themselves."""
    paths = x[:, None, None].expand(-1, generator.concepts, _STEPS, *x.shape[1:]).clone()
    edit = (
        partial(generator.corrected, classifier)
        if isinstance(generator, Generator)
        else generator.edited
    )
    with track("Making the trajectories", len(x), enabled=progress) as advance:
        for rows in torch.arange(len(x)).split(_EDITED_AT_ONCE):
            for step in range(1, _STEPS):
                paths[rows, :, step] = edit(x[rows], log_odds[rows], requested[rows, step].logit())
            advance(len(rows))
    return paths


def _pictures(bundle: ModelBundle, paths: Tensor) -> np.ndarray:
    """Converted as one tall image, since stretching each alone would hide or invent changes."""
    tall = paths.movedim(3, 0).flatten(1, 4)
    return input_to_pixels(bundle, tall).reshape(*paths.shape[:3], *paths.shape[4:], 3)


def _note_doubts(result: Dissection) -> None:
    doubts = {
        "The model does not follow the requested probability along {}. It may have fewer ways into "
        "the class than count. Lower count, or raise training_steps.": result.error > FOLLOWS,
        "The edits of {} are much alike, so they may be one concept. Lower count.": (
            result.overlap > SAME
        ),
        "Most of what is generated along {} is unlike any real input, so it may show a flaw of "
        "the generator and not a concept. Give more inputs, or lower count.": (
            result.realism < REALISTIC
        ),
    }
    for doubt, applies in doubts.items():
        if applies.any():
            note_doubt(doubt.format(" and ".join(np.array(result.names)[applies])))
