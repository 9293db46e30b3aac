"""The theorems of Liu et al. (NeurIPS 2023) as functions, public as ``cl.theory``.

An input x has n entries, each a player, and a baseline b. A degree π is n whole numbers, and
belongs to the coalition S = {i: πᵢ > 0}. Tables of 2ⁿ entries are indexed by a bitmask.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from conceptlens.core.arrays import finite_numbers
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.games.attribution.dividends import Interactions
from conceptlens.games.game import Game, check_enumerable, player_names
from conceptlens.games.transform import bitmask_of, every_coalition, mobius, orders
from conceptlens.inputs.masking.baselines import Tau

if TYPE_CHECKING:
    import torch

__all__ = [
    "linear_form",
    "optimal_weights",
    "sampled_dividends",
    "taylor_expansion",
    "taylor_term",
    "term_moments",
    "triggering_states",
]

# Each term is a row built in Python, and their number grows as (players + degree) choose degree.
# A larger request is far more likely a mistake than something to wait for.
_MOST_TERMS = 100_000


def taylor_expansion(
    score: Callable[[torch.Tensor], torch.Tensor],
    x: npt.ArrayLike,
    *,
    baseline: npt.ArrayLike,
    max_degree: int,
    tau: float = 1.0,
    progress: bool = True,
) -> pd.DataFrame:
    """Theorem 2: I(S|x) = Σ_π U_{S,π} · J(S, π|x), for every π with m = Σπᵢ ≤ ``max_degree``.

    U_{S,π} = τᵐ / ∏πᵢ! · ∂ᵐv(b)/∂x^π · ∏ sign(xᵢ − bᵢ)^πᵢ, by autograd. The theorem needs an
    analytic v: it is exact for a polynomial, converges for a smooth network near b, and is false
    for a ReLU network, whose expansion sees only the linear piece around b.

    Args:
        score: a deterministic PyTorch function from a batch ``(1, n)`` to one number.
        x: ``(n,)``. A floating-point tensor keeps its type and device; anything else is float64.
        baseline: one value for all the players, or one per player.

    Returns:
        One row per π: ``degree``, ``coalition`` (a bitmask), ``order``, ``U``, ``J`` and their
        product ``effect``.

    Examples:
        >>> def score(x):  # Its only term has the degree (1, 2), and is 3 * 1 * 2**2 at x.
        ...     return 3 * x[:, 0] * x[:, 1] ** 2
        >>> terms = cl.theory.taylor_expansion(score, [1.0, 2.0], baseline=0.0, max_degree=3)
        >>> terms.query("effect != 0")[["degree", "U", "J", "effect"]].values.tolist()
        [[(1, 2), 3.0, 4.0, 12.0]]
    """
    import torch

    point, origin = _vector(x, "input"), _baseline(baseline, x)
    check_count("max_degree", max_degree, least=0)
    count = math.comb(len(point) + max_degree, max_degree)
    if count > _MOST_TERMS:
        raise ConceptLensError(
            f"{len(point)} players have {count:,} terms up to degree {max_degree}, and the limit "
            f"is {_MOST_TERMS:,}. Lower max_degree, or give fewer players."
        )
    steps = Tau(tau).tau * np.sign(point - origin)
    rows = []
    like = x if torch.is_tensor(x) and x.is_floating_point() else torch.from_numpy(point)
    with torch.enable_grad(), track("Taylor terms", count, enabled=progress) as advance:
        leaf = like.new_tensor(origin).requires_grad_()
        value = _one_differentiable_number(score(leaf[None]))
        for players, derivative in _derivatives(value, leaf, (), max_degree):
            degree = np.bincount(np.array(players, dtype=int), minlength=len(point)).tolist()
            u = derivative * np.prod(steps**degree) / math.prod(map(math.factorial, degree))
            j = float(taylor_term(point, degree, baseline=origin, tau=tau))
            rows.append((tuple(degree), bitmask_of(players), len(set(players)), u, j, u * j))
            advance(1)
    frame = pd.DataFrame(rows, columns=["degree", "coalition", "order", "U", "J", "effect"])
    if not np.isfinite(frame["U"]).all():
        raise ConceptLensError(
            "A derivative of the score is NaN or infinite at the baseline. "
            "Give a baseline at which the score is smooth."
        )
    return frame


def taylor_term(
    x: npt.ArrayLike, degree: Sequence[int], *, baseline: npt.ArrayLike, tau: float = 1.0
) -> np.ndarray:
    """Theorem 2's J(S, π|x) = ∏ (|xᵢ − bᵢ| / τ)^πᵢ, ``(...,)`` for inputs ``(..., n)``.

    Examples:
        >>> float(cl.theory.taylor_term([2.0, -3.0], [1, 2], baseline=0.0))  # 2 * 3**2
        18.0
    """
    points, powers = finite_numbers("the input", x), _degree(degree)
    if points.shape[-1:] != (len(powers),):
        raise ConceptLensError(
            f"The degree has {len(powers)} entries, and the input has shape {points.shape}. "
            "Give a power for each player, with 0 for those outside the coalition."
        )
    return np.prod((np.abs(points - _baseline(baseline, points)) / Tau(tau).tau) ** powers, axis=-1)


def term_moments(degree: Sequence[int], *, noise: float, tau: float = 1.0) -> tuple[float, float]:
    """Theorem 3: the mean and variance of J(S, π|x + ε) for ε ~ N(0, noise² I).

    They are those of ∏ (1 + εᵢ/τ)^πᵢ. For the lowest degree, s ones, the mean is 1 and the
    variance (1 + noise²/τ²)^s − 1. The theorem assumes |xᵢ − bᵢ| = τ and noise well below τ.

    Examples:
        >>> cl.theory.term_moments([1], noise=0.5)
        (1.0, 0.25)
        >>> cl.theory.term_moments([1, 1], noise=0.5)  # The variance grows to 1.25**2 - 1.
        (1.0, 0.5625)
    """
    if not isinstance(noise, Real) or not 0 <= float(noise) < math.inf:
        raise ConceptLensError(f"noise is {noise!r}. Give a standard deviation of at least 0.")
    # Exact fractions, because under small noise the variance is a difference of nearly equal terms.
    spread = Fraction(float(noise) / float(Tau(tau).tau)) ** 2
    powers = _degree(degree)
    mean = math.prod(_normal_moment(power, spread) for power in powers)
    square = math.prod(_normal_moment(2 * power, spread) for power in powers)
    return float(mean), float(square - mean**2)


def triggering_states(clean: Interactions, changed: Interactions) -> np.ndarray:
    """C_S(x′) = I(S|x′) / I(S|x), ``(2ⁿ,)`` (equation 7). Both games must share one baseline.

    When x′ is x masked down to T, this is 1 for S ⊆ T and otherwise 0 (Theorem 4). It is NaN where
    I(S|x) is zero to within rounding, as when a player equals its baseline.

    Examples:
        >>> clean = cl.harsanyi([1, 2, 3, 8])  # The values of {}, {0}, {1} and {0, 1}.
        >>> masked = cl.harsanyi([1, 2, 1, 2])  # The same game with player 1 masked.
        >>> cl.theory.triggering_states(clean, masked).tolist()
        [1.0, 1.0, 0.0, 0.0]
    """
    if _dividends(clean).shape != _dividends(changed).shape:
        raise ConceptLensError(
            f"The games have {len(clean.players)} and {len(changed.players)} players. "
            "Compute both with the same players and baseline."
        )
    # A dividend of order s adds 2ˢ values, so its rounding error grows as 2^(s/2).
    defined = np.abs(clean.dividends) > clean.rounding * 2 ** (orders(len(clean.players)) / 2)
    return changed.dividends / np.where(defined, clean.dividends, np.nan)


def linear_form(clean: Interactions, states: npt.ArrayLike, *, threshold: float = 0.0) -> float:
    """Equation 9: v(x′) = Σ_S U_S · C_S(x′) with U_S = I(S|x), from ``triggering_states``.

    A state of NaN adds nothing, so the sum misses any concept that x′ has and x lacks.

    Args:
        threshold: keep only the empty coalition and those whose |U_S| is above this share of the
            largest. The paper's salient set is 0.05.

    Examples:
        >>> clean = cl.harsanyi([1, 2, 3, 8])  # Its dividends are 1, 1, 2 and 4.
        >>> cl.theory.linear_form(clean, [1, 1, 1, 1])  # Every concept is triggered.
        8.0
        >>> cl.theory.linear_form(clean, [1, 1, 0, 0])  # Player 1 is masked.
        2.0
    """
    weights, triggered = _dividends(clean), np.asarray(states, dtype=np.float64)
    if triggered.shape != weights.shape:
        raise ConceptLensError(
            f"The states have shape {triggered.shape}. Give one for each of the "
            f"{len(weights):,} coalitions."
        )
    kept = [0, *(bitmask_of(concept.indices) for concept in clean.salient(threshold=threshold))]
    return float(np.nansum(weights[kept] * triggered[kept]))


def optimal_weights(
    mean: npt.ArrayLike, variance: npt.ArrayLike, *, target: float = 1.0
) -> np.ndarray:
    """Appendix G.5: the w that minimises E(wᵀf − target)² for f ~ N(μ, diag σ²), ``(d,)``.

    w = target · (μ/σ²) / (1 + Σμ²/σ²), which solves (μμᵀ + diag σ²) w = target · μ. The appendix
    squares its diag σ² a second time, which contradicts its own equation 28.

    Examples:
        >>> weights = cl.theory.optimal_weights(mean=[1.0, 1.0], variance=[0.25, 1.0])
        >>> weights.round(3).tolist()  # Four times the variance gets a quarter of the weight.
        [0.667, 0.167]
    """
    means, variances = _vector(mean, "mean"), _vector(variance, "variance")
    if means.shape != variances.shape or (variances <= 0).any():
        raise ConceptLensError(f"Give one positive variance for each of the {len(means)} means.")
    return target * means / variances / (1 + np.sum(means**2 / variances))


def sampled_dividends(
    game: Callable[[np.ndarray], npt.ArrayLike],
    *,
    players: int | Sequence[str],
    max_order: int = 8,
    count: int = 20,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """The dividends of random coalitions of each order, for any number of players (appendix H).

    Each is exact, since I(S) needs only the values of the 2^|S| subsets of S. Each draw is a chain
    of nested coalitions, which share those values, so the game is evaluated ``count`` ·
    2^``max_order`` times. The columns are ``order``, ``players`` and ``dividend``. Within an order,
    the rows are independent uniform draws.

    Args:
        game: a function from boolean coalitions ``(m, n)`` to values ``(m,)``.
        players: the number of players, or a list of their names.
        count: how many coalitions to draw of each order.

    Examples:
        >>> def game(present):  # k**2 is 1 per player plus 2 per pair of players.
        ...     return present.sum(axis=1) ** 2
        >>> drawn = cl.theory.sampled_dividends(game, players=100, max_order=3)
        >>> drawn.groupby("order")["dividend"].mean().to_dict()
        {1: 1.0, 2: 2.0, 3: 0.0}
    """
    whole = Game(player_names(players), game)
    size = min(check_count("max_order", max_order), len(whole.players))
    check_enumerable(size)
    count = check_count("count", count)
    random = generator(seed, "coalitions")
    rows = []
    with track("Coalitions", count, enabled=progress) as advance:
        for _ in range(count):
            chain = random.permutation(len(whole.players))[:size]
            masks = np.zeros((1 << size, len(whole.players)), dtype=bool)
            masks[:, chain] = every_coalition(size)
            dividends = mobius(whole(masks))
            for order in range(1, size + 1):
                names = tuple(whole.players[k] for k in sorted(chain[:order]))
                rows.append((order, names, dividends[(1 << order) - 1]))
            advance(1)
    frame = pd.DataFrame(rows, columns=["order", "players", "dividend"])
    return frame.sort_values("order", kind="stable", ignore_index=True)


def _derivatives(
    value: torch.Tensor, leaf: torch.Tensor, players: tuple[int, ...], depth: int
) -> Iterator[tuple[tuple[int, ...], float]]:
    """``value`` and its derivatives. Players are taken in ascending order, so each comes once."""
    import torch

    yield players, value.item()
    if depth == 0:
        return
    gradient = torch.zeros_like(leaf)
    if value.requires_grad:
        (gradient,) = torch.autograd.grad(
            value, leaf, retain_graph=True, create_graph=depth > 1, materialize_grads=True
        )
    for player in range(players[-1] if players else 0, len(leaf)):
        yield from _derivatives(gradient[player], leaf, (*players, player), depth - 1)


def _one_differentiable_number(output: Any) -> torch.Tensor:
    if not getattr(output, "requires_grad", False):
        raise ConceptLensError(
            "The score has no gradient. Give a function made of PyTorch operations, and call "
            "this outside inference mode."
        )
    if output.numel() != 1:
        raise ConceptLensError(
            f"The score has shape {tuple(output.shape)}. Give a function with one number per "
            "example, such as lambda x: model(x)[:, target]."
        )
    return output.sum()


def _normal_moment(power: int, variance: Fraction) -> Fraction:
    """E(1 + z)^power for z ~ N(0, variance): odd moments vanish, and E z^k = (k − 1)!! σ^k."""
    terms = (
        math.comb(power, k) * math.prod(range(1, k, 2)) * variance ** (k // 2)
        for k in range(0, power + 1, 2)
    )
    return sum(terms, Fraction())


def _degree(degree: Sequence[int]) -> list[int]:
    if np.ndim(degree) != 1:
        raise ConceptLensError(f"degree is {degree!r}. Give a power for each player, as in [1, 2].")
    return [check_count("A power in degree", power, least=0) for power in degree]


def _dividends(interactions: Interactions) -> np.ndarray:
    if not isinstance(interactions, Interactions):
        raise ConceptLensError(
            f"Exact dividends are needed, not {type(interactions).__name__}. "
            "Give the result of harsanyi, or an exact explanation's .interactions."
        )
    return interactions.dividends


def _vector(values: npt.ArrayLike, what: str) -> np.ndarray:
    array = finite_numbers(f"the {what}", values)
    if array.ndim != 1 or not array.size:
        raise ConceptLensError(f"The {what} has shape {array.shape}. Give a vector.")
    return array


def _baseline(baseline: npt.ArrayLike, x: npt.ArrayLike) -> np.ndarray:
    values, shape = finite_numbers("the baseline", baseline), np.shape(x)[-1:]
    if values.shape not in ((), tuple(shape)):
        raise ConceptLensError(
            f"The baseline has shape {values.shape}. Give 1 value or {shape[0]}."
        )
    return np.broadcast_to(values, shape)
