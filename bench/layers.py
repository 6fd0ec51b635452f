"""Forward and backward time of each layer and matrix function, by shape, layout and dtype.

Our layers run beside BatchNorm and the published algorithms: eager, under torch.compile, and replayed as CUDA
graphs. Prints saved memory, the share of the measured ceiling, and each target as met or missed.
"""

import argparse
import fnmatch
import importlib.util
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

if __name__ == "__main__":
    # Our CPU kernels ask for huge pages under large outputs. This gives them to the baselines too.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch
from harness import cases, chart, cli, functions, internals, profiling, timing, variants
from harness.cases import Case
from harness.ceilings import Ceilings
from harness.rows import Figure, Row, about
from torch import Tensor

PROFILED_CALLS = 10
FAILURE = "Failure"


def measure(
    case: Case,
    names: Sequence[str],
    device: torch.device,
    ceilings: Ceilings,
    seconds: float,
    show: Callable[[str], None],
) -> Iterator[Row]:
    if any("compiled" in name for name in names):
        torch.compiler.reset()  # Or the limit on recompilation is reached after a few shapes.
    x, gradient = case.tensors(device)
    works: dict[tuple[str, str], timing.Work] = {}
    saved, failures = {}, {}
    for name in names:
        show(f"warming up {name}")
        try:
            with variants.setting(name):
                if name in variants.PUBLISHED:
                    require_published_output(name, case, x)
                passes = variants.build(name, case, x, gradient)
                if ":" not in name:
                    saved[name] = profiling.saved_bytes(passes.forward)
                works |= {(name, part): work for part, work in variants.works(name, passes).items()}
        except Exception as error:  # One variant that cannot be compiled or captured must not cost the rest.
            failures[name] = failure(error)

    settings = {key: partial(variants.setting, key[0]) for key in works}
    samples = timing.interleave(works, device, seconds=seconds, settings=settings, show=show)
    both = {name: times for (name, part), times in samples.items() if part == "both"}
    for name in names:
        figures = failures.get(name) or timing.passes(samples[name, "forward"], both[name]) | ratios(
            name, both
        )
        if name in saved and name in both:
            figures["Saved / input"] = Figure(saved[name] / case.nbytes, "×")
            if case.activation and "batchnorm" in saved and name != "batchnorm":
                figures["Saved / BatchNorm"] = Figure(saved[name] / saved["batchnorm"], "×")
        if name in both and name.removesuffix(":graph") in variants.PUBLISHED:
            floor = ceilings.floor(name.partition(":")[0], case)
            figures["Share of ceiling"] = Figure(floor / float(figures["Both"]), "%")
        yield Row("layers", {"Case": case.name, "Variant": name}, figures)


@torch.no_grad()
def require_published_output(layer: str, case: Case, x: Tensor) -> None:
    ours, theirs = (variants.build(name, case, x, x).forward() for name in (layer, variants.PUBLISHED[layer]))
    error = functions.relative_error(ours, theirs.reshape(case.shape).float())
    if not error <= max(1e-3, 2 * torch.finfo(case.dtype).eps):
        raise ValueError(f"the output is {error:.1e} from the published layer's")


def ratios(name: str, times: dict[str, list[float]]) -> dict[str, Figure]:
    """A variant in a graph is compared with others in a graph, and with the published layer at its best."""
    layer, _, mode = name.partition(":")
    if mode == "contiguous":
        return {}
    graph = ":graph" if "graph" in mode else ""
    others = {"BatchNorm": f"batchnorm{graph}", "contiguous": f"{name}:contiguous"}
    if layer in variants.OURS and layer != "swbn":
        others["IterNorm"] = f"iternorm{graph}"
    figures = {
        f"/ {title}": timing.ratio(times[name], times[other])
        for title, other in others.items()
        if other in times and other != name
    }
    if rivals := fnmatch.filter(times, f"published-{layer}{'*' if graph else ''}"):
        figures["Speed-up"] = timing.ratio(
            min(map(times.__getitem__, rivals), key=statistics.median), times[name]
        )
    return figures


def failure(error: Exception) -> dict[str, Figure]:
    traceback.print_exception(error)
    return {FAILURE: Figure(f"{type(error).__name__}: {error}".splitlines()[0][:200])}


def profiles(case: Case, names: Sequence[str], device: torch.device) -> Iterator[list[Row]]:
    for name in names:
        if name in (*variants.OURS, "batchnorm"):
            work = variants.build(name, case, *case.tensors(device)).both
            yield profiling.parts(f"{name}, {case.name}", work, device, PROFILED_CALLS)


