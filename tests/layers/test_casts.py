"""Statistics stay float32-accurate when something casts them without asking the layer."""

import copy
import pickle

import pytest
import torch
from cases import assert_same, features, noise, step

import whiten

each_layer = pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm])


def floats(layer):
    return {name: buffer for name, buffer in layer.named_buffers() if buffer.is_floating_point()}


def in_place(layer, dtype):  # as FSDP does
    for buffer in floats(layer).values():
        buffer.data = buffer.to(dtype)


def by_assignment(layer, dtype):
    for name, buffer in floats(layer).items():
        setattr(layer, name, buffer.to(dtype))


def behind_assignment(layer, dtype):  # as accelerate does
    layer._buffers.update({name: buffer.to(dtype) for name, buffer in floats(layer).items()})


def trained(kind, **options):
    layer = kind(8, **options)
    layer(1e4 * features((30, 8)))  # variances beyond float16
    return layer


def assert_continues_alike(layer, twin):
    x = features((30, 8), seed=1)
    assert_same(step(layer, x, noise(x)), step(twin, x, noise(x)))
    assert [each.dtype for each in layer.buffers()] == [each.dtype for each in twin.buffers()]


@each_layer
@pytest.mark.parametrize("cast", [in_place, by_assignment, behind_assignment])
@pytest.mark.parametrize(("dtype", "tracked"), [(torch.float16, True), (torch.bfloat16, False)], ids=str)
def test_not_even_one_rounding(kind, cast, dtype, tracked):
    layer, twin = (trained(kind, track_running_stats=tracked) for _ in range(2))
    for training in (False, True, True):
        cast(layer, dtype)
        assert_continues_alike(layer.train(training), twin.train(training))


def loaded(layer, assign):
    new = type(layer)()
    new.load_state_dict(layer.state_dict(), assign=assign)
    return new


def called_in_inference_mode(layer):
    with torch.inference_mode():
        layer.eval()(torch.randn(4, 8))
    return layer.train()


CHANGES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "load": lambda layer: loaded(layer, assign=False),
    "assign": lambda layer: loaded(layer, assign=True),
    "convert": lambda layer: layer.double().float(),
    "inference_mode": called_in_inference_mode,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_before_and_after_the_buffers_get_new_memory(change):
    layer = trained(whiten.SWBN)
    in_place(layer, torch.bfloat16)
    layer = change(layer)
    in_place(layer, torch.bfloat16)
    assert_continues_alike(layer, trained(whiten.SWBN))


@each_layer
def test_loading_into_cast_buffers(kind):
    layer, source = kind(8), trained(kind)
    in_place(layer, torch.bfloat16)
    layer.load_state_dict(source.state_dict())
    assert_continues_alike(layer, source)


def test_what_was_written_after_the_cast_is_kept():
    layer = trained(whiten.SWBN)
    in_place(layer, torch.bfloat16)
    layer.running_mean.fill_(3)
    assert layer.state_dict()["running_mean"].tolist() == [3] * 8


def test_compiled():
    torch.compiler.reset()
    layer, twin, x = trained(whiten.IterNorm), trained(whiten.IterNorm), features((30, 8), seed=1)
    in_place(layer, torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), twin(x))
    assert_same(layer.state_dict(), twin.state_dict(), 1e-6)


def test_a_matrix_that_is_cast_before_it_has_been_solved_is_still_solved():
    layer, twin, x = trained(whiten.IterNorm), trained(whiten.IterNorm), features((30, 8)).double()
    by_assignment(layer, torch.float64)
    torch.testing.assert_close(layer.eval()(x), twin.double().eval()(x))
