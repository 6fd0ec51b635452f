"""record.json: a run's settings, versions, timings and results. docs/experiments.md lists the fields."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from .atomic import atomic_write
from .errors import UserError
from .settings import RunSettings

FORMAT_VERSION = 1
FILE_NAME = "record.json"
CLOCKS = ("training", "training_cpu", "evaluation", "total")

Record = dict[str, Any]

# What the readers of a record rely on: a type, a dict of such shapes, or a list of one for every item.
_NUMBER = int | float
_INVOCATION = {"hardware": str, "threads": int, "compile": bool, "graph": bool}
_SHAPE = {
    "status": str,
    "settings": dict,
    "data": {"name": str, "image_size": int, "classes": int, "train": int, "test": int},
    "step": int,
    "total_steps": int,
    "sittings": [_INVOCATION | {"seconds": dict.fromkeys(CLOCKS, _NUMBER)}],
    "losses": [_NUMBER | None],
    "curve": [{"step": int, "epoch": _NUMBER, "loss": _NUMBER | None, "running": dict}],
    "final": dict | None,
}
_OPTIONAL = {"chance": _NUMBER, "features": int, "curve_seconds": dict}


class OtherExperiment(UserError):
    """A sound record, of another of the examples."""


@dataclass(frozen=True)
class RecordFormat:
    """The records of one experiment."""

    settings: type[RunSettings]

    def new(self, settings: RunSettings, data: Mapping[str, Any], total_steps: int) -> Record:
        return {
            "format": self.settings.RECORD_FORMAT,
            "format_version": FORMAT_VERSION,
            "status": "unfinished",
            "settings": asdict(settings),
            "data": dict(data),
            "step": 0,
            "total_steps": total_steps,
            "sittings": [],
            "final": None,
            "curve": [],
            "losses": [],
        }

    def read(self, path: Path) -> Record:
        try:
            record = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        return self.checked(record, path)

    def progress(self, folder: Path) -> Record | None:
        """The record in `folder`, unless there is no work there to keep."""
        if not (folder / FILE_NAME).exists():
            return None
        record = self.read(folder / FILE_NAME)
        return record if record["step"] else None

    def checked(self, record: Any, path: Path) -> Record:
        name = record.get("format") if isinstance(record, dict) else None
        if name != self.settings.RECORD_FORMAT:
            if re.fullmatch(r"whiten-[a-z-]+-record", str(name)):
                raise OtherExperiment(f"{path} is a {name}, from another example")
            raise UserError(f"{path} is not a record written by train.py")
        if (version := record.get("format_version")) != FORMAT_VERSION:
            raise UserError(f"{path} has format version {version!r}; this code reads {FORMAT_VERSION}")
        _require_shape(record, _SHAPE | {name: _OPTIONAL[name] for name in _OPTIONAL.keys() & record}, path)
        if record["status"] not in ("unfinished", "finished", "diverged"):
            raise UserError(f"{path} has the unknown status {record['status']!r}")
        if record["status"] == "finished":
            _require_shape(record, {"final": {"running": dict}}, path)
            for statistics, results in record["final"].items():
                _require_shape(results, dict, path, f"final.{statistics}")
                _require_shape(results, dict.fromkeys(results, _NUMBER | None), path, f"final.{statistics}")
        self.settings_from(record["settings"], path)
        return record

    def settings_from(self, stored: Any, path: Path) -> Any:
        """Settings that were added since the file was written take their defaults."""
        _require_shape(stored, dict, path, "settings")
        types: dict[str, Any] = {field.name: field.type for field in fields(self.settings)}
        if unknown := stored.keys() - types.keys():
            raise UserError(f"{path} has settings that this code does not know: {', '.join(sorted(unknown))}")
        shape = {name: types[name] | int if isinstance(0.0, types[name]) else types[name] for name in stored}
        _require_shape(stored, shape, path, "settings")
        for name, choices in self.settings.CHOICES.items():
            if stored.get(name) not in (None, *choices):
                raise UserError(f"{path} has the {name} {stored[name]!r}, which this code does not know")
        return self.settings(**stored)

    def require_run(
        self, folder: Path, record: Record, settings: RunSettings, data: Mapping[str, Any]
    ) -> None:
        """Refuse a record of other settings or other images."""
        require_same(folder, asdict(self.settings(**record["settings"])), asdict(settings))
        require_same(folder, record["data"], {"pixel_range": None, **data})


def _require_shape(value: Any, shape: Any, path: Path, where: str = "") -> None:
    if not isinstance(value, type(shape) if isinstance(shape, dict | list) else shape):
        raise UserError(f"{path} is damaged: {where} cannot be {json.dumps(value, default=str)[:40]}")
    if isinstance(shape, list):
        for index, item in enumerate(value):
            _require_shape(item, shape[0], path, f"{where}[{index}]")
    elif isinstance(shape, dict):
        prefix = f"{where}." if where else ""
        if missing := shape.keys() - set(value):
            raise UserError(f"{path} lacks {', '.join(prefix + name for name in sorted(missing))}")
        for name, part in shape.items():
            _require_shape(value[name], part, path, prefix + name)


def write_record(path: Path, record: Record) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(record, indent=1, allow_nan=False).encode() + b"\n")


def require_same(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to mix two different runs in one folder."""
    changes = [f"{k} {stored.get(k)}, not {value}" for k, value in wanted.items() if stored.get(k) != value]
    if changes:
        raise UserError(f"{folder} holds a run with {'; '.join(changes)}: choose another --out")


def seconds(record: Record, clock: str) -> float:
    """One of `CLOCKS`, over all invocations of train.py."""
    return sum(invocation["seconds"][clock] for invocation in record["sittings"])


def slug(text: str) -> str:
    """`text` as part of a file name or a link."""
    return re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).strip("._-")[:60] or "data"
