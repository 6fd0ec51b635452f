"""Lets an eager call skip its checks and routing when one just like it has passed them.

Only calls to the kernels are remembered: elsewhere the arithmetic dwarfs the checks.
"""

from collections.abc import Hashable

from torch import Tensor

from . import _dispatch
from ._problem import Buffers, Problem
from ._tracing import is_traced, is_transformed

_REMEMBERED = 1024
_problems: dict[Hashable, Problem] = {}


def signature(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, buffers: Buffers, *choices: object
) -> Hashable | None:
    """All that the checks and the routing look at, but for the rates. None if there is no shortcut."""
    if is_traced() or is_transformed():
        return None
    try:
        found = [type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg(), *choices, *map(type, choices)]
        for tensor in (weight, bias, *buffers):
            found += (
                (None,)
                if tensor is None
                else (tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous())
            )
    except (AttributeError, RuntimeError):  # not a plain tensor, which the checks will say
        return None
    return tuple(found)


def find(signature: Hashable | None, x: Tensor) -> Problem | None:
    if signature is None:
        return None
    try:
        problem = _problems.get(signature)
    except TypeError:  # a choice that cannot be hashed, which the checks will name
        return None
    return problem if problem is not None and _dispatch.has_kernels(x.device) else None


def remember(signature: Hashable, problem: Problem) -> None:
    if len(_problems) >= _REMEMBERED:
        _problems.clear()
    _problems[signature] = problem
