"""One training step, from uint8 images to updated weights: eager, compiled, or replayed as a CUDA graph."""

from contextlib import nullcontext
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor

from experiment_kit.settings import Options

from .augment import GLOBAL_VIEWS, Augment
from .branches import Branches
from .methods import Method
from .settings import Settings


class Step:
    def __init__(
        self, fabric: Fabric, method: Method, augment: Augment, settings: Settings, options: Options
    ) -> None:
        self.fabric, self.method = fabric, method
        # Outside a graph the host could not feed several streams, and a compiled model cannot switch them.
        self.branches: Any = nullcontext
        if options.graph and not options.compile:
            self.branches = Branches(method, len(augment.views) + GLOBAL_VIEWS).open
        self.augment: Any = torch.compile(augment, dynamic=False) if options.compile else augment
        model: Any = torch.compile(method, dynamic=False) if options.compile else method
        self.model = fabric.setup_module(model)
        self.optimizer = torch.optim.AdamW(
            [parameter for parameter in method.parameters() if parameter.requires_grad],
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=options.graph and fabric.device.type == "cuda",
        )

    def __call__(self, pixels: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        """Train on one batch and return its loss, without waiting for the device."""
        self.method.before_step()
        with self.branches():
            outputs = self.model(self.augment(pixels, noise))
        loss = self.method.loss(outputs, labels)
        self.fabric.backward(loss)
        for parameter in self.method.frozen():
            parameter.grad = None
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class CapturedStep:
    """Replays a `Step` as one CUDA graph, so that a step costs the host a few launches, not thousands.

    The warm-up steps are ordinary training steps and capturing computes nothing, so no batch is used twice
    or lost. The loss that it returns is overwritten by the next call.
    """

    WARM_UP_STEPS = 3  # for compilation, cuDNN's search and the optimiser's state

    graph: torch.cuda.CUDAGraph | None
    warmed_up: int
    frozen: int

    def __init__(self, step: Step) -> None:
        self.step = step
        self.stream = torch.cuda.Stream()
        self._start_over()

    def __call__(self, *inputs: Tensor) -> Tensor:
        if len(self.step.method.frozen()) != self.frozen:  # the optimiser's launches are about to change
            self._start_over()
        if self.warmed_up < self.WARM_UP_STEPS:
            self.warmed_up += 1
            return self._warm_up(inputs)
        if self.graph is None:
            self.inputs = [tensor.clone() for tensor in inputs]
            self.graph = torch.cuda.CUDAGraph()
            # thread_local lets a DataLoader go on pinning memory meanwhile.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.loss = self.step(*self.inputs)
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        self.graph.replay()
        return self.loss

    def _start_over(self) -> None:
        torch.cuda.synchronize()  # the old graph may still be running
        self.graph = None
        self.warmed_up = 0
        self.frozen = len(self.step.method.frozen())

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Tensor:
        # On the stream of the capture, since libraries and autograd tie what they set up to a stream.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.step(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss
