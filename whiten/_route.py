"""Sends a checked call down the path that suits the mode PyTorch is in."""

import operator
from collections.abc import Hashable

import torch
from torch import Tensor

from . import _checks, _dispatch, _ops, _reference, _replay, _shortcut
from ._autograd import apply
from ._problem import RUNNING, ZCA, Buffers, Rates, Settings, pose
from ._tracing import is_exporting, is_traced, is_transformed


def whiten(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    buffers: Buffers,
    settings: Settings,
    rates: Rates,
    fused: bool,
    signature: Hashable | None,
) -> Tensor:
    """Given the call's `signature`, this leaves a shortcut for the next one like it."""
    if not settings.process_group:  # otherwise this rank must join the collective, whatever it holds
        if x.numel() == 0:  # no sample gives a zero gradient to the parameters, as in BatchNorm
            return x + sum(p.sum().to(x.dtype) for p in (weight, bias) if p is not None)
        if settings.solver != RUNNING:
            _checks.several_samples(x, settings.axis)
    if settings.solver == ZCA and x.is_mps:
        raise ValueError("ZCANorm trains in float64, which the input's device (MPS) lacks; use IterNorm")
    if not settings.criterion or torch.compiler.is_compiling() or not _replay.is_at_stake():
        return _run(x, weight, bias, buffers, settings, rates, fused, signature)

    whitening = buffers.matrix
    assert whitening is not None
    if _replay.in_backward():
        buffers = buffers._replace(matrix=_replay.recall(x, whitening))
        return _run(x, weight, bias, buffers, settings._replace(criterion=""), rates, fused)
    call = _replay.begin(x, whitening)
    y = _run(x, weight, bias, buffers, settings, rates, fused)
    call.whitening = whitening.clone()
    return y


def _run(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    buffers: Buffers,
    settings: Settings,
    rates: Rates,
    fused: bool,
    signature: Hashable | None = None,
) -> Tensor:
    if not fused or _needs_plain_operations(x):
        y, updated = _reference.whiten(x, weight, bias, _guarded(buffers, settings), settings, rates)
        _store(buffers, updated)
        return y

    # The backends address their operands as plain memory. Anything else goes through a copy.
    given = x, weight, bias
    x = x.resolve_neg()
    weight = weight if weight is None else weight.contiguous()
    bias = bias if bias is None else bias.contiguous()
    if is_traced() or not _are_plain(buffers, x):
        y, updated = _ops.whiten(x, weight, bias, _as_plain(_guarded(buffers, settings), x), settings, rates)
        _store(buffers, updated)
        return y
    problem = pose(x.shape, x.stride(), settings, _dispatch.uses_kernels(x, weight, settings))
    if signature is not None and problem.kernels and all(map(operator.is_, given, (x, weight, bias))):
        _shortcut.remember(signature, problem)
    return apply(x, weight, bias, (problem, buffers, rates))


def _needs_plain_operations(x: Tensor) -> bool:
    """Exported graphs must run without this package, and function transforms must see every operation."""
    return is_exporting() or x.is_meta or is_transformed()


def _buffer_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _are_plain(buffers: Buffers, x: Tensor) -> bool:
    dtype = _buffer_dtype(x)
    for buffer in buffers:
        if buffer is not None and (buffer.dtype != dtype or not buffer.is_contiguous()):
            return False
    return True


def _as_plain(buffers: Buffers, x: Tensor) -> Buffers:
    return Buffers(
        *[None if buffer is None else buffer.to(_buffer_dtype(x)).contiguous() for buffer in buffers]
    )


def _guarded(buffers: Buffers, settings: Settings) -> Buffers:
    if not settings.criterion or not torch.compiler.is_compiling() or is_exporting():
        return buffers
    return Buffers(buffers.mean, _replay.read_once(buffers.matrix), buffers.var)


def _store(buffers: Buffers, updated: Buffers) -> None:
    for buffer, value in zip(buffers, updated, strict=True):
        if buffer is None or value is None:
            continue
        if torch._C._are_functorch_transforms_active() and not torch.compiler.is_compiling():
            _store_outside_transforms(buffer, value)
        else:
            buffer.detach().copy_(value.detach())


def _store_outside_transforms(buffer: Tensor, value: Tensor) -> None:
    """torch.func forbids changing a captured tensor, but no gradient flows through a statistic."""
    buffer, value = torch.func.debug_unwrap(buffer), torch.func.debug_unwrap(value)
    if buffer.shape != value.shape:
        raise RuntimeError(
            "A whitening layer cannot update one set of buffers from a vmap over several batches. "
            "Use eval(), or IterNorm or ZCANorm with track_running_stats=False."
        )
    with torch._C._DisableFuncTorch():
        buffer.detach().copy_(value.detach())
