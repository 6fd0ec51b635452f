"""Markdown in which text stays text, for the reports of examples/ and bench/."""

import re
from collections.abc import Iterable, Sequence

from .errors import printable

# An underscore between two letters or digits starts no emphasis.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&$~#!]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: str) -> str:
    """Make Markdown show `text` as it is, on one line."""
    return _SPECIAL.sub(r"\\\g<0>", " ".join(printable(text).split()))


def code(text: str) -> str:
    """A code span that nothing in `text` can close."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * (len(fence) > 1)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(escape, line)) + " |" for line in lines)
