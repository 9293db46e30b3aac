"""The kinds of array. An array is of the first in ``ARRAY_KINDS`` that takes it."""

from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.inputs.kinds.arrays.cloud import CloudMasker
from conceptlens.inputs.kinds.arrays.image import ImageMasker
from conceptlens.inputs.kinds.arrays.series import SeriesMasker

ARRAY_KINDS: tuple[type[ArrayMasker], ...] = (ImageMasker, CloudMasker, SeriesMasker, ArrayMasker)
