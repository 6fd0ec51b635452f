"""report.md and its figures, from the records of one example."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from matplotlib.figure import Figure

from . import figures, records, tables
from .errors import printable
from .markdown import escape
from .settings import EVALUATIONS
from .study import Study


class Report:
    """An example names its study, and may add its paper's results and parts of its own."""

    STUDY: ClassVar[type[Study]]
    TITLE: ClassVar[str]
    INTRODUCTION: ClassVar[str]
    # The parts of a study's section, in order. Each is the tables and the figure with its key.
    HEADINGS: ClassVar[Mapping[str, str]] = {
        "accuracy": "Accuracy",
        "gains": "Gains",
        "curves": "Learning curves, against steps",
        "curves-by-time": "Learning curves, against training time",
        "metrics": "Other measures",
        "time": "Time",
    }
    FIGURES: ClassVar[Mapping[str, Callable[[Any], Figure | None]]] = {
        "accuracy": figures.accuracy,
        "gains": figures.gains,
        "curves": figures.curves,
        "curves-by-time": figures.curves_by_time,
    }

    def write(self, runs: Sequence[Path], out: Path, note: str | None, evaluation: str) -> Path:
        studies, left_out = self.STUDY.collect(runs, evaluation)
        out.mkdir(parents=True, exist_ok=True)
        blocks = [f"# {self.TITLE}", self.INTRODUCTION, f"Evaluation: {EVALUATIONS[evaluation]}."]
        if note:
            blocks.append(f"Note: {escape(note)}")
        for position, study in enumerate(studies, start=1):
            pictures = self.draw(study, out, prefix=f"{position}-{records.slug(study.data['name'])}")
            blocks += self.section(study, pictures)
        blocks += self.closing(studies) + tables.left_out_section(left_out)
        report = out / "report.md"
        report.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
        return report

    def draw(self, study: Study, folder: Path, prefix: str) -> dict[str, str]:
        """Save the figures that the study has data for, and return their file names by part."""
        steps = " or ".join(f"{steps:,}" for steps in sorted({run["step"] for run in study.runs}))
        files = {}
        with figures.style():
            for part, make in self.FIGURES.items():
                if figure := make(study):
                    figure.suptitle(f"{printable(study.data['name'])}, {steps} steps", fontweight="bold")
                    files[part] = f"{prefix}-{part}.png"
                    figure.savefig(folder / files[part], dpi=100, metadata={"Software": None})
        return files

    def section(self, study: Study, pictures: Mapping[str, str]) -> list[str]:
        description = self.describe(study)
        if study.protocol:
            description += f" Settings other than the defaults: {escape(study.flags)}."
        blocks = [f"## {escape(study.data['name'])}", description]
        blocks += [f"**Too few images.** {caution}" for caution in study.cautions()]
        parts = self.parts(study)
        for part, heading in self.HEADINGS.items():
            content = parts.get(part, []) + ([f"![{heading}]({pictures[part]})"] if part in pictures else [])
            blocks += [f"### {heading}", *content] if content else []
        return blocks

    def describe(self, study: Any) -> str:
        data = study.data
        return f"{data['train']:,} training and {data['test']:,} test images of {data['image_size']} px."

    def parts(self, study: Any) -> dict[str, list[str]]:
        return {
            "accuracy": tables.accuracies(study) + self.published(study),
            "gains": tables.gains(study),
            "metrics": tables.metrics(study),
            "time": tables.times(study),
        }

    def published(self, study: Any) -> list[str]:
        """Published results to set beside the study's, if it is on their data."""
        return []

    def closing(self, studies: Sequence[Any]) -> list[str]:
        return []
