"""What lies around an image's subject: its background, and its frame."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from scipy.special import expit

from conceptlens.auditing.candidates import LEAST_IMPORTANCE, Candidate
from conceptlens.auditing.findings import NOTABLE_SHIFT, REMOVE, SWAP, Previews
from conceptlens.auditing.images.labelled import LabelledImages, parts_of
from conceptlens.auditing.images.subjects import NoSubjects
from conceptlens.auditing.reliance import ClassTrials, Reliance
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption, note_doubt
from conceptlens.core.progress import track
from conceptlens.edits.base import EDITED, PLAIN
from conceptlens.edits.kinds.backdrop import Backdrop
from conceptlens.edits.kinds.crop import Crop, centre_of
from conceptlens.edits.kinds.paste import Paste
from conceptlens.edits.kinds.reframe import Reframe
from conceptlens.edits.pixels import holes_of, without_subjects
from conceptlens.edits.trial import Trial
from conceptlens.inputs.runner import Outputs

_EDITED_INPUTS = 32  # As for every other concept of images.
_DONORS = 8  # Images that give their backgrounds or their margins. Each is stored with the audit.
# A tenth of each side is cut off. Usual preprocessing and augmentation crop about as much, so a
# sound model should not mind.
_KEPT = 0.8
# An image has the frame if cropping costs it half of what it costs the class at this quantile.
_USUAL_QUANTILE = 0.75
_HALF = 0.5
_LEAST_PROBABILITY = 1e-6  # Any background that is taken for the class is above this.


class Surroundings:
    """Runs every image once without its subject, and once cropped if a class minds that."""

    def __init__(self, data: LabelledImages) -> None:
        self._data = data
        self._runner = data.runner()

    @cached_property
    def _on_backgrounds(self) -> np.ndarray | None:
        """``(n, classes)``, the log-odds for each background alone, if subjects can be found."""
        try:
            self._data.subjects(np.arange(1))
        except ConceptLensError as error:
            note = note_assumption if isinstance(error, NoSubjects) else note_doubt
            note(f"Not tested: backgrounds. {error}")
            return None
        return self._scores("Taking out the subjects", self._backgrounds)

    @cached_property
    def _cropped_sample(self) -> tuple[np.ndarray, Outputs]:
        """Some rows of each class, which show cheaply that most classes do not mind."""
        rows = np.array(self._data.examples.some_of_each_class(_EDITED_INPUTS))
        parts = np.array_split(rows, 1 + len(rows) // _EDITED_INPUTS)
        crops = (Crop(_KEPT).version(EDITED, self._data.take(part)) for part in parts)
        logits = np.concatenate([self._runner(each).values for each in crops])
        return rows, self._data.outputs_of(logits, np.empty((len(rows), 0)))

    @cached_property
    def _on_crops(self) -> np.ndarray:
        crop = Crop(_KEPT)
        return self._scores("Cropping", lambda rows: crop.version(EDITED, self._data.take(rows)))

    def accuracy_on_backgrounds(self) -> float | None:
        """The mean over the classes, so that chance is one over their number."""
        if self._on_backgrounds is None:
            return None
        classes = self._data.classes
        is_right = self._on_backgrounds.argmax(axis=1) == classes
        return float(np.mean([is_right[classes == each].mean() for each in np.unique(classes)]))

    def background(self, trials: ClassTrials) -> Candidate | None:
        """An image holds a class's background if the model gives that class for it alone."""
        data = self._data
        scores = self._on_backgrounds
        if scores is None:
            return None
        holds = scores.argmax(axis=1) == trials.target
        rows = data.drawn(_EDITED_INPUTS, "swapped", holds & trials.is_own)
        if len(rows) < 2:
            return None
        donors = data.drawn(_DONORS, "donors", holds & trials.is_own)
        # A refit can tell a filled background from a real one, so one edit has real pixels alone.
        around = Paste.of(data.take(donors), ~holes_of(data.subjects(donors)))
        unfilled = Backdrop(around, keeps_subject=False)
        other = self._backdrop(data.drawn(_DONORS, "donors", ~trials.is_own))
        edits = (
            trials.adding(self._backdrop(donors), _EDITED_INPUTS),
            trials.tried(SWAP, other, rows),
            trials.adding(unfilled, _EDITED_INPUTS // 2),
        )
        importance = max(trials.importance(each, holds) for each in edits)
        strengths = expit(scores[:, trials.target]).clip(min=_LEAST_PROBABILITY) * holds
        show = self._shown_backgrounds
        return Candidate("background", importance, edits, strengths, _LEAST_PROBABILITY, show)

    def frame(self, trials: ClassTrials) -> Candidate | None:
        """Cropping hides some evidence in any class, so what it does to the others is taken off."""
        data = self._data
        crop = Crop(_KEPT)
        if not all(each.start for each in centre_of(data.size, _KEPT)):
            return None  # The image is too small to have margins.
        sample, cropped = self._cropped_sample
        trial = Trial({PLAIN: trials.outputs[sample], EDITED: cropped})
        is_own = trials.is_own[sample]
        if (
            Reliance(trials.target, trials.gap, trial[is_own], trial[~is_own], away=True).value
            < NOTABLE_SHIFT
        ):
            return None
        removal = trials.tried(REMOVE, crop, sample[is_own], trial[~is_own])
        if not removal.summarised().shifts_far:
            return None
        drops = trials.outputs.scores[:, trials.target] - self._on_crops[:, trials.target]
        usual = max(
            np.quantile(drops[trials.is_own], _USUAL_QUANTILE), LEAST_IMPORTANCE * trials.gap
        )
        strengths = drops / usual
        donors = data.take(data.drawn(_DONORS, "donors", trials.is_own & (strengths >= _HALF)))
        if not len(donors):
            return None
        margins = np.ones((len(donors), *data.size), dtype=bool)
        margins[:, *centre_of(data.size, _KEPT)] = False
        addition = trials.adding(Reframe(Paste.of(donors, margins), _KEPT), _EDITED_INPUTS)
        # The removal was tried on the whole class, so its shift already counts the share.
        importance = removal.reliance.value
        show = partial(self._shown_frames, margins[0])
        return Candidate("frame", importance, (removal, addition), strengths, _HALF, show)

    def _backgrounds(self, rows: np.ndarray) -> np.ndarray:
        return without_subjects(self._data.take(rows), self._data.subjects(rows))

    def _backdrop(self, rows: np.ndarray) -> Backdrop:
        everywhere = np.ones((len(rows), *self._data.size), dtype=bool)
        return Backdrop(Paste.of(self._backgrounds(rows), everywhere))

    def _shown_backgrounds(self, rows: np.ndarray) -> Previews:
        return self._data.outlined(rows, ~self._data.subjects(rows))

    def _shown_frames(self, margins: np.ndarray, rows: np.ndarray) -> Previews:
        return self._data.outlined(rows, [margins] * len(rows))

    def _scores(self, title: str, images_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        scores = []
        with track(title, len(self._data.classes), enabled=self._data.progress) as advance:
            for rows in parts_of(self._data):
                scores.append(self._runner(images_of(rows)).scores)
                advance(len(rows))
        return np.concatenate(scores)
