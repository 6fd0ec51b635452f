"""What both extensions ask of the machine that builds them."""

import os
import sys
import sysconfig
from pathlib import Path


def notify(message: str) -> None:
    print(f"whiten: {message}", file=sys.stderr, flush=True)


def opted_out(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"error: {variable} must be 0 or 1, got {value!r}")
    return value == "1"


def python_headers() -> Path:
    return Path(sysconfig.get_path("include"))
