"""The chart of the layers' times: one line for each case, one mark for each layer, one panel per machine."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from . import tables
from .rows import Figure, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Label, colour, marker, and the lane within a line. A published layer has its method's, with a hollow mark.
_STYLES = {
    "batchnorm": ("BatchNorm", "#333333", "d", 0.0),
    "iternorm": ("whiten.IterNorm", "#0072b2", "o", -0.22),
    "published-iternorm": ("published IterNorm", "#0072b2", "o", -0.22),
    "swbn": ("whiten.SWBN", "#d55e00", "s", 0.22),
    "published-swbn": ("published SWBN", "#d55e00", "s", 0.22),
}


def fastest(rows: Sequence[Row]) -> dict[str, dict[str, Figure]]:
    """For each case, each layer's time in the mode, eager, compiled or graphed, that suits it best."""
    times: dict[str, dict[str, Figure]] = defaultdict(dict)
    for row in rows:
        layer, _, mode = row.labels["Variant"].partition(":")
        if layer in _STYLES and mode != "contiguous" and (both := row.figures.get("Both")):
            times[row.case][layer] = min(both, times[row.case].get(layer, both), key=float)
    return times


def draw(machines: Mapping[str, Sequence[Row]], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    times = {machine: fastest(rows) for machine, rows in machines.items()}
    heights = [0.42 * len(cases) + 1 for cases in times.values()]
    canvas = Canvas(figsize=(10, sum(heights) + 0.6), layout="constrained")
    panels = canvas.subplots(len(times), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (machine, cases) in zip(panels, times.items(), strict=True):
        _draw_panel(panel, cases)
        panel.set_title(machine, loc="left", parse_math=False)
    marks = {str(line.get_label()): line for panel in panels for line in panel.lines}
    keys = [marks[label] for label, *_ in _STYLES.values() if label in marks]
    canvas.legend(handles=keys, loc="outside lower center", ncols=len(_STYLES), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, dpi=120)


def _label(case: str) -> str:
    words = re.sub(r",g(\d+)", r",\1 groups", case).replace("relu", "ReLU")
    return re.sub(r"(?<=\d)x", " × ", words).replace(",", ", ")


def _draw_panel(panel: Axes, cases: Mapping[str, Mapping[str, Figure]]) -> None:
    from matplotlib.ticker import EngFormatter

    for line, times in enumerate(cases.values()):
        if line % 2 == 0:
            panel.axhspan(line - 0.5, line + 0.5, color="#f3f3f3", zorder=0)
        for layer, time in times.items():
            label, colour, marker, lane = _STYLES[layer]
            y, face = line + lane, "white" if layer.startswith("published") else colour
            panel.hlines(y, *(time.quartiles or (0, 0)), color=colour, linewidth=2)
            panel.plot(float(time), y, marker, label=label, color=colour, mfc=face, markersize=6, mew=1.4)
            if published := times.get(f"published-{layer}"):
                ends = float(time), float(published)
                panel.hlines(y, *ends, color=colour, linewidth=0.7, zorder=1)
                text, place = f"{tables.number(ends[1] / ends[0])}×", (max(ends), y)
                panel.annotate(text, place, (9, 0), textcoords="offset points", va="center", color=colour)
    panel.set_xscale("log")
    panel.margins(x=0.11)
    panel.xaxis.set_major_formatter(EngFormatter("s"))
    panel.tick_params(axis="x", which="minor", labelbottom=False)
    panel.grid(axis="x", color="#d8d8d8")
    panel.set_axisbelow(True)
    panel.set_yticks(range(len(cases)), list(map(_label, cases)))
    panel.set_ylim(len(cases) - 0.5, -0.5)
    panel.set_xlabel("Forward plus backward, in the fastest mode timed (labels: speed-up over published)")
