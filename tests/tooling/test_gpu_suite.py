"""bench/gpu_suite.py and its stages, with stand-ins for what needs a GPU."""

import contextlib
import dataclasses
import itertools
import math
import os
import signal
import sys
import tarfile
import threading
from unittest import mock

import pytest
import torch
from bench_scripts import figures, load, plan_suite
from harness import records, stages, suite, targets

gpu_suite, layers = load("gpu_suite"), load("layers")
HANG = "import time; time.sleep(600)"


def stage(name, source="pass", estimate=60, **options):
    return stages.Stage(name, [sys.executable, "-S", "-c", source], estimate, **options)


def outcome(folder, stage, stop=None):
    found = stages.run(stage, folder, math.inf, stop or threading.Event()).figures
    return found["Status"].value, found["Reason"].value


@pytest.mark.parametrize(
    ("source", "estimate", "expected"),
    [
        ("pass", 60, ("passed", "")),
        ("raise SystemExit(3)", 60, ("failed", "exit status 3")),
        ("import os; os.kill(os.getpid(), 9)", 60, ("failed", "signal 9")),
        (HANG, 0, ("failed", "it hung")),
    ],
)
def test_a_stage_reports_how_it_ended(tmp_path, source, estimate, expected):
    assert outcome(tmp_path, stage("stage", source, estimate)) == expected


