"""Reading each set of examples once, and keeping only what the result needs of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from conceptlens.directions.tcav.conditional import Comparison, SetSketches, identities
from conceptlens.directions.tcav.significance import outside_concept
from conceptlens.directions.tcav.span import Pool
from conceptlens.directions.tcav.style import Style
from conceptlens.directions.tcav.trials import Trial, Trials
from conceptlens.inputs.examples import Examples
from conceptlens.layers.reader import LayerReader


@dataclass(frozen=True)
class Findings:
    """``table`` holds the trials by concept and layer. The rest is of sets against random examples.

    Attributes:
        comparisons: one per layer.
        styles: by concept, how its examples differ from the random ones.
        references: by layer, the mean activation of each set of examples that lack a concept.
    """

    table: list[list[Trial]] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    styles: dict[str, list[str]] = field(default_factory=dict)
    references: dict[str, list[np.ndarray]] = field(default_factory=dict)

    def add_reference(self, rows: Mapping[str, torch.Tensor]) -> None:
        """Keep the mean of these activations ``(n, width)``, which are by layer."""
        for layer, each in rows.items():
            self.references.setdefault(layer, []).append(each.mean(dim=0).numpy(force=True))


def against_random(
    trials: Trials, reader: LayerReader, sets: Mapping[str, Examples], random: Examples
) -> Findings:
    """Only one concept's activations are held at a time."""
    found = Findings()
    random_style = Style(random.kind)
    negatives = reader.activations(random, watch=random_style)
    found.add_reference(negatives.rows)
    pools = {layer: Pool(rows) for layer, rows in negatives.rows.items()}
    kept = {
        at: SetSketches(pools[at].rows, rows, trials.seed) for at, rows in trials.gradients.items()
    }
    digests = [negatives.fingerprints]
    for name, examples in sets.items():
        style = Style(random.kind)
        positives = reader.activations(examples, watch=style)
        others = outside_concept(positives.fingerprints, negatives.fingerprints)
        found.table.append(trials.of_concept(name, positives.rows, pools, others))
        found.styles[name] = style.differences(random_style)
        digests.append(positives.fingerprints)
        for layer, each in kept.items():
            each.add(positives.rows[layer])
    numbers = identities(digests)
    for layer, each in kept.items():
        each.add(trials.inputs[layer])
        found.comparisons.append(Comparison(each, numbers))
    return found


def against_each_other(
    trials: Trials, reader: LayerReader, sets: Mapping[str, Examples]
) -> Findings:
    found = Findings()
    read = {name: reader.activations(each) for name, each in sets.items()}
    for name, positives in read.items():
        others = [read[other] for other in sorted(read) if other != name]
        pools = {
            layer: Pool(torch.cat([other.rows[layer].to(own.device) for other in others]))
            for layer, own in positives.rows.items()
        }
        digests = [digest for other in others for digest in other.fingerprints]
        kept = outside_concept(positives.fingerprints, digests)
        found.table.append(trials.of_concept(name, positives.rows, pools, kept))
    return found


def held_fixed(found: Findings) -> tuple[np.ndarray, np.ndarray]:
    """The conditional effects and p-values, ``(C, L)``; NaN where there is nothing to hold."""
    effects = np.full((len(found.table), len(found.table[0])), np.nan)
    p_values = effects.copy()
    count = len(found.styles)  # The concepts that were set against random examples come first.
    if count > 1:
        for column, comparison in enumerate(found.comparisons):
            effects[:count, column], p_values[:count, column] = comparison.conditional()
    # A concept whose sensitivity is rounding has no effect to keep.
    is_void = np.array([[trial.p_value == 1 for trial in row] for row in found.table])
    is_void &= ~np.isnan(effects)
    effects[is_void] = 0
    p_values[is_void] = 1
    return effects, p_values
