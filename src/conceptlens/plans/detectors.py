"""Concept detectors, and what their readings say about the truth."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from conceptlens.core.batching import map_batches
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.seeding import generator, random_state
from conceptlens.plans.simulator import fingerprint

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_HELD_OUT = 0.3  # A customary share.
_FEWEST_EXAMPLES = 4  # Of each kind: two to fit, and two to hold out.
_ITERATIONS = 1000  # The default of 100 often stops before the fit converges.


@dataclass(frozen=True)
class Detector:
    """A concept detector that may make mistakes.

    Attributes:
        predict: a function from a list of observations to one boolean per observation.
        miss_rate: the chance that it says no where the concept is present.
        false_alarm_rate: the chance that it says yes where the concept is absent.

    Examples:
        >>> mud = cl.Detector(lambda batch: [wetness > 0.5 for wetness in batch], miss_rate=0.1)
        >>> mud.predict([0.9, 0.1])
        [True, False]
    """

    predict: Callable[[Sequence[Any]], Any]
    miss_rate: float = 0.0
    false_alarm_rate: float = 0.0

    def __post_init__(self) -> None:
        rates = self.miss_rate, self.false_alarm_rate
        if not (min(rates) >= 0 and sum(rates) < 1):
            raise ConceptLensError(
                f"A detector has a miss rate of {rates[0]:.2g} and a false alarm rate of "
                f"{rates[1]:.2g}. To beat chance they must be at least 0 and sum to less than 1. "
                "Use more examples or another classifier."
            )


def learn_detector(
    positive: Iterable[Any],
    negative: Iterable[Any],
    *,
    classifier: "BaseEstimator | None" = None,
    seed: int = 0,
) -> Detector:
    """Learn a detector from observations that contain a concept and observations that do not.

    Duplicates are dropped, and 30% of each kind is held out to measure the error rates. With k
    errors among n held-out examples the rate is (k + ½) / (n + 1), so a detector that was tested on
    only a few examples is never taken to be perfect.

    Args:
        positive: observations that contain the concept: arrays of one shape, which are flattened.
        negative: observations that do not contain it, of the same shape.
        classifier: a scikit-learn classifier, which is cloned; by default logistic regression.

    Examples:
        >>> wet, dry = np.linspace(0.8, 1.0, 30)[:, None], np.linspace(0.0, 0.2, 30)[:, None]
        >>> mud = cl.learn_detector(wet, dry)
        >>> mud.predict([[0.9], [0.1]]).tolist()
        [True, False]
        >>> round(mud.miss_rate, 3)  # No error among 9 held-out examples: 0.5 / 10.
        0.05
    """
    from sklearn.base import clone
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rng = generator(seed, "detector")
    kinds = _distinct(negative, "negative"), _distinct(positive, "positive")
    features = _flatten([*kinds[0], *kinds[1]])
    labels = np.repeat([False, True], [len(kind) for kind in kinds])
    held = np.concatenate([rng.permutation(len(kind)) < _HELD_OUT * len(kind) for kind in kinds])
    if classifier is None:
        linear = LogisticRegression(class_weight="balanced", max_iter=_ITERATIONS)
        classifier = make_pipeline(StandardScaler(), linear)
    model = clone(classifier)
    for name, value in model.get_params().items():
        if name.endswith("random_state") and value is None:
            model.set_params(**{name: random_state(seed, "detector", name)})
    model.fit(features[~held], labels[~held])
    wrong = model.predict(features[held]) != labels[held]
    miss = _error_rate(wrong[labels[held]])
    false_alarm = _error_rate(wrong[~labels[held]])
    width = features.shape[1]
    return Detector(lambda batch: model.predict(_flatten(batch, width)), miss, false_alarm)


def _error_rate(wrong: np.ndarray) -> float:
    """The posterior mean under Jeffreys's prior."""
    return float((wrong.sum() + 0.5) / (len(wrong) + 1))


