"""Load the encoder of a finished run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from experiment_kit import checkpoints, imaging
from experiment_kit.errors import UserError
from experiment_kit.records import FILE_NAME, RecordFormat
from experiment_kit.trained import Trained

from .encoder import Encoder
from .settings import Settings

ENCODER = "encoder.pt"
ENCODER_VERSION = 2


def load_encoder(path: Path | str, *, statistics: str = "running", image_size: int | None = None) -> Trained:
    """The encoder in an encoder.pt, from uint8 images or image files to features.

    Args:
        statistics: "running" or "recalibrated", for the whitening layers.
        image_size: the run's, for a file of format 1 that has lost its record.
    """
    path, remedy = Path(path), f"give the {ENCODER} of a finished run"
    content = checkpoints.load(
        path, "an encoder of train.py", ("settings", "encoder"), remedy, ENCODER_VERSION
    )
    settings = RecordFormat(Settings).settings_from(content["settings"], path)
    if content["format_version"] == 1:
        content |= _added_in_format_two(settings, path)
    stored = content["preprocessing"]["image_size"]
    if not (size := stored or image_size):
        raise UserError(
            f"{path} has format 1, which does not say its image size: put its record.json beside it, "
            "or give --image-size"
        )
    if stored and image_size not in (None, stored):
        raise UserError(f"{path} was trained on images of {stored} px, not {image_size}")
    content["preprocessing"]["image_size"] = size
    return Trained(Encoder(replace(settings, devices=1), size), content, "encoder", statistics)


def _added_in_format_two(settings: Settings, path: Path) -> dict[str, Any]:
    """Format 1 has no class names, and its image size only if that was given. Its record has the size."""
    image_size = settings.image_size
    if image_size is None and (beside := path.with_name(FILE_NAME)).exists():
        record = RecordFormat(Settings).read(beside)
        if Settings(**record["settings"]) == settings:
            image_size = record["data"]["image_size"]
    preprocessing: dict[str, Any] = {
        "image_size": image_size,
        "mean": list(imaging.MEAN),
        "std": list(imaging.STD),
        "pixel_ranges": {},
        "clip": False,
    }
    return {"preprocessing": preprocessing, "classes": None, "recalibrated": None}
