"""What a model's own call on one input at a time says that a result should be."""

import numpy as np
import torch

import conceptlens as cl
from tests.literal import all_coalitions


def class_log_odds(logits, target):
    chance = logits[0].double().softmax(dim=0)[target]
    return torch.log(chance / (1 - chance))


def label_logit(logits, target):
    return logits[0, target].double()


def assert_explains(explanation, score):
    """Every masked input has the score that ``score`` of its boolean mask gives."""
    masks = all_coalitions(len(explanation.players))
    with torch.no_grad():
        expected = np.array([float(score(mask)) for mask in masks])
    assert np.ptp(expected) > 0
    within = (masks[:, None] >= masks[None]).all(axis=2)
    found = within @ explanation.interactions.dividends
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.ptp(expected) + 1e-6)


def assert_tcav_agrees(model, layer, inputs, concept, random, call, *, given=None, **options):
    """Each sensitivity is the slope of ``call`` when the CAV is added at every position."""
    options |= {"layers": [layer], "target": 1, "score": "log_odds", "pooling": "mean"}
    result = cl.tcav(given or model, inputs, concepts={"c": concept}, random=random, **options)
    direction = torch.tensor(result.cavs[layer].directions[0], dtype=torch.float32)
    step = torch.zeros((), requires_grad=True)

    def shift(module, arguments, output):
        values = output[0] if isinstance(output, tuple) else output
        values = values + step * (direction[:, None, None] if values.ndim == 4 else direction)
        return (values, *output[1:]) if isinstance(output, tuple) else values

    with model.get_submodule(layer).register_forward_hook(shift):
        expected = np.array([torch.autograd.grad(call(x), step)[0].item() for x in inputs])
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(
        result.sensitivities[0, 0], expected, atol=1e-3 * np.abs(expected).max()
    )
