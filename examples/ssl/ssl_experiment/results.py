"""The report: the shared parts under the paper's figure numbers, then its Table II."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from experiment_kit import figures as shared_figures
from experiment_kit import report
from experiment_kit.markdown import table
from experiment_kit.study import Estimate
from experiment_kit.tables import HEADER, cell

from . import figures, paper
from .study import ACCURACIES, BASELINE, PAPER_VARIANT, Experiment, Study

INTRODUCTION = """\
Written by `examples/ssl/report.py`. Accuracies are in percent on the test images, and means over seeds. The
paper is Kalapos and Gyires-Tóth, "Whitening Consistently Improves Self-Supervised Learning" (2024)."""
NOT_RUN = "not run"
_AGREEMENT_STEPS = (1, 3, 10, 100)


class Report(report.Report):
    STUDY, TITLE, INTRODUCTION = Study, "Whitening in self-supervised learning", INTRODUCTION
    HEADINGS = MappingProxyType(
        {
            "accuracy": "Accuracy (the paper's figure 2)",
            "gains": "Gains (figure 3)",
            "control": "Whitening during training, against whitening afterwards",
            "curves": "Learning curves (figure 4)",
            "metrics": "Feature metrics (figure 5)",
            "time": "Time",
            "agreement": "Agreement between implementations",
        }
    )
    FIGURES = MappingProxyType(
        {
            "accuracy": shared_figures.accuracy,
            "gains": shared_figures.gains,
            "curves": shared_figures.curves_by_epoch,
            "metrics": figures.metrics,
        }
    )

    def describe(self, study: Study) -> str:
        description = super().describe(study)
        if study.follows_paper:
            return f"{description} These runs follow the paper's protocol."
        if paper.data_set_like(study.data):
            return (
                f"{description} These runs do not follow the paper's protocol, so they do not fill Table II."
            )
        return description

    def parts(self, study: Study) -> dict[str, list[str]]:
        return super().parts(study) | {"control": _control(study), "agreement": _agreement(study)}

    def published(self, study: Study) -> list[str]:
        data = paper.data_set_like(study.data)
        rows = [
            [experiment.title, _paper_cell(theirs, "linear"), _paper_cell(theirs, "knn")]
            for experiment in study.experiments.values()
            if data and (theirs := paper.table_two().get((data, experiment.encoder, experiment.method)))
        ]
        if not rows or study.follows_paper:
            return []
        return [
            "For scale, the paper's results after 200 epochs, without → with whitening:",
            table(["Experiment", "Linear top-1", "k-NN top-1"], rows),
        ]

    def closing(self, studies: Sequence[Study]) -> list[str]:
        return table_two_section(studies)


def table_two_section(studies: Sequence[Study]) -> list[str]:
    """For those of the paper's data sets that the studies are on."""
    blocks = [
        "## Table II",
        "Top-1 accuracy without → with IterNorm at T=5, and the gain. Our cells take only finished runs of "
        "the paper's protocol: its data, 200 epochs and batch 256.",
    ]
    header = ["Encoder", "Method", "Linear: paper", "Linear: ours", "k-NN: paper", "k-NN: ours", "Our runs"]
    for data, known in paper.DATA.items():
        if data not in map(paper.data_set_like, (study.data for study in studies)):
            continue
        ours = [study for study in studies if study.follows_paper and study.data["name"] == data]
        rows = []
        for (name, encoder, method), theirs in paper.table_two().items():
            if name != data:
                continue
            matches = [
                (s.experiments[encoder, method], s) for s in ours if (encoder, method) in s.experiments
            ]
            for experiment, study in matches or [(Experiment(encoder, method), Study({}, {}))]:
                row = [encoder, paper.METHODS[method]]
                for probe in ("linear", "knn"):
                    row += [_paper_cell(theirs, probe), _our_cell(experiment, f"{probe}_top1")]
                seeds = [len(experiment.variants.get(variant, {})) for variant in (BASELINE, PAPER_VARIANT)]
                rows.append([*row, f"{seeds[0]} and {seeds[1]} seed(s) {study.flags}" if any(seeds) else ""])
        blocks += [f"### {known.title}", table(header, rows)]
    return blocks if len(blocks) > 2 else []


def _control(study: Study) -> list[str]:
    if study.evaluation == "whitener" or not study.has_labels:
        return []
    rows = []
    for experiment, variant, _ in study.rows():
        for name in ("linear_top1", "knn_top1"):
            trained, whitened = experiment.values(variant, name), experiment.values(variant, name, "whitener")
            control = experiment.values(BASELINE, name, "whitener")
            if whitened:
                gains = [Estimate.of_gain(whitened, trained), None, None]
                if variant != BASELINE:
                    gains[1:] = Estimate.of_gain(trained, control), Estimate.of_gain(whitened, control)
                row = [experiment.title, study.label(variant), str(len(whitened)), ACCURACIES[name]]
                row.append(cell(Estimate.of(list(whitened.values())), ".2f"))
                rows.append(row + [cell(gain, "+.2f") for gain in gains])
    if not rows:
        return []
    gain_titles = [
        "Gain from the Whitener",
        "Gain over the control",
        "Gain over the control, with a Whitener",
    ]
    return [
        "A `Whitener` is fitted to each finished encoder's training features. The control is the encoder "
        "trained with no whitening, followed by its Whitener. Gains are paired by seed, and ± is the 95% "
        "confidence interval over the seeds.",
        table([*HEADER, "Probe", "With a Whitener", *gain_titles], rows),
    ]


def _agreement(study: Study) -> list[str]:
    rows = []
    for experiment, variant, _ in study.rows():
        if variant.whiten.startswith("iternorm-"):
            for other, fused in experiment.pairs(variant, replace(variant, whiten="iternorm")):
                gaps = [abs(a - b) for a, b in zip(other["losses"], fused["losses"], strict=True)]
                cells = [
                    f"{max(gaps[:steps]):.1e}" if steps <= len(gaps) else "" for steps in _AGREEMENT_STEPS
                ]
                rows.append([experiment.title, study.label(variant), str(other["settings"]["seed"]), *cells])
    if not rows:
        return []
    return [
        "The largest difference from the fused IterNorm's training loss, with the same seed.",
        table(["Experiment", "Whitening", "Seed", *(f"Up to step {n}" for n in _AGREEMENT_STEPS)], rows),
    ]


def _paper_cell(row: Mapping[str, float], probe: str) -> str:
    return f"{row[probe]:.2f} → {row[f'{probe}_whitened']:.2f} ({row[f'{probe}_gain']:+.2f})"


def _our_cell(experiment: Experiment, name: str) -> str:
    results = [experiment.result(variant, name) for variant in (BASELINE, PAPER_VARIANT)]
    if not any(results):
        return NOT_RUN
    text = " → ".join(f"{result.mean:.2f}" if result else NOT_RUN for result in results)
    gain = experiment.gain(PAPER_VARIANT, name)
    return f"{text} ({cell(gain, '+.2f')})" if gain else text
