"""The analysis of Liu et al.: in one call, or recorded for one model after another."""

from __future__ import annotations

import copy
import os
import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.files import PathLike
from conceptlens.core.notes import Notes, collecting, note_assumption, pass_on, with_notes
from conceptlens.core.progress import Advance, announce, track
from conceptlens.games.attribution.dividends import rounding_of
from conceptlens.games.transform import mobius
from conceptlens.inputs.masking.baselines import Tau
from conceptlens.inputs.types import BaselineLike, Inputs, PlayersLike, Tokenizer
from conceptlens.interactions.cache.cache import Cache, identified
from conceptlens.interactions.cache.keys import key_of
from conceptlens.interactions.cache.store import GameStore
from conceptlens.interactions.cluster import connected, on_cluster
from conceptlens.interactions.game.evaluators import PATHS
from conceptlens.interactions.game.model_game import ModelGame
from conceptlens.interactions.study.metrics import Dividends, summarise
from conceptlens.interactions.study.plan import Plan
from conceptlens.interactions.study.protocol import CLEAN, PGD, Protocol, Sample
from conceptlens.interactions.study.result import FINAL, Study
from conceptlens.interactions.study.samples import Samples
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, check_score
from conceptlens.readers.bundle import Model, ModelBundle
from conceptlens.readers.models import as_bundle
from conceptlens.readers.weights import Weights, load_weights

if TYPE_CHECKING:
    from distributed import Client

PAPER_ATTACK = PGD()

# A key, the sample, and the name of one of its games.
_Job = tuple[str, Sample, str]


