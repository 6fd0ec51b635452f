"""The command line of train.py. Defaults follow the text of the paper."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NoReturn

from .errors import UserError

METHODS = ("supervised", "byol", "vicreg", "simclr", "barlow", "dino", "swav")
WHITENINGS = ("none", "iternorm", "iternorm-reference", "iternorm-published", "swbn")
NORMS = ("batchnorm", "iternorm", "swbn")
QUICK = {
    "image_size": 32,
    "limit": 2000,
    "batch_size": 64,
    "steps": 60,
    "eval_every": 1.0,
    "curve_probe_epochs": 10,
}


@dataclass(frozen=True)
class Settings:
    """What decides a run's results. It is recorded, and a run resumes only under equal settings."""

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

    @property
    def learning_rate(self) -> float:
        return self.lr or (1e-4 if self.method == "byol" else 1e-3)

    def without_unused(self) -> "Settings":
        """With the settings of absent layers at their defaults, so that equal runs have equal settings."""
        unused = []
        if not self.whiten.startswith("iternorm") and self.norm != "iternorm":
            unused += ["T"]
        if "swbn" not in (self.whiten, self.norm):
            unused += ["swbn_criterion", "swbn_alpha"]
        if self.norm == "batchnorm":
            unused += ["norm_group_size"]
        return replace(self, **{name: getattr(Settings, name) for name in unused})

    def changes(self, base: "Settings | None" = None) -> dict[str, Any]:
        """The settings that differ from `base`, or from the defaults."""
        base = base or Settings()
        return {name: value for name, value in vars(self).items() if value != getattr(base, name)}


@dataclass(frozen=True)
class Options:
    """Where and how a run is carried out. These may change between one sitting and the next."""

    data: str
    out: Path
    data_name: str | None = None
    download_dir: Path = Path("data")
    max_resident: float = 8.0
    workers: int = 4
    accelerator: str = "auto"
    compile: bool = False
    graph: bool = False
    time_limit: float | None = None
    checkpoint_every: float = 60.0
    progress: bool = True
    quick: bool = False


class Parser(argparse.ArgumentParser):
    """Reports a bad option in one line, and takes no abbreviations, which a new option could break."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def number(kind: type, low: float, high: float = math.inf, *, above: bool = False) -> Callable[[str], Any]:
    """An argparse type for a finite number from `low` (or `above` it) to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)) or (above and value == low):
            bounds = f"above {low}" if above else f"at least {low}"
            if high < math.inf:
                bounds += f" and at most {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    parse.__name__ = kind.__name__
    return parse


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_run(argv: Sequence[str] | None) -> tuple[Settings, Options]:
    given = vars(_parser().parse_args(argv))
    if given.get("quick"):
        given = QUICK | ({"steps": None} if "epochs" in given else {}) | given
    settings = Settings(**{f.name: given[f.name] for f in fields(Settings) if f.name in given})
    options = Options(**{f.name: given[f.name] for f in fields(Options) if f.name in given})
    if settings.batch_size % settings.devices or settings.batch_size < 2 * settings.devices:
        raise UserError(
            f"--batch-size {settings.batch_size} must split evenly over --devices {settings.devices}, "
            "with at least 2 images each"
        )
    if settings.devices > 1 and settings.whiten == "iternorm-published":
        raise UserError("the published IterNorm cannot synchronise over --devices; use --whiten iternorm")
    if settings.devices > 1 and options.graph:
        raise UserError("--graph captures one device's step; with --devices use --compile")
    return settings, options


