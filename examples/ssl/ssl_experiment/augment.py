"""Each method's views of a batch, as a pure function of the images and of uniform noise.

Drawing the noise elsewhere makes a step repeatable after a restart, on any number of devices, and
inside a CUDA graph.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from experiment_kit import imaging
from experiment_kit.imaging import crop_boxes

from .branches import run_on_streams

_NOISE_SHARES = (imaging.CROP_NOISE, 4, 4, 1, 5)  # crop, jitter amounts, their order, sigma, coins
NOISE_PER_VIEW = sum(_NOISE_SHARES)
JITTER_CHANCE, GREY_CHANCE = 0.8, 0.2
MIN_SIGMA, MAX_SIGMA = 0.1, 2.0
GLOBAL_VIEWS = 2

_JITTER_A = (0.4, 0.4, 0.2, 0.1)
_JITTER_B = (0.8, 0.8, 0.8, 0.2)
_JITTER_C = (0.4, 0.4, 0.4, 0.1)


@dataclass(frozen=True)
class View:
    size: int
    area: tuple[float, float] = (0.08, 1.0)
    jitter: tuple[float, float, float, float] | None = None  # None also turns greyscale off
    blur: float = 0.0
    solarise: float = 0.0
    solarise_first: bool = False
    bicubic: bool = False


def recipe(method: str, size: int) -> list[View]:
    """The paper's views. DINO and SwAV take those of the paper's data set that is nearest in size."""
    if method == "supervised":
        return [View(size)]
    if method in ("byol", "barlow"):
        return [View(size, jitter=_JITTER_A, blur=1.0), View(size, jitter=_JITTER_A, blur=0.1, solarise=0.2)]
    if method == "simclr":
        return [View(size, jitter=_JITTER_B, blur=0.5)] * 2
    if method == "vicreg":
        return [View(size, jitter=_JITTER_A, blur=0.5, solarise=0.1, solarise_first=True)] * 2
    like_cifar, like_stl = size < 48, size >= 80
    if method == "swav":
        if not like_stl:
            return [View(size, (0.14, 1.0), _JITTER_C)] * 2
        whole = View(size, (0.5, 1.0), _JITTER_B, blur=0.5)
        return [whole] * 2 + [replace(whole, size=size // 2, area=(0.3, 0.5))] * 6
    first = View(size, (0.5, 1.0), _JITTER_A, bicubic=True)
    second = replace(first, solarise=0.2)
    local = replace(first, size=size // 2, area=(0.3, 0.5))
    if like_stl:
        return [replace(first, blur=1.0), replace(second, blur=0.1)] + [replace(local, blur=0.5)] * 6
    return [first, second] + [local] * (0 if like_cifar else 6)


def make_view(images: Tensor, view: View, noise: Tensor) -> Tensor:
    """Augment images from 0 to 1, given `noise` (n, NOISE_PER_VIEW)."""
    crop, amounts, order, sigma, coins = noise.split(_NOISE_SHARES, dim=1)
    flip, jitter, grey, blur, solarise = coins.unbind(1)
    boxes = crop_boxes(crop, images.shape[-1], view.area)
    images = imaging.resized_crop(images, boxes, flip < 0.5, view.size, bicubic=view.bicubic)
    if view.jitter:
        centres = (1, 1, 1, 0)
        drawn = zip(centres, view.jitter, amounts.unbind(1), strict=True)
        amounts = torch.stack([centre + reach * (2 * u - 1) for centre, reach, u in drawn], dim=1)
        jittered = imaging.colour_jitter(images, amounts, order.argsort(dim=1))
        images = imaging.where(jitter < JITTER_CHANCE, jittered, images)
        images = imaging.where(grey < GREY_CHANCE, imaging.greyscale(images), images)
    if view.solarise and view.solarise_first:
        images = imaging.where(solarise < view.solarise, imaging.solarise(images), images)
    if view.blur:
        blurred = imaging.gaussian_blur(images, MIN_SIGMA + (MAX_SIGMA - MIN_SIGMA) * sigma[:, 0])
        images = imaging.where(blur < view.blur, blurred, images)
    if view.solarise and not view.solarise_first:
        images = imaging.where(solarise < view.solarise, imaging.solarise(images), images)
    return images


class Augment(imaging.Normalise):
    """uint8 images (n, 3, size, size) to the encoder's input."""

    def __init__(self, views: list[View]) -> None:
        super().__init__()
        self.views = views

    def forward(self, pixels: Tensor, noise: Tensor) -> list[Tensor]:
        """One tensor per view, given `noise` (n, views, NOISE_PER_VIEW)."""
        images = pixels / 255
        return run_on_streams(
            [partial(self._view, images, view, noise[:, i]) for i, view in enumerate(self.views)]
        )

    def _view(self, images: Tensor, view: View, noise: Tensor) -> Tensor:
        return self.normalise(make_view(images, view, noise))
