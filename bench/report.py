"""Generate the tables and the chart in README.md and docs/ from bench/results/*.json, or print records.

Each section replaces the lines between `<!-- bench:NAME -->` and `<!-- /bench:NAME -->`. NAME is one of
`SECTIONS`, or the topic of some rows. Of each machine, the newest rows of each case are shown.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from harness import ROOT, cases, chart, cli, records, tables, targets
from harness.records import Record
from harness.rows import Figure, Row, about
from harness.tables import NOT_RUN, Table

from experiment_kit import markdown
from experiment_kit.atomic import atomic_write

CHART = "docs/headline.png"
DEVICES = {"cpu": "CPU", "cuda": "GPU"}
COMPARED = ("batchnorm", "iternorm", "published-iternorm", "swbn", "published-swbn")

_SECTION = re.compile(r"^(<!-- bench:(\w+) -->)\n.*?^(<!-- /bench:\2 -->)$", re.MULTILINE | re.DOTALL)


class Machine:
    """The rows of one machine that are not outdated."""

    def __init__(self, oldest_first: Sequence[Record]) -> None:
        self.name, self.device_type = oldest_first[0].machine, oldest_first[0].hardware["type"]
        self._newest = {row.key[:2]: record for record in oldest_first for row in record.rows}
        self.rows = [r for record in oldest_first for r in record.rows if self._newest[r.key[:2]] is record]

    def sources(self, keys: Iterable[tuple[str, ...]]) -> Iterator[str]:
        """Where these rows come from."""
        found = (self._newest[key[:2]] for key in keys if key[:2] in self._newest)
        lines = (f"{markdown.escape(each.provenance)}: {markdown.code(each.command)}" for each in found)
        yield from dict.fromkeys(lines)


def published(folder: Path) -> list[Machine]:
    """CPUs first."""
    by_machine = defaultdict(list)
    for record in records.read_folder(folder):
        if not record.rehearsal:
            by_machine[record.machine].append(record)
    return sorted(map(Machine, by_machine.values()), key=lambda machine: machine.device_type)


def section(
    machines: Sequence[Machine],
    topics: Sequence[str],
    shape: Callable[[list[Row]], list[Row]] = list,
    expected_on: Iterable[str] = DEVICES,
) -> Iterator[str]:
    """For each machine, a table for each topic, with its rows put into `shape`."""
    seen = set()
    for machine in machines:
        found = [rows for topic in topics if (rows := about(topic, machine.rows))]
        yield from (Table.of(shaped).markdown() for rows in found if (shaped := shape(rows)))
        yield from machine.sources(row.key for rows in found for row in rows)
        seen |= {machine.device_type} if found else set()
    yield from (f"On a {DEVICES[kind]}: {NOT_RUN}." for kind in expected_on if kind not in seen)


def abridged(rows: list[Row], *, without: Sequence[str] = (), ranges: bool = False) -> list[Row]:
    """For a page of the manual. The record has the rest."""

    def kept(row: Row) -> dict[str, Figure]:
        figures = {title: figure for title, figure in row.figures.items() if title not in without}
        return figures if ranges else {title: Figure(*figure[:2]) for title, figure in figures.items()}

    return [row._replace(figures=kept(row)) for row in rows]


def layer_times(rows: list[Row]) -> list[Row]:
    return abridged(
        tables.pivot((row for row in rows if row.labels["Variant"] in COMPARED), "Variant", "Both")
    )


def network_ratios(rows: list[Row]) -> list[Row]:
    ratios = tables.pivot(rows, "Norm", "/ BatchNorm")
    titles = "Training step / BatchNorm's (95% interval)", "Groups of"
    return [row._replace(labels=dict(zip(titles, row.labels.values(), strict=True))) for row in ratios]


def verdicts(machines: Sequence[Machine]) -> Iterator[str]:
    for kind, device in DEVICES.items():
        keys = [key for target in targets.TARGETS[kind] for key in target.keys]
        found = [(each.rows, list(each.sources(keys))) for each in machines if each.device_type == kind]
        for rows, sources in [pair for pair in found if pair[1]] or [([], [])]:
            header, lines = Table.of(targets.verdicts(kind, rows))
            yield Table([f"On a {device}", *header[1:]], lines).markdown()
            yield from sources


def profiles(machines: Sequence[Machine]) -> Iterator[str]:
    """Where IterNorm's time goes, in the cases whose target it does not meet."""
    for machine in machines:
        unmet = targets.unmet(machine.device_type, machine.rows)
        names = [f"iternorm, {key[1]}" for key in unmet if key[::2] == ("layers", "iternorm")]
        names += [f"{key[1]}, IterNorm {key[3]}" for key in unmet if key[::2] == ("networks", "IterNorm")]
        found = {name: [row for row in about("profile", machine.rows) if row.case == name] for name in names}
        if lines := [[name, _largest_parts(rows)] for name, rows in found.items() if rows]:
            yield markdown.table(["Profile", "Share of the time"], lines)
            yield from machine.sources(row.key for rows in found.values() for row in rows)


