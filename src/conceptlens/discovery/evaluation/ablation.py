"""The model's score when concepts are faded in its layer, and the measures built on that.

A mask m fades concept k to mₖ: at every position, a becomes a − Σ (1 − mₖ) uₖcₖ.
Shapes: k concepts, n inputs, p positions, d channels.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from scipy.stats import qmc

from conceptlens.core.batching import map_batches
from conceptlens.core.seeding import generator
from conceptlens.discovery.result import Curves
from conceptlens.discovery.searched import SearchedLayer, within_budget
from conceptlens.games.attribution.dividends import Interactions, harsanyi
from conceptlens.games.transform import every_coalition

_MOST_SWEEPS = 200  # Of coordinate descent, which crawls only for directions that nearly cancel.
_SETTLED = 1e-5  # A sweep's change, relative to the data: finer than any figure that is shown.
_SINGULAR = 1e-6  # Relative singular values below this are float32's rounding.
# The activations' length over that of what they rebuild. It is 1 for orthogonal directions, and
# reaches this for two equally active ones that lie 147° apart. The cut-off is a judgement.
_MOST_EXCESS = 2.5

# The rest are budgets of time and memory. A costly head gets the smaller of each pair.
_CHECKED_VECTORS = 2000  # For that excess.
_INPUTS = 64
_COSTLY_INPUTS = 12
_SOBOL_DRAWS = 512  # Over all the inputs together.
_COSTLY_SOBOL_DRAWS = 64
_LEAST_DRAWS = 8  # For one input, whose own variance is needed.
_RANDOM_ORDERS = 4
_COSTLY_RANDOM_ORDERS = 1
_RANDOM_SETS = 5  # Of directions, with which completeness is compared.
_MOST_PLAYERS = 5  # Their game has 32 masks.
_MOST_VALUES = 2**24  # Of the layer, to fit the map that rebuilds it: 64 MB.


def encode(vectors: torch.Tensor, directions: np.ndarray, coding: str) -> torch.Tensor:
    """From ``(..., d)`` to ``(..., k)``."""
    if coding == "signed":
        return vectors @ vectors.new_tensor(np.linalg.pinv(directions))
    products = vectors @ vectors.new_tensor(directions).T
    if coding == "nearest":
        best, chosen = products.max(dim=-1, keepdim=True)
        return torch.zeros_like(products).scatter_(-1, chosen, best.clamp(min=0))
    rows = products.reshape(-1, len(directions)).T.double().contiguous().numpy()
    codes = _non_negative(rows, directions @ directions.T)
    return vectors.new_tensor(codes.T).reshape(products.shape)


def without_cancelling(vectors: torch.Tensor, directions: np.ndarray, coding: str) -> np.ndarray:
    """The rows of ``directions`` that are left once the activations do not cancel in their sum.

    Nearly opposed directions get huge activations, and ablating one alone would give a drop that is
    far larger than all that the layer adds. The most active one goes, until that is over.
    """
    vectors = vectors.reshape(-1, directions.shape[1])
    vectors = vectors[:: 1 + len(vectors) // _CHECKED_VECTORS]
    kept = np.arange(len(directions))
    while True:
        codes = encode(vectors, directions[kept], coding)
        rebuilt = codes @ codes.new_tensor(directions[kept])
        if not codes.norm() > _MOST_EXCESS * rebuilt.norm():
            return kept
        kept = np.delete(kept, int(codes.norm(dim=0).argmax()))


def _non_negative(products: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Non-negative least squares by coordinate descent, for all N columns of ``(k, N)`` at once."""
    codes = np.zeros_like(products)
    size = np.abs(products).max(initial=0)
    for _ in range(_MOST_SWEEPS):
        before = codes.copy()
        for k in range(len(gram)):
            codes[k] = np.maximum(codes[k] + products[k] - gram[k] @ codes, 0)
        if np.abs(codes - before).max(initial=0) <= _SETTLED * size:
            break
    return codes


