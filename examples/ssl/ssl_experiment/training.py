"""The experiment: pretrain an encoder by one of the seven methods, and probe it."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from experiment_kit import checkpoints, networks
from experiment_kit.records import Record
from experiment_kit.run import Run

from . import methods
from .augment import NOISE_PER_VIEW, Augment, recipe
from .encoder import Encoder
from .evaluation import Evaluator
from .settings import Settings
from .step import CapturedStep, Step
from .trained import ENCODER, ENCODER_VERSION


class Pretraining(Run):
    MODEL_FILE, HEADLINE = ENCODER, "knn_top1"

    settings: Settings

    def build(self) -> None:
        settings, catalogue = self.settings, self.catalogue
        self.fit_batch_size(settings.batch_size, len(catalogue.train) + len(catalogue.unlabelled))
        self.augment = Augment(recipe(settings.method, catalogue.image_size))
        encoder = Encoder(settings, catalogue.image_size)
        if (smallest := self.augment.views[-1].size) < catalogue.image_size:
            networks.output_shape(encoder.backbone, settings.encoder, smallest)  # raises if it is too small
        context = methods.Context(
            catalogue.classes, distributed=settings.devices > 1, captured=self.options.graph
        )
        self.model = self.method = self.prepare_for_devices(
            methods.BY_NAME[settings.method](encoder, context)
        )
        self.record["features"] = encoder.width

    def set_up(self) -> None:
        self.augment.to(self.fabric.device)
        self.step = Step(self.fabric, self.method, self.augment, self.settings, self.options)
        self.optimizer = self.step.optimizer
        self.take_step: Callable[..., Tensor] = CapturedStep(self.step) if self.options.graph else self.step
        self.evaluator = Evaluator(self.fabric, self.method.encoder, self.augment, self.data, self.settings)

    def batches(self) -> Iterator[tuple[Tensor, ...]]:
        for epoch, skipped in self.epochs_left():
            self.method.start_epoch(epoch, self.epochs)
            indices = self.shuffled(epoch)[skipped:]
            yield from self.with_noise(self.data.train, indices, len(self.augment.views), NOISE_PER_VIEW)

    def train_on(self, *batch: Tensor) -> Tensor:
        return self.take_step(*batch)

    def evaluate_for_curve(self) -> Record:
        return self.evaluator.for_curve()

    def evaluate_final(self) -> Record:
        return self.evaluator.final()

    def final_weights(self) -> dict[str, Any]:
        weights, recalibrated = checkpoints.weights(self.method.encoder), self.evaluator.recalibrated
        changed = {} if recalibrated is None else checkpoints.changed_weights(recalibrated, weights)
        return {"format_version": ENCODER_VERSION, "encoder": weights, "recalibrated": changed}

    def extra_state(self) -> dict[str, Any]:
        return {"probes": self.evaluator.curve_probes}
