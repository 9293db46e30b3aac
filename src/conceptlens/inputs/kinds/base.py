"""What every kind of input offers: to a game, and to a report."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.masking.baselines import Tau
from conceptlens.inputs.views import View
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output
from conceptlens.network.tokens import NO_PROMPT

MOST_PLAYERS = 5000  # A judgement: the default budget already has fewer masks than this.
DEFAULT_BUDGET = 4096  # Every mask of the twelve players that an array has by default.
# Tokens times weights that two cores run in about half a minute.
_WORK_ON_A_CPU = 2**42
# However slow the model, a fit needs masks. As a rule of thumb, it takes ten for each player,
_MASKS_FOR_A_PLAYER = 10
# and a fixed number more, so that a few players still leave masks to test on.
_SPARE_MASKS = 200
# A service gets what confirming the sets takes, as many again for a fit, and a few to test it on.
_CALLS_FOR_A_PLAYER = 6
_SPARE_CALLS = 40


@dataclass(frozen=True, eq=False, kw_only=True)
class Masking:
    """How the user wants an input masked. See ``explain`` for the fields.

    Attributes:
        rare_means: what ``references.rare_means`` found, if ``reference`` has been condensed since.
    """

    players: Any = None
    baseline: Any = None
    reference: Any = None
    score: Any = None
    seed: int = 0
    rare_means: frozenset[str | int] | None = None


class Masker(ABC):
    """One input, its players and their baseline.

    Attributes:
        players: unique names.
        baseline: a description of what replaces a masked player.
        inert: for each player, whether it equals its baseline, so that masking it changes nothing.
        deviation: the unit of noise for each value: the reference's deviation, or else 1.
        hidden_state: a digest of what the masked inputs do not show, such as players in the model.
        inputs_a_mask: how many masked inputs a mask's score is the mean of.
        prompt: the input, if it is text.
        first_tower: for a model with two towers, how many players the first one reads.
        budget: how many masks are sampled unless the user says.
        alternatives: the baselines that are worth comparing on such an input.
        found_anew: whether the players follow the input's values, as superpixels do.
        gives_tokens: whether a batch is a tokenizer's dictionary.
        is_paid: whether each masked input is likely to be a call to a service.
    """

    players: tuple[str, ...]
    baseline: str
    inert: np.ndarray
    deviation: np.ndarray | float = 1.0
    takes_noise = False
    hidden_state = b""
    inputs_a_mask = 1
    prompt = NO_PROMPT
    first_tower: int | None = None
    budget = DEFAULT_BUDGET
    alternatives: tuple[str | Tau, ...] = ("mean", Tau(), "mode", "zero")
    found_anew = False
    gives_tokens = False
    is_paid = False

    @abstractmethod
    def __call__(self, coalitions: np.ndarray) -> Batch:
        """The model's input for boolean coalitions ``(m, n)``."""

    def staged(self, network: Network, coalitions: np.ndarray) -> Callable[[slice], Batch]:
        """Batches of ``coalitions`` that have the same ``lengths``, by their rows.

        A kind that can make them on the model's device copies its few tensors there once.
        """
        return lambda rows: self(coalitions[rows])

    def outputs(
        self, network: Network, coalitions: np.ndarray, completed: Callable[[Batch], Batch]
    ) -> Callable[[slice], Output]:
        """The model's output for those batches."""
        batch = self.staged(network, coalitions)
        return lambda rows: network(completed(batch(rows)))

    def lengths(self, coalitions: np.ndarray) -> np.ndarray:
        """``(m,)``: equal for masked inputs that can share a batch with no padding."""
        return np.zeros(len(coalitions), dtype=int)

    @property
    def active(self) -> np.ndarray:
        """The positions of the players that differ from their baseline."""
        return np.flatnonzero(~self.inert)

    @property
    def distinct_masks(self) -> float:
        """How many masks make different inputs; a mean, if a mask has several inputs."""
        if self.first_tower is None:
            return 1 << len(self.active)
        first = int((self.active < self.first_tower).sum())
        return (1 << first) + (1 << len(self.active) - first)

    def with_inert(self, coalitions: np.ndarray) -> np.ndarray:
        """From coalitions of the active players to those of all, with the inert ones present."""
        whole = np.ones((len(coalitions), len(self.players)), dtype=bool)
        whole[:, self.active] = coalitions
        return whole

    def unmasked(self) -> Self:
        """A masker whose full coalition is the input itself.

        It is this one, unless a part of the input belongs to no player and always stays masked.
        """
        return self

    def of_input(self) -> "Masker":
        """The masker that holds the input itself, which an attack moves."""
        return self

    def moved_to(self, values: np.ndarray) -> Self:
        """The same players and baseline for a changed input, if this masker ``takes_noise``."""
        raise NotImplementedError

    def view(self) -> View | None:
        """What a report needs in order to draw the input."""
        return None

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        """The same baseline under an input with Gaussian noise, if this masker ``takes_noise``."""
        raise NotImplementedError

    def has_players_of(self, other: "Masker") -> bool:
        """Whether each player means the same here as in another sample."""
        return self.players == other.players


class Kind(Masker):
    """A kind of input. The class recognises and shows its examples; an instance masks one."""

    @abstractmethod
    def __init__(self, x: Any, network: Network, masking: Masking) -> None:
        """Settle the players and the baseline, with this kind's defaults."""

    @classmethod
    @abstractmethod
    def takes(cls, x: Any, network: Network, masking: Masking) -> bool:
        """Whether one example is of this kind, given that it is of no earlier one in ``KINDS``."""

    @classmethod
    @abstractmethod
    def preview(cls, x: Any, network: Network) -> bytes | str:
        """A JPEG thumbnail of a decoded example, or text."""


class InnerPlayers(ABC):
    """Players that are no parts of the input, and so bring their own masker."""

    @abstractmethod
    def _settled_baseline(self, network: Network, baseline: Any, reference: Any) -> Any:
        """A baseline that needs no further look at ``reference``, to share among many inputs."""

    @abstractmethod
    def _masker(self, network: Network, x: Any, *, baseline: Any, reference: Any) -> Masker:
        """The masker of one sample."""


def check_player_count(count: int) -> None:
    """Refuse more players than sampled masks could tell apart."""
    if count > MOST_PLAYERS:
        raise ConceptLensError(
            f"The input has {count:,} players, and the limit is {MOST_PLAYERS:,}. "
            "Group them with players=."
        )


def affordable_budget(network: Network, tokens: int, players: int) -> int:
    """The default budget for a long input: on a CPU, less for a large model."""
    if network.module is None or network.device.type != "cpu":
        return DEFAULT_BUDGET
    work = tokens * sum(weight.numel() for weight in network.module.parameters())
    affordable = _WORK_ON_A_CPU // max(work, 1)
    needed = _MASKS_FOR_A_PLAYER * players + _SPARE_MASKS
    return min(max(affordable, needed), DEFAULT_BUDGET)


def paid_budget(players: int) -> int:
    """The default budget if each mask is a call to a service. It is exact up to six players."""
    return min(_CALLS_FOR_A_PLAYER * players + _SPARE_CALLS, DEFAULT_BUDGET)


def presence(coalitions: np.ndarray) -> np.ndarray:
    """Coalitions with two more columns, which the owners ``KEPT`` and ``MASKED`` index."""
    return np.hstack([coalitions, np.tile([True, False], (len(coalitions), 1))])
