import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import whiten

LAYERS = (whiten.IterNorm, whiten.SWBN, whiten.ZCANorm, whiten.CholeskyNorm)


def scrambled(layer):
    """A layer whose evaluation map is dense, not symmetric once scaled, and far from the identity."""
    with torch.no_grad():
        for name, tensor in layer.state_dict().items():
            if name in ("running_wm", "whitening"):
                noise = torch.rand_like(tensor)
                tensor.copy_((noise + noise.mT) / 2)
            elif name in ("weight", "bias", "running_mean", "running_var"):
                tensor.copy_(torch.rand_like(tensor) + 0.5)
    return layer


def norm(width=4, **kwargs):
    return scrambled(whiten.IterNorm(width, **kwargs))


def checked_fold(model, *inputs):
    """Fold in float64, where any difference beyond rounding is a wrong merge."""
    model, inputs = model.double().eval(), [x.double() for x in inputs]
    folded = whiten.fold(model)
    assert not any(isinstance(module, LAYERS) for module in folded.modules())
    torch.testing.assert_close(folded(*inputs), model(*inputs), rtol=1e-11, atol=1e-11)
    return folded


def merged(module):
    return type(module) is nn.Identity


class Pair(nn.Module):
    """A convolution and a layer, wired up by `wiring(self, x)`."""

    def __init__(self, wiring):
        super().__init__()
        self.conv, self.other, self.norm = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1), norm()
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: whiten.IterNorm(4),
        lambda: whiten.IterNorm(4, bias=False),
        lambda: whiten.IterNorm(4, num_groups=2, affine=False),
        lambda: whiten.SWBN(4, num_groups=2),
        lambda: whiten.SWBN(4, affine="dense"),
        lambda: whiten.ZCANorm(4),
    ],
)
def test_every_kind_of_layer_merges(make):
    folded = checked_fold(nn.Sequential(nn.Conv2d(3, 4, 3), scrambled(make())), torch.randn(2, 3, 5, 5))
    assert type(folded[0]) is nn.Conv2d and merged(folded[1])


@pytest.mark.parametrize(
    ("make", "shape", "axis"),
    [
        (lambda: nn.Conv1d(2, 8, 3, bias=False, padding=2, dilation=2), (2, 2, 5), 1),
        (lambda: nn.Conv2d(2, 8, 3, stride=2, padding=1, padding_mode="reflect"), (2, 2, 5, 5), 1),
        (lambda: nn.Conv2d(2, 8, 1), (2, 3, 3), -3),
        (lambda: nn.Conv2d(6, 8, 3, groups=2), (2, 6, 4, 4), 1),
        (lambda: nn.Conv3d(2, 8, 2), (2, 2, 3, 3, 3), 1),
        (lambda: nn.ConvTranspose1d(3, 8, 3, bias=False), (2, 3, 4), 1),
        (lambda: nn.ConvTranspose2d(6, 8, 3, stride=2, output_padding=1, groups=2), (2, 6, 3, 3), 1),
        (lambda: nn.Linear(3, 8), (2, 8, 3), -1),
        (lambda: nn.Linear(3, 8, bias=False), (5, 3), 1),
    ],
)
@pytest.mark.parametrize("num_groups", [2, 4])
def test_every_kind_of_source_merges(make, shape, axis, num_groups):
    model = nn.Sequential(make(), nn.Identity(), norm(8, num_groups=num_groups, channel_axis=axis))
    assert merged(checked_fold(model, torch.randn(shape))[2])


def test_a_merged_linear_layer_is_one_product_and_still_right_at_another_rank():
    model = nn.Sequential(nn.Linear(3, 4), norm())
    folded = checked_fold(model, torch.randn(2, 4, 3))  # axis 1 has 4 entries but is not the Linear's
    x = torch.randn(5, 3).double()
    assert torch.equal(folded(x), nn.functional.linear(x, folded[0].weight, folded[0].bias))
    torch.testing.assert_close(folded(x), model(x))


class Standardised(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


def patched():
    conv = nn.Conv1d(4, 4, 1)
    conv.forward = torch.tanh
    return conv


@pytest.mark.parametrize(
    ("make", "kwargs"),
    [
        (lambda: nn.Conv1d(4, 4, 1, groups=2), {}),
        (lambda: nn.Conv1d(4, 4, 1, groups=4), {"num_groups": 2}),
        (lambda: nn.Conv1d(4, 4, 1), {"channel_axis": -1}),
        (lambda: nn.Linear(4, 4), {"channel_axis": -2}),
        (lambda: nn.Linear(4, 6), {}),
        (lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU()), {}),
        (lambda: Standardised(4, 4, 1), {}),
        (lambda: weight_norm(nn.Conv1d(4, 4, 1)), {}),
        (patched, {}),
    ],
)
def test_a_source_that_cannot_hold_the_map_is_left_alone(make, kwargs):
    assert not merged(checked_fold(nn.Sequential(make(), norm(**kwargs)), torch.randn(2, 4, 4))[1])


