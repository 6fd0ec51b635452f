"""Lets activation checkpointing repeat an SWBN call with the matrix of that call.

SWBN steps its matrix on every call, so a naive recomputation would whiten with a later one and give wrong
gradients. Calls that may be repeated are recorded, and a call made during backward looks its original up by
a sample of its input. Calls outside a checkpoint record nothing.
"""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_REMEMBERED_CALLS = 64  # for each layer; enough for many crops or micro-batches ahead of their backward
_FINGERPRINT_SIZE = 256
_TOLERANCE = 1e-2  # relative: the layers before this one may not repeat bit for bit
_REMEDY = "Keep this layer out of the checkpointed function, or use IterNorm, which has no such state."


@dataclass
class _Call:
    shape: torch.Size
    fingerprint: Tensor
    position: int  # in autograd's numbering: no later than the node that will trigger its recomputation
    whitening: Tensor | None = None
    repeated_by: tuple[int, int] | None = None


_calls = WeakIdKeyDictionary()  # a `whitening` buffer → its recent calls


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _in_reentrant_checkpoint() -> bool:
    """An autograd.Function's forward turns off forward-mode differentiation too; `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_at_stake() -> bool:
    """Whether a call made now may be repeated, or is the repetition."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or in_backward() or _in_reentrant_checkpoint()


def begin(x: Tensor, whitening: Tensor) -> _Call:
    """Opens the record of a call. The caller puts a copy of the stepped matrix in it."""
    reentrant = _in_reentrant_checkpoint()
    call = _Call(x.shape, _fingerprint(x), torch.autograd._get_sequence_nr() - reentrant)
    pending = (earlier for earlier in _calls.get(whitening, ()) if earlier.repeated_by is None)
    _calls[whitening] = deque([*pending, call], _REMEMBERED_CALLS)
    return call


def recall(x: Tensor, whitening: Tensor) -> Tensor:
    """The matrix with which the call that is now being repeated whitened x."""
    calls = [
        call for call in _calls.get(whitening, ()) if call.shape == x.shape and call.whitening is not None
    ]
    if len(calls) > 0:
        fingerprint = _fingerprint(x)
        distances = [(call.fingerprint - fingerprint).abs().sum() for call in calls]
        *found, scale = torch.stack([*distances, fingerprint.abs().sum()]).tolist()
        best = min(min(found), _TOLERANCE * scale)
        calls = [call for call, distance in zip(calls, found, strict=True) if distance <= best]

    node = torch._C._current_autograd_node()
    now = torch._C._current_graph_task_id(), node._sequence_nr() if node is not None else -1
    if len(calls) > 1:  # the same input more than once: the latest that is not after this checkpoint
        calls = [call for call in calls if call.position <= now[1]][-1:]
        if calls and calls[0].repeated_by == now:
            raise RuntimeError(
                "SWBN got the same input twice in one checkpointed function, and cannot tell which call is "
                f"being recomputed. {_REMEDY}"
            )
    if not calls:
        raise RuntimeError(
            f"SWBN is being recomputed during backward, but none of its last {_REMEMBERED_CALLS} pending "
            f"calls had this input, so the matrix that it used is unknown. {_REMEDY}"
        )
    calls[0].repeated_by = now
    assert calls[0].whitening is not None
    return calls[0].whitening


def _fingerprint(x: Tensor) -> Tensor:
    # A large prime stride visits all axes, whatever their sizes.
    index = torch.arange(min(_FINGERPRINT_SIZE, x.numel()), device=x.device) * 2654435761 % max(x.numel(), 1)
    return x.detach().take(index).float().nan_to_num(0.0, 0.0, 0.0)


@torch.library.custom_op("whiten::read_once", mutates_args=())
def read_once(whitening: Tensor) -> Tensor:
    """A copy of the matrix for a compiled graph, which keeps no records and so cannot be repeated."""
    if in_backward():
        raise RuntimeError(
            "A compiled SWBN is being recomputed during backward, and the matrix that it used is unknown. "
            + _REMEDY
        )
    return whitening.clone()


read_once.register_fake(torch.empty_like)