def _parser() -> Parser:
    parser = Parser(
        prog="train.py",
        description="Pretrain an encoder with or without whitening, and probe it along the way. "
        "The same command resumes an unfinished run.",
        argument_default=argparse.SUPPRESS,
    )
    defaults = {f.name: f.default for f in (*fields(Settings), *fields(Options))}
    count, positive = number(int, 1), number(float, 0, above=True)

    def add(group: Any, option: str, text: str, **kwargs: Any) -> None:
        default = defaults.get(option[2:].replace("-", "_"))
        if default is not None and not {"action", "required"} & kwargs.keys():
            text += f" (default: {default})"
        group.add_argument(option, help=text, **kwargs)

    data = parser.add_argument_group("data")
    add(data, "--data", "an image folder, or cifar10 or stl10 to download it", required=True)
    add(data, "--data-name", "the data's name in reports (default: the folder's name)", metavar="NAME")
    add(data, "--download-dir", "where downloads are kept", type=Path, metavar="DIR")
    size_help = "side of the square images (default: their median short side, at most 224)"
    add(data, "--image-size", size_help, type=number(int, 16), metavar="PX")
    add(data, "--limit", "use at most this many images of each split", type=number(int, 2), metavar="N")
    resident_help = "stream from disk if the decoded images would be larger"
    add(data, "--max-resident", resident_help, type=number(float, 0), metavar="GIB")
    add(data, "--workers", "processes that decode images", type=number(int, 0), metavar="N")

    model = parser.add_argument_group("model")
    add(model, "--method", "how to pretrain", choices=METHODS)
    add(model, "--encoder", "any timm model, such as convnextv2_pico", metavar="NAME")
    add(model, "--whiten", "the encoder's last layer", choices=WHITENINGS)
    add(model, "--T", "IterNorm's iterations", type=number(int, 0, 20))
    add(model, "--norm", "what replaces the encoder's BatchNorm layers", choices=NORMS)
    add(model, "--norm-group-size", "channels per group for --norm (default: all)", type=count, metavar="N")
    add(model, "--swbn-criterion", "SWBN's update rule", choices=("kl", "fro"))
    add(model, "--swbn-alpha", "SWBN's step size", type=positive, metavar="ALPHA")

    training = parser.add_argument_group("training")
    length = training.add_mutually_exclusive_group()
    add(length, "--epochs", "length of the run", type=count, metavar="N")
    add(length, "--steps", "length of the run, in place of --epochs", type=count, metavar="N")
    add(training, "--batch-size", "images per step, over all devices", type=number(int, 2), metavar="N")
    add(training, "--lr", "AdamW's constant rate (default: 0.001, for BYOL 0.0001)", type=positive)
    add(training, "--weight-decay", "on all parameters", type=number(float, 0), metavar="DECAY")
    add(training, "--seed", "of weights, order and augmentation", type=number(int, 0, 2**32 - 1))
    quick_help = "a trial of minutes on a CPU: " + " ".join(f"{flag(k)} {v:g}" for k, v in QUICK.items())
    add(training, "--quick", quick_help, action="store_true")

    probes = parser.add_argument_group("evaluation")
    add(probes, "--eval-every", "0 for none along the run", type=number(float, 0), metavar="EPOCHS")
    curve_help = "images per split for evaluations along the run (default: all)"
    add(probes, "--curve-images", curve_help, type=number(int, 2), metavar="N")
    add(probes, "--curve-probe-epochs", "of the linear probe, at each of those", type=count, metavar="N")
    add(probes, "--probe-epochs", "of the new linear probe at the end", type=count, metavar="N")

    speed = parser.add_argument_group("hardware")
    add(speed, "--accelerator", "kind of device", choices=("auto", "cpu", "cuda", "mps"))
    add(speed, "--devices", "processes, with synchronised whitening", type=count, metavar="N")
    add(speed, "--precision", "bfloat16 autocasts encoder and heads", choices=("float32", "bfloat16"))
    add(speed, "--compile", "torch.compile the augmentation and the model", action="store_true")
    add(speed, "--graph", "replay the whole step as one CUDA graph", action="store_true")

    run = parser.add_argument_group("the run")
    add(run, "--out", "folder for the record and the weights", type=Path, required=True, metavar="DIR")
    add(run, "--time-limit", "save and stop after this long", type=positive, metavar="MINUTES")
    add(run, "--checkpoint-every", "time between checkpoints", type=number(float, 0), metavar="SECONDS")
    add(run, "--no-progress", "hide the progress bar", action="store_false", dest="progress")
    return parser
