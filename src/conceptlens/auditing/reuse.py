"""An audit's concepts on another version of the model, whose classes or units may have changed."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from conceptlens.auditing.findings import Finding
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.result import Audit
from conceptlens.core.errors import ConceptLensError
from conceptlens.layers.hooks import HookedLayers

# Images in the same units have standard deviations within this factor. The closest usual units,
# [0, 1] and [-1, 1], differ by a factor of 2.
_SPREAD_FACTOR = 1.8
# They also have means within this many standard deviations. Centring moves photos by about 2.
_MEANS_APART = 1.2


class AuditedConcepts:
    """An audit's concepts, with this model's classes and units. An unlike model is refused."""

    def __init__(self, data: Labelled, audit: Audit) -> None:
        if not isinstance(audit, Audit):
            raise ConceptLensError(
                f"audit is a {type(audit).__name__}. Give the result of audit, or load its file."
            )
        self._data = data
        self._audit = audit
        difference = self._difference()
        if difference is not None:
            raise ConceptLensError(
                f"The audit is of another architecture: {audit.model} {difference}. "
                "Audit this model, and use that result."
            )
        self._check_units()

    def named(self, concepts: Any) -> list[Finding]:
        """The concepts with these names or numbers."""
        names = [concepts] if np.ndim(concepts) == 0 else list(concepts)
        if not names or names == [None]:
            raise ConceptLensError("No concept was named. Give one from the audit's table.")
        distinct = dict.fromkeys(self._audit._finding(name) for name in names)
        chosen = [self._adapted(each) for each in distinct]
        for each in chosen:
            if each.target not in self._data.classes:
                raise ConceptLensError(
                    f"{each.concept} is a concept of {each.label!r}. Add inputs of that class."
                )
        return chosen

    def suspects(self, besides: Sequence[Finding]) -> list[Finding]:
        """The other concepts that flip inputs, of the classes that have inputs here."""
        taken = {each.concept for each in besides}
        known = []
        for each in self._audit._suspects:
            if each.concept not in taken:
                with suppress(ConceptLensError):  # This model has no such class.
                    known.append(self._adapted(each))
        return [each for each in known if each.target in self._data.classes]

    def holders(self, found: Finding) -> np.ndarray | None:
        """Boolean ``(n,)``: those that the audit listed for a concept, if it saw just these."""
        data, audit = self._data, self._audit
        names = list(data.examples.origins)
        labelled = set(zip(audit.inputs, audit.labels, strict=True))
        # Another split may use the same names or positions, so the values must agree as well.
        if labelled != set(zip(names, data.labels, strict=True)) or data.levels != audit.levels:
            return None
        listed = {audit.inputs[row] for row in found.holders.tolist()}
        return np.array([name in listed for name in names])

    def _adapted(self, found: Finding) -> Finding:
        units = self._audit.normalisation, self._data.network.bundle.normalisation
        return found.for_model(self._data.target_of(found.label, found.target), *units)

    def _difference(self) -> str | None:
        """How the audited model differs from this one, if it does."""
        data, audit = self._data, self._audit
        outputs, channels = audit.architecture
        if audit.input_kind != data.examples.kind:
            return f"reads {audit.input_kind}s"
        if data.task.count != outputs:
            return f"has {outputs} outputs, and this model has {data.task.count}"
        if audit.layer is None or data.network.module is None:
            return None
        try:
            width = self._width_of(audit.layer)
        except ConceptLensError as error:
            return f"has the layer {audit.layer!r}, which cannot be read here ({error})"
        if width != channels:
            return f"has {channels} channels at {audit.layer!r}, and this one has {width}"
        return None

    def _width_of(self, layer: str) -> int:
        hooks = HookedLayers(self._data.network, layer)
        return hooks.read(self._data.examples.first(), lambda seen: seen.channels)[layer]

    def _check_units(self) -> None:
        """Images in other units are refused, unless both normalisations are known."""
        are_known = self._audit.normalisation and self._data.network.bundle.normalisation
        if self._audit.levels is None or are_known:
            return
        assert self._data.levels is not None
        old_level, old_spread = self._audit.levels
        level, spread = self._data.levels
        least, most = sorted([old_spread, spread])
        if most > _SPREAD_FACTOR * least or abs(level - old_level) > _MEANS_APART * most:
            raise ConceptLensError(
                f"The audit's images have values of {old_level:.2g} ± {old_spread:.2g}, and "
                f"these have {level:.2g} ± {spread:.2g}, so its edits would not fit them. "
                "Preprocess them alike, or give both models their normalisation in a ModelBundle."
            )
