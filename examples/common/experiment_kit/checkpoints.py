"""Files of tensors: checkpoint.pt while a run is unfinished, and the trained network after it."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .atomic import atomic_write
from .errors import UserError

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pt"
START_AGAIN = "move it away to start the run again"


def save(path: Path, content: dict[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)
    except RuntimeError as error:  # how torch reports a full disk
        raise UserError(f"cannot write {path} ({error.__context__ or error})") from None


def load(
    path: Path, what: str, parts: Collection[str], remedy: str, newest: int = FORMAT_VERSION
) -> dict[str, Any]:
    """The content of a file that is `what`, and so has these `parts`."""
    with path.open("rb") as file:
        try:
            damaged = zipfile.ZipFile(file).testzip()  # torch.load does not look at the checksums
            file.seek(0)
            content = None if damaged else torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive or pickle can raise nearly anything
            raise UserError(f"cannot read {path} as {what} ({type(error).__name__}): {remedy}") from None
    if damaged:
        raise UserError(f"{path} is damaged (its checksum is wrong): restore it from a copy, or {remedy}")
    if not isinstance(content, dict) or not isinstance(version := content.get("format_version"), int):
        raise UserError(f"{path} is not {what}: {remedy}")
    if not set(parts) <= content.keys():
        raise UserError(f"{path} is not {what}, but another of its files: {remedy}")
    if not 1 <= version <= newest:
        raise UserError(f"{path} has format version {version}; this code reads up to {newest}")
    return content


def weights(network: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}


def changed_weights(network: nn.Module, before: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in weights(network).items() if not tensor.equal(before[name])}
