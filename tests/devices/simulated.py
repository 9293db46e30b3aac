"""A second device whose tensors compute on the CPU.

Like a GPU, it refuses to mix its tensors with the CPU's or to give them to NumPy. It counts what
would make the host wait for one: copies in both directions, and shapes that depend on values.
"""

from collections import Counter

import torch
from torch.utils import backend_registration

aten = torch.ops.aten
COUNTS = Counter()
SWITCH = "CONCEPTLENS_SIMULATED_DEVICE"
_COPIES = (aten._to_copy, aten.copy_)
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READ_VALUES = (
    aten._local_scalar_dense,
    aten.equal,
    aten.allclose,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
)
_libraries = []


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        remote = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=device()
        )
        remote.held = held
        return remote

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, *args, **(kwargs or {}))

    def __repr__(self):
        return f"Remote({self.held!r})"

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, meta, size, stride):
        return Remote(inner["held"])

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a tensor on another device to numpy")
        return self.detach().cpu().numpy()


def device():
    if not _libraries:
        backend_registration._setup_privateuseone_for_python_backend("remote")
        torch.remote.get_amp_supported_dtype = lambda: [torch.float16]
        _libraries.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten"))
        _libraries[0].fallback(_run, "PrivateUse1")
        for name in (
            "empty.memory_format",
            "empty_strided",
            "arange",
            "arange.start",
            "arange.start_step",
            "eye",
        ):
            packet, _, overload = name.partition(".")
            function = getattr(getattr(aten, packet), overload or "default")
            _libraries[1].impl(name, lambda *a, f=function, **k: _run(f, *a, **k), "PrivateUse1")
        _libraries[1].impl("_copy_from", _copy_from, "PrivateUse1")
    return torch.device("remote", 0)


def _copy_from(source, target, non_blocking=False):
    """As ``torch.tensor(..., device=)`` does, with Python's own dispatch switched off."""
    return _run(aten.copy_.default, target, source)


def _map(function, value):
    """Over the tensors in some arguments, several times faster than PyTorch's own trees."""
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, each) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _run(function, *args, **kwargs):
    packet = function.overloadpacket
    if function.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
        return function.decompose(*args, **kwargs)
    tensors = []
    _map(tensors.append, [args, *kwargs.values()])
    remote = {id(each.held): each for each in tensors if isinstance(each, Remote)}
    on_host = [each for each in tensors if not isinstance(each, Remote) and each.ndim]
    stays = torch.device(kwargs.get("device") or device()).type != "cpu"
    if packet in _COPIES or packet in _TAKE_HOST_INDICES:
        if packet in _TAKE_HOST_INDICES and not isinstance(args[0], Remote):
            raise RuntimeError("indices should be on the CPU, like the indexed tensor")
        stays = stays and (packet is not aten.copy_ or isinstance(args[0], Remote))
        COUNTS["downloads"] += not stays
        COUNTS["downloaded bytes"] += 0 if stays else args[0].nbytes
        if stays and on_host:
            COUNTS["uploads"] += 1
            COUNTS["uploaded bytes"] += sum(
                each.nbytes for each in on_host if each is not args[0] or not remote
            )
        if packet is aten.index and any(each.dtype == torch.bool for each in tensors[1:]):
            COUNTS["downloads"] += 1
    elif remote and on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device in {function}")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a generator of this device")
    COUNTS["downloads"] += packet in _READ_VALUES
    COUNTS["operations"] += 1
    args, *options = _map(lambda each: getattr(each, "held", each), [args, *kwargs.values()])
    kwargs = dict(zip(kwargs, options, strict=True))
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    result = function(*args, **kwargs)

    def wrapped(held):
        same = remote.get(id(held)) if function._schema.is_mutable else None
        if same is not None and same.shape != held.shape:
            with torch._C._DisableTorchDispatch():
                same.data = Remote(held)
        return Remote(held) if same is None else same

    return _map(wrapped, result) if stays else result
