"""The project's speed and memory targets, and whether a run met them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import cases, tables
from .rows import Figure, Row

Key = tuple[str, ...]

RESNET_18, RESNET_50 = "resnet18, batch 128 at 32 px", "resnet50, batch 16 at 64 px"
SIMCLR = "resnet18, batch 256 at 32 px"
LEVEL = 1.1  # Two times are level if they differ by less than runs do.


class Target(NamedTuple):
    """A bound on one figure, in each of some rows. It is a lower bound for a speed-up, and else an upper."""

    claim: str
    keys: Sequence[Key]
    figure: str
    bound: float

    @property
    def sign(self) -> int:
        return -1 if self.figure == "Speed-up" else 1

    def verdict(self, figure: Figure) -> str:
        """A target is met or missed only if the whole interval says so."""
        ends = figure.interval or (float(figure),)
        within = {self.sign * end <= self.sign * self.bound for end in ends}
        return "undecided" if len(within) > 1 else "met" if True in within else "missed"


def _layers(names: Iterable[str], *variants: str) -> list[Key]:
    return [("layers", name, variant) for name in names for variant in variants or ("iternorm",)]


def _functions(*names: str) -> list[Key]:
    return [("functions", name) for name in names]


def _network(name: str, title: str, size: int, bound: float) -> Target:
    keys = [("networks", title, norm, str(size)) for norm in ("SWBN", "IterNorm")]
    return Target(f"{name} over BatchNorm, groups of {size}", keys, "/ BatchNorm", bound)


def _speed_up(shape: str, bound: float) -> Target:
    return Target(f"Speed-up over published at {shape}", _layers([shape]), "Speed-up", bound)


_RELU_16, _RELU_64 = cases.CPU_RELU[:2], cases.CPU_RELU[2:]
_IN_A_GRAPH = "In a graph, over published at its fastest, {}".format

TARGETS = {
    "cpu": [
        _speed_up("256x512", 12),
        _speed_up("1024x512", 3.5),
        _speed_up("256x2048", 80),
        Target("Groups of 16 with ReLU, over BatchNorm + ReLU", _layers(_RELU_16), "/ BatchNorm", 0.8),
        Target("One group of 64, likewise", _layers(_RELU_64), "/ BatchNorm", 1.3),
        # Half, and the small matrices.
        Target("Saved memory, likewise", _layers(cases.CPU_RELU), "Saved / BatchNorm", 0.505),
        Target("Channels-last over contiguous", _layers(cases.CPU_RELU[1::2]), "/ contiguous", LEVEL),
        Target("ZCANorm over IterNorm", _layers(["128x64x32x32"], "zca"), "/ IterNorm", 1.2),
        _network("ResNet-18", RESNET_18, 16, 1.0),
        _network("ResNet-18", RESNET_18, 64, 1.06),
        _network("ResNet-50", RESNET_50, 16, 1.03),
        _network("ResNet-50", RESNET_50, 64, 1.15),
        Target("Roots over eigh", _functions(*cases.ROOTS), "Speed-up", 1),
        Target("orthogonalize over Muon's iteration", _functions("orthogonalize,768x3072"), "Speed-up", 2),
        Target("Wide PCA over scikit-learn", _functions("pca-fit,200x3072"), "Speed-up", 1 / LEVEL),
        Target("transform over scikit-learn", _functions("pca-transform,48000x384"), "Speed-up", 1 / LEVEL),
    ],
    "cuda": [
        _speed_up("256x512", 10),
        _speed_up("256x2048", 40),
        Target(_IN_A_GRAPH("256x512"), _layers(["256x512"], "iternorm:graph"), "Speed-up", 4),
        Target(_IN_A_GRAPH("4096x512"), _layers(["4096x512"], "iternorm:graph"), "Speed-up", 2),
        Target(
            "256x64x32x32, over BatchNorm",
            _layers(cases.GPU_ACTIVATIONS, "iternorm", "swbn"),
            "/ BatchNorm",
            1.25,
        ),
        Target("Overhead in a SimCLR step", [("overhead", SIMCLR, "whiten.IterNorm")], "Overhead", 0.02),
    ],
}


def is_decided(device_type: str, key: Key, figure: Figure) -> bool:
    """Whether a row has a target, and `figure` says if it is met."""
    own = [target for target in TARGETS.get(device_type, ()) if key in target.keys]
    return bool(own) and all(target.verdict(figure) != "undecided" for target in own)


def unmet(device_type: str, rows: Iterable[Row]) -> list[Key]:
    """The rows that miss a target, or leave it undecided."""
    own = ((row, target) for row in rows for target in TARGETS.get(device_type, ()) if row.key in target.keys)
    return [r.key for r, t in own if t.figure in r.figures and t.verdict(r.figures[t.figure]) != "met"]


def verdicts(device_type: str, rows: Iterable[Row]) -> list[Row]:
    """A row for each target, with the worst of its figures. One miss is a miss, whatever was not run."""
    measured = {(row.key, title): figure for row in rows for title, figure in row.figures.items()}
    lines = []
    for target in TARGETS.get(device_type, ()):
        found = [measured[key, target.figure] for key in target.keys if (key, target.figure) in measured]
        bound = f"{target.bound:.0%}" if target.figure == "Overhead" else f"{target.bound:.3g}×"
        figures = {"Target": Figure("≤≥"[target.sign < 0] + bound), "Measured": Figure(tables.NOT_RUN)}
        if found:
            outcomes = {
                *map(target.verdict, found),
                "met" if len(found) == len(target.keys) else "partly run",
            }
            figures["Measured"] = (max if target.sign > 0 else min)(found, key=float)
            figures["Verdict"] = Figure(min(outcomes, key=("missed", "partly run", "undecided", "met").index))
        lines.append(Row("targets", {"Figure": target.claim}, figures))
    return lines