def prefix_masks(inputs: int, width: int, random_orders: int, seed: int) -> np.ndarray:
    """``(n, orders · (k + 1), k)``: the first j concepts of the top, reversed and random orders."""
    ranks = np.tile(np.arange(width), (inputs, 2 + random_orders, 1))
    ranks[:, 1] = ranks[:, 0, ::-1]
    ranks[:, 2:] = generator(seed, "orders").permuted(ranks[:, 2:], axis=2)
    return (ranks[:, :, None] < np.arange(width + 1)[:, None]).reshape(inputs, -1, width)


def curves_of(
    kept: Sequence[np.ndarray], deleted: Sequence[np.ndarray], width: int, *, with_wins: bool
) -> Curves:
    """From the scores and the wins under ``prefix_masks``, and under their opposites."""

    def by_order(values: np.ndarray) -> dict[str, np.ndarray]:
        means = values.mean(axis=0).reshape(-1, width + 1)
        return {"top": means[0], "random": means[2:].mean(axis=0), "reversed": means[1]}

    kept_scores, kept_wins = kept
    deleted_scores, deleted_wins = deleted
    if not with_wins:
        kept_wins = deleted_wins = np.full_like(kept_scores, np.nan)
    return Curves(
        keep=by_order(kept_wins),
        delete=by_order(deleted_wins),
        keep_score=by_order(kept_scores),
        delete_score=by_order(deleted_scores),
    )


