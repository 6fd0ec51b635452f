import collections
import copy
import itertools
import re
import time
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader, TensorDataset
from whole_models import one_training_batch

import whiten

KINDS = [
    partial(whiten.IterNorm, T=10),
    partial(whiten.IterNorm, num_groups=2, affine="dense", momentum=None),
    partial(whiten.SWBN, alpha=0.05, num_groups=2, affine="dense"),
    whiten.ZCANorm,
    partial(whiten.ZCANorm, solver="newton_schulz"),
    partial(whiten.CholeskyNorm, shrinkage=0.1),
    nn.BatchNorm1d,
]


def data(count=24, shape=(4, 3)):
    """Correlated channels, and a drift that gives every batch another mean."""
    drift = torch.linspace(-2, 3, count).view(-1, *[1] * len(shape))
    return (torch.randn(count, *shape).cumsum(1) + drift).double()


def network(kind=whiten.ZCANorm):
    """Its running statistics are those of quite other data."""
    blocks = [(nn.Conv1d(4, 4, 1), norm(4), nn.Tanh()) for norm in (kind, nn.BatchNorm1d, kind)]
    model = nn.Sequential(*itertools.chain(*blocks)).double()
    model(5 * data() + 1)
    return model


def assert_calibrated(model, *inputs, tolerance=1e-8):
    expected = one_training_batch(model, *inputs)
    torch.testing.assert_close(model.eval()(*inputs), expected, rtol=tolerance, atol=tolerance)


def assert_white(y):
    cov = y.transpose(0, 1).flatten(1).cov(correction=0)
    torch.testing.assert_close(cov, torch.eye(4).double(), rtol=0, atol=1e-4)


def state(model):
    return copy.deepcopy(model.state_dict())


def assert_state(model, expected, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), expected, rtol=tolerance, atol=tolerance)


class Wired(nn.Module):
    """Three layers, wired up by `wiring(self, x)`."""

    def __init__(self, wiring):
        super().__init__()
        self.last, self.first, self.other = (whiten.ZCANorm(4, dtype=torch.float64) for _ in range(3))
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [1, 7, 24, [0, 20, 0, 4]])
def test_evaluation_equals_one_training_batch_of_everything(kind, sizes):
    model, x = network(kind), data()
    assert whiten.recalibrate(model, x.split(sizes)) is model
    assert_calibrated(model, x)


def test_float32_holds_on_every_path(path):
    model = nn.Sequential(path.layer(whiten.IterNorm, 4), nn.Tanh(), path.layer(whiten.SWBN, 4))
    x = data().float().to(path.device)
    assert_calibrated(whiten.recalibrate(model, x.split(5)), x, tolerance=1e-5)


def test_exact_whitening_of_float32_input_takes_its_moments_in_float64():
    x = 10 * torch.randn(256, 4) @ torch.randn(4, 16)  # float32 moments would drown eps in 12 directions
    found = whiten.recalibrate(whiten.ZCANorm(16), x.split(32))
    expected = whiten.ZCANorm(16, momentum=1.0)
    expected(x)
    torch.testing.assert_close(found.running_wm, expected.running_wm, rtol=1e-5, atol=1e-3)


def test_a_large_mean_does_not_cancel():
    x = data(shape=(4,))
    near, far = (whiten.recalibrate(whiten.ZCANorm(4).double(), (x + mean).split(3)) for mean in (0, 1e8))
    torch.testing.assert_close(far.running_wm, near.running_wm, rtol=1e-6, atol=1e-6)


def test_only_the_running_statistics_change_and_dropout_is_off():
    model, x = nn.Sequential(nn.Dropout(), network(KINDS[2])), data()
    model[1][4].eval()
    before, modes, rng = state(model), [m.training for m in model.modules()], torch.get_rng_state()
    whiten.recalibrate(model, DataLoader(x, 5, shuffle=True))
    for name, tensor in model.state_dict().items():
        if "num_batches" not in name:
            assert torch.equal(tensor, before[name]) != ("running" in name), name
    assert [m.training for m in model.modules()] == modes and torch.equal(torch.get_rng_state(), rng)
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    assert_calibrated(model, x)


