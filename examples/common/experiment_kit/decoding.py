"""Turn an image file into a square of 8-bit RGB.

Pixels of more than 8 bits do not say which value is white. That is settled once for a whole data set, since
scaling each image by its own values would erase the differences in brightness between them.
"""

import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .errors import UserError, note

Range = tuple[float, float]  # the values of black and of white

FULL_RANGES: Mapping[str, Range] = {"float": (0, 1), "integer": (0, 2**16)}
_DEEP_EXTENSIONS = frozenset({".png", ".pgm", ".ppm", ".tif", ".tiff"})
_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 28, 31)
_NARROWEST = 1 / 32  # an image that spans less of the range is left with under 8 grey levels
_GIVE_RANGE = "give --pixel-range=LOW:HIGH, the values of black and white"


@dataclass(frozen=True)
class Levels:
    """How float and deep integer pixels become 8 bits. Only a range that the user gave may `clip` them."""

    ranges: Mapping[str, Range] = field(default_factory=dict)  # by kind of pixel
    clip: bool = False

    @classmethod
    def given(cls, low: float, high: float) -> "Levels":
        return cls(dict.fromkeys(FULL_RANGES, (low, high)), clip=True)

    @classmethod
    def measured(cls, paths: Iterable[Path]) -> "Levels":
        """0 to 1 for floats that stay there, and otherwise the smallest usual bit depth that fits."""
        extremes: dict[str, dict[Path, Range]] = {}
        for path in paths:
            if path.suffix.lower() in _DEEP_EXTENSIONS:
                # A corrupt file is reported later, with all the others.
                with suppress(Exception), Image.open(path) as image:
                    if kind := _kind(image) or _deep_colour(image):
                        values = _finite(image.convert("RGB") if kind == "colour" else image)
                        extremes.setdefault(kind, {})[path] = values.min().item(), values.max().item()
        _require_bright_colour(extremes.pop("colour", {}))
        return cls({kind: _range_of(kind, found) for kind, found in extremes.items()})

    @property
    def non_default(self) -> dict[str, list[float]]:
        return {kind: list(span) for kind, span in self.ranges.items() if span != FULL_RANGES[kind]}

    def reduce(self, image: Image.Image, kind: str) -> Image.Image:
        values = _finite(image).astype(np.float64)
        low, high = self.ranges.get(kind, FULL_RANGES[kind])
        least, most = values.min(), values.max()
        unmeasured_and_black = kind not in self.ranges and 0 < most < _NARROWEST * high
        if not self.clip and (least < low or most > high or unmeasured_and_black):
            raise ValueError(f"its values are {least:g} to {most:g}, and white is {high:g}; {_GIVE_RANGE}")
        return Image.fromarray(((values - low) * (256 / (high - low))).clip(0, 255).astype(np.uint8))


def decode(path: Path, size: int, levels: Levels | None = None) -> np.ndarray:
    """The image's central square as uint8 RGB (size, size, 3): upright, and on white if transparent."""
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * size, 2 * size))  # a large JPEG decodes much faster at a reduced scale
            image = ImageOps.exif_transpose(file)
        if kind := _kind(image):  # which convert() would clip
            image = (levels or Levels()).reduce(image, kind)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return fit(image.convert("RGB"), size)
    except Exception as error:  # Pillow's decoders raise many unrelated types
        raise _unreadable(path, error) from None


def fit(image: Image.Image, size: int) -> np.ndarray:
    return np.array(ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))


def short_side(path: Path) -> int:
    try:
        with Image.open(path) as image:
            return min(image.size)
    except Exception as error:
        raise _unreadable(path, error) from None


def _kind(image: Image.Image) -> str | None:
    return "float" if image.mode == "F" else "integer" if image.mode.startswith("I") else None


def _deep_colour(image: Image.Image) -> str | None:
    """Pillow names 16-bit colour only in its plan for decoding a file, and keeps the top 8 bits of it."""
    return "colour" if any(";16" in str(tile[3]) for tile in getattr(image, "tile", ())) else None


def _finite(image: Image.Image) -> np.ndarray:
    if not np.isfinite(values := np.asarray(image)).all():
        raise ValueError("it has NaN or infinite pixels")
    return values


def _range_of(kind: str, extremes: Mapping[Path, Range]) -> Range:
    darkest = min(extremes, key=lambda path: extremes[path][0])
    brightest = max(extremes, key=lambda path: extremes[path][1])
    least, most = extremes[darkest][0], extremes[brightest][1]
    if least < 0:
        raise UserError(
            f"{darkest} has negative pixels, and the values are {least:g} to {most:g}: {_GIVE_RANGE}"
        )
    depth = next((bits for bits in _DEPTHS if most < 2**bits), _DEPTHS[-1])
    white = 1 if kind == "float" and most <= 1 else 2**depth
    typical = statistics.median_high(high for _, high in extremes.values())
    if least < most and typical - least < _NARROWEST * white:
        raise UserError(
            f"most {kind} images have values from {least:g} to {typical:g} only, and would be nearly blank "
            f"with white at {white:g} ({brightest} reaches {most:g}): {_GIVE_RANGE}"
        )
    if dark := [path for path, (_, high) in extremes.items() if 0 < high < _NARROWEST * white]:
        note(f"{len(dark)} of {len(extremes)} {kind} images are nearly black, such as {dark[0]}")
    return 0, white


def _require_bright_colour(extremes: Mapping[Path, Range]) -> None:
    if extremes and statistics.median_high(high for _, high in extremes.values()) < 16:
        raise UserError(
            f"{min(extremes, key=lambda path: extremes[path][1])} and others are 16-bit colour images that "
            "use at most 12 bits, and Pillow reads only the top 8: scale them to the full range, or to 8 bits"
        )


def _unreadable(path: Path, error: Exception) -> UserError:
    reason = str(error)
    if isinstance(error, Image.UnidentifiedImageError):
        is_tiff = path.suffix.lower() in (".tif", ".tiff")
        reason = "not an image" + ", or a TIFF that Pillow cannot read, as with float colour" * is_tiff
    return UserError(f"cannot read the image {path} ({reason}): replace or remove it")
