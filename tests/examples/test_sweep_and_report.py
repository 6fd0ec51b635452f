import importlib
import json
import re
import signal

import pytest
from PIL import Image
from ssl_experiment import paper
from ssl_experiment.results import Report, table_two_section
from ssl_experiment.settings import Settings
from ssl_experiment.study import ACCURACIES, METRICS, Study

from experiment_kit import figures, grid, records

from .support import EXAMPLES, SMALL, call, error_line, record_in, train

CIFAR = {"name": "cifar10", "image_size": 32, "classes": 10, "train": 50_000, "test": 10_000}


@pytest.fixture(autouse=True)
def keep_sigterm_handler():
    previous = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, previous)


def test_a_grid_shares_its_baseline_and_keeps_its_folders_when_it_grows(images, tmp_path):
    def names(flags):
        return [
            job.out.name for job in grid.plan(Settings, ["--data", str(images), *flags.split()], tmp_path)
        ]

    assert names("--whiten none iternorm --T 5 8 --seed 0 1") == [
        f"resnet18,byol,{variant},seed={seed}"
        for seed in (0, 1)
        for variant in ("none", "iternorm", "iternorm,T=8")
    ]
    assert names("--whiten=iternorm --compile") == ["resnet18,byol,iternorm,seed=0"]


@pytest.mark.slow
def test_a_sweep_runs_what_is_left_and_reports_failures(images, tmp_path, capsys):
    flags = "--method supervised --steps 2"
    sweep = ["--out", tmp_path, "--data", images, *SMALL.split(), *flags.split(), "--seed", 0, 1]
    first, second = (job.out for job in grid.plan(Settings, [str(word) for word in sweep[2:]], tmp_path))
    assert train(images, first, flags) == 0
    finished = record_in(first)
    assert call("sweep.py", *sweep, "--dry-run") == 0
    assert capsys.readouterr().out.count("train.py") == 1 and not second.exists()

    assert call("sweep.py", *sweep, "--jobs", 2) == 0
    assert record_in(first) == finished and record_in(second)["status"] == "finished"
    assert call("report.py", tmp_path, "--out", tmp_path / "report") == 0
    assert "| Supervised, small-convnet | no whitening | 2 |" in (tmp_path / "report/report.md").read_text(
        "utf-8"
    )


def test_a_sweep_runs_jobs_together_and_survives_a_failure(images, tmp_path, capsys, monkeypatch):
    # In place of Python: a program that waits until two runs have started, and then fails.
    stand_in = tmp_path / "python"
    stand_in.write_text(
        f"#!/bin/sh\ncd '{tmp_path}'; touch gpu$CUDA_VISIBLE_DEVICES\n"
        "for i in $(seq 600); do [ -e gpu3 -a -e gpu5 ] && echo together && break; sleep 0.1; done; exit 7\n"
    )
    stand_in.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(stand_in))
    assert call("sweep.py", "--out", tmp_path, "--data", images, "--seed", 0, 1, 2, "--gpus", "3,5") == 1
    output = capsys.readouterr()
    assert output.out.count("failed with code 7 (together)") == 3 and "3 run(s) failed" in output.err


def test_a_bad_value_stops_the_sweep_before_any_run(images, tmp_path, capsys):
    assert call("sweep.py", "--out", tmp_path, "--data", images, "--method", "byol", "moco") == 1
    assert "moco" in error_line(capsys) and not any(tmp_path.iterdir())


def write_run(
    folder, accuracy, seconds=100, data=CIFAR, status="finished", hardware="Made up", more=(), **settings
):
    """A made-up record, whose batch accuracies are 1 above its running ones if it whitens.

    `more` holds pairs of another evaluation and its accuracy.
    """
    record = records.RecordFormat(Settings).new(Settings(**settings), data, 10)
    metrics = dict.fromkeys(METRICS, 0.5)
    lift = settings.get("whiten", "none") != "none"
    final = {
        "running": metrics | dict.fromkeys(ACCURACIES, accuracy),
        "batch": metrics | dict.fromkeys(ACCURACIES, accuracy + lift),
    }
    clocks = dict.fromkeys(("training", "training_cpu", "evaluation", "total"), seconds)
    invocation = {"hardware": hardware, "threads": 1, "compile": False, "graph": False, "seconds": clocks}
    curve = [{"step": step, "epoch": step, "loss": 1.0, **final} for step in (0, 5, 10)]
    record |= {"status": status, "step": 10, "final": final, "curve": curve, "sittings": [invocation]}
    record["curve_seconds"] = {str(step): seconds * step / 10 for step in (0, 5, 10)}
    record["final"] = final | {kind: metrics | dict.fromkeys(ACCURACIES, value) for kind, value in more}
    folder.mkdir(parents=True)
    records.write_record(folder / "record.json", record)