def _largest_parts(rows: Iterable[Row]) -> str:
    shares = {row.labels["Part"]: float(row.figures["Share"]) for row in rows if row.labels["Part"] != "all"}
    largest = sorted((part for part in shares if shares[part] >= 0.02), key=lambda part: -shares[part])
    return "; ".join(f"{re.sub(r'^(aten::|whiten: )', '', part)} {shares[part]:.0%}" for part in largest)


def headline_rows(machine: Machine) -> list[Row]:
    names = cases.HEADLINE.get(machine.device_type, ())
    return [row for name in names for row in about("layers", machine.rows) if row.case == name]


def headline(machines: Sequence[Machine]) -> Iterator[str]:
    shown = [machine for machine in machines if headline_rows(machine)]
    if shown:
        yield f"![Time of BatchNorm, of whiten's layers and of the published ones]({CHART})"
    for machine in shown:
        yield from machine.sources(row.key for row in headline_rows(machine))
    kinds = {machine.device_type for machine in shown}
    yield from (f"On a {device}: {NOT_RUN}." for kind, device in DEVICES.items() if kind not in kinds)


_STEP = partial(abridged, without=["Rounds", "Forward", "Backward"], ranges=True)
_FUNCTIONS = partial(abridged, without=["Baseline"])
SECTIONS: dict[str, Callable[[Sequence[Machine]], Iterable[str]]] = {
    "chart": headline,
    "targets": verdicts,
    "profiles": profiles,
    "networks": partial(section, topics=["networks"], shape=network_ratios),
    "overhead": partial(section, topics=["overhead", "layer_alone"], shape=_STEP),
    "layers": partial(section, topics=["layers"], shape=layer_times),
    "functions": partial(section, topics=["functions"], shape=_FUNCTIONS, expected_on=["cpu"]),
    "suite": partial(section, topics=["suite", "training"], expected_on=["cuda"]),
}


def fill(page: str, machines: Sequence[Machine]) -> str:
    def generate(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        blocks = list(SECTIONS[name](machines) if name in SECTIONS else section(machines, [name], list, ()))
        if not blocks and name not in SECTIONS:
            raise ValueError(f"no record has rows about {name!r}, and it is none of: {' '.join(SECTIONS)}")
        return "\n\n".join([opening, *blocks, closing])

    filled, count = _SECTION.subn(generate, page)
    if count != len(re.findall(r"^<!-- bench:", page, re.MULTILINE)):
        raise ValueError("a <!-- bench:NAME --> line has no <!-- /bench:NAME --> line after it")
    return filled


def update(root: Path, *, check: bool) -> None:
    machines = published(root / records.RESULTS)
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    before = {page: page.read_text(encoding="utf-8") for page in pages}
    stale = {page: text for page in pages if (text := fill(before[page], machines)) != before[page]}
    if check:
        if stale:
            raise ValueError(f"out of date: {', '.join(page.name for page in stale)}; run bench/report.py")
        return
    if panels := {machine.name: rows for machine in machines if (rows := headline_rows(machine))}:
        chart.draw(panels, root / CHART)
        print(f"Wrote {CHART}")
    for page, text in stale.items():
        with atomic_write(page) as file:
            file.write(text.encode())
        print(f"Wrote {page.relative_to(root)}")


def main(argv: Sequence[str]) -> None:
    parser = cli.plain_parser(__doc__)
    add = parser.add_argument
    add("records", nargs="*", type=Path, metavar="RECORD", help="print all of these, and write nothing")
    add("--root", type=Path, default=ROOT, help="the checkout (default: this one)")
    add("--check", action="store_true", help="write nothing; fail if a page is out of date")
    args = parser.parse_args(argv)
    try:
        for record in map(records.read, args.records):
            print(f"{record.provenance}: {record.command}", f"whiten: {record.path}", sep="\n")
            tables.show(record.rows)
        if not args.records:
            update(args.root, check=args.check)
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
