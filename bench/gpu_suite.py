"""Build, check, time, test, sanitise and train whiten on a GPU, the most valuable first, with no network.

A stage is left out if a record in bench/results or --out says that it has passed on this kind of card with
this source, so the same command goes on where the last one stopped. Without a GPU this is a rehearsal: the
stages that need one are skipped, and the others run at tiny sizes.
"""

import argparse
import fnmatch
import math
import os
import re
import signal
import sys
import tarfile
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch
from harness import ROOT, cli, records, stages, suite, tables, targets
from harness.records import Record
from harness.rows import Figure, about
from harness.stages import Stage

from experiment_kit.atomic import atomic_write

Phases = Sequence[Sequence[Stage]]


def statuses(record: Record) -> dict[str, float | str]:
    return {row.case: row.figures["Status"].value for row in about("suite", record.rows)}


def passed_before(earlier: Sequence[Record], record: Record, source: str) -> set[str]:
    """The stages whose latest outcome, on this machine and this source, is a pass."""
    latest = {
        row.case: row.figures["Status"].value
        for other in sorted(earlier, key=lambda other: other.date)
        if (other.machine, other.rehearsal) == (record.machine, record.rehearsal)
        for row in about("suite", other.rows)
        if row.figures.get("Source") == Figure(source)
    }
    return {name for name, status in latest.items() if status == "passed"}


def select(phases: Phases, patterns: Sequence[str] | None, done: Collection[str]) -> list[list[Stage]]:
    """The stages that are named, or else those that are not done."""
    names = [stage.name for phase in phases for stage in phase]
    wanted = set() if patterns else set(names) - set(done)
    for pattern in patterns or ():
        if not (matches := fnmatch.filter(names, pattern)):
            raise ValueError(f"--stages: {pattern!r} matches none of: {' '.join(names)}")
        wanted.update(matches)
    return [kept for phase in phases if (kept := [stage for stage in phase if stage.name in wanted])]


def run(
    phases: Phases,
    record: Record,
    save: Callable[[], None],
    logs: Path,
    seconds: float,
    stop: threading.Event,
) -> None:
    """Add each stage's outcome and figures to the record, and save it after each.

    A phase that is unlikely to fit is left for the next call, unless this call has done nothing else.
    """
    deadline = time.monotonic() + seconds
    for phase in phases:
        so_far = statuses(record)
        broken = {name for name in ("build", "check") if so_far.get(name, "passed") != "passed"}
        has_worked = any(name != "build" and status != "skipped" for name, status in so_far.items())
        needed = max(0 if stage.skip else stage.estimate for stage in phase) if has_worked else 0
        if stop.is_set() or "build" in broken:
            return
        if time.monotonic() + needed >= deadline or (broken and phase[0].timed):
            continue
        record.rows += [stage.outcome("skipped", stage.skip) for stage in phase if stage.skip]
        with ThreadPoolExecutor(len(phase)) as pool:
            running = {pool.submit(stages.run, s, logs, deadline, stop): s for s in phase if not s.skip}
            for finished in as_completed(running):
                running[finished].collect(record)
                record.rows.append(outcome := finished.result())
                save()
                print(f"{outcome.case}: {outcome.figures['Status'].value}", flush=True)


def pack(logs: Path, names: Collection[str], archive: Path) -> None:
    """The logs, charts and training records of these stages."""
    with atomic_write(archive) as file, tarfile.open(fileobj=file, mode="w:gz") as packed:
        for path in sorted(logs.iterdir()):
            if path.stem in names and path.suffix != ".json":
                packed.add(path, f"{archive.name.removesuffix('.tar.gz')}/{path.name}")


def parser() -> argparse.ArgumentParser:
    result = cli.plain_parser(__doc__)
    add = result.add_argument
    add(
        "--seconds",
        type=cli.seconds,
        default=math.inf,
        help="stop after this long (default: when all is done)",
    )
    add("--stages", nargs="+", metavar="NAME", help="run these, even if they have passed; wildcards work")
    add("--list", action="store_true", help="print the stages that are left, with their estimates")
    add("--data", type=lambda text: Path(text).resolve(), metavar="DIR", help="CIFAR-10, as an image folder")
    add(
        "--methods",
        nargs="+",
        default=["byol"],
        metavar="NAME",
        help="to train for 200 epochs (default: byol)",
    )
    add("--seeds", type=cli.at_least(1), default=1, help="of each of those (default: 1)")
    add("--train", default="--precision bfloat16 --graph", metavar="OPTIONS", help="default: %(default)s")
    add("--out", type=Path, metavar="DIR", help="for the record and its logs, in place of bench/results")
    add(
        "--work", type=Path, default=ROOT / "runs" / "gpu-suite", metavar="DIR", help="for the build and logs"
    )
    add("--no-build", action="store_true", help="use the whiten that is installed")
    add("--quick", action="store_true", help="rehearse, at tiny sizes, although there is a GPU")
    add("--commit", help="the commit to record, for a copy of the source that has no .git")
    return result


def main(argv: Sequence[str]) -> None:
    args, has_gpu, source = parser().parse_args(argv), torch.cuda.is_available(), suite.source_digest()
    device = torch.device("cuda:0" if has_gpu else "cpu")
    record = records.start("gpu_suite", argv, device, rehearsal=args.quick or not has_gpu)
    record.commit = args.commit or record.commit
    card = "rehearsal" if record.rehearsal else record.hardware["name"]
    name = re.sub(r"[^a-z0-9]+", "-", f"{card} {record.date[:19]}".lower())
    out = args.out or (args.work if record.rehearsal else ROOT / records.RESULTS)
    plan = suite.Suite(args, args.work.resolve() / source, has_gpu)
    if not args.no_build:
        # Stages start in the folder of logs, so they import the build and not the checkout's bare source.
        os.environ["PYTHONPATH"] = suite.import_path(plan.site)
    try:
        if args.data and not args.data.is_dir():
            raise ValueError(f"--data: {args.data} is not a folder")
        earlier = [*records.read_folder(ROOT / records.RESULTS), *records.read_folder(out)]
        phases = select(plan.phases(), args.stages, passed_before(earlier, record, source))
        left = [stage for phase in phases for stage in phase]
        if args.list:
            return tables.show([stage.outcome("left", stage.skip or "", stage.estimate) for stage in left])
        for folder in (plan.logs, out):
            folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if not (args.no_build or (plan.site / "whiten").is_dir() or all(stage.skip for stage in left)):
        phases.insert(0, [plan.build()])

    def save() -> None:
        for row in about("suite", record.rows):
            row.figures["Source"] = Figure(source)
        record.write(out / f"{name}.json")
        if args.out:
            pack(plan.logs, statuses(record), out / f"{name}-logs.tar.gz")

    # The stages are outside our process group, so a signal reaches them only through us.
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    print(record.provenance, f"Logs: {plan.logs}", sep="\n", flush=True)
    run(phases, record, save, plan.logs, args.seconds, stop)
    save()

    verdicts = [row for row in targets.verdicts(device.type, record.rows) if "Verdict" in row.figures]
    tables.show([*about("training", record.rows), *verdicts, *about("suite", record.rows)])
    print(f"\nWrote {out / name}.json; bench/report.py prints all of it")
    outcomes = statuses(record)
    if unfinished := [s.name for s in left if outcomes.get(s.name, "unfinished") == "unfinished"]:
        print(f"Left for the next call: {' '.join(unfinished)}")
    if "failed" in outcomes.values():
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
