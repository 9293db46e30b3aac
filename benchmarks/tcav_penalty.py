"""How ridge's penalty affects a CAV: ``python -m benchmarks.tcav_penalty``.

Three ImageNet classes are each tested for the texture that they are known to show, at three layers.
Planted directions in Gaussian noise show how well the true direction is recovered.
"""

from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

from conceptlens.directions.tcav import probes
from conceptlens.directions.tcav.significance import Shuffles
from conceptlens.directions.tcav.span import Pool, Span
from conceptlens.directions.tcav.trials import Trials
from conceptlens.inputs.examples import Examples
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.reader import LayerReader
from conceptlens.network.network import Network
from experiments.datasets import DEFAULT_FOLDER, locate

PAIRS = {
    "honeycombed": ("honeycomb", 599),
    "waffled": ("waffle_iron", 891),
    "chequered": ("crossword_puzzle", 918),
}
# Multiples of a centred example's mean squared length, for N examples.
PENALTIES = {
    "1": lambda n: 1,
    "0.01 N": lambda n: n / 100,
    "√N": np.sqrt,
    "0.1 N": lambda n: n / 10,
}


def textures() -> Iterator[tuple[dict, dict, dict]]:
    """Gradients, a concept's activations and the random ones, each by layer."""
    network = Network("timm:resnet18.a1_in1k")
    reader = LayerReader(HookedLayers(network, ["layer2", "layer3", "layer4"]))

    def examples(folder: str) -> Examples:
        return Examples(network, locate(DEFAULT_FOLDER, folder), name=folder)

    random = reader.activations(examples("imagenet/random")).rows
    pools = {layer: Pool(rows) for layer, rows in random.items()}
    for texture, (name, target) in PAIRS.items():
        gradients = reader.gradients(examples(f"imagenet/{name}"), target=target, score="logit")
        yield gradients.rows, reader.activations(examples(f"dtd/{texture}")).rows, pools


def planted() -> Iterator[tuple[np.ndarray, Span]]:
    """100 of 500 examples are shifted along a direction, in noise whose variances fall as 1/k."""
    random = np.random.default_rng(0)
    for width in [16, 128, 2000] * 4:
        spread = np.arange(1, width + 1) ** -0.5
        truth = random.normal(size=width) * np.sqrt(spread)
        truth /= np.linalg.norm(truth)
        rows = random.normal(size=(500, width)) * spread
        rows[:100] += 0.35 * np.linalg.norm(spread) * truth
        yield truth, Span(rows[:100], Pool(rows[100:]), np.arange(400))


def measure(real: list, synthetic: list) -> str:
    found, cosines = [], []
    for gradients, positives, pools in real:
        trials = Trials(
            gradients, positives, "ridge", "permutation", Shuffles(999, 0), seed=0, progress=False
        )
        found += trials.of_concept("", positives, pools, np.arange(len(pools["layer2"].rows)))
    for truth, span in synthetic:
        cav = span.direction(probes.fit(span, np.arange(500)[None] < 100, "ridge")[0])
        cosines.append(cav @ truth / np.linalg.norm(cav))
    effect = np.mean([trial.sensitivities.mean() / trial.null.std() for trial in found])
    passed = sum(trial.p_value <= 0.05 for trial in found)
    accuracy = np.mean([trial.accuracy for trial in found])
    return f"{effect:.1f} | {passed} of {len(found)} | {accuracy:.3f} | {np.mean(cosines):.2f}"


if __name__ == "__main__":
    real, synthetic = list(textures()), list(planted())
    print("| Penalty | Mean effect | p ≤ 0.05 | Accuracy | Planted cosine |")
    for name, factor in PENALTIES.items():

        def penalty(span: Span, factor=factor) -> float:
            return span.spectrum.sum() / len(span.coordinates) * factor(len(span.coordinates))

        with patch.object(probes, "penalty", penalty):
            print(f"| {name} | {measure(real, synthetic)} |", flush=True)
