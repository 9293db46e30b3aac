"""Playing a study's games for one model after another, and summing them up."""

import weakref
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError, check_choice, check_count
from conceptlens.core.files import PathLike
from conceptlens.core.notes import collecting
from conceptlens.core.progress import Advance, announce, track
from conceptlens.games.dividends import rounding_of
from conceptlens.games.transform import mobius
from conceptlens.inputs.baselines import Tau
from conceptlens.interactions.evaluators import PATHS
from conceptlens.interactions.study.attack import PGD
from conceptlens.interactions.study.cluster import Job, connected, play_on_cluster
from conceptlens.interactions.study.identity import has_weights, identify
from conceptlens.interactions.study.metrics import Dividends
from conceptlens.interactions.study.plan import Plan, make_plan
from conceptlens.interactions.study.protocol import CLEAN, Protocol
from conceptlens.interactions.study.result import FINAL, Study
from conceptlens.interactions.study.samples import Samples
from conceptlens.interactions.study.store import GameStore, key_of
from conceptlens.interactions.study.summary import summarise
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, check_score

PAPER_ATTACK = PGD()


class Recorder:
    """Watch orders being learned, without keeping checkpoints. The options are those of ``study``.

    Call ``record(model, name)`` in the training loop, and ``result()`` whenever you like.
    """

    def __init__(
        self,
        inputs: Any,
        labels: Any,
        *,
        players: Any = None,
        baseline: Any = None,
        reference: Any = None,
        score: Score = "log_odds",
        noise: float = 0.02,
        draws: int = 5,
        attack: PGD | None = PAPER_ATTACK,
        cache: PathLike | None = None,
        client: Any = None,
        path: str = "auto",
        tokenizer: Any = None,
        seed: int = 0,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> None:
        check_score(score)
        check_choice("path", path, PATHS)
        if not noise >= 0 or not isinstance(attack, PGD | None):
            raise ConceptLensError("Give noise= a deviation of 0 or more, and attack= PGD or None.")
        draws = check_count("draws", draws, least=2) if noise else 0
        self._asked = Protocol(
            score=score, noise=float(noise), draws=draws, attack=attack, path=path, seed=seed
        )
        options: dict[str, Any] = {
            "players": players,
            "baseline": baseline,
            "reference": reference,
            "seed": seed,
        }
        self._samples = lambda network: Samples(network, inputs, labels, **options)
        self._network = partial(Network, tokenizer=tokenizer, batch_size=batch_size)
        self._tau = baseline.tau if isinstance(baseline, Tau) else None
        self._cache, self._client, self._progress = cache, client, progress
        self._store = GameStore(cache)
        weakref.finalize(self, self._store.close)
        self._plan: Plan | None = None
        self._notes: dict[str, None] = {}
        self._recorded: dict[str, tuple[str, float]] = {}

    def record(self, model: Any, name: object) -> None:
        """Play the games of ``model`` as it is now. It is left as it was."""
        with collecting(self._notes):
            self._record_all({str(name): lambda: model})

    def result(self) -> Study:
        """The study so far, in which the last record is called ``"final"``."""
        if self._plan is None or not self._recorded:
            raise ConceptLensError("Nothing has been recorded. Call record(model, name) first.")
        plan, summaries = self._plan, []
        with track("Metrics", len(self._recorded), enabled=self._progress) as advance:
            for key, precision in self._recorded.values():
                read = partial(self._read, plan, key, precision)
                summaries.append(
                    summarise(
                        read,
                        plan.classes,
                        plan.sizes,
                        skipped=list(plan.omitted),
                        seed=plan.protocol.seed,
                    )
                )
                advance(1)

        def stacked(field: str) -> dict[str, np.ndarray]:
            parts = [getattr(summary, field) for summary in summaries]
            return {name: np.array([part[name] for part in parts]) for name in parts[0]}

        protocol = plan.protocol
        left_out = (f"Left out: {name}, because {why}." for name, why in plan.omitted.items())
        return Study(
            checkpoints=(*list(self._recorded)[:-1], FINAL),
            players=plan.players,
            by_order=stacked("by_order"),
            by_concept=stacked("by_concept"),
            by_sample=stacked("by_sample"),
            histogram=np.array([summary.histogram for summary in summaries]),
            curve=np.array([summary.curve for summary in summaries]),
            omitted=plan.omitted,
            samples=len(plan.sizes),
            noise=protocol.noise if protocol.draws else 0.0,
            draws=protocol.draws,
            tau=self._tau,
            attack=None if protocol.attack is None else str(protocol.attack),
            model=plan.model,
            score=plan.score,
            baseline=plan.baseline,
            seed=protocol.seed,
            notes=(*plan.notes, *left_out, *self._notes),
        )

    def _record_all(self, loaders: dict[str, Any]) -> None:
        """Check every model and state the cost, then play. Only one is loaded at a time."""
        if taken := self._recorded.keys() & {*loaders, FINAL}:
            raise ConceptLensError(
                f"{min(taken)!r} has been recorded already. Give each record its own name, and "
                f"{FINAL!r} only to the last."
            )
        if self._plan is None:
            network = self._network(list(loaders.values())[-1]())
            if self._cache is not None and not has_weights(network.bundle):
                raise ConceptLensError(
                    "A plain function has no weights to tell its stored games by. "
                    "Leave out cache=, or give the module or the estimator itself."
                )
            self._plan = make_plan(
                network, self._samples(network), self._asked, progress=self._progress
            )
        plan, first = self._plan, self._plan.samples[0]
        keys = {
            name: identify(self._network(load()), plan.protocol, first, self._store)
            for name, load in loaders.items()
        }
        missing = [
            1 << int(plan.sizes[index])
            for key in {key for key, _ in keys.values()}
            for index, _ in self._missing(plan, key)
        ]
        if self._progress and not self._recorded:
            planned = len(keys) * len(plan.sizes) * len(plan.protocol.games)
            announce(
                f"{len(missing):,} of {planned:,} games to play: {sum(missing):,} masked inputs."
            )
        with (
            connected(self._client) as client,
            track("Games", len(missing), enabled=self._progress) as advance,
        ):
            for name, load in loaders.items():
                self._play(plan, self._network(load()), keys[name][0], client, advance)
                self._recorded[name] = keys[name]

    def _missing(self, plan: Plan, key: str) -> Iterator[tuple[int, str]]:
        for digest, index in {digest: k for k, digest in enumerate(plan.digests)}.items():
            for game in plan.protocol.games:
                if self._store.get(key_of(key, digest, game), 1 << int(plan.sizes[index])) is None:
                    yield index, game

    def _play(self, plan: Plan, network: Network, key: str, client: Any, advance: Advance) -> None:
        def jobs() -> Iterator[Job]:
            for index, games in groupby(self._missing(plan, key), itemgetter(0)):
                sample = plan.samples[index]
                for _, game in games:
                    yield key_of(key, plan.digests[index], game), sample, game

        finished = (
            ((k, plan.protocol.play(network, sample, game)) for k, sample, game in jobs())
            if client is None
            else play_on_cluster(client, network, plan.protocol, jobs())
        )
        for game_key, scores in finished:
            self._store[game_key] = scores
            advance(1)

    def _read(self, plan: Plan, key: str, precision: float, index: int) -> Dividends:
        digest, (final, _) = plan.digests[index], list(self._recorded.values())[-1]
        games = [
            key_of(final, digest, CLEAN),
            *(key_of(key, digest, g) for g in plan.protocol.games),
        ]
        scores = np.array([self._store.get(game, 1 << int(plan.sizes[index])) for game in games])
        dividends, end = mobius(scores), 2 + plan.protocol.draws
        return Dividends(
            dividends[1],
            dividends[0],
            dividends[2:end],
            dividends[end:],
            rounding_of(scores[1], precision),
        )
