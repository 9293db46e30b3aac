"""The user's unmodified model: devices, precision, modes and calls."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import pandas as pd
import torch

from conceptlens.core.batching import is_out_of_memory
from conceptlens.core.errors import ConceptLensError, check_count
from conceptlens.network.batches import Batch, is_text, leaves, map_leaves
from conceptlens.network.estimators import EstimatorCall, is_estimator
from conceptlens.network.fast.kernels import FastLinear, gains_from_fast_linear, reuse_freed_memory
from conceptlens.network.modes import evaluating, exact_cuda, frozen
from conceptlens.network.signature import Caller
from conceptlens.readers.categories import text_columns
from conceptlens.readers.inspection import input_channels, takes_ids
from conceptlens.readers.models import as_bundle

# Input values in one batch. On a CPU small batches stay in the cache; a GPU needs large ones.
_VALUES_IN_A_BATCH = {"cpu": 5 * 2**18, "accelerator": 2**24}
_VALUES_FOR_A_TOKEN = 1024
_LARGEST_BATCH = 4096


class Network:
    """Runs a PyTorch module, a scikit-learn estimator or a callable on batches."""

    def __init__(self, model: Any, *, tokenizer: Any = None, batch_size: int | None = None) -> None:
        self.bundle = as_bundle(model, tokenizer=tokenizer)
        model = self.bundle.model
        owner = getattr(model, "__self__", model)  # A bound method, such as model.forward.
        self.module: torch.nn.Module | None = owner if isinstance(owner, torch.nn.Module) else None
        function = EstimatorCall(model) if is_estimator(model) else model
        if not callable(function):
            raise ConceptLensError(
                f"A {type(model).__name__} is not a model. "
                "Give a PyTorch module, a scikit-learn estimator or a function of a batch."
            )
        self.caller = Caller(function)
        self.given_batch_size = (
            None if batch_size is None else check_count("batch_size", batch_size)
        )
        self.device, self.dtype = _placement(self.module)
        # Recordings of the module by input shape, kept for as long as this object.
        self.traces: dict[tuple[int, ...], Any] = {}
        self._fast_linear = self.module is not None and gains_from_fast_linear(self.module)
        self._channels_last = self.device.type == "cpu" and input_channels(self.module) is not None
        self._integers_as_floats = False

    def batch_size(self, one: Batch) -> int:
        """The user's batch size, or one that suits the device, given a batch of one example."""
        if self.given_batch_size is not None:
            return self.given_batch_size
        if self.module is not None and any(map(_mixes_examples, self.module.modules())):
            return 1
        values = sum(map(_values_in, leaves(one)))
        room = _VALUES_IN_A_BATCH["cpu" if self.device.type == "cpu" else "accelerator"]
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
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.enable_grad())
                stack.enter_context(frozen(module.parameters()))
            else:
                # Not inference mode: a buffer that the model caches there would break training.
                stack.enter_context(torch.no_grad())
            yield

    def prepare(self, batch: Batch) -> Batch:
        """Tokenize text, and move the data to the module's device and dtype."""
        if is_text(batch) and self.bundle.tokenizer is not None:
            batch = self.tokenize(batch)
        return batch if self.module is None else map_leaves(self._follow_module, batch)

    def tokenize(self, sentences: Sequence[str]) -> dict[str, torch.Tensor]:
        """Tokenize and pad on the right, which leaves each token its position. Never truncates."""
        tokenizer = self.bundle.tokenizer
        encoded = tokenizer(list(sentences), return_attention_mask=True, verbose=False)
        for sentence, tokens in zip(sentences, encoded["input_ids"], strict=True):
            self.check_length(len(tokens), sentence)
        return {
            key: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row, dtype=torch.long) for row in rows],
                batch_first=True,
                padding_value=(tokenizer.pad_token_id or 0) if key == "input_ids" else 0,
            )
            for key, rows in encoded.items()
        }

    def check_length(self, tokens: int, text: str) -> None:
        """Refuse a text that is longer than the model accepts."""
        config = getattr(self.bundle.model, "config", None)
        limits = (
            getattr(self.bundle.tokenizer, "model_max_length", None),
            getattr(config, "max_position_embeddings", None),
        )
        limit = min((each for each in limits if each and each > 0), default=tokens)
        if tokens > limit:
            raise ConceptLensError(
                f"The text that starts {text[:40]!r} has {tokens:,} tokens, and the model accepts "
                f"{limit:,}. Shorten it: nothing is truncated for you."
            )

    def __call__(self, batch: Batch) -> Any:
        """The model's own output for a batch. Call it inside ``running``."""
        is_table, batch = isinstance(batch, pd.DataFrame), self.prepare(batch)
        try:
            return self._adapted(batch)
        except ConceptLensError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            remedy = "Give samples in the form that it expects, each with no batch axis."
            if is_table:
                remedy = "Give just the columns that it was trained on (see --label-column)."
            raise ConceptLensError(
                f"The model failed on {_describe(batch)} with {type(error).__name__}: "
                f"{str(error).rstrip('. ')}. {remedy}"
            ) from error

    def _adapted(self, batch: Batch) -> Any:
        """Only trying tells whether a module takes integers, or a faster order in memory."""
        if self.module is None:
            return self._forward(batch)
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

    def _forward(self, batch: Batch) -> Any:
        intercepts = self._fast_linear and not torch.is_grad_enabled()
        with FastLinear() if intercepts else nullcontext():
            return self.caller(batch)

    def _follow_module(self, leaf: Any) -> Any:
        if isinstance(leaf, pd.DataFrame):
            leaf = _numbers_of(leaf, whole=takes_ids(self.module))
        if isinstance(leaf, np.ndarray):
            leaf = torch.from_numpy(leaf.copy())
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_quantity = leaf.is_floating_point() or self._integers_as_floats
        return leaf.to(self.device, self.dtype if is_quantity else None)


def _mixes_examples(module: torch.nn.Module) -> bool:
    """Batch norm with no running statistics makes one example's score depend on the others."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.running_mean is None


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
        return _VALUES_FOR_A_TOKEN * (2 + len(leaf[0]) // 4)
    count = int(np.prod(getattr(leaf, "shape", ())))
    is_tokens = isinstance(leaf, torch.Tensor) and leaf.dtype == torch.long and leaf.ndim == 2
    return count * _VALUES_FOR_A_TOKEN // 2 if is_tokens else count


def _numbers_of(frame: pd.DataFrame, *, whole: bool) -> np.ndarray:
    if words := text_columns(frame):
        raise ConceptLensError(
            f"A PyTorch module takes numbers, but the column {words[0]!r} holds text. If it is the "
            "label, leave it out (--label-column). Otherwise encode it first, or give a function "
            "that takes the DataFrame and encodes it."
        )
    if whole and all(kind.kind in "iu" for kind in frame.dtypes) and frame.notna().all(axis=None):
        return frame.to_numpy(dtype=np.int64)
    return frame.to_numpy(dtype=np.float64, na_value=np.nan)


def _describe(batch: Batch) -> str:
    shapes = [str(tuple(leaf.shape)) for leaf in leaves(batch) if hasattr(leaf, "shape")]
    return f"a batch of shape {' and '.join(shapes)}" if shapes else "a batch of text"
