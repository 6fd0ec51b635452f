"""The layers as functions, in the manner of `torch.nn.functional.batch_norm`."""

from typing import Any

import torch
from torch import Tensor

from . import _autograd, _checks, _problem, _reference, _replay, _route, _shortcut, _sync

__all__ = ["inv_sqrt", "iter_norm", "swbn"]


def iter_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_wm: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    T: int = 5,
    num_groups: int | None = None,
    channel_axis: int = 1,
    fused: bool = True,
    sync: bool = False,
    process_group: Any = None,
) -> Tensor:
    """Whitens x by T Newton-Schulz steps. `whiten.IterNorm` describes the arguments.

    With `training`, it uses the batch's statistics and updates `running_mean` (G, c, 1) and `running_wm`
    (G, c, c) in place. Without, it uses those two, or the batch's statistics if they are None.
    `num_groups` defaults to the G of `running_wm`, or 1.
    """
    T = _checks.integer("T", T, 0, _checks.MAX_T)
    return _decorrelate(
        _problem.ITER_NORM, T, x, running_mean, running_wm, weight, bias, training, momentum, eps,
        num_groups, channel_axis, fused, sync, process_group,
    )  # fmt: skip


def _decorrelate(
    solver: str,
    T: int,
    x: Tensor,
    running_mean: Tensor | None,
    running_wm: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    num_groups: int | None,
    channel_axis: int,
    fused: bool,
    sync: bool,
    process_group: Any,
) -> Tensor:
    """IterNorm and ZCANorm, which differ only in their solver."""
    rates = _problem.Rates(_checks.positive("eps", eps), _checks.momentum(momentum))
    buffers = _problem.Buffers(running_mean, running_wm)
    choices = solver, T, training, num_groups, channel_axis
    signature = _shortcut.signature(x, weight, bias, buffers, *choices) if fused and not sync else None
    if problem := _shortcut.find(signature, x):
        return _autograd.apply(x, weight, bias, (problem, buffers, rates))

    axis = _checks.activation(x, channel_axis)
    _checks.together("running_mean", running_mean, "running_wm", running_wm)
    groups = _checks.groups(_groups_of(running_wm) if num_groups is None else num_groups, x.shape[axis])
    _checks.operands(x, axis, groups, weight, bias, buffers, "running_wm")
    if training or running_wm is None:
        group = _sync.group_name(sync and training, process_group)
        settings = _problem.Settings(solver, groups, axis, T, "", group)
    else:
        settings = _problem.Settings(_problem.RUNNING, groups, axis)
    return _route.whiten(x, weight, bias, buffers, settings, rates, fused, signature)


def swbn(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    whitening: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.05,
    eps: float = 1e-8,
    *,
    criterion: str = "kl",
    alpha: float | Tensor = 1e-5,
    max_trace: float | None = None,
    channel_axis: int = 1,
    fused: bool = True,
    sync: bool = False,
    process_group: Any = None,
) -> Tensor:
    """Standardises x and multiplies it by `whitening` (G, c, c). `whiten.SWBN` describes the arguments.

    With `training`, it first steps `whitening`, and updates `running_mean` and `running_var` (C,), all in
    place. Without, it uses those two, or the batch's statistics if they are None. `weight` is (C,) or, for
    the dense affine, (G, c, c).
    """
    criterion, alpha = _checks.criterion(criterion), _checks.alpha(alpha)
    if isinstance(alpha, Tensor):
        _checks.floating("input", x)
        alpha = alpha.detach().to(x.device, torch.promote_types(x.dtype, torch.float32))
    rates = _problem.Rates(
        _checks.positive("eps", eps), _checks.momentum(momentum), alpha, _checks.max_trace(max_trace)
    )
    buffers = _problem.Buffers(running_mean, whitening, running_var)
    signature = None
    if fused and not sync and not torch.compiler.is_compiling() and not _replay.is_at_stake():
        signature = _shortcut.signature(x, weight, bias, buffers, criterion, training, channel_axis)
    if problem := _shortcut.find(signature, x):
        return _autograd.apply(x, weight, bias, (problem, buffers, rates))

    axis = _checks.activation(x, channel_axis)
    _checks.together("running_mean", running_mean, "running_var", running_var)
    _checks.floating("whitening", whitening)
    groups = _checks.groups(_groups_of(whitening), x.shape[axis])
    _checks.operands(x, axis, groups, weight, bias, buffers, "whitening")
    if training:
        settings = _problem.Settings(
            _problem.SWBN, groups, axis, 0, criterion, _sync.group_name(sync, process_group)
        )
    else:
        settings = _problem.Settings(_problem.SWBN if running_var is None else _problem.RUNNING, groups, axis)
    return _route.whiten(x, weight, bias, buffers, settings, rates, fused, signature)


def inv_sqrt(a: Tensor, T: int = 5) -> Tensor:
    """The inverse square root of symmetric positive definite matrices (..., n, n), by T Newton-Schulz steps.

    It is differentiable to any order. An eigenvalue λ has converged once 2.25^T exceeds about 10 tr(a)/λ;
    smaller ones get a gain of at most 1.5^T/√tr(a).
    """
    _checks.floating("a", a)
    T = _checks.integer("T", T, 0, _checks.MAX_T)
    if a.dim() < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a must hold square matrices (..., n, n), got shape {tuple(a.shape)}")
    dtype = _reference.working_dtype(a, torch.promote_types(a.dtype, torch.float32))
    return _reference.newton_schulz(a.to(dtype), T).to(a.dtype)


def _groups_of(matrix: Any) -> int:
    return int(matrix.shape[0]) if isinstance(matrix, Tensor) and matrix.dim() == 3 else 1
