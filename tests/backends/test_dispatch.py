"""Which path is taken, what is said about it, and `whiten check`."""

import re
import warnings
from types import SimpleNamespace

import native_build
import pytest
import torch
from cases import assert_within, errors, features, step
from kernels_on_cpu import described_gpu, fresh_plans
from planning import call_on

import whiten
from whiten import _backends, _cli
from whiten._backends import cuda
from whiten._core.stages import Stage


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.delenv("WHITEN_BACKEND", raising=False)
    with fresh_plans():
        yield


@pytest.fixture
def card():
    """An H100. CPU tensors count as being on it."""
    with described_gpu((9, 0), extension=extension("")):
        yield


def extension(error, driver=13000):
    return SimpleNamespace(probe=lambda index: error, cuda_versions=lambda: (driver, 13000))


def test_a_gpu_with_everything_takes_the_kernels(card):
    assert _backends.describe("cuda:0").startswith("kernels")
    assert _backends.describe("cuda:0", torch.float64).startswith("portable")


@pytest.mark.parametrize(
    ("capability", "modules", "message"),
    [
        ((7, 5), {}, "sm_75.*sm_80"),
        ((9, 0), {"triton": None}, "Triton.*import.*install"),
        ((9, 0), {"triton": SimpleNamespace(__version__="3.4.0")}, "3.4.*3.5.*upgrade"),
        ((9, 0), {"extension": None}, "extension.*import.*pip install"),
        ((9, 0), {"extension": extension("error 35")}, "error 35.*driver"),
        (
            (9, 0),
            {"extension": extension("error 35", 12040)},
            "(?s)CUDA 12.4.*CUDA_HOME=.* pip install",
        ),
    ],
)
def test_a_gpu_without_kernels_is_told_once_why_and_gets_the_right_result(capability, modules, message):
    modules = {"extension": extension("")} | modules
    with described_gpu(capability, **modules), pytest.warns(RuntimeWarning, match=message) as caught:
        for channels in (8, 8, 80):
            assert_within(errors(whiten.IterNorm(channels), features((20, channels))), 1e-5)
        assert _backends.describe("cuda:0").startswith("portable")
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("shape", "strides", "message"),
    [
        ((2, 40000), (40000, 1), "more groups"),
        ((2**31, 1), (1, 1), "split it"),
        ((2, 4), (2**31, 1), "a stride .* channels-last"),
    ],
)
def test_a_tensor_beyond_the_kernels_is_told_why(card, shape, strides, message):
    problem, _ = call_on(torch.empty_strided(shape, strides, device="meta"))
    with pytest.warns(RuntimeWarning, match=message):
        _backends.report(cuda.declines(problem, Stage.MOMENTS))


def test_float64_parameters_on_a_float32_input_are_told_why(card):
    with pytest.warns(RuntimeWarning, match="one dtype"):
        assert_within(errors(whiten.IterNorm(4, dtype=torch.float64), features((20, 4))), 1e-5)


@pytest.mark.parametrize(
    ("supported", "capability", "description"),
    [
        (["AVX2"], "AVX2", "native .*AVX2"),
        (["AVX2", "AVX-512"], "AVX512", "native .*AVX-512"),
        (["AVX2", "AVX-512"], "AVX2", "native .*AVX2"),
        (["NEON"], "DEFAULT", "native .*NEON"),
        (["AVX2"], "DEFAULT", "portable .*ATEN_CPU_CAPABILITY"),
        ([], "DEFAULT", "portable .*needs AVX2"),
        (None, "AVX2", "portable .*import.*pip install"),
    ],
)
def test_the_cpu_is_told_which_path_it_takes_and_why(supported, capability, description):
    extension = None if supported is None else SimpleNamespace(supported=lambda: supported)
    with native_build.cpu_extension(native_build.choice_with(extension, capability)):
        assert re.match(description, _backends.describe("cpu"))
        assert _backends.describe("cpu", torch.float64).startswith("portable")


@pytest.mark.parametrize("torch_path", ["native"], indirect=True)
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("kind", [whiten.IterNorm, whiten.SWBN, whiten.ZCANorm, whiten.CholeskyNorm])
def test_no_ordinary_call_falls_back_from_the_cpu_extension(torch_path, monkeypatch, kind, activation):
    """Or the tests on the path `native` would be those of the portable one."""
    monkeypatch.setenv("WHITEN_BACKEND", "kernels")
    for shape in [(40, 8), (12, 66)]:
        layer, x = kind(shape[1], activation=activation), features(shape)
        assert all(step(layer.train(training), x, x)["dx"].isfinite().all() for training in (True, False))


def test_check_passes_and_names_the_path(capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert _cli.main(["check"]) == 0
    output = capsys.readouterr().out
    assert f"torch {torch.__version__}" in output and _backends.describe("cpu") in output
    assert "MISMATCH" not in output


def inaccurate(*arguments, original=torch.Tensor.baddbmm_, **keywords):
    return original(*arguments, **keywords).mul_(1.01)


@pytest.mark.parametrize(
    ("product", "report"), [(inaccurate, "MISMATCH.*output.*input gradient"), (None, "FAILED.*TypeError")]
)
def test_check_fails_when_a_path_is_wrong(capsys, monkeypatch, product, report):
    """The reference takes no product in place."""
    monkeypatch.setenv("WHITEN_BACKEND", "portable")
    monkeypatch.setattr(torch.Tensor, "baddbmm_", product)
    assert _cli.main(["check"]) == 1
    assert re.search(report, capsys.readouterr().out)
