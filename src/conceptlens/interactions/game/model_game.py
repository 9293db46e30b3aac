"""The game that a model plays on the masked versions of one input."""

import time
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.special import expit

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, note_doubt
from conceptlens.core.progress import Advance
from conceptlens.core.seeding import generator
from conceptlens.games.attribution.dividends import rounding_of
from conceptlens.games.game import Game
from conceptlens.games.transform import full_and_empty
from conceptlens.inputs.kinds.base import Masker
from conceptlens.interactions.game.evaluators import EVALUATORS
from conceptlens.interactions.game.evaluators.base import Disagreement, Evaluator, Outputs
from conceptlens.interactions.game.evaluators.packed import Packed
from conceptlens.interactions.game.evaluators.plain import Plain
from conceptlens.interactions.game.journal import Journal
from conceptlens.network.network import Network
from conceptlens.network.oracle import disagreement
from conceptlens.network.outputs import Output
from conceptlens.network.tasks import Score, Scorer, Target, choose_scorer
from conceptlens.network.tasks.base import CERTAIN

# The passes of a sampled game's budget that are kept for checks. A check runs a few masks alone,
# twice if they disagree, and is repeated for an evaluator that takes over.
CHECKS = 12
CERTAINTY = (
    "The model gives probabilities of exactly 0 or 1, whose log-odds are infinite, "
    "so the probability is explained."
)
# Outputs wait on an accelerator, so that no batch waits for the scores of the one before. They are
# fetched at 32 MB in single precision, or when the progress bar and the cache are due an update.
_VALUES_IN_A_FETCH = 2**23
_SECONDS_BETWEEN_FETCHES = 1
# Bounds the memory of a table's boolean masks: under 7 MB for 25 players.
_MASKS_AT_ONCE = 2**18
# Logits may lie in [0, 1] at the two ends by chance, but seldom on this many more masks as well.
_MASKS_TO_TELL_LOGITS = 8


class _Pass(NamedTuple):
    """The model's output for one mask. It has two rows if the model fails on a batch of one."""

    output: Output
    rows: int

    @classmethod
    def of(cls, evaluator: Evaluator, mask: np.ndarray) -> Self:
        places, output = next(evaluator.outputs(mask[None]))
        return cls(output, len(places))

    def values(self, scorer: Scorer) -> torch.Tensor:
        """The mask's row of the task's matrix."""
        return scorer.task.matrix(self.output, self.rows)[0]


