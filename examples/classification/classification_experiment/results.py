"""The report, with the published accuracies that the runs can be set beside."""

from experiment_kit import markdown, report, study

from .settings import Settings


class Study(study.Study):
    SETTINGS = Settings


class Report(report.Report):
    STUDY, TITLE = Study, "Whitening in classification"
    INTRODUCTION = """\
Written by `examples/classification/report.py`. Accuracies are the last weights', in percent on the test
images, and means over seeds. SWBN's movement is ‖W − I‖/‖I‖, as a mean over the layers: near 0, the run has
measured BatchNorm."""

    def published(self, study: Study) -> list[str]:
        if not study.is_on("cifar10", 50_000, 10_000) or ("cifar-resnet56",) not in study.experiments:
            return []
        rows = [
            ["Zhang et al. (2021), as a public replication quotes them", "92.92", "93.4"],
            ["That replication", "93.50", "93.67"],
        ]
        return [
            "For scale, ResNet-56 on CIFAR-10 after the full recipe:",
            markdown.table(["Source", "BatchNorm", "SWBN, kl"], rows),
        ]
