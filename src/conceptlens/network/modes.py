"""The settings under which a model runs.

They belong to the model or to the process, so calls in several threads share them. Each is restored
when the last block that needs it ends, however that ends. No block waits for another.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
_Restore = Callable[[], object]

_LOCK = threading.RLock()
# By a setting's name and its owner's id: how many blocks need it, and how to put it back.
_OPEN_BLOCKS: Counter[tuple[str, int]] = Counter()
_RESTORES: dict[tuple[str, int], _Restore] = {}


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Through ``train``, which a module may override; parents first, as it sets their children."""
    modules = list(module.modules())
    with _restoring("mode", modules, lambda each: partial(_restore_mode, each, each.training)):
        with _LOCK:
            if any(each.training for each in modules):
                _set_mode(module, False)
        # One that insists on training would learn the statistics of masked inputs.
        learning = [m for m in modules if m.training and getattr(m, "track_running_stats", False)]
        buffers = [buffer for each in learning for buffer in each.buffers(recurse=False)]
        with _restoring("values", buffers, lambda each: partial(each.data.copy_, each.clone())):
            yield


@contextmanager
def finding_training_modules() -> Iterator[list[torch.nn.Module]]:
    """The modules that this thread calls in training mode.

    Each is in evaluation mode from its call to the end of the block.
    """
    found: list[torch.nn.Module] = []
    seen: set[int] = set()
    thread = threading.get_ident()

    def watch(module: torch.nn.Module, arguments: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread or id(module) in seen:
            return
        seen.update(map(id, module.modules()))
        # Another thread's block may hold it in evaluation mode, and end at any time.
        if any(each.training or ("mode", id(each)) in _OPEN_BLOCKS for each in module.modules()):
            found.append(module)
            stack.enter_context(evaluating(module))

    with ExitStack() as stack, torch.nn.modules.module.register_module_forward_pre_hook(watch):
        yield found


@contextmanager
def frozen(weights: Iterable[torch.nn.Parameter]) -> Iterator[None]:
    """No gradient reaches these weights."""
    weights = list(weights)
    with _restoring("grad", weights, lambda each: partial(each.requires_grad_, each.requires_grad)):
        for weight in weights:
            weight.requires_grad_(False)
        yield


@contextmanager
def differentiable(module: torch.nn.Module) -> Iterator[None]:
    """Gradients pass through the module, and none reaches its weights."""

    def copy_for_autograd(table: dict[str, torch.Tensor | None]) -> _Restore:
        # Autograd cannot keep a tensor that was made in inference mode.
        undo = ExitStack()
        for name, each in table.items():
            if each is not None and each.is_inference():
                undo.callback(table.__setitem__, name, each)
                table[name] = each.detach().clone()
        return undo.close

    tables: list[Any] = [t for each in module.modules() for t in (each._parameters, each._buffers)]
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _restoring("tensors", filter(None, tables), copy_for_autograd),
        frozen(module.parameters()),
    ):
        yield


@contextmanager
def exact_cuda(module: torch.nn.Module, *, gradients: bool) -> Iterator[None]:
    """Switch off TF32, which CUDA convolutions use by default."""
    with ExitStack() as stack:
        stack.enter_context(_restoring("precision", [torch.backends], _without_tf32))
        if gradients and any(isinstance(each, torch.nn.RNNBase) for each in module.modules()):
            # cuDNN has no backward pass for recurrent layers in evaluation mode.
            off = partial(_switch, name="enabled", value=False)
            stack.enter_context(_restoring("enabled", [torch.backends.cudnn], off))
        yield


@contextmanager
def layer_by_layer(module: torch.nn.Module) -> Iterator[None]:
    """Every layer is really called, so that its hooks fire."""
    modules = list(module.modules())
    with ExitStack() as stack:
        if any(isinstance(each, torch.nn.MultiheadAttention) for each in modules):
            # The fused path of nn.Transformer skips layers. It gives way to any function mode,
            # which, unlike its switch, holds for this thread alone.
            stack.enter_context(torch.overrides.BaseTorchFunctionMode())
        if any(map(_is_compiled, modules)):
            # Compiled code does not see hooks that are added later.
            stack.enter_context(_restoring("stance", [torch.compiler], _force_eager))
        yield


@contextmanager
def _restoring(
    setting: str, owners: Iterable[_T], save: Callable[[_T], _Restore]
) -> Iterator[None]:
    """``save`` each owner's setting unless an open block has, and restore it after the last."""
    by_key = {(setting, id(owner)): owner for owner in owners}
    with _LOCK:
        _RESTORES.update({key: save(each) for key, each in by_key.items() if key not in _RESTORES})
        _OPEN_BLOCKS.update(by_key.keys())
    try:
        yield
    finally:
        with _LOCK:
            _OPEN_BLOCKS.subtract(by_key.keys())
            free = [key for key in by_key if not _OPEN_BLOCKS[key]]
            for key in free:
                del _OPEN_BLOCKS[key]
            for restore in [_RESTORES.pop(key) for key in free]:
                restore()


def _switch(backend: object, name: str, value: object) -> _Restore:
    restore = partial(setattr, backend, name, getattr(backend, name))
    setattr(backend, name, value)
    return restore


def _without_tf32(backends: ModuleType) -> _Restore:
    """PyTorch 2.9 added ``fp32_precision``. An older switch is unreadable while they disagree."""
    cudnn = backends.cudnn
    undo = ExitStack()
    newer = []
    if hasattr(cudnn, "conv"):
        newer = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    for each in newer:  # Restored last, since the older switches overwrite them.
        undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        undo.callback(_switch(cudnn, "allow_tf32", False))
    for each in newer:
        each.fp32_precision = "ieee"
    return undo.close


def _force_eager(compiler: ModuleType) -> _Restore:
    """A stance holds from the moment that it is made."""
    return partial(compiler.set_stance("force_eager").__exit__, None, None, None)


def _is_compiled(module: torch.nn.Module) -> bool:
    is_wrapped = hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
    return is_wrapped or getattr(module, "_compiled_call_impl", None) is not None


def _set_mode(module: torch.nn.Module, training: bool) -> None:
    try:
        if training:
            module.train()
        else:
            module.eval()
    except NotImplementedError:  # It is or holds an exported module, whose mode is fixed.
        for child in module.children():
            _set_mode(child, training)


def _restore_mode(module: torch.nn.Module, training: bool) -> None:
    if module.training == training:
        return
    if any(("mode", id(each)) in _OPEN_BLOCKS for each in module.modules()):
        module.training = training  # Another model that is still running shares a part of it.
    else:
        _set_mode(module, training)
