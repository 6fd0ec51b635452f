"""NaN or infinity in one group reaches no other, although the back ends put small groups into one tile."""

import copy
from functools import partial

import oracle
import pytest
import torch
from cases import features, noise, randomised, step

import whiten

ITER_NORM, SWBN = partial(whiten.IterNorm, T=2), partial(whiten.SWBN, alpha=0.01)
LAST = torch.channels_last

# A layer, its group count, and the input. Group 1 is the one that is spoilt.
CASES = {
    "groups of 4": (ITER_NORM, 4, features((20, 16))),
    "groups of 1, SiLU": (partial(ITER_NORM, activation="silu"), 5, features((20, 5))),
    "groups of 20, NCHW": (partial(ITER_NORM, affine="dense"), 4, features((3, 80, 4, 4))),
    "bfloat16, ReLU": (partial(ITER_NORM, activation="relu"), 3, features((3, 24, 4, 4)).bfloat16()),
    "SWBN, float16": (SWBN, 3, features((3, 24, 3, 3)).to(torch.float16, memory_format=LAST)),
    "Cholesky": (partial(whiten.CholeskyNorm, eps=0.1), 3, features((20, 12))),
    "sample side": (partial(ITER_NORM, T=1), 2, features((5, 130))),
}


def by_group(results, groups):
    rows = {name: value.movedim(1, 0) if name in ("y", "dx") else value for name, value in results.items()}
    return {name: value.reshape(groups, -1) for name, value in rows.items()}


@pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])
@pytest.mark.parametrize(("kind", "groups", "x"), CASES.values(), ids=CASES)
def test_a_spoilt_group_leaves_the_others_as_they_would_be(path, kind, groups, x, training):
    layer = randomised(path.layer(kind, x.shape[1], num_groups=groups)).train(training)
    before = by_group(step(copy.deepcopy(layer).eval(), x, x), groups) if training else None
    clean = {"x": x, "dy": noise(x)}
    expected = by_group(step(copy.deepcopy(layer), **clean), groups)
    size, others = x.shape[1] // groups, torch.arange(groups) != 1

    for spoilt, values in (("x", (torch.nan, torch.inf)), ("dy", (-torch.inf, torch.nan))):
        inputs = clean | {spoilt: clean[spoilt].clone()}
        inputs[spoilt][1, size], inputs[spoilt][2, 2 * size - 1] = values
        results = step(copy.deepcopy(layer), **inputs)
        for name, found in by_group(results, groups).items():
            rounding = torch.finfo(x.dtype).eps if name in ("y", "dx") else 0
            assert oracle.error(found[others], expected[name][others]) <= 1e-6 + rounding, (spoilt, name)
            if spoilt == "x" and training and name not in ("y", "dx", "dweight", "dbias"):
                assert torch.equal(found[1], before[name][1]), name

        # Nor is the fault hidden where it belongs. ReLU may drop it, as it does after any layer.
        if layer.activation != "relu":
            own = results["y" if spoilt == "x" else "dx"][:, size : 2 * size]
            assert not own[1:3].isfinite().any()
            assert training or own[0].isfinite().all()