@dataclass(frozen=True)
class Readings:
    """L literals in n observations: first every concept, then every negation.

    Attributes:
        literals: each one's concept, and the value that it asserts.
        read: ``(n, L)``, whether the detector says that the literal holds.
        miss, false_alarm: ``(L,)`` error rates.
    """

    literals: list[tuple[str, bool]]
    read: np.ndarray
    miss: np.ndarray
    false_alarm: np.ndarray

    @cached_property
    def base_rate(self) -> np.ndarray:
        """``(L,)``: how often each literal truly holds, with the expected errors taken out."""
        rate = (self.read.mean(axis=0) - self.false_alarm) / (1 - self.miss - self.false_alarm)
        return np.asarray(rate.clip(0, 1))

    @cached_property
    def read_rate(self) -> np.ndarray:
        """``(L,)``: the chance of reading each literal in a state taken at random."""
        rate = self.base_rate
        return np.asarray(rate * (1 - self.miss) + (1 - rate) * self.false_alarm)

    def negation(self, literal: int) -> int:
        """The place of the literal that says the opposite."""
        return (literal + len(self.literals) // 2) % len(self.literals)

    def error_rates(self, literals: Sequence[int]) -> tuple[float, float]:
        """The miss and false alarm rates of reading all the literals, taken as independent."""
        hit = (1 - self.miss[literals]).prod()
        holds = self.base_rate[literals].prod()
        false_alarm = self.false_alarm[literals].max()
        if false_alarm and holds < 1:
            false_alarm = (self.read_rate[literals].prod() - holds * hit) / (1 - holds)
        return float(1 - hit), float(max(false_alarm, 0))


def as_detectors(concepts: Mapping[str, Any]) -> dict[str, Detector]:
    """A plain function of one observation is an exact detector."""
    if not isinstance(concepts, Mapping) or not concepts:
        raise ConceptLensError("Give concepts as a dictionary from names to detectors.")
    return {str(name): _as_detector(name, given) for name, given in concepts.items()}


def read(
    detectors: dict[str, Detector], observations: list[Any], *, batch_size: int, progress: bool
) -> Readings:
    """Run every detector on every observation."""

    def work(rows: slice) -> np.ndarray:
        return np.column_stack([_answers(*each, observations[rows]) for each in detectors.items()])

    found = np.concatenate(
        map_batches("Detecting concepts", len(observations), batch_size, work, progress=progress)
    )
    miss = [detector.miss_rate for detector in detectors.values()]
    false_alarm = [detector.false_alarm_rate for detector in detectors.values()]
    return Readings(
        [(name, value) for value in (True, False) for name in detectors],
        np.hstack([found, ~found]),
        np.array(miss + false_alarm),
        np.array(false_alarm + miss),
    )


def _answers(name: str, detector: Detector, batch: list[Any]) -> np.ndarray:
    answers = np.asarray(detector.predict(batch))
    if answers.size != len(batch) or not np.isin(answers, (0, 1)).all():
        raise ConceptLensError(
            f"The detector of {name!r} must give True or False for each observation. "
            "If it gives a probability or another number, compare that with a threshold."
        )
    return answers.ravel().astype(bool)


def _as_detector(name: str, given: Any) -> Detector:
    if isinstance(given, Detector):
        return given
    if not callable(given):
        raise ConceptLensError(
            f"The concept {name!r} is a {type(given).__name__}. Give a function of one "
            "observation, a Detector, or the result of learn_detector."
        )
    return Detector(lambda batch: [given(observation) for observation in batch])


def _distinct(examples: Iterable[Any], kind: str) -> list[Any]:
    found = list({fingerprint(example): example for example in examples}.values())
    if len(found) < _FEWEST_EXAMPLES:
        raise ConceptLensError(
            f"There are {len(found)} distinct {kind} examples. Give at least {_FEWEST_EXAMPLES}, "
            "so that some can be held out to measure the detector's errors."
        )
    return found


def _flatten(observations: Sequence[Any], width: int = -1) -> np.ndarray:
    try:
        return np.asarray(observations, dtype=float).reshape(len(observations), width)
    except (TypeError, ValueError) as error:
        raise ConceptLensError(
            "A learned detector needs numeric arrays of one shape, in its examples and from the "
            "simulator. Give the simulator an observe function that returns such arrays."
        ) from error