def store_the_output(m, x):
    m.stored = m.conv(x)
    return m.norm(m.stored)


@pytest.mark.parametrize(
    ("wiring", "safe"),
    [
        pytest.param(lambda m, x: m.norm(m.conv(x)) + x, True, id="residual"),
        pytest.param(lambda m, x: m.norm(m.conv(x)) * m.norm(m.conv(-x)), True, id="two views"),
        pytest.param(lambda m, x: m.norm(m.conv(x)).relu_(), True, id="in place after"),
        pytest.param(lambda m, x: m.norm(y := m.conv(x)) + y, False, id="output read twice"),
        pytest.param(lambda m, x: (m.norm(y := m.conv(x)), y), False, id="output returned"),
        pytest.param(lambda m, x: ((y := m.conv(x)).relu_(), m.norm(y))[1], False, id="in place between"),
        pytest.param(lambda m, x: m.norm(m.conv(m.conv(x))), False, id="shared convolution"),
        pytest.param(lambda m, x: m.norm(m.conv(x)) + m.norm(m.other(x)), False, id="shared layer"),
        pytest.param(lambda m, x: m.norm(m.conv(x)) + m.norm(x), False, id="layer also on the input"),
        pytest.param(lambda m, x: m.norm(m.conv(x)) * m.conv.weight.sum(), False, id="weight read"),
        pytest.param(lambda m, x: m.norm(m.conv(x)) + m.conv.forward(x), False, id="forward called"),
        pytest.param(store_the_output, False, id="output stored"),
    ],
)
def test_merging_follows_the_data_flow(wiring, safe):
    folded = checked_fold(Pair(wiring), torch.randn(2, 4, 3))
    assert type(folded) is Pair and merged(folded.norm) == safe


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.norm(m.conv(x), x[:, 0] > 0),
        lambda m, x: m.norm(m.conv(x).masked_fill(x[:, :1] < 0, torch.nan), mask=x[:, 0] >= 0),
        lambda m, x: m.norm(m.conv(x), mask=x[:, 0] > 0),
        lambda m, x: m.norm(m.conv(x), mask=None),
    ],
)
def test_a_layer_that_is_given_a_mask_stays_and_applies_it(wiring):
    x = torch.randn(2, 4, 3).double()
    folded = checked_fold(Pair(wiring), x)
    assert not merged(folded.norm) and torch.equal(torch.fx.symbolic_trace(folded)(x), folded(x))


@pytest.mark.parametrize(("activation", "kind"), [("relu", nn.ReLU), ("silu", nn.SiLU)])
@pytest.mark.parametrize(
    ("source", "shape"), [(nn.Conv1d, (8, 4, 3)), (nn.Linear, (8, 4)), (nn.Linear, (8, 4, 4))]
)
def test_an_activation_is_kept_and_runs_once(activation, kind, source, shape):
    layers = (norm(activation=activation) for _ in range(2))
    model = nn.Sequential(source(4, 4, 1), *layers)
    assert type(checked_fold(model, 5 * torch.randn(shape))[1]) is kind


def test_tied_weights_are_untied():
    model = Pair(lambda m, x: m.norm(m.conv(x)) + m.other(x))
    model.other.weight = model.conv.weight
    assert merged(checked_fold(model, torch.randn(2, 4, 3)).norm)


