"""PyTorch's precision settings change no result, and a call changes no setting."""

import contextlib
from functools import partial

import pytest
import torch
from cases import assert_within, errors, features, randomised
from torch.overrides import TorchFunctionMode

import whiten


@contextlib.contextmanager
def rounded_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


class Watch(TorchFunctionMode):
    """Notes the setting at every operation, as another thread could, and the dtype of every product."""

    def __init__(self):
        super().__init__()
        self.settings, self.products = set(), set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.settings.add(torch.backends.mkldnn.matmul.fp32_precision)
        if any(word in function.__name__ for word in ("mm", "matmul")):
            self.products.add(result.dtype)
        return result


@pytest.mark.parametrize(
    "kind",
    [
        whiten.IterNorm,
        partial(whiten.SWBN, alpha=1e-3),
        partial(whiten.IterNorm, affine="dense"),
        partial(whiten.IterNorm, activation="silu"),
    ],
)
@pytest.mark.parametrize("shape", [(300, 16), (300, 130), (40, 130)], ids=str)
def test_no_product_is_rounded_and_the_setting_is_never_touched(torch_path, kind, shape):
    layer, x = randomised(torch_path.layer(kind, shape[1])), features(shape) + 1e4
    with rounded_products():
        assert_within(errors(layer, x), 1e-5)
        with Watch() as watch:
            layer(x)
            layer.eval()(x)
    assert watch.settings == {"bf16"} and watch.products <= {torch.float64}
    assert watch.products or torch_path.name == "native"


@pytest.mark.parametrize("fused", [True, False])
def test_an_inherited_setting_stays_inherited(fused):
    products = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    try:
        for each in products:
            each.fp32_precision = "none"
        torch.backends.fp32_precision = "tf32"
        whiten.IterNorm(130, fused=fused)(torch.randn(140, 130)).sum().backward()
        torch.backends.fp32_precision = "ieee"
        assert [each.fp32_precision for each in products] == ["ieee", "ieee"]
    finally:
        torch.backends.fp32_precision = "none"
