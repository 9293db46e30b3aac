"""Named players and the value of their coalitions."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral

import numpy as np
import numpy.typing as npt

from conceptlens.core.batching import in_batches
from conceptlens.core.errors import ConceptLensError, check_count, check_names, position
from conceptlens.core.progress import track
from conceptlens.games.transform import coalitions_of

# A table of 2²⁵ scores takes 256 MiB, and a transform holds several copies.
MOST_EXACT_PLAYERS = 25
# Beyond this, the number of evaluations is too long to write out in a message.
_MOST_PLAYERS_WRITTEN_OUT = 60

Player = int | str


class Game:
    """``function`` maps boolean coalitions ``(m, n)`` to values ``(m,)``."""

    def __init__(
        self, players: tuple[str, ...], function: Callable[[np.ndarray], npt.ArrayLike]
    ) -> None:
        self.players = players
        self.function = function

    def __call__(self, coalitions: np.ndarray) -> np.ndarray:
        values = np.asarray(self.function(coalitions))
        if values.shape not in ((len(coalitions),), (len(coalitions), 1)):
            raise ConceptLensError(
                f"For {len(coalitions)} coalitions the game returned shape {values.shape}. "
                "Make it return one value for each row."
            )
        check_values(values)
        return values.reshape(-1)

    def tabulate(self, *, batch_size: int, progress: bool) -> np.ndarray:
        """The values of all 2ⁿ coalitions, indexed by bitmask."""
        n = len(self.players)
        check_enumerable(n)
        check_count("batch_size", batch_size)

        def work(rows: slice) -> np.ndarray:
            values = self(coalitions_of(np.arange(rows.start, rows.stop), n))
            advance(len(values))
            return values

        with track("Coalitions", 1 << n, enabled=progress) as advance:
            return np.concatenate(list(in_batches(1 << n, batch_size, work)))


def check_enumerable(players: int) -> None:
    """Refuse a game that is too large to tabulate, before anything is allocated."""
    if players > MOST_EXACT_PLAYERS:
        cost = f"2^{players} evaluations"
        if players <= _MOST_PLAYERS_WRITTEN_OUT:
            gibibytes = np.dtype(np.float64).itemsize * 2**players / 2**30
            cost = f"2^{players} = {1 << players:,} evaluations and {gibibytes:,.1f} GiB"
        raise ConceptLensError(
            f"Exact dividends of {players} players need {cost}; the limit is "
            f"{MOST_EXACT_PLAYERS} players. Group the players, or sample masks within a budget: "
            'explain(..., method="sampled", budget=...).'
        )


def check_values(values: np.ndarray) -> None:
    """Refuse values that would spread NaN through every dividend."""
    if values.dtype.kind not in "biuf":
        raise ConceptLensError(f"The game's values are of type {values.dtype}. Give real numbers.")
    if not np.isfinite(values).all():
        raise ConceptLensError(
            "The game's values contain NaN or infinity. Give every coalition a finite value."
        )


def player_names(players: int | Sequence[str]) -> tuple[str, ...]:
    """Names from a count, which gives ``"0"``, ``"1"`` and so on, or from distinct names."""
    check_names("players", players)
    if not hasattr(players, "__iter__"):
        return tuple(map(str, range(check_count("players", players))))
    names = tuple(map(str, players))
    if not names:
        raise ConceptLensError("The list of players is empty. Name at least one.")
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ConceptLensError(f"Two players are called {repeated!r}. Give each its own name.")
    return names


def player_index(player: Player, names: Sequence[str]) -> int:
    """The position of a player that is given by name or by position."""
    if isinstance(player, Integral) and 0 <= player < len(names):
        return int(player)
    if isinstance(player, str):
        return position("player", player, names)
    raise ConceptLensError(
        f"There is no player {player!r}. Give a name, or a position from 0 to {len(names) - 1}."
    )


def positions_of(players: Player | Iterable[Player], names: tuple[str, ...]) -> tuple[int, ...]:
    """The ascending positions of one player or of several distinct ones."""
    if isinstance(players, str) or not isinstance(players, Iterable):
        players = [players]
    indices = [player_index(player, names) for player in players]
    if len(set(indices)) < len(indices):
        raise ConceptLensError(f"A player is repeated in {players!r}. Name each one once.")
    return tuple(sorted(indices))
