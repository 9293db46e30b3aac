"""An audit's concepts on another version of the model, whose classes or units may have changed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.result import Audit, Finding
from conceptlens.core.errors import ConceptLensError
from conceptlens.layers.hooks import HookedLayers

# Like images have standard deviations within this factor, and means within this many of them.
_SPREADS, _APART = 1.8, 1.2


class Reused:
    """Refuses an audit of a model that is unlike this one."""

    def __init__(self, data: Labelled, audit: Audit) -> None:
        if not isinstance(audit, Audit):
            raise ConceptLensError(
                f"audit is a {type(audit).__name__}. Give the result of audit, or load its file."
            )
        self._data, self._audit = data, audit
        self._check_architecture()
        self._scale, self._shift = self._units()

    def named(self, concepts: Any) -> list[Finding]:
        """The concepts with these names or numbers."""
        names = [concepts] if np.ndim(concepts) == 0 else list(concepts)
        if not names or names == [None]:
            raise ConceptLensError("No concept was named. Give one from the audit's table.")
        chosen = [*map(self._adapted, dict.fromkeys(map(self._audit._finding, names)))]
        for each in chosen:
            if each.target not in self._data.classes:
                raise ConceptLensError(
                    f"{each.concept} is a concept of {each.label!r}. Add inputs of that class."
                )
        return chosen

    def suspects(self, besides: Sequence[Finding]) -> list[Finding]:
        """The other concepts that flip inputs, of the classes that have inputs here."""
        names, known = {each.concept for each in besides}, []
        for each in self._audit._suspects:
            with suppress(ConceptLensError):  # This model has no such class.
                known.append(self._adapted(each))
        return [f for f in known if f.concept not in names and f.target in self._data.classes]

    def _adapted(self, found: Finding) -> Finding:
        def converted(hosts: Any) -> list[np.ndarray]:
            sides = found.edit(hosts * self._scale + self._shift)
            return [((side - self._shift) / self._scale).astype(hosts.dtype) for side in sides]

        edit: Any = found.edit if self._data.is_text else converted
        return replace(found, target=self._data.target_of(found.label, found.target), edit=edit)

    def _check_architecture(self) -> None:
        data, audit = self._data, self._audit
        (outputs, channels), fault = audit.architecture, ""
        if data.is_text != (audit.layer is None):
            fault = f"reads {'texts' if audit.layer is None else 'images'}"
        elif data.task.count != outputs:
            fault = f"has {outputs} outputs, and this model has {data.task.count}"
        elif audit.layer is not None and data.network.module is not None:
            try:
                hooks = HookedLayers(data.network, audit.layer)
                width = hooks.read(data.examples.first(), lambda seen: seen.channels)[audit.layer]
            except ConceptLensError as error:
                fault = f"has the layer {audit.layer!r}, which cannot be read here ({error})"
            else:
                if width != channels:
                    fault = f"has {channels} channels at {audit.layer!r}, and this one has {width}"
        if fault:
            raise ConceptLensError(
                f"The audit is of another architecture: {audit.model} {fault}. "
                "Audit this model, and use that result."
            )

    def _units(self) -> tuple[Any, Any]:
        """x · scale + shift takes this model's images to the units of the edits."""
        old, new = self._audit.normalisation, self._data.network.bundle.normalisation
        if self._audit.levels is None:
            return 1, 0
        if old and new:
            (old_mean, old_std), (mean, std) = (np.array(x)[..., None, None] for x in (old, new))
            return std / old_std, (mean - old_mean) / old_std
        (old_level, old_spread), (level, spread) = self._audit.levels, self._data.levels
        least, most = sorted([old_spread, spread])
        if most > _SPREADS * least or abs(level - old_level) > _APART * most:
            raise ConceptLensError(
                f"The audit's images have values of {old_level:.2g} ± {old_spread:.2g}, and "
                f"these have {level:.2g} ± {spread:.2g}, so its edits would not fit them. "
                "Preprocess them alike, or give both models their normalisation in a ModelBundle."
            )
        return 1, 0
