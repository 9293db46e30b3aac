"""What users may give as examples, players and baselines."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Protocol

import pandas as pd
from numpy.typing import ArrayLike
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset

from conceptlens.inputs.baselines import Tau


class Tokenizer(Protocol):
    """A Hugging Face tokenizer."""

    def __call__(self, *texts: Any, **options: Any) -> Mapping[str, Any]: ...


class Division(Protocol):
    """A way to divide an example, such as ``Patches``, ``Words`` or ``ConceptPlayers``."""

    __dataclass_fields__: Any


_Part = Tensor | ArrayLike | str | PathLike[str] | Image | pd.Series | pd.DataFrame
# One example with no batch axis. A tuple is a pair of texts, or the model's arguments.
Example = _Part | tuple[_Part, ...] | Mapping[str, _Part]
# Examples along axis 0, one by one or in batches, or the file or folder that holds them.
Inputs = Example | Iterable[Example] | Dataset[Example]

_Players = Division | str | Sequence[str] | Mapping[str, ArrayLike] | ArrayLike | Tensor
_Baseline = Tau | float | Example
# For several arguments, each may have its own.
PlayersLike = _Players | tuple[_Players | None, ...] | Mapping[str, _Players | None]
BaselineLike = _Baseline | tuple[_Baseline | None, ...] | Mapping[str, _Baseline | None]
