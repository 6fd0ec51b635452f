"""The record that every command writes: its rows, and by which command and on what they were measured."""

import json
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from experiment_kit import hardware
from experiment_kit.atomic import atomic_write

from . import ROOT, migration
from .rows import Figure, Row

FORMAT_VERSION = 2
RESULTS = Path("bench", "results")

_OUTPUT_OPTIONS = ("--json", "--chart", "--out", "--work")
_FOLDERS_OF_AN_ABSOLUTE_PATH = re.compile(r"(?<![\w.)…/])(/+[^\s/'\"]+)+/")


@dataclass
class Record:
    command: str
    date: str
    commit: str | None
    rehearsal: bool  # It only shows that a command works, so it is never published.
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    path: str = ""  # that whiten takes on the device
    rows: list[Row] = field(default_factory=list)

    @property
    def machine(self) -> str:
        name, kind, threads = (self.hardware[key] for key in ("name", "type", "threads"))
        details = f"CPU, {threads} thread{'s' * (threads != 1)}" if kind == "cpu" else kind.upper()
        return f"{name} ({details})"

    @property
    def provenance(self) -> str:
        commit = self.commit or "unknown"
        return f"{self.machine}, torch {self.versions['torch']}, commit {commit}, {self.date[:10]}"

    def write(self, file: Path) -> None:
        """One line for each row, and no local path."""
        head = {"format_version": FORMAT_VERSION, **vars(self)}
        lines = [_json(row._asdict()) for row in head.pop("rows")]
        text = _json(head).removesuffix("}") + ', "rows": [\n' + ",\n".join(lines) + "\n]}\n"
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as output:
            output.write(text.encode(errors="backslashreplace"))


def start(script: str, argv: Sequence[str], device: torch.device, *, rehearsal: bool = False) -> Record:
    machine = {
        "type": device.type,
        "name": hardware.device_name(device),
        "processor": hardware.processor(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if device.type == "cuda":
        machine["driver"] = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    for package in ("whiten", "triton", "numpy", "scikit-learn", "timm"):
        versions[package] = next((found.version for found in metadata.distributions(name=package)), None)
    command = shlex.join(["python", f"bench/{script}.py", *_portable_arguments(argv)])
    date = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return Record(command, date, _commit(), rehearsal, machine, versions)


def read(file: Path) -> Record:
    try:
        stored = json.loads(file.read_bytes())
        version = stored.pop("format_version")
        if version == 1:
            head, rows = migration.from_version_1(stored)
            return Record(**head, rows=rows)
        if version == FORMAT_VERSION:
            return Record(**stored | {"rows": [_row(**row) for row in stored["rows"]]})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read {file} as a record: {type(error).__name__}: {error}") from error
    raise ValueError(f"{file} has format version {version}; this code reads up to {FORMAT_VERSION}")


def read_folder(folder: Path) -> list[Record]:
    """Oldest first."""
    return sorted(map(read, sorted(folder.glob("*.json"))), key=lambda record: record.date)


def folder_name(folder: Path) -> str:
    """Enough of a data set's path to recognise it by."""
    folder = folder.resolve()
    return f"{folder.parent.name}/{folder.name}" if folder.name in ("train", "val", "test") else folder.name


def _row(topic: str, labels: dict[str, str], figures: dict[str, dict[str, Any]]) -> Row:
    def figure(value: float | str, unit: str = "", **ranges: list[float]) -> Figure:
        return Figure(value, unit, **{name: (low, high) for name, (low, high) in ranges.items()})

    return Row(topic, labels, {title: figure(**stored) for title, stored in figures.items()})


def _portable_arguments(argv: Sequence[str]) -> list[str]:
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return [
        folder_name(Path(word)) if before == "--data" else word
        for before, word in zip(["", *words], words, strict=False)
        if word not in _OUTPUT_OPTIONS and before not in _OUTPUT_OPTIONS
    ]


def _json(value: Any) -> str:
    return json.dumps(_tidy(value), ensure_ascii=False)


def _tidy(value: Any) -> Any:
    if isinstance(value, Figure):
        value = {key: item for key, item in value._asdict().items() if item or key == "value"}
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tidy(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, str):
        return _FOLDERS_OF_AN_ABSOLUTE_PATH.sub("…/", value.replace(f"{ROOT}/", ""))
    return value


def _commit() -> str | None:
    if not (ROOT / ".git").exists():
        return None
    git = ("git", "--no-optional-locks", "-C", str(ROOT))
    commit = _first_line(*git, "rev-parse", "--short", "HEAD")
    changes = _first_line(*git, "status", "--porcelain", "--", "whiten", "csrc", "bench", f":!{RESULTS}")
    return f"{commit}-dirty" if commit and changes else commit


def _first_line(*command: str) -> str | None:
    """What a program prints first, if it is installed and succeeds: these details are optional."""
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else done.stdout.partition("\n")[0] or None
