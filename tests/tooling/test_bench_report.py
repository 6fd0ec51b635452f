"""bench/report.py: what it publishes, and that the records of the releases still open."""

import json
import re

import pytest
import torch
from bench_scripts import ROOT, figures, load
from harness import records
from harness.rows import Figure, Row

report = load("report")
RELEASED = sorted(ROOT.glob("tests/released/*/bench"))
PAGE = "Before\n<!-- bench:{0} -->\nold\n<!-- /bench:{0} -->\nAfter\n".format


def store(folder, date, cases, **head):
    """A record of IterNorm's speed-up on some cases."""
    record = records.start("layers", ["--seconds", date], torch.device("cpu"))
    vars(record).update(head, date=date)
    for case, speed_up in cases.items():
        measured = {"Both": Figure(1, "s", quartiles=(1, 1)), "Speed-up": Figure(speed_up, "×")}
        record.rows.append(Row("layers", {"Case": case, "Variant": "iternorm"}, measured))
        for part, share in {
            "whiten: apply": 0.3,
            "whiten: solve": 0.69,
            "aten::empty": 0.01,
            "all": 1,
        }.items():
            labels = {"Profile": f"iternorm, {case}", "Part": part}
            record.rows.append(Row("profile", labels, {"Share": Figure(share, "%")}))
    record.write(folder / f"{len(cases)}-{date}.json")


def test_the_newest_figures_of_each_case_are_shown_with_their_source_and_no_rehearsal(tmp_path):
    store(tmp_path, "2030", {"256x512": 20, "256x2048": 90})
    store(tmp_path, "2031", {"256x512": 5})
    store(tmp_path, "2032", {"256x512": 7}, rehearsal=True)
    page = report.fill(PAGE("targets"), report.published(tmp_path))
    assert "| ≥12× | 5.00× | missed |" in page and "| ≥80× | 90.0× | met |" in page
    assert "| ≥40× | not run |" in page
    assert re.findall(r"--seconds (\d+)", page) == ["2031", "2030"]
    assert page.startswith("Before\n") and page.endswith("\nAfter\n") and "\nold\n" not in page


def test_only_a_missed_target_has_its_profile_shown(tmp_path):
    store(tmp_path, "2030", {"256x512": 5, "256x2048": 90})
    page = report.fill(PAGE("profiles"), report.published(tmp_path))
    assert "| iternorm, 256x512 | solve 69%; apply 30% |" in page and "256x2048" not in page


def test_each_machine_has_its_own_figures(tmp_path):
    store(tmp_path, "2030", {"256x512": 20})
    store(tmp_path, "2031", {"256x512": 5}, hardware={"type": "cuda", "name": "Card <1>", "threads": 1})
    page = report.fill(PAGE("targets") + PAGE("layers"), report.published(tmp_path))
    assert "| ≥12× | 20.0× | met |" in page and "| ≥10× | 5.00× | missed |" in page
    assert "Card \\<1\\> (CUDA)" in page and "On a GPU: not run" not in page


def test_any_page_of_the_manual_is_filled_and_the_chart_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(PAGE("chart"))
    (tmp_path / "docs" / "any.md").write_text(PAGE("layers"))
    store(tmp_path / records.RESULTS, "2030", {"256x512": 20})
    report.main(["--root", str(tmp_path)])
    report.main(["--root", str(tmp_path), "--check"])
    assert "| 256x512 | 1.00 s |" in (tmp_path / "docs" / "any.md").read_text()
    assert (tmp_path / report.CHART).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("page", "argv", "message"),
    [
        (PAGE("layers"), ["--check"], "out of date: README"),
        (PAGE("layer"), [], "no record.*'layer'"),
        ("<!-- bench:layers -->\nText\n", [], "<!-- /bench"),
    ],
)
def test_the_report_changes_nothing_when_it_checks_or_a_marker_is_wrong(tmp_path, page, argv, message):
    (tmp_path / "README.md").write_text(page)
    with pytest.raises(SystemExit, match=message):
        report.main(["--root", str(tmp_path), *argv])
    assert (tmp_path / "README.md").read_text() == page


def test_the_published_figures_are_those_of_the_records():
    report.main(["--check"])


def numbers(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from numbers(item)
    elif isinstance(value, int | float):
        yield value
    elif isinstance(value, str):
        yield from map(int, re.findall(r"\d+", value))


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.parent.name)
def test_a_releases_records_lose_no_number(folder):
    for file in folder.glob("*.json"):
        kept = {round(number, 9) for number in numbers(vars(records.read(file)))} | {1}  # the format
        stored = set(numbers(json.loads(file.read_bytes())))
        # A network's overhead is now a ratio.
        assert not {n for n in stored if round(n, 9) not in kept and round(1 + n, 9) not in kept}, file.name


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.parent.name)
def test_a_releases_records_report_the_figures_that_it_published(folder, capsys):
    report.main(list(map(str, folder.glob("*.json"))))
    printed = capsys.readouterr().out
    published = (folder / "report.txt").read_text(encoding="utf-8")
    times = re.findall(r"[\d.]+ [mµ]?s ±[\d.]+%|[\d.]+ MB|[+-][\d.]+% \(.*?\)", published)
    layers = published[published.index("<!-- bench:layers") : published.index("<!-- /bench:layers")]
    ratios = re.findall(r"[\d.]+×", layers)
    assert len(times) > 50 and [text for text in times + ratios if text not in printed] == []


def test_the_last_releases_records_fill_the_readme_as_they_did():
    published = (RELEASED[-1] / "report.txt").read_text(encoding="utf-8")
    for name in ("chart", "networks"):
        assert (
            report.fill(PAGE(name), report.published(RELEASED[-1]))[len("Before\n") : -len("After\n")]
            in published
        )


def test_a_released_suite_opens_with_the_records_inside_it(tmp_path):
    inner = json.loads((RELEASED[-1] / "cpu-layers.json").read_bytes())
    stages = {
        "tests": {"status": "failed", "output": ["a line"]},
        "layers": {"status": "stopped", "result": inner},
    }
    head = {key: value for key, value in inner.items() if key not in ("cases", "ceilings")}
    (tmp_path / "suite.json").write_text(json.dumps(head | {"kind": "gpu_suite", "stages": stages}))
    record = records.read(tmp_path / "suite.json")
    assert figures(record, "suite")["tests",]["Status"].value == "failed"
    assert figures(record, "layers") == figures(records.read(RELEASED[-1] / "cpu-layers.json"), "layers")
    assert "a line" in str(record.rows)
