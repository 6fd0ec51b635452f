"""Takes a batch into the running statistics."""

import torch
from torch import Tensor

from ..._core.stages import Call, State


class Update:
    """Leaves alone the groups whose batch is not `finite`, which is None if all are."""

    def __init__(self, call: Call, state: State, finite: Tensor | None) -> None:
        self._call, self._state, self._finite = call, state, finite
        if call.buffers.mean is not None:
            share = call.hyper.share(state["count"], call.buffers.batches).expand(call.problem.groups)
            self.share = share if finite is None else torch.where(finite, share, 0)  # (G,)

    def blend(self, buffer: Tensor | None, value: Tensor) -> None:
        if buffer is not None:
            old = buffer.view(self._call.problem.groups, -1)
            old.lerp_(self._screened(value, old), self.share.to(old.dtype).unsqueeze(1))

    def replace(self, buffer: Tensor | None, value: Tensor) -> None:
        if buffer is not None:
            old = buffer.view(self._call.problem.groups, -1)
            old.copy_(self._screened(value, old))

    def finish(self, power: Tensor | None) -> None:
        """The mean, the power (G,) and the counts."""
        buffers, state = self._call.buffers, self._state
        self.blend(buffers.mean, state["shift"] + state["delta"])
        if power is not None and buffers.samples is not None:
            most = (state["count"] - 1).clamp_max_(self._call.problem.size)
            self.blend(buffers.power, torch.minimum(power.clamp_min_(0), most))
            buffers.samples.mul_(1 - self.share).addcmul_(state["count"], self.share.sign())
        if buffers.batches is not None:
            buffers.batches.add_(1 if self._finite is None else self._finite)

    def _screened(self, value: Tensor, old: Tensor) -> Tensor:
        value = value.reshape(old.shape).to(old.dtype)
        return value if self._finite is None else torch.where(self._finite.unsqueeze(1), value, old)
