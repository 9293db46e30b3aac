"""What a study can measure on its samples, settled before any game is played."""

from dataclasses import dataclass, replace

import numpy as np

from conceptlens.core.progress import track
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.inputs.kinds.arrays.image import ImageMasker
from conceptlens.interactions.study.attack import NoGradient, attacked, pixel_range
from conceptlens.interactions.study.protocol import Protocol, Sample
from conceptlens.interactions.study.samples import Samples
from conceptlens.network.network import Network
from conceptlens.network.tasks import choose_scorer


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """``protocol`` holds only the games that apply; ``classes`` lists each class's samples."""

    samples: Samples
    protocol: Protocol
    digests: list[str]
    sizes: np.ndarray
    classes: list[np.ndarray]
    players: tuple[str, ...]
    omitted: dict[str, str]
    model: str
    score: str
    baseline: str
    notes: tuple[str, ...]


def make_plan(network: Network, samples: Samples, asked: Protocol, *, progress: bool) -> Plan:
    """Read every sample once, so that a bad one is named before the long work."""
    members: dict[object, list[int]] = {}
    for index, label in enumerate(samples.labels):
        members.setdefault(label, []).append(index)
    score = _check_labels(network, samples, asked, list(members))
    first, digests, sizes, alike = samples[0], [], [], True
    with track("Reading the samples", len(samples), enabled=progress) as advance:
        for sample in samples:
            digests.append(sample.digest)
            sizes.append(len(sample.masker.players))
            alike = alike and sample.masker.has_players_of(first.masker)
            advance(1)

    omitted: dict[str, str] = {}
    protocol, notes = asked, first.masker.notes
    if not (asked.draws and first.masker.takes_noise):
        reason = "this kind of input takes no noise" if asked.draws else "noise is 0"
        omitted |= dict.fromkeys(("variance", "stability", "instability"), reason)
        protocol = replace(protocol, draws=0)
    if not alike:
        omitted["consistency"] = "the samples do not share their players"
    elif max(map(len, members.values())) < 2:
        omitted["consistency"] = "no class has two samples"
    if len(set(sizes)) > 1:
        reason = "the samples differ in their number of players"
        omitted = dict.fromkeys(("instability", "adversarial"), reason) | omitted
    if obstacle := omitted.get("adversarial") or _obstacle_to_attack(network, samples, asked):
        omitted["adversarial"], protocol = obstacle, replace(protocol, attack=None)
    elif _pixel_range_is_unknown(network, first):
        notes += (
            "The images' normalisation is unknown, so the attack is not in pixel units and is not "
            "clipped. Give the model as ModelBundle(..., normalisation=(mean, std)).",
        )
    return Plan(
        samples=samples,
        protocol=protocol,
        digests=digests,
        sizes=np.array(sizes),
        classes=list(map(np.array, members.values())),
        players=first.masker.players if alike else (),
        omitted=omitted,
        model=network.bundle.name,
        score=score,
        baseline=first.masker.baseline,
        notes=notes,
    )


def _check_labels(network: Network, samples: Samples, asked: Protocol, labels: list) -> str:
    """Refuse a label that is no class of the model, and return the score's name."""
    masker = samples[0].masker
    with network.running():
        output = network(masker(np.eye(2, 1).repeat(len(masker.players), axis=1) > 0))
    scorer = choose_scorer(network, output, 2, target=None, score=asked.score)
    samples.scores_a_class = scorer.target is not None
    for label in labels if samples.scores_a_class else ():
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
        try:
            step = replace(asked.attack, steps=1)
            attacked(network, masker, step, label=sample.label, score=asked.score)
        except NoGradient as error:
            return f"{error.reason} (sample {index})"
    return None


def _pixel_range_is_unknown(network: Network, first: Sample) -> bool:
    masker = first.masker.of_input()
    return isinstance(masker, ImageMasker) and pixel_range(network, masker) is None
