"""The experiment: train on episodes of the training classes, and test on episodes of classes never seen."""

import math
from collections.abc import Iterable, Iterator

import torch
from scipy import stats
from torch import Tensor, nn

from experiment_kit import imaging, networks
from experiment_kit.data import Images
from experiment_kit.records import Record
from experiment_kit.scheduled import ScheduledRun

from .models import Learner, split_episodes
from .settings import RECIPES, Settings

HALVINGS = 10  # of Adam's rate: every 30 epochs of 300
CAN_RATES = ((80 / 90, 0.0024), (70 / 90, 0.012), (60 / 90, 0.06), (0, 1))  # from this share of the run on
IMAGES_AT_ONCE, EPISODES_AT_ONCE = 256, 10  # in evaluation


class FewShot(ScheduledRun):
    settings: Settings
    noise_per_image = imaging.SHIFT_NOISE

    def build(self) -> None:
        self.recipe, full = self.settings.recipe, RECIPES[self.settings.method]
        self.steps_per_epoch = self.recipe.steps_per_epoch
        self.full_steps = full.epochs * full.steps_per_epoch
        self.crop = self.catalogue.image_size
        self.model = self.prepare_for_devices(Learner(self.settings, self.catalogue.classes, self.crop))
        self.ways = self.settings.train_ways or self.settings.ways
        self.images_per_class = self.settings.shots + self.recipe.queries
        self.record["chance"] = 100 / self.settings.ways

    def new_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        rate, decay = self.recipe.lr, self.recipe.weight_decay
        if self.settings.method == "can":
            return torch.optim.SGD(parameters, rate, momentum=0.9, nesterov=True, weight_decay=decay)
        return torch.optim.Adam(parameters, rate, weight_decay=decay)

    def rate_share(self, progress: float) -> float:
        if self.settings.method == "can":
            return next(share for start, share in CAN_RATES if progress >= start)
        return 0.5 ** sum(progress >= part / HALVINGS for part in range(1, HALVINGS))

    def batches(self) -> Iterator[tuple[Tensor, ...]]:
        count = self.steps_per_epoch * self.recipe.episodes_per_step
        for epoch, skipped in self.epochs_left():
            generator = self.generator("episodes", epoch)
            episodes = draw_episodes(
                self.data.train.labels, count, self.ways, self.images_per_class, generator
            )
            steps = episodes.view(self.steps_per_epoch, -1)[skipped:]
            yield from self.with_noise(self.data.train, steps, self.noise_per_image)

    def augmented(self, pixels: Tensor, noise: Tensor) -> Tensor:
        return self.plain(imaging.shift_and_flip(pixels, noise) if self.settings.method == "can" else pixels)

    def loss(self, *batch: Tensor) -> Tensor:
        pixels, labels, noise = batch
        return self.wrapped(self.augmented(pixels, noise), labels.view(-1, self.ways, self.images_per_class))

    def evaluate_for_curve(self) -> Record:
        learner, images = networks.for_evaluation(self.model), self.data.val or self.data.test
        return {"running": self._test(learner, images, self.settings.curve_episodes)}

    def evaluate_final(self) -> Record:
        learner, episodes = networks.for_evaluation(self.model), self.settings.test_episodes
        results = {"running": self._test(learner, self.data.test, episodes)}
        if self.settings.calibration_images:
            learner.backbone = networks.recalibrated(
                learner.backbone, self.calibration_batches(IMAGES_AT_ONCE)
            )
            self.recalibrated = learner
            results["recalibrated"] = self._test(learner, self.data.test, episodes)
        return results

    def _test(self, learner: Learner, images: Images, count: int) -> Record:
        """No image's map depends on another's here, so each is computed once for all episodes."""
        with self.fabric.autocast():
            batches = images.batches(torch.arange(len(images)).split(IMAGES_AT_ONCE))
            maps = torch.cat([learner.backbone(self.plain(pixels)) for pixels, _ in batches])
        ways, shots = self.settings.ways, self.settings.shots
        generator = torch.Generator().manual_seed(0)  # all runs are judged on the same episodes
        episodes = draw_episodes(images.labels, count, ways, shots + self.settings.test_queries, generator)
        accuracies = []
        for some in episodes.split(EPISODES_AT_ONCE):
            support, queries, answers = split_episodes(maps[some].float(), shots)
            for scores, right in zip(learner.head(support, queries), answers, strict=True):
                accuracies.append(networks.accuracy(scores, right, top=1))
        margin = stats.t.ppf(0.975, count - 1) * stats.sem(accuracies)
        results = {"top1": round(math.fsum(accuracies) / count, 4), "top1_margin": round(float(margin), 4)}
        return results | networks.swbn_movement(learner)


def draw_episodes(labels: Tensor, count: int, ways: int, images: int, generator: torch.Generator) -> Tensor:
    """Indices (count, ways, images). No class and no image appears twice in an episode."""
    labels = labels.cpu()
    classes = labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist())

    def some(population: int, size: int) -> Tensor:
        return torch.randperm(population, generator=generator)[:size]

    drawn = [classes[index] for _ in range(count) for index in some(len(classes), ways).tolist()]
    return torch.stack([members[some(len(members), images)] for members in drawn]).view(count, ways, images)
