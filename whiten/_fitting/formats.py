"""A `Whitener`'s state as it is stored, and the way from each earlier format to today's."""

import dataclasses
import json
from typing import Any

import torch
from torch import Tensor

from .corpus import SINGLE, Corpus, summing_error
from .spectrum import METHODS, Fitted, Settings

VERSION = 2
CORPUS = tuple(field.name for field in dataclasses.fields(Corpus))
# The solution is stored too: another LAPACK may choose other axes where eigenvalues are close.
SOLUTION = tuple(f"solved_{name}" for name in Fitted._fields)
BUFFERS = CORPUS + SOLUTION
# JSON, as bytes: the "arguments", the settings that it was "solved_for" if any, and the columns' "labels".
NOTES = "_extra_state"
_FORMAT_1 = "count", "resolution", "mean", "moments", "solved_for", *SOLUTION[:3]


def encode(notes: dict[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(notes), "ascii"), dtype=torch.uint8).clone()


def names(stored: dict[str, Tensor]) -> tuple[str, ...]:
    """The keys that this state should have. Not every file keeps the version, so they tell the format."""
    return _FORMAT_1 if "solved_for" in stored else (*BUFFERS, NOTES)


def fault_in(stored: dict[str, Tensor], width: int | None) -> str:
    """Why these tensors are not the state of a Whitener of this width, if they are not."""
    if absent := [name for name in names(stored) if name not in stored]:
        return f"{absent[0]} is missing, and a Whitener loads all of its state or none"
    for name in names(stored):
        if stored[name].dtype != (
            dtype := {"count": torch.int64, NOTES: torch.uint8}.get(name, torch.float64)
        ):
            return f"{name} is {stored[name].dtype}, but must stay in {dtype}"
    found = stored["mean"].numel()
    if found and width not in (None, found):
        return f"mean was saved with {found} features, but num_features is {width}"
    return ""


def opened(stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Today's buffers and notes, from a state of any format."""
    if "solved_for" not in stored:
        return {name: stored[name] for name in BUFFERS}, json.loads(bytes(stored[NOTES].tolist()))

    # Format 1 had one resolution, and neither shrank nor checked the error of its float32 sums.
    buffers = {name: stored.get(name, stored["mean"].new_empty(0)) for name in BUFFERS}
    if width := len(mean := stored["mean"]):
        variances, resolution = stored["moments"].diagonal(), stored["resolution"].item()
        sums = summing_error(width, min(resolution, SINGLE)) * variances
        buffers["rounding"] = stored["count"] * (sums + resolution**2 / 4 * (variances + mean.square()))
        buffers |= {"resolution": mean.new_full([width], resolution), "solved_shrinkage": mean.new_zeros(())}
    notes: dict[str, Any] = {
        "arguments": {"shrinkage": 0.0} if width else {},
        "solved_for": None,
        "labels": [],
    }
    if stored["solved_for"].numel():
        method, kept, eps = stored["solved_for"].tolist()
        settings = Settings(METHODS[int(method)], int(kept) or None, eps, shrinkage=0.0)
        notes |= {"arguments": settings._asdict(), "solved_for": settings}
    return buffers, notes
