"""Telling whether stored games belong to a model."""

import hashlib
import itertools
import uuid
from typing import Any

import joblib
import numpy as np
import torch

from conceptlens.core.seeding import generator
from conceptlens.interactions.model_game import ModelGame
from conceptlens.interactions.study.protocol import Protocol, Sample
from conceptlens.interactions.study.store import GameStore, key_of
from conceptlens.network.network import Network
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.inspection import estimator_of

_PROBES = 6


def has_weights(bundle: ModelBundle) -> bool:
    """Whether the model's state can be read, so that its games can be kept between runs."""
    return isinstance(bundle.model, torch.nn.Module) or estimator_of(bundle.model) is bundle.model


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
    state = key_of(_state(network), network.bundle.normalisation, score, first.digest)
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


def _state(network: Network) -> str:
    if network.module is None:
        return str(joblib.hash(network.bundle.model, hash_name="sha1"))
    digest = hashlib.sha256()
    for name, part in network.module.named_modules():
        settings = {key: value for key, value in vars(part).items() if _is_setting(key, value)}
        digest.update(ascii((name, type(part).__qualname__, sorted(settings.items()))).encode())
        for key, tensor in [
            *part.named_parameters(recurse=False),
            *part.named_buffers(recurse=False),
        ]:
            digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(
                tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def _is_setting(key: str, value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_setting(key, item) for item in value)
    return key != "training" and isinstance(value, int | float | str)
