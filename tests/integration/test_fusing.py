"""`convert` moves activations into the layers only where the model computes the same."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from oracle import error
from torch import nn

import whiten

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
resnet = torchvision.models.resnet


def activations(model):
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, whiten.SWBN))
    return {name: layer.activation for name, layer in layers if layer.activation}


def checked_convert(model, shape=(6, 4, 3, 3), **options):
    """With `alpha=0`, SWBN is BatchNorm in training too. Returns the activations that were fused."""
    original, x = copy.deepcopy(model.double()), torch.randn(shape).double()
    whiten.convert(model, whiten.SWBN, alpha=0.0, **options)
    for training in (False, True):
        found = []
        for each in (original, model):
            torch.manual_seed(1)
            y = each.train(training)(x.requires_grad_())
            found.append((y, *torch.autograd.grad(y.square().sum(), x)))
        torch.testing.assert_close(*found)
    return activations(model)


def test_a_sequential_gives_up_its_plain_activations_and_keeps_its_indices():
    class Shifted(nn.ReLU):
        def forward(self, x):
            return super().forward(x) - 1

    shared = nn.ReLU(inplace=True)
    followers = shared, nn.SiLU(), nn.ReLU6(), Shifted(), nn.Sequential(nn.Conv2d(4, 4, 1), shared)
    model = nn.Sequential(*(module for last in followers for module in (nn.BatchNorm2d(4), last)))
    assert checked_convert(model) == {"0": "relu", "2": "silu"}
    assert type(model[1]) is type(model[3]) is nn.Identity and model[9][1] is shared


@pytest.mark.parametrize("options", [{"activation": None}, {"where": lambda name, _: name == "2"}])
def test_fusing_can_be_declined(options):
    assert not checked_convert(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)), **options)


@pytest.mark.parametrize("hooked", [0, 1])
def test_hooks_go_on_seeing_what_they_saw(hooked):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    model[hooked].register_forward_hook(lambda _, inputs, y: y - 0.5 * inputs[0] + 1)
    assert not checked_convert(model)


def test_a_norm_that_also_runs_elsewhere_is_not_fused_but_a_shared_block_is():
    norm, block = nn.BatchNorm2d(4), nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    assert checked_convert(nn.Sequential(norm, nn.ReLU(), block, block, norm)) == {"2.0": "relu"}


class Owner(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.features = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
        self.wiring, self.calls = wiring, 0

    def forward(self, x):
        self.calls += 1
        return self.wiring(self, x)


@pytest.mark.parametrize(
    ("wiring", "safe"),
    [
        pytest.param(lambda m, x: m.features(x) + x, True, id="whole"),
        pytest.param(lambda m, x: m.features(x) + m.features[0](x), False, id="norm tapped"),
        pytest.param(lambda m, x: m.features(x) + m.features[1](x), False, id="activation reused"),
        pytest.param(lambda m, x: m.features[:1](x), False, id="slice"),
        pytest.param(lambda m, x: m.features[0](x) if m.training else m.features(x), False, id="in training"),
        pytest.param(lambda m, x: m.features[0](x) if x.any() else m.features(x), False, id="untraceable"),
    ],
)
def test_a_sequential_that_its_owner_reaches_into_is_left_alone(wiring, safe):
    model = nn.Sequential(Owner(wiring))
    assert bool(checked_convert(model)) == safe and model[0].calls == 2


def test_converting_draws_no_random_numbers():
    model, before = Owner(lambda m, x: m.features(x) * torch.rand(())), torch.get_rng_state()
    assert activations(whiten.convert(model, whiten.SWBN)) and torch.equal(torch.get_rng_state(), before)


class TappedBlock(resnet.BasicBlock):
    def forward(self, x):
        return super().forward(x) + self.bn1(x)


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (lambda: resnet.BasicBlock(4, 4), ["bn1"]),
        (lambda: resnet.Bottleneck(4, 2, downsample=nn.Conv2d(4, 8, 1)), ["bn1", "bn2"]),
        (lambda: TappedBlock(4, 4), []),
        (lambda: timm.models.resnet.BasicBlock(4, 4, act_layer=nn.SiLU), ["bn1"]),
        (lambda: timm.models.resnet.BasicBlock(4, 4, drop_block=nn.Dropout), []),
        (lambda: timm.models.resnet.Bottleneck(4, 1), ["bn1", "bn2"]),
        (lambda: timm.models.resnet.Bottleneck(4, 1, drop_block=nn.Dropout), ["bn1"]),
    ],
)
def test_residual_blocks(make, fused):
    block = make()
    kind, keys, x = type(block), set(block.state_dict()), torch.randn(2, 4, 3, 3).double()
    assert (
        list(checked_convert(block)) == fused and isinstance(block, kind) and keys < set(block.state_dict())
    )
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block)), whiten.fold(block)):
        torch.testing.assert_close(twin.eval()(x), block.eval()(x))


def test_a_torchvision_block_runs_its_shared_relu_only_where_it_is_still_needed():
    block, calls = resnet.Bottleneck(4, 1), []
    assert list(checked_convert(block, where=lambda name, _: name == "bn2")) == ["bn2"]
    assert list(activations(whiten.convert(block, whiten.SWBN))) == ["bn1", "bn2"]
    for module in block.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_hook(lambda *_: calls.append(1))
    x = torch.randn(2, 4, 3, 3).double()
    block(x)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.create_model("test_resnet"),
        lambda: resnet.ResNet(resnet.BasicBlock, [1] * 4, num_classes=2),
    ],
    ids=["timm", "torchvision"],
)
def test_a_whole_resnet_with_its_stem_and_folded_for_torchscript(make):
    model, x = make().eval(), torch.randn(1, 3, 32, 32)
    expected = model(x)
    assert {"bn1", "layer4.0.bn1"} <= activations(whiten.convert(model, whiten.SWBN)).keys()
    assert (
        error(model(x), expected) < 1e-5 and error(torch.jit.script(whiten.fold(model))(x), expected) < 1e-5
    )


def test_feature_extractors_that_tap_a_norm_get_its_own_output():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.feature_extraction import create_feature_extractor

    x = torch.randn(2, 4, 3, 3)
    for extract in (create_feature_extractor, IntermediateLayerGetter):
        extractor = extract(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), {"0": "norm", "1": "end"})
        expected = extractor.eval()(x)
        torch.testing.assert_close(whiten.convert(extractor, whiten.SWBN)(x), expected)


def norm_acts():
    make = partial(timm.layers.BatchNormAct2d, 4)
    fusable = make(), make(act_layer="silu"), make(apply_act=False)
    return nn.Sequential(*fusable, make(act_layer=nn.PReLU), make(drop_layer=nn.Dropout))


def test_timms_norm_act_keeps_its_keys_where_the_layer_does_all_of_its_work():
    model = norm_acts()
    assert checked_convert(model) == {"0": "relu", "1": "silu"}
    assert {"0.weight", "1.weight", "2.weight", "3.norm.weight", "3.act.weight"} < set(model.state_dict())
    assert [type(part) for part in model[4]] == [whiten.SWBN, nn.Dropout, nn.ReLU]


@pytest.mark.parametrize("layer", [whiten.SWBN, whiten.IterNorm])
@pytest.mark.parametrize("prepare", [copy.deepcopy, whiten.fold])
def test_checkpoints_with_and_without_fusing_open_in_each_other(layer, prepare):
    x, dry = torch.randn(6, 4, 3, 3), torch.randn(6, 4, 3, 3)
    unfused = whiten.convert(norm_acts(), layer, activation=None, num_groups=2, keep_correlations=True)
    unfused(dry)
    unfused, fused = prepare(unfused).eval(), prepare(whiten.convert(norm_acts(), layer, num_groups=2)).eval()
    assert any(key.startswith("0.norm.") for key in unfused.state_dict())
    fused.load_state_dict(unfused.state_dict())
    torch.testing.assert_close(fused(x), unfused(x))
    unfused.load_state_dict(fused.state_dict())
    torch.testing.assert_close(fused(x), unfused(x))


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_efficientnet", {}), ("test_efficientnet", {"act_layer": "hard_swish"}), ("regnetx_002", {})],
)
def test_timms_norm_act_families_take_a_layer_as_norm_layer(name, options):
    original, x = timm.create_model(name, **options).double(), torch.randn(4, 3, 32, 32).double()
    layer = partial(whiten.SWBN, alpha=0.0, eps=1e-5, num_channels=8)
    model = timm.create_model(name, norm_layer=layer, **options).double()
    assert bool(activations(model)) == (not options)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    missing, unexpected = model.load_state_dict(dict(original.named_parameters()), strict=False)
    assert not unexpected and not set(missing) & set(dict(model.named_parameters()))
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), original(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports", ["import whiten; assert 'timm' not in sys.modules; import timm", "import timm, whiten"]
)
def test_timm_takes_the_layers_whichever_is_imported_first(imports):
    check = "assert timm.create_model('test_efficientnet', norm_layer=whiten.IterNorm).bn1.activation"
    subprocess.run([sys.executable, "-c", f"import sys; {imports}; {check}"], check=True)
