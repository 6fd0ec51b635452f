"""Give one image the colours of another: whiten its features, then give them the other's covariance.

This is the whitening and colouring transform of style transfer. Its features are a network's, and need a
trained decoder; here they are the pixels themselves, or with --patch the squares of pixels, which carry some
texture too. It needs Pillow.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

import whiten


def recolour(content: Tensor, style: Tensor) -> Tensor:
    """Each feature map of `content` (N, C, H, W), with the mean and covariance of its own in `style`.

    The styles may have another size, and one style serves all. The result is differentiable in both.
    """
    white = whiten.InstanceWhitening(T=None, affine=False)(content).flatten(2)
    mean = style.flatten(2).mean(2, keepdim=True)
    centred = style.flatten(2) - mean
    colouring = whiten.functional.sqrt(centred @ centred.mT / centred.shape[2])
    return (colouring @ white + mean).view(content.shape)


def features(path: Path, patch: int) -> Tensor:
    """(1, 3 patch², H / patch, W / patch), from 0 to 255."""
    with Image.open(path) as file:
        pixels = torch.tensor(np.asarray(ImageOps.exif_transpose(file).convert("RGB")))
    height, width = (side - side % patch for side in pixels.shape[:2])
    return F.pixel_unshuffle(pixels[None, :height, :width].movedim(3, 1).float(), patch)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("content", type=Path, help="an 8-bit image")
    parser.add_argument("style", type=Path, help="another, of any size")
    parser.add_argument("--patch", type=int, choices=range(1, 9), default=1, help="the squares' side")
    parser.add_argument("--out", type=Path, default="recoloured.png", help="(default: %(default)s)")
    options = parser.parse_args(argv)
    result = recolour(features(options.content, options.patch), features(options.style, options.patch))
    pixels = F.pixel_shuffle(result, options.patch)[0].movedim(0, 2).round().clamp(0, 255).byte()
    Image.fromarray(pixels.numpy()).save(options.out)


if __name__ == "__main__":
    main()
