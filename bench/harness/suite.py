"""The stages of the GPU suite, the most valuable first. This must not import whiten, which it builds."""

import argparse
import hashlib
import json
import os
import random
import shlex
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from . import ROOT, cases, records
from .records import Record
from .rows import Figure, Row
from .stages import Stage

_SOURCE = ("buildtools", "csrc", "whiten")
_GENERATED = ("*.so", "*.pyc")


def source_digest() -> str:
    """What a stage's outcome holds for. Unlike a commit, it survives a copy and a change to the docs."""
    digest = hashlib.sha256()
    for file in sorted(file for folder in _SOURCE for file in (ROOT / folder).rglob("*.*")):
        if file.is_file() and not any(map(file.match, _GENERATED)):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:8]


class Suite:
    def __init__(self, args: argparse.Namespace, work: Path, has_gpu: bool) -> None:
        self._args, self._work, self._quick = args, work, args.quick or not has_gpu
        self._no_gpu = None if has_gpu else "no CUDA device"
        self.site, self.logs = work / "site", work / "logs"

    def phases(self) -> list[list[Stage]]:
        """The stages of one phase run at the same time. Whatever is timed has a phase to itself."""
        args, check = self._args, [sys.executable, "-m", "whiten", "check"]
        # Without torch.compile the headline waits for no compiler but Triton.
        eager = ["batchnorm", "iternorm", "iternorm:graph", "published-iternorm", "published-iternorm:graph"]
        compiled = [*cases.GPU_FEATURES, cases.GPU_ACTIVATIONS[0], cases.GPU_ACTIVATIONS[-1]]
        others = [name for name in cases.GPU if name not in compiled]
        networks = [] if find_spec("timm") else ["--model", "resnet18"]
        parts = [ROOT / "tests" / name for name in ("layers", "backends")]
        runs = [
            self._training(f"{method}-{layer}-{seed}", method, layer, seed)
            for seed in range(args.seeds)
            for method in args.methods
            for layer in ("none", "iternorm", *["iternorm-published"] * ((method, seed) == ("byol", 0)))
        ]
        first = [
            Stage("check", check, 130),
            self._layers("headline", 50, cases.HEADLINE["cuda"], "--variants", *eager),
            self._training("epoch", "byol", "iternorm", 0),
        ]
        correctness = [
            *(pytest_stage(f"tests-{part.name}", [part], self._no_gpu) for part in parts),
            pytest_stage("tests-rest", [ROOT / "tests", *(f"--ignore={p}" for p in parts)], self._no_gpu),
            *(self._sanitizer(tool, check) for tool in ("memcheck", "racecheck")),
        ]
        rest = [
            self._bench("overhead", 45, "overhead"),
            self._layers("features", 140, compiled[:3], "--profile"),
            self._layers("activations", 150, compiled[3:], "--profile"),
            *runs[:3],
            self._bench("networks", 80, "networks", *networks),
            self._layers("other-cases", 120, others, "--profile", "--no-compile"),
            self._layers("functions", 70, cases.FUNCTIONS),
            self._bench("tiles", 300, "tiles", skip=self._no_gpu),
            *runs[3:],
        ]
        return [*([stage] for stage in first), correctness, *([stage] for stage in rest)]

    def build(self) -> Stage:
        """For the cards at hand only. pip leaves its objects in the source, so it gets a copy."""
        source = self._work / "source"

        def copy() -> None:
            for folder in _SOURCE:
                ignore = shutil.ignore_patterns(*_GENERATED)
                shutil.copytree(ROOT / folder, source / folder, ignore=ignore, dirs_exist_ok=True)
            for file in ("pyproject.toml", "setup.py", "README.md"):
                shutil.copy(ROOT / file, source)

        cards = () if self._no_gpu else range(torch.cuda.device_count())
        found = sorted({"{}.{}".format(*torch.cuda.get_device_capability(card)) for card in cards})
        command = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps"]
        command += ["--no-cache-dir", "--target", str(self.site), str(source)]
        environment = {"TORCH_CUDA_ARCH_LIST": ";".join(found) or "9.0"}
        return Stage("build", command, 60, environment=environment, prepare=copy)

    def _bench(
        self, name: str, estimate: float, script: str, *options: str, skip: str | None = None
    ) -> Stage:
        file = self.logs / f"{name}.json"

        def collect(record: Record) -> None:
            if file.exists():  # also if the stage was cut short
                found = records.read(file)
                replaced = {row.key[:2] for row in found.rows}
                record.rows = [row for row in record.rows if row.key[:2] not in replaced] + found.rows
                record.path, record.versions = found.path, found.versions

        command = [sys.executable, str(ROOT / "bench" / f"{script}.py"), *options, "--json", str(file)]
        command += ["--quick"] * self._quick
        forget = partial(file.unlink, missing_ok=True)
        return Stage(name, command, estimate, skip, self._kernels_only, True, forget, collect)

    def _layers(self, name: str, estimate: float, names: Sequence[str], *options: str) -> Stage:
        options = tuple(word for word in options if not (self._no_gpu and word.endswith(":graph")))
        chosen = cases.QUICK[:1] if self._quick else names
        return self._bench(name, estimate, "layers", "--cases", *chosen, "--chart", f"{name}.png", *options)

    @property
    def _kernels_only(self) -> dict[str, str]:
        """A kernel that whiten turns down must not be timed as the portable path that replaces it."""
        return {} if self._no_gpu else {"WHITEN_BACKEND": "kernels"}

    def _sanitizer(self, tool: str, check: list[str]) -> Stage:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        program = shutil.which("compute-sanitizer", path=f"{os.getenv('PATH')}{os.pathsep}{toolkit}")
        # Triton expects older drivers to refuse one function attribute, which is no error of ours.
        options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        skip = self._no_gpu or (None if program else "compute-sanitizer was not found")
        # In torch's cache, a read past the end of a tensor lands in memory that is still allocated.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Stage(tool, [program or "", *options, *check], 240, skip, uncached)

    def _training(self, name: str, method: str, layer: str, seed: int) -> Stage:
        """A run of examples/ssl. `epoch` is one eager epoch, on random images if there are no others."""
        is_epoch, noise = name == "epoch", self._work / "noise"
        options = ["--data", str(self._args.data or noise), "--method", method, "--whiten", layer]
        options += ["--seed", str(seed), "--eval-every", "0", "--no-progress"]
        if self._quick:
            options += [
                "--quick",
                "--steps",
                "2",
                "--batch-size",
                "8",
                "--limit",
                "16",
                "--probe-epochs",
                "1",
            ]
        else:
            options += ["--epochs", "1", "--probe-epochs", "1"] if is_epoch else shlex.split(self._args.train)
        folder = self._work / "runs" / f"{name}-{hashlib.sha256(str(options).encode()).hexdigest()[:6]}"
        skip = None if is_epoch or self._args.data else "it needs --data"
        if missing := [package for package in ("timm", "lightly", "lightning") if not find_spec(package)]:
            skip = f"not installed: {', '.join(missing)}"

        def prepare() -> None:
            if not self._args.data:
                write_noise(noise, 20 if self._quick else 50_000)

        def collect(record: Record) -> None:
            if (file := folder / "record.json").exists():
                (self.logs / name).mkdir(exist_ok=True)
                shutil.copy(file, self.logs / name)  # for examples/ssl/report.py
                record.rows.append(training_row(name, json.loads(file.read_bytes())))

        command = [
            sys.executable,
            str(ROOT / "examples" / "ssl" / "train.py"),
            *options,
            "--out",
            str(folder),
        ]
        return Stage(name, command, 60 if is_epoch else 300, skip, self._kernels_only, True, prepare, collect)


