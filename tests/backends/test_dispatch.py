"""Which path is taken, what is said about it, and `whiten check`."""

import re
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import cuda_on_cpu
import pytest
import torch
from cases import assert_within, errors, features, step
from kernels_on_cpu import pretended_gpu
from planning import call_on, planned

import whiten
from whiten import _backends, _cli
from whiten._backends import cpu, cuda
from whiten._backends.cuda import gpu
from whiten._core.stages import Stage
from whiten._solvers.newton_schulz import NewtonSchulz


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.delenv("WHITEN_BACKEND", raising=False)
    monkeypatch.setattr(_backends, "_warned", set())


@pytest.fixture
def card(monkeypatch):
    """An H100 that is described but never touched. CPU tensors count as being on it."""
    with pretended_gpu(gpu.extension, obstacle=gpu.obstacle.__wrapped__), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", mock.Mock(return_value=(9, 0)))
        patch.setitem(sys.modules, "whiten._C", extension(""))
        yield torch.cuda.get_device_capability


def extension(error, driver=13000):
    return SimpleNamespace(probe=lambda index: error, cuda_versions=lambda: (driver, 13000))


def test_a_gpu_with_everything_takes_the_kernels(card):
    assert _backends.describe("cuda:0").startswith("kernels")
    assert _backends.describe("cuda:0", torch.float64).startswith("portable")


@pytest.mark.parametrize(
    ("capability", "modules", "message"),
    [
        ((7, 5), {}, "sm_75.*sm_80"),
        ((9, 0), {"triton": None}, "Triton cannot be imported.*install"),
        ((9, 0), {"triton": SimpleNamespace(__version__="3.4.0")}, "older than 3.5; upgrade"),
        ((9, 0), {"whiten._C": None}, "extension cannot be imported.*pip install"),
        ((9, 0), {"whiten._C": extension("error 35")}, "error 35.*update the driver"),
        (
            (9, 0),
            {"whiten._C": extension("error 35", 12040)},
            "(?s)supports CUDA 12.4.*CUDA_HOME=.* pip install",
        ),
    ],
)
def test_a_gpu_without_kernels_is_told_once_why_and_gets_the_right_result(card, capability, modules, message):
    card.return_value = capability
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning, match=message) as caught:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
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
        (None, "AVX2", "portable .*cannot be imported.*pip install"),
    ],
)
def test_the_cpu_is_told_which_path_it_takes_and_why(supported, capability, description):
    extension = None if supported is None else SimpleNamespace(supported=lambda: supported)
    with (
        mock.patch.dict(sys.modules, {"whiten._cpu": extension}),
        mock.patch("torch.backends.cpu.get_cpu_capability", return_value=capability),
        mock.patch.object(cpu, "choice", cpu.choice.__wrapped__),
    ):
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


@pytest.mark.parametrize(
    ("kind", "shape", "most"),
    [(whiten.IterNorm, (40, 100), 15), (whiten.IterNorm, (4, 64, 3, 3), 4), (whiten.SWBN, (4, 64, 3, 3), 4)],
)
@cuda_on_cpu.needs_source
def test_forward_launch_counts(kind, shape, most):
    assert 0 < len(planned(kind(shape[1], activation="relu"), features(shape)).forward) <= most


def test_check_passes_and_names_the_path(capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert _cli.main(["check"]) == 0
    output = capsys.readouterr().out
    assert f"torch {torch.__version__}" in output and _backends.describe("cpu") in output
    assert "MISMATCH" not in output


@pytest.mark.parametrize(
    ("fault", "word"), [(lambda self, dW, saved: -0.5 * dW, "MISMATCH"), (None, "FAILED: TypeError")]
)
def test_check_fails_when_a_path_is_wrong(capsys, monkeypatch, fault, word):
    monkeypatch.setenv("WHITEN_BACKEND", "portable")
    monkeypatch.setattr(NewtonSchulz, "differentiate", fault)
    assert _cli.main(["check"]) == 1
    assert word in capsys.readouterr().out
