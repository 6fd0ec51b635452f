"""The settings and command-line options that every experiment has."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

from .errors import UserError, note

if TYPE_CHECKING:
    from .catalogue import Catalogue

NORMS = {
    "batchnorm": "BatchNorm",
    "iternorm": "IterNorm",
    "swbn": "SWBN",
    "zca": "ZCA",
    "zca-newton-schulz": "Newton-Schulz ZCA",
    "cholesky": "Cholesky",
}
# What a run's results may be measured under, by their key in its record.
EVALUATIONS = {
    "running": "model.eval()",
    "batch": "each batch's own statistics",
    "recalibrated": "recalibrated statistics",
    "whitener": "a Whitener fitted to the training features",
}
NORM_SETTINGS = ("T", "norm", "norm_group_size", "swbn_criterion", "swbn_alpha")

S = TypeVar("S", bound="RunSettings")


class RunSettings:
    """What decides a run's results. It is recorded, and a run resumes only under equal settings.

    A subclass is a frozen dataclass with a default for every field, and has at least the fields below.
    """

    SCRIPT: ClassVar[Path]  # its train.py
    RECORD_FORMAT: ClassVar[str]
    CHOICES: ClassVar[Mapping[str, Sequence[str]]]  # of the settings that are one of a few words
    EXPERIMENT: ClassVar[tuple[str, ...]]  # the settings that name the network and the method
    VARIANT: ClassVar[tuple[str, ...]] = NORM_SETTINGS  # those that choose the whitening
    IN_NAME: ClassVar[tuple[str, ...]]  # those that a sweep always puts in a folder's name
    __dataclass_fields__: ClassVar[dict[str, Any]]

    T: int | None
    norm: str
    norm_group_size: int | None
    swbn_criterion: str
    swbn_alpha: Any
    image_size: int | None
    seed: int
    precision: str
    devices: int
    eval_every: float

    @classmethod
    def parse(cls: type[S], argv: Sequence[str] | None) -> tuple[S, "Options"]:
        raise NotImplementedError

    @classmethod
    def presets(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The defaults that follow from the options that were given."""
        return {}

    def total_steps(self, steps_per_epoch: int) -> int:
        raise NotImplementedError

    def find_data(self, options: "Options") -> "Catalogue":
        raise NotImplementedError

    @property
    def data_key(self) -> tuple[object, ...]:
        """What `find_data` depends on, so that a sweep lists each data set once."""
        raise NotImplementedError

    def without_unused(self: S) -> S:
        """With the settings of absent layers at their defaults, so that equal runs have equal settings."""
        return replace(self, **{name: getattr(type(self), name) for name in self._unused()})

    def changes(self, base: "RunSettings | None" = None) -> dict[str, Any]:
        """The settings that differ from `base`, or from the defaults."""
        base = base or type(self)()
        return {name: value for name, value in vars(self).items() if value != getattr(base, name)}

    def _layers(self) -> dict[str, str]:
        """The kinds of layer in use, by the setting that chooses each."""
        return {"norm": self.norm}

    def _unused(self) -> list[str]:
        kinds = self._layers().values()
        unused = [] if any(kind.startswith("iternorm") for kind in kinds) else ["T"]
        if "swbn" not in kinds:
            unused += ["swbn_criterion", "swbn_alpha"]
        if self.norm == "batchnorm":
            unused += ["norm_group_size"]
        return unused


@dataclass(frozen=True)
class Options:
    """Where and how a run is carried out. These may change between one invocation and the next."""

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
    pixel_range: tuple[float, float] | None = None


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


def interval(text: str) -> tuple[float, float]:
    """An argparse type for LOW:HIGH."""
    low, high = map(float, text.split(":"))
    if not -math.inf < low < high < math.inf:
        raise argparse.ArgumentTypeError(f"must be LOW:HIGH with LOW below HIGH, got {text}")
    return low, high


