"""The user's unmodified model: devices, precision, modes and calls."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.overrides import TorchFunctionMode

from conceptlens.core.batching import is_out_of_memory
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.network.asking import Asker, class_probabilities
from conceptlens.network.batches import (
    Batch,
    is_pairs,
    is_text,
    is_tokenized,
    leaves,
    length,
    map_leaves,
)
from conceptlens.network.devices import batch_values
from conceptlens.network.estimators import EstimatorCall
from conceptlens.network.fast.kernels import FastLinear, gains_from_fast_linear, reuse_freed_memory
from conceptlens.network.modes import (
    differentiable,
    evaluating,
    exact_cuda,
    finding_training_modules,
)
from conceptlens.network.outputs import EndingWatch
from conceptlens.network.signature import Caller
from conceptlens.network.tokens import by_length, tokenize, with_decoder_tokens
from conceptlens.readers.categories import text_columns
from conceptlens.readers.chats import are_chats
from conceptlens.readers.frames import as_given
from conceptlens.readers.heads import has_decoder, head_of
from conceptlens.readers.inspection import (
    comes_from,
    estimator_of,
    input_channels,
    takes_ids,
    unwrapped,
)
from conceptlens.readers.models import as_bundle
from conceptlens.readers.processors import image_arguments, takes_patches
from conceptlens.readers.replies import are_replies
from conceptlens.readers.served import CALLS_AT_ONCE, Served
from conceptlens.readers.two_towers import towers_of

# Rough figures that only size a batch, which is halved if memory runs out.
_VALUES_FOR_A_TOKEN = 1024  # About the width of a transformer.
_CHARACTERS_IN_A_TOKEN = 4  # The usual rule of thumb for English.
_ADDED_TOKENS = 2  # One at each end of a text.
_LARGEST_BATCH = 4096  # By judgement, the cost of the call itself no longer counts here.
_ROUNDS_OF_CALLS = 2  # In a batch for a service. Progress is shown only between batches.


class ModelFailure(ConceptLensError):
    """The model itself raised an error."""


class Network:
    """Runs a PyTorch module, a scikit-learn estimator or a callable on batches.

    Attributes:
        module: the model if it is a module, less any wrapper that changes nothing.
        ending: the sigmoid or softmax that gave the first output, if one did.
        hides_ending: whether the first output was made where a sigmoid could not be seen.
        towers: how to call it on a pair, if it embeds the two sides apart.
        is_served: whether it is behind a server.
        asker: how to call it, if it is served or is given chats.
        is_random: whether one input has been seen to give two scores.
        plans: what has been recorded or checked of the model, kept for as long as this object.
    """

    def __init__(self, model: Any, *, tokenizer: Any = None, batch_size: int | None = None) -> None:
        self.bundle = as_bundle(model, tokenizer=tokenizer)
        model = unwrapped(self.bundle.model)
        owner = getattr(model, "__self__", model)  # A bound method, such as model.forward.
        self.module: torch.nn.Module | None = owner if isinstance(owner, torch.nn.Module) else None
        is_estimator = estimator_of(model) is not None
        self.estimator = EstimatorCall(model, self.bundle.outputs) if is_estimator else None
        if self.estimator is None and not callable(model):
            raise ConceptLensError(
                f"A {type(model).__name__} is not a model. "
                "Give a PyTorch module, a scikit-learn estimator or a function of a batch."
            )
        self.caller = Caller(self.estimator or model)
        self.given_batch_size = (
            None if batch_size is None else check_count("batch_size", batch_size)
        )
        self.device, self.dtype = _placement(self.module)
        self.ending: str | None = None
        self.hides_ending = False
        self.is_random = False
        self._wrapped: list[torch.nn.Module] | None = None
        self.plans: dict[Hashable, Any] = {}
        self.towers = towers_of(self.bundle)
        self.is_served = isinstance(model, Served)
        self.asker = Asker(model, self.bundle.class_names)
        self._takes_patches = takes_patches(model)
        self._head = head_of(model)
        self._has_decoder = has_decoder(model)
        self._fast_linear = self.module is not None and gains_from_fast_linear(self.module)
        self.takes_pixels = input_channels(self.module) is not None
        self._channels_last = self.device.type == "cpu" and self.takes_pixels
        self._integers_as_floats = False
        self._interception: AbstractContextManager[object] = nullcontext()

    @property
    def outputs(self) -> str | None:
        """What the model says that its outputs are, as a key of ``TASKS``."""
        if self._head == "next_token":
            return self._head
        if self.bundle.outputs or self._head:
            return self.bundle.outputs or self._head
        if self.towers:
            return "similarity"
        if self.is_served and self.bundle.class_names:
            return "probabilities"
        return None if self.estimator is None else self.estimator.outputs

    @property
    def takes_text(self) -> bool:
        """Whether the model is known to read text, because it comes with a tokenizer."""
        return self.bundle.tokenizer is not None

    def batch_size(self, one: Batch) -> int:
        """The user's batch size, or one that suits the device, given a batch of one example."""
        if self.given_batch_size is not None:
            return self.given_batch_size
        if self.is_served or are_chats(one):
            return _ROUNDS_OF_CALLS * CALLS_AT_ONCE
        values = sum(map(_values_in, leaves(one)))
        # A function runs wherever its inputs are.
        devices = [
            leaf.device for leaf in leaves(one) if torch.is_tensor(leaf) and self.module is None
        ]
        room = batch_values(next(iter(devices), self.device))
        return int(np.clip(room // max(values, 1), 1, _LARGEST_BATCH))

    @contextmanager
    def running(self, *, gradients: bool = False) -> Iterator[None]:
        """Evaluation mode at full precision; everything is restored on the way out.

        With ``gradients`` the weights are frozen, so the graph starts at whichever input or
        activation asks for a gradient, and nothing reaches the weights' own ``grad``.
        """
        reuse_freed_memory()
        module = torch.nn.Identity() if self.module is None else self.module
        with ExitStack() as stack:
            stack.enter_context(evaluating(module))
            if self.device.type == "cuda":
                stack.enter_context(exact_cuda(module, gradients=gradients))
            if gradients:
                stack.enter_context(differentiable(module))
            else:
                # Not inference mode: a buffer that the model caches there would break training.
                stack.enter_context(torch.no_grad())
            yield

    @contextmanager
    def intercepted(self, mode: TorchFunctionMode) -> Iterator[None]:
        """``mode`` is the first to see each function that the model calls."""
        self._interception = mode
        try:
            yield
        finally:
            self._interception = nullcontext()

    def prepare(self, batch: Batch) -> Batch:
        """Tokenize text, and move the data to the module's device and dtype."""
        if self._tokenizes(batch):
            batch = tokenize(self.bundle, batch)
        return batch if self.module is None else map_leaves(self._follow_module, batch)

    def unpadded(self, batch: Batch) -> list[tuple[np.ndarray, Batch]]:
        """A batch in parts that need no padding, each with its rows. Texts become tokens.

        The user's own padding stays, unless the model is known to take any length.
        """
        if self._tokenizes(batch):
            return by_length(tokenize(self.bundle, batch))
        if is_tokenized(batch) and comes_from(
            unwrapped(self.module, adapters=True), "transformers"
        ):
            return by_length(batch)
        return [(np.arange(length(batch)), batch)]

    def _tokenizes(self, batch: Batch) -> bool:
        return self.takes_text and (is_text(batch) or is_pairs(batch))

    def __call__(self, batch: Batch) -> Any:
        """The model's own output for a batch. Call it inside ``running``."""
        is_table = isinstance(batch, pd.DataFrame)
        batch = self.prepare(batch)
        try:
            if self.ending is not None or self.outputs or self.estimator:
                return self._adapted(batch)
            with EndingWatch() as watch:
                output = self._adapted(batch)
            self.ending = watch.ending_of(output)
            is_scripted = "aten::sigmoid" in str(getattr(self.module, "inlined_graph", ""))
            self.hides_ending = is_scripted or (self.module is None and not torch.is_tensor(output))
            return output
        except ConceptLensError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            remedy = "Give samples in the form that it expects, each with no batch axis."
            if is_table:
                remedy = "Give just the columns that it was trained on (see --label-column)."
            if self.towers and not self.towers.takes(batch):
                remedy = self.towers.usage
            if isinstance(error, OSError):  # As are timeouts and failed connections.
                remedy = "Check that any service or file that the model uses can be reached."
            if isinstance(self.module, torch.fx.GraphModule):
                remedy += " Export it with a dynamic batch axis, by dynamic_shapes=."
            raise ModelFailure(
                f"The model failed on {_describe(batch)} with {type(error).__name__}: "
                f"{str(error).rstrip('. ')}. {remedy}"
            ) from error

    def _adapted(self, batch: Batch) -> Any:
        """Only trying tells whether a module takes integers, or a faster order in memory."""
        if self.module is None:
            if self.estimator:
                return self._forward(batch)
            output = self._function(as_given(batch))
            names = self.bundle.class_names
            return class_probabilities(output, names) if names and are_replies(output) else output
        if self._channels_last and _is_images(batch) and not torch.is_grad_enabled():
            try:
                return self._forward(batch.clone(memory_format=torch.channels_last))
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                self._channels_last = False
        try:
            return self._forward(batch)
        except (RuntimeError, ValueError) as error:
            if (
                self._integers_as_floats
                or takes_ids(self.module)
                or not any(map(_is_whole, leaves(batch)))
                or is_out_of_memory(error)
            ):
                raise
            self._integers_as_floats = True
            return self._forward(self.prepare(batch))

    def _function(self, batch: Batch) -> Any:
        """The modules that a function calls run in evaluation mode, as they would if given alone.

        In training mode a batch norm would learn the statistics of masked inputs.
        """
        if self._wrapped is None:
            with finding_training_modules() as found:
                output = self._forward(batch)
            self._wrapped = found
            if not found:
                return output
        with ExitStack() as stack:
            for module in self._wrapped:
                stack.enter_context(evaluating(module))
            return self._forward(batch)

    def _forward(self, batch: Batch) -> Any:
        if self._has_decoder and isinstance(batch, Mapping) and "decoder_input_ids" not in batch:
            batch = with_decoder_tokens(self.bundle, batch)
        if self._takes_patches and _is_images(batch):
            batch = image_arguments(self.module, batch)
        with self.kernels():
            if self.towers and self.towers.takes(batch):
                return self.towers(batch)
            if self.is_served or are_chats(batch):
                return self.asker(batch)
            return self.caller(batch)

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """The faster kernels, and any interception, for a call of the model or of a part of it."""
        intercepts = self._fast_linear and not torch.is_grad_enabled()
        with FastLinear() if intercepts else nullcontext(), self._interception:
            yield

    def _follow_module(self, leaf: Any) -> Any:
        if isinstance(leaf, pd.DataFrame):
            leaf = _numbers_of(leaf, whole=takes_ids(self.module))
        if isinstance(leaf, np.ndarray):
            leaf = torch.from_numpy(leaf.copy())
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_quantity = leaf.is_floating_point() or self._integers_as_floats
        return leaf.to(self.device, self.dtype if is_quantity else None)


def _is_images(batch: Batch) -> bool:
    return isinstance(batch, torch.Tensor) and batch.ndim == 4 and batch.is_floating_point()


def _is_whole(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not leaf.is_floating_point()


def _placement(module: torch.nn.Module | None) -> tuple[torch.device, torch.dtype | None]:
    state = () if module is None else itertools.chain(module.parameters(), module.buffers())
    first = next((tensor for tensor in state if tensor.is_floating_point()), None)
    return (torch.device("cpu"), None) if first is None else (first.device, first.dtype)


def _values_in(leaf: Any) -> int:
    if is_text(leaf):
        return _VALUES_FOR_A_TOKEN * (_ADDED_TOKENS + len(leaf[0]) // _CHARACTERS_IN_A_TOKEN)
    count = int(np.prod(getattr(leaf, "shape", ())))
    is_tokens = isinstance(leaf, torch.Tensor) and leaf.dtype == torch.long and leaf.ndim == 2
    return count * _VALUES_FOR_A_TOKEN // 2 if is_tokens else count


def _numbers_of(frame: pd.DataFrame, *, whole: bool) -> np.ndarray:
    words = text_columns(frame)
    if words:
        raise ConceptLensError(
            f"A PyTorch module takes numbers, but the column {words[0]!r} contains text. If it is "
            "the label, leave it out (--label-column). Otherwise encode it first, or give a "
            "function that takes the DataFrame and encodes it."
        )
    if whole and all(kind.kind in "iu" for kind in frame.dtypes) and frame.notna().all(axis=None):
        return frame.to_numpy(dtype=np.int64)
    return frame.to_numpy(dtype=np.float64, na_value=np.nan)


def _describe(batch: Batch) -> str:
    shapes = [str(tuple(leaf.shape)) for leaf in leaves(batch) if hasattr(leaf, "shape")]
    return f"a batch of shape {' and '.join(shapes)}" if shapes else "a batch of text"
