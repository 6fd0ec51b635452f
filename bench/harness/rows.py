"""What every command measures: rows of figures, which say how they are to be shown."""

from collections.abc import Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    value: float | str
    unit: str = ""  # a key of `tables.UNITS`
    interval: tuple[float, float] | None = None  # the 95% confidence interval of `value`
    quartiles: tuple[float, float] | None = None  # of the samples whose median is `value`

    def __float__(self) -> float:
        return float(self.value)


class Row(NamedTuple):
    """A row of the table called `topic`. The keys of `labels` and `figures` are the titles of its columns.

    The first label names the case. A newer record from the same machine replaces all the rows of a case.
    """

    topic: str
    labels: dict[str, str]
    figures: dict[str, Figure]

    @property
    def key(self) -> tuple[str, ...]:
        return self.topic, *self.labels.values()

    @property
    def case(self) -> str:
        return self.key[1]


def about(topic: str, rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row.topic == topic]
