"""The layers as modules: groups, lazy width, copies, dtypes and stored state."""

import copy
import io
import pickle
import warnings

import oracle
import pytest
import torch
from cases import assert_same, assert_within, errors, features, noise, randomised, step
from torch import nn

import whiten

each_layer = pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm])


def trained(kind, *arguments, **keywords):
    layer = randomised(kind(*arguments, **keywords))
    layer(features((30, layer.num_features)))
    return layer


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_positional_arguments_are_those_of_the_published_layer():
    layer = whiten.IterNorm(12, 3, None, 7, 4, 1e-3, 0.2, False)
    assert (layer.num_groups, layer.T, layer.eps, layer.momentum, layer.weight) == (3, 7, 1e-3, 0.2, None)
    assert repr(layer).startswith("IterNorm(12, num_groups=3, num_channels=4, T=7, eps=0.001")


@pytest.mark.parametrize(
    ("features", "asked", "size", "warns"),
    [(128, 64, 64, False), (16, 64, 16, False), (96, 64, 32, True), (48, 64, 16, True)],
)
def test_num_channels_is_halved_until_it_divides(features, asked, size, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer = whiten.IterNorm(features, num_channels=asked)
    assert layer.running_wm.shape == (features // size, size, size)
    assert [f"groups of {size}" in str(warning.message) for warning in caught] == [True] * warns


def test_num_groups_may_not_contradict_num_channels():
    assert whiten.IterNorm(64, 4, 16).num_groups == 4
    with pytest.raises(ValueError, match=r"num_groups=2.*num_channels=16.*published.*num_channels"):
        whiten.IterNorm(64, 2, 16)


@each_layer
@pytest.mark.parametrize("first_batch", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_lazy_width(kind, first_batch):
    lazy, sized, x = kind(num_groups=2), kind(8, 2), features((20, 8))
    optimiser = torch.optim.SGD(lazy.parameters(), lr=0.1)  # made before the parameters have a shape
    with first_batch():
        assert torch.equal(lazy(x), sized(x))
    assert_same(step(lazy, x, noise(x)), step(sized, x, noise(x)))
    lazy(x).backward(noise(x))
    optimiser.step()
    assert not torch.equal(lazy.weight, sized.weight)


@each_layer
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))], ids=["deepcopy", "pickle"]
)
def test_copies_are_independent(kind, duplicate):
    student = kind()
    teacher = duplicate(student)
    teacher.load_state_dict(student.state_dict())
    assert teacher(torch.randn(9, 4)).shape == (9, 4) and student.num_features is None

    layer, x = trained(kind, 8), features((20, 8), seed=1)
    assert_same(step(duplicate(layer), x, noise(x)), step(layer, x, noise(x)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (whiten.IterNorm, {"num_groups": 2}),
        (whiten.IterNorm, {"affine": False}),
        (whiten.ZCANorm, {"track_running_stats": False}),
        (whiten.SWBN, {"num_channels": 4, "affine": "dense"}),
        (whiten.SWBN, {"affine": False, "track_running_stats": False}),
    ],
)
def test_a_lazy_layer_loads_before_its_first_batch(kind, options):
    source, lazy = nn.Sequential(trained(kind, 8, **options)), nn.Sequential(kind(**options))
    lazy.load_state_dict(through_a_file(source.state_dict()))
    x = features((20, 8), seed=1)
    assert_same(step(lazy.eval(), x, noise(x)), step(source.eval(), x, noise(x)))


def test_a_lazy_layer_keeps_its_dtype():
    layer = whiten.IterNorm().double()
    layer(torch.randn(9, 4, dtype=torch.float64))
    assert {tensor.dtype for tensor in layer.state_dict().values()} == {torch.float64, torch.int64}


@pytest.mark.parametrize("affine_shape", [(1, 8), (1, 8, 1, 1)])
@pytest.mark.parametrize("width", [8, None])
@pytest.mark.parametrize("assign", [False, True])
def test_checkpoints_of_the_published_layer_and_solo_learn_load(affine_shape, width, assign):
    matrix = torch.randn(4, 4)
    state = {
        "weight": torch.randn(affine_shape),
        "bias": torch.randn(affine_shape),
        "running_mean": torch.randn(2, 4, 1),
        "running_wm": (matrix + matrix.T).expand(2, 4, 4),
    }
    layer, x = whiten.IterNorm(width, 2).eval(), torch.randn(5, 8)
    layer.load_state_dict(state, strict=True, assign=assign)
    white = state["running_wm"] @ (x.T.view(2, 4, 5) - state["running_mean"])
    assert oracle.error(layer(x), white.view(8, 5).T * state["weight"].view(8) + state["bias"].view(8)) < 1e-6
    assert state["weight"].shape == affine_shape
    assert layer.train()(x).isfinite().all()


