"""Group finished runs so that only like is compared with like, and estimate their results.

A study is one data set under one training protocol. Its experiments differ in network and method, an
experiment's variants in their whitening, and a variant's runs in their seed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, ClassVar, TypeVar

from scipy import stats

from . import records
from .errors import UserError
from .records import Record
from .settings import EVALUATIONS, NORMS, RunSettings, flag

Runs = dict[int, Record]  # by seed
Variant = Any  # an experiment's settings, with only the whitening changed from the defaults
S = TypeVar("S", bound="Study")

FEW_IMAGES = 385  # below this, an accuracy's 95% interval can reach beyond 5 points on either side


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half the 95% confidence interval; None from a single value
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        count = len(values)
        margin = stats.t.ppf(0.975, count - 1) * stdev(values) / math.sqrt(count) if count > 1 else None
        return cls(fmean(values), margin, count)

    @classmethod
    def of_gain(cls, ours: Mapping[int, float], theirs: Mapping[int, float]) -> "Estimate | None":
        """Paired by seed, which fixes the first weights and every batch."""
        gains = [value - theirs[seed] for seed, value in ours.items() if seed in theirs]
        return cls.of(gains) if gains else None


@dataclass
class Experiment:
    encoder: str
    method: str = ""
    evaluation: str = field(default="running", kw_only=True)  # the key of `EVALUATIONS` that is reported
    variants: dict[Variant, Runs] = field(default_factory=dict)

    METHOD_TITLES: ClassVar[Mapping[str, str]] = {}

    @property
    def title(self) -> str:
        return f"{self.METHOD_TITLES[self.method]}, {self.encoder}" if self.method else self.encoder

    def values(self, variant: Variant, name: str, evaluation: str | None = None) -> dict[int, float]:
        """A final result by seed, for the runs that have it."""
        runs = self.variants.get(variant, {})
        finals = {seed: run["final"].get(evaluation or self.evaluation, {}) for seed, run in runs.items()}
        return {seed: final[name] for seed, final in finals.items() if final.get(name) is not None}

    def result(self, variant: Variant, name: str) -> Estimate | None:
        values = list(self.values(variant, name).values())
        return Estimate.of(values) if values and len(values) == len(self.variants[variant]) else None

    def gain(self, variant: Variant, name: str, over: Variant = None) -> Estimate | None:
        """By default over the baseline."""
        over = over or type(variant)()
        return (
            None if variant == over else Estimate.of_gain(self.values(variant, name), self.values(over, name))
        )

    def pairs(self, first: Variant, second: Variant) -> list[tuple[Record, Record]]:
        others = self.variants.get(second, {})
        return [(run, others[seed]) for seed, run in self.variants.get(first, {}).items() if seed in others]


@dataclass
class Study:
    """An example says here what its results are called. These are those of a network's own accuracy."""

    data: dict[str, Any]
    protocol: dict[str, Any]  # where it departs from the defaults
    evaluation: str = "running"
    experiments: dict[tuple[str, ...], Any] = field(default_factory=dict)

    SETTINGS: ClassVar[type[RunSettings]]
    EXPERIMENT: ClassVar[type[Experiment]] = Experiment
    ACCURACIES: ClassVar[Mapping[str, str]] = {"top1": "Top-1", "top5": "Top-5"}
    METRICS: ClassVar[Mapping[str, str]] = {"loss": "Test loss", "swbn_movement": "SWBN's movement"}
    GAINS: ClassVar[Mapping[str, str]] = {"top1": "Top-1 gain"}
    CURVE_METRICS: ClassVar[tuple[str, ...]] = ()  # drawn beside the loss and the accuracies

    @classmethod
    def collect(
        cls: type[S], paths: Sequence[Path], evaluation: str = "running"
    ) -> tuple[list[S], list[str]]:
        """The studies under `paths`, and a line on each run that is in none of them."""
        kind, loaded, left_out = cls.SETTINGS, [], []
        for path in _record_files(paths):
            try:
                record = records.RecordFormat(kind).read(path)
            except records.OtherExperiment:
                left_out.append(f"{path.resolve().parent.name}: it belongs to another example")
                continue
            loaded.append((path, record, kind(**record["settings"])))
        if not loaded:
            raise UserError("those records are all of another example: use its report.py")

        studies: dict[str, S] = {}
        for path, record, settings in sorted(loaded, key=lambda item: cls._run_order(item[2])):
            name = f"{record['data']['name']}, {path.resolve().parent.name}"
            if record["status"] != "finished":
                left_out.append(
                    f"{name}: {record['status']} at step {record['step']} of {record['total_steps']}"
                )
                continue
            cls._complete(record, settings)
            if evaluation not in record["final"]:
                left_out.append(f"{name}: it was not evaluated with {EVALUATIONS[evaluation]}")
                continue
            varied = (*kind.VARIANT, *kind.EXPERIMENT, "seed")
            protocol = {name: value for name, value in settings.changes().items() if name not in varied}
            # STL-10's supervised runs leave out the unlabelled images, and still belong with the rest.
            data = [record["data"][part] for part in ("name", "image_size", "classes", "train", "test")]
            study = studies.setdefault(repr((data, protocol)), cls(record["data"], protocol, evaluation))
            key = cls._experiment_key(settings)
            experiment = study.experiments.setdefault(key, cls.EXPERIMENT(*key, evaluation=evaluation))
            variant = kind(**{name: getattr(settings, name) for name in kind.VARIANT})
            peers = [run for runs in experiment.variants.values() for run in runs.values()]
            if peers and peers[0]["data"] != record["data"]:
                left_out.append(f"{name}: its images differ from those of the other runs with this data name")
            elif experiment.variants.setdefault(variant, {}).setdefault(settings.seed, record) is not record:
                left_out.append(f"{name}: repeats the settings and seed of another run")
        return [studies[key] for key in sorted(studies)], left_out

    @property
    def flags(self) -> str:
        return " ".join(f"{flag(name)} {value}" for name, value in self.protocol.items())

    @property
    def baseline(self) -> Variant:
        return self.SETTINGS()

    @property
    def has_labels(self) -> bool:
        return self.data["classes"] > 1

    @property
    def accuracies(self) -> dict[str, str]:
        """Those that say something here: with five classes or fewer, top-5 is always right."""
        if not self.has_labels:
            return {}
        few = self.data["classes"] <= 5
        return {name: title for name, title in self.ACCURACIES.items() if not (few and name.endswith("top5"))}

    @property
    def gains(self) -> dict[str, str]:
        return {n: title for n, title in self.GAINS.items() if n in self.accuracies or n in self.METRICS}

    @property
    def chance(self) -> float:
        """The top-1 accuracy of the best constant guess."""
        return next((run["chance"] for run in self.runs if "chance" in run), 100 / self.data["classes"])

    @property
    def runs(self) -> list[Record]:
        return [run for _, _, runs in self.rows() for run in runs.values()]

    @property
    def variants(self) -> list[Variant]:
        return sorted({variant for _, variant, _ in self.rows()}, key=self._variant_order)

    def rows(self) -> Iterator[tuple[Experiment, Variant, Runs]]:
        for experiment in self.experiments.values():
            for variant in sorted(experiment.variants, key=self._variant_order):
                yield experiment, variant, experiment.variants[variant]

    def is_on(self, name: str, train: int, test: int) -> bool:
        """Whether the data is all of a published set, or of a copy such as cifar10-jpeg95."""
        named = self.data["name"].lower().replace("_", "-").startswith(name)
        return named and (self.data["train"], self.data["test"]) == (train, test)

    def label(self, variant: Variant) -> str:
        changes = {name: "auto" if value is None else value for name, value in variant.changes().items()}
        details = [f"{name}={value}" for name, value in changes.items() if name != "norm"]
        return ", ".join([NORMS[variant.norm], *details])

    def accuracy(self, results: Sequence[Mapping[str, Any]], name: str, images: int) -> Estimate:
        """With the interval over seeds or, from one seed, with that of the test sample alone."""
        estimate = Estimate.of([result[name] for result in results])
        if estimate.count > 1:
            return estimate
        if (margin := results[0].get(f"{name}_margin")) is None:
            # The longer side of Wilson's interval, which unlike the normal one does not vanish at 100%.
            right = round(estimate.mean / 100 * images)
            ends = stats.binomtest(right, images).proportion_ci(method="wilson")
            margin = max(abs(100 * end - estimate.mean) for end in ends)
        return Estimate(estimate.mean, margin, 1)

    def estimate(self, experiment: Experiment, variant: Variant, name: str) -> Estimate | None:
        if not (result := experiment.result(variant, name)) or name not in self.ACCURACIES:
            return result
        finals = [run["final"][self.evaluation] for run in experiment.variants[variant].values()]
        return self.accuracy(finals, name, self.data["test"])

    def cautions(self) -> list[str]:
        """A sentence on each result that rests on too few images."""
        if self.has_labels and (images := self.data["test"]) < FEW_IMAGES:
            return [
                f"With {images} test images, an accuracy is uncertain by up to {98 / math.sqrt(images):.0f} "
                "points, however well the seeds agree."
            ]
        return []

    @classmethod
    def _complete(cls, record: Record, settings: Any) -> None:
        """Add to a finished run's record the evaluations that equal one that it has."""

    @classmethod
    def _experiment_key(cls, settings: Any) -> tuple[Any, ...]:
        return tuple(getattr(settings, name) for name in settings.EXPERIMENT)

    @classmethod
    def _run_order(cls, settings: Any) -> tuple[object, ...]:
        return *cls._experiment_key(settings), settings.seed

    def _variant_order(self, variant: Variant) -> tuple[object, ...]:
        return list(NORMS).index(variant.norm), variant.T or 0, variant.swbn_alpha or 0, self.label(variant)


def _record_files(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        found = sorted(path.rglob(records.FILE_NAME)) if path.is_dir() else [path]
        if not found:
            raise UserError(f"there is no {records.FILE_NAME} under {path}")
        files |= {file.resolve(): file for file in found}
    return list(files.values())
