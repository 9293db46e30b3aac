"""A tree model's games for a table's rows, held to the model's own calls."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from scipy.special import expit, logit, softmax

from conceptlens.core.seeding import generator
from conceptlens.games.trees.leaves import Leaves
from conceptlens.inputs.kinds.average import AveragedRow
from conceptlens.interactions.game.evaluators.base import Disagreement
from conceptlens.network.network import Network
from conceptlens.network.oracle import rounding
from conceptlens.network.tasks import Scorer, Task
from conceptlens.readers.inspection import estimator_of
from conceptlens.readers.trees.libraries import forest_of

_Function = Callable[[np.ndarray], np.ndarray]

# From the sum of the leaves to the model's outputs, and back.
_LINKS: dict[str, tuple[_Function, _Function]] = {
    "identity": (np.asarray, np.asarray),
    "softmax": (partial(softmax, axis=-1), np.log),
    "logistic": (expit, logit),
    "exponential": (np.exp, np.log),
}
# Mixed rows on which the trees are checked. Each explained row is in two, however many there are.
_FEWEST_MIXTURES = 256
_RUN_ALONE = 2  # Of those, to show that a batch changes nothing.
_TURNS_AT_ONCE = 2**23  # Rows times splits, which are 64 MB as floats.


class TreeRows:
    """Raises ``Disagreement`` unless the leaves give what the model does, on real and mixed rows.

    Args:
        masker: its table holds the reference, and then the rows to explain.

    Attributes:
        turns: those of the rows to explain.
        matrix, of_reference: the task's matrix for those and for the reference, from the model.
        passes: how many rows the model was run on.
    """

    def __init__(self, network: Network, masker: AveragedRow, task: Task) -> None:
        self._network = network
        self._masker = masker
        self._task = task
        self.passes = 0
        key = TreeRows, "forest"
        if key not in network.plans:
            network.plans[key] = forest_of(estimator_of(network.bundle.model))
        self._forest = forest = network.plans[key]
        self._splits = int(forest.splits.max()) + 1
        everyone = np.arange(len(masker.table))
        whole = np.ones((len(everyone), len(masker.players)), dtype=bool)
        self._all_turns = self._turns(whole, everyone, everyone)
        reference, self.turns = np.split(self._all_turns, [masker.inputs_a_mask])
        values = forest.values
        if values.shape[1] == 1 and task.count == 2:  # One logit stands for two classes.
            values = values * [-0.5, 0.5]
        self.leaves = Leaves(
            left=forest.left,
            right=forest.right,
            splits=forest.splits,
            values=values,
            owners=self._owners(),
            players=len(masker.players),
            reference=reference,
        )
        matrix = self._matrix(whole, everyone, everyone)
        self.of_reference, self.matrix = np.split(matrix, [len(reference)])

        rng = generator(0, "mixtures")
        rows = np.resize(everyone[len(reference) :], max(len(self.turns), _FEWEST_MIXTURES))
        others = rng.integers(len(reference), size=len(rows))
        masks = rng.random((len(rows), len(masker.players))) < 0.5
        self._check_owners(masks, rows, others)
        self._check_owners(~masks, rows, others)
        mixtures = [each[:_FEWEST_MIXTURES] for each in (masks, rows, others)]
        self._checked_sums = self.leaves.outputs(self._turns(*mixtures))
        self._link, self._offset = self._link_on(mixtures)

    def weights(self, scorer: Scorer) -> np.ndarray | None:
        """``(outputs,)``, if the score is the trees' outputs times those, plus a constant."""
        weights = np.zeros(self._task.count)
        weights[scorer.target or 0] = 1
        other = scorer.against
        if other is None and scorer.name == "log_odds" and len(weights) == 2:
            other = int(weights.argmin())
        if other is not None:
            weights[other] = -1
        has_logits = self._link == "softmax" or not self._task.gives_probabilities
        is_linear = self._link == "identity" and scorer.name in ("output", "margin")
        if self._task.gives_probabilities:
            is_linear |= self._link == "identity" and scorer.name == "probability"
        else:
            is_linear |= scorer.name == "logit"
        is_linear |= has_logits and scorer.name == "log_odds" and other is not None
        if not is_linear:
            return None
        scores = self._scores(self._checked_sums, scorer)
        is_right = np.ptp(scores - self._checked_sums @ weights) <= rounding(scores, 0)
        return weights if is_right else None

    def scores_by_reference_row(self, scorer: Scorer) -> Iterator[np.ndarray]:
        """For the last row, the scores ``(2ⁿ,)`` of its mixtures with each reference row."""
        return (self._scores(table, scorer) for table in self.leaves.tables(self.turns[-1]))

    def _scores(self, sums: np.ndarray, scorer: Scorer) -> np.ndarray:
        link, _ = _LINKS[self._link]
        return scorer.of_matrix(torch.from_numpy(link(sums + self._offset))).numpy()

    def _turns(self, masks: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        step = max(_TURNS_AT_ONCE // self._splits, 1)
        parts = (slice(start, start + step) for start in range(0, len(masks), step))
        batches = (self._masker.mixed(masks[part], rows[part], others[part]) for part in parts)
        return np.vstack([np.packbits(self._forest.goes_left(each), axis=1) for each in batches])

    def _matrix(self, masks: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        output = self._network(self._masker.mixed(masks, rows, others))
        self.passes += len(masks)
        return self._task.matrix(output, len(masks)).double().numpy()

    def _owners(self) -> np.ndarray:
        """The player that each split reads, whatever a pipeline has made of its columns.

        For each split, some row turns another way than the first. Mixing the two tells one binary
        digit of the player's number. A split on which all rows agree may have any owner.
        """
        differences = self._all_turns ^ self._all_turns[0]
        places = np.arange(self._splits)
        by_bit = np.array([(differences >> 7 - bit & 1).argmax(axis=0) for bit in range(8)])
        witnesses, which = np.unique(by_bit[places % 8, places // 8], return_inverse=True)
        players = np.arange(len(self._masker.players))
        owners = np.zeros(self._splits, dtype=np.int32)
        for digit in range(int(players[-1]).bit_length()):
            masks = np.tile(players >> digit & 1 == 1, (len(witnesses), 1))
            changed = self._turns(masks, witnesses, np.zeros_like(witnesses)) ^ self._all_turns[0]
            owners |= (changed[which, places // 8] >> 7 - places % 8 & 1) << digit
        return owners.clip(max=players[-1])

    def _check_owners(self, masks: np.ndarray, rows: np.ndarray, others: np.ndarray) -> None:
        """A mixed row must turn at each split as the row does that gave it that split's player."""
        parts = np.array_split(masks, 1 + len(masks) * self._splits // _TURNS_AT_ONCE)
        is_own = np.vstack([np.packbits(part[:, self.leaves.owners], axis=1) for part in parts])
        expected = self._all_turns[rows] & is_own | self._all_turns[others] & ~is_own
        if (self._turns(masks, rows, others) != expected).any():
            raise Disagreement("some of its splits read several columns")

    def _link_on(self, mixtures: list[np.ndarray]) -> tuple[str, np.ndarray]:
        """The link function, and the constant before it, under which the leaves are the model."""
        matrix = self._matrix(*mixtures)
        for k in range(_RUN_ALONE):
            matrix[k] = self._matrix(*(each[k : k + 1] for each in mixtures))[0]
        tolerance = rounding(matrix, self._task.precision)
        for name, (link, inverse) in _LINKS.items():
            with np.errstate(all="ignore"):
                shifts = inverse(matrix) - self._checked_sums
                if name == "softmax":  # Its inverse leaves each row's own constant open.
                    shifts = shifts - shifts[:, :1]
                offset = np.median(shifts, axis=0)
                if np.abs(link(self._checked_sums + offset) - matrix).max() <= tolerance:
                    return name, offset
        raise Disagreement("its outputs are not a sum of its leaves")
