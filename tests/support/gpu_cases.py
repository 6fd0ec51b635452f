"""The sizes of the GPU tests. test_reach.py holds them to several trips of each loop on an H100."""

import itertools
from functools import partial

import torch

import whiten

IMAGES, WIDE = (52, 64, 32, 32), (21000, 160)

CASES = {
    "samples": (whiten.IterNorm, (256, 512)),
    "tiled": (whiten.IterNorm, WIDE),
    "small": (whiten.IterNorm, IMAGES),
    "samples_silu": (partial(whiten.IterNorm, activation="silu"), (256, 512)),
    "tiled_silu": (partial(whiten.IterNorm, activation="silu"), WIDE),
    "groups_silu": (partial(whiten.IterNorm, num_groups=4, activation="silu"), IMAGES),
    "swbn": (partial(whiten.SWBN, alpha=0.01), IMAGES),
    "swbn_tiled": (partial(whiten.SWBN, alpha=0.001), WIDE),
}

# Of one tile of channels in vectors, of one without, and of several.
STREAMED = list(
    itertools.product(
        [IMAGES, (110, 63, 31, 31), (20, 160, 32, 32)],
        [torch.float32, torch.bfloat16, torch.float16],
        [torch.contiguous_format, torch.channels_last],
    )
)
