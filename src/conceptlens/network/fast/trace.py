"""A module's forward pass as a list of ATen operations.

It follows a real pass, so control flow on shapes, hooks and computed weights are all seen. Control
flow that depends on values cannot be recorded, and then the model cannot be shared.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.nn.utils import fuse_conv_bn_weights
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from conceptlens.network.fast import kernels

# Two batch sizes show which integers follow the batch. Neither is 1, which would broadcast.
_TRACED_BATCH = 3
_OTHER_BATCH = 2
_WITHOUT_EFFECT = {"dropout", "feature_dropout", "alpha_dropout", "contiguous", "detach", "alias"}
_WITHOUT_BATCH_SIZE = ("conv2d", "pool2d", "batch_norm", "mean", "permute")


class Untraceable(Exception):
    """The model does something that a recording would not repeat faithfully."""


@dataclass(frozen=True)
class Value:
    """The input or a step's result. ``shape`` is one example's, where it is a batch of tensors."""

    name: str
    shape: tuple[int, ...] | None


@dataclass(frozen=True)
class BatchSize:
    """An integer argument that grows with the batch."""

    slope: int
    offset: int


@dataclass(frozen=True, eq=False)
class Step:
    """``result = function(*arguments)``; they hold values, constants and batch sizes."""

    result: Value
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keeps_dtype: bool = True

    @property
    def name(self) -> str:
        """The operation, without its overload or the underscore of an in-place form."""
        return str(self.function.__name__).split(".")[0].removesuffix("_")

    @cached_property
    def leaves(self) -> list[Any]:
        """The arguments, flattened."""
        return _leaves((self.args, self.kwargs))

    @cached_property
    def inputs(self) -> list[Value]:
        return values_in(self.leaves)

    @property
    def options(self) -> dict[str, Any]:
        """Every argument by its name, defaults included."""
        declared = self.function._schema.arguments
        given = dict(zip((argument.name for argument in declared), self.args, strict=False))
        return (
            {argument.name: argument.default_value for argument in declared} | given | self.kwargs
        )

    @property
    def mutates(self) -> bool:
        return hasattr(self.function, "_schema") and bool(self.function._schema.is_mutable)

    def __call__(self, known: Mapping[Value, Any], rows: int) -> Any:
        args, kwargs = resolve((self.args, self.kwargs), known, rows)
        # A view that was valid as traced may not be in channels-last order.
        substitutes: dict[str, Any] = {"linear": kernels.linear, "view": torch.reshape}
        is_default = self.function.__name__.endswith(".default")
        function = substitutes.get(self.name, self.function) if is_default else self.function
        return function(*args, **kwargs)


@dataclass(frozen=True)
class Trace:
    """The steps from ``input`` to the leaves of the model's output, which has ``structure``."""

    input: Value
    steps: list[Step]
    outputs: tuple[Any, ...]
    structure: pytree.TreeSpec

    def uses(self) -> Counter[Value]:
        """How many times each value is read."""
        return Counter(values_in([[step.inputs for step in self.steps], self.outputs]))

    def output(self, known: Mapping[Value, Any], rows: int) -> Any:
        """The model's own form of output."""
        return pytree.tree_unflatten(resolve(self.outputs, known, rows), self.structure)


def trace(module: Callable[[torch.Tensor], Any], image: torch.Tensor) -> Trace:
    """Record ``module`` on batches of ``image``, and fold batch norm into its convolutions."""
    traced = _record(module, image, _TRACED_BATCH)
    if any(_may_hold_batch_size(step) for step in traced.steps):
        other = _record(module, image, _OTHER_BATCH)
        if [step.function for step in traced.steps] != [step.function for step in other.steps]:
            raise Untraceable("its operations depend on the batch size")
        traced = replace(traced, steps=list(map(_with_batch_size, traced.steps, other.steps)))
    _check_mutations(traced)
    return _fold_batch_norm(_without_constant_steps(traced))


def values_in(arguments: Any) -> list[Value]:
    """The values among nested arguments."""
    return [leaf for leaf in _leaves(arguments) if isinstance(leaf, Value)]


def resolve(arguments: Any, known: Mapping[Value, Any], rows: int) -> Any:
    """Nested arguments with their values and batch sizes filled in."""

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, BatchSize):
            return leaf.slope * rows + leaf.offset
        return known[leaf] if isinstance(leaf, Value) else leaf

    return fx.node.map_aggregate(arguments, fill)