def plan(args: argparse.Namespace) -> dict[str, list[str]]:
    """The variants to time on each case. A matrix function has none."""
    on_gpu = args.device.type == "cuda"
    for pattern in args.variants:
        if not (matches := fnmatch.filter(variants.ALL, pattern)):
            raise ValueError(f"{pattern!r} matches none of: {' '.join(variants.ALL)}")
        if all(map(variants.needs_cuda, matches)) and not on_gpu:
            raise ValueError(f"{pattern} needs a CUDA device")
    usual_cases = cases.QUICK if args.quick else cases.GPU if on_gpu else cases.CPU + cases.FUNCTIONS
    planned: dict[str, list[str]] = {}
    for case in cases.select(args.cases, usual_cases):
        if functions.is_named(case):
            if functions.parse(case) and args.variants == ["*"]:
                planned[case] = []
            continue
        compiled = on_gpu if args.compile is None else args.compile
        usual = variants.defaults(Case.parse(case), args.device, compiled=compiled)
        # A wildcard narrows the usual variants, and a full name asks for that one in any case.
        pools = {pattern: usual if "*" in pattern else variants.ALL for pattern in args.variants}
        if chosen := {name for pattern, pool in pools.items() for name in fnmatch.filter(pool, pattern)}:
            planned[case] = [name for name in variants.ALL if name in chosen]
    if not planned:
        raise ValueError("--variants leaves nothing to time on these cases")
    return planned


def parser() -> argparse.ArgumentParser:
    result = cli.parser(__doc__)
    add = result.add_argument
    own = f"{cases.GRAMMAR}, or FUNCTION,SHAPE with one of: {' '.join(functions.CONTESTS)}"
    add("--cases", nargs="+", default=["*"], metavar="CASE", help=f"wildcards over the defaults, or {own}")
    names = " ".join(variants.ALL)
    add("--variants", nargs="+", default=["*"], metavar="NAME", help=f"wildcards, or of: {names}")
    add("--compile", action=argparse.BooleanOptionalAction, help="time torch.compile too (default: on a GPU)")
    add("--profile", action="store_true", help="add the time of each stage, or on a GPU of each kernel")
    add("--seconds", type=cli.seconds, help="of rounds for each case (default: 8 on a CPU, else 2)")
    add("--chart", type=cli.output_file, metavar="FILE", help="default: runs/layers.png, beside layers.json")
    result.set_defaults(json=Path("runs/layers.json"), chart=Path("runs/layers.png"))
    return result


def main(argv: Sequence[str]) -> None:
    args = parser().parse_args(argv)
    device, seconds = args.device, cli.seconds_to_measure(args, on_a_cpu=8, elsewhere=2)
    try:
        planned = plan(args)
        if args.chart.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError("--chart must end in .png, .svg or .pdf")
    except ValueError as error:
        sys.exit(f"error: {error}")

    run = cli.Run("layers", argv, args, internals.describe(device))
    ceilings = Ceilings.measure(device, quick=args.quick)
    run.add([ceilings.row()])
    for case, names in planned.items():
        show = partial(run.progress, case)
        if names:
            with internals.on_the_described_path(device):
                run.add(rows := list(measure(Case.parse(case), names, device, ceilings, seconds, show)))
                timed = [row.labels["Variant"] for row in rows if FAILURE not in row.figures]
                for parts in profiles(Case.parse(case), timed if args.profile else [], device):
                    run.add(parts)
            continue
        try:
            run.add([functions.measure(case, device, seconds / 2, show)])
        except ImportError as error:
            print(f"\n{case} was left out, because its baseline is not installed: {error}")
        except Exception as error:
            run.add([Row("functions", {"Case": case}, failure(error))])
        else:
            if args.profile:
                run.add(profiling.parts(case, functions.contest(case, device).ours, device, 1))
    run.conclude()

    if not importlib.util.find_spec("matplotlib"):
        print("No chart, because matplotlib is not installed: pip install matplotlib")
    elif chart.fastest(rows := about("layers", run.record.rows)):
        chart.draw({run.record.machine: rows}, args.chart)
        print(f"Wrote {args.chart}")
    if failed := [row for row in run.record.rows if FAILURE in row.figures]:
        sys.exit(
            "\n".join(f"error: {' '.join(r.labels.values())}: {r.figures[FAILURE].value}" for r in failed)
        )


if __name__ == "__main__":
    main(sys.argv[1:])
