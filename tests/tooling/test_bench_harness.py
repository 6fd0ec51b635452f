"""The benchmarks' instruments, each against a known answer. No test depends on how long anything takes."""

import contextlib
import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from bench_scripts import ROOT
from harness import cases, encoders, internals, profiling, records, tables, targets, timing, variants, views
from harness.ceilings import Ceilings
from harness.rows import Figure, Row

from experiment_kit import markdown

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the timed functions advance."""
    state = SimpleNamespace(now=0.0, calls=[])

    def work(name, seconds):
        def call():
            state.now += seconds
            state.calls.append(name)

        return call

    state.work = work
    monkeypatch.setattr(time, "perf_counter", lambda: state.now)
    return state


def test_interleave_gives_the_time_per_call_whatever_the_burst(clock):
    samples = timing.interleave(
        {"fast": clock.work("fast", 1e-3), "slow": clock.work("slow", 1)}, CPU, seconds=8
    )
    assert samples == {"fast": pytest.approx([1e-3] * 8), "slow": pytest.approx([1] * 8)}
    assert clock.calls.count("slow") == 8
    assert clock.calls.count("fast") >= 8 * 30


def test_each_round_runs_every_function_in_a_changing_order(clock):
    timing.interleave({name: clock.work(name, 1) for name in "abc"}, CPU, seconds=24)
    rounds = [tuple(clock.calls[start : start + 3]) for start in range(0, len(clock.calls), 3)]
    assert [sorted(order) for order in rounds] == [["a", "b", "c"]] * 8
    assert len(set(rounds)) > 2


def test_a_function_runs_under_its_own_setting(clock):
    @contextlib.contextmanager
    def setting():
        clock.calls.append("(")
        yield
        clock.calls.append(")")

    works = {name: clock.work(name, 1) for name in "ab"}
    timing.interleave(works, CPU, seconds=0, settings={"a": setting})
    assert "".join(clock.calls).replace("(a)", "") == "b" * 6


def test_a_function_stops_once_it_is_decided_and_the_rest_when_time_is_up(clock):
    works = {name: clock.work(name, 1) for name in "abc"}
    samples = timing.interleave(works, CPU, seconds=100, undecided=lambda samples: ["a", "c"])
    assert list(map(len, samples.values())) == [42, 16, 42]


@pytest.mark.parametrize(("host", "device"), [(2, 7), (7, 2)])
def test_a_cold_call_follows_a_flush_and_counts_for_its_slower_side(clock, monkeypatch, host, device):
    event = SimpleNamespace(record=clock.work("record", 0), synchronize=clock.work("wait", 50))
    event.elapsed_time = lambda other: 1e3 * device
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    assert timing.time_cold(clock.work("call", host), 3, flush=clock.work("flush", 100)) == 3 * 7
    assert clock.calls == ["flush", "record", "call", "record", "wait"] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("whole_steps", [False, True])
def test_on_a_gpu_only_whole_steps_go_without_a_flush(whole_steps):
    before, held = torch.cuda.memory_allocated(), []
    works = {"look": lambda: held.append(torch.cuda.memory_allocated() - before)}
    timing.interleave(works, torch.device("cuda"), seconds=0, whole_steps=whole_steps)
    assert set(held) == {0 if whole_steps else timing.FLUSHED_BYTES}


# The ranks of the sign test's interval, from the binomial distribution.
@pytest.mark.parametrize(
    ("rounds", "confidence", "low", "high"),
    [(6, 0.95, 1, 6), (8, 0.95, 1, 8), (9, 0.95, 2, 8), (100, 0.95, 40, 61), (16, 0.99, 3, 14)],
)
def test_a_ratio_is_paired_by_round_and_has_the_sign_tests_interval(rounds, confidence, low, high):
    drifting = [2.0 + index**2 for index in range(rounds)]
    ratio = timing.ratio([base * (rounds - i) for i, base in enumerate(drifting)], [*drifting, 1], confidence)
    assert (ratio.value, *ratio.interval) == pytest.approx(((rounds + 1) / 2, low, high))


def test_too_few_rounds_give_no_interval():
    with pytest.raises(ValueError, match="too few"):
        timing.ratio([1] * 5, [1] * 5)


def test_saved_memory_counts_each_storage_once():
    x = torch.randn(10, 10, requires_grad=True)
    assert profiling.saved_bytes(lambda: (x @ x.T).exp()) == 2 * x.nbytes


def test_a_profile_adds_up_each_kernel_for_one_call():
    step = {
        "name": "void (anonymous namespace)::step<4>(float*)",
        "dur": 3,
        "args": {"registers per thread": 40},
    }
    rows = list(profiling.tally("case", [{"name": "Memset", "dur": 2}, step, step] * 2, calls=2))
    assert tables.Table.of(rows).lines == [
        ["Memset", "1", "2.00 µs", "25.0%", ""],
        ["step<4>", "2", "6.00 µs", "75.0%", "40"],
        ["all", "3", "8.00 µs", "100.0%", ""],
    ]


@pytest.mark.parametrize(
    ("layer", "name"), [("iternorm", "8x8x4x4,g2"), ("iternorm", "4x32"), ("swbn", "32x8")]
)
def test_profiled_stages_compute_what_the_fused_call_does(layer, name):
    case = cases.Case.parse(name)
    fused, apart = (variants.build(layer, case, *case.tensors(CPU)) for _ in range(2))
    with internals.profiled(CPU):
        found = apart.both()
    torch.testing.assert_close(found, fused.both())


@pytest.mark.parametrize(
    ("intervals", "verdict"),
    [
        ([(0.7, 0.8), (0.7, 0.75)], "met"),
        ([(0.7, 0.75), (0.79, 0.81)], "undecided"),
        ([(0.81, 0.9), (0.79, 0.81)], "missed"),
        ([(0.7, 0.75)], "partly run"),
    ],
)
def test_a_target_is_judged_by_the_whole_interval_of_its_worst_case(intervals, verdict):
    rows = [
        Row("layers", {"Case": name, "Variant": "iternorm"}, {"/ BatchNorm": Figure(ends[1], "×", ends)})
        for name, ends in zip(cases.CPU_RELU, intervals, strict=False)
    ]
    (judged,) = (row.figures for row in targets.verdicts("cpu", rows) if "Verdict" in row.figures)
    assert (judged["Verdict"].value, judged["Measured"].value) == (
        verdict,
        max(high for _, high in intervals),
    )


def test_a_speed_up_has_to_exceed_its_target():
    rows = [
        Row("layers", {"Case": "256x512", "Variant": "iternorm"}, {"Speed-up": Figure(11, "×", (10.5, 11.5))})
    ]
    assert [targets.verdicts(kind, rows)[0].figures["Verdict"].value for kind in ("cpu", "cuda")] == [
        "missed",
        "met",
    ]


def test_the_floor_counts_eight_passes_or_the_products_on_the_smaller_side():
    case = cases.Case.parse("8x1024")
    assert Ceilings(1, 1e9, 1e9).floor("iternorm", case) == 8 * 4 * 8 * 1024
    assert Ceilings(1e9, 1, 1).floor("iternorm", case) == 9 * 8 * 8 * 1024


def test_a_record_is_read_as_written_but_for_local_paths(tmp_path):
    argv = ["--data", str(tmp_path / "cifar10" / "train"), f"--json={tmp_path}/a.json", "--seconds", "5"]
    record = records.start("overhead", argv, CPU)
    measured = {"a": Figure(0.0), "b": Figure(2, "s", quartiles=(1, 3)), "c": Figure(2, "×", (1, 3))}
    texts = [f"{ROOT}/tests/test_x.py:3", 'File "/home/me/env/x.py"', "file:///home/me/x", "3 GB/s, a/b/c"]
    record.rows = [Row("topic", {"Case": text}, measured) for text in texts]
    record.write(tmp_path / "new" / "a.json")
    found = records.read(tmp_path / "new" / "a.json")
    assert found.command == "python bench/overhead.py --data cifar10/train --seconds 5"
    assert [row.case for row in found.rows] == [
        "tests/test_x.py:3",
        'File "…/x.py"',
        "file:…/x",
        "3 GB/s, a/b/c",
    ]
    assert found.rows[0].figures == measured
    assert os.listdir(tmp_path / "new") == ["a.json"]


@pytest.mark.parametrize(
    "text", ['{"format_version": 99}', '{"format_version": 2}', '{"format_version": 1}', "[]", "{"]
)
def test_a_record_that_cannot_be_understood_is_named(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=r"a\.json"):
        records.read(tmp_path / "a.json")


def test_text_stays_text_in_markdown():
    assert markdown.table(["a|b"], [["<i>\n*x*"]]) == "| a\\|b |\n| --- |\n| \\<i\\> \\*x\\* |"
    assert markdown.code("a`b\nc") == "`` a`b c ``"


def test_a_table_that_is_wider_than_the_terminal_goes_on_below(monkeypatch):
    monkeypatch.setenv("COLUMNS", "9")
    assert (
        tables.Table(["a", "b", "c"], [["x", "long", "too"]]).text()
        == "a  b\n-  ----\nx  long\n\na  c\n-  ---\nx  too"
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_memory_is_the_most_held_at_once(device):
    held = torch.empty(2**20, device=device)

    def work():
        for _ in range(3):
            pair = [held.new_empty(2**10), held.new_empty(2**11)]
            pair.clear()

    assert profiling.peak_bytes(work, torch.device(device)) == 4 * (2**10 + 2**11)


@pytest.mark.gpu
def test_a_graph_replays_its_work():
    count = torch.zeros((), device="cuda")
    replay = timing.GraphReplay(lambda: count.add_(1))
    before = count.item()
    replay()
    replay()
    assert count.item() == before + 2


@pytest.mark.parametrize(
    ("name", "strides", "features", "dtype"),
    [
        ("6x4", (4, 1), 4, torch.float32),
        ("2x4x3x5,g2", (60, 15, 5, 1), 4, torch.float32),
        ("2x4x3x5,channels-last,bfloat16", (60, 1, 20, 4), 4, torch.bfloat16),
        ("2x3x8,g4,tokens,float16", (24, 8, 1), 8, torch.float16),
    ],
)
def test_a_case_is_what_its_name_says(name, strides, features, dtype):
    case = cases.Case.parse(name)
    assert case.features == features
    for tensor in case.tensors(CPU):
        assert (tensor.stride(), tensor.dtype) == (strides, dtype)
        assert profiling.storage_bytes([tensor]) == case.nbytes
    assert (case.empty().stride(), case.empty().dtype) == (strides, dtype)


@pytest.mark.slow
def test_resnet18_is_timms():
    theirs = pytest.importorskip("timm").create_model("resnet18", num_classes=0)
    ours = encoders.create("resnet18", 32)
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert own.std().item() == pytest.approx(other.std().item(), rel=0.1)
        assert own.mean().item() == pytest.approx(other.mean().item(), abs=0.01)
        with torch.no_grad():
            own.copy_(other.uniform_() if other.ndim == 1 else other)
    images = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(ours(images), theirs(images))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_timm_models_are_built_for_the_image_size(name):
    pytest.importorskip("timm")
    assert encoders.create(name, 32)(torch.randn(2, 3, 32, 32)).shape == (2, 64)


def test_a_folder_of_mixed_images_is_read_and_a_corrupt_one_is_named(tmp_path):
    Image = pytest.importorskip("PIL.Image")
    (tmp_path / "cats").mkdir()
    Image.new("L", (5, 9), 255).save(tmp_path / "cats" / "a.JPG")
    Image.new("RGBA", (40, 30), "white").save(tmp_path / "b.png")
    (tmp_path / "._b.png").write_text("metadata")
    batches = views.of_folder(tmp_path, batch_size=3, size=8)
    assert batches.shape == views.of_noise(3, 8).shape
    white = (1 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    torch.testing.assert_close(batches, white.view(3, 1, 1).expand_as(batches))

    (tmp_path / "broken.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"cannot read .*broken\.png"):
        views.of_folder(tmp_path, 3, 8)


def test_a_missing_pillow_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ValueError, match="pip install pillow"):
        views.of_folder(tmp_path, 2, 8)
