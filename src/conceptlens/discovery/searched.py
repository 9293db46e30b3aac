"""The inputs at one layer, read once for finding concepts and for judging them."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, cast

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset
from torch.utils.flop_counter import FlopCounterMode

from conceptlens.core.seeding import generator
from conceptlens.directions.sets import beside
from conceptlens.inputs.examples import Examples
from conceptlens.layers.axes import LayerTensor, only_end
from conceptlens.layers.calls import Call, default_layers, trace
from conceptlens.layers.hooks import HookedLayers, no_gradient
from conceptlens.layers.reader import LayerReader
from conceptlens.layers.split import SplitModel
from conceptlens.network.batches import in_order, leaves
from conceptlens.network.tasks import Score, Target, task_of

# These four are budgets of time and memory, chosen for a laptop's processor.
_CHEAP_OPERATIONS = 5e7  # A head with fewer, for one input, can be run many thousands of times.
_MOST_INPUTS = 1000
_MOST_VALUES = 2**27  # Of the layer, over all inputs: 0.5 GB.
_PROBED = 16  # Inputs whose gradients show which tokens the head reads.
_LEAST_READ = 64  # However large the layer, since half of them must form the concepts.
_FEWEST_KEPT = 4  # A budget never cuts a set below half of the smallest that discover takes.


class SearchedLayer(SplitModel):
    """What a method may use. Index it by the rows that the method is given.

    Args:
        score: by default the log-odds, in which evidence for all classes alike cancels out.

    Attributes:
        places: where its examples stand among those given, of which it may take a sample.
        pooling: also ``"first"`` or ``"last"``, if the model reads only that token.
        is_real: then true for that token alone.
        kind: ``"pictures"``, ``"text"`` or ``"other"``. Pairs of texts are not cut into phrases.
        cache: for work that a method shares between its runs.
    """

    def __init__(
        self,
        hooks: HookedLayers,
        examples: Examples,
        *,
        width: int | None,
        score: Score | None,
        target: Target | None,
        seed: int,
        progress: bool,
    ) -> None:
        sizes: list[int] = []
        with hooks.network.running():
            output = hooks.run(examples.first(), lambda seen: sizes.append(seen.values.numel()))
        if score is None:
            task = task_of(hooks.network, output, 1)
            score = "probability" if task.gives_probabilities and task.count > 1 else "log_odds"
        self.seed = seed
        self.kind = _kind(examples)
        self.cache: dict[Hashable, Any] = {}
        self._limit = int(np.clip(_MOST_VALUES // sizes[-1], _LEAST_READ, _MOST_INPUTS))
        sample, self.places = self.sample(examples)
        super().__init__(hooks, sample, width=width, score=score, target=target, progress=progress)
        self._find_what_is_read()

    @cached_property
    def has_cheap_head(self) -> bool:
        """Operations are counted rather than timed, so that a seed always gives one result."""
        head, counter = self.head, FlopCounterMode(display=False)
        # Without gradients, linear layers take a fast kernel that the counter does not know.
        with self.network.running(gradients=True), counter:
            head(self.activation.values[:1], [0], lambda *_: None)
        return counter.get_total_flops() < _CHEAP_OPERATIONS

    def sample(self, examples: Examples) -> tuple[Examples, np.ndarray]:
        """As many of the examples as time and memory allow, and their places."""
        rows = np.sort(generator(self.seed, "sample").permutation(len(examples))[: self._limit])
        if len(rows) == len(examples):
            return examples, rows
        some = Subset(cast(Dataset, examples), rows.tolist())
        return beside(examples, some, f"a sample of {examples.name}", self.seed), rows

    def vectors(self, pieces: list[Any], *, name: str, progress: bool = False) -> Tensor:
        """``(m, d)``: each crop or phrase, run as far as the layer and pooled."""

        def pooled(seen: LayerTensor) -> Tensor:
            return seen.padded(self.values.shape[2]).rows(self.pooling).cpu().float()

        examples = Examples(self.network, pieces, name=name)
        return in_order(LayerReader(self.hooks, progress=progress).reduced(examples, pooled))

    def _find_what_is_read(self) -> None:
        """After a transformer's last block, the head often reads one token alone."""
        rows = generator(self.seed, "probed").permutation(len(self.values))[:_PROBED]
        _, slopes = self.each_batch(self.gradients, rows=rows)
        if not slopes.any():
            raise no_gradient(self.hooks.layers[0])
        gradient = LayerTensor(
            self.name, slopes, -1, self.is_real[rows], self.activation.is_sequence
        )
        end = only_end(gradient.ends_that_hold())
        if end is not None:
            self.pooling = end
            self.is_real = self.activation.read_by(self.pooling)


def within_budget(rows: np.ndarray, budget: int, each: int) -> np.ndarray:
    """As many of the first ``rows`` as the ``budget`` allows, if one costs ``each``."""
    return rows[: max(_FEWEST_KEPT, budget // each)]


def default_layer(examples: Examples) -> str:
    """The last hidden stage; for images, the last that still has a map."""
    network, one = examples.network, examples.first()
    tree = trace(network, one)
    stages = default_layers(network, one, tree)
    calls = [call for _, call in tree.walk()]
    if _kind(examples) != "pictures":
        return stages[-1]

    def has_positions(call: Call, axes: tuple[int, ...]) -> bool:
        shape = call.shapes[0] if call.shapes else ()
        return len(shape) in axes and sum(size > 1 for size in shape[1:]) > 1

    found = [call for call in calls if call.name in stages and has_positions(call, (3, 4))]
    found = found or [call for call in calls if has_positions(call, (4,))]
    return found[-1].name if found else stages[-1]


def _kind(examples: Examples) -> str:
    """The pieces that a set can be cut into. A strip one pixel high has no crops."""
    if examples.kind in ("image", "image first"):
        return "pictures" if min(leaves(examples[0])[0].shape[1:]) > 1 else "other"
    return "text" if examples.kind in ("text", "tokens") else "other"