class Opaque(nn.Module):
    """Data-dependent control flow around a module."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) if x.sum() != 0 else x


def test_control_flow_away_from_the_layers_does_not_stop_merging():
    model = nn.Sequential(Opaque(nn.Tanh()), nn.Conv1d(4, 4, 1), norm())
    assert merged(checked_fold(model, torch.randn(2, 4, 3))[2])


def test_a_convolution_that_also_runs_out_of_sight_is_left_alone():
    conv = nn.Conv1d(4, 4, 1)
    assert not merged(checked_fold(nn.Sequential(Opaque(conv), conv, norm()), torch.randn(2, 4, 3))[2])


def test_an_untraceable_model_is_folded_without_merging_and_says_so():
    model = Opaque(nn.Sequential(nn.Conv1d(4, 4, 1), norm()))
    with pytest.warns(UserWarning, match="trace.*Opaque"):
        assert not merged(checked_fold(model, torch.randn(2, 4, 3)).inner[1])


@pytest.mark.parametrize("skip_when_given", [False, True])
def test_both_sides_of_an_optional_argument_count(skip_when_given):
    class Optional(Pair):
        def forward(self, x, mask=None):
            y = self.conv(x)
            return self.norm(y) + (y if (mask is not None) == skip_when_given else 0)

    x = torch.randn(2, 4, 3)
    assert not merged(checked_fold(Optional(None), x).norm)
    assert not merged(checked_fold(Optional(None), x, x).norm)


@pytest.mark.parametrize("target", ["0", "0.0", "1"])
def test_hooks_keep_their_effect_and_never_see_a_trace(target):
    model, seen = nn.Sequential(nn.Sequential(nn.Conv1d(4, 4, 1)), norm()), []
    model.get_submodule(target).register_forward_hook(lambda _, args, y: seen.append(y) or y.relu())
    assert not merged(checked_fold(model, torch.randn(2, 4, 3))[1])
    assert [type(y) for y in seen] == [torch.Tensor] * 2


@pytest.mark.parametrize("num_groups", [1, 2])
@pytest.mark.parametrize(
    ("make", "axis"),
    [
        (lambda: torch.randn(3, 4), 1),
        (lambda: torch.randn(0, 4), 1),
        (lambda: torch.randn(2, 4, 3), 1),
        (lambda: torch.randn(2, 3, 4).mT, 1),
        (lambda: torch.randn(2, 3, 4), -1),
        (lambda: torch.randn(2, 3, 4, 5), 2),
        (lambda: torch.randn(2, 4, 3, 3).to(memory_format=torch.channels_last), 1),
        (lambda: torch.randn(2, 4, 2, 3, 2), 1),
    ],
)
def test_a_bare_layer_becomes_a_linear_operation_that_keeps_the_layout(make, axis, num_groups):
    x = make().double()
    assert checked_fold(norm(num_groups=num_groups, channel_axis=axis), x)(x).stride() == x.stride()


def test_a_folded_checkpoint_of_one_group_opens_in_a_model_that_was_converted_into_several():
    stored, x = whiten.fold(norm(32)), torch.randn(5, 32)
    folded = whiten.fold(whiten.convert(nn.BatchNorm1d(32), whiten.IterNorm))
    folded.load_state_dict(stored.state_dict())
    assert torch.equal(folded(x), stored(x))


def test_lazy_layers_fold_straight_from_a_checkpoint():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), whiten.IterNorm(), whiten.IterNorm())
    for layer in model[1:]:
        layer.load_state_dict(norm().state_dict())
    model[2].register_forward_pre_hook(lambda _, args: args[0].relu())
    assert merged(checked_fold(model, torch.randn(2, 4, 3))[1])


def test_the_original_is_untouched_and_shares_nothing():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), norm(), nn.BatchNorm1d(4), norm(), nn.Linear(4, 4), norm())
    before = copy.deepcopy(model.state_dict())
    folded = whiten.fold(model)
    assert not any(module.training for module in folded.modules())
    for tensor in folded.state_dict().values():
        tensor.zero_()
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_process_groups_are_not_copied():
    group = torch.distributed.ProcessGroup(0, 1)
    layers = norm(sync=True, process_group=group), nn.SyncBatchNorm(4, process_group=group)
    folded = whiten.fold(nn.Sequential(nn.Conv1d(4, 4, 1), *layers))
    assert merged(folded[1]) and folded[2].process_group is group


def test_folding_under_inference_mode_gives_ordinary_tensors():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), norm(), norm())
    with torch.inference_mode():
        folded = whiten.fold(model)
    assert merged(folded[1]) and not any(tensor.is_inference() for tensor in folded.state_dict().values())


def test_half_models_keep_their_dtype_and_are_not_merged_into_an_overflow():
    model = nn.Sequential(nn.Conv1d(4, 4, 1, bias=False), norm(), nn.Conv1d(4, 4, 1), norm()).eval()
    with torch.no_grad():
        model[0].weight.mul_(1e4)
        model[1].weight.mul_(1e2)
    x = (1e-4 * torch.randn(2, 4, 3)).half()
    folded = whiten.fold(model.half())
    assert not merged(folded[1]) and merged(folded[3])
    y, expected = folded(x), model.double()(x.double())
    assert y.dtype == torch.float16 and (y - expected).norm() < 4 * 2**-11 * expected.norm()


class WithActivation(whiten.IterNorm):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: whiten.InstanceWhitening(4), None),
        (lambda: whiten.IterNorm(4, track_running_stats=False), "track_running_stats=False"),
        (lambda: WithActivation(4), "forward of its own"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_layer_that_is_no_fixed_map_stays_and_the_rest_is_folded(make, message):
    model = nn.Sequential(nn.Conv1d(4, 4, 1), make(), nn.Conv1d(4, 4, 1), norm()).eval()
    with pytest.warns(UserWarning, match=f"'1' .*{message}") if message else contextlib.nullcontext():
        folded = whiten.fold(model)
    x = torch.randn(2, 4, 9)
    assert type(folded[1]) is type(model[1]) and folded[1] is not model[1] and merged(folded[3])
    torch.testing.assert_close(folded(x), model(x))


def test_a_layer_without_a_width_is_named():
    with pytest.raises(ValueError, match=r"'1' .*width"):
        whiten.fold(nn.Sequential(nn.Linear(4, 4), whiten.IterNorm()))
