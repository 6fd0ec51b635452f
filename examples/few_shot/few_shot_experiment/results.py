"""The report, with the published accuracies that the runs can be set beside."""

from types import MappingProxyType

from experiment_kit import report, study

from .settings import METHODS, Settings

PUBLISHED = {1: 55.5, 5: 72.0}  # by shots


class Experiment(study.Experiment):
    METHOD_TITLES = METHODS


class Study(study.Study):
    SETTINGS, EXPERIMENT = Settings, Experiment
    ACCURACIES = MappingProxyType({"top1": "Top-1"})

    @property
    def settings(self) -> Settings:
        return Settings(**self.protocol)

    @classmethod
    def _experiment_key(cls, settings: Settings) -> tuple[str, str]:
        return settings.recipe.backbone, settings.method


class Report(report.Report):
    STUDY, TITLE = Study, "Whitening in few-shot classification"
    INTRODUCTION = """\
Written by `examples/few_shot/report.py`. Accuracies are the last weights', in percent on episodes of the test
classes, and means over seeds. The curves are on the validation classes where there are any. SWBN's movement
is ‖W − I‖/‖I‖, as a mean over the layers: near 0, the run has measured BatchNorm."""

    def describe(self, study: Study) -> str:
        settings = study.settings
        return (
            f"{settings.ways}-way, {settings.shots}-shot, over {settings.test_episodes:,} test episodes with "
            f"{settings.test_queries} queries per class. {super().describe(study)}"
        )

    def published(self, study: Study) -> list[str]:
        settings = study.settings
        comparable = settings.ways == 5 and ("conv4", "protonet") in study.experiments
        if not (comparable and settings.shots in PUBLISHED and study.is_on("cifar-fs", 38_400, 12_000)):
            return []
        return [
            f"For scale, Bertinetto et al. (2019) give {PUBLISHED[settings.shots]} for a Prototypical "
            "Network with BatchNorm on this task."
        ]
