"""Objects pasted into scenes: each kind of concept scores higher in the model that needs it.

After Yang and Kim (2019). Two networks see the same images, one with the objects' labels and one
with the scenes'.
"""

from itertools import product

import numpy as np
import torch
from torch import nn

import conceptlens as cl
from experiments.figures import panels
from experiments.frame import Claim, Setup
from experiments.small_cnn import gradients, trained_cnn
from experiments.training import outputs

LEAST_ACCURACY = 0.9
LEAST_CONTRAST = 0.25
STANDARD_ERRORS = 3
_NAMES = ("the object model", "the scene model")


def run(setup: Setup) -> list[Claim]:
    size = setup.choose(smoke=16, laptop=32, paper=64)
    counts = setup.choose(smoke=(4, 4, 4), laptop=(250, 50, 40), paper=(2_000, 200, 100))
    training, test, pool = (
        cl.paste_objects(per_pair=count, size=size, seed=3 * setup.seed + k)
        for k, count in enumerate(counts)
    )
    epochs = setup.choose(smoke=1, laptop=6, paper=20)
    models = [
        trained_cnn(training.images, labels, epochs=epochs, seed=setup.seed, pooled=True)
        for labels in (training.object_labels, training.scene_labels)
    ]
    pairs = list(zip(models, (test.object_labels, test.scene_labels), strict=True))
    right = torch.stack([outputs(model, test.images).argmax(1) == y for model, y in pairs])
    accuracies = right.float().mean(dim=1)
    scores = _concept_scores(models, test, pool, setup)
    maps = cl.attribution_contrast(
        *(gradients(model, test.images, labels) for model, labels in pairs),
        masks={"object": test.masks, "scene": ~test.masks},
        correct=right.all(dim=0) if setup.preset != "smoke" else None,
        names=_NAMES,
    )
    _draw(test, scores, setup)
    contrasts = {name: first - second for name, (first, second) in scores.items()}
    objects = {name: contrasts[name] for name in test.object_names if name in contrasts}
    scenes = {name: contrasts[name] for name in test.scene_names if name in contrasts}
    each = "averaged over layers and over the images that hold it, every"
    return [
        Claim(
            "models-learn",
            accuracies,
            bool(accuracies.min() > LEAST_ACCURACY),
            f"both models are more than {LEAST_ACCURACY:.0%} accurate on new images",
        ),
        Claim(
            "objects-in-object-model",
            objects,
            min(objects.values()) > LEAST_CONTRAST,
            f"{each} object's contrast is above {LEAST_CONTRAST}",
        ),
        Claim(
            "scenes-in-scene-model",
            scenes,
            max(scenes.values()) < -LEAST_CONTRAST,
            f"{each} scene's contrast is below −{LEAST_CONTRAST}",
        ),
        Claim(
            "gradient-maps",
            {
                "object": maps.contrasts[0, 0],
                "error": maps.standard_errors[0, 0],
                "scene": maps.contrasts[1, 0],
            },
            bool(
                (
                    [1, -1] * maps.contrasts[:, 0] > STANDARD_ERRORS * maps.standard_errors[:, 0]
                ).all()
            ),
            f"the contrast is {STANDARD_ERRORS} standard errors above 0 inside the object's mask, "
            "and as far below 0 outside it",
        ),
    ]


def _concept_scores(
    models: list[nn.Module], test: cl.PastedScenes, pool: cl.PastedScenes, setup: Setup
) -> dict[str, np.ndarray]:
    """Each concept's mean TCAV score in the two models, over the images that hold it."""
    half, found = len(pool) // 2, {}
    kinds = product(enumerate(test.object_names), enumerate(test.scene_names))
    for (thing, thing_name), (place, place_name) in list(kinds)[
        : 1 if setup.preset == "smoke" else None
    ]:
        result = cl.model_contrast(
            *models,
            test.images[(test.object_labels == thing) & (test.scene_labels == place)],
            concepts={
                thing_name: pool.images[:half][pool.object_labels[:half] == thing],
                place_name: pool.images[:half][pool.scene_labels[:half] == place],
            },
            random=pool.images[half:],
            targets=(thing, place),
            layers=["early", "late"],
            names=_NAMES,
            insignificant="zero",
            shuffles=setup.choose(smoke=99, laptop=999, paper=9_999),
            seed=setup.seed,
        )
        for name, scores in zip(result.names, result.scores.mean(axis=2).T, strict=True):
            found.setdefault(name, []).append(scores)
    names = [name for name in test.object_names + test.scene_names if name in found]
    return {name: np.mean(found[name], axis=0) for name in names}


def _draw(test: cl.PastedScenes, scores: dict[str, np.ndarray], setup: Setup) -> None:
    figure, (left, right) = panels(1, 2, height=3.6)
    rows = [torch.cat(list(row), dim=2) for row in test.images[:24].split(6)]
    left.imshow(torch.cat(rows, dim=1).permute(1, 2, 0))
    left.set_axis_off()
    for k, name in enumerate(_NAMES):
        heights = [pair[k] for pair in scores.values()]
        right.bar(np.arange(len(scores)) + 0.4 * k - 0.2, heights, 0.4, label=name)
    right.set_xticks(range(len(scores)), list(scores), rotation=30)
    right.set(ylabel="TCAV score, or 0 if not significant")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    setup.keep(figure, "model-contrast")