@with_notes
def study(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike | str | None = None,
    *,
    per_class: int | None = None,
    players: PlayersLike | None = None,
    baseline: BaselineLike | None = None,
    reference: Inputs | None = None,
    checkpoints: Mapping[Any, Model | Weights] | None = None,
    score: Score = "log_odds",
    noise: float = 0.02,
    draws: int = 5,
    attack: PGD | None = PAPER_ATTACK,
    cache: PathLike | None = None,
    client: Client | str | None = None,
    path: str = "auto",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Study:
    """How stable, consistent, early and robust a model's concepts are, by order.

    A concept's order is its number of players. An input's score is that of its true label. For each
    input and checkpoint, all 2ⁿ masks are evaluated 2 + ``draws`` times: on the clean input, under
    attack, and under each draw of noise. ``baseline``, ``reference``, ``score`` and ``path`` are as
    in ``explain``.

    Args:
        labels: as in ``audit``.
        per_class: the most inputs of each class to study, drawn at random. By default all.
        players: as in ``explain``. For images the default is twelve cells from the centre of an
            8 × 8 grid, the same for all samples.
        checkpoints: earlier states of the model by name, in order: models, or files of weights.
        noise: the standard deviation of the Gaussian noise, in standard deviations of
            ``reference`` or, without one, in the input's units. 0 skips the noise.
        draws: how many times noise is drawn for each input.
        attack: the attack's settings, or None to skip it.
        cache: a folder that stores scores as they are computed, so that a run can be resumed.
        client: a ``distributed.Client`` or a scheduler's address, to run on a Dask cluster.

    Examples:
        >>> def model(x):  # One concept of order 2, with effect 5, and none of order 1.
        ...     return 5 * x[:, 0] * x[:, 1]
        >>> inputs, labels = np.array([[1.0, 1.0], [-1.0, -1.0]]), [1, 1]
        >>> s = cl.study(model, inputs, labels, baseline="zero", noise=0, attack=None)
        >>> s.to_frame().set_index("order")["mean"].round(3).to_dict()
        {1: 0.0, 2: 5.0}
    """
    if not isinstance(checkpoints, Mapping | None) or FINAL in (checkpoints or ()):
        raise ConceptLensError(
            f'Give checkpoints by name, as in {{"5": early}}. {FINAL!r} is the model itself.'
        )
    bundle = as_bundle(model, tokenizer=tokenizer)
    recorder = Recorder(
        inputs,
        labels,
        per_class=per_class,
        players=players,
        baseline=baseline,
        reference=reference,
        score=score,
        noise=noise,
        draws=draws,
        attack=attack,
        cache=cache,
        client=client,
        path=path,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )
    earlier = {
        str(name): partial(_loaded, bundle, state) for name, state in (checkpoints or {}).items()
    }
    recorder._record_all({**earlier, FINAL: lambda: bundle})
    return recorder.result()


class Recorder:
    """Run ``study`` during training, without keeping checkpoints. The options are the same.

    Call ``record(model, name)`` in the training loop, and ``result()`` whenever you like.

    Examples:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> recorder = cl.Recorder(torch.ones(2, 2), [1, 1], baseline="zero", noise=0, attack=None)
        >>> for epoch in (1, 2, 3):
        ...     _ = nn.init.constant_(model.weight, epoch)  # In place of training.
        ...     recorder.record(model, epoch)
        >>> singles = recorder.result().to_frame().query("order == 1")
        >>> singles.set_index("checkpoint")["mean"].round(3).to_dict()
        {'1': 1.0, '2': 2.0, 'final': 3.0}
    """

    def __init__(
        self,
        inputs: Inputs,
        labels: ArrayLike | str | None = None,
        *,
        per_class: int | None = None,
        players: PlayersLike | None = None,
        baseline: BaselineLike | None = None,
        reference: Inputs | None = None,
        score: Score = "log_odds",
        noise: float = 0.02,
        draws: int = 5,
        attack: PGD | None = PAPER_ATTACK,
        cache: PathLike | None = None,
        client: Client | str | None = None,
        path: str = "auto",
        tokenizer: Tokenizer | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        check_score(score)
        check_choice("path", path, PATHS)
        if not noise >= 0 or not isinstance(attack, PGD | None):
            raise ConceptLensError(
                "Give noise= a standard deviation of 0 or more, and attack= a PGD or None."
            )
        draws = check_count("draws", draws, least=2) if noise else 0  # A variance needs two.
        self._asked = Protocol(
            score=score, noise=float(noise), draws=draws, attack=attack, path=path, seed=seed
        )
        self._samples = partial(
            Samples,
            inputs=inputs,
            labels=labels,
            per_class=None if per_class is None else check_count("per_class", per_class),
            players=players,
            baseline=baseline,
            reference=reference,
            seed=seed,
            is_scored_by_class=not callable(score),
            progress=progress,
        )
        self._network = partial(Network, tokenizer=tokenizer, batch_size=batch_size)
        self._tau = baseline.tau if isinstance(baseline, Tau) else None
        self._cache = cache
        self._client = client
        self._progress = progress
        self._store = GameStore(cache)
        weakref.finalize(self, self._store.close)
        self._plan: Plan | None = None
        self._notes: Notes = {}
        self._recorded: dict[str, tuple[str, float]] = {}

    def record(self, model: Model, name: object) -> None:
        """Evaluate the masks on ``model`` as it is now. The model is not changed."""
        with collecting(self._notes):
            self._record_all({str(name): lambda: model})

    @with_notes
    def result(self) -> Study:
        """The study so far, in which the last record is called ``"final"``."""
        if self._plan is None or not self._recorded:
            raise ConceptLensError("Nothing has been recorded. Call record(model, name) first.")
        plan = self._plan
        summaries = []
        with track("Metrics", len(self._recorded), enabled=self._progress) as advance:
            for key, precision in self._recorded.values():
                summaries.append(summarise(partial(self._read, plan, key, precision), plan))
                advance(1)
        protocol = plan.protocol
        pass_on(self._notes)
        for name, why in plan.omitted.items():
            note_assumption(f"Left out: {name}, because {why}.")
        return Study(
            checkpoints=(*list(self._recorded)[:-1], FINAL),
            players=plan.players,
            **_stacked(summaries),
            omitted=plan.omitted,
            samples=len(plan.sizes),
            noise=protocol.noise if protocol.draws else 0.0,
            draws=protocol.draws,
            tau=self._tau,
            attack=None if protocol.attack is None else str(protocol.attack),
            model=plan.model,
            score=plan.score,
            baseline=plan.samples[0].masker.baseline,
            seed=protocol.seed,
        )

    def _record_all(self, loaders: dict[str, Any]) -> None:
        """Check every model and state the cost, then play. Only one is loaded at a time."""
        taken = self._recorded.keys() & {*loaders, FINAL}
        if taken:
            raise ConceptLensError(
                f"{min(taken)!r} has been recorded already. Give each record its own name, and "
                f"{FINAL!r} only to the last."
            )
        if self._plan is None:
            network = self._network(list(loaders.values())[-1]())
            with self._identified(network):
                samples = self._samples(network, is_trained=FINAL in loaders)
                self._plan = Plan(network, samples, self._asked, self._progress)
        plan = self._plan
        keys = {name: self._key(plan, self._network(load())) for name, load in loaders.items()}
        missing = [
            1 << int(plan.sizes[index])
            for key in {key for key, _ in keys.values()}
            for index, _ in self._missing(plan, key)
        ]
        if self._progress and not self._recorded:
            planned = len(keys) * len(plan.sizes) * len(plan.protocol.games)
            announce(
                f"{len(missing):,} of {planned:,} sets of masks to evaluate: "
                f"{sum(missing):,} masked inputs."
            )
        with (
            connected(self._client) as client,
            track("Sets of masks", len(missing), enabled=self._progress) as advance,
        ):
            for name, load in loaders.items():
                network = self._network(load())
                with self._identified(network):
                    self._play(plan, network, keys[name][0], client, advance)
                self._recorded[name] = keys[name]

    def _identified(self, network: Network) -> AbstractContextManager[Cache | None]:
        if self._cache is None:
            return nullcontext()
        return identified(self._store, network, self._asked.score)

    def _key(self, plan: Plan, network: Network) -> tuple[str, float]:
        """A key for the model and its score, and the machine epsilon of its output."""
        first = plan.samples[0]
        score = plan.protocol.score
        with self._identified(network) as cache, network.running():
            game = ModelGame(network, first.masker, target=first.target, score=score, path="plain")
            name = key_of(game.scorer.name, first.digest)
            key = uuid.uuid4().hex if cache is None else cache.first_run(name, game)
        return key, game.scorer.task.precision

    def _missing(self, plan: Plan, key: str) -> Iterator[tuple[int, str]]:
        for digest, index in {digest: k for k, digest in enumerate(plan.digests)}.items():
            for game in plan.protocol.games:
                if self._store.get(key_of(key, digest, game), 1 << int(plan.sizes[index])) is None:
                    yield index, game

    def _play(self, plan: Plan, network: Network, key: str, client: Any, advance: Advance) -> None:
        def jobs() -> Iterator[_Job]:
            for index, games in groupby(self._missing(plan, key), itemgetter(0)):
                sample = plan.samples[index]
                for _, game in games:
                    yield key_of(key, plan.digests[index], game), sample, game

        play = partial(_played, plan.protocol)
        if client is None:
            finished: Iterator[tuple[str, np.ndarray]] = (play(network, job) for job in jobs())
        else:
            finished = on_cluster(client, network, play, jobs(), score=plan.protocol.score)
        for game_key, scores in finished:
            self._store[game_key] = scores
            advance(1)

    def _read(self, plan: Plan, key: str, precision: float, index: int) -> Dividends:
        digest = plan.digests[index]
        final, _ = list(self._recorded.values())[-1]
        games = [key_of(final, digest, CLEAN)]
        games += [key_of(key, digest, game) for game in plan.protocol.games]
        scores = np.array([self._store.get(game, 1 << int(plan.sizes[index])) for game in games])
        last, clean, noisy, attacked = np.split(mobius(scores), [1, 2, 2 + plan.protocol.draws])
        return Dividends(clean[0], last[0], noisy, attacked, rounding_of(scores[1], precision))


def _played(protocol: Protocol, network: Network, job: _Job) -> tuple[str, np.ndarray]:
    key, sample, game = job
    return key, protocol.play(network, sample, game)


def _loaded(final: ModelBundle, state: Any) -> ModelBundle:
    """A checkpoint, with the final model's preprocessing and class names."""
    if not isinstance(state, str | os.PathLike | Mapping):
        return state if isinstance(state, ModelBundle) else replace(final, model=state)
    if not isinstance(final.model, torch.nn.Module):
        raise ConceptLensError(
            "Weights can be loaded only into a PyTorch module. Give each checkpoint as a model."
        )
    module = copy.deepcopy(final.model)
    if not isinstance(state, Mapping):
        load_weights(module, state)
        return replace(final, model=module)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ConceptLensError(f"A checkpoint does not fit the model: {error}") from error
    return replace(final, model=module)


def _stacked(parts: list[Any]) -> Any:
    """Arrays, or dictionaries of them, along a new first axis."""
    if isinstance(parts[0], dict):
        return {name: _stacked([part[name] for part in parts]) for name in parts[0]}
    return np.array(parts)
