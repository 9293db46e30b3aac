"""Ways of running a game's masked inputs. A game takes the first in ``EVALUATORS`` that applies."""

from conceptlens.interactions.game.evaluators.base import Evaluator
from conceptlens.interactions.game.evaluators.convolutions import SharedConvolutions
from conceptlens.interactions.game.evaluators.packed import Packed
from conceptlens.interactions.game.evaluators.plain import Plain
from conceptlens.interactions.game.evaluators.positions import ReadPositions
from conceptlens.interactions.game.evaluators.prefixes import SharedPrefixes
from conceptlens.interactions.game.evaluators.towers import TwoTowers

PATHS = ("auto", "shared", "plain")
EVALUATORS: tuple[type[Evaluator], ...] = (
    TwoTowers,
    SharedConvolutions,
    Packed,
    SharedPrefixes,
    ReadPositions,
    Plain,
)