def test_the_report_pairs_seeds_and_says_what_was_not_run(tmp_path):
    for seed, (without, whitened) in enumerate([(60, 61), (70, 72), (50, 53)]):
        write_run(tmp_path / f"none{seed}", without, seed=seed)
        write_run(tmp_path / f"whitened{seed}", whitened, seconds=110, seed=seed, whiten="iternorm")
    write_run(tmp_path / "alone", 40, method="dino")
    write_run(tmp_path / "broken", 0, status="diverged", whiten="iternorm", T=20)
    assert call("report.py", tmp_path, "--out", tmp_path / "report") == 0
    text = (tmp_path / "report/report.md").read_text("utf-8")
    # The gains 1, 2 and 3 have a standard error of 1/√3, and Student's t for 2 degrees of freedom is 4.303.
    assert "| BYOL | 65.30 → 66.61 (+1.31) | 60.00 → 62.00 (+2.00 ± 2.48) | 59.80 → 63.07 (+3.28) |" in text
    assert "| DINO | 70.89 → 72.04 (+1.14) | 40.00 → not run |" in text
    assert "| SwAV | 76.58 → 77.05 (+0.47) | not run |" in text
    assert "110.0 (+10.0%)" in text and "broken: diverged at step 10" in text
    pictures = re.findall(r"!\[.*]\((.*)\)", text)
    assert len(pictures) == 4
    for picture in pictures:
        with Image.open(tmp_path / "report" / picture) as image:
            assert image.width == 1000


def test_curves_by_time_take_all_seeds_accuracies_and_one_machines_times(tmp_path):
    write_run(tmp_path / "none0", 60, seconds=100, hardware="Fast")
    write_run(tmp_path / "whitened1", 80, seconds=900, hardware="Slow", whiten="iternorm", seed=1)
    assert figures.curves_by_time(Study.collect([tmp_path])[0][0]) is None

    write_run(tmp_path / "whitened0", 70, seconds=110, hardware="Fast", whiten="iternorm")
    accuracy = figures.curves_by_time(Study.collect([tmp_path])[0][0]).axes[1]
    ends = {tuple(line.get_xydata()[-1]) for line in accuracy.lines}
    assert {(100, 60), (110, 75)} <= ends and accuracy.get_xlabel().endswith("on Fast")


def test_short_runs_and_other_data_stay_out_of_table_two(tmp_path):
    write_run(tmp_path / "short", 12.34, epochs=2)
    write_run(tmp_path / "copy", 12.34, data=CIFAR | {"name": "cifar10-jpeg95"})
    studies, _ = Study.collect([tmp_path])
    assert len(studies) == 2 and "12.34" not in "".join(table_two_section(studies))
    assert all("65.30 → 66.61" in "".join(Report().section(study, {})) for study in studies)


def report_of(folder, evaluation="running"):
    studies, _ = Study.collect([folder], evaluation)
    return "\n".join(Report().section(studies[0], {}) + table_two_section(studies))


def test_a_report_on_ones_own_data_has_only_what_applies_to_it(tmp_path):
    write_run(
        tmp_path / "pets/run", 75, data=CIFAR | {"name": "pets", "classes": 5, "train": 200, "test": 40}
    )
    text = report_of(tmp_path / "pets")
    assert not any(words in text for words in ("Table II", "not run", "top-5"))
    # Wilson's interval for 30 of 40 is 59.81 to 85.81.
    assert "| 75.00 ± 15.19 |" in text and "Chance is 20.0" in text
    assert text.count("**Too few images.**") == 3 and "rest on 40 images of 512 features" in text

    write_run(tmp_path / "cifar/run", 75)
    text = report_of(tmp_path / "cifar")
    assert "### CIFAR-10" in text and "STL-10" not in text
    assert "top-5" in text and "Too few" not in text


def test_accuracy_plots_show_intervals_and_chance(tmp_path):
    for seed, accuracy in enumerate((61, 62, 63)):
        write_run(tmp_path / str(seed), accuracy, seed=seed)
    (study,), _ = Study.collect([tmp_path])
    dots, curves = figures.accuracy(study).axes[0], figures.curves(study).axes[1]
    assert dots.collections[0].get_segments()[0][:, 0] == pytest.approx([59.516, 64.484], abs=1e-3)
    band = curves.collections[0].get_paths()[0].vertices[:, 1]
    assert [band.min(), band.max()] == pytest.approx([59.516, 64.484], abs=1e-3)
    assert list(dots.lines[-1].get_xdata()) == list(curves.lines[-1].get_ydata()) == [10, 10]


