"""A set's images, checked and brought to one size before any long work."""

from dataclasses import replace

import numpy as np
import torch
from PIL.Image import Image

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.progress import track
from conceptlens.inputs.examples import Examples
from conceptlens.readers.images import picture_to_input


def at_one_size(examples: Examples, *, progress: bool) -> Examples:
    """Refuse all damaged files at once. Without ``preprocess``, mixed sizes become the median."""
    bundle = examples.network.bundle
    if not examples.holds_pictures:
        return examples
    if bundle.preprocess is not None and isinstance(examples.given(0), Image):
        return examples
    sizes = []
    faults = []
    with track("Checking the images", len(examples), enabled=progress) as advance:
        for row in range(len(examples)):
            try:
                # Decoded for the model, so that a set that keeps its images reads each only now.
                sizes.append(examples[row].shape[1:])
            except ConceptLensError as error:
                faults.append(str(error))
            advance(1)
    if faults:
        raise ConceptLensError(
            f"{len(faults):,} of {len(examples):,} files are unreadable. {' '.join(faults[:3])}"
        )
    if bundle.preprocess is not None or len(set(sizes)) == 1:
        return examples
    height, width = map(int, np.median(sizes, axis=0))
    note_assumption(f"The images differ in size, so all were resized to {width} × {height}.")

    def resized(picture: Image) -> torch.Tensor:
        return picture_to_input(bundle, picture.resize((width, height)))

    return examples.for_bundle(replace(bundle, preprocess=resized))
