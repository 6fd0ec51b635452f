"""What this experiment's results are called, and which of its runs follow the paper."""

from experiment_kit import study as shared
from experiment_kit.records import Record
from experiment_kit.settings import NORMS

from . import paper
from .settings import METHODS, NEIGHBOURS, WHITENINGS, Settings

BASELINE = Settings()  # a variant is a Settings with only the whitening changed
PAPER_VARIANT = Settings(whiten="iternorm")
ACCURACIES = {
    "linear_top1": "Linear top-1",
    "linear_top5": "Linear top-5",
    "knn_top1": "k-NN top-1",
    "knn_top5": "k-NN top-5",
}
METRICS = {
    "correlation": "Correlation",
    "std": "Standard deviation",
    "anisotropy": "Anisotropy",
    "rank": "Rank",
    "effective_rank": "Effective rank",
    "whiteness": "Whiteness",
}
GAINS = {"linear_top1": "Linear top-1 gain", "knn_top1": "k-NN top-1 gain", "anisotropy": "Anisotropy change"}
# These leave the paper's training and its final probes as they are.
_HARMLESS = {"precision", "devices", "image_size", "eval_every", "curve_images", "curve_probe_epochs"}
_LAYERS = NORMS | {
    "none": "no whitening",
    "iternorm-reference": "reference IterNorm",
    "iternorm-published": "published IterNorm",
}
_PAPER_FEATURES = 512  # for records that do not give their encoder's width


class Experiment(shared.Experiment):
    METHOD_TITLES = paper.METHODS


class Study(shared.Study):
    SETTINGS, EXPERIMENT = Settings, Experiment
    ACCURACIES, METRICS, GAINS = ACCURACIES, METRICS, GAINS
    CURVE_METRICS = ("effective_rank",)

    @property
    def follows_paper(self) -> bool:
        return paper.data_set_like(self.data) == self.data["name"] and self.protocol.keys() <= _HARMLESS

    def label(self, variant: Settings) -> str:
        parts = [_LAYERS[variant.whiten]]
        if variant.norm != "batchnorm":
            swap = f"{_LAYERS[variant.norm]} for BatchNorm"
            parts = [swap] if variant.whiten == "none" else [*parts, swap]
        details = [
            f"{name}={value}" for name, value in variant.changes().items() if name not in ("whiten", "norm")
        ]
        return ", ".join(parts + details)

    def cautions(self) -> list[str]:
        cautions, test = super().cautions(), self.data["test"]
        if self.has_labels and (per_class := self.data["train"] / self.data["classes"]) < NEIGHBOURS:
            cautions.append(
                f"The k-NN probe takes {NEIGHBOURS} neighbours, and a class has {per_class:.0f} training "
                "images on average, so images of other classes must vote."
            )
        if test <= (width := max(run.get("features", _PAPER_FEATURES) for run in self.runs)):
            cautions.append(
                f"The feature metrics rest on {test} images of {width} features. That caps the rank and the "
                "effective rank, and inflates the correlation and the anisotropy."
            )
        return cautions

    @classmethod
    def _complete(cls, record: Record, settings: Settings) -> None:
        if (settings.whiten, settings.norm) == ("none", "batchnorm"):  # which has nothing to recalibrate
            record["final"].setdefault("recalibrated", record["final"]["running"])

    @classmethod
    def _run_order(cls, settings: Settings) -> tuple[object, ...]:
        return settings.encoder != "resnet18", settings.encoder, METHODS.index(settings.method), settings.seed

    def _variant_order(self, variant: Settings) -> tuple[object, ...]:
        norm, *details = super()._variant_order(variant)
        return norm, WHITENINGS.index(variant.whiten), *details