def test_a_part_that_refuses_to_evaluate_takes_no_training_step():
    class AlwaysTrains(nn.Sequential):
        def train(self, mode=True):
            return super().train(True)

    model, x = AlwaysTrains(whiten.SWBN(4, alpha=0.1)).double(), data()
    whiten.recalibrate(model, x.split(5))
    assert torch.equal(model[0].whitening[0], torch.eye(4).double())
    assert_calibrated(model[0], x)


def test_a_loader_that_shuffles_and_drops_gives_every_layer_the_same_samples():
    model, loader = network(), DataLoader(data(), 10, shuffle=True, drop_last=True)
    whiten.recalibrate(model, loader)
    assert_calibrated(model, torch.cat(list(loader)))


Pair = collections.namedtuple("Pair", ["image", "label"])


@pytest.mark.parametrize(
    "pack",
    [
        lambda x: DataLoader(TensorDataset(x, torch.arange(len(x))), 5),
        lambda x: DataLoader([Pair(row, "cat") for row in x], 5),
        lambda x: DataLoader([{"input": row, "label": 3} for row in x], 5),
        lambda x: [(collections.UserDict(input=part), None) for part in x.split(5)],
    ],
)
@pytest.mark.parametrize("wrap", [lambda m: m, AveragedModel, nn.DataParallel])
def test_it_takes_batches_as_loaders_yield_them(pack, wrap):
    model, x = wrap(network()), data()
    assert_calibrated(whiten.recalibrate(model, pack(x)), x)


def test_a_dict_goes_whole_to_a_model_that_takes_one():
    model, x = Wired(lambda m, batch: m.last(m.other(m.first(batch["image"]).tanh()))), data()
    assert_calibrated(whiten.recalibrate(model, [{"image": part} for part in x.split(5)]), {"image": x})


def test_other_batches_need_a_function_and_the_error_says_so():
    model, x = network(), data()
    batches = [{"image": part} for part in x.split(5)]
    with pytest.raises(TypeError, match=r"\['image'\].*forward="):
        whiten.recalibrate(model, batches)
    assert_calibrated(whiten.recalibrate(model, batches, forward=lambda batch: model(batch["image"])), x)


def test_batches_move_to_the_models_device():
    class Elsewhere:
        def to(self, device):
            return x.to(device)

    model, x = network(), data()
    assert_calibrated(whiten.recalibrate(model, [({"input": Elsewhere()}, 0)]), x)


def test_layers_go_in_the_order_they_run_and_idle_ones_are_named():
    model, x = Wired(lambda m, x: m.last(m.first(x).exp())), data()
    before = state(model.other)
    with pytest.warns(UserWarning, match="no input") as caught:
        whiten.recalibrate(model, x.split(5))
    assert re.findall(r"'(\w+)' \(ZCANorm\)", str(caught[0].message)) == ["other"]
    assert_state(model.other, before)
    assert_calibrated(model, x)


def test_a_branch_that_only_later_batches_take_comes_before_what_follows_it():
    model = Wired(lambda m, x: m.last((m.first if len(x) == 10 else m.other)(x).exp()))
    batches = data().split([10, 14])
    whiten.recalibrate(model, batches).eval()
    assert_white(torch.cat([model(x) for x in batches]))


def test_a_layer_shared_by_two_views_gets_the_statistics_of_both():
    model, x = network(), data()
    views = list(zip(x[:12].split(5), x[12:].split(5), strict=True))
    whiten.recalibrate(model, views, forward=lambda pair: [model(view) for view in pair])
    assert_calibrated(model, x)


