import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
from lightly import loss as lightly_loss
from ssl_experiment import capturable, encoder, methods
from ssl_experiment.augment import NOISE_PER_VIEW, Augment, recipe
from ssl_experiment.branches import Branches
from ssl_experiment.settings import METHODS, Settings
from ssl_experiment.step import CapturedStep, Step

import whiten
from experiment_kit.run import make_fabric

from .fake_cuda import emulate_cuda_graphs


def make_step(flags, size=32, device="cpu", captured=False):
    settings, options = Settings.parse(
        f"--data - --out - --encoder small-convnet --accelerator {device} {flags}".split()
    )
    fabric = make_fabric(settings, options)
    torch.manual_seed(0)
    backbone = encoder.Encoder(settings, size)
    method = methods.BY_NAME[settings.method](backbone, methods.Context(classes=3, captured=captured))
    step = Step(fabric, method, Augment(recipe(settings.method, size)).to(device), settings, options)
    method.start_epoch(0, 4)
    return step


def make_batch(method, seed=0, size=32, count=4):
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randint(256, (count, 3, 4, 4), dtype=torch.uint8, generator=generator)
    pixels = coarse.repeat_interleave(size // 4, dim=2).repeat_interleave(size // 4, dim=3)
    noise = torch.rand(count, len(recipe(method, size)), NOISE_PER_VIEW, generator=generator)
    return pixels, torch.arange(count) % 3, noise


def trainable(module):
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("method", "name", "whitening"),
    [
        *((method, "small-convnet", "iternorm") for method in METHODS),
        ("byol", "small-convnet", "none"),
        pytest.param("byol", "resnet18", "iternorm", marks=pytest.mark.slow),
        pytest.param("swav", "convnextv2_pico", "iternorm", marks=pytest.mark.slow),
    ],
)
def test_each_method_and_each_encoder_trains(method, name, whitening):
    step = make_step(f"--method {method} --encoder {name} --whiten {whitening} --lr 1e-5")
    first_layer = next(step.method.encoder.parameters())
    before, batch = first_layer.clone(), make_batch(method)
    losses = [step(*batch).item() for _ in range(2)]
    if method == "dino":  # whose centre moves the target, so the student is judged against the first
        step.method.criterion.center.zero_()
        losses[1] = step(*batch).item()
    assert losses[1] < losses[0]
    assert (first_layer != before).all()


@pytest.mark.parametrize(
    ("method", "count"),
    [
        ("byol", 1_315_328),
        ("simclr", 1_315_072),
        ("vicreg", 5_249_024),
        ("barlow", 5_249_024),
        ("dino", 689_216),
        ("swav", 394_880),
    ],
)
def test_heads_have_the_parameter_counts_of_table_one(method, count):
    stand_in = torch.nn.Identity()
    stand_in.width = 512
    with torch.device("meta"):
        heads = methods.BY_NAME[method](stand_in, methods.Context(classes=10))
    assert sum(parameter.numel() for parameter in trainable(heads).values()) == count


@pytest.mark.parametrize(("name", "millions"), [("resnet18", 11.2), ("convnextv2_pico", 8.55)])
def test_encoders_have_the_parameter_counts_of_table_one(name, millions):
    with torch.device("meta"):
        model = encoder.Encoder(Settings(encoder=name, whiten="iternorm"), 32)
    assert model.width == 512
    assert float(f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.3g}") == millions


@pytest.mark.parametrize(("method", "name"), [("dino", "test_vit"), ("swav", "test_resnet")])
def test_local_crops_train(method, name):
    step = make_step(f"--method {method} --encoder {name} --whiten swbn", size=96)
    assert step(*make_batch(method, size=96)).isfinite()
    assert all(state["exp_avg"].isfinite().all() for state in step.optimizer.state.values())


def test_the_three_iternorms_give_the_same_losses():
    curves = []
    for whitening in ("iternorm", "iternorm-reference", "iternorm-published", "none"):
        step = make_step(f"--method simclr --whiten {whitening} --T 4 --lr 1e-5")
        curves.append([step(*make_batch("simclr", seed, count=8)).item() for seed in range(3)])
    assert curves[1] == pytest.approx(curves[0], rel=1e-4) and curves[2] == pytest.approx(curves[0], rel=1e-4)
    assert curves[3] != pytest.approx(curves[0], rel=1e-3)


@pytest.mark.parametrize(("norm", "layer"), [("swbn", "SWBN"), ("iternorm", "IterNorm")])
def test_batch_norms_can_be_swapped(norm, layer):
    def count(step, kind):
        return sum(isinstance(module, kind) for module in step.method.encoder.modules())

    plain = make_step("--method supervised")
    step = make_step(f"--method supervised --norm {norm} --norm-group-size 8 --lr 1e-4")
    assert count(step, getattr(whiten, layer)) == count(plain, torch.nn.BatchNorm2d) > 0
    assert count(step, torch.nn.BatchNorm2d) == 0
    batch = make_batch("supervised")
    assert step(*batch) > step(*batch)


def test_the_teacher_averages_parameters_and_keeps_its_own_statistics():
    step = make_step("--method byol --whiten iternorm --lr 0.01")
    method = step.method
    step(*make_batch("byol"))
    student, teacher = next(method.encoder.parameters()), next(method.teacher.parameters())
    method.start_epoch(2, 4)  # halfway along the cosine from 0.996 to 1
    expected = 0.998 * teacher + 0.002 * student.detach()
    step(*make_batch("byol", 1))
    torch.testing.assert_close(teacher, expected, rtol=1e-6, atol=1e-8)
    own, students = method.teacher[0].whitening, method.encoder.whitening
    assert (
        own.training and own.running_mean.any() and not torch.equal(own.running_mean, students.running_mean)
    )


