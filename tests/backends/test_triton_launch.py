"""What the CUDA driver receives when cached kernels are launched with raw pointers, against Triton's JIT."""

import os
import subprocess
from pathlib import Path

import pytest
from cuda_on_cpu.build import CACHE
from triton_process import json_from

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SMALL = ["partial_moments", "reduce_moments", "newton_schulz_whole", "apply"]
SWBN = ["partial_moments", "reduce_moments", "swbn_whole", "apply"]
CHAIN = ["newton_schulz_squares", "newton_schulz_cubes"] * 4 + ["newton_schulz_squares"]
SAMPLES = ["centre", "gram", *CHAIN, "apply_to_samples", "update_running"]
ALIGNED = {
    "iter_norm": SMALL,
    "another batch size": SMALL,
    "another T": SMALL,
    "no weight": SMALL,
    "a bfloat16 weight": SMALL,
    "an activation": SMALL,
    "a slice": SMALL,
    "evaluation": ["fixed_matrix", "apply"],
    "synchronised": [*SMALL[:2], "collective", *SMALL[2:]],
    "another device": SMALL,
    "sample side": SAMPLES,
    "sample side, another batch size": SAMPLES,
    "images": SMALL,
    "larger images": SMALL,
    "tiled": ["fixed_matrix", "apply"],
    "tiled, another batch size": ["fixed_matrix", "apply"],
    "swbn": SWBN,
    "swbn with alpha on the device": SWBN,
    "aligned again": SMALL,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each case: a `first` call, then one with new tensors, rates and streams, `cached` and `fresh`."""
    folder = tmp_path_factory.mktemp("libcuda")
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    source, library = Path(__file__).parents[1] / "support" / "libcuda_stub.c", folder / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{library.name}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    return json_from(
        "triton_launches.py",
        LD_LIBRARY_PATH=os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        TRITON_LIBCUDA_PATH=str(folder),
        TRITON_CACHE_DIR=str(CACHE / "triton"),  # apart from the real one, for what is linked to the stub
        CUDA_VISIBLE_DEVICES="",
    )


def kernels(run):
    return [launch for launch in run["launches"] if launch["name"] != "collective"]


@pytest.mark.parametrize("case", ALIGNED)
def test_the_cached_route_launches_exactly_what_the_jit_does(runs, case):
    cached, fresh = runs[case]["cached"], runs[case]["fresh"]
    assert [launch["name"] for launch in cached["launches"]] == ALIGNED[case]
    assert (cached["through_jit"], fresh["through_jit"]) == (0, len(kernels(fresh)))
    assert [launch | {"overlaps": False} for launch in kernels(cached)] == kernels(fresh)


@pytest.mark.parametrize("case", ALIGNED)
def test_a_kernel_starts_early_only_behind_one_of_ours(runs, case):
    launches = runs[case]["cached"]["launches"]
    for before, launch in zip([{"name": "collective"}, *launches], launches, strict=False):
        if launch["name"] != "collective":
            assert launch["overlaps"] == (before["name"] != "collective")


@pytest.mark.parametrize("case", ALIGNED)
def test_kernels_get_this_calls_tensors_rates_and_stream(runs, case):
    run = runs[case]["cached"]
    given = run["given"]
    given |= {
        "matrix": given.get("whitening", given.get("running_wm")),
        "batches": given["num_batches_tracked"],
    }
    if case == "swbn with alpha on the device":
        given["alpha_on_device"] = given.pop("alpha")
    passed = [pair for launch in kernels(run) for pair in launch["arguments"].items() if pair[0] in given]
    assert {"x", "y", "running_mean", "eps"} <= dict(passed).keys()
    assert dict(passed).keys() & {"matrix", "running_cov"}
    assert passed == [(name, given[name]) for name, _ in passed]
    assert {launch["stream"] for launch in kernels(run)} == {given["stream"]}


@pytest.mark.parametrize(
    ("case", "sibling"),
    [
        ("another batch size", "iter_norm"),
        ("sample side, another batch size", "sample side"),
        ("larger images", "images"),
        ("tiled, another batch size", "tiled"),
    ],
)
def test_another_sample_count_never_meets_the_jit(runs, case, sibling):
    resized, original = runs[case]["first"], runs[sibling]["first"]
    assert resized["through_jit"] == 0
    assert [launch["hash"] for launch in kernels(resized)] == [launch["hash"] for launch in kernels(original)]


def test_an_untested_triton_launches_its_kernels_itself(runs):
    for run in runs["an untested Triton"]:
        assert run["through_jit"] == len(SMALL)
        assert run["launches"] == runs["iter_norm"]["fresh"]["launches"]


@pytest.mark.parametrize("route", ["cached", "fresh"])
def test_a_misaligned_input_reaches_the_same_kernels_as_an_aligned_copy(runs, route):
    misaligned, aligned = runs["misaligned"][route], runs["iter_norm"][route]
    assert misaligned["given"]["x"] % 16 == 4
    assert misaligned["through_jit"] == aligned["through_jit"]
    for one, other in zip(kernels(misaligned), kernels(aligned), strict=True):
        assert one["hash"] == other["hash"] and one["stream"] == misaligned["given"]["stream"]
        for name, value in one["arguments"].items():
            if name == "x":
                assert value % 16 == 0
            else:
                assert value == misaligned["given"].get(name, value)


@pytest.mark.parametrize("route", ["first", "cached"])
def test_a_tensor_on_another_gpu_is_launched_there_and_the_current_one_is_restored(runs, route):
    there, here = runs["another device"][route], runs["aligned again"][route]
    assert {(launch["device"], launch["loaded_on"]) for launch in kernels(there)} == {(1, 1)}
    assert {(launch["device"], launch["loaded_on"]) for launch in kernels(here)} == {(0, 0)}
    assert there["device_after"] == 0


@pytest.mark.parametrize("position", range(len(SMALL)))
def test_a_direct_launch_that_fails_is_named_once_and_the_call_finishes_with_one_update(runs, position):
    run = runs["failures"][position]
    (warning,) = run["warnings"]
    assert f"{SMALL[position]} failed with cudaErrorInvalidConfiguration" in warning
    assert run["launches"] == [position + 1, 0] and max(run["errors"]) < 1e-5
