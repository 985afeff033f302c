"""Two torch modes: one gives Python's calls their devices, and one checks the operators below them."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_cuda.kernels import fused_rms_norm
from tests.simulated_cuda.state import device_of, gpu, tag, tensors_in

CUDA = torch.device("cuda", 0)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs their results, or the sizes of them.
SYNCHRONISING = {
    "_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "equal",
    "bincount", "masked_scatter_backward",
}  # fmt: skip
NO_LAUNCH = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh", "set_",
    "_local_scalar_dense",
}  # fmt: skip


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            kwargs, name = kwargs or {}, func.overloadpacket.__name__
            inputs = tensors_in(args, kwargs)
            devices = {device_of(tensor) for tensor in inputs}
            on_gpu = "cuda" in devices
            on_host = any(device_of(tensor) == "cpu" and tensor.ndim for tensor in inputs)  # a scalar suits both
            if on_gpu:
                _check(name, args, on_host)
                if not func.is_view and name not in NO_LAUNCH:
                    gpu.launch(name)
            result = func(*args, **kwargs)
            if name != "copy_" and (on_gpu or on_host or devices == {"cpu"}):
                tag(result, "cuda" if on_gpu else "cpu")
            return result


def _check(name, args, mixed):
    """For an operator with an input on the GPU."""
    if name == "copy_":
        waits, mixed = mixed, False
    elif name in INDEXING and device_of(args[0]) == "cuda":
        waits = any(device_of(index) == "cpu" or index.dtype == torch.bool for index in tensors_in(args[1]))
        mixed = len(args) > 2 and device_of(args[2]) == "cpu" and args[2].numel() > 1
    else:
        waits = name in SYNCHRONISING
    if mixed and name != "set_":
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name})")
    if waits:
        gpu.synchronise()


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return _attribute(func, args)
        if name in ("_parse_to", "__set__", "device"):
            return func(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if name in ("cuda", "cpu"):
            return _moved(args[0], name)
        if name == "to" and isinstance(args[0], Tensor):
            return _to(func, args, kwargs)
        if name == "rms_norm" and device_of(args[0]) == "cuda" and not gpu.in_kernel:
            return fused_rms_norm(*args, **kwargs)
        if name == "histc" and not args[0].is_floating_point():  # only CUDA counts integers
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if name in ("mm", "bmm", "addmm") and "out_dtype" in kwargs:
            return _float32_product(func, args, kwargs)
        if args and isinstance(args[0], Tensor) and device_of(args[0]) == "cuda":
            _read_from_gpu(name, args, kwargs)
        return _created(func, name, args, kwargs)


def _attribute(getter, args):
    values, name = {"device": CUDA, "is_cuda": True, "is_cpu": False}, getattr(getter.__self__, "__name__", "")
    return values[name] if name in values and device_of(args[0]) == "cuda" else getter(*args)


def _read_from_gpu(name, args, kwargs):
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if type(args[1]) is tuple else (args[1],)
        if any(isinstance(index, list | range) for index in indices):
            gpu.synchronise()
    if name == "tolist":
        gpu.synchronise()


def _created(func, name, args, kwargs):
    """The result is on the device that the call names, or else on that of its inputs."""
    named, from_data = kwargs.get("device"), name in ("tensor", "as_tensor")
    kwargs.pop("pin_memory", None)
    if named is not None:
        device = "cuda" if type(named) is int or str(named).startswith("cuda") else "cpu"
    elif from_data and not (args and isinstance(args[0], Tensor)):
        device = "cpu"
    else:
        device = "cuda" if any(device_of(tensor) == "cuda" for tensor in tensors_in(args, kwargs)) else "cpu"
    if from_data and named is not None and args and isinstance(args[0], Tensor):
        return _moved(args[0], device, kwargs.get("dtype"), copy=name == "tensor")
    if device == "cuda":
        if name == "new_tensor" or (from_data and named is not None):
            gpu.synchronise()
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if named is not None:
            kwargs["device"] = "cpu"
    return tag(func(*args, **kwargs), device, overwrite=named is not None)


def _to(func, args, kwargs):
    tensor, *others = args
    copy = kwargs.pop("copy", False)
    if others and isinstance(others[0], Tensor):
        return _moved(tensor, device_of(others[0]) or "cuda", others[0].dtype, copy)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*(CUDA if type(x) is int else x for x in others), **kwargs)
    if device is None or device.type == "meta":
        return func(*args, **kwargs, copy=copy)
    return _moved(tensor, device.type, dtype, copy, non_blocking)


def _moved(tensor, device, dtype=None, copy=False, non_blocking=False):
    if tensor.is_meta or (device_of(tensor) or "cpu") == device:
        return tensor.to(dtype=dtype or tensor.dtype, copy=copy)
    if not non_blocking:
        gpu.synchronise()
    return _Move.apply(tensor, device, dtype or tensor.dtype)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, dtype):
        ctx.origin = device_of(tensor) or "cpu", tensor.dtype
        return _copy(tensor, device, dtype)

    @staticmethod
    def backward(ctx, gradient):
        return _copy(gradient, *ctx.origin), None, None


def _copy(tensor, device, dtype):
    with torch.utils._python_dispatch._disable_current_modes():  # or a copy to the host would be allocated on the GPU
        return tag(tensor.to(dtype=dtype, copy=True), device, overwrite=True)


def _float32_product(func, args, kwargs):
    """Only CUDA has `out_dtype`."""
    del kwargs["out_dtype"]
    out = kwargs.pop("out", None)
    with torch.autocast("cpu", enabled=False):
        result = func(*(matrix.float() for matrix in args), **kwargs)
    return result if out is None else out.copy_(result)
