"""The tile sweep, on a simulated GPU."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from bench_scripts import ROOT, figures, load, without_cuda_graphs
from harness import records, tables
from torch.nn.modules.module import register_module_forward_pre_hook

import whiten

pytest.importorskip("triton")

sweep = load("tiles")
Case, Usage = sweep.Case, sweep.Usage


def workload(name, layer="iternorm"):
    return sweep.Workload(layer, Case.parse(name), sweep.Card())


def test_the_launches_have_the_dtypes_and_sizes_that_the_compiler_needs():
    launches, dtypes = workload("256x64x32x32,bfloat16,relu").launches("whole", sweep.TILES["whole"])
    last = dict(zip(launches[-1].arguments, sweep.internals.stand_ins(launches[-1], dtypes), strict=True))
    assert [last[name] for name in ("x", "y", "bias")] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert (last["inner"], last["ACTIVATION"]) == (1024, "relu")
    assert all(isinstance(length, int) for launch in launches for length in launch.grid)


def test_the_sweep_prints_a_table_that_can_be_pasted():
    changed = sweep.TILES | {"apply": sweep.TILES["apply"]._replace(warps=1, precision="ieee")}
    scope = {"Tile": sweep.Tile}
    exec(sweep.source(changed), scope)
    assert scope["TILES"] == changed


def test_every_entry_is_used_by_a_default_case_and_has_candidates():
    search = sweep.Sweep(list(map(workload, sweep.cases.GPU)), map, print)
    for entry, tile in sweep.TILES.items():
        assert search.users(entry), entry
        assert {other.precision for other in sweep.neighbours(entry, tile)} >= {"ieee", tile.precision}
    assert [str(user) for user in search.users("large_product")] == ["iternorm 256x2048"]


def test_layers_that_share_a_kernel_are_timed_once():
    both = [workload("8x4x8"), workload("8x4x8", "swbn")]
    search = sweep.Sweep(both, map, print)
    assert (list(search.users("apply")), list(search.users("whole"))) == (both[:1], both)


def simulated_sweep(outcome, judge=lambda tile: Usage(100, 0, 1000)):
    """A sweep of `apply` on a machine where `outcome(tile)` is a tile's time, or its error."""

    def race(settings, direction):
        found = {}
        for key, setting in settings.items():
            with setting():
                found[key] = outcome(sweep.TILES["apply"])
        return found

    def compile_each(call, workloads):
        return [[call(SimpleNamespace(usage=lambda entry, tile: judge(tile)))] for _ in workloads]

    return sweep.Sweep([workload("8x4x8")], compile_each, lambda _: SimpleNamespace(race=race))


def test_the_search_combines_gains_and_rejects_what_is_fast_but_unfit(capsys):
    start = sweep.TILES["apply"]

    def outcome(tile):
        if tile.precision == "ieee":
            return "y has an error of 1.0e-03"
        gains = [tile.stages == 2, tile.programs == 6, 5 * (tile.warps < 4), 5 * (tile.stages == 5)]
        return 0.9 ** sum(gains) * (0.995 if tile.depth == 16 else 1)

    def judge(tile):
        warps, stages = tile.warps, tile.stages
        return "RuntimeError: no" if warps == 1 else Usage(255, 8 * (warps == 2), 2**17 * (stages == 5))

    search = simulated_sweep(outcome, judge)
    sweep.tune(search, ["apply"], 600, tables.show)
    assert search.best == sweep.TILES | {"apply": start._replace(stages=2, programs=6)}
    assert sweep.TILES["apply"] == start
    printed = capsys.readouterr().out
    assert sweep.source(search.best) in printed
    for reason in ("does not compile", "spills 8", "needs 131072", "1.0e-03 on iternorm 8x4x8"):
        assert reason in printed


def test_the_sweep_says_when_time_ran_out_or_every_tile_is_wrong(capsys):
    sweep.tune(simulated_sweep(None), ["apply"], 0, lambda found: None)
    assert re.search("settled.*apply", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="rejected"):
        sweep.tune(simulated_sweep(lambda tile: "wrong"), ["apply"], 600, lambda found: None)


@pytest.mark.parametrize("name", ["8x6x4", "8x6x4,bfloat16"])
def test_a_race_times_an_accurate_kernel_and_rejects_a_wrong_one(name, kernel_path):
    def nudge(layer, inputs):
        x = inputs[0].clone()
        x[0, 0, 0] += 2**-5  # which rounding hides in a bfloat16 output, but not in the statistics
        return x

    bench = sweep.Bench(workload(name), torch.device(kernel_path.device))
    settings = {
        "right": lambda: sweep.forward_tile("apply", sweep.TILES["apply"]._replace(block=32)),
        "wrong": lambda: register_module_forward_pre_hook(nudge),
    }
    with without_cuda_graphs() if kernel_path.device == "cpu" else contextlib.nullcontext():
        outcomes = bench.race(settings, "forward")
    assert outcomes["right"] > 0
    assert "error" in outcomes["wrong"]


def test_the_backwards_tile_is_raced_only_where_it_has_one():
    def race(settings, direction):
        found = {}
        for title, setting in settings.items():
            with setting():
                found[title] = 1.0 + sweep.internals.backward.FORCED_TILE
        return found

    search = sweep.Sweep([workload("64x8"), workload("256x512")], map, lambda _: SimpleNamespace(race=race))
    assert tables.Table.of(list(search.backward_tiles())).lines == [
        ["iternorm 256x512", "33.0 s", "65.0 s", "1.00 s"]
    ]


def test_without_a_gpu_the_sweep_offers_a_listing():
    with pytest.raises(SystemExit, match="--compile-only"):
        sweep.main(["--device", "cpu"])


@pytest.mark.slow
def test_the_listing_has_the_real_compilers_reports(tmp_path):
    command = [sys.executable, ROOT / "bench" / "tiles.py", "--device", "cpu", "--compile-only", "--jobs=1"]
    command += ["--cases", "64x8", "--entries", "whole", "large_product", "--json", tmp_path / "out"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(Path(whiten.__file__).parents[1])}
    assert "uses: large_product" in subprocess.check_output(command, env=environment, text=True)
    listed = figures(records.read(tmp_path / "out"), "tiles").values()
    assert [(0 < trial["Registers"].value < 256, len(trial)) for trial in listed] == [(True, 3)] * 3


@pytest.mark.gpu
def test_the_sweep_runs_on_a_gpu(tmp_path):
    sweep.main(["--quick", "--entries", "whole", "--jobs", "1", "--json", str(tmp_path / "out")])
    assert records.read(tmp_path / "out").rows[0].figures["Relative time, or why rejected"].value == 1
