"""Folded models under PyTorch's tracers, exporters and quantisers."""

import copy
import io
import pickle
from pathlib import Path

import oracle
import pytest
import torch
from torch import fx, nn
from whole_models import in_onnxruntime, onnx_by_dynamo

import whiten

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def twin():
    """Its layers fold into a convolution and a linear layer, or stay, with and without an activation."""
    images = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), nn.Flatten()
    vectors = nn.Linear(16, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    return nn.Sequential(*images, *vectors, nn.SiLU()).eval()


@pytest.fixture
def x():
    return torch.randn(32, 3, 4, 4)


@pytest.fixture
def model(x):
    model = whiten.convert(twin(), whiten.IterNorm, num_groups=2, where=lambda name, _: name in ("3", "9"))
    whiten.convert(model, whiten.IterNorm).train()(x)
    return model.eval()


def scripted(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()


def onnx_by_torchscript(model, x):
    pytest.importorskip("onnx")
    file = io.BytesIO()
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    return in_onnxruntime(file.getvalue())


CAPTURES = {
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "fx": lambda model, x: fx.symbolic_trace(model),
    "fx, pickle": lambda model, x: pickle.loads(pickle.dumps(fx.symbolic_trace(model))),
    "fx, script": lambda model, x: scripted(fx.symbolic_trace(model), x),
    "script": scripted,
    "trace": torch.jit.trace,
    "export": exported,
    "onnx by dynamo": onnx_by_dynamo,
    "onnx by torchscript": onnx_by_torchscript,
}


SLOW = "onnx by dynamo"


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n == SLOW)) for n in CAPTURES])
def test_every_outcome_of_folding_is_captured_for_any_batch_size(model, x, name):
    torch.testing.assert_close(CAPTURES[name](whiten.fold(model), x[:2])(x), model(x))


@pytest.mark.parametrize("name", ["fx", "export", pytest.param(SLOW, marks=pytest.mark.slow)])
def test_so_are_the_activations_of_a_model_that_is_not_folded(model, x, name):
    torch.testing.assert_close(CAPTURES[name](model, x[:2])(x), model(x))


@pytest.mark.parametrize("name", ["fx", "script", "trace", "onnx by torchscript"])
def test_so_is_a_layer_on_any_axis(name):
    layers = [whiten.IterNorm(4, groups, channel_axis=axis) for groups in (1, 2) for axis in (1, 2, -1)]
    model, x = nn.Sequential(*layers), torch.randn(5, 4, 4, 3, 4)
    model(x)
    torch.testing.assert_close(CAPTURES[name](whiten.fold(model), x[:2])(x), model.eval()(x))


@pytest.mark.parametrize("name", ["fx", "script"])
def test_so_is_a_model_that_an_earlier_release_folded(name):
    folder = Path(__file__).parents[1] / "released" / "0.1.0" / "folded"
    for file, x in (("head.pt", torch.randn(5, 8)), ("every-layer.pt", None)):
        folded = torch.load(folder / file, weights_only=False)  # a whole model, and the project's own
        x = torch.randn(2, folded[0].in_channels, 6, 6) if x is None else x
        torch.testing.assert_close(CAPTURES[name](folded, x)(x), folded(x))


def test_at_another_rank_a_script_is_right_and_a_trace_refuses():
    model, x = nn.Sequential(nn.Linear(3, 4), whiten.IterNorm(4)), torch.randn(5, 4, 3)
    model(x)
    torch.testing.assert_close(scripted(whiten.fold(model), x)(x), model.eval()(x))
    with pytest.raises(AssertionError, match="rank 2 only"):
        fx.symbolic_trace(whiten.fold(model))(x)


def test_a_merged_linear_layer_still_acts_as_a_linear_one(model):
    linear = whiten.fold(model)[5]
    linear.weight = nn.Parameter(torch.zeros(4, 16))
    assert isinstance(linear, nn.Linear) and (linear.in_features, linear.out_features) == (16, 4)
    assert torch.equal(linear(torch.ones(1, 16))[0], linear.bias)


@pytest.fixture
def quantization():
    return pytest.importorskip("torch.ao.quantization")


def kinds(model):
    return [type(module).__name__ for module in model.children()]


def test_dynamic_quantisation_reaches_a_merged_linear_layer(quantization, model, x):
    quantised = quantization.quantize_dynamic(whiten.fold(model), {nn.Linear})
    assert quantised[5].weight().dtype == torch.qint8 and not list(quantised[5].parameters())
    assert 0 < oracle.error(quantised(x), model(x)) < 0.05
    torch.testing.assert_close(scripted(quantised, x)(x), quantised(x))


def test_static_quantisation_fuses_what_it_fuses_in_the_twin(quantization, model, x):
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    def quantised(model):
        prepared = prepare_fx(model, quantization.get_default_qconfig_mapping(), (x,))
        prepared(x)
        return convert_fx(prepared)

    def fused(model):
        return [type(m).__name__ for m in model.modules() if "intrinsic.quantized" in type(m).__module__]

    ours = quantised(whiten.fold(model))
    assert fused(ours) == ["ConvReLU2d", "LinearReLU"] and set(fused(quantised(twin()))) <= set(fused(ours))
    assert oracle.error(ours(x), model(x)) < 0.05


def test_eager_static_quantisation_fuses_the_activation_that_took_a_layers_place(quantization, model, x):
    merged_only = nn.Sequential(*model[:3], *model[4:8]).eval()
    folded = quantization.fuse_modules(whiten.fold(merged_only), [["0", "1"], ["4.merged", "5"]])
    wrapped = quantization.QuantWrapper(folded)
    wrapped.qconfig = quantization.get_default_qconfig()
    quantization.prepare(wrapped, inplace=True)(x)
    with pytest.warns(UserWarning, match="must run observer"):  # of the pair that is kept for other ranks
        quantised = quantization.convert(wrapped)
    assert type(quantised.module[0]) is torch.ao.nn.intrinsic.quantized.ConvReLU2d
    assert type(quantised.module[4].merged) is torch.ao.nn.intrinsic.quantized.LinearReLU
    assert oracle.error(quantised(x), merged_only(x)) < 0.05


def test_copies_of_a_folded_model_leave_no_identity_in_a_trace():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), whiten.IterNorm(4), nn.ReLU())
    for folded in (copy.deepcopy(whiten.fold(model)), pickle.loads(pickle.dumps(whiten.fold(model)))):
        assert type(folded[1]) is nn.Identity and "Identity" not in kinds(fx.symbolic_trace(folded))
