"""Passing a batch to a model in the way that its signature asks for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from conceptlens.network.batches import Batch, is_pairs

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Caller:
    """Unpacks a tuple or a dictionary into arguments, unless the model takes it whole."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except (TypeError, ValueError):
            signature = None
        self._signature = signature
        self._parameters = {} if signature is None else dict(signature.parameters)

    def __call__(self, batch: Batch) -> Any:
        function = self.function
        if isinstance(batch, tuple):
            if self.accepts(*batch):
                return function(*batch)
            return function(list(zip(*batch, strict=True)) if is_pairs(batch) else batch)
        if not isinstance(batch, Mapping):
            return function(batch)
        if self.accepts(**batch):
            return function(**batch)
        named = {key: value for key, value in batch.items() if key in self._parameters}
        if "input_ids" in batch and named and self.accepts(**named):
            return function(**named)  # Tokenizers return keys that not every model takes.
        return function(batch)

    @property
    def required_arguments(self) -> int:
        """How many positional arguments the model needs; it tells ``(x, y)`` from ``(a, b)``."""
        parameters = self._parameters.values()
        return max(1, sum(p.kind in _POSITIONAL and p.default is p.empty for p in parameters))

    def accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether the model's signature has room for these arguments."""
        try:
            if self._signature is not None:
                self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True
