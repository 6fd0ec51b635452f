"""The figures that every report has. Each whitening has a colour of its own."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .records import Record
from .study import Estimate, Experiment, Runs, Study, Variant
from .tables import machine

_WIDTH = 10
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")  # told apart by most eyes
_CHANCE: Any = {"color": "0.45", "linestyle": ":", "linewidth": 1}
_STYLE: Any = {
    "text.parse_math": False,  # names are the user's text
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.92",
    "legend.frameon": False,
}


def style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


def accuracy(study: Study) -> Figure | None:
    figure = _dot_plot(study, _top_ones(study), study.estimate, [key("chance", **_CHANCE)])
    for axes in figure.axes if figure else []:
        axes.axvline(study.chance, **_CHANCE)
        axes.set_xlim(max(-1, axes.get_xlim()[0]), min(101, axes.get_xlim()[1]))
    return figure


def gains(study: Study) -> Figure | None:
    figure = _dot_plot(study, study.gains, Experiment.gain, [])
    for axes in figure.axes if figure else []:
        axes.axvline(0, color="0.3", linewidth=0.8, zorder=1)
    return figure


def curves(study: Study) -> Figure | None:
    return _curves(study, "Step", lambda runs, point: point["step"])


def curves_by_epoch(study: Study) -> Figure | None:
    return _curves(study, "Epoch", lambda runs, point: point["epoch"])


def curves_by_time(study: Study) -> Figure | None:
    """Accuracies are all seeds', but times are from one kind of machine, which every variant has run on."""
    if not all(str(p["step"]) in run.get("curve_seconds", ()) for run in study.runs for p in run["curve"]):
        return None
    machines = Counter(machine(run) for run in study.runs)
    for where, _ in machines.most_common():
        if all(where in map(machine, runs.values()) for _, _, runs in study.rows()):
            axis = "Training time (s)" + (f"\non {where}" if len(machines) > 1 else "")
            return _curves(study, axis, partial(_seconds_to_point, where))
    return None


def new_figure(rows: int, columns: int, height: float, *, sharey: bool = False) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, sharey=sharey)


def key(text: str, **style: Any) -> Line2D:
    style = {"color": "0.55", "linestyle": "none"} | style
    return Line2D([], [], label=text, **style)


def legend(figure: Figure, study: Study, variants: Sequence[Variant], keys: list[Line2D]) -> None:
    colours = [key(study.label(v), color=colour_of(study, v), linestyle="-", linewidth=5) for v in variants]
    longest = max(len(study.label(variant)) for variant in variants)
    figure.legend(handles=colours + keys, loc="outside lower center", ncols=5 if longest < 25 else 3)


def _top_ones(study: Study) -> dict[str, str]:
    return {name: f"{title} (%)" for name, title in study.accuracies.items() if name.endswith("top1")}


def _dot_plot(
    study: Study,
    panels: Mapping[str, str],
    estimate: Callable[[Experiment, Variant, str], Estimate | None],
    keys: list[Line2D],
) -> Figure | None:
    """A band per experiment, and in it a dot with its confidence interval per variant."""
    bands: dict[str, list[tuple[Experiment, Variant]]] = {}
    for experiment, variant, _ in study.rows():
        if any(estimate(experiment, variant, name) for name in panels):
            bands.setdefault(experiment.title, []).append((experiment, variant))
    if not bands:
        return None
    height = 1.5 + 0.22 * sum(len(dots) + 1 for dots in bands.values())
    figure, grid = new_figure(1, len(panels), height, sharey=True)
    for axes, (name, title) in zip(grid[0], panels.items(), strict=True):
        for band, dots in enumerate(bands.values()):
            for place, (experiment, variant) in enumerate(dots, start=1):
                if value := estimate(experiment, variant, name):
                    y = band - 0.5 + place / (len(dots) + 1)
                    axes.errorbar(value.mean, y, xerr=value.margin, fmt="o", color=colour_of(study, variant))
        _name_bands(axes, list(bands))
        axes.set_xlabel(title)
    shown = {variant for dots in bands.values() for _, variant in dots}
    legend(figure, study, [variant for variant in study.variants if variant in shown], keys)
    return figure


def _curves(study: Study, axis: str, position: Callable[[Runs, Record], float]) -> Figure | None:
    """Means over seeds, in bands of their 95% confidence intervals."""
    if not all(run["curve"] and all(study.evaluation in p for p in run["curve"]) for run in study.runs):
        return None
    accuracies = _top_ones(study)
    panels = accuracies | {name: study.METRICS[name] for name in study.CURVE_METRICS}
    figure, grid = new_figure(len(study.experiments), 1 + len(panels), 1.2 + 2.3 * len(study.experiments))
    rows = dict(zip((experiment.title for experiment in study.experiments.values()), grid, strict=True))
    for experiment, variant, runs in study.rows():
        colour = colour_of(study, variant)
        points = list(zip(*(run["curve"] for run in runs.values()), strict=True))  # (evaluations, seeds)
        x = [position(runs, seeds[0]) for seeds in points]
        loss_axes, *others = rows[experiment.title]
        loss_axes.set(title=experiment.title, xlabel=axis, ylabel="Training loss")
        # There is no loss before the first step.
        _draw_curve(
            loss_axes, x[1:], [Estimate.of([p["loss"] for p in seeds]) for seeds in points[1:]], colour
        )
        for axes, (name, title) in zip(others, panels.items(), strict=True):
            axes.set(xlabel=axis, ylabel=title)
            _draw_curve(axes, x, [_curve_estimate(study, seeds, name) for seeds in points], colour)
    for axes in grid[:, 1 : 1 + len(accuracies)].flat:
        axes.axhline(study.chance, **_CHANCE)
        axes.set_ylim(max(-1, axes.get_ylim()[0]), min(101, axes.get_ylim()[1]))
    legend(figure, study, study.variants, [key("chance", **_CHANCE)] if accuracies else [])
    return figure


def _seconds_to_point(where: str, runs: Runs, point: Record) -> float:
    return fmean(run["curve_seconds"][str(point["step"])] for run in runs.values() if machine(run) == where)


def _curve_estimate(study: Study, points: Sequence[Record], name: str) -> Estimate:
    results = [point[study.evaluation] for point in points]
    if name not in study.ACCURACIES:
        return Estimate.of([result[name] for result in results])
    images = study.data["test"]
    return study.accuracy(results, name, min(images, study.protocol.get("curve_images", images)))


def _draw_curve(axes: Axes, x: Sequence[float], values: Sequence[Estimate], colour: Any) -> None:
    mean, margin = np.array([(value.mean, value.margin or 0) for value in values]).T
    axes.plot(x, mean, color=colour, lw=1.2, marker="." if len(x) == 1 else "")
    axes.fill_between(x, mean - margin, mean + margin, color=colour, alpha=0.12, lw=0)


def _name_bands(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False, axis="y")
    axes.locator_params(axis="x", nbins=5)
    for band in range(1, len(names), 2):
        axes.axhspan(band - 0.5, band + 0.5, color="0.96", zorder=0)


def colour_of(study: Study, variant: Variant) -> Any:
    whitened = [other for other in study.variants if other != study.baseline]
    if variant == study.baseline:
        return "0.25"
    if len(whitened) > len(_COLOURS):
        return matplotlib.colormaps["turbo"](whitened.index(variant) / (len(whitened) - 1))
    return _COLOURS[whitened.index(variant)]