class ModelGame(Game):
    """A score as a function of the active players. Use it inside ``network.running()``.

    Args:
        score: None is the log-odds, which may then be ``CERTAIN``. A ``Scorer`` is used as it is.
        advance: is told of each mask that is scored.

    Attributes:
        ends: the scores of the full and the empty coalition.
        leading: the likeliest classes of the input itself, with their probabilities.
        path: that of the last evaluator to finish.
        steps: for a continuation, each token's log-odds, by the bytes of a mask that was run.
        journal: where scores are kept as they come, and looked up before a mask is run.
    """

    journal: Journal | None = None

    def __init__(
        self,
        network: Network,
        masker: Masker,
        *,
        target: Target | None = None,
        against: Target | None = None,
        score: Score | Scorer | None,
        path: str = "auto",
        advance: Advance = lambda steps: None,
    ) -> None:
        super().__init__(tuple(masker.players[k] for k in masker.active), self._values)
        self.network = network
        self.masker = masker
        self.path = "plain"
        self._wanted_path = path
        self._advance = advance
        self.steps: dict[bytes, np.ndarray] = {}
        self._checked: dict[Hashable, bool] = {}
        ends = masker.with_inert(full_and_empty(len(self.players)))
        self.scorer, self.ends = self._settle(ends, target, against, score)
        self._oracle = Plain(network, masker, self.scorer)
        self._evaluators = [kind(network, masker, self.scorer) for kind in EVALUATORS]

    def table(self) -> np.ndarray:
        """The values of all coalitions, indexed by bitmask."""
        return self.tabulate(batch_size=_MASKS_AT_ONCE, progress=False)

    def alone(self, masks: np.ndarray) -> np.ndarray:
        """The scores of the model's own call on each of ``masks``, as its masker takes them."""
        passes = (_Pass.of(self._oracle, mask) for mask in masks)
        return np.array([self.scorer(each.output, each.rows)[0] for each in passes])

    def comparable(self, scores: np.ndarray) -> np.ndarray:
        """Near certainty, log-odds magnify the rounding of a probability without bound."""
        is_rounded = self.scorer.task.gives_probabilities and self.scorer.name != "probability"
        return expit(scores) if is_rounded else scores

    def finite(self, values: np.ndarray) -> tuple[np.ndarray, Scorer]:
        """These values and their scorer, or their probabilities if any log-odds are infinite."""
        if not self.scorer.allows_certainty or np.abs(values).max() < CERTAIN:
            return values, self.scorer
        note_assumption(CERTAINTY)
        return expit(values), replace(self.scorer, name="probability")

    def coarse_rounding(self, values: np.ndarray) -> float:
        """The error of one score if the model computes in half precision, and otherwise 0."""
        own = torch.finfo(self.network.dtype or torch.float32).eps
        precision = max(self.scorer.task.precision, own)
        if precision <= torch.finfo(torch.float32).eps:
            return 0.0
        # A small difference of two large logits carries the rounding of the large ones.
        output = 0.0
        if self.scorer.name != "probability" and len(self._input_values):
            output = float(self._input_values[self.scorer.target or 0].abs())
        rounding = max(rounding_of(values, precision), precision * output)
        note_doubt(
            f"The model computes in half precision, so rounding moves each score by about "
            f"{rounding:.2g}. Effects of that size are marked as rounding, and small dividends "
            "are mostly rounding error. Convert the model with .float() for a more precise answer."
        )
        return rounding

    def _settle(
        self,
        ends: np.ndarray,
        target: Target | None,
        against: Target | None,
        score: Score | Scorer | None,
    ) -> tuple[Scorer, np.ndarray]:
        """The scorer, and the scores of the two ends.

        The output for the input itself shows what the outputs mean, and which class is predicted.
        """
        full = self._first_pass(self.masker, ends[0])
        empty = self._first_pass(self.masker, ends[1])
        unmasked = self.masker.unmasked()
        real = full if unmasked is self.masker else self._first_pass(unmasked, ends[0])
        if isinstance(score, Scorer):
            scorer = score
        else:
            scorer = choose_scorer(
                self.network,
                real.output,
                real.rows,
                target=target,
                score=score or "log_odds",
                prompt=self.masker.prompt,
                beside=empty.output if empty.rows == real.rows else None,
            )
            self._check_logits(scorer, real)
            if target is None:
                scorer = self._as_decided(scorer, unmasked, ends[:1])
            scorer = replace(scorer, allows_certainty=not score and scorer.task.gives_probabilities)
        self._input_values = torch.empty(0) if scorer.task.lengthens else real.values(scorer)
        if against is not None:
            scorer = scorer.contrasted(against, self._input_values, is_chosen=target is not None)
        self.leading = scorer.leading(self._input_values)
        if not scorer.task.lengthens:
            return scorer, np.array([scorer(each.output, each.rows)[0] for each in (full, empty)])
        # A continuation is scored on longer inputs, which only the scorer can make.
        plain = Plain(self.network, self.masker, scorer)
        steps = torch.stack([_Pass.of(plain, end).values(scorer) for end in ends])
        self._keep_steps(ends, steps)
        return scorer, scorer.of_matrix(steps).numpy()

    def _first_pass(self, masker: Masker, mask: np.ndarray) -> _Pass:
        packed = Packed(self.network, masker)
        is_packed = packed.applies(mask[None], "auto")
        return _Pass.of(packed if is_packed else Plain(self.network, masker), mask)

    def _check_logits(self, scorer: Scorer, real: _Pass) -> None:
        """Refuse to take for logits what may be the probabilities of independent labels.

        A sigmoid in PyTorch would have been seen. One in NumPy or in a service is not.
        """
        task = scorer.task
        is_guess = task.is_inferred and task.width > 1 and not task.gives_probabilities
        if not is_guess or scorer.name in ("logit", "output") or not self.network.hides_ending:
            return
        shape = _MASKS_TO_TELL_LOGITS, len(self.players)
        masks = self.masker.with_inert(generator(0, "logits").random(shape) < 0.5)
        others = Plain(self.network, self.masker).outputs(masks)
        seen = []
        for each in chain([real], (_Pass(output, len(places)) for places, output in others)):
            seen.append(task.matrix(each.output, each.rows).clone())
            if ((seen[-1] < 0) | (seen[-1] > 1)).any():
                return
        # One logit is often given beside a constant 0, and what never changes has no concepts.
        if (torch.cat(seen) != seen[0][0]).any(dim=0).sum() < 2:
            return
        raise ConceptLensError(
            "The model does not say what its outputs are, and they all lie in [0, 1] without "
            "summing to 1. Set ModelBundle(outputs=) or --outputs to multi_label_probabilities if "
            "each is the probability of its own label, or else to logits or values."
        )

    def _as_decided(self, scorer: Scorer, unmasked: Masker, full: np.ndarray) -> Scorer:
        """An estimator may predict by a threshold of its own rather than by the highest score."""
        estimator = self.network.estimator
        if estimator is None or scorer.target is None:
            return scorer
        (label,) = estimator.decisions(unmasked(full)) or [None]
        index = scorer.target if label is None else scorer.task.index(label)
        if index == scorer.target:
            return scorer
        note_assumption(
            f"The model's own predict gives “{label}”, so that is explained, although "
            f"“{scorer.target_name}” has a higher score."
        )
        return replace(scorer, target=index)

    def _values(self, coalitions: np.ndarray) -> np.ndarray:
        is_full = coalitions.all(axis=1)
        between = coalitions.any(axis=1) & ~is_full
        values = np.where(is_full, *self.ends)
        self._advance(len(values) - int(between.sum()))
        if between.any():
            masks = self.masker.with_inert(coalitions[between])
            values[between] = self._scored(masks, self._advance)
        return values

    def _scored(self, masks: np.ndarray, advance: Advance) -> np.ndarray:
        if self.journal is None:
            return self._evaluated(masks, masks, advance)
        scores = self.journal.known(masks, self.scorer.name)
        missing = np.isnan(scores)
        advance(int((~missing).sum()))
        with self.journal.scoring():
            if missing.any():
                scores[missing] = self._evaluated(masks[missing], masks, advance)
        return scores

    def _evaluated(self, masks: np.ndarray, asked: np.ndarray, advance: Advance) -> np.ndarray:
        """All that were ``asked`` choose the evaluator, so a resumed game goes on as it began."""
        while True:
            evaluator = next(e for e in self._evaluators if e.applies(asked, self._wanted_path))
            try:
                scores = self._run(evaluator, masks, advance)
                self.path = evaluator.path
                return scores
            except Exception as cause:
                if self.journal and isinstance(cause, Disagreement):
                    self.journal.retract()
                evaluator.give_way(cause)
                if evaluator is not self._evaluators[-1]:
                    self._evaluators.remove(evaluator)

    def _run(self, evaluator: Evaluator, coalitions: np.ndarray, advance: Advance) -> np.ndarray:
        """What is checked once is also checked after its first batch, so a fault costs little."""
        scores = np.full(len(coalitions), self.ends[0])
        done = 0
        checked = (type(evaluator), "checked")
        record = self.network.plans if evaluator.checked_once else self._checked
        needs_check = checked not in record
        try:
            for places, found in self._scores(evaluator.outputs(coalitions), coalitions):
                scores[places] = found
                if self.journal:
                    self.journal.add(coalitions[places], found, self.scorer.name, evaluator.path)
                is_first_of_several = not done and len(places) < len(scores)
                if needs_check and evaluator.checked_once and is_first_of_several:
                    self._check(evaluator, coalitions, scores, places)
                done += len(places)
                advance(len(places))
            if needs_check:
                self._check(evaluator, coalitions, scores, np.arange(len(scores)))
        except Exception:
            advance(-done)
            raise
        record[checked] = True
        return scores

    def _scores(
        self, outputs: Outputs, coalitions: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each batch's on a CPU. An accelerator's are fetched together, about once a second."""
        waiting: list[tuple[np.ndarray, torch.Tensor]] = []
        values = 0
        fetched_at = time.monotonic()

        def fetch() -> tuple[np.ndarray, np.ndarray]:
            places, matrices = zip(*waiting, strict=True)
            waiting.clear()
            whole = matrices[0] if len(matrices) == 1 else torch.cat(matrices)
            if self.scorer.task.lengthens:
                self._keep_steps(coalitions[np.concatenate(places)], whole)
            return np.concatenate(places), self.scorer.of_matrix(whole).numpy()

        for places, output in outputs:
            matrix = self.scorer.task.matrix(output, len(places))
            # A copy, since a model may write its next output in the same place.
            waiting.append((places, matrix if matrix.is_cpu else matrix.clone()))
            values += matrix.numel()
            is_due = time.monotonic() > fetched_at + _SECONDS_BETWEEN_FETCHES
            if matrix.is_cpu or values > _VALUES_IN_A_FETCH or is_due:
                yield fetch()
                values = 0
                fetched_at = time.monotonic()
        if waiting:
            yield fetch()

    def _keep_steps(self, masks: np.ndarray, steps: torch.Tensor) -> None:
        self.steps.update(zip(map(np.ndarray.tobytes, masks), steps.numpy(force=True), strict=True))

    def _check(
        self, evaluator: Evaluator, coalitions: np.ndarray, scores: np.ndarray, among: np.ndarray
    ) -> None:
        drawn = generator(0, "checked masks", len(among)).permutation(among)
        # The fullest mask is the longest text, which a fault of positions is likeliest to spoil.
        fullest = among[coalitions[among].sum(axis=1).argmax()]
        places = np.append(fullest, drawn[drawn != fullest])[: evaluator.checked_masks]

        def alone() -> np.ndarray:
            return self.comparable(self.alone(coalitions[places]))

        known = self.comparable(np.concatenate([scores, self.ends]))
        tolerance = evaluator.tolerance(known, self.scorer.task.precision)
        gap = disagreement(self.network, known[places], alone, tolerance)
        if gap:
            raise Disagreement(f"it differed from the model's own forward pass by {gap:.2g}")
        if self.network.is_random and evaluator is not self._evaluators[-1]:
            raise Disagreement("the model is random")


def among_all_players(table: np.ndarray, inert: np.ndarray) -> np.ndarray:
    """The 2ⁿ values of a game, from those of its active players."""
    sizes = np.where(inert[::-1], 1, 2)
    return np.broadcast_to(table.reshape(sizes), (2,) * len(sizes)).reshape(-1)
