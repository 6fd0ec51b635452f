"""Run a command so that its crash or hang costs nothing but its own result."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from .records import Record
from .rows import Figure, Row

PATIENCE = 4  # A stage that takes this many times its estimate has hung.
GRACE = 15  # seconds in which a stage may save its work

_TAIL_LINES = 20
# The lines that tell of a failure, as these write them, in order: plugin/failures_at_once.py, `whiten check`,
# compute-sanitizer, Python, and the compilers and benchmarks.
_FAILURE = re.compile(
    r"^\| |FAILED|MISMATCH|^={9} (?!COMPUTE-SANITIZER|.*SUMMARY: 0 )|^[\w.]*Error\b|\berror:"
)


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    estimate: float  # seconds on an H100 with 16 cores, with cold caches
    skip: str | None = None  # why it cannot run here
    environment: Mapping[str, str] = field(default_factory=dict)
    timed: bool = False  # whether it measures, and so needs kernels that are right
    prepare: Callable[[], object] = lambda: None
    collect: Callable[[Record], object] = lambda record: None  # adds what it measured to the suite's record

    def outcome(self, status: str, reason: str = "", seconds: float | None = None) -> Row:
        time = Figure("") if seconds is None else Figure(seconds, "s")
        figures = {"Status": Figure(status), "Time": time, "Reason": Figure(reason)}
        return Row("suite", {"Stage": self.name}, figures)


def run(stage: Stage, logs: Path, deadline: float, stop: threading.Event) -> Row:
    """Run a stage in the folder of `logs`, until it ends or hangs, the `deadline` comes or `stop` is set.

    Each failure is printed when the stage reports it. If it does not pass, the end of its log follows.
    """
    log, start = logs / f"{stage.name}.log", time.monotonic()
    try:
        stage.prepare()
        with log.open("wb") as output:
            process = subprocess.Popen(
                stage.command,
                cwd=logs,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **stage.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
    except OSError as error:
        return stage.outcome("failed", str(error))
    limit = start + PATIENCE * stage.estimate
    with log.open("rb") as unread:
        try:
            while (code := process.poll()) is None and time.monotonic() < min(limit, deadline):
                if stop.wait(0.05):
                    break
                _show_failures(stage, unread)
        finally:
            _end(process)
        _show_failures(stage, unread)

    seconds = time.monotonic() - start
    if code == 0:
        return stage.outcome("passed", "", seconds)
    if code is None and (stop.is_set() or deadline < limit):
        return stage.outcome("unfinished", "interrupted" if stop.is_set() else "no time was left", seconds)
    tail = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_TAIL_LINES:]
    _show(stage, [line for line in tail if not _FAILURE.search(line)])
    reason = "it hung" if code is None else f"exit status {code}" if code > 0 else f"signal {-code}"
    return stage.outcome("failed", reason, seconds)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # at which a training run saves its checkpoint
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE)
    # The whole group goes: a compiler's or pytest's workers would keep the GPU from the next stage.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process stuck in the GPU's driver may outlive even that, and must not hold up the rest.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)


def _show_failures(stage: Stage, unread: BinaryIO) -> None:
    whole_lines, _, unfinished = unread.read().rpartition(b"\n")
    unread.seek(-len(unfinished), os.SEEK_CUR)
    _show(stage, filter(_FAILURE.search, whole_lines.decode(errors="replace").splitlines()))


def _show(stage: Stage, lines: Iterable[str]) -> None:
    if text := "".join(f"[{stage.name}] {line}\n" for line in lines):
        print(text, end="", flush=True)  # In one piece, since other stages print too.
