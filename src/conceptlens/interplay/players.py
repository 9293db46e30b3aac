"""Human concepts as the players of a game: how do they combine in one prediction?"""

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from conceptlens.core.arrays import finite_numbers
from conceptlens.core.errors import ConceptLensError, check_choice, position
from conceptlens.core.notes import collecting, note_assumption, with_notes
from conceptlens.directions.checks import check_concepts, concept_layer, pooled_rows
from conceptlens.directions.concepts import Concepts
from conceptlens.inputs.decoding import as_array
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds import masker_of
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.inputs.kinds.arrays.image import Patches
from conceptlens.inputs.kinds.base import InnerPlayers, Masker, Masking
from conceptlens.inputs.sets import sources
from conceptlens.inputs.types import Example, Inputs, Tokenizer
from conceptlens.inputs.views import TableView
from conceptlens.interactions.single.explain import explain
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.layers.split import SplitModel
from conceptlens.network.batches import Batch, join
from conceptlens.network.network import Network
from conceptlens.network.outputs import Output
from conceptlens.network.tasks import Score, Target
from conceptlens.network.tokens import Prompt
from conceptlens.readers.bundle import Model

_ZERO_BY_DEFAULT = (
    "With no reference data, an absent concept's activation was set to zero, which need not mean "
    "absence in this layer. Give reference= inputs that lack the concepts, or baseline=."
)
# With fewer concepts, recording the steps after the layer costs more passes than it saves.
_LEAST_FOR_A_HEAD = 6
# Relative. It allows for another device or batch size, and is far below what training changes.
_SAME_ACTIVATIONS = 1e-3


