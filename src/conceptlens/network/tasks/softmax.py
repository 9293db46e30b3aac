"""Classes that exclude each other."""

from dataclasses import dataclass

import torch

from conceptlens.network.outputs import Output
from conceptlens.network.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class Softmax(Task):
    """A lone output is the logit, or the probability, of class 1 against class 0."""

    @property
    def count(self) -> int:
        return max(self.width, 2)

    def matrix(self, output: Output, rows: int) -> torch.Tensor:
        values = self.read(output, rows)
        if values.shape[1] > 1:
            return values
        if self.gives_probabilities:
            return torch.cat([1 - values, values], dim=1)
        return torch.cat([-values, values], dim=1) / 2

    def score_name(self, asked: str) -> str:
        has_one_logit = self.width == 1 or len(self.labels) == 2
        return "log_odds" if has_one_logit and asked == "logit" else super().score_name(asked)

    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        if name == "output" and self.width == 1:
            return values[:, 1] * (1 if self.gives_probabilities else 2)
        if name == "output" or (name == "probability" and self.gives_probabilities):
            return values[:, target]
        logits = values.log() if self.gives_probabilities else values
        if name == "logit":
            return logits[:, target]
        if name == "log_odds":
            others = torch.cat([logits[:, :target], logits[:, target + 1 :]], dim=1)
            return logits[:, target] - others.logsumexp(dim=1)
        log_probability = logits.log_softmax(dim=1)[:, target]
        return log_probability.exp() if name == "probability" else log_probability

    def all_scores(self, values: torch.Tensor, name: str) -> torch.Tensor:
        """The classes share one sum, so the time grows with their number and not its square."""
        if name == "probability":
            return values if self.gives_probabilities else values.softmax(dim=1)
        if name != "log_odds":
            return super().all_scores(values, name)
        logits = values.log() if self.gives_probabilities else values
        total = logits.logsumexp(dim=1, keepdim=True)
        # Any class but the largest has at most half of the sum, so taking it off loses no digits.
        others = total + torch.log1p(-(logits - total).exp())
        largest = logits.argmax(dim=1, keepdim=True)
        without_largest = logits.scatter(1, largest, -torch.inf).logsumexp(dim=1, keepdim=True)
        return logits - others.scatter(1, largest, without_largest)
