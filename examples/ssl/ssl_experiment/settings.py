"""The command line of train.py. Defaults follow the text of the paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from experiment_kit import settings as shared
from experiment_kit.catalogue import Catalogue, find_images
from experiment_kit.errors import UserError
from experiment_kit.settings import COUNT, POSITIVE, Options, RunParser, RunSettings, number

METHODS = ("supervised", "byol", "vicreg", "simclr", "barlow", "dino", "swav")
NORMS = tuple(shared.NORMS)
WHITENINGS = ("none", "iternorm", "iternorm-reference", "iternorm-published", *NORMS[2:])
NEIGHBOURS = 200  # of the k-NN probe
QUICK = {
    "image_size": 32,
    "limit": 2000,
    "batch_size": 64,
    "steps": 60,
    "eval_every": 1.0,
    "curve_probe_epochs": 10,
}


@dataclass(frozen=True)
class Settings(RunSettings):
    SCRIPT = Path(__file__).parents[1] / "train.py"
    RECORD_FORMAT = "whiten-ssl-record"
    CHOICES = MappingProxyType({"method": METHODS, "whiten": WHITENINGS, "norm": NORMS})
    EXPERIMENT = ("encoder", "method")
    VARIANT = ("whiten", "whiten_group_size", *shared.NORM_SETTINGS)
    IN_NAME = ("encoder", "method", "whiten")

    method: str = "byol"
    encoder: str = "resnet18"
    whiten: str = "none"
    T: int = 5
    norm: str = "batchnorm"
    norm_group_size: int | None = None
    swbn_criterion: str = "kl"
    swbn_alpha: float = 1e-5
    image_size: int | None = None
    limit: int | None = None
    epochs: int = 200
    steps: int | None = None
    batch_size: int = 256
    lr: float | None = None
    weight_decay: float = 1e-6
    seed: int = 0
    precision: str = "float32"
    devices: int = 1
    eval_every: float = 5.0
    curve_images: int | None = None
    curve_probe_epochs: int = 2
    probe_epochs: int = 82
    whiten_group_size: int | None = None

    @property
    def learning_rate(self) -> float:
        return self.lr or (1e-4 if self.method == "byol" else 1e-3)

    @classmethod
    def parse(cls, argv: Sequence[str] | None) -> tuple["Settings", Options]:
        settings, options = _parser().read(argv)
        shared.require_even_split(settings.batch_size, settings.devices)
        if settings.devices > 1 and settings.whiten == "iternorm-published":
            raise UserError("the published IterNorm cannot synchronise over --devices; use --whiten iternorm")
        if settings.whiten_group_size and settings.whiten == "iternorm-published":
            raise UserError(
                "the published IterNorm is here with one group, as in the paper; use --whiten iternorm"
            )
        if settings.devices > 1 and options.graph:
            raise UserError("--graph captures one device's step; with --devices use --compile")
        if options.graph and "zca" in (settings.whiten, settings.norm):
            raise UserError("--graph cannot capture zca, which waits for the device; use zca-newton-schulz")
        return settings, options

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or self.epochs * steps_per_epoch

    def find_data(self, options: Options) -> Catalogue:
        catalogue = find_images(options, self.image_size, self.limit)
        if self.method == "supervised":
            catalogue.unlabelled = []
            if catalogue.classes < 2:
                raise UserError(f"--method supervised needs at least two class folders in {options.data}")
        return catalogue

    @property
    def data_key(self) -> tuple[object, ...]:
        return self.image_size, self.limit, self.method == "supervised"

    def _layers(self) -> dict[str, str]:
        return {"whiten": self.whiten, "norm": self.norm}

    def _unused(self) -> list[str]:
        return super()._unused() + ["whiten_group_size"] * (self.whiten == "none")


def _parser() -> RunParser:
    parser = RunParser(
        "Pretrain an encoder with or without whitening, and probe it along the way.", Settings, QUICK
    )
    add, model, training, probes = parser.add, parser.model, parser.training, parser.evaluation
    add(
        parser.data, "--limit", "use at most this many images of each split", type=number(int, 2), metavar="N"
    )

    add(model, "--method", "how to pretrain")
    add(model, "--encoder", "small-convnet, or any timm model, such as convnextv2_pico", metavar="NAME")
    add(model, "--whiten", "the encoder's last layer")
    add(
        model,
        "--whiten-group-size",
        "features per group for --whiten (default: all)",
        type=COUNT,
        metavar="N",
    )

    add(training, "--batch-size", "images per step, over all devices", type=number(int, 2), metavar="N")
    add(training, "--lr", "AdamW's constant rate (default: 0.001, for BYOL 0.0001)", type=POSITIVE)

    curve_help = "images per split for evaluations along the run (default: all)"
    add(probes, "--curve-images", curve_help, type=number(int, 2), metavar="N")
    add(probes, "--curve-probe-epochs", "of the linear probe, at each of those", type=COUNT, metavar="N")
    add(probes, "--probe-epochs", "of the new linear probe at the end", type=COUNT, metavar="N")

    add(parser.hardware, "--graph", "replay the whole step as one CUDA graph", action="store_true")
    return parser
