"""Ways of running a game's masked inputs. A game takes the first in ``EVALUATORS`` that applies."""

from conceptlens.interactions.evaluators.base import Evaluator
from conceptlens.interactions.evaluators.convolutions import SharedConvolutions
from conceptlens.interactions.evaluators.packed import Packed
from conceptlens.interactions.evaluators.plain import Plain
from conceptlens.interactions.evaluators.positions import ReadPositions
from conceptlens.interactions.evaluators.prefixes import SharedPrefixes
from conceptlens.interactions.evaluators.towers import TwoTowers

PATHS = ("auto", "shared", "plain")
EVALUATORS: tuple[type[Evaluator], ...] = (
    TwoTowers,
    SharedConvolutions,
    Packed,
    SharedPrefixes,
    ReadPositions,
    Plain,
)
