"""Five of fifteen shapes decide the labels, and completeness-aware discovery finds those five.

After Yeh et al. (2020), with smaller images and a smaller network.
"""

from collections import OrderedDict

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from skimage.filters import threshold_otsu
from torch import nn

import conceptlens as cl
from experiments.figures import panels
from experiments.frame import Claim, Setup
from experiments.training import fit, outputs, seeded

LEAST_ACCURACY = 0.99
LEAST_COMPLETENESS = 0.95
LEAST_ALIGNMENT = 0.9
SHAP_TOLERANCE = 0.05
TRUE_SHAPES = 5
_LAYER = "late"
_METHODS = ("completeness", "ace", "nmf", "pca", "kmeans")


def run(setup: Setup) -> list[Claim]:
    slot = setup.choose(smoke=6, laptop=7, paper=24)
    counts = setup.choose(
        smoke=(1_500, 24, 100), laptop=(8_000, 600, 2_000), paper=(16_000, 2_000, 4_000)
    )
    training, given, test = (
        cl.draw_shapes(count, slot=slot, seed=3 * setup.seed + k) for k, count in enumerate(counts)
    )
    model = _trained(training, slot, setup)
    accuracy = float(((outputs(model, test.images) > 0) == test.labels).float().mean())
    methods = setup.choose(smoke=("pca",), laptop=_METHODS, paper=_METHODS)
    found = {method: _discovered(model, given, method, setup) for method in methods}
    options = {"training_steps": setup.choose(smoke=2, laptop=400, paper=2_000), "seed": setup.seed}
    scores = {
        method: cl.completeness(
            model, test.images, test.labels, concepts=concepts, random_sets=0, **options
        ).score
        for method, concepts in found.items()
    }
    matches = {method: agreement(_peaks(model, test, each), test) for method, each in found.items()}
    alignments = {method: each.max(axis=1).mean() for method, each in matches.items()}

    ours = methods[0]
    options["training_steps"] = setup.choose(smoke=2, laptop=200, paper=2_000)
    bits = cl.Concepts(np.eye(len(test.names))[:TRUE_SHAPES], layer="shapes")
    shares = {
        "enumerated": enumerated_shapley(training),
        "true shapes": cl.concept_shap(
            None, test.present, test.labels, concepts=bits, **options
        ).values,
        "discovered": np.zeros(TRUE_SHAPES),
    }
    shapes, partners = linear_sum_assignment(matches[ours], maximize=True)
    shares["discovered"][shapes] = cl.concept_shap(
        model, test.images, test.labels, concepts=found[ours], **options
    ).values[partners]
    # A score's weak values can reveal other shapes. One threshold for each concept hides those.
    peaks = _peaks(model, test, found[ours])[:, partners, 0]
    fires = torch.from_numpy(peaks > [*map(threshold_otsu, peaks.T)]).float()
    named = cl.Concepts(np.eye(len(partners)), layer="shapes")
    shares["thresholded"] = np.zeros(TRUE_SHAPES)
    shares["thresholded"][shapes] = cl.concept_shap(
        None, fires, test.labels, concepts=named, **options
    ).values
    _draw(test, scores, alignments, shares, setup)
    near = f"every ConceptSHAP value is within {SHAP_TOLERANCE} of the enumerated one"
    return [
        Claim(
            "model-learns",
            accuracy,
            accuracy >= LEAST_ACCURACY,
            f"the network gets at least {LEAST_ACCURACY:.0%} of new images' labels right",
        ),
        Claim(
            "complete",
            scores,
            scores[ours] >= LEAST_COMPLETENESS,
            f"on new images, the method {ours!r} scores at least {LEAST_COMPLETENESS}",
        ),
        Claim(
            "aligned",
            alignments,
            alignments[ours] >= LEAST_ALIGNMENT,
            f"its alignment with the five true shapes is at least {LEAST_ALIGNMENT}",
        ),
        Claim(
            "best-aligned",
            {method: each.max(axis=1) for method, each in matches.items()}
            | {f"{ours}, by shape and concept": matches[ours]},
            alignments[ours] == max(alignments.values()),
            "no other method has a higher alignment",
        ),
        *(
            Claim(
                f"concept-shap-{kind.replace(' ', '-')}",
                {name: shares[name] for name in ("enumerated", kind)},
                np.abs(shares[kind] - shares["enumerated"]).max() <= SHAP_TOLERANCE,
                f"{subject}, {near}",
            )
            for kind, subject in {
                "true shapes": "with the shapes' presence as the concepts",
                "discovered": "with the discovered concepts matched one to one to the shapes",
                "thresholded": "with only whether each discovered concept fires",
            }.items()
        ),
    ]


