"""One invocation of train.py, from start to exit: its machine, its clocks, and the requests to stop it."""

import importlib.metadata
import os
import platform
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from typing import Any

import torch

import whiten

from .hardware import device_name
from .records import CLOCKS
from .settings import Options

_PACKAGES = ("torch", "torchvision", "timm", "lightly", "lightning", "numpy", "pillow")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Invocation:
    def __init__(self, options: Options, device: torch.device) -> None:
        self.options, self.device = options, device
        self.started = time.perf_counter()
        self.interrupted = False
        self.seconds = dict.fromkeys(CLOCKS, 0.0)
        self.description = {
            "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "hardware": device_name(device) + ("" if device.type == "cuda" else f" ({device.type.upper()})"),
            "threads": torch.get_num_threads(),
            "cores": os.cpu_count(),
            "compile": options.compile,
            "graph": options.graph,
            "versions": {
                "python": platform.python_version(),
                "whiten": whiten.__version__,
                **{name: importlib.metadata.version(name) for name in _PACKAGES},
            },
        }

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def should_stop(self) -> bool:
        limit = self.options.time_limit
        return self.interrupted or (limit is not None and self.elapsed >= 60 * limit)

    def describe(self) -> dict[str, Any]:
        self.seconds["total"] = self.elapsed
        return self.description | {"seconds": {name: round(value, 3) for name, value in self.seconds.items()}}

    @contextmanager
    def timing(self, clock: str) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        self.seconds[clock] += time.perf_counter() - wall
        if clock == "training":
            self.seconds["training_cpu"] += time.process_time() - cpu

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Let Ctrl-C or a scheduler's SIGTERM end the run between two steps. A second Ctrl-C ends it now."""

        def request_stop(number: int, frame: object) -> None:
            if self.interrupted and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.interrupted = True

        previous = {number: signal.signal(number, request_stop) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