# Format 1, written out. These must load in every later release.
STORED = {
    whiten.IterNorm: {"running_mean": [[[1.0], [2.0]]], "running_wm": [[[2.0, 1.0], [1.0, 3.0]]]},
    whiten.ZCANorm: {"running_mean": [[[1.0], [2.0]]], "running_wm": [[[2.0, 1.0], [1.0, 3.0]]]},
    whiten.SWBN: {
        "running_mean": [1.0, 2.0],
        "running_var": [4.0, 4.0],
        "whitening": [[[4.0, 2.0], [2.0, 6.0]]],
    },
}


@each_layer
def test_format_1_loads(kind):
    layer = kind(2).eval()
    state = layer.state_dict()
    stored = {"weight": [2.0, -1.0], "bias": [0.5, 0.0], **STORED[kind]}
    state.clear()
    state._metadata[""]["version"] = 1
    state.update({name: torch.tensor(value) for name, value in stored.items()})
    layer.load_state_dict(state)
    assert layer(torch.tensor([[2.0, 4.0]])).tolist() == [[8.5, -7.0]]

    state._metadata[""]["version"] = 4
    with pytest.raises(RuntimeError, match="upgrade whiten"):
        layer.load_state_dict(state)


DECORRELATION = [
    "running_mean",
    "running_wm",
    "running_cov",
    "running_power",
    "running_samples",
    "solved_checksum",
]


@each_layer
@pytest.mark.parametrize("momentum", [0.1, None, "auto"])
def test_format_3_has_these_keys_whatever_the_momentum(kind, momentum):
    state = kind(2, momentum=momentum).state_dict()
    own = STORED[kind] if kind is whiten.SWBN else DECORRELATION
    assert state.keys() == {"weight", "bias", "num_batches_tracked", *own}
    assert state._metadata[""]["version"] == 3


@pytest.mark.not_interpreted
@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN])
def test_checkpoints_move_between_paths(path, kind):
    source, x = trained(kind, 8).eval(), features((20, 8), seed=1)
    layer = path.layer(kind, 8).eval()
    layer.load_state_dict(through_a_file(source.state_dict()))
    assert_same(step(layer, x, noise(x)), step(source, x, noise(x)), 1e-6)


@each_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_models_keep_float32_statistics(kind, dtype):
    layer = kind(8)
    layer(1e6 * features((30, 8)))
    before = copy.deepcopy(dict(layer.named_buffers()))
    for half in (layer.to(dtype), kind(8, dtype=dtype)):
        assert {p.dtype for p in half.parameters()} == {dtype}
        assert [b.dtype for b in half.buffers()] == [b.dtype for b in before.values()]
    assert_same(dict(layer.named_buffers()), before)


@each_layer
@pytest.mark.parametrize(
    ("layer_dtype", "dtype"), [(torch.float32, torch.float64), (torch.float64, torch.float32)]
)
def test_input_and_layer_may_differ_in_precision(torch_path, kind, layer_dtype, dtype):
    layer = randomised(torch_path.layer(kind, 8, dtype=layer_dtype))
    assert_within(errors(layer, features((30, 8)).to(dtype)), 1e-5)


@each_layer
@pytest.mark.parametrize("fused", [True, False])
def test_meta_device(kind, fused):
    with torch.device("meta"):
        layer = kind(8, fused=fused)
        assert layer(torch.empty(4, 8, 3)).shape == kind()(torch.empty(4, 8, 3)).shape == (4, 8, 3)
    layer.to_empty(device="cpu").reset_parameters()
    assert_same(layer.state_dict(), kind(8).state_dict())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_parametrized_scale(compiled):
    torch.compiler.reset()
    layer, plain, x = whiten.IterNorm(8), whiten.IterNorm(8), features((30, 8))
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Softplus())
    plain.weight.data = layer.weight.detach()
    layer = copy.deepcopy(layer)
    call = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    torch.testing.assert_close(call(x), plain(x))
    assert not whiten.freeze(layer)(x).requires_grad


def test_the_public_surface():
    public = {name for name in dir(whiten) if not name.startswith("_")}
    assert public == set(whiten.__all__)


def test_a_layer_that_was_given_its_tensors_one_by_one_trains_and_folds():
    layer, source, x = whiten.IterNorm(8, device="meta"), whiten.IterNorm(8), features((30, 8))
    for name, tensor in copy.deepcopy(source).state_dict(keep_vars=True).items():
        setattr(layer, name, tensor)
    assert torch.equal(layer(x), source(x))
    assert torch.equal(whiten.fold(layer)(x), whiten.fold(source)(x))
