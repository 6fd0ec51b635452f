"""Options that the commands have in common, and what they print and save while they run."""

import argparse
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from . import records, tables, targets
from .rows import Row


def plain_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )


def parser(description: str | None) -> argparse.ArgumentParser:
    result = plain_parser(description)
    add_common_options(result)
    return result


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=device, default="best", help="cpu, cuda, cuda:N or mps (default: the best at hand)")
    add("--quick", action="store_true", help="tiny sizes and the fewest rounds, to see that it works")
    add("--json", type=output_file, metavar="FILE", help="save the figures with hardware and versions")


def device(name: str) -> torch.device:
    """The named device, made current so that streams and graphs go to it."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    full_name = {"best": present[0], "cuda": "cuda:0"}.get(name, name)
    if full_name not in present:
        raise argparse.ArgumentTypeError(f"no device {name!r} here; there is {', '.join(present)}")
    result = torch.device(full_name)
    if result.type == "cuda":
        torch.cuda.set_device(result)
    return result


def seconds(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, got {text}")
    return value


def seconds_to_measure(args: argparse.Namespace, on_a_cpu: float, elsewhere: float) -> float:
    """`--seconds`, or else the device's default. `--quick` leaves only the fewest rounds."""
    if args.seconds is not None:
        return args.seconds
    return 0 if args.quick else on_a_cpu if args.device.type == "cpu" else elsewhere


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def output_file(text: str) -> Path:
    """A path that is refused now if it cannot be written, not after minutes of measuring."""
    path = Path(text)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path


class Run:
    """A command's record while it is measured. Rows are printed and saved as they come."""

    LOG_INTERVAL = 5.0

    def __init__(self, script: str, argv: Sequence[str], args: argparse.Namespace, path: str) -> None:
        self.record = records.start(script, argv, args.device, rehearsal=args.quick)
        self.record.path, self._file = path, args.json
        self._start, self._last_logged = time.monotonic(), -math.inf
        print(self.record.provenance, f"whiten: {path}", sep="\n", flush=True)

    def progress(self, *parts: str) -> None:
        """One line on stderr: rewritten in place on a terminal, repeated every few seconds in a log."""
        now = time.monotonic()
        line = f"[{now - self._start:4.0f} s] {': '.join(parts)}"
        if sys.stderr.isatty():
            self._rewrite(line[: shutil.get_terminal_size().columns - 1])
        elif now - self._last_logged >= self.LOG_INTERVAL:
            self._last_logged = now
            print(line, file=sys.stderr, flush=True)

    def add(self, rows: Iterable[Row]) -> None:
        rows = list(rows)
        self.record.rows += rows
        if self._file:
            self.record.write(self._file)
        self._rewrite("")
        tables.show(rows)

    def conclude(self) -> None:
        """Prints the verdict on each target that was measured."""
        verdicts = targets.verdicts(self.record.hardware["type"], self.record.rows)
        tables.show([row for row in verdicts if "Verdict" in row.figures])
        print("", tables.LEGEND, *([f"Wrote {self._file}"] if self._file else []), sep="\n")

    @staticmethod
    def _rewrite(line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
