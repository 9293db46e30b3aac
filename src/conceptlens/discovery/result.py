"""The results of ``discover`` and ``propose_directions``. Shapes: k concepts, in their order."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from conceptlens.core.errors import ConceptLensError, position
from conceptlens.core.notes import Assumption, annotated
from conceptlens.core.result import ScoreResult
from conceptlens.core.significance import DEFAULT_LEVEL
from conceptlens.directions.concepts import Concepts
from conceptlens.games.attribution.dividends import Interactions

# Each concept's figures: the field, and its column.
_FIGURES = {
    "importance": "importance",
    "drops": "drop",
    "tcav_scores": "tcav_score",
    "effects": "effect",
    "p_values": "p_value",
    "q_values": "q_value",
    "stability": "stability",
    "selectivity": "selectivity",
}
_EDITED = (
    "The set was edited, so the measures that no longer apply are left out. To measure them "
    "again, give it to discover as concepts= (--concepts)."
)
# Saved results are recognised by how their notes start, so these two cannot be reworded.
BYPASSED = "Other paths pass this layer by, so the model may use concepts that are not here."
_CANCELLING = "Some directions nearly cancel each other"  # Only stored results have it.
# Of what the whole layer adds to the score. A headline does not lead with a smaller drop.
_NEGLIGIBLE_DROP = 0.01
EXPLORED = 12  # How many of the strongest candidates the report offers.


@dataclass(frozen=True, eq=False, kw_only=True)
class Firing:
    """Where one concept fires on one input.

    Attributes:
        input: the input's position, which is a key of ``Discovery.input_previews``.
        heat: from 0 to 1, on one scale for all of a concept's maps. ``(h, w)`` to stretch over an
            image's preview, or one value for each of ``words``.
        words: a text's words, to be joined by spaces; empty for an image.
    """

    input: int
    heat: np.ndarray
    words: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Curves:
    """Held-out inputs as the first j = 0…k concepts of an order are kept alone, or deleted.

    Each attribute maps the orders ``"top"``, ``"random"`` (a mean over several) and ``"reversed"``
    to ``(k + 1,)``.

    Attributes:
        keep: the share of the inputs that the model still assigns to the target when only those
            concepts are kept. NaN for a model without classes, or if it assigns none to the target.
        delete: the same share when those concepts are deleted.
        keep_score: the mean score when only those concepts are kept.
        delete_score: the mean score when they are deleted.
    """

    keep: dict[str, np.ndarray]
    delete: dict[str, np.ndarray]
    keep_score: dict[str, np.ndarray]
    delete_score: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Discovery(ScoreResult):
    """Concepts found in a layer. Those that raise the score come first, most important first.

    Arrays are ``(k,)``. A value that was not measured, or that an edit outdated, is NaN or None.

    Attributes:
        concepts: the directions, over the layer's channels.
        closest: for each concept its closest patches (JPEG) or phrases, closest first.
        firings: for each concept a few inputs on which it fires most; none for tables.
        input_previews: a JPEG or a line of text for each input in ``firings``.
        importance: total Sobol indices: each concept's share of the variance of the score when
            all are faded at random.
        drops: the mean fall in the score when the concept is ablated; negative if that raises it.
        tcav_scores: the share of held-out inputs whose score rises along the direction.
        effects: their mean sensitivity, in standard deviations of that of random directions.
        p_values: two-sided, against random directions.
        q_values: the p-values after the Benjamini–Hochberg correction.
        stability: the cosine with the matching concept under other seeds and fewer inputs.
        selectivity: the chance that it fires more on a held-out input than on a ``random`` one.
        suggestions: for each concept, the labelled sets that it tells from the others, best
            first, as pairs of a name and an area under the ROC curve. Needs ``name_from``.
        completeness: the share of the held-out score that is recovered from the concept
            activations alone, measured from an all-zero layer. At most 1, and it can be negative.
        random_completeness: the same for each of several sets of as many random directions.
        interactions: the game among the leading concepts, whose value is the mean held-out score
            with the absent ones ablated. ``interactions.salient()`` lists the strongest groups.
        curves: the model's output as more and more concepts are kept or ablated in the layer.
        input_curves: the same as they are kept or deleted in the input. Needs ``mask_inputs``.
        method: the method's name, or ``"given"`` for the user's own dictionary.
        inputs: how many inputs were read.
        held_out: how many of them were held out, to test the concepts.
        level: the largest q-value that is significant.
    """

    concepts: Concepts
    closest: tuple[tuple[bytes | str, ...], ...]
    firings: tuple[tuple[Firing, ...], ...]
    input_previews: dict[int, bytes | str]
    importance: np.ndarray
    drops: np.ndarray
    tcav_scores: np.ndarray
    effects: np.ndarray
    p_values: np.ndarray
    q_values: np.ndarray
    stability: np.ndarray
    selectivity: np.ndarray
    suggestions: tuple[tuple[tuple[str, float], ...], ...]
    completeness: float | None
    random_completeness: np.ndarray | None
    interactions: Interactions | None
    curves: Curves | None
    method: str
    inputs: int
    held_out: int
    input_curves: Curves | None = None
    level: float = DEFAULT_LEVEL

    @property
    def names(self) -> tuple[str, ...]:
        """The concepts' names."""
        return tuple(self.concepts.names)

    @property
    def layer(self) -> str:
        """The layer in which the concepts lie."""
        return self.concepts.layer

    def rename(self, names: Mapping[str, str]) -> Self:
        """A copy with new names, as in ``rename({"concept 1": "stripes"})``."""
        if not isinstance(names, Mapping):
            raise ConceptLensError('Give old and new names, as in {"concept 1": "stripes"}.')
        self._rows(list(names))

        def renamed(old: Sequence[str]) -> tuple[str, ...]:
            return tuple(str(names.get(name, name)) for name in old)

        game = self.interactions
        return replace(
            self,
            concepts=replace(self.concepts, names=_distinct(renamed(self.names))),
            interactions=None if game is None else replace(game, players=renamed(game.players)),
        )

    def drop(self, *names: str) -> Self:
        """A copy without these concepts, and without the measures of the whole set."""
        dropped = self._rows(names)
        if len(dropped) == len(self.names):
            raise ConceptLensError("Dropping every concept leaves nothing. Keep at least one.")
        return self._only([k for k in range(len(self.names)) if k not in dropped])

    def merge(self, *names: str, name: str | None = None) -> Self:
        """A copy in which these concepts are one, along their mean direction and unmeasured."""
        rows = self._rows(names)
        if len(rows) < 2:
            raise ConceptLensError("Merging needs two different concepts. Name at least two.")
        first = rows[0]
        kept = self._only([k for k in range(len(self.names)) if k not in rows[1:]])

        def with_merged(values: Any, merged: Any) -> tuple[Any, ...]:
            return (*values[:first], merged, *values[first + 1 :])

        def in_turn(lists: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
            longest = max(len(lists[k]) for k in rows)
            mixed = [each for j in range(longest) for k in rows for each in lists[k][j : j + 1]]
            return tuple(mixed[:longest])

        direction = self.concepts.directions[rows].mean(axis=0)
        name = name or " + ".join(self.names[k] for k in rows)
        figures: dict[str, Any] = {
            each: np.array(with_merged(getattr(kept, each), np.nan)) for each in _FIGURES
        }
        return replace(
            kept,
            concepts=replace(
                self.concepts,
                directions=np.array(with_merged(kept.concepts.directions, direction)),
                names=_distinct(with_merged(kept.names, name)),
            ),
            closest=with_merged(kept.closest, in_turn(self.closest)),
            firings=with_merged(kept.firings, in_turn(self.firings)),
            suggestions=with_merged(kept.suggestions, ()),
            **figures,
        )

    def to_frame(self) -> pd.DataFrame:
        """One row per concept. ``example``, ``selectivity`` and ``suggestion`` appear if known."""
        columns: dict[str, Any] = {"concept": self.names, "layer": self.layer}
        columns |= {column: getattr(self, field) for field, column in _FIGURES.items()}
        if np.isnan(self.selectivity).all():
            del columns["selectivity"]
        if any(self.suggestions):
            columns["suggestion"] = [each[0][0] if each else "" for each in self.suggestions]
        if any(each and isinstance(each[0], str) for each in self.closest):
            columns["example"] = [each[0] if each else "" for each in self.closest]
        return pd.DataFrame(columns)

    def summary(self) -> str:
        text = " ".join([*self._doubts, *self._findings()])
        if self.completeness is not None and self.random_completeness is not None:
            ours, random = max(0, self.completeness), max(0, self.random_completeness.mean())
            text += (
                f" The concepts recover {ours:.0%} of the score, while as many random directions "
                f"recover {random:.0%}."
            )
        return text

    @property
    def _doubts(self) -> list[str]:
        """The notes that put the whole layer's figures in doubt, in short."""
        doubts = {
            BYPASSED: f"Only a part of the model runs through {self.layer}.",
            _CANCELLING: "These figures are exaggerated, since some directions nearly cancel.",
        }
        return [doubts[start] for start in doubts if any(n.startswith(start) for n in self.notes)]

    @property
    def _leading(self) -> list[int]:
        """The significant concepts that these inputs hold enough of to matter, by their drops."""
        sizes = np.abs(np.nan_to_num(self.drops))
        whole = sizes.max()
        curves = self.curves
        if curves is not None:
            whole = max(whole, abs(curves.delete_score["top"][0] - curves.keep_score["top"][0]))
        counts = (self.q_values <= self.level) & (sizes > _NEGLIGIBLE_DROP * whole)
        return [k for k in np.argsort(-sizes, kind="stable").tolist() if counts[k]]

    def _findings(self) -> Iterator[str]:
        count = "1 concept" if len(self.names) == 1 else f"{len(self.names)} concepts"
        among = f"Of {count} at {self.layer}"
        leading = self._leading
        significant = self.q_values <= self.level
        sizes = np.abs(np.nan_to_num(self.drops))

        def without(k: int) -> str:
            verb = "falls" if self.drops[k] > 0 else "rises"
            return f"without it, {self.subject} {verb} by {sizes[k]:.3g}"

        if np.isnan(self.q_values).all():
            yield f"The set has {count} at {self.layer}, for {self.subject}."
        elif not significant.any():
            yield f"{among}, none is significant for {self.subject}."
            yield "That does not show that the model ignores them."
        elif not leading:
            yield f"{among}, none is both significant and active in these inputs."
            yield f"Ablating a significant one hardly changes {self.subject}, on average."
        else:
            first, *others = leading
            name = f"“{self.names[first]}”"
            if self.drops[first] < 0:
                yield (
                    f"{among}, the strongest significant one is {name}, which opposes the target: "
                    f"{without(first)}."
                )
                helping = [k for k in others if self.drops[k] > 0]
                if helping:
                    k = helping[0]
                    yield f"“{self.names[k]}” does most for the target, adding {sizes[k]:.3g}."
            elif sizes[first] == sizes.max():
                yield f"{among}, the model relies most on {name}: {without(first)}."
            else:
                yield f"{among}, the strongest significant one is {name}: {without(first)}."
        largest = int(sizes.argmax())
        if sizes[largest] > 0 and not significant[largest]:
            yield (
                f"Ablating “{self.names[largest]}”, which is not significant, changes the score "
                f"most, by {-self.drops[largest]:+.3g}."
            )
        if (self.drops <= 0).all():
            yield "None of them raises it."

    def _shown_frame(self) -> pd.DataFrame:
        return self.to_frame().drop(columns=["layer", "tcav_score", "p_value"])

    def _rows(self, names: Sequence[str]) -> list[int]:
        return sorted({position("concept", name, self.names) for name in names})

    def _only(self, rows: list[int]) -> Self:
        if len(rows) == len(self.names):
            return self
        fields: dict[str, Any] = {each: getattr(self, each)[rows] for each in _FIGURES}
        for each in ("closest", "firings", "suggestions"):
            fields[each] = tuple(getattr(self, each)[k] for k in rows)
        edited = replace(
            self,
            concepts=self.concepts[[self.names[k] for k in rows]],
            completeness=None,
            random_completeness=None,
            interactions=None,
            curves=None,
            input_curves=None,
            **fields,
        )
        return annotated(edited, [Assumption(_EDITED)])


def _distinct(names: Sequence[str]) -> Sequence[str]:
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise ConceptLensError(
            f"Two concepts would be named {repeated[0]!r}. Choose another name, or merge them."
        )
    return names


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Proposals(ScoreResult):
    """Candidate directions, strongest first, and which of them passed the screening.

    Attributes:
        candidates: all k that were tested. ``concepts`` has those that passed.
        sensitivities: ``(k, held out)``, the derivative of each held-out input's score.
        null: the root mean square sensitivity along each random direction.
        false_discovery_rate: the ``level`` of the screening.
        held_out: the positions of the inputs that tested the candidates; the others formed them.
        inputs: how many inputs there were.
        shown: the positions of the inputs that have ``previews``.
        projections: ``(shown, k)``, how far those lie from the mean along each candidate.
    """

    candidates: Concepts
    sensitivities: np.ndarray
    null: np.ndarray
    p_values: np.ndarray
    q_values: np.ndarray
    false_discovery_rate: float
    held_out: np.ndarray
    inputs: int
    shown: np.ndarray
    projections: np.ndarray
    previews: tuple[bytes | str, ...]

    @property
    def significant(self) -> np.ndarray:
        """Which candidates passed the screening."""
        return self.q_values <= self.false_discovery_rate

    @property
    def concepts(self) -> Concepts:
        """The candidates that passed the screening."""
        if not self.significant.any():
            raise ConceptLensError(
                "No direction passed the screening. Try a wider layer or more varied inputs, "
                "or take the unscreened .candidates."
            )
        return self.candidates[list(compress(self.candidates.names, self.significant))]

    @property
    def strengths(self) -> np.ndarray:
        """Each candidate's root mean square sensitivity, as a multiple of random directions'."""
        typical = np.mean(self.null**2) or math.inf
        return np.asarray(np.sqrt(np.mean(self.sensitivities**2, axis=1) / typical))

    def between(self, first: str, second: str, angle: float, *, name: str = "concept") -> Concepts:
        """The candidate ``first``, turned by ``angle`` degrees towards the candidate ``second``."""
        start, end = (self.candidates[each].directions[0] for each in (first, second))
        if not isinstance(angle, Real) or not math.isfinite(angle):
            raise ConceptLensError(f"The angle is {angle!r}. Give a number of degrees.")
        if first == second and angle:
            raise ConceptLensError(f"{first!r} cannot turn towards itself. Name another candidate.")
        across = end - (end @ start) * start
        across /= np.linalg.norm(across) or 1
        turned = math.cos(math.radians(angle)) * start + math.sin(math.radians(angle)) * across
        return replace(self.candidates, directions=turned, names=[name])

    def to_frame(self) -> pd.DataFrame:
        """``proposal``, ``strength``, the mean ``sensitivity``, ``p_value``, ``q_value``."""
        return pd.DataFrame(
            {
                "proposal": self.candidates.names,
                "strength": self.strengths,
                "sensitivity": self.sensitivities.mean(axis=1),
                "p_value": self.p_values,
                "q_value": self.q_values,
            }
        )

    def summary(self) -> str:
        passed = int(self.significant.sum())
        return (
            f"{passed or 'None'} of {len(self.candidates)} proposed directions "
            f"{'move' if passed > 1 else 'moves'} {self.subject} significantly more than random "
            f"directions do. They were screened on {len(self.held_out):,} inputs that did not form "
            f"them, at a false discovery rate of {100 * self.false_discovery_rate:g}%."
        )
