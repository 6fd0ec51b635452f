"""What the benchmark commands share: cases, timing, records, tables and the chart."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

sys.path.append(str(ROOT / "examples" / "common"))  # for experiment_kit
