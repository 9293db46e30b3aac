"""Labels that are each a yes or no of their own."""

from dataclasses import dataclass

import torch

from conceptlens.network.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class Sigmoids(Task):
    """A label's logit is its log-odds, and the other labels play no part in it."""

    independent = True

    def predicts(self, values: torch.Tensor) -> torch.Tensor:
        return values > (0.5 if self.gives_probabilities else 0)

    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        own = values[:, target]
        if name == "output":
            return own
        if name == "probability":
            return own if self.gives_probabilities else own.sigmoid()
        if name == "log_probability":
            return own.log() if self.gives_probabilities else torch.nn.functional.logsigmoid(own)
        return own.logit() if self.gives_probabilities else own
