"""Shapes, strides, group sizes and alignment: every activation is read where it lies."""

import math

import numpy as np
import oracle
import pytest
import torch
from cases import (
    assert_rounds_well,
    assert_same,
    assert_well_rounded,
    assert_within,
    dear,
    errors,
    errors_in,
    features,
    noise,
    off_boundary,
    operands_of,
    randomised,
    saved_beside,
    step,
    uninterpreted,
    with_gaps,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from other_solvers import in_float64

import whiten

each_layer = pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN])


@st.composite
def stored(draw, values):
    """The same values in any order of axes, perhaps with gaps and off a 16-byte boundary."""
    order = draw(st.permutations(range(values.dim())))
    strides, extent = [0] * values.dim(), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in order:
        strides[axis] = extent
        extent *= values.shape[axis] + draw(st.sampled_from([0, 0, 0, 3]))
    offset = draw(st.sampled_from([0, 0, 1]))
    memory = values.new_full((extent + offset,), torch.nan)
    return memory.as_strided(values.shape, strides, offset).copy_(values)


def check_any_activation(path, data, sizes):
    size = data.draw(st.sampled_from(sizes))
    groups = data.draw(st.integers(1, 1 if path.name == "kernels" and size > 64 else 3))
    shape = data.draw(
        st.lists(st.integers(1, 6), min_size=1, max_size=4).filter(lambda s: 5 <= math.prod(s) < 150)
    )
    axis = data.draw(st.integers(0, len(shape)))
    shape.insert(axis, groups * size)
    kind, options = data.draw(st.sampled_from([(whiten.IterNorm, {"T": 2}), (whiten.SWBN, {"alpha": 0.01})]))
    layer = randomised(path.layer(kind, groups * size, groups, channel_axis=axis, eps=0.01, **options))
    values = features(shape, axis=axis).to(path.device)
    x, dy = (
        data.draw(stored(values)),
        data.draw(stored(noise(values) + values)),
    )  # or a lone dweight may be near 0
    expected, results = oracle.of(layer).step(x, dy), step(layer, x, dy)
    assert_within(errors_in(results, expected), 1e-5)
    assert np.argsort(results["y"].squeeze().stride()).tolist() == np.argsort(x.squeeze().stride()).tolist()


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_shape_strides_and_groups(torch_path, data):
    check_any_activation(torch_path, data, [1, 2, 5, 16, 33, 70])


@pytest.mark.parametrize("torch_path", ["portable"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "groups", "shape", "order"),
    [
        pytest.param(whiten.IterNorm, 3, (6000, 96), torch.clone, id="rows"),
        pytest.param(whiten.SWBN, 1, (4100, 130), with_gaps, id="rows of a wide group"),
        pytest.param(whiten.IterNorm, 24, (1900, 96, 3), torch.clone, id="short planes"),
        pytest.param(whiten.SWBN, 24, (120, 96, 49), torch.clone, id="several images"),
        pytest.param(whiten.IterNorm, 3, (120, 96, 49), with_gaps, id="several images, copied"),
        pytest.param(whiten.IterNorm, 3, (2, 96, 5500), torch.clone, id="parts of an image"),
    ],
)
def test_an_activation_of_several_blocks(torch_path, kind, groups, shape, order):
    """The portable path takes 2¹⁹ elements at a time. Here the last block is cut short."""
    layer, x = randomised(kind(shape[1], groups, eps=0.01)), features(shape)
    assert_within(errors(layer, order(x), order(noise(x) + x)), 1e-5)


@pytest.mark.slow_if_interpreted
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_kernels_take_any_shape_strides_and_groups(kernel_path, data):
    check_any_activation(kernel_path, data, [5, 1, 16, 33, 70])


@each_layer
@pytest.mark.parametrize(
    ("size", "groups"),
    [
        (1, 5),
        (3, 22),
        (16, 5),
        dear(24, 3),
        dear(32, 2),
        uninterpreted(48, 2),
        (64, 2),
        uninterpreted(80, 1),
        dear(130, 1),
    ],
)
def test_group_sizes(fused_path, kind, size, groups):
    options = {"T": 2} if kind is whiten.IterNorm else {"alpha": 0.01}
    layer = randomised(fused_path.layer(kind, size * groups, groups, **options))
    assert_within(errors(layer, features((3, size * groups, 57))), 1e-5)


