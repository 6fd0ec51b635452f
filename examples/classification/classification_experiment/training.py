"""The experiment: train a classifier, from the start or from pretrained weights."""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiment_kit import imaging, networks
from experiment_kit.records import Record
from experiment_kit.scheduled import ScheduledRun

from . import models
from .settings import RECIPES, Settings

MOMENTUM = 0.9
CROP_AREA = (0.08, 1.0)  # of the ImageNet recipe


class Classification(ScheduledRun):
    settings: Settings

    def build(self) -> None:
        self.recipe = RECIPES[self.settings.recipe]
        self.crop = round(self.recipe.crop_share * self.catalogue.image_size)
        self.full_steps = None if self.recipe.pretrained else self.recipe.steps
        self.shifts = self.settings.recipe != "imagenet"
        self.noise_per_image = imaging.SHIFT_NOISE if self.shifts else imaging.CROP_NOISE + 1
        self.fit_batch_size(self.settings.images_per_step, len(self.catalogue.train))
        self.model = self.prepare_for_devices(models.build(self.settings, self.catalogue.classes, self.crop))
        if self.recipe.pretrained:
            self.mean, self.std = (self.model.pretrained_cfg[name] for name in ("mean", "std"))

    def new_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        rate, decay = self.settings.lr, self.settings.weight_decay
        if self.recipe.pretrained:  # SGD fine-tunes timm's ResNet-18 far more slowly
            return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)
        return torch.optim.SGD(parameters, rate, MOMENTUM, weight_decay=decay)

    def rate_share(self, progress: float) -> float:
        return 0.1 ** sum(progress >= drop for drop in self.recipe.rate_drops)

    def batches(self) -> Iterator[tuple[Tensor, ...]]:
        for epoch, skipped in self.epochs_left():
            yield from self.with_noise(self.data.train, self.shuffled(epoch)[skipped:], self.noise_per_image)

    def augmented(self, pixels: Tensor, noise: Tensor) -> Tensor:
        if self.shifts:
            images = imaging.shift_and_flip(pixels, noise) / 255
        else:
            boxes = imaging.crop_boxes(noise[:, 1:], pixels.shape[-1], CROP_AREA)
            images = imaging.resized_crop(pixels / 255, boxes, noise[:, 0] < 0.5, self.crop)
        return self.normalise.normalise(images)

    def loss(self, *batch: Tensor) -> Tensor:
        pixels, labels, noise = batch
        return F.cross_entropy(self.wrapped(self.augmented(pixels, noise)), labels)

    def evaluate_for_curve(self) -> Record:
        return {"running": self._test(networks.for_evaluation(self.model), self.settings.curve_images)}

    def evaluate_final(self) -> Record:
        results = {"running": self._test(networks.for_evaluation(self.model), None)}
        if self.settings.calibration_images:
            self.recalibrated = networks.recalibrated(self.model, self.calibration_batches(self.batch_size))
            results["recalibrated"] = self._test(self.recalibrated, None)
        return results

    def _test(self, model: nn.Module, limit: int | None) -> Record:
        # Shuffled, so that `limit` takes images of every class. All runs see the same.
        order = torch.randperm(len(self.data.test), generator=torch.Generator().manual_seed(0))[:limit]
        batches = self.data.test.batches(order.split(self.batch_size))
        with self.fabric.autocast():
            scores = torch.cat([model(self.plain(pixels)) for pixels, _ in batches]).float()
        labels = self.data.test.labels[order]
        loss = F.cross_entropy(scores, labels).item()
        accuracies = {f"top{top}": round(networks.accuracy(scores, labels, top), 4) for top in (1, 5)}
        return accuracies | {"loss": loss if math.isfinite(loss) else None} | networks.swbn_movement(model)
