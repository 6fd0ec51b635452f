"""The benchmark commands, from their arguments to their records, at tiny sizes."""

import ast
import sys
import time
from pathlib import Path

import pytest
import torch
from bench_scripts import ROOT, figures, load
from harness import internals, records, targets
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import whiten

accuracy, layers, overhead = map(load, ["accuracy", "layers", "overhead"])


@pytest.fixture(autouse=True)
def bare_install(tmp_path, monkeypatch):
    """A scratch folder, and none of the optional packages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    for module in ("timm", "PIL", "PIL.Image", "matplotlib", "sklearn.decomposition"):
        monkeypatch.setitem(sys.modules, module, None)


def run(script, *argv, device="cpu"):
    script.main([*argv, "--device", device, "--quick", "--json", "record.json"])
    return records.read(Path("record.json"))


@pytest.mark.slow
def test_overhead_records_three_steps_and_two_layers():
    record = run(overhead)
    none, published, ours = figures(record, "overhead").values()
    peaks = [step["Peak memory"].value for step in (none, published, ours)]
    assert 4 * 4 * (11_176_512 + 1_315_072) < peaks[0] < min(peaks[1:])
    assert ours["Overhead"].interval[0] <= ours["Overhead"].value <= ours["Overhead"].interval[1]
    assert [case for case, _ in figures(record, "layer_alone")] == ["4 × 512"] * 2
    assert (record.hardware["type"], record.versions["torch"]) == ("cpu", torch.__version__)


def test_the_overhead_is_the_extra_time_over_the_plain_step(monkeypatch):
    encoder, spent = torch.nn.Linear(3, 4), []
    seconds = {torch.nn.Identity: 4, internals.PublishedIterNorm: 6, whiten.IterNorm: 5}
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent))
    with register_module_forward_hook(lambda module, *_: spent.append(seconds.get(type(module), 0))):
        _, *rows = overhead.time_steps(targets.SIMCLR, encoder, 4, torch.randn(1, 2, 8, 3), 0, print)
    assert [row.figures["Overhead"].value for row in rows] == [0.5, 0.25]
    assert targets.verdicts("cuda", rows)[-1].figures["Verdict"].value == "missed"


def test_a_training_step_trains():
    step = overhead.TrainingStep(torch.nn.Linear(8, 8), torch.randn(1, 2, 6, 8))
    step()
    first = step.loss.item()
    step()
    assert step.loss < first


def test_layers_records_every_variant_of_every_case_and_leaves_out_a_missing_baseline():
    record = run(layers, "--cases", "16x32", "4x9x16,g2,tokens", "pca-fit,32x8")
    found = figures(record, "layers")
    plain = ["batchnorm", "iternorm", "published-iternorm", "zca", "zca-ns"]
    assert [variant for case, variant in found if case == "16x32"] == plain
    assert len(found) == 2 * len(plain) + 2
    assert all({"Forward", "Both", "Saved / input"} <= set(row) for row in found.values())
    assert not figures(record, "functions")


def test_a_ratio_is_against_the_same_mode_and_a_graph_against_the_published_layer_at_its_best():
    seconds = {
        "batchnorm": 1,
        "batchnorm:graph": 0.25,
        "iternorm": 2,
        "iternorm:graph": 1,
        "iternorm:replay": 3,
    }
    seconds |= {"iternorm:contiguous": 4, "published-iternorm": 30, "published-iternorm:compiled": 5}

    def ratios(name):
        found = layers.ratios(name, {key: [value] * 6 for key, value in seconds.items()})
        return {title: figure.value for title, figure in found.items()}

    assert ratios("iternorm") == {"/ BatchNorm": 2, "/ contiguous": 0.5, "Speed-up": 15}
    assert ratios("iternorm:graph") == {"/ BatchNorm": 4, "Speed-up": 5}
    assert ratios("iternorm:replay") == {"/ BatchNorm": 3, "/ IterNorm": 1.5, "Speed-up": 10}


def test_a_profile_names_each_stage_and_batchnorms_two_operators():
    record = run(layers, "--cases", "8x4x2", "--variants", "batchnorm", "iternorm", "--profile")
    parts = {part.removeprefix("whiten: ") for _, part in figures(record, "profile")}
    assert {"moments", "solve", "apply", "grad_moments", "grad_solve", "grad_apply"} <= parts
    assert {"aten::batch_norm", "aten::native_batch_norm_backward"} <= parts
    assert "aten::native_batch_norm" not in parts  # which runs inside the first


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_the_default_run_measures_what_every_target_needs(device_type):
    args = layers.parser().parse_args([])
    args.device = torch.device(device_type)
    measured = {
        (("layers", case, name), title)
        for case, names in layers.plan(args).items()
        for name in names
        for title in [*layers.ratios(name, dict.fromkeys(names, (1,) * 6)), "Saved / BatchNorm"]
    }
    measured |= {(("functions", case), "Speed-up") for case in layers.plan(args)}
    wanted = {(key, target.figure) for target in targets.TARGETS[device_type] for key in target.keys}
    assert {key[0] for key, _ in wanted - measured} <= {"networks", "overhead"}


def test_wildcards_narrow_the_default_run_and_names_add_to_it():
    argv = ["--device", "cpu", "--cases", "256x*", "8x4x2", "sqrt*", "--variants", "*iternorm*", "cholesky"]
    expected = ["iternorm", "published-iternorm", "cholesky"]
    assert layers.plan(layers.parser().parse_args(argv)) == dict.fromkeys(
        ["256x512", "256x2048", "8x4x2"], expected
    )


def test_a_broken_or_wrong_variant_fails_the_run_and_the_rest_is_saved():
    def spoil(module, inputs, y):
        if isinstance(module, internals.PublishedSWBN):
            raise TypeError
        return -y if isinstance(module, internals.PublishedIterNorm) else y

    message = r"(?s)iternorm: .*published.*published-swbn: TypeError"
    with register_module_forward_hook(spoil), pytest.raises(SystemExit, match=message):
        run(layers, "--cases", "8x4x2")
    found = figures(records.read(Path("record.json")), "layers")
    assert "Both" in found["8x4x2", "zca"] and "Both" not in found["8x4x2", "iternorm"]


def test_a_fallback_is_never_timed_as_the_kernels(monkeypatch):
    if internals.is_portable(torch.device("cpu")):
        pytest.skip("needs the CPU extension")
    argv = ["--cases", "8x4", "--variants", "iternorm"]
    with register_module_forward_pre_hook(lambda module, inputs: inputs[0].double()):  # which no kernel takes
        with pytest.raises(SystemExit, match=r"iternorm: .*float64"):
            run(layers, *argv)
        monkeypatch.setenv("WHITEN_BACKEND", "portable")
        assert run(layers, *argv).path.startswith("portable")


@pytest.mark.gpu
def test_layers_runs_and_profiles_on_a_gpu():
    record = run(layers, "--no-compile", "--cases", "8x16x4x4", "--profile", device="cuda")
    assert "Speed-up" in figures(record, "layers")["8x16x4x4", "iternorm:overlap-graph"]
    assert any("Registers" in kernel for kernel in figures(record, "profile").values())


def test_more_iterations_whiten_more():
    few, many = figures(run(accuracy, "--T", "3", "12"), "iterations").values()
    assert few["Whiteness"].value < many["Whiteness"].value
    assert 0 < few["Error of dx"].value < 1e-5


def test_swbn_whitens_as_alpha_times_steps_grows():
    kl = figures(run(accuracy, "alpha", "--seeds", "1"), "alpha")["kl", "0.1"]
    assert kl["alpha × steps = 0"].value > 1 > 0.3 > kl["30"].value


def test_one_module_imports_the_packages_private_ones():
    def imports(file):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)

    files = (ROOT / "bench").rglob("*.py")
    private = [file.name for file in files if any(name.startswith("whiten._") for name in imports(file))]
    assert private == ["internals.py"]


@pytest.mark.parametrize(
    ("script", "argv", "message"),
    [
        (overhead, ["--data", "missing"], "missing is not a folder"),
        (overhead, ["--batch-size", "1"], "at least 2"),
        (overhead, ["--seconds", "nan"], "--seconds: "),
        (overhead, ["--json", "."], "--json: cannot write"),
        (overhead, ["--device", "cuda:99"], "no device 'cuda:99'"),
        (layers, ["--cases", "8x6,g4"], "4 groups do not divide 6"),
        (layers, ["--cases", "1x6"], "at least 2 samples"),
        (layers, ["--cases", "8by6"], "is not SHAPE"),
        (layers, ["--cases", "sqrt,8"], "is not sqrt,"),
        (layers, ["--cases", "7*"], "matches none of: 256x512"),
        (layers, ["--variants", "layernorm"], "matches none of: batchnorm"),
        (layers, ["--variants", "iternorm:graph"], "needs a CUDA device"),
        (layers, ["--chart", "chart.doc"], "--chart must end in"),
        (accuracy, ["--T", "-1"], "T must"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_measured(script, argv, message, capsys, tmp_path):
    with pytest.raises(SystemExit) as error:
        script.main(["--device", "cpu", *argv])
    assert message in f"{error.value.code} {capsys.readouterr().err}"
    assert not list(tmp_path.iterdir())
