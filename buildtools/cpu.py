"""Whether to build the CPU extension, with which compiler, and for which instruction sets."""

import os
import platform
import shlex
import shutil

from buildtools import host

# For each machine: the floats in a vector, and the flags that give it. Narrowest first, which is the order
# to link them in: of an inline function that two of them share, the linker keeps the first copy.
INSTRUCTION_SETS: dict[str, dict[int, list[str]]] = {
    "x86_64": {8: ["-mavx2", "-mfma"], 16: ["-mavx2", "-mfma", "-mavx512f"]},
    "aarch64": {4: []},
}


def reason_to_skip() -> str | None:
    """Why the extension is left out. It only adds speed, so a missing compiler is such a reason."""
    if host.opted_out("WHITEN_NO_CPU_EXTENSION"):
        return "WHITEN_NO_CPU_EXTENSION=1 is set"
    if platform.system() != "Linux":
        return f"it is built on Linux only, and this is {platform.system()}"
    if platform.machine() not in INSTRUCTION_SETS:
        return f"it has no kernels for {platform.machine()}"
    if shutil.which(compiler()[0]) is None:
        return f"found no C++ compiler named {compiler()[0]}; install g++, or set CXX"
    if not (host.python_headers() / "Python.h").is_file():
        return f"found no Python.h in {host.python_headers()}; install python3-dev"
    return None


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "")) or ["g++"]