def pytest_stage(name: str, where: Sequence[Path | str], skip: str | None = None, workers: int = 4) -> Stage:
    command = [sys.executable, "-m", "pytest", *map(str, where), "-m", "gpu", "-q", "--tb=short"]
    command += ["--no-summary", "-p", "failures_at_once", "-p", "no:cacheprovider"]
    command += ["-o", "faulthandler_timeout=120"]  # Names a test that hangs.
    command += ["-n", str(workers)] if workers and find_spec("xdist") else []
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": import_path(ROOT / "bench" / "harness" / "plugin")}
    return Stage(name, command, 240, skip, environment)


def import_path(first: Path) -> str:
    """PYTHONPATH, for a stage that starts in another folder."""
    inherited = [Path(entry).resolve() for entry in os.getenv("PYTHONPATH", "").split(os.pathsep) if entry]
    return os.pathsep.join(map(str, [first, *inherited]))


def write_noise(folder: Path, count: int) -> None:
    """Random images of CIFAR-10's size, in ten classes, with a fifth as many again for testing."""
    chance = random.Random(0)
    for split, images in (("train", count), ("test", max(count // 5, 10))):
        for index in range(images):
            file = folder / split / str(index % 10) / f"{index}.ppm"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"P6 32 32 255\n" + chance.randbytes(3 * 32 * 32))


def training_row(name: str, run: dict) -> Row:
    figures = {"Data": Figure(run["data"]["name"]), "Steps": Figure(f"{run['step']} of {run['total_steps']}")}
    for title, clock in (("Training", "training"), ("Whole run", "total")):
        figures[title] = Figure(sum(sitting["seconds"][clock] for sitting in run["sittings"]), "s")
    for title, key in (("Linear, %", "linear_top1"), ("k-NN, %", "knn_top1")):
        if (accuracy := (run["final"] or {}).get("running", {}).get(key)) is not None:
            figures[title] = Figure(accuracy, ".2f")
    return Row("training", {"Run": name}, figures)
