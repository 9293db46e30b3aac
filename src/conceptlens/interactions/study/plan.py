"""What a study can measure on its samples, settled before any game is played."""

from dataclasses import replace

import numpy as np

from conceptlens.core.notes import note_assumption
from conceptlens.core.progress import track
from conceptlens.games.transform import full_and_empty
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.inputs.kinds.arrays.image import ImageMasker
from conceptlens.interactions.study.protocol import PGD, NoGradient, Protocol, attacked, pixel_range
from conceptlens.interactions.study.samples import Samples
from conceptlens.network.network import Network
from conceptlens.network.tasks import choose_scorer


class Plan:
    """It reads every sample once, so that a bad one is named before the long work.

    Attributes:
        protocol: only the games that apply.
        classes: each class's samples.
        omitted: why each metric that cannot apply is left out.
    """

    def __init__(self, network: Network, samples: Samples, asked: Protocol, progress: bool) -> None:
        members: dict[object, list[int]] = {}
        for index, label in enumerate(samples.labels):
            members.setdefault(label, []).append(index)
        self.samples = samples
        self.classes = [np.array(rows) for rows in members.values()]
        self.model = network.bundle.name
        self.score = _check_labels(network, samples, asked, list(members))
        first = samples[0].masker
        self.digests: list[str] = []
        sizes = []
        alike = True
        with track("Reading the samples", len(samples), enabled=progress) as advance:
            for sample in samples:
                self.digests.append(sample.digest)
                sizes.append(len(sample.masker.players))
                alike = alike and sample.masker.has_players_of(first)
                advance(1)
        self.sizes = np.array(sizes)
        self.players = first.players if alike else ()

        omitted: dict[str, str] = {}
        self.protocol = asked
        if not (asked.draws and first.takes_noise):
            reason = "noise cannot be added to this input" if asked.draws else "noise is 0"
            omitted |= dict.fromkeys(("variance", "stability", "instability"), reason)
            self.protocol = replace(asked, draws=0)
        if not alike:
            omitted["consistency"] = "the samples do not share their players"
        elif max(map(len, self.classes)) < 2:
            omitted["consistency"] = "no class has two samples"
        if len(set(sizes)) > 1:
            reason = "the samples differ in their number of players"
            omitted = dict.fromkeys(("instability", "adversarial"), reason) | omitted
        obstacle = omitted.get("adversarial") or _obstacle_to_attack(network, samples, asked)
        attacked_input = first.of_input()
        if obstacle:
            omitted["adversarial"] = obstacle
            self.protocol = replace(self.protocol, attack=None)
        elif isinstance(attacked_input, ImageMasker) and not pixel_range(network, attacked_input):
            note_assumption(
                "The images' normalisation is unknown, so your attack's radius and step were taken "
                "in the units of the noise, and the attacked images were not clipped."
            )
        self.omitted = omitted


def _check_labels(network: Network, samples: Samples, asked: Protocol, labels: list) -> str:
    """Refuse a label that is no class of the model, and return the score's name."""
    masker = samples[0].masker
    with network.running():
        output = network(masker(full_and_empty(len(masker.players))))
    scorer = choose_scorer(network, output, 2, target=None, score=asked.score)
    samples.scores_a_class = scorer.target is not None
    if samples.scores_a_class:
        for label in labels:
            choose_scorer(network, output, 2, target=label, score=asked.score)
    return scorer.name


def _obstacle_to_attack(network: Network, samples: Samples, asked: Protocol) -> str | None:
    """One step on every sample is cheap beside its games, and finds any that cannot be attacked."""
    if asked.attack is None:
        return "no attack was asked for"
    for index, sample in enumerate(samples):
        masker = sample.masker.of_input()
        if not isinstance(masker, ArrayMasker) or not masker.takes_noise:
            return "only one array of real numbers can be attacked"
        if network.module is None:
            return "an attack needs the gradients of a PyTorch module"
        is_image = isinstance(masker, ImageMasker)
        if is_image and asked.attack == PGD() and not pixel_range(network, masker):
            return (
                "the attack is in fractions of the pixel range, which is unknown (give the model "
                "as ModelBundle(..., normalisation=(mean, std)))"
            )
        try:
            step = replace(asked.attack, steps=1)
            attacked(network, masker, step, label=sample.label, score=asked.score)
        except NoGradient as error:
            return f"{error.reason} (sample {index})"
    return None
