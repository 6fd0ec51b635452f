"""`whiten check`: what is installed, which path each device takes, and whether that path is right."""

import argparse
import contextlib
import copy
import importlib
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import SWBN, CholeskyNorm, InstanceWhitening, IterNorm, ZCANorm, __version__, _backends

_TOLERANCE = 1e-5  # relative; half precision is allowed twice the error of rounding the exact result
_SOLVED_LATER = ("running_wm", "solved_checksum")  # the buffers that no call writes


class _Case(NamedTuple):
    name: str
    layer: Callable[..., nn.Module]
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.contiguous_format
    training: bool = True


_BF16, _F16, _LAST = torch.bfloat16, torch.float16, torch.channels_last
_SWBN = partial(SWBN, alpha=1e-2)
_RELU, _SILU = (partial(IterNorm, activation=name) for name in ("relu", "silu"))

_CASES = (
    _Case("IterNorm, fewer samples than features", IterNorm, (40, 100)),
    _Case("IterNorm, one large group", IterNorm, (200, 80)),
    _Case("IterNorm, NCHW", IterNorm, (4, 64, 8, 8)),
    _Case("IterNorm, 3 groups, odd sizes", partial(IterNorm, num_groups=3), (3, 72, 5, 7), _F16),
    _Case("IterNorm, channels-last, dense", partial(IterNorm, affine="dense"), (4, 64, 8, 8), _BF16, _LAST),
    _Case("IterNorm, evaluation", IterNorm, (40, 80), training=False),
    _Case("IterNorm + ReLU, 4 groups", partial(_RELU, num_groups=4), (4, 64, 8, 8), _BF16),
    _Case("IterNorm + SiLU, few samples", _SILU, (40, 100)),
    _Case("IterNorm + ReLU, evaluation, 2 groups", partial(_RELU, num_groups=2), (40, 24), training=False),
    _Case("SWBN, NCHW", _SWBN, (4, 64, 8, 8), _BF16),
    _Case("SWBN, dense, Frobenius", partial(_SWBN, affine="dense", criterion="fro"), (200, 80)),
    _Case("ZCANorm (trains on the portable path)", ZCANorm, (200, 24)),
    _Case("ZCANorm, Newton-Schulz", partial(ZCANorm, solver="newton_schulz"), (200, 24)),
    _Case("CholeskyNorm, 2 groups", partial(CholeskyNorm, num_groups=2), (4, 48, 8, 8)),
    _Case("InstanceWhitening, channels-last", InstanceWhitening, (3, 16, 8, 8), torch.float32, _LAST),
)
# With these, every Triton kernel and tile is reached, and every instantiation of a CUDA kernel. On 132
# multiprocessors, as an H100 has, each streaming loop makes three trips.
_GPU_CASES = (
    _Case("IterNorm, long, NCHW", IterNorm, (52, 64, 32, 32)),
    _Case("IterNorm + SiLU, long, channels-last", _SILU, (52, 64, 32, 32), torch.float32, _LAST),
    _Case("IterNorm + ReLU, long, NCHW", _RELU, (52, 64, 32, 32), _BF16),
    _Case("IterNorm, long, channels-last", partial(IterNorm, num_groups=2), (52, 64, 32, 32), _F16, _LAST),
    _Case("SWBN, long, NCHW", partial(_SWBN, num_groups=4), (52, 64, 32, 32), _F16),
    _Case("SWBN, long, channels-last", _SWBN, (52, 64, 32, 32), _BF16, _LAST),
    _Case("IterNorm, 160 channels, NCHW", IterNorm, (20, 160, 32, 32), _BF16),
    _Case("IterNorm, 320 features", IterNorm, (4000, 320)),
    _Case("IterNorm, 576 features", IterNorm, (1200, 576)),
    _Case("IterNorm, few samples, wide", IterNorm, (40, 1100), _BF16),
    _Case("IterNorm + ReLU, few samples, 44 groups", partial(_RELU, num_groups=44), (70, 44 * 80), _F16),
    *(
        _Case(f"IterNorm + ReLU, 80 channels, {name}", _RELU, (4, 80, 8, 8), dtype, memory_format)
        for name, memory_format in (("NCHW", torch.contiguous_format), ("channels-last", _LAST))
        for dtype in (torch.float32, _BF16, _F16)
    ),
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="whiten", description="Whitening layers for PyTorch.")
    parser.add_argument("--version", action="version", version=f"whiten {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="show versions and paths, and compare each path with the reference")
    parser.parse_args(argv)
    try:
        _backends.for_device(torch.device("cpu"))
    except ValueError as error:  # a switch is misspelt
        parser.error(str(error))

    print(f"whiten {__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    print("Triton:", _module_summary("triton", lambda module: module.__version__))
    print("CUDA extension:", _module_summary("whiten._C", lambda module: ", ".join(module.architectures())))
    print("CPU extension:", _module_summary("whiten._cpu", lambda module: ", ".join(module.supported())))
    failures = 0
    for device, name in _devices():
        path = _backends.describe(device)
        print(f"\n{device} ({name}): {path}")
        on_kernels = path.startswith("kernels")
        cases = [case for case in _CASES + _GPU_CASES * on_kernels if _applies(case, device)]
        with _without_fallback() if on_kernels else contextlib.nullcontext():
            failures += sum(not _report(case, device) for case in cases)
    print(f"\n{failures} case(s) FAILED." if failures else "\nEvery path matches the float64 reference.")
    return 1 if failures else 0


@contextlib.contextmanager
def _without_fallback() -> Iterator[None]:
    """Or the portable path would pass in place of a kernel that fails."""
    before = os.environ.get("WHITEN_BACKEND", "")
    os.environ["WHITEN_BACKEND"] = "kernels"
    try:
        yield
    finally:
        os.environ["WHITEN_BACKEND"] = before


def _module_summary(name: str, summarise: Callable[..., str]) -> str:
    try:
        return summarise(importlib.import_module(name))
    except ImportError as error:
        return f"not available ({error})"


def _devices() -> list[tuple[torch.device, str]]:
    devices = [(torch.device("cpu"), platform.machine())]
    devices += [
        (torch.device("cuda", i), torch.cuda.get_device_name(i)) for i in range(torch.cuda.device_count())
    ]
    if torch.backends.mps.is_available():
        devices.append((torch.device("mps"), "Apple GPU"))
    return devices


def _applies(case: _Case, device: torch.device) -> bool:
    return not (case.layer is ZCANorm and device.type == "mps")  # which has no float64


def _report(case: _Case, device: torch.device) -> bool:
    label = (
        f"  {case.name:<44} {'×'.join(map(str, case.shape)):<12} {str(case.dtype).removeprefix('torch.'):<9}"
    )
    try:
        comparisons = _compare(case, device)
    except Exception as failure:  # one broken kernel must not hide the state of the others
        print(f"{label} FAILED: {type(failure).__name__}: {failure}", flush=True)
        return False
    wrong = dict.fromkeys(
        f"{name} is off by {error:.1e}" for name, error, allowed in comparisons if not error <= allowed
    )
    worst = max(error for _, error, _ in comparisons)
    print(label, f"MISMATCH: {', '.join(wrong)}" if wrong else f"ok, error {worst:.1e}", flush=True)
    return not wrong


def _compare(case: _Case, device: torch.device) -> list[tuple[str, float, float]]:
    """The name, error and allowed error of everything that one forward and backward produce."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    x = (random(case.shape) + random(case.shape[0], 1, *case.shape[2:])).relu()
    x, dy = (tensor.to(case.dtype, memory_format=case.memory_format) for tensor in (x, random(case.shape)))
    layer = case.layer(case.shape[1], fused=False)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(random(parameter.shape), alpha=0.1)
        layer(x)  # so that the buffers are not the identity
    reference = copy.deepcopy(layer.train(case.training)).double()
    layer.fused = True  # type: ignore[assignment]
    if getattr(layer, "activation", None) == "relu":  # rounding decides on which side of zero these fall
        linear = copy.deepcopy(reference)
        linear.activation = None  # type: ignore[assignment]
        dy.masked_fill_(linear(x.double()).abs() < 1e-3, 0)
    exact = _step(reference, x.double(), dy.double())
    layer, x, dy = layer.to(device), x.to(device), dy.to(device)
    first, second = _step(copy.deepcopy(layer), x, dy), _step(layer, x, dy)  # launched in different ways
    return [
        (
            name,
            _error(value, exact[name]),
            max(_TOLERANCE, 2 * _error(exact[name].to(value.dtype), exact[name])),
        )
        for name, value in (*first.items(), *second.items())
    ]


def _step(layer: nn.Module, x: Tensor, dy: Tensor) -> dict[str, Tensor]:
    x = x.detach().requires_grad_()
    y = layer(x)
    inputs = {"input": x, **dict(layer.named_parameters())}
    gradients = torch.autograd.grad(y, list(inputs.values()), dy)
    named = {f"the {name} gradient": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    statistics = {name: buffer for name, buffer in layer.named_buffers() if name not in _SOLVED_LATER}
    return {"the output": y.detach(), **named, **statistics}


def _error(value: Tensor, exact: Tensor) -> float:
    return float((value.cpu().double() - exact).norm() / exact.double().norm())