def test_a_layer_that_reads_its_own_output_forgets_its_old_statistics():
    x, models = data(), [Wired(lambda m, x: m.last(m.first(m.other(m.first(x).exp())))) for _ in range(2)]
    for buffer in models[0].buffers():
        buffer.fill_(torch.nan if buffer.is_floating_point() else 0)
    whiten.recalibrate(models[0], x.split(5))
    assert_state(whiten.recalibrate(models[1], [x]), state(models[0]), 1e-9)
    assert_white(models[0].eval()(x))


class Masked(nn.Module):
    """Passes the mask by position, then by keyword."""

    def __init__(self):
        super().__init__()
        self.first, self.last = whiten.IterNorm(4, 2), whiten.ZCANorm(4, channel_axis=-1)

    def forward(self, x, valid):
        return self.last(self.first(x, valid).exp().mT, mask=valid)


def test_masked_positions_do_not_count():
    model, valid = Masked().double(), torch.rand(24, 3) < 0.6
    valid[:5] = False
    x = data().masked_fill(~valid[:, None], torch.nan)
    batches = [{"x": part, "valid": mask} for part, mask in zip(x.split(5), valid.split(5), strict=True)]
    assert_calibrated(whiten.recalibrate(model, batches), x, valid)


def test_frozen_layers_are_left_alone():
    model, x = network(), data()
    whiten.freeze(model[1])
    model[4].track_running_stats = False
    before = state(model[:7])
    whiten.recalibrate(model, x.split(5))
    assert_state(model[:7], before)
    assert_calibrated(model[7:], model[:7].eval()(x).detach())


def test_untracked_layers_whiten_each_batch_as_in_evaluation():
    untracked = whiten.SWBN(4, alpha=0.1, track_running_stats=False)
    model, batches = nn.Sequential(untracked, nn.Tanh(), whiten.ZCANorm(4)).double(), data().split(8)
    whiten.recalibrate(model, batches).eval()
    assert torch.equal(untracked.whitening[0], torch.eye(4).double())
    assert_calibrated(model[2], torch.cat([model[:2](x) for x in batches]).detach())
    with pytest.warns(UserWarning, match="running statistics"):
        whiten.recalibrate(untracked, batches)


def test_instance_whitening_runs_as_it_is():
    model, x = (
        nn.Sequential(whiten.InstanceWhitening(4), nn.Tanh(), whiten.ZCANorm(4)).double(),
        data(24, (4, 9)),
    )
    assert_calibrated(whiten.recalibrate(model, x.split(5)), x)


def test_lazy_layers_take_their_width():
    model, x = nn.Sequential(whiten.IterNorm(), nn.Tanh(), nn.LazyBatchNorm1d()).double(), data()
    assert_calibrated(whiten.recalibrate(model, x.split(1)), x)


def test_what_counts_is_the_input_after_hooks_and_a_subclasss_transpose():
    class OnTokens(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.mT).mT

    model, x = nn.Sequential(OnTokens(4), whiten.ZCANorm(4, channel_axis=-1)).double(), data(shape=(4, 4))
    model[1].register_forward_pre_hook(lambda _, args: args[0].exp())
    assert_calibrated(whiten.recalibrate(model, x.split(5)), x)


def test_under_autocast_the_statistics_are_those_of_the_rounded_activations():
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), whiten.ZCANorm(4)), data().float()
    with torch.autocast("cpu", torch.bfloat16):
        whiten.recalibrate(model, x.split(5))
        activations = model[0](x)
    activations.sum().backward()
    assert activations.dtype == torch.bfloat16 and model[0].weight.grad is not None
    assert_calibrated(model[1].double(), activations.detach().double(), tolerance=1e-4)


def test_a_compiled_model_is_not_compiled_again():
    graphs, model, x = [], network(), data()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with torch.inference_mode():
        whiten.recalibrate(compiled, [{"input": part} for part in x.split(5)])
    assert not graphs
    assert_calibrated(model, x)


