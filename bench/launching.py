"""IterNorm's forward plus backward time under each way of launching its kernels. See docs/internals.md."""

from __future__ import annotations

import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from unittest import mock

import torch
from harness import cases, cli, kernel_path, records, tables, timing, variants
from harness.cases import Case
from harness.tables import Table

from whiten import _dispatch
from whiten._kernels import backward, runtime
from whiten._kernels.runtime import Launching

ROUNDS, WARM_UP_CALLS = 3, 12
STYLES = {
    "one by one": Launching(),
    "overlapping": Launching(overlap=True),
    "replayed": Launching(graph_from=1),
    "both": Launching(overlap=True, graph_from=1),
}


def measure(case: Case, styles: Sequence[str], device: torch.device) -> dict[str, dict[str, float]]:
    """Seconds for each style, eager and inside the caller's own graph."""
    passes = variants.build("iternorm", case, *case.tensors(device))
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(ROUNDS):
        for name in styles:
            backward._plan.cache_clear()  # A plan keeps the style that it was made in.
            with (
                mock.patch.object(runtime, "launching", return_value=STYLES[name]),
                kernel_path.fresh_plans(),
            ):
                for _ in range(WARM_UP_CALLS):
                    passes.both()
                works: dict[str, timing.Work] = {
                    "eager": passes.both,
                    "graph": timing.GraphReplay(passes.both),
                }
                for mode, times in timing.interleave(works, device, seconds=0.05, burst=0.005).items():
                    samples[mode][name] += times
    return {
        mode: {name: statistics.median(found[name]) for name in styles} for mode, found in samples.items()
    }


def main(argv: Sequence[str]) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--cases", nargs="+", default=["256x512", "256x64x32x32,bfloat16"], metavar="CASE")
    parser.add_argument("--json", type=cli.output_file, metavar="FILE", help="save the figures")
    args = parser.parse_args(argv)
    device = args.device
    try:
        selected = cases.select(args.cases, cases.GPU)
    except ValueError as error:
        sys.exit(f"error: {error}")
    if not _dispatch.has_kernels(device):
        sys.exit("error: this needs a GPU that runs the kernels")
    styles = [
        name for name, style in STYLES.items() if runtime.can_overlap(device.index) or not style.overlap
    ]

    record = records.start("launching", argv, device)
    record["seconds"] = {case.name: measure(case, styles, device) for case in selected}
    if args.json:
        records.write(record, args.json)
    rows = [
        [f"{case}, {mode}", *map(tables.duration, times.values())]
        for case, modes in record["seconds"].items()
        for mode, times in modes.items()
    ]
    print(tables.provenance(record), Table(["Forward plus backward", *styles], rows).text(), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