@with_notes
def concept_interactions(
    model: Model,
    x: Example,
    *,
    concepts: Concepts,
    baseline: str | ArrayLike | Mapping[str, float] | None = None,
    reference: Inputs | None = None,
    target: Target | None = None,
    score: Score | None = None,
    method: str = "auto",
    max_concepts: int = 30,
    budget: int | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Explanation:
    """Explain one prediction by groups of human concepts, as in "striped AND four-legged".

    Masking a concept is an ablation: its concept activation is set to a baseline, and the rest of
    the model runs. With the layer's values a, directions cₖ, concept activations s = encode(a) and
    baseline b, keeping the concepts S gives a + Σ_{k∉S} (bₖ − sₖ)·cₖ. What lies outside the
    directions' span is kept, so with no concept masked the model is unchanged. The other options
    are those of ``explain``.

    Args:
        x: one image, vector or text, with no batch axis.
        concepts: linearly independent directions, over a layer's channels or over all of it.
        baseline: the concept activation of an absent concept: a number, one for each concept, a
            dictionary by name, or one for each position and concept. By default ``"mean"`` if
            there is a ``reference``, or else that in the concepts' ``reference_mean``, or else 0.
        reference: inputs whose mean concept activations are the baseline. Ideally they lack the
            concepts.

    Examples:
        The output is relu(striped + legs − 1), which is 1 only if both are present.

        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 1), nn.ReLU())
        >>> model[1].weight.data, model[1].bias.data = torch.ones(1, 2), -torch.ones(1)
        >>> concepts = cl.Concepts(np.eye(2), names=["striped", "legs"], layer="0")
        >>> e = cl.concept_interactions(model, torch.ones(2), concepts=concepts, baseline=0)
        >>> [(each.name, round(each.effect, 3)) for each in e.concepts]
        [('striped AND legs', 1.0)]
    """
    players = ConceptPlayers(concepts)
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    return explain(
        network.bundle,
        x,
        players=players,
        baseline=players._settled_baseline(network, baseline, reference, progress=progress),
        target=target,
        score=score,
        method=method,
        max_concepts=max_concepts,
        budget=budget,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )


@dataclass(frozen=True, eq=False)
class BaselineActivations:
    """``values`` is a number, ``(k,)`` or ``(*positions, k)``."""

    values: np.ndarray
    description: str

    def like(self, activations: torch.Tensor) -> torch.Tensor:
        """The values in the shape of one input's ``activations`` ``(1, *positions, k)``."""
        shape = tuple(activations.shape)
        if self.values.shape not in ((), shape[-1:], (1, shape[-1]), shape[1:], shape):
            by_position = f", or an array of shape {shape[1:]}" if len(shape) > 2 else ""
            raise ConceptLensError(
                f"The baseline has shape {self.values.shape}, but must be concept activations. "
                f"Give a number, or one for each of the {shape[-1]} concepts{by_position}. "
                "To compute them from inputs, give those inputs as reference=."
            )
        return activations.new_tensor(self.values).expand(shape)


def _read_baseline(
    network: Network, concepts: Concepts, baseline: Any, reference: Any, *, progress: bool
) -> BaselineActivations:
    """Read the user's ``baseline``, running the model on ``reference`` for a mean."""
    if baseline is None and reference is None and concepts.reference_mean is not None:
        levels = concepts.encode(concepts.reference_mean[None])[0]
        return BaselineActivations(
            levels, "the mean concept activations of tcav's examples without them"
        )
    if baseline is None and reference is None:
        note_assumption(_ZERO_BY_DEFAULT)
        return BaselineActivations(np.zeros(()), "a concept activation of 0")
    if baseline is not None and not isinstance(baseline, str):
        return _given(concepts, baseline)
    check_choice(
        "baseline for concepts", "mean" if baseline is None else baseline, ("mean", "zero")
    )
    if baseline == "zero":
        return _given(concepts, 0)
    if reference is None:
        raise ConceptLensError('baseline="mean" needs inputs to average. Give reference=.')
    examples = Examples(network, reference, name="the reference")
    concept_layer(examples, concepts)
    rows = pooled_rows(examples, concepts, progress=progress).numpy()
    mean = rows.mean(axis=0, keepdims=True, dtype=np.float64)
    return BaselineActivations(concepts.encode(mean)[0], "the reference's mean concept activations")


def _given(concepts: Concepts, baseline: Any) -> BaselineActivations:
    if isinstance(baseline, pd.Series) and not pd.api.types.is_integer_dtype(baseline.index):
        baseline = baseline.to_dict()
    if isinstance(baseline, Mapping):
        for name in baseline:
            position("concept", name, concepts.names)
        missing = [name for name in concepts.names if name not in baseline]
        if missing:
            raise ConceptLensError(
                f"The baseline lacks {missing[0]!r}. Give a concept activation for every concept."
            )
        baseline = [baseline[name] for name in concepts.names]
    values = finite_numbers("the baseline's concept activations", baseline)
    return BaselineActivations(
        values,
        "the given concept activations" if values.ndim else f"a concept activation of {values:g}",
    )


@dataclass(frozen=True, eq=False)
class ConceptPlayers(InnerPlayers):
    """Human concepts as ``players=`` of ``study``, ``explain_many`` or ``compare_baselines``.

    ``baseline`` and ``reference`` then mean what they do in ``concept_interactions``.

    Examples:
        >>> model = nn.Sequential(nn.Identity(), nn.Linear(2, 1), nn.ReLU())
        >>> model[1].weight.data, model[1].bias.data = torch.ones(1, 2), -torch.ones(1)
        >>> players = cl.ConceptPlayers(cl.Concepts(np.eye(2), names=["red", "round"], layer="0"))
        >>> results = cl.explain_many(model, torch.ones(2, 2), players=players, baseline=0)
        >>> [e.concepts[0].name for e in results]  # The output is relu(red + round − 1).
        ['red AND round', 'red AND round']
    """

    concepts: Concepts

    def __post_init__(self) -> None:
        check_concepts(self.concepts)

    def _settled_baseline(
        self, network: Network, baseline: Any, reference: Any, *, progress: bool = False
    ) -> BaselineActivations:
        if isinstance(baseline, BaselineActivations):
            return baseline
        return _read_baseline(network, self.concepts, baseline, reference, progress=progress)

    def _masker(self, network: Network, x: Any, *, baseline: Any, reference: Any) -> Masker:
        settled = self._settled_baseline(network, baseline, reference)
        # Only a study adds noise, and it settles the baseline beforehand.
        units = reference if settled is baseline else None
        return ConceptMasker(network, x, self.concepts, settled, units)


class ConceptMasker(Masker):
    """Leaves the input whole, and moves absent concepts to their baseline values in the layer."""

    def __init__(
        self,
        network: Network,
        x: Any,
        concepts: Concepts,
        baseline: BaselineActivations,
        units: Any,
    ) -> None:
        self._concepts, self._baseline = concepts, baseline
        self.players = tuple(concepts.names)
        self.inert = np.zeros(len(concepts), dtype=bool)
        self.baseline = f"{baseline.description} in the layer {concepts.layer!r}"
        self._x = one_example(network, x)[0]
        self.prompt = Prompt(self._x if isinstance(self._x, str) else "")
        self._activations: torch.Tensor | None = None
        self._layer: SplitModel | None = None
        activations = self._activations_in(self._layer_of(network))
        self._view = TableView(_shown(activations), _shown(baseline.like(activations)))
        digest = hashlib.sha256(f"{concepts.layer!r} {baseline.values.shape}".encode())
        digest.update(concepts.directions.tobytes() + baseline.values.tobytes())
        self.hidden_state = digest.digest()
        self._input: ArrayMasker | None = None
        if torch.is_tensor(self._x) and self._x.is_floating_point() and 0 < self._x.ndim <= 3:
            players = Patches(1) if self._x.ndim == 3 else None
            masking = Masking(players=players, baseline="zero", reference=units)
            with collecting({}):  # It only adds noise, so its players and baseline do not matter.
                self._input = cast(ArrayMasker, masker_of(self._x, network, masking))
            self.takes_noise = True
            self.deviation = self._input.deviation

    def __call__(self, coalitions: np.ndarray) -> Batch:
        return join([self._x] * len(coalitions))[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_layer": None}  # A copy, here or on a worker, reads it afresh.

    def outputs(
        self, network: Network, coalitions: np.ndarray, completed: Callable[[Batch], Batch]
    ) -> Callable[[slice], Output]:
        if network.outputs == "next_token":
            self._layer_of(network).hooks.completed = completed
        return lambda rows: self._output(network, coalitions[rows])

    def _output(self, network: Network, coalitions: np.ndarray) -> Output:
        layer = self._layer_of(network)
        activations, count = self._activations, len(self.players)
        assert activations is not None
        steps = (self._baseline.like(activations) - activations).reshape(1, -1, count)
        # The change is exactly 0 for the full coalition.
        gone = (steps * torch.from_numpy(~coalitions)[:, None]).to(layer.values)
        values = layer.values + self._concepts.decode(gone)
        return layer.output(values, np.zeros(len(values), dtype=int), lambda output, _: output)

    def view(self) -> TableView:
        return self._view

    def of_input(self) -> Masker:
        return self._input or self

    def moved_to(self, values: np.ndarray) -> Self:
        assert self._input is not None
        moved = copy.copy(self)
        moved._input = self._input.moved_to(values)
        moved._activations = None
        moved._x = torch.from_numpy(moved._input.kept)
        return moved

    def with_noise(self, size: float, rng: np.random.Generator) -> Self:
        assert self._input is not None
        return self.moved_to(self._input.with_noise(size, rng).kept)

    def _activations_in(self, layer: SplitModel) -> torch.Tensor:
        """``(1, *positions, k)``."""
        activations: torch.Tensor = self._concepts.encode(layer.values.double(), channel_axis=-1)
        return activations.reshape(1, *layer.positions, -1)

    def _layer_of(self, network: Network) -> SplitModel:
        if self._layer is None or self._layer.network is not network:
            one, concepts = one_example(network, self._x), self._concepts
            hooks = concept_layer(one, concepts)
            traces = len(concepts) >= _LEAST_FOR_A_HEAD and network.outputs != "next_token"
            layer = SplitModel(hooks, one, width=concepts.width, traces=traces, progress=False)
            activations = self._activations_in(layer)
            if self._activations is None:
                self._activations = activations
            elif (
                activations - self._activations
            ).norm() > _SAME_ACTIVATIONS * self._activations.norm():
                raise ConceptLensError(
                    f"The checkpoints differ up to the layer {self._concepts.layer!r}, so one set "
                    "of directions cannot mean the same concepts in them all. "
                    "Study each alone, with its own concepts."
                )
            self._layer = layer
        return self._layer


def one_example(network: Network, x: Any) -> Examples:
    """The set that holds one sample ``x``, in any of the forms that ``explain`` takes."""
    x = sources.one_example(network, x)
    if isinstance(x, list):
        x = as_array(x, network.bundle, "input")
    if isinstance(x, pd.Series):
        x = x.to_frame().T.infer_objects()
    if hasattr(x, "keys") and "input_ids" in x:
        source = {key: torch.atleast_2d(torch.as_tensor(row)) for key, row in x.items()}
    else:
        source = x if isinstance(x, pd.DataFrame) else [x]  # type: ignore[assignment]
    examples = Examples(network, source, name="the input", itemised=isinstance(source, list))
    if len(examples) != 1:
        raise ConceptLensError(f"The input contains {len(examples):,} samples. Give one.")
    return examples


def _shown(activations: torch.Tensor) -> tuple[str, ...]:
    means = activations.reshape(-1, activations.shape[-1]).mean(dim=0).tolist()
    prefix = "mean " if activations.ndim > 2 else ""
    return tuple(f"{prefix}{mean:.3g}" for mean in means)
