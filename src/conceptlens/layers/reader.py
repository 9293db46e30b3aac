"""The one reader of a set of examples at some layers: activations, pooled or not, and gradients.

Shapes: n examples in the set, m in a batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from conceptlens.core.batching import is_out_of_memory
from conceptlens.core.errors import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import LayerTensor, copy_on_cpu
from conceptlens.layers.gathering import PooledRows, UnpooledBatches, refuse_nan
from conceptlens.layers.head import Read
from conceptlens.layers.hooks import HookedLayers, no_gradient
from conceptlens.layers.pooling import Pooling
from conceptlens.layers.scoring import BatchScores, with_gradient_check
from conceptlens.network.batches import Batch, fingerprints, in_order
from conceptlens.network.outputs import ScoreFunction
from conceptlens.network.tasks import Score, Scorer, Target

_T = TypeVar("_T")


@dataclass(frozen=True)
class Activations:
    """A set of examples at each layer, in the set's order.

    Attributes:
        tensors: by layer. Pooled values are ``(n, width)``; others have the layer's own shape.
        fingerprints: for each example, a digest that only its copies share.
        outputs: ``(n, ...)``, what was asked for of the model's output, if anything.
    """

    tensors: dict[str, LayerTensor]
    fingerprints: list[int]
    outputs: torch.Tensor | None

    @property
    def rows(self) -> dict[str, torch.Tensor]:
        """A matrix ``(n, width)`` for each layer."""
        return {name: tensor.values.flatten(1) for name, tensor in self.tensors.items()}

    def folds(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Each example's fold. Copies share one, so that none tests what its original formed."""
        numbers = {digest: k for k, digest in enumerate(dict.fromkeys(self.fingerprints))}
        shuffled = random.permutation(len(numbers))
        return shuffled[[numbers[digest] for digest in self.fingerprints]] % count


@dataclass(frozen=True)
class Gradients:
    """The pooled gradients of a set's scores.

    Attributes:
        rows: a matrix ``(n, width)`` for each layer.
        scorer: the score that was differentiated.
        chosen: boolean ``(n,)``, the examples to which the model gives the target.
        zeros: how many rows are zero, at each layer.
        sample: some examples' activations, by layer and pooling, in no set order.
    """

    rows: dict[str, torch.Tensor]
    scorer: Scorer
    chosen: np.ndarray
    zeros: dict[str, int]
    sample: dict[tuple[str, str], torch.Tensor]


