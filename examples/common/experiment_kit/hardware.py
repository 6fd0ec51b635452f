"""The names of the hardware that a record of examples/ or bench/ was made on."""

import platform
import re
import subprocess
from pathlib import Path

import torch


def processor() -> str:
    if platform.system() == "Darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def device_name(device: torch.device) -> str:
    """The card of a CUDA device, and the processor of any other."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