@pytest.mark.gpu
@each_layer
@pytest.mark.parametrize("shape", [(256, 2048), (4096, 512), (700, 640), (300, 4096), (5000, 4096)], ids=str)
@pytest.mark.parametrize("kernel_path", ["cuda"], indirect=True)
def test_large_groups(kernel_path, kind, shape):
    """Too slow for the interpreter, and for the oracle: the reference in float64 stands in."""
    layer, x = randomised(kind(shape[1], device="cuda")), features(shape).cuda()
    expected = in_float64(layer, x, noise(x))
    assert_same(step(layer, x, noise(x)), expected, 1e-5)


LAYOUTS = {
    "nchw": lambda x: (x, 1),
    "channels_last": lambda x: (x.contiguous(memory_format=torch.channels_last), 1),
    "tokens": lambda x: (x.flatten(2).mT.contiguous(), -1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, dear(torch.float16)], ids=str)
def test_layouts_go_in_and_out_without_a_copy(fused_path, layout, dtype):
    x, axis = LAYOUTS[layout](features((3, 64, 8, 8)).to(fused_path.device, dtype))
    layer = randomised(fused_path.layer(whiten.IterNorm, 64, channel_axis=axis))
    dy = noise(x)
    expected = oracle.of(layer).step(x, dy)
    with operands_of("aten::copy_") as copies:
        in_training, results = step(layer, x, dy), step(layer.eval(), x, dy)
    assert x.shape not in copies
    assert_well_rounded(in_training, expected)
    assert results["y"].stride() == results["dx"].stride() == x.stride()
    assert results["y"].dtype == results["dx"].dtype == dtype


@pytest.mark.parametrize("shape", [(4, 24, 5, 5), (20, 72)], ids=["streaming", "samples"])
def test_expanded_tensors(path, shape):
    layer, x = randomised(path.layer(whiten.IterNorm, shape[1], T=2)), features(shape).to(path.device)
    assert_within(errors(layer, x, noise(x)[:, :1].expand(shape)), 1e-5)
    layer(x.requires_grad_()).sum().backward()  # a gradient whose strides are all zero, and whose dx is zero
    assert x.grad.abs().max() < 1e-5
    assert oracle.error(layer.bias.grad, torch.full((shape[1],), x.numel() / shape[1])) < 1e-6


@each_layer
def test_parameters_and_buffers_need_no_alignment(fused_path, kind):
    layer = randomised(fused_path.layer(kind, 32))
    for tensor in (*layer.parameters(), *layer.buffers()):
        tensor.data = off_boundary(tensor.detach())
    assert_within(errors(layer, features((40, 32))), 1e-5)


@pytest.mark.parametrize("shape", [(5, 8), (5, 72)], ids=["streaming", "samples"])
@pytest.mark.parametrize("far_axis", [0, 1])
def test_offsets_past_2_to_the_31(bare_kernel_path, shape, far_axis):
    strides = [1, 1]
    strides[far_axis] = 2**31 // (shape[far_axis] - 1) + 1024  # only the pages that are touched cost memory
    x = torch.empty_strided(shape, strides, dtype=torch.float16, device=bare_kernel_path.device)
    x.copy_(features(shape))
    assert_rounds_well(bare_kernel_path.layer(whiten.IterNorm, shape[1], T=1), x)


@pytest.mark.not_interpreted
@each_layer
@pytest.mark.parametrize("groups", [1, 4])
def test_backward_keeps_the_input_and_small_matrices_only(fused_path, kind, groups):
    """The state does not grow with the batch, so a small batch shows what 128 × 64 × 32 × 32 keeps."""
    layer = fused_path.layer(kind, 64, groups)
    small, large = (saved_beside(layer, torch.randn(n, 64, 8, 8, device=fused_path.device)) for n in (2, 32))
    assert 0 < small == large <= 0.05 * 128 * 64 * 32 * 32 * 4
