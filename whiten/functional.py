"""The layers as functions, in the manner of `torch.nn.functional.batch_norm`."""

from typing import Any

from torch import Tensor

from ._core import checkpointing, checks, route
from ._core.operands import Buffers
from ._core.route import Request
from ._core.sync import group_name
from ._linalg.polar import orthogonalize
from ._linalg.roots import inv_root, inv_sqrt, sqrt
from ._solvers.newton_schulz import MAX_T, PLAIN
from ._solvers.swbn import for_mode

__all__ = ["inv_root", "inv_sqrt", "iter_norm", "orthogonalize", "sqrt", "swbn"]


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
    solver = PLAIN[checks.integer("T", T, 0, MAX_T)]
    hyper = checks.hyperparameters(eps, momentum)
    checks.together("running_mean", running_mean, "running_wm", running_wm)
    ranks = group_name(sync and training, process_group)
    request = Request(solver, training, num_groups, channel_axis, fused, ranks)
    return route.whiten(request, x, weight, bias, Buffers(running_mean, running_wm), hyper)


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
    solver = for_mode(checks.criterion(criterion), training)
    hyper = checks.swbn_hyperparameters(x, eps, momentum, alpha, max_trace)
    checks.together("running_mean", running_mean, "running_var", running_var)
    checks.floating("whitening", whitening)
    request = Request(
        solver, training, None, channel_axis, fused, group_name(sync and training, process_group)
    )
    whiten = checkpointing.whiten if training else route.whiten
    return whiten(request, x, weight, bias, Buffers(running_mean, whitening, running_var), hyper)