def test_a_stage_leaves_no_process_behind(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    source = (
        "import os, time; p = open('pipe', 'w'); os.fork() or (time.sleep(30), p.write('alive'), p.close())"
    )
    assert outcome(tmp_path, stage("stage", source))[0] == "passed"
    os.set_blocking(pipe, True)
    with os.fdopen(pipe) as file:
        assert file.read() == ""


def stopped_at(text, folder, stage):
    """The status of a stage that is stopped once `text` is printed, and all that is printed."""
    printed, stop = [], threading.Event()

    def write(part):
        printed.append(part)
        if text in part:
            stop.set()

    with contextlib.redirect_stdout(mock.Mock(write=write)):
        return outcome(folder, stage, stop)[0], "".join(printed)


def test_an_interrupted_stage_may_save_its_work(tmp_path):
    saves = "import os, signal; signal.signal(signal.SIGTERM, lambda *_: (open('saved', 'w'), os._exit(130)))"
    status, _ = stopped_at("ready", tmp_path, stage("s", f"{saves}; print('error: ready'); {HANG}"))
    assert status == "unfinished" and (tmp_path / "saved").exists()


@pytest.mark.slow
def test_a_failure_is_printed_while_pytest_still_runs(tmp_path):
    tests = ["import pytest", "pytestmark = pytest.mark.gpu", "def test_wrong(): assert 0, 'planted'"]
    (tmp_path / "test_planted.py").write_text("\n".join([*tests, f"def test_hangs(): {HANG}"]))
    status, printed = stopped_at("planted", tmp_path, suite.pytest_stage("tests", [tmp_path], workers=1))
    assert status == "unfinished" and printed.count("[tests] | FAILED test_planted.py::test_wrong\n") == 1


def test_only_failures_are_printed_until_a_stage_ends_badly(tmp_path, capsys):
    failures = ["  SWBN MISMATCH: the output", "========= Invalid __global__ read", "ValueError: no"]
    others = ["========= COMPUTE-SANITIZER", "  IterNorm ok, error 1e-7", "========= ERROR SUMMARY: 0 errors"]
    source = f"print(*{others + failures}, sep='\\n');"
    for ending, expected in (("pass", failures), ("raise SystemExit(1)", failures + others)):
        outcome(tmp_path, stage("s", source + ending))
        assert capsys.readouterr().out.splitlines() == [f"[s] {line}" for line in expected]


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Runs the command, with `phases` for its stages if any are given. Returns its record and exit status."""
    monkeypatch.setattr(signal, "signal", mock.Mock())
    monkeypatch.setenv("PYTHONPATH", os.getenv("PYTHONPATH", ""))
    days = itertools.count(1)

    def call(phases, *argv, build="pass", source="first"):
        plan_suite(monkeypatch, phases, stage("build", build), source)
        status = 0
        try:
            gpu_suite.main(
                ["--quick", "--out", str(tmp_path / "out"), "--work", str(tmp_path / "work"), *argv]
            )
        except SystemExit as exit:
            status = exit.code
        (file,) = (tmp_path / "out").glob("rehearsal-*.json")
        call.record = records.read(file)
        # A record is named and ordered by its time in seconds, which two calls may share.
        earlier = dataclasses.replace(call.record, date=f"2000-01-0{next(days)}")
        earlier.write(file.with_stem(earlier.date))
        file.unlink()
        return gpu_suite.statuses(call.record), status

    return call


def test_the_suite_saves_after_each_stage_and_outlives_a_crash_and_a_hang(call, tmp_path):
    saved = str(tmp_path / "out" / "*.json")
    look = f"import glob; print(open(*glob.glob({saved!r})).read().count('failed'))"
    phases = [
        [stage("crash", "1/0"), stage("hang", HANG, 0)],
        [stage("skip", skip="no")],
        [stage("look", look)],
    ]
    expected = {"build": "passed", "crash": "failed", "hang": "failed", "skip": "skipped", "look": "passed"}
    assert call(phases) == (expected, 1)
    (archive,) = (tmp_path / "out").glob("*.tar.gz")
    with tarfile.open(archive) as logs:
        assert next(logs.extractfile(log).read() for log in logs if log.name.endswith("look.log")) == b"2\n"


def test_the_same_command_goes_on_where_it_stopped_until_the_source_changes(call):
    phases = [
        [stage("first", estimate=900)],
        [stage("long", estimate=900)],
        [stage("short")],
        [stage("bad", "1/0")],
    ]
    ran = [list(call(phases, "--seconds", "600", "--no-build")[0]) for _ in range(3)]
    assert ran == [["first", "short", "bad"], ["long", "bad"], ["bad"]]
    assert call(phases, "--stages", "sh*") == ({"build": "passed", "short": "passed"}, 0)
    assert list(call(phases, "--no-build", source="changed")[0]) == ["first", "long", "short", "bad"]


def test_running_out_of_time_is_no_failure(call):
    assert call([[stage("slow", HANG)]], "--seconds", "0.2", "--no-build") in [
        ({"slow": "unfinished"}, 0),
        ({}, 0),
    ]


def test_nothing_is_timed_after_a_failed_check_and_nothing_runs_after_a_failed_build(call):
    phases = [[stage("check", "1/0")], [stage("timing", timed=True)], [stage("tests")]]
    assert call(phases, "--no-build") == ({"check": "failed", "tests": "passed"}, 1)
    assert call(phases, build="1/0") == ({"build": "failed"}, 1)


@pytest.mark.slow
def test_a_rehearsal_gathers_the_headline_and_an_epoch_in_one_record(call):
    pytest.importorskip("lightly")
    found, status = call(None, "--no-build", "--stages", "headline", "epoch", "byol-none-0")
    assert (found, status) == ({"headline": "passed", "epoch": "passed", "byol-none-0": "skipped"}, 0)
    assert "Speed-up" in figures(call.record, "layers")["16x32", "iternorm"]
    epoch = figures(call.record, "training")["epoch",]
    assert epoch["Steps"].value == "2 of 2" and 0 <= epoch["k-NN, %"].value <= 100


@pytest.fixture
def on_two_cards(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 6)].__getitem__)
    return suite.Suite(gpu_suite.parser().parse_args(["--data", str(tmp_path)]), tmp_path, has_gpu=True)


def test_the_first_five_minutes_give_the_check_the_headline_and_an_epoch(on_two_cards):
    build, phases = on_two_cards.build(), on_two_cards.phases()
    assert build.environment == {"TORCH_CUDA_ARCH_LIST": "8.6;9.0"}
    assert [stage.name for (stage,) in phases[:3]] == ["check", "headline", "epoch"]
    assert build.estimate + sum(stage.estimate for (stage,) in phases[:3]) <= 300
    assert all(len(phase) == 1 for phase in phases if any(stage.timed for stage in phase))


def test_the_sanitizer_ignores_refused_api_calls_and_timings_forbid_a_fallback(on_two_cards):
    planned = {stage.name: stage for phase in on_two_cards.phases() for stage in phase}
    assert all(
        "--report-api-errors no" in " ".join(planned[tool].command) for tool in ("memcheck", "racecheck")
    )
    assert all(stage.environment["WHITEN_BACKEND"] == "kernels" for stage in planned.values() if stage.timed)
    assert [name for name in planned if "byol" in name] == [
        "byol-none-0",
        "byol-iternorm-0",
        "byol-iternorm-published-0",
    ]


def test_the_stages_time_every_case_and_every_target_of_a_gpu(on_two_cards):
    timed = {}
    for stage, *_ in on_two_cards.phases():
        if stage.command[1].endswith("layers.py"):
            args = layers.parser().parse_args([*stage.command[2:], "--device", "cpu"])
            args.device = torch.device("cuda")
            timed |= layers.plan(args)
    assert set(timed) == {*layers.cases.GPU, *layers.cases.FUNCTIONS}
    keys = [key for target in targets.TARGETS["cuda"] for key in target.keys if key[0] == "layers"]
    assert all(variant in timed[case] for _, case, variant in keys)
