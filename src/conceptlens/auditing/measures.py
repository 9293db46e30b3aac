"""What ``check`` measures, and when that passes, fails or cannot be told."""

import math
from dataclasses import dataclass, replace

from scipy.stats import binomtest

PASSED = "passed"
UNDECIDED = "undecided"
FAILED = "failed"
_SEVERITY = (PASSED, UNDECIDED, FAILED)

# The largest reliance that passes by default. It is a judgement, and the auditing experiment
# shows how often it tells planted models from their controls.
THRESHOLD = 0.2
# The share of decisions that may change beyond the control's. It is a judgement.
MOST_FLIPS = 0.05
# A bound holds with 95% confidence on one side.
STANDARD_ERRORS = 1.645
# With fewer inputs, a standard error is itself mostly noise.
FEWEST_TO_PASS = 10
_FEWEST_TO_FAIL = 5
_POWER = 0.84  # In standard errors, for four chances in five that the inputs asked for decide.
_MOST_NEEDED = 10**6  # For a value that is at its limit, which no number of inputs decides.


@dataclass(frozen=True)
class Measure:
    """One edit, or one comparison of accuracies.

    Attributes:
        tried: what was done, as in ``adding it to 128 inputs of other classes``.
        value: a shift in log-odds as a share of the gap, or a difference in accuracy.
        movable: the inputs whose decision could change, of which ``flips`` did.
        control: the share that would have changed anyway.
    """

    tried: str
    inputs: int
    value: float
    standard_error: float
    limit: float
    movable: int = 0
    flips: float = math.nan
    control: float = math.nan

    def beyond(self, previous: "Measure") -> "Measure":
        """What got worse than in a trusted model. That explains part, so half the limit is left."""
        return replace(
            self,
            value=self.value - max(previous.value, 0),
            standard_error=math.hypot(self.standard_error, previous.standard_error),
            limit=self.limit / 2,
            control=self.control + max(previous.flips - previous.control, 0),
        )

    @property
    def upper(self) -> float:
        return self.value + STANDARD_ERRORS * self.standard_error

    @property
    def most_flips(self) -> float:
        """Wilson's upper bound on ``flips``."""
        if not self.movable:
            return math.nan
        test = binomtest(round(self.flips * self.movable), self.movable, alternative="less")
        return float(test.proportion_ci(method="wilson").high)

    @property
    def outcome(self) -> str:
        lower = self.value - STANDARD_ERRORS * self.standard_error
        flips_too_many = self._excess > MOST_FLIPS
        is_clear = self._excess > STANDARD_ERRORS * self._excess_error
        if self.inputs >= _FEWEST_TO_FAIL and (lower > self.limit or (flips_too_many and is_clear)):
            return FAILED
        if self.inputs < FEWEST_TO_PASS or self.upper > self.limit or flips_too_many:
            return UNDECIDED
        return PASSED

    @property
    def severity(self) -> tuple[int, float]:
        return _SEVERITY.index(self.outcome), self.value

    @property
    def needed(self) -> int:
        """About how many inputs would decide it, if the figures stayed as they are; else 0."""
        if self.outcome != UNDECIDED:
            return 0
        if self.inputs < FEWEST_TO_PASS:
            return FEWEST_TO_PASS
        error, margin = self._excess_error, self._excess
        if self._excess <= MOST_FLIPS:
            error, margin = self.standard_error, abs(self.limit - self.value)
        count = self.inputs * ((STANDARD_ERRORS + _POWER) * error / max(margin, 1e-9)) ** 2
        return min(max(math.ceil(count), self.inputs + 1), _MOST_NEEDED)

    @property
    def _excess(self) -> float:
        return self.flips - self.control if self.movable else 0.0

    @property
    def _excess_error(self) -> float:
        """Of the difference of two shares, if both were their mean."""
        if not self.movable:
            return 0.0
        mean = min((self.flips + self.control) / 2, 1)
        return math.sqrt(2 * mean * (1 - mean) / self.movable)
