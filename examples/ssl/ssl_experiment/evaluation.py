"""Probe accuracies and feature metrics, under each of the evaluations that a record keeps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from experiment_kit import networks
from experiment_kit.data import Data, Images
from experiment_kit.errors import Diverged
from whiten import SWBN, Whitener, metrics

from .augment import Augment
from .encoder import Encoder, last_layer
from .probes import LinearProbes, knn_scores
from .settings import Settings

FeatureMap = Callable[[Tensor], Tensor]

WHITENESS_BATCHES = 4
CALIBRATION_IMAGES = 4096  # for the layers of --norm, each of which takes a pass; the last layer has them all


class Evaluator:
    def __init__(
        self, fabric: Fabric, encoder: Encoder, augment: Augment, data: Data, settings: Settings
    ) -> None:
        self.fabric, self.encoder, self.augment = fabric, encoder, augment
        self.data, self.settings = data, settings
        self.curve_evaluations = ["running"] + ["batch"] * (settings.whiten != "none")
        self.curve_probes = self._new_probes(self.curve_evaluations)
        self.recalibrated: Encoder | None = None  # made at the end, if the encoder has a whitening layer

    def for_curve(self) -> dict[str, Any]:
        """As in the paper's code: one linear probe, trained a little further at each evaluation."""
        epochs, limit = self.settings.curve_probe_epochs, self.settings.curve_images
        return self._evaluate(self.curve_evaluations, self.curve_probes, epochs, limit)

    def final(self) -> dict[str, Any]:
        """As in the paper's text: a new linear probe on the frozen encoder, with all images."""
        evaluations = self.curve_evaluations + ["whitener"] * (self.data.labelled > 1)
        probes = self._new_probes(evaluations)
        return self._evaluate(evaluations, probes, self.settings.probe_epochs, None, recalibrate=True)

    def _new_probes(self, evaluations: list[str]) -> LinearProbes:
        return LinearProbes(len(evaluations), self.encoder.width, self.data.classes, self.fabric.device)

    @torch.no_grad()
    def _evaluate(
        self,
        evaluations: list[str],
        probes: LinearProbes,
        epochs: int,
        limit: int | None,
        recalibrate: bool = False,
    ) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)  # all runs are judged on the same batches
        # Shuffled, because whitening a batch of one class would remove what tells it from the others.
        test_order = torch.randperm(len(self.data.test), generator=generator)[:limit]
        train_order = torch.randperm(self.data.labelled, generator=generator)[:limit]
        encoder = networks.for_evaluation(self.encoder)
        # Without labels, only the last evaluation reads the training images.
        pooled_train = cache(partial(self._pooled, encoder.backbone, self.data.train, train_order))
        maps = [self._feature_map(kind, encoder.whitening, pooled_train) for kind in evaluations]
        test = _stacked(maps, self._pooled(encoder.backbone, self.data.test, test_order))
        results = [self._describe(features) for features in test]
        if self.data.classes > 1:
            train_labels, test_labels = self.data.train.labels[train_order], self.data.test.labels[test_order]
            train = _stacked(maps, pooled_train())
            probes.fit(train, train_labels, epochs, generator)
            for stack, linear in enumerate(probes.scores(test)):
                knn = knn_scores(train[stack], train_labels, test[stack], self.data.classes)
                for name, scores in (("linear", linear), ("knn", knn)):
                    for top in (1, 5):
                        accuracy = networks.accuracy(scores, test_labels, top)
                        results[stack][f"{name}_top{top}"] = round(accuracy, 4)
        if recalibrate and (self.settings.whiten, self.settings.norm) != ("none", "batchnorm"):
            self.recalibrated = self._recalibrate(encoder, train_order, pooled_train())
        return {"running": results[0], "batch": results[0]} | dict(zip(evaluations, results, strict=True))

    def _feature_map(self, evaluation: str, layer: nn.Module, train: Callable[[], Tensor]) -> FeatureMap:
        """From the backbone's pooled output to the features, given the last layer in evaluation mode."""
        if evaluation == "whitener":
            return nn.Sequential(layer, Whitener().fit(_require_finite(layer(train()))))
        if evaluation == "batch":
            own = networks.for_evaluation(layer).train()
            if isinstance(own, SWBN):
                own.alpha = 0.0  # or it would learn from the test images
            return lambda pooled: torch.cat([own(batch) for batch in self._split(pooled)])
        return layer

    def _recalibrate(self, encoder: Encoder, order: Tensor, pooled: Tensor) -> Encoder:
        """Give `encoder` the statistics of the training images, whose `pooled` output it has now."""
        if self.settings.norm != "batchnorm":
            batches = list(self._inputs(self.data.train, order[:CALIBRATION_IMAGES]))
            encoder.backbone = networks.recalibrated(encoder.backbone, batches)
            pooled = self._pooled(encoder.backbone, self.data.train, order)
        if self.settings.whiten != "none":
            source = encoder.whitening
            if self.settings.whiten == "iternorm-published":  # ours is the same function, and has its buffers
                source = last_layer(replace(self.settings, whiten="iternorm"), encoder.width)
                source.to(pooled.device)
            state = networks.recalibrated(source, self._split(pooled)).state_dict()
            encoder.whitening.load_state_dict({name: state[name] for name in encoder.whitening.state_dict()})
        return encoder

    def _pooled(self, backbone: nn.Module, images: Images, order: Tensor) -> Tensor:
        with self.fabric.autocast():
            return _require_finite(torch.cat([backbone(x) for x in self._inputs(images, order)]).float())

    def _inputs(self, images: Images, order: Tensor) -> Iterator[Tensor]:
        # The backbone treats each image on its own here, and a GPU idles on batches of the training size.
        at_once = self.settings.batch_size * (1 if self.fabric.device.type == "cpu" else 4)
        return (self.augment.plain(pixels) for pixels, _ in images.batches(order.split(at_once)))

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Batches of at least the training size: a small last one would be whitened badly."""
        return rows.tensor_split(max(1, len(rows) // self.settings.batch_size))

    def _describe(self, features: Tensor) -> dict[str, Any]:
        # The triangular factor has the same singular values, and is far smaller to decompose three times.
        features = features.cpu().double() if features.device.type == "mps" else features.double()
        factor = torch.linalg.qr(features, mode="r").R.cpu()
        batches = self._split(features)[:WHITENESS_BATCHES]
        return {
            "correlation": metrics.mean_abs_correlation(features),
            "std": metrics.mean_std(features),
            "anisotropy": metrics.anisotropy(factor),
            "rank": metrics.rank(factor),
            "effective_rank": metrics.effective_rank(factor),
            "whiteness": fmean(metrics.whiteness(batch.cpu()) for batch in batches),
        }


def _stacked(maps: list[FeatureMap], pooled: Tensor) -> Tensor:
    """(evaluations, n, width)"""
    return _require_finite(torch.stack([to_features(pooled) for to_features in maps]))


def _require_finite(features: Tensor) -> Tensor:
    if not features.isfinite().all():
        raise Diverged("the features are not finite")
    return features
