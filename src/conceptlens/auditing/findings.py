"""The parts of an audit's result."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from conceptlens.edits.base import Edit
from conceptlens.edits.kinds.converted import in_other_units

Previews = tuple[bytes | str, ...]

# What an edit does with a concept.
ADD = "add"  # To inputs of other classes.
REMOVE = "remove"  # From inputs that hold it.
SWAP = "swap"  # For a counterpart, in inputs that hold it.

KINDS = {
    "mark": "a mark that recurs pixel for pixel",
    "background": "the background, apart from the subject",
    "frame": "the frame: the margins, and how the image is cropped",
    "region": "a kind of region",
    "colour": "the colours of the whole image",
    "texture": "the sharpness or grain of the whole image",
    "words": "a word or phrase",
    "column": "a column's values",
}
DUPLICATES = "duplicates"
LEAK = "leak"
MARKUP = "markup"
CLASS_NAME = "class name"
FAMILIES = {
    "gender": "a group of gendered words",
    "nationality": "a group of words of nationality",
    "religion": "a group of words of religion",
    MARKUP: "markup",
    CLASS_NAME: "a group of words close to the name of the class",
}
# An edit deserves a look if it flips this share of the inputs more than its control does.
# That is four of the 32 images that it is tried on, where one or two may flip by chance.
MANY_FLIPS = 0.1
# So does one that moves the log-odds by this share of the gap, since a model may be too sure of
# its training inputs to flip. It is a judgement: half of what ``check`` allows.
NOTABLE_SHIFT = 0.1
_INCIDENTAL_WEIGHT = 2  # A judgement: such words go before ordinary ones that do twice as much.
_FEWEST_FLIPS = 3  # Among a handful of inputs, one or two are always near the boundary.
_CONFIDENCE = 0.975  # With which a notable shift must exceed zero, by Student's t.


@dataclass(frozen=True, eq=False, kw_only=True)
class TestedEdit:
    """One edit of a concept, and what it did to the model.

    Attributes:
        action: ``"add"``, ``"remove"`` or ``"swap"``.
        hosts: the number of inputs that were edited.
        flips: the share of them that moved to the concept's class, if it was added, or else away.
        control: the same share for the control edit.
        shift: how far it moved their log-odds that way, beyond the control, as a share of the gap.
        previous: the same shift in the previous model, if one was given.
        edited: previews of some edited inputs, if the report shows them.
        controls: previews of the same inputs, with the control edit.
    """

    __test__ = False  # Or pytest would collect it, for its name.

    action: str = ADD
    edit: Edit
    hosts: int
    flips: float
    control: float
    shift: float = float("nan")
    standard_error: float = float("nan")
    previous: float = float("nan")
    edited: Previews = ()
    controls: Previews = ()
    rows: np.ndarray | None = field(default=None, metadata={"stored": False})

    @property
    def flips_many(self) -> bool:
        excess = self.flips - self.control
        return excess >= MANY_FLIPS and excess * self.hosts >= _FEWEST_FLIPS

    @property
    def shifts_far(self) -> bool:
        by_chance = stdtrit(self.hosts - 1, _CONFIDENCE) * self.standard_error
        return bool(self.shift >= NOTABLE_SHIFT and self.shift > by_chance)

    @property
    def is_new(self) -> bool:
        """Whether it moves this model notably, and the previous one under half as far."""
        rise = self.shift - self.previous
        return self.shifts_far and rise >= max(NOTABLE_SHIFT, self.shift / 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class Finding(TestedEdit):
    """One concept of one class, with its most telling edit. ``Audit.to_frame`` has the figures.

    Attributes:
        target: the class's index among the model's outputs.
        names: for words, the main ones together, and then each alone. For images, a suggestion.
            For a table, the column, and then which of its values.
        family: for words, a key of ``FAMILIES``, if they belong to one. For a column, ``LEAK``.
        holders: the positions of the inputs that contain it, strongest first.
        strengths: how strongly each of those contains it.
        other_edits: the concept's other edits.
        errors: the model's errors that its edits mend, of the ``errors_tried``.
        examples: previews of inputs that contain it, if the report shows them.
    """

    concept: str
    label: Any
    target: int
    kind: str
    names: tuple[str, ...]
    family: str | None = None
    importance: float
    cut_off: float
    holders: np.ndarray
    strengths: np.ndarray
    other_edits: tuple[TestedEdit, ...] = ()
    errors: int | None = None
    errors_tried: int | None = None
    examples: Previews = ()

    @property
    def edits(self) -> tuple[TestedEdit, ...]:
        return self, *self.other_edits

    def for_model(self, target: int, made_in: Any, used_in: Any) -> "Finding":
        """For a model that has the class at ``target``, and another normalisation."""
        first, *others = (in_other_units(each.edit, made_in, used_in) for each in self.edits)
        twins = zip(self.other_edits, others, strict=True)
        other_edits = tuple(replace(each, edit=edit) for each, edit in twins)
        return replace(self, target=target, edit=first, other_edits=other_edits)

    @property
    def addition(self) -> Edit:
        return next(each.edit for each in self.edits if each.action == ADD)

    @property
    def deletion(self) -> Edit | None:
        """An edit that takes words out of whichever inputs have them."""
        removals = (each.edit for each in self.edits if each.action == REMOVE)
        return next(removals, self.addition.inverse()) if self.kind == "words" else None

    @property
    def title(self) -> str:
        """For example ``concept 3 (“watermark”)``, or ``concept 4 (the frame)``."""
        if self.kind in ("background", "frame", "colour", "texture"):
            name = f", “{self.names[0]}”" if self.names else ""
            return f"{self.concept} (the {self.kind}{name})"
        return f"{self.concept} (“{self.names[0]}”)" if self.names else self.concept

    @property
    def description(self) -> str:
        if self.kind == "column":
            return f"the condition “{self.names[1]}”"
        return FAMILIES[self.family] if self.family else KINDS[self.kind]

    @property
    def is_like_its_class(self) -> bool:
        """Whether it is of a kind that a sound model has too."""
        return (self.kind in ("region", "column") and not self.family) or self.family == CLASS_NAME

    @property
    def is_incidental(self) -> bool:
        """Whether it is of a kind that seldom makes a class what it is.

        Any word moves a transformer somewhat, so one of identity must beat its counterparts.
        """
        if self.kind != "words":
            return not self.is_like_its_class
        swaps = [each for each in self.edits if each.action == SWAP]
        return self.family == MARKUP or any(each.shifts_far for each in swaps)

    @property
    def is_newly_relied_on(self) -> bool:
        return any(each.is_new for each in self.edits)

    @property
    def deserves_a_look(self) -> bool:
        return self.flips_many or any(each.shifts_far for each in self.edits)

    @property
    def suspicion(self) -> tuple[bool, bool, float]:
        """The higher, the likelier it is a shortcut.

        A theme that does a little in most texts is likelier the class itself than a word that does
        much in a few, so the share of words does not count.
        """
        weight = self.importance
        if self.kind == "words" and self.shift > 0:
            swaps = (each.shift for each in self.edits if each.action == SWAP)
            weight = next(swaps, self.shift) * (_INCIDENTAL_WEIGHT if self.is_incidental else 1)
        return self.is_newly_relied_on, not self.is_like_its_class, weight


@dataclass(frozen=True, eq=False, kw_only=True)
class Fact:
    """Something about the inputs themselves that could teach a model the wrong thing.

    Attributes:
        subject: a property, such as ``"shape"``; or ``"duplicates"``, or ``"leak"``.
        sentence: what was found, for a reader.
        value: a property's balanced accuracy, or the share of the inputs that are duplicates.
        inputs: the names of the duplicates, each with the one that it repeats.
    """

    subject: str
    sentence: str
    value: float
    inputs: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Slice:
    """Rows of a table on which the model errs more. See ``Audit.slices`` for the fields."""

    conditions: tuple[str, ...]
    rows: int
    tested: int
    error_rate: float
    elsewhere: float
    p_value: float


@dataclass(frozen=True, kw_only=True)
class Proxy:
    """A column's share of the gap between two groups. See ``Audit.proxies`` for the fields."""

    column: str
    higher: str
    lower: str
    score: str
    share: float
    fraction: float
    standard_error: float
