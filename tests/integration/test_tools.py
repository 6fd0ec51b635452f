"""What the manual says of other libraries, tested against them. What needs two ranks is in test_ranks.py.

Where it gives a line to use, its test also shows that the tool alone falls short.
"""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.utils.data import DataLoader
from whole_models import one_training_batch

import whiten

LAYERS = (whiten.IterNorm, whiten.SWBN, whiten.ZCANorm)


@pytest.fixture
def model():
    blocks = (nn.Sequential(nn.Linear(4, 4), layer(4), nn.Tanh()) for layer in LAYERS)
    return nn.Sequential(*blocks)


@pytest.fixture
def x():
    return torch.randn(32, 4).cumsum(1) + 1


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, LAYERS)]


def scales_of(model):
    return {layer.weight for layer in layers_of(model)}


def statistics_move(model, x):
    before = copy.deepcopy(model.state_dict())
    model.train()(x)
    return not all(map(torch.equal, model.state_dict().values(), before.values()))


def decayed(optimiser):
    return {p for group in optimiser.param_groups if group["weight_decay"] for p in group["params"]}


def assert_trains(model, x):
    model.train()(x).square().sum().backward()
    assert layers_of(model) and all(scale.grad.isfinite().all() for scale in scales_of(model))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def assert_evaluates_as_one_batch(model, x):
    expected = one_training_batch(model, x)
    torch.testing.assert_close(model.eval()(x), expected, rtol=1e-3, atol=1e-3)


# PyTorch


def test_torch_convert_sync_batchnorm(model):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model.append(nn.BatchNorm1d(4)))
    assert [layer.sync for layer in layers_of(model)] == [False] * 3
    whiten.convert_sync(model)
    assert [layer.sync for layer in layers_of(model)] == [True] * 3 and type(model[3]) is nn.SyncBatchNorm


def test_torch_update_bn(model, x):
    averaged = AveragedModel(model)
    update_bn(x.split(8), averaged)
    torch.testing.assert_close(list(averaged.module.buffers()), list(model.buffers()), rtol=0, atol=0)
    assert_evaluates_as_one_batch(whiten.recalibrate(averaged, x.split(8)), x)


def assert_averages_everything(make_average, model, x):
    average, update = make_average(model)
    for _ in range(3):  # the first update or two only copy
        update(model)
    before = copy.deepcopy(model.state_dict())
    model(x)
    update(model)
    found = average.module.state_dict()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith("running_wm"):  # which is solved from the rest
            torch.testing.assert_close(found[name], (before[name] + tensor) / 2)


def test_torch_averaged_model_with_buffers(model, x):
    def make_average(model):
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
        return average, average.update_parameters

    assert_averages_everything(make_average, model, x)


# timm


@pytest.fixture
def timm():
    pytest.importorskip("timm.optim")
    return pytest.importorskip("timm")


def test_timm_norm_layer_of_a_resnet(timm):
    model = timm.create_model("test_resnet", norm_layer=partial(whiten.IterNorm, num_channels=8))
    assert_trains(model, torch.randn(4, 3, 64, 64))


def test_timm_freeze(timm, model, x):
    timm.utils.freeze(model)
    assert statistics_move(model, x) and not statistics_move(whiten.freeze(model), x)
    timm.utils.unfreeze(whiten.unfreeze(model))
    assert statistics_move(model, x) and all(p.requires_grad for p in model.parameters())


def test_timm_weight_decay(timm, model):
    make = partial(timm.optim.create_optimizer_v2, model, "adamw", weight_decay=0.1)
    assert decayed(make()) == {block[0].weight for block in model}
    model.append(whiten.SWBN(4, affine="dense"))
    assert model[3].weight in decayed(make())
    model.no_weight_decay = lambda: {"3.weight"}
    assert decayed(make()) == {block[0].weight for block in model[:3]}


def test_timm_model_ema(timm, model, x):
    def make_average(model):
        average = timm.utils.ModelEmaV3(model, decay=0.5)
        return average, average.update

    assert_averages_everything(make_average, model, x)


# lightly


@pytest.fixture
def lightly_utils(monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing it may ask a server
    return pytest.importorskip("lightly.models.utils")


def test_lightly_weight_decay(lightly_utils, model):
    model.extend([whiten.SWBN(4, affine="dense"), *(lazy() for lazy in LAYERS)])
    with_decay, without = lightly_utils.get_weight_decay_parameters([model])
    assert set(with_decay) == {block[0].weight for block in model[:3]}
    assert {p for layer in layers_of(model) for p in layer.parameters()} <= set(without)


def test_lightly_projection_head(lightly_utils, x):
    from lightly.models.modules import BYOLProjectionHead

    assert_trains(whiten.convert(BYOLProjectionHead(4, 8, 4), whiten.IterNorm), x)


def test_lightly_teacher(lightly_utils, model, x):
    teacher = copy.deepcopy(model)
    lightly_utils.deactivate_requires_grad(teacher)
    nn.init.constant_(model[0][1].weight, 3)
    lightly_utils.update_momentum(model, teacher, 0.5)
    assert teacher[0][1].weight.tolist() == [2] * 4 and statistics_move(teacher, x)
    assert not teacher(x).requires_grad and not model[0][1].running_mean.any()


def test_lightly_teacher_of_a_lazy_layer(lightly_utils, x):
    student = nn.Sequential(nn.Linear(4, 4), whiten.IterNorm())
    with pytest.raises((ValueError, RuntimeError), match="uninitialized parameter"):
        lightly_utils.update_momentum(student, copy.deepcopy(student), 0.5)
    student(x)
    teacher = copy.deepcopy(student)
    lightly_utils.deactivate_requires_grad(teacher)
    lightly_utils.update_momentum(student, teacher, 0.5)
    torch.testing.assert_close(teacher(x), student(x))
    assert not teacher(x).requires_grad


# Lightning


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning.pytorch")


@pytest.fixture
def task(lightning, model):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x)

        def training_step(self, x):
            return self(x)[:, 0].exp().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Task()


