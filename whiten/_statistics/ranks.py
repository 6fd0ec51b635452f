"""Statistics over several ranks: one collective between the moments and the solve, each way."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import compat
from .._core.problem import Problem


def group_name(sync: bool, process_group: Any) -> str:
    """The name of the group to synchronise over, or "" where there is only this process."""
    if not (sync and dist.is_available() and dist.is_initialized()):
        return ""
    group: Any = dist.group.WORLD if process_group is None else process_group
    return group.group_name if dist.get_world_size(group) > 1 else ""


def gather_objects(value: Any, name: str) -> list[Any]:
    """Every rank's value, in the order of the ranks of the group with this `group_name`."""
    if not name:
        return [value]
    group = compat.process_group(name)
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


@contextlib.contextmanager
def failing_together(task: str, name: str) -> Iterator[None]:
    """An error on one rank of the group with this `group_name` is one on all, so that none waits for it."""
    try:
        yield
    except Exception as error:
        gather_objects(repr(error), name)
        raise
    for rank, message in enumerate(gather_objects(None, name)):
        if message is not None:
            raise RuntimeError(f"{task} failed on rank {rank}: {message}")


def sum_in_place(tensor: Tensor, name: str) -> None:
    dist.all_reduce(tensor, group=compat.process_group(name))


def _gather(message: Tensor, name: str) -> Tensor:
    group = compat.process_group(name)
    messages = message.new_empty(group.size(), message.numel())
    dist.all_gather(list(messages.unbind()), message, group=group)
    return messages


def merge_moments(problem: Problem, count: Tensor, shift: Tensor, delta: Tensor, cov: Tensor) -> None:
    """Replaces this rank's moments by those of all ranks together. An empty rank brings zeros."""
    messages = _gather(_pack(count, shift, delta, cov), problem.recipe.process_group)
    merged = _merge(messages, problem.groups, problem.size)
    if problem.form.samples < 2:
        _check_total(merged[0])
    for local, total in zip((count, shift, delta, cov), merged, strict=True):
        local.copy_(total)


def centre(X: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The reference's moments of X (G, m, c) over all ranks, differentiably: Xc, count, mean, covariance."""
    groups, m, size = X.shape
    shift = X.detach().sum(1, keepdim=True) / max(m, 1)
    shifted = X - shift
    delta = shifted.sum(1, keepdim=True) / max(m, 1)
    Xc = shifted - delta
    message = _pack(X.new_ones(1) * m, shift, delta, Xc.mT @ Xc / max(m, 1))
    count, shift, delta, cov = _merge(_gather_differentiably(message, name, m), groups, size)
    shift, delta = shift.detach().unsqueeze(1), delta.unsqueeze(1)
    return X - shift - delta, count, shift + delta, cov


def _pack(*moments: Tensor) -> Tensor:
    return torch.cat([moment.flatten() for moment in moments])


def _merge(messages: Tensor, groups: int, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Count, shift, delta and covariance of the union.

    Sums of raw moments could be added by the collective itself, but would cancel at a large mean. With no
    sample at all the result is NaN, which leaves the running statistics alone.
    """
    channels = groups * size
    counts, shifts, deltas, covs = messages.split([1, channels, channels, channels * size], 1)
    count = counts.detach().sum(0)
    shares = counts.detach() / count
    shift = shifts.detach().index_select(0, counts.argmax(0))  # that of a rank which has samples
    means = torch.where(shares > 0, (shifts.detach() - shift) + deltas, 0)
    delta = (shares * means).sum(0)
    spread = (means - delta).view(-1, groups, size, 1)
    cov = (shares.view(-1, 1, 1, 1) * (covs.reshape(-1, groups, size, size) + spread * spread.mT)).sum(0)
    return count, shift.view(groups, size), delta.view(groups, size), cov


def _check_total(count: Tensor) -> None:
    """Waits for the device, so only a rank that has fewer than two samples itself should ask."""
    if count.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    if count.item() == 1:
        raise ValueError(
            "Expected more than 1 value per channel when training, got an input of 1 over all ranks"
        )


# The reference's collectives are operators, so that they compile, and have gradients of any order.


@torch.library.custom_op("whiten::gather", mutates_args=())
def _gather_differentiably(message: Tensor, name: str, samples: int) -> Tensor:
    messages = _gather(message, name)
    if samples < 2:
        _check_total(messages[:, 0].sum())
    return messages


@torch.library.custom_op("whiten::sum", mutates_args=())
def _sum_differentiably(tensor: Tensor, name: str) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    sum_in_place(total, name)
    return total


def _keep_name(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.group_name = inputs[1]


_gather_differentiably.register_fake(
    lambda message, name, samples: message.new_empty(compat.process_group(name).size(), message.numel())
)
_gather_differentiably.register_autograd(
    lambda ctx, gradient: (
        _sum_differentiably(gradient, ctx.group_name)[compat.process_group(ctx.group_name).rank()],
        None,
        None,
    ),
    setup_context=_keep_name,
)
_sum_differentiably.register_fake(lambda tensor, name: tensor.new_empty(tensor.shape))
_sum_differentiably.register_autograd(
    lambda ctx, gradient: (_sum_differentiably(gradient, ctx.group_name), None), setup_context=_keep_name
)
