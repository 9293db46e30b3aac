"""What users may give as examples, players and baselines."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Protocol, TypeAlias

import pandas as pd
from numpy.typing import ArrayLike
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import Dataset

from conceptlens.inputs.kinds.base import InnerPlayers
from conceptlens.inputs.kinds.spans import Spans
from conceptlens.inputs.masking.baselines import Tau
from conceptlens.inputs.masking.players import Players
from conceptlens.inputs.masking.words import Division


class Tokenizer(Protocol):
    """A Hugging Face tokenizer."""

    def __call__(self, *texts: Any, **options: Any) -> Mapping[str, Any]: ...


_Part: TypeAlias = Tensor | ArrayLike | str | PathLike[str] | Image | pd.Series | pd.DataFrame
# One example with no batch axis. A tuple is a pair of texts, or the model's arguments; a
# list of dictionaries is a chat.
Example: TypeAlias = _Part | tuple[_Part, ...] | Mapping[str, _Part] | list[dict[str, str]]
# Examples along axis 0, one by one or in batches, or the file or folder that holds them.
Inputs: TypeAlias = Example | Iterable[Example] | Dataset[Example]

# A kind's name, names, groups of columns, or masks.
_Named: TypeAlias = str | ArrayLike | Tensor | Mapping[str, ArrayLike | Tensor]
_Players: TypeAlias = Players | Division | Spans | InnerPlayers | _Named
_Baseline: TypeAlias = Tau | float | Example
# For several arguments, each may have its own.
PlayersLike: TypeAlias = _Players | tuple[_Players | None, ...] | Mapping[str, _Players | None]
BaselineLike: TypeAlias = _Baseline | tuple[_Baseline | None, ...] | Mapping[str, _Baseline | None]