@pytest.fixture
def fit(lightning, task, x, tmp_path):
    def fit(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path, **quiet, **options)
        trainer.fit(task, DataLoader(x, 16))
        return trainer

    return fit


def test_lightning_trainer(task, fit):
    trainer = fit(max_epochs=1, precision="bf16-mixed")
    stored = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["state_dict"]
    torch.testing.assert_close(stored, task.state_dict(), rtol=0, atol=0)
    assert all(layer.running_mean.any() and layer.bias.any() for layer in layers_of(task))
    assert all(buffer.dtype.itemsize >= 4 for buffer in task.buffers())


def test_lightning_sync_batchnorm(lightning, task):
    plugin = lightning.plugins.TorchSyncBatchNorm()  # what `sync_batchnorm=True` applies
    assert not any(layer.sync for layer in layers_of(plugin.apply(task)))
    assert [layer.sync for layer in layers_of(plugin.apply(whiten.convert_sync(task)))] == [True] * 3


def test_lightning_freeze(lightning, task, x):
    lightning.callbacks.BaseFinetuning.freeze(task.model, train_bn=False)
    task.freeze()
    assert statistics_move(task, x) and not statistics_move(whiten.freeze(task), x)


def test_lightning_stochastic_weight_averaging(lightning, task, fit, x):
    fit(max_epochs=3, callbacks=[lightning.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)])
    with pytest.raises(AssertionError, match="not close"):
        assert_evaluates_as_one_batch(task, x)
    assert_evaluates_as_one_batch(whiten.recalibrate(task, DataLoader(x, 16)), x)


# transformers


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def resnet(transformers):
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    )
    return transformers.ResNetForImageClassification(config)


@pytest.mark.parametrize(
    ("layer", "trained"),
    [
        (partial(whiten.SWBN, alpha=0.05), True),
        (partial(whiten.IterNorm, num_groups=2), True),
        (partial(whiten.IterNorm), False),
    ],
)
def test_transformers_restores_a_converted_model_or_raises(transformers, resnet, layer, trained, tmp_path):
    class Whitened(transformers.ResNetForImageClassification):
        def __init__(self, config):
            super().__init__(config)
            whiten.convert(self, layer.func, **layer.keywords)

    first, second, images = torch.randn(3, 8, 3, 16, 16)
    if trained:
        resnet(first), resnet(second)
    whiten.convert(resnet, layer.func, **layer.keywords).train()(first)
    resnet.save_pretrained(tmp_path)
    reloaded, report = Whitened.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reloaded.state_dict(), resnet.state_dict(), rtol=0, atol=0)
    for training in (False, True):
        assert torch.equal(reloaded.train(training)(images).logits, resnet.train(training)(images).logits)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(resnet).from_pretrained(tmp_path)


def test_transformers_batches(transformers, resnet):
    images = torch.randn(8, 3, 16, 16)
    labels = torch.zeros(4, dtype=torch.long)
    batches = [transformers.BatchFeature({"pixel_values": x, "labels": labels}) for x in images.split(4)]
    whiten.recalibrate(whiten.convert(resnet, whiten.IterNorm), batches)
    torch.testing.assert_close(resnet.eval()(images).logits, resnet.train()(images).logits)


def test_transformers_weight_decay(transformers, resnet, tmp_path):
    pytest.importorskip("accelerate")

    class Sparing(transformers.Trainer):
        def get_decay_parameter_names(self, model):
            spared = {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, LAYERS)}
            return [name for name in super().get_decay_parameter_names(model) if name not in spared]

    whiten.convert(resnet, whiten.SWBN)
    arguments = transformers.TrainingArguments(tmp_path, weight_decay=0.1, use_cpu=True, report_to=[])
    plain, sparing = (kind(resnet, arguments).create_optimizer() for kind in (transformers.Trainer, Sparing))
    assert decayed(plain) - decayed(sparing) == scales_of(resnet)


# torchvision


@pytest.fixture
def torchvision():
    pytest.importorskip("torchvision.models.feature_extraction")
    return pytest.importorskip("torchvision")


def test_torchvision_norm_layer(torchvision):
    family = torchvision.models.regnet
    blocks = family.BlockParams([1, 1], [8, 16], [8, 8], [1.0, 1.0], [2, 2])
    regnet = family.RegNet(blocks, num_classes=3, stem_width=8, norm_layer=whiten.IterNorm)
    assert_trains(regnet, torch.randn(4, 3, 32, 32))


@pytest.mark.parametrize("folded", [False, True])
def test_torchvision_feature_extractor(torchvision, folded):
    family, images = torchvision.models.resnet, torch.randn(4, 3, 32, 32)
    resnet = family.ResNet(family.BasicBlock, [1] * 4, norm_layer=partial(whiten.IterNorm, num_channels=8))
    resnet(images)
    extract = torchvision.models.feature_extraction.create_feature_extractor
    extractor = extract(whiten.fold(resnet) if folded else resnet, {"conv1" if folded else "bn1": "out"})
    torch.testing.assert_close(extractor.eval()(images)["out"], resnet.eval().bn1(resnet.conv1(images)))