def test_dino_leaves_its_last_layer_alone_in_the_first_epoch():
    step = make_step("--method dino")
    weight = step.method.head.last_layer.weight_v
    before = weight.clone()
    step(*make_batch("dino"))
    assert torch.equal(weight, before)
    step.method.start_epoch(1, 4)
    step(*make_batch("dino"))
    assert not torch.equal(weight, before)


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (1, 2), (2, 1)])
def test_the_centre_tap_shortcut_is_the_convolution(side, stride):
    plain = torch.nn.Conv2d(4, 5, 3, stride, padding=1, dtype=torch.float64)
    short = encoder.CentreTapConv2d(4, 5, 3, stride, padding=1, dtype=torch.float64)
    short.load_state_dict(plain.state_dict())
    x = torch.randn(3, 4, side, side, dtype=torch.float64, requires_grad=True)
    results = [
        (y := conv(x), torch.autograd.grad(y.square().sum(), [x, *conv.parameters()]))
        for conv in (plain, short)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["NTXentLoss", "VICRegLoss", "DINOLoss"])
def test_capturable_losses_equal_lightlys(name):
    arguments = (16,) if name == "DINOLoss" else ()
    theirs, ours = (
        getattr(lightly_loss, name)(*arguments),
        getattr(capturable, f"Capturable{name}")(*arguments),
    )
    for _ in range(2):  # the second call sees DINO's new centre
        a, b = (torch.randn(6, 16, dtype=torch.float64, requires_grad=True) for _ in range(2))
        inputs = ([b.detach(), a.detach()], [a, b]) if name == "DINOLoss" else (a, b)
        results = [(y := loss.double()(*inputs), torch.autograd.grad(y, [a, b])) for loss in (theirs, ours)]
        torch.testing.assert_close(*results)


def with_branches(step):
    step.branches = Branches(step.method, most=4).open
    return step


def run_across_epochs(step, train_on, method, device="cpu"):
    losses = []
    for index in range(10):
        step.method.start_epoch(index // 5, 2)
        losses.append(train_on(*(tensor.to(device) for tensor in make_batch(method, index))).item())
    return losses


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[] if name == "dino" else pytest.mark.slow) for name in METHODS]
)
def test_a_replayed_step_equals_the_eager_one(method, monkeypatch):
    """On an emulated graph, which like a real one replays fixed operations on fixed memory."""
    counts = SimpleNamespace(captures=0, replays=0)
    emulate_cuda_graphs(monkeypatch, counts)
    flags = f"--method {method} --whiten iternorm-reference"
    eager, captured = make_step(flags, captured=True), with_branches(make_step(flags, captured=True))
    assert run_across_epochs(captured, CapturedStep(captured), method) == run_across_epochs(
        eager, eager, method
    )
    torch.testing.assert_close(captured.method.state_dict(), eager.method.state_dict(), rtol=0, atol=0)
    assert (counts.captures, counts.replays) == ((2, 4) if method == "dino" else (1, 7))


def test_the_second_view_waits_for_the_first_at_each_layer_with_statistics(monkeypatch):
    emulate_cuda_graphs(monkeypatch, None)
    stream, waited, events = torch.cuda.current_stream(), [], itertools.count()
    stream.record_event, stream.wait_event = lambda: next(events), waited.append
    step = with_branches(make_step("--method simclr --whiten iternorm-reference", captured=True))
    step(*make_batch("simclr", 0))
    norms = sum(hasattr(layer, "running_mean") for layer in step.method.modules())
    assert waited == list(range(norms))
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in step.method.modules())


def test_the_emulated_graph_rejects_lightlys_own_ntxent(monkeypatch):
    emulate_cuda_graphs(monkeypatch, SimpleNamespace(captures=0, replays=0))
    step = make_step("--method simclr")
    with pytest.raises(RuntimeError, match="waits for the device"):
        run_across_epochs(step, CapturedStep(step), "simclr")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("method", METHODS)
def test_a_cuda_graph_follows_the_eager_step(method):
    flags = f"--method {method} --whiten iternorm --lr 1e-6"
    eager, captured = (
        make_step(flags, device="cuda"),
        make_step(f"{flags} --graph", device="cuda", captured=True),
    )
    expected = run_across_epochs(eager, eager, method, "cuda")
    losses = run_across_epochs(captured, CapturedStep(captured), method, "cuda")
    assert losses == pytest.approx(expected, rel=1e-2, abs=1e-3)  # cuDNN's TF32 is not repeatable


@pytest.mark.slow
def test_the_compiled_step_equals_the_eager_one_in_two_whole_graphs(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    flags = "--method byol --whiten iternorm --lr 1e-6"
    eager, compiled = make_step(flags), make_step(f"{flags} --compile")
    for index in range(2):
        for step in (eager, compiled):
            step.method.start_epoch(index, 4)
        batch = make_batch("byol", index, count=8)
        assert compiled(*batch).item() == pytest.approx(eager(*batch).item(), abs=1e-5)
    assert len(graphs) == 2  # the augmentation and the model
