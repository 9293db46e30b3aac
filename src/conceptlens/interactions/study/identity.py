"""Whose games a study's store holds."""

import itertools
import uuid

import numpy as np

from conceptlens.core.seeding import generator
from conceptlens.interactions.keys import has_weights, key_of, state_of
from conceptlens.interactions.model_game import ModelGame
from conceptlens.interactions.store import GameStore
from conceptlens.interactions.study.protocol import Protocol, Sample
from conceptlens.network.network import Network

_PROBES = 6


def identify(
    network: Network, protocol: Protocol, first: Sample, store: GameStore
) -> tuple[str, float]:
    """A key for the model and its score, and the machine epsilon of its output.

    Equal weights can sit in changed code, so the key also depends on a few real scores.
    """
    with network.running():
        game = ModelGame(
            network, first.masker, target=first.target, score=protocol.score, path="plain"
        )
        probed = game(generator(0, "probes").random((_PROBES, len(game.players))) < 0.5)
    scores, precision = np.concatenate([game.ends, probed]), game.scorer.task.precision
    if not has_weights(network.bundle):
        return uuid.uuid4().hex, precision
    score = getattr(protocol.score, "__qualname__", protocol.score)
    state = key_of(state_of(network), network.bundle.normalisation, score, first.digest)
    # Another processor or batch size changes the last digits, and must not count as a change.
    tolerance = 64 * precision * np.abs(scores).max()
    keys = (key_of(state, variant) for variant in itertools.count())
    while (key := next(keys)) in store:
        # Where these scores are damaged, nothing says whose the games are, so they are passed over.
        stored = store.get(key, len(scores))
        if stored is not None and np.abs(stored - scores).max() <= tolerance:
            return key, precision
    store[key] = scores
    return key, precision
