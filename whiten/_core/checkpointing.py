"""Lets activation checkpointing repeat an SWBN call with the matrix of that call.

SWBN steps its matrix on every call, so a naive recomputation would whiten with a later one and give wrong
gradients. Calls that may be repeated are recorded, and a call made during backward looks its original up by
a sample of its input. A record lives only as long as whatever could start its recomputation.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._solvers.swbn import Standardise
from . import compat
from .operands import Buffers, Hyperparameters
from .problem import Recipe, Source

_REENTRANT_CALLS = 64  # for each layer; enough for many crops or micro-batches ahead of their backward
_FINGERPRINT_SIZE = 256
_TOLERANCE = 1e-2  # relative: the layers before this one may not repeat bit for bit
_REMEDY = "Keep this layer out of the checkpointed function, or use IterNorm, which has no such state."


@dataclass(eq=False)
class _Call:
    shape: torch.Size
    fingerprint: Tensor
    position: int  # in autograd's numbering: no later than the node that will trigger its recomputation
    whitening: Tensor | None  # None once it has been let go
    repeated_by: tuple[int, int] | None = None
    nodes: set[int] = field(default_factory=set)  # all that have repeated it


@dataclass
class _History:
    calls: list[weakref.ref[_Call]] = field(default_factory=list)  # oldest first
    # The latest of those that have no graph to keep them alive.
    reentrant: deque[_Call] = field(default_factory=lambda: deque(maxlen=_REENTRANT_CALLS))

    def pending(self) -> list[_Call]:
        return [call for reference in self.calls if (call := reference()) is not None]


_histories = WeakIdKeyDictionary()  # by `whitening` buffer


def may_be_repeated() -> bool:
    """Whether this call may be inside a checkpoint of either kind, or is itself the repetition."""
    if torch.compiler.is_compiling():
        return not compat.is_exporting()
    return compat.backward_number() != -1 or compat.in_function_forward() or compat.has_saved_tensor_hooks()


def whiten(
    run: Callable[..., Tensor],
    recipe: Recipe,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    buffers: Buffers,
    hyper: Hyperparameters,
    fused: bool,
) -> Tensor:
    """`run` on the other arguments, for a training call of SWBN that `may_be_repeated`."""
    whitening = buffers.matrix
    assert whitening is not None
    if torch.compiler.is_compiling():
        stepped = _read_once(whitening)
        y = run(recipe, x, weight, bias, Buffers(buffers.mean, stepped, *buffers[2:]), hyper, fused)
        whitening.detach().copy_(stepped)
        return y
    if isinstance(x, Tensor) and x.numel() == 0 and recipe.source is not Source.RANKS:
        return run(recipe, x, weight, bias, buffers, hyper, fused)
    if compat.backward_number() != -1:
        recipe, buffers = (
            recipe._replace(solver=Standardise()),
            buffers._replace(matrix=_recall(x, whitening)),
        )
        return run(recipe, x, weight, bias, buffers, hyper, fused)
    position = compat.next_node_number() - compat.in_function_forward()
    y = run(recipe, x, weight, bias, buffers, hyper, fused)
    _record(_Call(x.shape, _fingerprint(x), position, whitening.clone()), y, whitening)
    return y


def _record(call: _Call, y: Tensor, whitening: Tensor) -> None:
    history = _histories.setdefault(whitening, _History())
    # A reentrant call that has been repeated is over, unless its graph was retained. Its record stays, so
    # that a second backward cannot take a later call with the same input for it.
    for earlier in history.reentrant:
        if earlier.repeated_by is not None:
            earlier.whitening = None
    history.calls = [weakref.ref(each) for each in (*history.pending(), call)]
    if compat.in_function_forward():
        history.reentrant.append(call)
    elif (hook := compat.checkpoint_hook()) is not None:  # every tensor that the checkpoint dropped holds it
        vars(hook).setdefault("whiten_calls", []).append(call)
    elif y.grad_fn is not None:  # other hooks, which may recompute as well
        y.grad_fn.metadata["whiten_call"] = call  # type: ignore[index]


def _recall(x: Tensor, whitening: Tensor) -> Tensor:
    """The matrix with which the call that is now being repeated whitened x."""
    calls = [call for call in _histories.get(whitening, _History()).pending() if call.shape == x.shape]
    if len(calls) > 0:
        fingerprint = _fingerprint(x)
        others = torch.stack([*(call.fingerprint for call in calls), torch.zeros_like(fingerprint)])
        *found, scale = (others - fingerprint).abs().sum(1).tolist()
        best = min(min(found), _TOLERANCE * scale)
        calls = [call for call, distance in zip(calls, found, strict=True) if distance <= best]

    now = compat.backward_number(), compat.running_node_number()
    calls = [call for call in calls if call.whitening is not None or now[1] in call.nodes]
    if len(calls) > 1:  # the same input more than once: the latest that is not after this checkpoint
        calls = [call for call in calls if call.position <= now[1]][-1:]
        if calls and calls[0].repeated_by == now:
            raise RuntimeError(
                "SWBN got the same input twice in one checkpointed function, and cannot tell which call is "
                f"being recomputed. {_REMEDY}"
            )
    if not calls:
        raise RuntimeError(
            "SWBN is being recomputed during backward, but none of its pending calls (if reentrant, the last "
            f"{_REENTRANT_CALLS}) had this input, so the matrix that it used is unknown. {_REMEDY}"
        )
    if calls[0].whitening is None:
        raise RuntimeError(
            "SWBN has been called since the first backward through this reentrant checkpoint, and no longer "
            "has the matrix that it used. Pass use_reentrant=False."
        )
    calls[0].repeated_by = now
    calls[0].nodes.add(now[1])
    return calls[0].whitening


def _fingerprint(x: Tensor) -> Tensor:
    # A large prime stride visits all axes, whatever their sizes.
    index = torch.arange(min(_FINGERPRINT_SIZE, x.numel()), device=x.device) * 2654435761 % max(x.numel(), 1)
    return x.detach().take(index).float().nan_to_num(0.0, 0.0, 0.0)


@torch.library.custom_op("whiten::read_once", mutates_args=())
def _read_once(whitening: Tensor) -> Tensor:
    """A copy of the matrix for a compiled graph, which keeps no records and so cannot be repeated."""
    if compat.backward_number() != -1:
        raise RuntimeError(
            "A compiled SWBN is being recomputed during backward, and the matrix that it used is unknown. "
            + _REMEDY
        )
    return whitening.clone()


_read_once.register_fake(torch.empty_like)
