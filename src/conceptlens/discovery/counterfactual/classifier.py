"""The frozen classifier as one differentiable number an input, and its inputs as one tensor."""

import numpy as np
import torch
from torch import Tensor

from conceptlens.core.batching import in_batches, is_out_of_memory
from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.network.batches import Batch
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output, output_matrix
from conceptlens.network.tasks import Target, classifier_task
from conceptlens.readers.inspection import takes_ids

_MOST_VALUES = 3 * 128 * 128
_PROBED = 64
_SUREST = 1e-12


def read_inputs(examples: Examples, *, progress: bool) -> Tensor:
    """All the examples in float32 on the CPU, refusing what the generator cannot make."""
    parts: list[Tensor] = []

    def keep(rows: np.ndarray, batch: Batch) -> None:
        if not isinstance(batch, Tensor) or batch.ndim < 2 or takes_ids(examples.network.module):
            raise ConceptLensError(
                "DISSECT edits pictures and vectors of numbers for a PyTorch model, not text, "
                "categories or several arguments. For text, use discover."
            )
        if not batch.is_floating_point():
            raise ConceptLensError("The inputs are integers, which have no gradient. Give floats.")
        if batch[0].numel() > _MOST_VALUES:
            raise ConceptLensError(
                f"An input has the shape {tuple(batch.shape[1:])}, and DISSECT's generator makes "
                f"at most {_MOST_VALUES:,} values (128 × 128 in colour). Use discover, or give "
                "smaller pictures and a model that enlarges them."
            )
        if parts and batch.shape[1:] != parts[0].shape[1:]:
            raise ConceptLensError("The inputs differ in size. Resize them to one.")
        if not batch.isfinite().all():
            row = rows[int(batch.flatten(1).isfinite().all(1).int().argmin())]
            raise ConceptLensError(f"There is an infinity in {examples.describe(row)}. Remove it.")
        parts.append(batch.detach().float().cpu())

    examples.each_batch(keep, progress=progress)
    return torch.cat(parts)


class Classifier:
    """The log-odds of one class. A model with one output has the classes 0 and 1."""

    def __init__(self, network: Network, data: Tensor, target: Target | None) -> None:
        self.network, self.batch_size = network, network.batch_size(data[:1])

        def read(rows: slice) -> Tensor:
            return output_matrix(network(data[rows]), rows.stop - rows.start).cpu()

        with network.running():
            outputs = torch.cat(list(in_batches(len(data), self.batch_size, read)))
        task = classifier_task(network, outputs)
        if target is None and task.count > 2:
            raise ConceptLensError(
                f"The model has {task.count:,} classes. Give target=, the one to lead inputs into."
            )
        score = "probability" if task.gives_probabilities else "log_odds"
        self.scorer = task.scorer(
            outputs, len(data), target=1 if target is None else target, score=score
        )
        self.log_odds = self._log_odds(outputs, len(data))
        self._check_gradient(data[: min(_PROBED, self.batch_size)])

    def __call__(self, x: Tensor) -> Tensor:
        """``(m,)`` on the CPU, with gradients. Call it inside ``network.running``."""
        return torch.cat(
            [self._log_odds(self.network(b), len(b)) for b in x.split(self.batch_size)]
        )

    def _log_odds(self, output: Output, rows: int) -> Tensor:
        scores = self.scorer(output, rows)
        return (scores.logit(_SUREST) if self.scorer.task.gives_probabilities else scores).float()

    def score(self, x: Tensor) -> Tensor:
        """``(m,)``, without gradients."""
        with self.network.running():
            return torch.cat(list(in_batches(len(x), self.batch_size, lambda rows: self(x[rows]))))

    def gradient(self, x: Tensor) -> Tensor:
        """The gradient of each input's log-odds."""

        def work(rows: slice) -> Tensor:
            batch = x[rows].clone().requires_grad_()
            return torch.autograd.grad(self(batch).sum(), batch)[0]

        with self.network.running(gradients=True):
            return torch.cat(list(in_batches(len(x), self.batch_size, work)))

    def _check_gradient(self, probed: Tensor) -> None:
        try:
            gradient = self.gradient(probed)
        except (RuntimeError, ConceptLensError) as error:
            if is_out_of_memory(error):
                raise
            raise ConceptLensError(
                "DISSECT trains on the model's gradient, and none reaches the input. Give a "
                "PyTorch model that does not detach its input or call NumPy."
            ) from error
        if not gradient.any():
            raise ConceptLensError(
                "The model's gradient is zero on the first inputs, so DISSECT has nothing to "
                "follow. Give a model that returns logits and does not round its input."
            )