def test_it_is_update_bn_for_an_averaged_model():
    model, x = network(), data()
    averaged = AveragedModel(model)
    for _ in range(2):
        for parameter in model.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
        averaged.update_parameters(model)
    before = state(model)
    missed = copy.deepcopy(averaged)
    update_bn(x.split(24), missed)
    assert (missed.eval()(x) - one_training_batch(missed, x)).abs().max() > 0.1
    assert_calibrated(whiten.recalibrate(averaged, x.split(5)), x)
    assert_state(model, before)


def test_each_pass_stops_at_its_layer_and_keeps_no_batch():
    model, runs, outputs = network(), collections.Counter(), []

    def count(module, args, y):
        runs[module] += 1
        outputs.append(weakref.ref(y))
        assert sum(output() is not None for output in outputs) == 1

    for conv in model[::3]:
        conv.register_forward_hook(count)
    whiten.recalibrate(model, data().split(4))
    assert list(runs.values()) == [6 * 4, 6 * 3, 6 * 2]


def test_long_runs_show_progress(monkeypatch, capsys):
    model, batches = network(), data().split(12)
    whiten.recalibrate(model, batches)
    monkeypatch.setattr(time, "monotonic", partial(next, itertools.count(step=10)))
    whiten.recalibrate(model, batches, progress=False)
    assert capsys.readouterr() == ("", "")
    whiten.recalibrate(model, batches)
    last = capsys.readouterr().err.splitlines()[-1]
    assert re.findall(r"\d+", last) == ["3", "3", "7", "2"]  # the pass and their number, the layer, the batch


class Readings:
    """Gives each of `readings` once. An exception among them is raised."""

    def __init__(self, *readings):
        self.readings = iter(readings)

    def __iter__(self):
        reading = next(self.readings)
        if isinstance(reading, BaseException):
            raise reading
        return iter(reading)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: [], ValueError, "batches is empty"),
        (lambda x: iter([x]), TypeError, "once"),
        (lambda x: Readings([x], [x], []), ValueError, "empty.*again"),
        (lambda x: x, TypeError, r"pass \[batch\]"),
        (lambda x: {"input": x}, TypeError, r"pass \[batch\]"),
        (TensorDataset, TypeError, "loader or a list"),
        (lambda x: [x, x * torch.nan], ValueError, "'1' .*NaN"),
        (lambda x: Readings([x], [x], [x], [x * torch.inf]), ValueError, "'7' .*NaN"),
        (lambda x: [x[:1, :, :1]], ValueError, "one sample"),
        (lambda x: [x, x[:, :3]], RuntimeError, "channels"),
        (lambda x: Readings([x], [x], [x], KeyboardInterrupt("now")), KeyboardInterrupt, "now"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(make, error, message):
    model, x = network(), data()
    before = state(model)
    with pytest.raises(error, match=message):
        whiten.recalibrate(model, make(x))
    assert_state(model, before)
    assert all(module.training for module in model.modules()) and model(x).requires_grad


def test_statistics_that_overflow_their_buffer_are_refused():
    norm = nn.BatchNorm1d(4).half()
    with pytest.raises(ValueError, match=r"not finite in torch\.float16"):
        whiten.recalibrate(norm, [1e3 * data().half()])
    assert_state(norm, state(nn.BatchNorm1d(4).half()))


@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN, nn.BatchNorm1d])
def test_the_next_batch_does_not_wipe_a_cumulative_average(kind):
    layer = whiten.recalibrate(kind(4, momentum=None), [5 + torch.randn(400, 4)])
    layer(torch.randn(8, 4))
    assert (layer.running_mean > 4).all()


def test_bad_arguments_are_named():
    class Transposing(whiten.IterNorm):
        def forward(self, x):
            return super().forward(x.mT)

    with pytest.raises(TypeError, match=r"'0' \(Transposing\).*forward"):
        whiten.recalibrate(nn.Sequential(Transposing(3)), [data()])
    for name in ("forward", "sync", "progress"):
        with pytest.raises(TypeError, match=f"{name} must be"):
            whiten.recalibrate(network(), [data()], **{name: "yes"})
