"""A run of the SWBN paper's kind: BatchNorm replaced throughout a network, and a falling learning rate."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from . import checkpoints, networks
from .imaging import Normalise, central
from .run import Run

# The paper's alpha, which is 1e-4 times CIFAR's learning rate, and the largest that a short run is given.
ALPHA, MAX_ALPHA = 1e-5, 0.1


class ScheduledRun(Run):
    crop: int  # the side of the network's input
    full_steps: (
        int | None
    )  # of the paper's recipe; None where there is no paper, and SWBN's alpha is constant
    noise_per_image: int  # the uniform numbers that `augmented` takes

    @abstractmethod
    def new_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer: ...

    @abstractmethod
    def rate_share(self, progress: float) -> float:
        """The learning rate over the first one, when this share of the run is done."""

    @abstractmethod
    def augmented(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """The network's input for training."""

    @abstractmethod
    def loss(self, *batch: Tensor) -> Tensor:
        """Through `wrapped`, which is `model` with its autocast, compilation and gradient averaging."""

    def set_up(self) -> None:
        self.normalise = Normalise(self.mean, self.std).to(self.fabric.device)
        model: Any = torch.compile(self.model, dynamic=False) if self.options.compile else self.model
        self.wrapped = self.fabric.setup_module(model)
        self.optimizer = self.new_optimizer(self.model.parameters())
        self.recalibrated: nn.Module | None = None
        self.swbn_layers = networks.swbn_layers(self.model)
        if self.swbn_layers:
            self.first_alpha = self.record["swbn_alpha"] = self._first_alpha()

    def _first_alpha(self) -> float:
        if self.settings.swbn_alpha or not self.full_steps:
            return float(self.swbn_layers[0].alpha)
        # At the paper's alpha a short run would leave SWBN's matrices at the identity, and measure BatchNorm.
        return min(MAX_ALPHA, ALPHA * max(1, self.full_steps / self.total_steps))

    def train_on(self, *batch: Tensor) -> Tensor:
        share = self.rate_share(self.done / self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = share * self.optimizer.defaults["lr"]
        for layer in self.swbn_layers:
            layer.alpha = (share if self.full_steps else 1) * self.first_alpha
        loss = self.loss(*batch)
        self.fabric.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def plain(self, pixels: Tensor) -> Tensor:
        """The network's input for evaluation."""
        return self.normalise.plain(central(pixels, self.crop))

    def calibration_batches(self, size: int) -> Iterable[Tensor]:
        """The same training images for every run. They are read once, and stay uint8 between passes.

        They are augmented, since the weights were learnt on the statistics of augmented images.
        """
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(self.data.labelled, generator=generator)[: self.settings.calibration_images]
        noise = torch.rand(len(order), self.noise_per_image, generator=generator).to(self.fabric.device)
        images = [pixels for pixels, _ in self.data.train.batches(order.split(size))]
        return _Mapped(self.augmented, list(zip(images, noise.split(size), strict=True)))

    def final_weights(self) -> dict[str, Any]:
        weights = checkpoints.weights(self.model)
        changed = (
            None if self.recalibrated is None else checkpoints.changed_weights(self.recalibrated, weights)
        )
        return {"model": weights, "recalibrated": changed}

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"crop": self.crop}


@dataclass
class _Mapped:
    """Unlike `starmap`, it can be read again."""

    function: Callable[[Tensor, Tensor], Tensor]
    items: list[tuple[Tensor, Tensor]]

    def __iter__(self) -> Iterator[Tensor]:
        return starmap(self.function, self.items)
