"""The one place that chooses between the kernels and the portable backend."""

import functools
import importlib
import warnings
from types import ModuleType

import torch
from torch import Tensor

from . import _native, _portable
from ._problem import ITER_NORM, RUNNING, SWBN, Settings

_KERNEL_SOLVERS = (ITER_NORM, SWBN, RUNNING)
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_KERNEL_SAMPLES = 2**31 - 2**24  # sample numbers are 32-bit, with room for a last tile; offsets are not
_MAX_KERNEL_GROUP = 2**15  # offsets inside one group's matrix are 32-bit too
_OLDEST_TRITON = (3, 5)


def uses_kernels(x: Tensor, weight: Tensor | None, settings: Settings) -> bool:
    if x.dtype not in _KERNEL_DTYPES or settings.solver not in _KERNEL_SOLVERS or not has_kernels(x.device):
        return False
    if weight is not None and weight.dtype not in _KERNEL_DTYPES:
        return _fall_back(f"the weight is {weight.dtype} and the input {x.dtype}; give them one dtype")
    if x.numel() > _MAX_KERNEL_SAMPLES * x.shape[settings.axis]:
        return _fall_back("the batch has about 2³¹ samples per channel or more; split it")
    if x.shape[settings.axis] > _MAX_KERNEL_GROUP * settings.groups:
        return _fall_back(f"a group has more than {_MAX_KERNEL_GROUP} channels; use more groups")
    return True


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and _usable(device.index)


def backend(kernels: bool) -> ModuleType:
    return _kernel_backend() if kernels else _portable


def describe(device: torch.device | str, dtype: torch.dtype = torch.float32) -> str:
    """Which path `fused=True` takes on a device, and why, in one line."""
    device = torch.device(device)
    if device.type == "cpu":
        return _describe_cpu(dtype)
    if device.type != "cuda" or torch.version.hip:
        return "portable (PyTorch's matrix products): the kernels are for NVIDIA GPUs"
    if dtype not in _KERNEL_DTYPES:
        return f"portable (PyTorch's matrix products): the kernels do not take {dtype}"
    if cause := obstacle(torch.cuda.current_device() if device.index is None else device.index):
        return f"portable (PyTorch's matrix products): {cause}"
    return "kernels (Triton forward, CUDA backward)"


def _describe_cpu(dtype: torch.dtype) -> str:
    extension, detail = _native.choice()
    if extension is None:
        return f"portable (PyTorch's matrix products): {detail}"
    if dtype == torch.float32:
        return f"native (the CPU extension's {detail} kernels)"
    limit = "do not take float64" if dtype == torch.float64 else f"solve, but do not stream {dtype}"
    return f"portable (PyTorch's matrix products): the CPU extension's kernels {limit}"


@functools.cache
def obstacle(index: int) -> str:
    """Why this NVIDIA GPU cannot run the kernels, with the remedy. Empty if it can."""
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"this GPU is sm_{major}{minor}; the kernels need sm_80 (A100, RTX 30) or newer"
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error}); install the release that your torch asks for"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than 3.5; upgrade torch, which brings it"
    try:
        extension = importlib.import_module("whiten._C")
    except ImportError as error:
        return (
            f"the CUDA extension cannot be imported ({error}); run `pip install .` without WHITEN_NO_CUDA, "
            "and start Python outside the checkout, which would hide the installed package"
        )
    if cause := extension.probe(index):
        return (
            f"the CUDA extension cannot run here ({cause}); update the driver, or reinstall with this "
            f"driver's own nvcc on PATH and TORCH_CUDA_ARCH_LIST={major}.{minor}"
        )
    return ""


@functools.cache
def _usable(index: int) -> bool:
    if torch.version.hip:
        return False
    cause = obstacle(index)
    return _fall_back(cause) if cause else True


@torch.compiler.assume_constant_result
def _fall_back(cause: str) -> bool:
    _warn_once(cause)
    return False


@functools.cache
def _warn_once(cause: str) -> None:
    warnings.warn(f"whiten is using its slower portable path on this GPU: {cause}", RuntimeWarning, 2)


@functools.cache
def _kernel_backend() -> ModuleType:
    return importlib.import_module("whiten._kernels.backend")  # the first import of Triton