class Ablation:
    """Some inputs with their concept activations. With a costly head, fewer of the inputs are used.

    Attributes:
        codes: ``(n, p, k)``, 0 at positions that are not real, on the model's device.
    """

    def __init__(
        self, layer: SearchedLayer, rows: np.ndarray, directions: np.ndarray, coding: str
    ) -> None:
        self._layer, self.directions, self._coding = layer, directions, coding
        self._is_cheap = layer.has_cheap_head
        self.rows = rows[: _INPUTS if self._is_cheap else _COSTLY_INPUTS]

    @cached_property
    def codes(self) -> torch.Tensor:
        return self._codes(self.directions, self._coding)

    def scores(
        self, masks: np.ndarray, task: str, *, alone: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores ``(n, m)``, and whether the target wins, for masks ``(m, k)`` or ``(n, m, k)``.

        With ``alone``, what the concepts do not describe is removed too: a becomes Σ mₖuₖcₖ.
        """
        count, width = masks.shape[-2:]
        flat = np.broadcast_to(masks, (len(self.rows), count, width)).reshape(-1, 1, width)
        weights = self.codes.new_tensor(flat - (0.0 if alone else 1.0))
        directions = self.codes.new_tensor(self.directions)

        def added(inputs: torch.Tensor, batch: slice) -> torch.Tensor:
            return (self.codes[inputs] * weights[batch]) @ directions

        return self._run(count, added, task, alone=alone)

    def drops(self) -> np.ndarray:
        """The mean fall in the score as each concept is ablated, ``(k,)``."""
        width = len(self.directions)
        means = self.scores(1 - np.eye(width + 1, width), "Ablating concepts")[0].mean(axis=0)
        return np.asarray(means[-1] - means[:-1])

    def sobol(self) -> np.ndarray:
        """Total indices by Jansen's estimator, with variances summed over the inputs.

        For masks A and B, and A with B's k-th entry, it is E[(f(A) − f(ABₖ))²] / (2 Var f). Each
        input takes its own block of one Sobol sequence, so their errors average out.
        """
        inputs, width = len(self.rows), len(self.directions)
        wanted = (_SOBOL_DRAWS if self._is_cheap else _COSTLY_SOBOL_DRAWS) / inputs
        draws = max(_LEAST_DRAWS, 2 ** int(np.ceil(np.log2(wanted))))
        sequence = qmc.Sobol(2 * width, seed=generator(self._layer.seed, "sobol"))
        points = sequence.random_base2(int(np.ceil(np.log2(inputs * draws))))[: inputs * draws]
        a, b = np.split(points.reshape(inputs, draws, 1, -1), 2, axis=-1)
        masks = np.concatenate([a, b, np.where(np.eye(width, dtype=bool), b, a)], axis=2)
        scores = self.scores(masks.reshape(inputs, -1, width), "Measuring importance")[0]
        scores = scores.reshape(inputs, draws, -1)
        variance = scores[..., :2].var(axis=(1, 2)).mean()
        changes = np.square(scores[..., :1] - scores[..., 2:]).mean(axis=(0, 1))
        return np.asarray(changes / (2 * variance) if variance > 0 else np.zeros(width))

    def curves(self, *, with_wins: bool) -> Curves:
        """For the concepts in their own order. Each input has random orders of its own."""
        orders = _RANDOM_ORDERS if self._is_cheap else _COSTLY_RANDOM_ORDERS
        prefixes = prefix_masks(len(self.rows), len(self.directions), orders, self._layer.seed)
        kept = self.scores(prefixes, "Keeping concepts", alone=True)
        deleted = self.scores(~prefixes, "Ablating concepts")
        return curves_of(kept, deleted, len(self.directions), with_wins=with_wins)

    def interactions(self, names: tuple[str, ...]) -> Interactions:
        """The game among the first few concepts, in which the others stay."""
        players = min(len(names), _MOST_PLAYERS)
        masks = np.ones((2**players, len(names)))
        masks[:, :players] = every_coalition(players)
        values = self.scores(masks, "Combining concepts")[0].mean(axis=0)
        return harsanyi(values.astype(np.float32), players=names[:players])

    def completeness(self, fitting: np.ndarray) -> tuple[float | None, np.ndarray | None]:
        """1 − Σ(f(a) − f(â))² / Σ(f(a) − f(0))², for the concepts and for random directions.

        â is the linear map of a position's codes that best rebuilds the inputs ``fitting``.
        """
        layer, width = self._layer, len(self.directions)
        fitting = within_budget(fitting, _MOST_VALUES, layer.values[0].numel())
        whole = self.scores(np.ones((1, width)), "Rebuilding the layer")[0]
        empty = self.scores(np.zeros((1, width)), "Rebuilding the layer", alone=True)[0]
        total = np.square(whole - empty).sum()
        if not total:
            return None, None
        is_real = layer.is_real[fitting]
        parts = layer.values[fitting][is_real]

        def recovered(directions: np.ndarray, coding: str) -> float:
            seen = encode(parts, directions, coding)
            inverse = torch.linalg.pinv(seen.double(), rtol=_SINGULAR).to(parts)
            codes = self._codes(directions, coding)
            decoder = (inverse @ parts).to(codes)
            scores = self._run(1, lambda some, _: codes[some] @ decoder, "Rebuilding", alone=True)
            return float(1 - np.square(whole - scores[0]).sum() / total)

        shape = (_RANDOM_SETS, *self.directions.shape)
        random = generator(layer.seed, "random directions").normal(size=shape)
        others = [recovered(directions, "signed") for directions in random]
        return recovered(self.directions, self._coding), np.array(others)

    def _codes(self, directions: np.ndarray, coding: str) -> torch.Tensor:
        values, is_real = self._layer.values[self.rows], self._layer.is_real[self.rows]
        codes = values.new_zeros(*is_real.shape, len(directions))
        codes[is_real] = encode(values[is_real], directions, coding)
        return codes.to(self._layer.network.device)

    def _run(
        self,
        count: int,
        added: Callable[[torch.Tensor, slice], torch.Tensor],
        task: str,
        *,
        alone: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run each input ``count`` times, with ``added(inputs, batch)`` added to its layer."""
        layer, total = self._layer, len(self.rows) * count
        scorer = layer.scorer
        scores = np.zeros(total)
        wins = np.zeros(total)
        values = layer.values[self.rows]
        if alone:
            values.masked_fill_(layer.is_real[self.rows, :, None], 0)
        values = values.to(layer.network.device)

        def work(batch: slice) -> None:
            inputs = torch.arange(batch.start, batch.stop, device=values.device) // count
            rows = self.rows[np.r_[batch] // count]
            matrix = layer.output(
                added(inputs, batch).add_(values.index_select(0, inputs)), rows, scorer.task.matrix
            )
            scores[batch] = scorer.of_matrix(matrix).numpy()
            wins[batch] = scorer.chooses(matrix)

        with layer.network.running():
            map_batches(task, total, layer.head.batch_size, work, progress=layer.progress)
        return scores.reshape(-1, count), wins.reshape(-1, count)
