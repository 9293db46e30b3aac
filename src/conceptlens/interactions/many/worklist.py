"""Explaining many inputs, here or on a cluster, so that one which fails costs only itself."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import Notes, annotated, collecting, pass_on
from conceptlens.core.progress import Advance
from conceptlens.games.transform import full_and_empty
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds.base import Masker
from conceptlens.interactions.cache.cache import Cache
from conceptlens.interactions.cache.store import StoreFailure
from conceptlens.interactions.cluster import on_cluster
from conceptlens.interactions.game.evaluators.convolutions import SharedConvolutions
from conceptlens.interactions.game.evaluators.packed import pack, packs
from conceptlens.interactions.game.evaluators.plain import Plain
from conceptlens.interactions.many.preflight import NotedMasker, Preflight, noted_masker
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.options import Options
from conceptlens.network.network import Network
from conceptlens.network.tasks import Scorer
from conceptlens.network.tasks.placed import Choice

# After this many failures in a row, the fault may be the model's and not the inputs'. A judgement:
# finding out costs one pass, while each further input costs a failing game.
_FAILURES_IN_A_ROW = 4
_UNTRIED = "It was not tried, since the model had stopped answering."


@dataclass(frozen=True)
class _Entry:
    position: int
    masker: Masker
    notes: Notes
    key: str


@dataclass(frozen=True)
class Answer:
    """An input's explanation, and what it gives for ``Explanations.opposites``."""

    explanation: Explanation
    opposites: tuple[str, ...] | None


_Outcome = tuple[int, Answer | ConceptLensError]


class Worklist:
    """Use it inside ``network.running()``.

    Attributes:
        found, causes: by position, the answers, and why the other inputs have none.
        first_error: the first failure, with the position of its input.
        stopped: whether any input was left untried.
    """

    def __init__(
        self,
        examples: Examples,
        preflight: Preflight,
        cache: Cache | None,
        client: Any,
        advance: Advance,
    ) -> None:
        self._network = examples.network
        self._examples = examples
        self._preflight = preflight
        self._cache = cache
        self._client = client
        self._advance = advance
        self._keys: dict[int, str] = {}
        self._last_explained: int | None = None
        self.found: dict[int, Answer] = {}
        self.causes: dict[int, str] = {}
        self.first_error: tuple[int, ConceptLensError] | None = None
        self.stopped = False

    def explain(self, options: Options, rows: list[int]) -> None:
        """Give each of ``rows`` a new answer or a cause."""
        while rows:
            for row in rows:
                self.found.pop(row, None)
            try:
                self._finish(options, rows)
                cause = _UNTRIED
            except ConceptLensError as error:  # The cluster's, or the store's.
                if not self.found:
                    raise
                cause = str(error)
            untried = self._waiting(rows)
            if untried:
                self.stopped = True
                self.causes |= dict.fromkeys(untried, cause)
            rows = self._refuted()

    def _waiting(self, rows: list[int]) -> list[int]:
        return [row for row in rows if row not in self.found and row not in self.causes]

    def _refuted(self) -> list[int]:
        """The inputs that were explained from cached scores which proved to be another model's."""
        if self._cache is None:
            return []
        return [row for row in sorted(self.found) if self._cache.is_refuted(self._keys[row])]

    def _finish(self, options: Options, rows: list[int]) -> None:
        while self._waiting(rows):
            if self._work(options, self._waiting(rows)):
                continue
            if self._last_explained is not None:
                return
            # Sorted inputs may open with bad ones, so a few are tried from all over the rest.
            self._work(options, _spread(self._waiting(rows), _FAILURES_IN_A_ROW))
            if self._last_explained is None:
                return

    def _work(self, options: Options, rows: list[int]) -> bool:
        """Record outcomes as they come. False if it gave up on a model that answers nothing."""
        failures = 0
        with closing(self._outcomes(options, rows)) as outcomes:
            for row, outcome in outcomes:
                if isinstance(outcome, Answer):
                    self.found[row] = outcome
                    self._last_explained = row
                    failures = 0
                    continue
                self._fail(row, outcome)
                failures += 1
                if failures % _FAILURES_IN_A_ROW == 0 and not self._still_answers(options):
                    return False
        return True

    def _fail(self, row: int, error: ConceptLensError) -> None:
        self.causes[row] = str(error)
        self.first_error = self.first_error or (row, error)

    def _still_answers(self, options: Options) -> bool:
        """Whether the model takes an input that it took before."""
        if self._last_explained is None:
            return False
        try:
            masker = self._masker(options, self._last_explained).masker
            list(Plain(self._network, masker).outputs(full_and_empty(len(masker.players))[:1]))
        except ConceptLensError:
            return False
        return True

    def _masker(self, options: Options, row: int) -> NotedMasker:
        kept = self._preflight.maskers.get(row)
        return kept or noted_masker(options, self._network, self._examples.given(row))

    def _outcomes(self, options: Options, rows: list[int]) -> Generator[_Outcome]:
        network = self._network
        cache = self._cache
        jobs = self._jobs(options, rows)
        if self._client is None:
            for job in jobs:
                yield from _explained(network, options, job, cache, self._advance)
            return
        work = partial(_on_a_worker, replace(options, reference=None))
        with_caches = ((job, cache and cache.for_worker(e.key for e in job)) for job in jobs)
        for outcomes, returned, notes, steps in on_cluster(
            self._client, network, work, with_caches, score=options.score
        ):
            if cache and returned:
                cache.merge(returned)
            pass_on(notes)
            self._advance(steps)
            yield from outcomes

    def _jobs(self, options: Options, rows: list[int]) -> Iterator[list[_Entry]]:
        """Each is one input, or the few whose masks all fit one batch."""
        network = self._network
        keys = self._cache.keys(network, options.for_cache_keys()) if self._cache else None

        def packable(masker: Masker) -> bool:
            shares = SharedConvolutions(network, masker).could_share
            return options.is_exact(masker) and not shares(options.cost(masker), options.path)

        for some in self._preflight.groups(rows):
            entries: dict[Masker, _Entry] = {}
            for row in some:
                try:
                    masker, notes = self._masker(options, row)
                except ConceptLensError as error:  # Its file has changed since it was first read.
                    self._fail(row, error)
                    continue
                self._keys[row] = keys(masker) if keys else ""
                entries[masker] = _Entry(row, masker, notes, self._keys[row])
            groups = list(packs(network, list(filter(packable, entries))))
            jobs = [[entries.pop(masker) for masker in group] for group in groups]
            jobs += [[entry] for entry in entries.values()]
            yield from sorted(jobs, key=lambda job: job[0].position)


