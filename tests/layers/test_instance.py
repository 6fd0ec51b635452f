"""InstanceWhitening: each sample as a batch of its own."""

import copy
import pickle

import numpy as np
import oracle
import pytest
import torch
from cases import assert_within, features, noise, randomised, step
from torch import fx, nn

import whiten


def errors(layer, x):
    """Against the oracle of a batch layer, given one sample at a time."""
    dy, shared = noise(x), (layer.num_features, layer.num_groups, layer.weight, layer.bias, layer.eps, 0.0)
    exact = oracle.Spectral(*shared, layer.channel_axis, T=layer.T)
    exact.activation = layer.activation
    steps = [exact.step(*pair) for pair in zip(x.split(1), dy.split(1), strict=True)]
    found = step(layer, x, dy)
    assert found["y"].stride() == x.stride() and found["y"].dtype == x.dtype
    join = {"y": np.concatenate, "dx": np.concatenate, "dweight": sum, "dbias": sum}
    return {
        name: oracle.error(value, join[name]([one[name] for one in steps])) for name, value in found.items()
    }


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_matches_the_oracle(path, memory_format):
    layer = randomised(path.layer(whiten.InstanceWhitening, 8, 2, T=2))
    assert_within(errors(layer, features((2, 8, 4, 5), 8).contiguous(memory_format=memory_format)), 1e-5)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 6, 40), {"T": None}),
        ((3, 30, 6), {"channel_axis": -1, "affine": "dense", "num_groups": 2}),
        ((2, 3, 6, 5), {"channel_axis": 2, "affine": False}),
        ((1, 6, 2, 3, 4), {"bias": False}),
        ((2, 70, 3, 3), {}),  # fewer positions than channels
        ((3, 1, 9), {}),
        ((3, 6, 20), {"activation": "relu"}),
        ((3, 20, 6), {"activation": "silu", "channel_axis": -1}),
    ],
)
def test_options_and_ranks_in_either_mode(torch_path, shape, options):
    axis = options.get("channel_axis", 1)
    layer = randomised(torch_path.layer(whiten.InstanceWhitening, shape[axis], **options))
    for training in (True, False):
        assert_within(errors(layer.train(training), features(shape, 12, axis)), 1e-5)


def test_groups_of_one_channel_are_instance_norm():
    x = features((3, 4, 5, 5))
    assert oracle.error(whiten.InstanceWhitening(4, 4)(x), nn.InstanceNorm2d(4)(x)) < 1e-6


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_bad_or_flat_sample_affects_no_other(torch_path, memory_format):
    layer = torch_path.layer(whiten.InstanceWhitening, 4)
    x = features((3, 4, 5, 5)).contiguous(memory_format=memory_format)
    x[0, 0, 0, 0], x[1] = torch.nan, 7.0
    y = layer(x.requires_grad_()).relu_()
    assert y[0].isnan().all() and not y[1].any() and oracle.error(y[2:], layer(x[2:]).relu()) < 1e-6


def test_is_a_module_like_the_others():
    model, x = nn.Sequential(whiten.InstanceWhitening(num_channels=2)), features((2, 4, 9))
    model(x)
    y = randomised(model)(x)
    assert list(model.state_dict()) == ["0.weight", "0.bias"] and "4, num_groups=2" in repr(model)
    loaded = nn.Sequential(whiten.InstanceWhitening(num_channels=2))
    loaded.load_state_dict(model.state_dict())
    duplicates = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fx.symbolic_trace(model), loaded
    exported = torch.export.export(model, (x,)).module()
    for other in (*duplicates, exported, whiten.freeze(copy.deepcopy(model))):
        assert oracle.error(other(x), y) < 1e-6
    assert model(x[:0]).shape == (0, 4, 9)


@pytest.mark.slow
def test_compiles():
    layer = randomised(whiten.InstanceWhitening(4, activation="silu"))
    layer.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(2, 4, 9), (3, 4, 7)]:
        assert_within(errors(layer, features(shape)), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: whiten.InstanceWhitening(4)(torch.randn(8, 4)), r"positions.*\(8, 4\)"),
        (lambda: whiten.InstanceWhitening(4, channel_axis=0)(torch.randn(4, 3, 3)), "samples first"),
        (lambda: whiten.InstanceWhitening(4)(torch.randn(8, 4, 1, 1)), "more than 1 position"),
        (lambda: whiten.InstanceWhitening(4)(torch.randn(2, 5, 9)), "num_features.*4"),
        (lambda: whiten.InstanceWhitening(4)(torch.randn(2, 4, 9), torch.ones(2, 9) > 0), "no mask"),
        (lambda: whiten.InstanceWhitening(4, T=21), "T must be"),
    ],
)
def test_names_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
