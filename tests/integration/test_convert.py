import copy
import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import whiten

LAYERS = [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm, whiten.CholeskyNorm]


def trained(model):
    """Give every BatchNorm statistics and affine parameters far from their initial values."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in (norm.weight, norm.bias, norm.running_mean):
                if tensor is not None:
                    nn.init.normal_(tensor)
            if norm.running_var is not None:
                nn.init.uniform_(norm.running_var, 0.01, 4)
    return model.eval()


def small_net():
    return trained(
        nn.Sequential(
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8, eps=1e-2, momentum=0.3),
            nn.ReLU(),
            nn.Sequential(nn.Flatten(), nn.Linear(32, 4), nn.BatchNorm1d(4, affine=False)),
        )
    )


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("kwargs", [{}, {"num_groups": 2}, {"num_channels": 1}, {"fused": False}])
def test_evaluation_output_is_unchanged(layer, kwargs):
    model, x = small_net(), torch.randn(5, 3, 4, 4)
    expected = model(x)
    assert whiten.convert(model, layer, **kwargs) is model
    assert type(model[1]) is type(model[3][2]) is layer
    torch.testing.assert_close(model(x), expected)


class Tagged(nn.BatchNorm1d):
    tag = "stem"


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (Tagged, (3, 4)),
        (nn.BatchNorm1d, (3, 4, 5)),
        (nn.BatchNorm3d, (2, 4, 2, 3, 2)),
        (nn.SyncBatchNorm, (2, 4, 3, 3)),
    ],
)
def test_a_bare_batch_norm_gives_the_new_layer(layer, kind, shape):
    norm, x = trained(kind(4)), torch.randn(shape)
    converted = whiten.convert(norm, layer)
    assert type(converted) is layer
    torch.testing.assert_close(converted(x), norm(x))


def test_swbn_starts_as_batch_norm_in_training_too():
    original, x = small_net().train(), torch.randn(16, 3, 4, 4)
    frozen = whiten.convert(copy.deepcopy(original), whiten.SWBN, alpha=0.0)
    default = whiten.convert(copy.deepcopy(original), whiten.SWBN)
    expected = original(x)
    torch.testing.assert_close(frozen(x), expected)
    torch.testing.assert_close(frozen[1].running_mean, original[1].running_mean)
    assert (default(x) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("layer", LAYERS)
def test_settings_and_modes_carry_over(layer):
    model = small_net().double().train()
    model[1].eval().requires_grad_(False)
    whiten.convert(model, layer)
    first, last = model[1], model[3][2]
    assert (first.eps, first.momentum, first.training) == (1e-2, 0.3, False)
    assert not any(p.requires_grad for p in first.parameters())
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float64, torch.long}
    assert last.training and not last.affine and not last.sync


def test_keywords_win_over_inherited_settings():
    model = whiten.convert(small_net(), whiten.IterNorm, T=7, eps=1e-3, momentum=0.5, affine=True)
    assert (model[1].T, model[1].eps, model[1].momentum) == (7, 1e-3, 0.5)
    assert torch.equal(model[3][2].weight, torch.ones(4))


@pytest.mark.parametrize("layer", LAYERS)
def test_half_and_meta_models(layer):
    norm, x = trained(nn.BatchNorm1d(4)).bfloat16(), torch.randn(6, 4).bfloat16()
    converted = whiten.convert(norm, layer)
    assert (converted.weight.dtype, converted.running_mean.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(converted(x), norm(x))
    on_meta = whiten.convert(small_net().to("meta"), layer)
    assert all(tensor.is_meta for tensor in on_meta.state_dict().values())


def test_a_stateless_batch_norm_takes_the_models_device():
    stateless = nn.BatchNorm1d(4, affine=False, track_running_stats=False, momentum=None)
    model = whiten.convert(nn.Sequential(nn.Linear(4, 4, device="meta"), stateless), whiten.SWBN)
    assert model[1].whitening.is_meta and not model[1].track_running_stats


def test_dense_affine_starts_as_the_diagonal():
    model, x = small_net(), torch.randn(5, 3, 4, 4)
    expected = model(x)
    whiten.convert(model, whiten.SWBN, num_groups=2, affine="dense")
    assert model[1].weight.shape == (2, 4, 4)
    torch.testing.assert_close(model(x), expected)


def without_bias():
    norm = trained(nn.BatchNorm1d(4))
    norm.bias = None  # what `bias=False` leaves, in the versions of torch that have it
    return norm


@pytest.mark.parametrize("layer", LAYERS)
def test_a_missing_bias_stays_missing(layer):
    norm, x = without_bias(), torch.randn(6, 4)
    converted = whiten.convert(norm, layer)
    torch.testing.assert_close(converted(x), norm(x))
    assert converted.bias is None and converted.weight is norm.weight
    assert whiten.convert(norm, layer, bias=True).bias.requires_grad


def test_a_checkpoint_with_zeros_for_the_missing_bias_loads_and_no_other_bias_is_dropped():
    stored = nn.Sequential(whiten.SWBN(4)).state_dict()
    model = pickle.loads(pickle.dumps(whiten.convert(nn.Sequential(without_bias()), whiten.SWBN)))
    model.load_state_dict(stored)
    assert torch.equal(model[0].weight, torch.ones(4))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*0\.bias"):
        model.load_state_dict(stored | {"0.bias": torch.ones(4)})


@pytest.mark.parametrize("layer", LAYERS)
def test_a_cumulative_average_goes_on_from_its_count(layer):
    norm, batches = nn.BatchNorm1d(4, momentum=None), torch.randn(3, 9, 4)
    norm(batches[0]), norm(batches[1])
    converted = whiten.convert(norm, layer, num_groups=2)
    converted(batches[2])
    assert converted.momentum is None
    torch.testing.assert_close(converted.running_mean.flatten(), batches.mean((0, 1)))


def test_warnings_name_the_layer_and_the_caller():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.BatchNorm1d(12), nn.BatchNorm1d(12))
    with pytest.warns(UserWarning, match="does not divide 12") as caught:
        whiten.convert(model, whiten.IterNorm, num_channels=8)
    assert [re.findall(r"'(\d)' \(BatchNorm1d\)", str(w.message)) for w in caught] == [["1"], ["2"]]
    assert {w.filename for w in caught} == {__file__}


@pytest.mark.parametrize("layer", LAYERS)
def test_statistics_frozen_by_the_flag_stay_frozen_until_it_is_set_again(layer):
    norm, x = trained(nn.BatchNorm1d(4)), torch.randn(20, 4).cumsum(1)
    norm.track_running_stats = False
    converted = whiten.convert(norm, layer)
    before = converted(x)
    torch.testing.assert_close(before, norm(x))
    converted.train()(x)
    assert torch.equal(converted.eval()(x), before)
    torch.testing.assert_close(whiten.fold(converted)(x), before)
    converted.track_running_stats = True
    converted.train()(x)
    assert not torch.allclose(converted.eval()(x), before)


def test_batch_norms_default_momentum_gives_a_covariance_layers_default():
    momenta = [whiten.convert(nn.BatchNorm1d(4), layer).momentum for layer in LAYERS]
    assert momenta == ["auto", 0.1, "auto", "auto"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("width", "size"), [(1, 1), (3, 3), (24, 12), (37, 37), (58, 29), (64, 16), (1000, 20), (4096, 16)]
)
def test_the_default_groups_suit_the_width(width, size):
    assert whiten.convert(nn.BatchNorm1d(width), whiten.SWBN).num_channels == size
    assert whiten.convert(nn.BatchNorm1d(width), whiten.SWBN, num_channels=1).num_channels == 1


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (whiten.IterNorm, [16] * 5),
        (whiten.ZCANorm, [16, 16, 8, 4, 4]),
        (whiten.CholeskyNorm, [4, 4, 2, 2, 2]),
    ],
)
def test_exact_whitening_takes_smaller_groups_in_wide_layers(layer, sizes):
    widths = 32, 128, 256, 512, 2048
    assert [whiten.convert(nn.BatchNorm1d(width), layer).num_channels for width in widths] == sizes


def test_a_width_that_cannot_be_split_says_that_it_is_not_whitened():
    with pytest.warns(UserWarning, match="257 features"):
        assert whiten.convert(nn.BatchNorm1d(257), whiten.IterNorm).num_channels == 1


@pytest.mark.parametrize("layer", [whiten.IterNorm, whiten.SWBN])
@pytest.mark.parametrize("affine", [True, "dense"])
def test_groups_that_convert_chose_give_way_to_a_checkpoints(layer, affine):
    stored, x = layer(32, affine=affine, eps=1e-5), torch.randn(64, 32).cumsum(1)
    stored(x)
    converted = whiten.convert(trained(nn.BatchNorm1d(32)), layer, affine=affine, momentum=stored.momentum)
    weight = converted.weight
    converted.load_state_dict(stored.state_dict())
    assert converted.num_groups == 1 and converted.weight is weight
    for training in (False, True, False):
        assert torch.equal(converted.train(training)(x), stored.train(training)(x))
    with pytest.raises(RuntimeError, match="num_groups=1"):
        whiten.convert(nn.BatchNorm1d(32), layer, num_groups=2).load_state_dict(stored.state_dict())


def test_an_optimiser_made_before_still_trains_the_layer():
    model = small_net().train()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    whiten.convert(model, whiten.SWBN)
    before = model[1].weight.clone()
    model(torch.randn(8, 3, 4, 4))[0].sum().backward()
    optimiser.step()
    assert not torch.equal(model[1].weight, before)


def test_where_sees_every_batch_norm_by_name():
    seen = []

    def only_the_head(name, module):
        seen.append((name, type(module)))
        return name.startswith("3.")

    model = whiten.convert(small_net(), whiten.SWBN, where=only_the_head)
    assert seen == [("1", nn.BatchNorm2d), ("3.2", nn.BatchNorm1d)]
    assert (type(model[1]), type(model[3][2])) == (nn.BatchNorm2d, whiten.SWBN)


def test_a_shared_layer_stays_shared_whichever_name_picks_it():
    norm = nn.BatchNorm1d(4)
    model = nn.Sequential(norm, nn.ModuleDict({"again": norm}), norm)
    whiten.convert(model, whiten.SWBN, where=lambda name, _: name == "1.again")
    assert type(model[0]) is whiten.SWBN and model[0] is model[1]["again"] is model[2]


def test_hooks_move_to_the_new_layer_and_their_handles_work():
    model, x = small_net(), torch.randn(5, 3, 4, 4)
    plain = model(x)
    handle = model[1].register_forward_hook(lambda _, args, kwargs, y: -y, with_kwargs=True)
    hooked = model(x)
    whiten.convert(model, whiten.IterNorm)
    torch.testing.assert_close(model(x), hooked)
    handle.remove()
    torch.testing.assert_close(model(x), plain)


def test_sync_batch_norm_keeps_its_group_unless_told_otherwise():
    group = torch.distributed.ProcessGroup(0, 1)
    converted = whiten.convert(nn.SyncBatchNorm(4, process_group=group), whiten.SWBN)
    assert converted.sync and converted.process_group is group
    local = whiten.convert(nn.SyncBatchNorm(4, process_group=group), whiten.SWBN, sync=False)
    assert not local.sync and local.process_group is None


@pytest.mark.parametrize("sync", [False, True])
def test_timm_norms_keep_their_activation_and_dropout(sync):
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(layers.BatchNormAct2d(4, act_layer=nn.PReLU, drop_layer=nn.Dropout))
    model = trained(layers.convert_sync_batchnorm(model) if sync else model)
    x = torch.randn(3, 4, 2, 2)
    expected = model(x)
    whiten.convert(model, whiten.SWBN)
    assert [type(part).__name__ for part in model[0]] == ["SWBN", "Dropout", "PReLU"]
    assert model[0].norm.sync == sync and not any(part.training for part in model.modules())
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), expected)


def test_a_timm_model_with_feature_hooks():
    timm = pytest.importorskip("timm")
    model = trained(timm.create_model("test_efficientnet", features_only=True, feature_cls="hook"))
    x = torch.randn(2, 3, 32, 32)
    expected = model(x)
    whiten.convert(model, whiten.IterNorm)
    for feature, wanted in zip(model(x), expected, strict=True):
        assert (feature - wanted).norm() < 1e-5 * wanted.norm()


class Doubling(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


class NeverTrains(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def parametrized():
    return parametrize.register_parametrization(nn.BatchNorm1d(4), "weight", nn.Softplus())


def patched():
    norm = nn.BatchNorm1d(4)
    norm.forward = torch.relu
    return norm


@pytest.mark.parametrize(
    ("make", "kwargs", "error", "message"),
    [
        (lambda: Doubling(4), {}, TypeError, "forward of its own"),
        (patched, {}, TypeError, "forward of its own"),
        (lambda: NeverTrains(4), {}, TypeError, "train method"),
        (parametrized, {}, TypeError, "parametrized"),
        (nn.LazyBatchNorm1d, {}, ValueError, "width"),
        (lambda: nn.BatchNorm1d(6), {"num_groups": 4}, ValueError, "num_groups"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_named_and_nothing_changes(make, kwargs, error, message):
    modules = [nn.BatchNorm1d(4), make()]
    model = nn.Sequential(*modules)
    with pytest.raises(error, match=f"'1' .*{message}"):
        whiten.convert(model, whiten.SWBN, **kwargs)
    assert list(model) == modules


def test_a_momentum_keyword_replaces_the_cumulative_average():
    assert whiten.convert(nn.BatchNorm1d(4, momentum=None), whiten.SWBN, momentum=0.2).momentum == 0.2


def test_bad_arguments_are_named():
    for layer in (whiten.SWBN(4), nn.GroupNorm, "SWBN"):
        with pytest.raises(TypeError, match="layer must be"):
            whiten.convert(small_net(), layer)
    with pytest.raises(TypeError, match="where must be"):
        whiten.convert(small_net(), whiten.SWBN, where="bn1")
    with pytest.raises(TypeError, match="keep_correlations"):
        whiten.convert(small_net(), whiten.IterNorm, keep_correlations="no")
    with pytest.raises(TypeError, match="groups"):
        whiten.convert(small_net(), whiten.SWBN, groups=2)


def test_converting_nothing_warns():
    with pytest.warns(UserWarning, match="no BatchNorm"):
        whiten.convert(nn.Linear(2, 2), whiten.SWBN)
    with pytest.warns(UserWarning, match="none of.*2"):
        whiten.convert(small_net(), whiten.SWBN, where=lambda name, module: False)


def test_convert_sync_sets_every_whitening_layer_and_no_other():
    group = torch.distributed.ProcessGroup(0, 1)
    model = nn.Sequential(nn.Sequential(*(layer() for layer in LAYERS)), nn.BatchNorm1d(4))
    assert whiten.convert_sync(model, group) is model and type(model[1]) is nn.BatchNorm1d
    assert all(layer.sync and layer.process_group is group for layer in model[0])
    with pytest.warns(UserWarning, match="no whitening layers"):
        whiten.convert_sync(nn.Sequential(model[1], whiten.InstanceWhitening(4)))