class LayerReader:
    """Reads any number of sets of examples at the same layers, and pools them all alike.

    Each example passes once, however many layers there are.

    Args:
        given: for layers whose directions are given, their width and pooling.
    """

    def __init__(
        self,
        hooks: HookedLayers,
        *,
        pooling: str = "auto",
        given: Mapping[str, tuple[int, str]] | None = None,
        progress: bool = True,
    ) -> None:
        self.hooks = hooks
        self._pooling = Pooling(hooks, pooling, given or {})
        self._progress = progress
        self._device = torch.device("cpu")

    @property
    def poolings(self) -> dict[str, str]:
        """What ``"auto"`` came to at each layer that has been pooled."""
        return self._pooling.settled

    def on_device(self, work: Callable[[], _T]) -> _T:
        """``work()``, with rows kept on the model's device; again without, if memory runs out."""
        device = self.hooks.network.device
        if device.type not in ("cpu", "mps"):  # MPS has no float64.
            self._device = device
            try:
                return work()
            except (RuntimeError, ConceptLensError) as error:
                if not is_out_of_memory(error.__cause__ or error):
                    raise
            finally:
                self._device = torch.device("cpu")
        return work()

    def activations(
        self,
        examples: Examples,
        *,
        pooled: bool = True,
        watch: Callable[[Batch], None] = lambda _: None,
        read: Read | None = None,
        score: ScoreFunction | None = None,
    ) -> Activations:
        """The examples' activations, which must be finite.

        Args:
            pooled: whether each batch is pooled as it passes. Otherwise all positions are kept,
                on the CPU, and short sequences end in zeros.
            watch: sees each batch before the model does.
            read: what to keep of the model's output. Without it, passes end at the deepest layer.
            score: a user's function that ``read`` calls, to be checked on a batch.
        """
        network = self.hooks.network
        gathered: PooledRows | UnpooledBatches
        if pooled:
            self._pooling.fit_longest_text(examples)
            gathered = PooledRows(examples, "activations", self._device)
        else:
            gathered = UnpooledBatches(examples)
        digests = []
        outputs = []

        def work(rows: np.ndarray, batch: Batch) -> None:
            digest = fingerprints(batch, network.device)
            watch(batch)
            found = {}

            def keep(tensor: LayerTensor) -> None:
                if pooled:
                    found[tensor.layer] = self._pooling.pooled(tensor, examples)
                else:
                    values = copy_on_cpu(tensor.values)
                    refuse_nan(values, "activations", tensor.layer, examples, rows)
                    found[tensor.layer] = replace(tensor, values=values)

            output = self.hooks.run(batch, keep, stop=read is None)
            if read is not None:
                outputs.append((rows, copy_on_cpu(read(output, len(rows)))))
            gathered.add(rows, found)
            digests.append((rows, digest))

        with network.running():
            examples.each_batch(work, progress=self._progress, score=score)
        return Activations(
            tensors=gathered.joined(),
            fingerprints=in_order(digests).tolist(),
            outputs=in_order(outputs) if outputs else None,
        )

    def reduced(
        self, examples: Examples, reduce: Callable[[LayerTensor], _T]
    ) -> list[tuple[np.ndarray, _T]]:
        """Pooling by the caller: each batch's rows, and ``reduce`` of it at the only layer."""
        found: list[tuple[np.ndarray, _T]] = []

        def work(rows: np.ndarray, batch: Batch) -> None:
            def keep(tensor: LayerTensor) -> None:
                refuse_nan(tensor.values, "activations", tensor.layer, examples, rows)
                found.append((rows, reduce(tensor)))

            self.hooks.run(batch, keep, stop=True)

        with self.hooks.network.running():
            examples.each_batch(work, progress=self._progress)
        return found

    def gradients(
        self, examples: Examples, *, target: Target | None, score: Score, sample: int = 0
    ) -> Gradients:
        """With no ``target``, the class that is predicted most often is differentiated.

        The same pass keeps the activations of up to ``sample`` examples, evenly spread.
        """
        network = self.hooks.network
        self._pooling.fit_longest_text(examples)
        if callable(score):
            score = with_gradient_check(score)
        known = None
        if network.outputs == "next_token" and isinstance(target, str):
            # A target of several tokens must be known before the first pass, which appends it.
            known = self.hooks.scorer(examples.first(), target=target, score=score)
        scores = BatchScores(network, len(examples), score, target, known)
        found = self._gradients(examples, scores, sample)
        # The first batch's vote usually stands, which saves a pass just to count votes.
        elected = found.scorer.elected(scores.predictions)
        if target is None and elected.target != found.scorer.target:
            scores = BatchScores(network, len(examples), score, target, elected)
            found = self._gradients(examples, scores, sample)
        for layer in self.hooks.layers:
            if found.zeros[layer.name] == len(examples):
                raise no_gradient(layer)
        self._pooling.follow_gradients()
        return found

    def _gradients(self, examples: Examples, scores: BatchScores, sample: int) -> Gradients:
        gathered = PooledRows(examples, "gradients", self._device)
        sampled: dict[tuple[str, str], list[torch.Tensor]] = defaultdict(list)
        stride = math.ceil(len(examples) / max(sample, 1))
        done = 0

        def work(rows: np.ndarray, batch: Batch) -> None:
            nonlocal done
            activations: dict[tuple[str, str], torch.Tensor] = {}

            def watch(tensor: LayerTensor) -> None:
                if sample:
                    activations.update(self._pooling.candidates(tensor, examples))

            slopes = self.hooks.gradients(batch, partial(scores.of_batch, rows), watch=watch)
            pooled = {
                name: self._pooling.pooled(tensor, examples, gradient=True)
                for name, tensor in slopes.items()
            }
            gathered.add(rows, pooled)
            in_sample = slice(-done % stride, len(rows), stride)
            for key, part in activations.items():
                sampled[key].append(part[in_sample].to(self._device, copy=True))
            done += len(rows)

        custom = scores.score if callable(scores.score) else None
        with self.hooks.network.running(gradients=True):
            examples.each_batch(work, progress=self._progress, score=custom)
        scorer = scores.finish()
        matrices = {name: tensor.values for name, tensor in gathered.joined().items()}
        return Gradients(
            rows=matrices,
            scorer=scorer,
            chosen=scores.chosen,
            zeros={name: _count_zero_rows(matrix) for name, matrix in matrices.items()},
            sample={key: torch.cat(parts) for key, parts in sampled.items()},
        )


def _count_zero_rows(matrix: torch.Tensor) -> int:
    # Comparing every value with zero would make a second matrix, and this one may be on disk.
    is_zero = (matrix.amax(dim=1) == 0) & (matrix.amin(dim=1) == 0)
    return int(is_zero.sum())
