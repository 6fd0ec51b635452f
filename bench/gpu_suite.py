"""Build, test, sanitise, benchmark and profile whiten on a GPU, in under 8 minutes and with no network.

Each stage has its own process group and time limit, and the result file is rewritten after each, so a crash
or a hang loses nothing else. Without a GPU this is a rehearsal: the stages that need one are recorded as
skipped, and the benchmarks run at tiny sizes.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch
from harness import cli, records, stages, tables, targets
from harness.records import ROOT, Record
from harness.stages import Stage

# The stages' limits add up to more than this: what one leaves unused goes to those after it.
SECONDS = 465


def plan(site: Path, *, has_gpu: bool, quick: bool) -> list[list[Stage]]:
    """The stages in order. Those in one list run at the same time; whatever is timed runs alone."""
    python = sys.executable
    no_gpu = None if has_gpu else "no CUDA device"
    size = ["--quick"] if quick else []
    check = [python, "-m", "whiten", "check"]

    def script(name: str, limit: float, *arguments: str, skip: str | None = None) -> Stage:
        command = [python, str(ROOT / "bench" / f"{name}.py"), *arguments]
        return Stage(name, command, limit, writes_json=True, skip=skip)

    def sanitiser(tool: str) -> Stage:
        program = find_compute_sanitizer()
        return Stage(
            tool,
            [program or "", "--tool", tool, "--error-exitcode", "1", *check],
            limit=130,
            skip=no_gpu or (None if program else "compute-sanitizer was not found"),
            # In torch's cache, a read past the end of a tensor lands in memory that is still allocated.
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )

    install = [python, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps"]
    workers = ["-n", "10"] if importlib.util.find_spec("xdist") else []
    pytest = [python, "-m", "pytest", str(ROOT / "tests"), "-m", "gpu", "-q", "--tb=short", *workers]
    precompile = [python, str(ROOT / "bench" / "precompile.py"), "--jobs", "6"]
    return [
        [Stage("build", [*install, "--target", str(site), str(ROOT)], limit=180)],
        [
            Stage("check", check, limit=130),
            Stage("tests", pytest, limit=130, skip=no_gpu, environment={"OMP_NUM_THREADS": "1"}),
            sanitiser("memcheck"),
            sanitiser("racecheck"),
            Stage("precompile", precompile, limit=130, skip=no_gpu or ("a rehearsal" if quick else None)),
            script("budget", 130, "--jobs", "2", *(["--cases", "256x512"] if quick else [])),
        ],
        [script("overhead", 60, *size)],
        [script("kernels", 45, skip=no_gpu)],
        [script("launching", 30, skip=no_gpu)],
        [script("host_time", 30, *(["--seconds", "2"] if quick else []))],
        [script("layers", 300, *size, "--chart", "layers.png")],
    ]


def find_compute_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit / "bin")


def run(
    phases: Sequence[Sequence[Stage]],
    record: Record,
    path: Path,
    logs: Path,
    seconds: float,
    stop: threading.Event,
) -> None:
    """Fill in the record's stages, and write it to `path` after each."""
    deadline = time.monotonic() + seconds
    outcomes = record["stages"] = {stage.name: {"status": "not run"} for phase in phases for stage in phase}
    records.write(record, path)

    def attempt(stage: Stage) -> Record:
        time_left = deadline - time.monotonic()
        if stage.skip:
            return {"status": "skipped", "reason": stage.skip}
        if stage.name != "build" and "build" in outcomes and outcomes["build"]["status"] != "passed":
            return {"status": "not run", "reason": "the build did not pass"}
        if stop.is_set() or time_left <= 0:
            return {"status": "not run", "reason": "interrupted" if stop.is_set() else "no time was left"}
        return stages.run(stage, logs, min(stage.limit * max(1, seconds / SECONDS), time_left), stop)

    with ThreadPoolExecutor(len(outcomes)) as pool:
        for phase in phases:
            names = {pool.submit(attempt, stage): stage.name for stage in phase}
            for finished in as_completed(names):
                outcomes[names[finished]] = finished.result()
                records.write(record, path)
                print(f"{names[finished]}: {finished.result()['status']}", flush=True)


def default_path(record: Record) -> Path:
    if record["rehearsal"]:
        return ROOT / "runs" / "gpu-suite-rehearsal.json"
    name = re.sub(r"\W+", "-", f"{record['hardware']['name']} {record['date'][:16]}").lower()
    return ROOT / "bench" / "results" / f"{name}.json"


def parser() -> argparse.ArgumentParser:
    names = [stage.name for phase in plan(Path(), has_gpu=False, quick=False) for stage in phase]
    result = cli.plain_parser(__doc__)
    add = result.add_argument
    add("--json", type=cli.output_file, metavar="FILE", help="default: bench/results/CARD-DATE.json")
    add(
        "--logs",
        type=Path,
        default=ROOT / "runs" / "gpu-suite",
        metavar="DIR",
        help="default: runs/gpu-suite",
    )
    add(
        "--stages",
        nargs="+",
        choices=names,
        default=names,
        metavar="NAME",
        help=f"of: {' '.join(names)}. Without build, the whiten that is installed is used",
    )
    add("--seconds", type=cli.seconds, default=SECONDS, help="for all stages; more extends each one's limit")
    add("--quick", action="store_true", help="rehearse, with tiny benchmarks, although there is a GPU")
    add("--commit", help="the commit to record, for a copy of the source that has no .git")
    return result


def main(argv: Sequence[str]) -> None:
    args = parser().parse_args(argv)
    has_gpu = torch.cuda.is_available()
    quick = args.quick or not has_gpu
    record = records.start("gpu_suite", argv, torch.device("cuda:0" if has_gpu else "cpu"), rehearsal=quick)
    record["commit"] = args.commit or record["commit"]
    path, logs = args.json or default_path(record), args.logs.resolve()
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: --logs: {error}")
    print(tables.provenance(record), f"Logs: {logs}", sep="\n", flush=True)

    # The stages are outside our process group, so a signal reaches them only through us.
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    with tempfile.TemporaryDirectory() as site:
        # Stages start in the folder of logs, so they import the build and not the checkout's bare source.
        inherited = [
            str(Path(entry).resolve()) for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        os.environ["PYTHONPATH"] = os.pathsep.join([site, *inherited])
        phases = plan(Path(site), has_gpu=has_gpu, quick=quick)
        chosen = [[stage for stage in phase if stage.name in args.stages] for phase in phases]
        run(chosen, record, path, logs, args.seconds, stop)

    if not quick:
        results = {inner["kind"]: inner for inner in records.inside(record)}
        steps = [results["overhead"]] if "overhead" in results else []
        print("", tables.verdicts(targets.of("cuda"), results.get("layers")).text(), sep="\n")
        print("", tables.step_verdicts(steps).text(), sep="\n")
    print("", tables.stages(record).text(), "", f"Wrote {path}", sep="\n")
    if any(stage["status"] not in ("passed", "skipped") for stage in record["stages"].values()):
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
