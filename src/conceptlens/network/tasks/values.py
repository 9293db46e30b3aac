"""Outputs that are no probabilities and give none: regressed quantities, and margins."""

from dataclasses import dataclass, replace

import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.network.outputs import Output
from conceptlens.network.tasks.base import Scorer, Task
from conceptlens.network.tasks.classes import Target
from conceptlens.network.tokens import NO_PROMPT, Prompt
from conceptlens.readers.two_towers import towers_of

_HOW = (
    "If it is the logit or the probability of class 1, set ModelBundle(outputs=) or --outputs to "
    "logits or probabilities."
)


@dataclass(frozen=True, kw_only=True)
class Values(Task):
    """Quantities, each explained as it is. So is a lone output whose meaning is unknown."""

    has_classes = False
    has_probabilities = False

    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        return values[:, target]

    def score_name(self, asked: str) -> str:
        if asked.endswith("probability") and not self.gives_probabilities:
            how = f" {_HOW}" if self.is_inferred else ""
            note_assumption(
                f"The model is not known to give probabilities, so its output is used as is.{how}"
            )
        return "output"

    def scorer(
        self,
        output: Output,
        rows: int,
        *,
        target: Target | None,
        score: str,
        prompt: Prompt = NO_PROMPT,
    ) -> Scorer:
        if self.width > 1:
            scorer = super().scorer(output, rows, target=target, score=score)
            if target is None:
                note_assumption(
                    f"No target was given, so the largest of the {self.width} outputs is explained."
                )
            return scorer
        if target not in (None, 0, "0", *(self.names or ())):
            raise ConceptLensError(
                f"The model has one output, so there is no class {target!r}. Leave the target out: "
                f"that output is explained as it is. {_HOW}"
            )
        return Scorer(replace(self, gives_probabilities=False), self.score_name(score))


@dataclass(frozen=True, kw_only=True)
class Similarity(Values):
    """What a model with two towers gives a pair: its similarity, or an image-text logit."""

    def score_name(self, asked: str) -> str:
        towers = towers_of(self.bundle)
        assert towers is not None
        if asked.endswith("probability"):
            note_assumption(
                f"The model gives no probability for one pair, so its {towers.score} is used."
            )
        return towers.score


@dataclass(frozen=True, kw_only=True)
class Margins(Task):
    """A classifier's ``decision_function``. Of two classes, one's margin is minus the other's."""

    has_probabilities = False

    @property
    def count(self) -> int:
        return max(self.width, 2)

    def matrix(self, output: Output, rows: int) -> torch.Tensor:
        values = self.read(output, rows)
        if len(self.labels) != 2 and self.width > 1:
            return values
        margin = values if self.width == 1 else values.diff(dim=1)
        return torch.cat([-margin, margin], dim=1)

    def scores(self, values: torch.Tensor, name: str, target: int) -> torch.Tensor:
        return values[:, target]

    def score_name(self, asked: str) -> str:
        if asked.endswith("probability"):
            note_assumption(
                "The model gives no probabilities, so its margin is used. For probabilities, wrap "
                "it in CalibratedClassifierCV."
            )
        return "margin"
