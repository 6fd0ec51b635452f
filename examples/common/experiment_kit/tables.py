"""The tables that every report has, as blocks of Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from . import records
from .markdown import escape, table
from .records import Record
from .study import Estimate, Experiment, Study, Variant

HEADER = ("Experiment", "Whitening", "Seeds")
_SWEPT = ("T", "swbn_alpha")  # each value of these is also compared with the smallest


def cell(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return ""
    margin_style = ".2g" if style.endswith("g") else style.lstrip("+")
    margin = "" if estimate.margin is None else f" ± {estimate.margin:{margin_style}}"
    return f"{estimate.mean:{style}}{margin}"


def accuracies(study: Study) -> list[str]:
    if not study.accuracies:
        return []
    return [
        f"± is the 95% confidence interval: over the seeds (Student's t) or, with one seed, from the size of "
        f"the test sample alone. Chance is {study.chance:.1f}.",
        _results(study, study.accuracies),
    ]


def metrics(study: Study) -> list[str]:
    recorded = {name for run in study.runs for results in run["final"].values() for name in results}
    columns = {name: title for name, title in study.METRICS.items() if name in recorded}
    return [_results(study, columns)] if columns else []


def gains(study: Study) -> list[str]:
    over_baseline, over_smallest = [], []
    for experiment, variant, _ in study.rows():
        over_baseline += _gain_row(study, experiment, variant, study.baseline, study.label(variant))
        for name in _SWEPT:
            value, usual = getattr(variant, name), replace(variant, **{name: getattr(study.baseline, name)})
            peers = [other for other in experiment.variants if replace(other, **{name: value}) == variant]
            if value is not None:
                smallest = min(found for other in peers if (found := getattr(other, name)) is not None)
                label = f"{study.label(usual)}, {name}={value} against {smallest}"
                over_smallest += _gain_row(
                    study, experiment, variant, replace(variant, **{name: smallest}), label
                )
    if not (rows := over_baseline + over_smallest):
        return []
    return [
        f"Against the run with {study.label(study.baseline)} that has the same seed, unless the row says "
        "otherwise. ± is the 95% confidence interval of the mean (Student's t); one seed gives none, and "
        "shows nothing. Nor does an interval that includes 0 show a difference.",
        table([*HEADER, *study.gains.values()], rows),
    ]


def times(study: Study) -> list[str]:
    rows = []
    for experiment, variant, runs in study.rows():
        for where in sorted({machine(run) for run in runs.values()}):
            ours = [run for run in runs.values() if machine(run) == where]
            bases = [
                run for run in experiment.variants.get(study.baseline, {}).values() if machine(run) == where
            ]
            row = [experiment.title, study.label(variant), where]
            for clock in records.CLOCKS:
                seconds = _mean_seconds(ours, clock)
                row.append(f"{seconds:.1f}")
                if clock != "evaluation" and bases and variant != study.baseline:
                    row[-1] += f" ({seconds / _mean_seconds(bases, clock) - 1:+.1%})"
            rows.append(row)
    clocks = ["Training, wall", "Training, CPU", "Evaluation", "Whole run"]
    return [
        f"Seconds, and the change from {study.label(study.baseline)} on the same kind of machine. CPU time "
        "is the process's own. Where a CPU run has less of it than of wall time, other work shared the "
        "machine. That also inflates CPU time, so the changes are then no measure of what whitening costs.",
        table(["Experiment", "Whitening", "Machine", *clocks], rows),
    ]


def left_out_section(lines: Sequence[str]) -> list[str]:
    return ["## Runs left out", "\n".join(f"- Run {escape(line)}" for line in lines)] if lines else []


def machine(run: Record) -> str:
    """What a run's times depend on."""
    descriptions = {
        invocation["hardware"]
        + (f", {invocation['threads']} thread(s)" if invocation["hardware"].endswith("(CPU)") else "")
        + "".join(f", --{option}" for option in ("compile", "graph") if invocation[option])
        for invocation in run["sittings"]
    }
    return "; ".join(sorted(descriptions))


def _results(study: Study, columns: Mapping[str, str]) -> str:
    rows = []
    for experiment, variant, runs in study.rows():
        results = {name: study.estimate(experiment, variant, name) for name in columns}
        if any(results.values()):
            cells = [cell(result, ".2f" if n in study.ACCURACIES else ".4g") for n, result in results.items()]
            rows.append([experiment.title, study.label(variant), str(len(runs)), *cells])
    return table([*HEADER, *columns.values()], rows)


def _gain_row(
    study: Study, experiment: Experiment, variant: Variant, over: Variant, label: str
) -> list[list[str]]:
    """One row, or none if no seed has run both variants."""
    found = {name: experiment.gain(variant, name, over) for name in study.gains}
    cells = [cell(gain, "+.2f" if name in study.ACCURACIES else "+.3f") for name, gain in found.items()]
    counts = [gain.count for gain in found.values() if gain]
    return [[experiment.title, label, str(counts[0]), *cells]] if counts else []


def _mean_seconds(runs: Sequence[Record], clock: str) -> float:
    return fmean(records.seconds(run, clock) for run in runs)
