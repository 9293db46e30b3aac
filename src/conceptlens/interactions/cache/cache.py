"""``cache=``: which kept scores belong to a game, and whether to trust them."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from conceptlens.core.files import PathLike
from conceptlens.core.notes import note_assumption
from conceptlens.core.seeding import generator
from conceptlens.inputs.kinds.base import Masker, Masking
from conceptlens.interactions.cache.keys import key_of
from conceptlens.interactions.cache.store import GameStore, StoreFailure
from conceptlens.interactions.game.journal import BatchStore, Journal, Record
from conceptlens.interactions.game.model_game import ModelGame
from conceptlens.network.network import Network
from conceptlens.network.oracle import rounding
from conceptlens.network.tasks import Score
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.inspection import comes_from, estimator_of, unwrapped
from conceptlens.readers.paths import first_line
from conceptlens.readers.served import ServerFailure

# How many kept scores the model must repeat. A judgement: each costs a pass of its own, and a model
# that has changed seldom agrees with the old one on both ends and so many masks.
_MOST_RERUN_MASKS = 8
# Once a run is trusted, its other games rerun one mask in this many, so small games stay cheap.
_KEPT_MASKS_FOR_A_RERUN = 64
# A random model's kept score may be this many times as far from a new one as two new ones are.
# It is generous, since a few reruns understate the noise and a refuted run loses all its scores.
_NOISE_ALLOWED = 6
_ESTIMATOR_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")
_ASSUMED = (
    "Scores were taken from the cache. The model's code and variables are the same, and a few "
    "cached scores came out the same when run again, so any file or service that it reads was "
    "assumed to be unchanged."
)


@dataclass
class Cache:
    """The kept scores of one model, which ``identified`` knows by the key of its code and state.

    No key shows a file or a service, so the model must also repeat a few of a game's scores.

    Attributes:
        model: the key of the model's code and state, with its bundle and any score function.
        has_weights: whether it is a module or an estimator, and so unlikely to be a service.
        run: marks the games that begin here.
        trusted, refuted: the earlier runs whose scores the model has repeated, or once has not.
        served: for each key, the run whose scores its game was given.
        noise: the most that the model has been seen to differ from itself.
    """

    store: BatchStore
    model: str
    has_weights: bool
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    trusted: set[str] = field(default_factory=set)
    refuted: set[str] = field(default_factory=set)
    served: dict[str, str] = field(default_factory=dict)
    noise: float = 0.0

    def keys(self, network: Network, options: Masking) -> Callable[[Masker], str]:
        """The key of each game, from the model, every field of ``options`` and the masker."""
        bundle = network.bundle
        in_model = [network, bundle, bundle.model, bundle.tokenizer, options.score]
        asked = key_of(options, skipped=in_model)
        return lambda masker: key_of(self.model, asked, masker, skipped=in_model)

    def holds(self, key: str) -> bool:
        return bool(self._runs(key))

    def is_refuted(self, key: str) -> bool:
        """Whether a game was given scores that a later game showed to be another model's."""
        return self.served.get(key) in self.refuted

    def attach(self, key: str, game: ModelGame) -> None:
        """Give ``game`` the scores that are kept for it, and keep its new ones."""
        self.served.pop(key, None)
        for run, records in reversed(self._runs(key).items()):
            if all(record.score != game.scorer.name for record in records):
                continue
            journal = Journal(self.store, key, run, records[0].ends, records)
            is_own = run == self.run  # As for an input that is given twice.
            if not is_own and not self._is_repeated(game, journal, records):
                self.refuted.add(run)
                continue
            self.trusted.add(run)
            self.served[key] = run
            game.journal = journal
            game.path = records[-1].path
            game.ends = np.array(records[0].ends)
            if not is_own and not self.has_weights:
                note_assumption(_ASSUMED)
            return
        game.journal = Journal(self.store, key, self.run, game.ends.tolist(), [])

    def first_run(self, name: str, game: ModelGame) -> str:
        """Names the model: the run in which it first gave a few of the scores of ``game``."""
        key = key_of(self.model, name)
        self.attach(key, game)
        masks = generator(0, "probes").random((_MOST_RERUN_MASKS, len(game.players))) < 0.5
        game(masks)
        if not self.holds(key):  # The masks were all ends, as with one player.
            assert game.journal is not None
            full = np.ones((1, len(game.masker.players)), dtype=bool)
            game.journal.add(full, game.ends[:1], game.scorer.name, game.path)
        return self.served.get(key, self.run)

    def for_worker(self, keys: Iterable[str]) -> "Cache":
        """A copy for these games that can travel to a worker, which has no access to the store."""
        store = _MemoryStore({key: self.store.batches(key) for key in keys})
        return replace(self, store=store, served={})

    def merge(self, returned: "Cache") -> None:
        """Keep what a worker has scored and learnt with its copy."""
        assert isinstance(returned.store, _MemoryStore)
        for key, content in returned.store.added.values():
            self.store.add(key, content)
        self.trusted |= returned.trusted
        self.refuted |= returned.refuted
        self.served |= returned.served

    def _runs(self, key: str) -> dict[str, list[Record]]:
        runs: dict[str, list[Record]] = {}
        for record in map(Record.read, self.store.batches(key)):
            if record.run not in self.refuted:
                runs.setdefault(record.run, []).append(record)
        return runs

    def _is_repeated(self, game: ModelGame, journal: Journal, records: list[Record]) -> bool:
        """By the two ends, which the game has just scored, and a few masks that each run alone."""
        score = game.scorer.name
        count = _MOST_RERUN_MASKS
        if records[0].run in self.trusted:
            kept_masks = sum(len(each.scores) for each in records)
            count = min(1 + kept_masks // _KEPT_MASKS_FOR_A_RERUN, count)
        masks = journal.sample(count, score, generator(0, "probes", len(self.served)))
        kept = game.comparable(np.append(journal.known(masks, score), records[0].ends))
        truth = game.comparable(np.append(game.alone(masks), game.ends))
        gap = np.abs(kept - truth).max()
        tolerance = rounding(kept, game.scorer.task.precision)
        if gap > tolerance + _NOISE_ALLOWED * self.noise:
            again = game.comparable(game.alone(masks))
            self.noise = max(self.noise, np.abs(again - truth[: len(masks)]).max())
        return bool(gap <= tolerance + _NOISE_ALLOWED * self.noise)


@dataclass
class _MemoryStore:
    """A worker's copy of some games' batches, and those that it adds."""

    held: dict[str, list[bytes]]
    added: dict[int, tuple[str, bytes]] = field(default_factory=dict)

    def batches(self, key: str) -> list[bytes]:
        return self.held[key]

    def add(self, key: str, content: bytes) -> int:
        number = next(reversed(self.added), 0) + 1
        self.added[number] = key, content
        return number

    def drop(self, number: int) -> None:
        del self.added[number]


def has_weights(bundle: ModelBundle) -> bool:
    """Whether the model is a module or a fitted estimator, or a method of one."""
    owner = getattr(bundle.model, "__self__", bundle.model)
    is_fitted = any(
        comes_from(estimator_of(bundle.model), library) for library in _ESTIMATOR_LIBRARIES
    )
    return is_fitted or isinstance(owner, torch.nn.Module)


@contextmanager
def identified(store: BatchStore, network: Network, score: Score | None) -> Iterator[Cache]:
    """The cache of this model. What the model changes in itself during the block is no change.

    It may count its calls, or keep what it has worked out. So the state in which the block leaves
    it is stored as another name for the state in which it began.
    """
    before = _model_key(network, score)
    first = next((each.decode() for each in store.batches(before)), before)
    try:
        yield Cache(store, first, has_weights(network.bundle))
    finally:
        after = _model_key(network, score)
        with suppress(StoreFailure):  # It would hide the block's own error, or its result.
            if after != first and not store.batches(after):
                store.add(after, first.encode())


def _model_key(network: Network, score: Score | None) -> str:
    bundle = replace(network.bundle, model=unwrapped(network.bundle.model))
    hooks = [*_global_forward_pre_hooks.values(), *_global_forward_hooks.values()]
    with network.running():  # Whether the model was left in training mode changes no score.
        try:
            return key_of(bundle, score if callable(score) else None, hooks)
        except Exception as error:  # Any object at all may be within the model's reach.
            note_assumption(
                f"A part of the model could not be read ({first_line(error)}), so no cached score "
                "can be shown to be its own, and this run cannot be resumed."
            )
            return uuid.uuid4().hex


@contextmanager
def resumable(
    folder: PathLike | None, network: Network, score: Score | None
) -> Iterator[Cache | None]:
    """The cache in ``folder``, if there is one. An interrupt is told how to resume."""
    try:
        if folder is None:
            yield None
        elif network.is_served:  # Its replies are kept, since a score that is checked costs a call.
            with closing(GameStore(folder)) as network.asker.store:
                yield None
            network.asker.store = None
        else:
            with closing(GameStore(folder)) as store, identified(store, network, score) as cache:
                yield cache
    except ServerFailure as failure:
        raise ServerFailure(f"{failure} {how_to_resume(folder)}") from None
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(how_to_resume(folder))
        raise


def how_to_resume(folder: PathLike | None) -> str:
    """A sentence for work that stopped short."""
    if folder is None:
        return "Give cache= (--cache) a folder, so that a run can resume where it stopped."
    return f"The scores so far are kept in {folder}. Run it again with the same cache to resume."
