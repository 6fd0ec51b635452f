"""Rows as tables. The terminal and the docs show the same ones."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from experiment_kit import markdown

from .rows import Figure, Row, about

NOT_RUN = "not run"
LEGEND = "Times are medians, ± half the distance between the quartiles. Brackets hold 95% intervals."


def number(value: float) -> str:
    """Three significant digits, and an exponent only where they would be lost."""
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{number(seconds * scale)} {unit}" if seconds >= 0 else "below the noise"


UNITS: dict[str, Callable[[float], str]] = {
    "": number,
    "count": "{:g}".format,
    "s": duration,
    "B": lambda count: f"{number(count / 1e6)} MB",
    "×": lambda ratio: f"{number(ratio)}×",
    "%": "{:.1%}".format,  # a share of 1
    "+%": "{:+.1%}".format,  # a change, likewise
    "error": "{:.0e}".format,
    ".1f": "{:.1f}".format,
    ".2f": "{:.2f}".format,
}


def cell(figure: Figure) -> str:
    if isinstance(figure.value, str):
        return figure.value
    spell = UNITS[figure.unit]
    if figure.interval:
        low, high = (spell(end).removesuffix("×") for end in figure.interval)
        return f"{spell(figure.value)} ({low} to {high})"
    if figure.quartiles:
        return f"{spell(figure.value)} ±{(figure.quartiles[1] - figure.quartiles[0]) / 2 / figure.value:.1%}"
    return spell(figure.value)


class Table(NamedTuple):
    header: list[str]
    lines: list[list[str]]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Table:
        """If the rows are all of one case, it is named once, in the header."""
        labels = list(rows[0].labels)
        titles = list(dict.fromkeys(title for row in rows for title in row.figures))
        lines = [
            [*row.labels.values(), *(cell(row.figures.get(title, Figure(""))) for title in titles)]
            for row in rows
        ]
        if len(labels) == 2 and len({row.case for row in rows}) == 1:
            return cls([f"{labels[0]}: {rows[0].case}", *titles], [line[1:] for line in lines])
        return cls([*labels, *titles], lines)

    def text(self) -> str:
        """Columns that do not fit the terminal go on below, beside the first one again."""
        blocks: list[list[str]] = []
        for title, *cells in zip(self.header, *self.lines, strict=True):
            width = max(map(len, [title, *cells]))
            column = [f"{text:{width}}  " for text in (title, "-" * width, *cells)]
            if not blocks:
                first, blocks = column, [column]
                continue
            if len(blocks[-1][0]) + width > shutil.get_terminal_size((120, 0)).columns:
                blocks.append(first)
            blocks[-1] = list(map(str.__add__, blocks[-1], column))
        return "\n\n".join("\n".join(map(str.rstrip, block)) for block in blocks)

    def markdown(self) -> str:
        return markdown.table(self.header, self.lines)


def pivot(rows: Iterable[Row], label: str, figure: str) -> list[Row]:
    """One figure of each row, with a column for each value of `label`."""
    merged: dict[tuple[str, ...], Row] = {}
    for row in rows:
        if figure in row.figures:
            line = Row(row.topic, {title: text for title, text in row.labels.items() if title != label}, {})
            merged.setdefault(line.key, line).figures[row.labels[label]] = row.figures[figure]
    return list(merged.values())


def show(rows: Sequence[Row]) -> None:
    """Prints a table for each topic."""
    for topic in dict.fromkeys(row.topic for row in rows):
        print("", Table.of(about(topic, rows)).text(), sep="\n", flush=True)