def _leaves(arguments: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return found


class _Recorder(TorchDispatchMode):
    """Keeps a step for each operation. A tensor that no step gave is a constant."""

    def __init__(self, batch: torch.Tensor) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._batch = batch
        # Each tensor is held, so that its id is not used again.
        self._meanings: dict[int, tuple[torch.Tensor, Any]] = {}
        self._meanings[id(batch)] = batch, Value("input", tuple(batch.shape[1:]))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and importing the compiler takes a second.

    def meaning(self, leaf: Any) -> Any:
        return self._meanings.get(id(leaf), (leaf, leaf))[1]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        given, options = fx.node.map_aggregate((args, kwargs or {}), self.meaning)
        result = func(*args, **(kwargs or {}))
        self._add(result, func, tuple(given), dict(options))
        return result

    def _add(self, result: Any, function: Any, args: tuple[Any, ...], kwargs: Any) -> None:
        is_batch = torch.is_tensor(result) and result.shape[:1] == self._batch.shape[:1]
        value = Value(str(len(self.steps)), tuple(result.shape[1:]) if is_batch else None)
        keeps_dtype = getattr(result, "dtype", None) == self._batch.dtype
        step = Step(value, function, args, kwargs, keeps_dtype)
        _check_repeatable(step)
        if step.name not in _WITHOUT_EFFECT:
            self.steps.append(step)
        if torch.is_tensor(result):
            self._meanings[id(result)] = result, args[0] if step.name in _WITHOUT_EFFECT else value
        elif isinstance(result, tuple | list):
            for place, part in enumerate(result):
                self._add(part, operator.getitem, (value, place), {})


def _record(module: Callable[[torch.Tensor], Any], image: torch.Tensor, rows: int) -> Trace:
    batch = image.repeat(rows, *[1] * image.ndim)
    recorder = _Recorder(batch)
    first = recorder.meaning(batch)
    # Below autograd, an operation such as conv2d arrives whole, and not in its parts.
    with torch._C._AutoDispatchBelowAutograd(), recorder:
        leaves, structure = pytree.tree_flatten(module(batch))
    return Trace(first, recorder.steps, tuple(map(recorder.meaning, leaves)), structure)


def _check_repeatable(step: Step) -> None:
    if step.function is operator.getitem:
        return
    if not isinstance(step.function, torch._ops.OpOverload):
        raise Untraceable(f"it calls {step.name}")
    # resolve_conj is how a tensor leaves for NumPy, where the recording cannot follow.
    if step.name in ("item", "is_nonzero", "_local_scalar_dense", "resolve_conj", "equal"):
        raise Untraceable("it takes values out of its tensors")
    if step.options.get("train") or step.options.get("training"):
        raise Untraceable(f"it runs {step.name} as in training")


def _may_hold_batch_size(step: Step) -> bool:
    return not step.name.endswith(_WITHOUT_BATCH_SIZE) and any(
        type(leaf) is int and leaf >= _TRACED_BATCH for leaf in step.leaves
    )


def _with_batch_size(step: Step, other: Step) -> Step:
    others = iter(other.leaves)

    def compare(leaf: Any) -> Any:
        twin = next(others)
        if not isinstance(leaf, int | float) or leaf == twin:
            return leaf
        if not isinstance(leaf, int):
            raise Untraceable("its numbers depend on the batch size")
        slope = (leaf - twin) // (_TRACED_BATCH - _OTHER_BATCH)
        return BatchSize(slope, leaf - slope * _TRACED_BATCH)

    args, kwargs = fx.node.map_aggregate((step.args, step.kwargs), compare)
    return replace(step, args=tuple(args), kwargs=dict(kwargs))


def _check_mutations(traced: Trace) -> None:
    """An in-place step must be visible only through its own result."""
    storage = {traced.input: traced.input}
    remaining = traced.uses()
    for step in traced.steps:
        remaining.subtract(step.inputs)
        first = step.args[0] if step.args else None
        schema = getattr(step.function, "_schema", None)
        aliases = schema is None or any(result.alias_info for result in schema.returns)
        owner = storage[first] if aliases and isinstance(first, Value) else step.result
        if step.mutates and (
            "out" in step.kwargs
            or not isinstance(first, Value)
            or any(remaining[value] for value in storage if storage[value] == owner)
        ):
            raise Untraceable(f"it changes a tensor in place ({step.name}) that is read elsewhere")
        storage[step.result] = owner


def _without_constant_steps(traced: Trace) -> Trace:
    """Compute once what depends on the weights alone, such as a standardised kernel."""
    constants: dict[Value, Any] = {}
    steps = []

    def filled(arguments: Any) -> Any:
        return fx.node.map_aggregate(
            arguments, lambda leaf: constants.get(leaf, leaf) if isinstance(leaf, Value) else leaf
        )

    for step in traced.steps:
        step = replace(step, args=tuple(filled(step.args)), kwargs=dict(filled(step.kwargs)))
        if step.mutates and not isinstance(step.args[0], Value):
            # Every batch would change the one constant again, so each gets a copy.
            copy = Value(f"{step.result.name} copy", step.result.shape)
            steps.append(Step(copy, torch.ops.aten.clone.default, step.args[:1], {}))
            steps.append(replace(step, args=(copy, *step.args[1:])))
        elif any(isinstance(leaf, Value | BatchSize) for leaf in step.leaves):
            steps.append(step)
        else:
            constants[step.result] = step({}, 0)
    return replace(traced, steps=steps, outputs=tuple(filled(traced.outputs)))


def _fold_batch_norm(traced: Trace) -> Trace:
    uses = traced.uses()
    steps = {step.result: step for step in traced.steps}
    for step in traced.steps:
        conv = steps.get(step.inputs[0]) if len(step.inputs) == 1 else None
        if step.name != "batch_norm" or conv is None or conv.name != "conv2d":
            continue
        if conv.inputs == [conv.args[0]] and uses[step.inputs[0]] == 1:
            norm = step.options
            folded = fuse_conv_bn_weights(
                conv.options["weight"],
                conv.options["bias"],
                *(norm[key] for key in ("running_mean", "running_var", "eps", "weight", "bias")),
            )
            args = (conv.args[0], *folded, *conv.args[3:])
            steps[step.inputs[0]] = replace(conv, result=step.result, args=args)
            del steps[step.result]
    return replace(traced, steps=list(steps.values()))