def _spread(rows: list[int], count: int) -> list[int]:
    """Up to ``count`` evenly spaced rows, in order and ending with the last."""
    step = max(len(rows) // count, 1)
    return sorted(rows[::-step][:count])


def _explained(
    network: Network, options: Options, job: list[_Entry], cache: Cache | None, advance: Advance
) -> Iterator[_Outcome]:
    pack(network, [each.masker for each in job if not (cache and cache.holds(each.key))])
    for each in job:
        learnt = network.given_batch_size, dict(network.plans)
        notes = dict(each.notes)
        outcome: Answer | ConceptLensError
        try:
            with collecting(notes):
                game = options.game(network, each.masker, advance)
                if cache:
                    cache.attach(each.key, game)
            found = options.answer(game)
            outcome = Answer(annotated(found, notes), opposites_of(game.scorer))
        except StoreFailure:
            raise
        except Exception as error:
            # Batches and fast paths were blamed on the way, but the fault is this input's.
            network.given_batch_size, network.plans = learnt
            outcome = _as_refusal(error)
        yield each.position, outcome


def _on_a_worker(
    options: Options, network: Network, sent: tuple[list[_Entry], Cache | None]
) -> tuple[list[_Outcome], Cache | None, Notes, int]:
    """The outcomes, the cache, the notes and the masks scored. Failures end a job early."""
    job, cache = sent
    outcomes: list[_Outcome] = []
    notes: Notes = {}
    steps: list[int] = []
    failures = 0
    with network.running(), collecting(notes):
        for row, outcome in _explained(network, options, job, cache, steps.append):
            outcomes.append((row, outcome))
            failures = 0 if isinstance(outcome, Answer) else failures + 1
            if failures == _FAILURES_IN_A_ROW:
                break
    return outcomes, cache, notes, sum(steps)


def _as_refusal(error: Exception) -> ConceptLensError:
    if isinstance(error, ConceptLensError):
        return error
    refusal = ConceptLensError(f"It failed with {type(error).__name__}: {error}")
    refusal.__cause__ = error
    return refusal


def opposites_of(scorer: Scorer) -> tuple[str, ...] | None:
    """See ``Explanations.opposites``."""
    task = scorer.task
    if (
        task.count != 2
        or isinstance(task, Choice)
        or task.independent
        or task.lengthens
        or scorer.against is not None
        or scorer.name not in ("log_odds", "probability", "margin")
    ):
        return None
    return task.names or ("class 0", "class 1")