COUNT, POSITIVE = number(int, 1), number(float, 0, above=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class RunParser(Parser):
    """The command line of a train.py. It starts with the options that every experiment has."""

    def __init__(self, description: str, settings: type[RunSettings], quick: Mapping[str, Any]) -> None:
        super().__init__(
            prog="train.py",
            description=f"{description} The same command resumes an unfinished run.",
            argument_default=argparse.SUPPRESS,
        )
        self.settings, self.quick = settings, quick
        self.data, self.model, self.training, self.evaluation, self.hardware, run = map(
            self.add_argument_group, ("data", "model", "training", "evaluation", "hardware", "the run")
        )
        add, data, model, training, hardware = self.add, self.data, self.model, self.training, self.hardware

        add(data, "--data", "an image folder, or cifar10 or stl10 to download it", required=True)
        add(data, "--data-name", "the data's name in reports (default: the folder's name)", metavar="NAME")
        add(data, "--download-dir", "where downloads are kept", type=Path, metavar="DIR")
        size_help = "side of the square images (default: their median short side, up to the recipe's size)"
        add(data, "--image-size", size_help, type=number(int, 16), metavar="PX")
        range_help = "black and white in images of over 8 bits (default: from their values)"
        add(data, "--pixel-range", range_help, type=interval, metavar="LOW:HIGH")
        resident_help = "stream from disk if the decoded images would be larger"
        add(data, "--max-resident", resident_help, type=number(float, 0), metavar="GIB")
        add(data, "--workers", "processes that decode images", type=number(int, 0), metavar="N")

        add(model, "--norm", "what replaces the network's BatchNorm layers")
        add(
            model,
            "--norm-group-size",
            "channels per group for --norm (default: all)",
            type=COUNT,
            metavar="N",
        )
        add(model, "--T", "IterNorm's iterations", type=number(int, 0, 20))
        add(model, "--swbn-criterion", "SWBN's update rule", choices=("kl", "fro"))
        add(model, "--swbn-alpha", "SWBN's first step size", type=POSITIVE, metavar="ALPHA")

        length = training.add_mutually_exclusive_group()
        add(length, "--epochs", "length of the run", type=COUNT, metavar="N")
        add(length, "--steps", "length of the run, in place of --epochs", type=COUNT, metavar="N")
        add(training, "--weight-decay", "on all parameters", type=number(float, 0), metavar="DECAY")
        add(training, "--seed", "of weights, order and augmentation", type=number(int, 0, 2**32 - 1))
        quick_help = "a trial of minutes on a CPU: " + " ".join(f"{flag(k)} {v}" for k, v in quick.items())
        add(training, "--quick", quick_help, action="store_true")

        add(
            self.evaluation,
            "--eval-every",
            "0 for none along the run",
            type=number(float, 0),
            metavar="EPOCHS",
        )

        add(hardware, "--accelerator", "kind of device", choices=("auto", "cpu", "cuda", "mps"))
        add(hardware, "--devices", "processes, with synchronised whitening", type=COUNT, metavar="N")
        add(hardware, "--precision", "bfloat16 autocasts the networks", choices=("float32", "bfloat16"))
        add(hardware, "--compile", "torch.compile the training step's networks", action="store_true")

        add(run, "--out", "folder for the record and the weights", type=Path, required=True, metavar="DIR")
        add(run, "--time-limit", "save and stop after this long", type=POSITIVE, metavar="MINUTES")
        add(run, "--checkpoint-every", "time between checkpoints", type=number(float, 0), metavar="SECONDS")
        add(run, "--no-progress", "hide the progress bar", action="store_false", dest="progress")

    def add(self, group: Any, option: str, text: str, **kwargs: Any) -> None:
        name = option[2:].replace("-", "_")
        default = getattr(self.settings, name, getattr(Options, name, None))
        if default is not None and not {"action", "required"} & kwargs.keys():
            text += f" (default: {default})"
        if name in self.settings.CHOICES:
            kwargs["choices"] = self.settings.CHOICES[name]
        group.add_argument(option, help=text, **kwargs)

    def read(self, argv: Sequence[str] | None) -> tuple[Any, Options]:
        """An option that is given wins over `--quick`, and that over the recipe."""
        given = vars(self.parse_args(argv))
        if given.get("quick"):
            given = {**self.quick, **({"steps": None} if "epochs" in given else {}), **given}
        given = {**self.settings.presets(given), **given}
        settings = self.settings(**{f.name: given[f.name] for f in fields(self.settings) if f.name in given})
        return settings, Options(**{f.name: given[f.name] for f in fields(Options) if f.name in given})


def prepare(experiment: type[S], argv: Sequence[str] | None) -> tuple[S, Options, "Catalogue"]:
    """All of a train.py that comes before importing torch: read the command line, and show the data."""
    asked, options = experiment.parse(argv)
    settings = asked.without_unused()
    layers = " and ".join(f"{flag(name)} {kind}" for name, kind in settings._layers().items())
    for name in asked.changes(settings):
        note(f"{flag(name)} has no effect with {layers}")
    catalogue = settings.find_data(options)
    catalogue.print_summary()
    return settings, options, catalogue


def require_even_split(batch_size: int, devices: int) -> None:
    if batch_size % devices or batch_size < 2 * devices:
        raise UserError(
            f"--batch-size {batch_size} must split evenly over --devices {devices}, "
            "with at least 2 images each"
        )


def parse_report(argv: Sequence[str] | None) -> tuple[list[Path], Path, str | None, str]:
    """The command line of a report.py."""
    parser = Parser(prog="report.py", description="Write report.md and its figures from runs of train.py.")
    parser.add_argument("runs", nargs="+", type=Path, help="folders to search for record.json, or such files")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="folder for the report")
    parser.add_argument("--note", metavar="TEXT", help="a paragraph for the top, on the data or the machine")
    evaluation_help = "which of a record's evaluations to report (default: running, which is model.eval())"
    parser.add_argument("--statistics", choices=tuple(EVALUATIONS), default="running", help=evaluation_help)
    arguments = parser.parse_args(argv)
    return arguments.runs, arguments.out, arguments.note, arguments.statistics