def test_more_steps_are_paired_with_fewer_under_each_evaluation(tmp_path):
    for seed, base in enumerate((60, 70, 50)):
        write_run(tmp_path / f"none{seed}", base, seed=seed)
        for T, gain in ((5, 1), (10, 2 + seed)):
            more = [("recalibrated", base + 2 * gain)]
            write_run(tmp_path / f"{T}-{seed}", base + gain, more=more, seed=seed, whiten="iternorm", T=T)
    assert "| IterNorm, T=10 | 3 | +6.00 ± 4.97 |" in report_of(tmp_path, "recalibrated")
    assert "| IterNorm, T=10 | 3 | +4.00 ± 2.48 |" in report_of(tmp_path, "batch")
    assert "| IterNorm, T=10 against 5 | 3 | +2.00 ± 2.48 |" in report_of(tmp_path)
    studies, left_out = Study.collect([tmp_path], "whitener")
    assert not studies and len(left_out) == 9


def test_larger_alphas_are_paired_with_the_smallest(tmp_path):
    for seed, base in enumerate((60, 70, 50)):
        for alpha, gain in ((1e-3, 1 + seed), (1e-4, -1), (1e-5, 0)):
            write_run(tmp_path / f"{alpha}-{seed}", base + gain, seed=seed, whiten="swbn", swbn_alpha=alpha)
    text = report_of(tmp_path)
    assert "| SWBN, swbn_alpha=0.001 against 1e-05 | 3 | +2.00 ± 2.48 |" in text
    assert "| SWBN, swbn_alpha=0.0001 against 1e-05 | 3 | -1.00 ± 0.00 |" in text


def test_whitening_in_training_is_set_against_a_whitener_after_it(tmp_path):
    for seed, base in enumerate((60, 70, 50)):
        write_run(tmp_path / f"none{seed}", base, more=[("whitener", base + 2)], seed=seed)
        more = [("whitener", base + 8 + seed)]
        write_run(tmp_path / f"whitened{seed}", base + 3 + seed, more=more, seed=seed, whiten="iternorm")
    text = report_of(tmp_path)
    assert "| no whitening | 3 | k-NN top-1 | 62.00 ± 24.84 | +2.00 ± 0.00 |  |  |" in text
    assert (
        "| IterNorm | 3 | k-NN top-1 | 69.00 ± 23.70 | +5.00 ± 0.00 | +2.00 ± 2.48 | +7.00 ± 2.48 |" in text
    )


def test_names_stay_text(tmp_path):
    write_run(tmp_path / "run", 1, data=CIFAR | {"name": "../a|b <i>$\\x$\n# _c_", "classes": 1})
    assert call("report.py", tmp_path / "run", "--out", tmp_path / "report") == 0
    assert "\n## ../a\\|b \\<i\\>\\$\\\\x\\$ \\# \\_c\\_\n" in (tmp_path / "report/report.md").read_text(
        "utf-8"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report", "run"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no record.json"),
        ("{", "not valid JSON"),
        ("[]", "not a record"),
        (json.dumps({"format": Settings.RECORD_FORMAT, "format_version": 2}), "format version 2"),
    ],
)
def test_bad_records_are_named_in_one_line(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "record.json").write_text(content)
    assert call("report.py", tmp_path, "--out", tmp_path) == 1
    assert message in error_line(capsys)


def test_the_papers_table_is_whole_and_consistent():
    table = paper.table_two()
    assert len(table) == 3 * 2 * 7
    for row in table.values():
        for probe in ("linear", "knn"):  # three numbers, each rounded to 0.01
            assert row[f"{probe}_whitened"] - row[probe] == pytest.approx(row[f"{probe}_gain"], abs=0.015)


@pytest.mark.parametrize(("example", "runs"), [("ssl", "byol"), ("classification", ""), ("few_shot", "")])
def test_the_committed_report_is_that_of_the_committed_records(example, runs):
    report, folder = importlib.import_module(f"{example}_experiment.results").Report(), EXAMPLES / example
    studies, left_out = report.STUDY.collect([folder / "results" / runs])
    text = (folder / "results/report.md").read_text("utf-8")
    blocks = [block for study in studies for block in report.section(study, {})] + report.closing(studies)
    assert studies and not left_out and all(block in text for block in blocks)