def enumerated_shapley(scenes: cl.ShapeScenes) -> np.ndarray:
    """Shapley values of completeness under the best decoder, from the 32 equally likely cases."""
    cases = np.unique(np.hstack([scenes.present[:, :TRUE_SHAPES], scenes.labels]), axis=0)
    codes, labels = cases[:, :TRUE_SHAPES] @ 2 ** np.arange(TRUE_SHAPES), cases[:, TRUE_SHAPES:]

    def best_accuracy(coalition: int) -> float:
        seen = codes & coalition
        chances = np.array([labels[seen == each].mean(axis=0) for each in seen])
        return float(np.maximum(chances, 1 - chances).mean())

    accuracies = np.array([best_accuracy(coalition) for coalition in range(2**TRUE_SHAPES)])
    return cl.harsanyi((accuracies - accuracies[0]) / (1 - accuracies[0])).shapley()


def agreement(peaks: np.ndarray, scenes: cl.ShapeScenes) -> np.ndarray:
    """``(shapes, concepts)``: how often a threshold on a concept's peak tells a shape's presence.

    ``peaks`` is ``(n, concepts, signs)``. Half the images choose the sign and the threshold, and
    the others are scored.
    """
    half = len(peaks) // 2
    levels = np.quantile(peaks[:half], np.linspace(0, 1, 201), axis=0)
    fires = (peaks[:, None] > levels).swapaxes(1, 2).reshape(*peaks.shape[:2], -1)
    right = fires[:, None] == scenes.present.numpy()[:, :TRUE_SHAPES, None, None]
    chosen = right[:half].mean(axis=0).argmax(axis=-1, keepdims=True)
    return np.take_along_axis(right[half:].mean(axis=0), chosen, axis=-1)[..., 0]


def _trained(scenes: cl.ShapeScenes, slot: int, setup: Setup) -> nn.Module:
    width = setup.choose(smoke=16, laptop=32, paper=64)
    reach = 5 * (slot // 6) // 2
    with seeded(setup.seed):
        layers = OrderedDict(
            early=nn.Sequential(
                nn.Conv2d(3, width, 2 * reach + 1, padding=reach),
                nn.MaxPool2d(slot),
                nn.BatchNorm2d(width),
                nn.ReLU(),
            ),
            late=nn.Sequential(
                nn.Conv2d(width, 2 * width, 1), nn.BatchNorm2d(2 * width), nn.ReLU()
            ),
            hidden=nn.Sequential(
                nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(2 * width, 100), nn.ReLU()
            ),
            head=nn.Linear(100, scenes.labels.shape[1]),
        )
    return fit(
        nn.Sequential(layers).to(memory_format=torch.channels_last),
        scenes.images,
        scenes.labels.float(),
        epochs=setup.choose(smoke=4, laptop=4, paper=10),
        rate=1e-2,
        seed=setup.seed,
        batch_size=64,
        adam=True,
        anneal=True,
        loss=nn.functional.binary_cross_entropy_with_logits,
    )


def _discovered(model: nn.Module, given: cl.ShapeScenes, method: str, setup: Setup) -> cl.Concepts:
    """Five concepts. ACE makes its usual number of clusters, and the leading five are kept."""
    result = cl.discover(
        model,
        given.images,
        method=method,
        layer=_LAYER,
        target=0,
        count=None if method == "ace" else TRUE_SHAPES,
        seed=setup.seed,
    )
    leading = np.argsort(-result.importance, kind="stable")[:TRUE_SHAPES]
    return result.concepts[[result.names[k] for k in leading]]


def _peaks(model: nn.Module, scenes: cl.ShapeScenes, concepts: cl.Concepts) -> np.ndarray:
    """Each concept's highest score in each image, under both signs, since PCA's is arbitrary."""
    scores = outputs(model[:2], scenes.images).flatten(2).mT.numpy() @ concepts.directions.T
    return np.stack([scores.max(axis=1), -scores.min(axis=1)], axis=-1)


def _draw(
    test: cl.ShapeScenes,
    scores: dict[str, float],
    alignments: dict[str, float],
    shares: dict[str, np.ndarray],
    setup: Setup,
) -> None:
    figure, (left, middle, right) = panels(1, 3, height=3.8)
    framed = nn.functional.pad(test.images[:4], (1, 1, 1, 1), value=1)
    grid = torch.cat([torch.cat(list(row), dim=2) for row in framed.split(2)], dim=1)
    left.imshow(grid.permute(1, 2, 0).numpy(), interpolation="nearest")
    left.set_axis_off()
    measures = {"completeness": list(scores.values()), "alignment": list(alignments.values())}
    for axes, names, series in ((middle, scores, measures), (right, test.names[:5], shares)):
        width = 0.8 / len(series)
        for k, (label, heights) in enumerate(series.items()):
            axes.bar(np.arange(len(names)) + width * (k + 0.5) - 0.4, heights, width, label=label)
        axes.set_xticks(range(len(names)), list(names), rotation=30, ha="right")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    right.set(ylabel="ConceptSHAP")
    setup.keep(figure, "shapes")
