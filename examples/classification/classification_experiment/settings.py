"""The command line of train.py. The defaults are the CIFAR recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from experiment_kit.catalogue import Catalogue, find_images
from experiment_kit.errors import UserError, note
from experiment_kit.settings import (
    NORM_SETTINGS,
    NORMS,
    POSITIVE,
    Options,
    RunParser,
    RunSettings,
    flag,
    number,
    require_even_split,
)


class Recipe(NamedTuple):
    batch_size: int
    epochs: int | None  # None where the length is in steps
    steps: int  # on the recipe's own data
    rate_drops: tuple[float, ...]  # the shares of the run at which the rate is divided by 10
    largest_image: int
    crop_share: float  # of the stored square's side, which the network sees
    pretrained: bool = False


RECIPES = {
    "cifar": Recipe(128, None, 64_000, (1 / 2, 3 / 4), 224, 1),
    "imagenet": Recipe(256, 90, 450_360, (1 / 3, 2 / 3), 256, 224 / 256),
    "fine-tune": Recipe(32, None, 400, (1 / 2, 3 / 4), 224, 1, pretrained=True),
}
FINE_TUNE = {"model": "resnet18", "lr": 1e-3, "calibration_images": 0}
QUICK = {"image_size": 32, "limit": 2000, "batch_size": 64, "steps": 60, "calibration_images": 256}


@dataclass(frozen=True)
class Settings(RunSettings):
    SCRIPT = Path(__file__).parents[1] / "train.py"
    RECORD_FORMAT = "whiten-classification-record"
    CHOICES = MappingProxyType(
        {"norm": tuple(NORMS), "norm_layers": ("all", "first-and-last"), "recipe": tuple(RECIPES)}
    )
    EXPERIMENT = ("model",)
    VARIANT = (*NORM_SETTINGS, "norm_layers")
    IN_NAME = ("model", "norm")

    model: str = "cifar-resnet56"
    norm: str = "batchnorm"
    norm_layers: str | None = None
    norm_group_size: int | None = None
    T: int | None = 5  # None leaves it to each layer
    swbn_criterion: str = "kl"
    swbn_alpha: float | None = None
    recipe: str = "cifar"
    image_size: int | None = None
    limit: int | None = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float = 0.1
    weight_decay: float = 1e-4
    seed: int = 0
    precision: str = "float32"
    devices: int = 1
    eval_every: float = 1.0
    curve_images: int | None = None
    calibration_images: int = 4096

    @classmethod
    def parse(cls, argv: Sequence[str] | None) -> tuple["Settings", Options]:
        settings, options = _parser().read(argv)
        require_even_split(settings.images_per_step, settings.devices)
        return settings, options

    @classmethod
    def presets(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if given.get("recipe") != "fine-tune":
            return {}
        return FINE_TUNE | ({"T": None} if given.get("norm") == "iternorm" else {})

    @property
    def images_per_step(self) -> int:
        return self.batch_size or RECIPES[self.recipe].batch_size

    def total_steps(self, steps_per_epoch: int) -> int:
        recipe = RECIPES[self.recipe]
        epochs = self.epochs or recipe.epochs
        return self.steps or (epochs * steps_per_epoch if epochs else recipe.steps)

    def find_data(self, options: Options) -> Catalogue:
        catalogue = find_images(options, self.image_size, self.limit, RECIPES[self.recipe].largest_image)
        if catalogue.classes < 2:
            raise UserError(f"classification needs at least two class folders in {options.data}")
        if catalogue.unlabelled:
            note(f"{len(catalogue.unlabelled):,} image(s) with no class are not used")
            catalogue.unlabelled = []
        return catalogue

    @property
    def data_key(self) -> tuple[object, ...]:
        return self.image_size, self.limit, self.recipe

    def _unused(self) -> list[str]:
        return super()._unused() + ["norm_layers"] * (self.norm == "batchnorm")


def _parser() -> RunParser:
    parser = RunParser(
        "Train an image classifier with BatchNorm or with whitening in its place.", Settings, QUICK
    )
    add, model, training, evaluation = parser.add, parser.model, parser.training, parser.evaluation
    add(
        parser.data, "--limit", "use at most this many images of each split", type=number(int, 2), metavar="N"
    )

    add(model, "--model", "cifar-resnet<6n+2>, cifar-vgg<11|13|16|19>, or any timm model", metavar="NAME")
    add(
        model,
        "--norm-layers",
        "which BatchNorms --norm replaces (default: all; in a ResNeXt, first-and-last)",
    )

    presets = " ".join(f"{flag(name)} {value}" for name, value in FINE_TUNE.items())
    recipe_help = (
        f"batch size, length, schedule and augmentation; fine-tune takes timm's weights, each "
        f"IterNorm layer's own T, and {presets}"
    )
    add(training, "--recipe", recipe_help)
    batch_help = "images per step, over all devices (default: 128, for imagenet 256, for fine-tune 32)"
    add(training, "--batch-size", batch_help, type=number(int, 2), metavar="N")
    add(training, "--lr", "the first learning rate", type=POSITIVE)

    curve_help = "test images for evaluations along the run (default: all)"
    add(evaluation, "--curve-images", curve_help, type=number(int, 2), metavar="N")
    calibration_help = "training images for the recalibrated statistics; 0 for none"
    add(evaluation, "--calibration-images", calibration_help, type=number(int, 0), metavar="N")
    return parser
