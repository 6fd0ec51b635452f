"""What Triton's interpreter cannot show: the forward's kernels, compiled for sm_80 and sm_90."""

import pytest
from triton_process import json_from

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_BYTES = 99 * 1024  # a block's limit on sm_86 and sm_89, the smallest of the supported GPUs
H100_SHARED_BYTES, H100_REGISTERS = 228 * 1024, 65536  # of one multiprocessor
ALIGNED = ["nchw", "nchw bfloat16", "nchw float16", "14 x 14", "160", "8192 x 4096"]
ALIGNED += ["channels-last", "channels-last bfloat16", "channels-last float16"]


@pytest.fixture(scope="module")
def reports():
    return json_from("triton_reports.py")


def kernels(reports, capability=None, case=None, names=None):
    found = [
        {"case": name, "capability": int(target), **reports["kernels"][kernel]}
        for target, cases in reports["cases"].items()
        for name, hashes in cases.items()
        for kernel in dict.fromkeys(hashes)
        if capability in (None, int(target)) and case in (None, name)
    ]
    found = [kernel for kernel in found if names is None or kernel["name"] in names]
    assert found
    return found


def offenders(found, measure):
    return [(k["capability"], k["case"], k["name"], measure(k)) for k in found if measure(k)]


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_of_the_package_is_compiled(reports, capability):
    assert sorted({kernel["name"] for kernel in kernels(reports, capability)}) == reports["entry_points"]


def test_no_kernel_spills_on_sm_90(reports):
    assert not offenders(kernels(reports, 90), lambda kernel: kernel["spilled_bytes"])


def test_shared_memory_fits_every_supported_gpu(reports):
    assert not offenders(kernels(reports), lambda kernel: max(kernel["shared_bytes"] - SHARED_BYTES, 0))


def test_two_streaming_programs_fit_on_an_h100_multiprocessor(reports):
    for kernel in kernels(reports, 90, names=("partial_moments", "apply")):
        assert 2 * (kernel["shared_bytes"] + 1024) <= H100_SHARED_BYTES
        assert 2 * kernel["registers"] * 32 * kernel["warps"] <= H100_REGISTERS


def test_no_product_is_plain_tf32_and_only_bfloat16_input_is_multiplied_in_bfloat16(reports):
    def imprecise(kernel):
        streams = kernel["name"] in ("partial_moments", "apply")
        halves = streams and "bfloat16" in kernel["case"]
        # Three products of parts make one. A lopsided Gram matrix takes two, and bfloat16 adds one.
        # In evaluation, small groups take another that only counts the values that are not finite.
        count = len(kernel["dots"]) - (streams and kernel["case"] == "nchw evaluation")
        whole = count - halves in (2, 3) if kernel["name"] == "partial_moments" else count % 3 == 0
        return not whole or [dot for dot in kernel["dots"] if ("f16>" in dot) != halves]

    assert all(
        kernel["dots"] for kernel in kernels(reports, names=("partial_moments", "newton_schulz_squares"))
    )
    assert not offenders(kernels(reports), imprecise)


def test_tensor_cores_start_each_step_of_a_long_sum_from_zero(reports):
    """They truncate as they accumulate, and Triton folds `total += dot(a, b)` into the product if it can."""
    assert not offenders(kernels(reports), lambda kernel: kernel["accumulates_across_steps"])


def test_no_product_is_left_in_flight_on_sm_90(reports):
    """ptxas before 13.3 can overwrite the register operand of one that is (Triton issue 9433)."""
    assert all(kernel["products_left_in_flight"] for kernel in kernels(reports, 90, "nchw", ["apply"]))
    assert not offenders(kernels(reports, 90), lambda kernel: any(kernel["products_left_in_flight"]))


def test_no_kernel_uses_atomics_or_asks_triton_for_memory(reports):
    assert not offenders(kernels(reports), lambda kernel: kernel["atomics"] or kernel["scratch_bytes"])


@pytest.mark.parametrize("case", ALIGNED)
def test_activations_stream_in_pipelined_16_byte_vectors(reports, case):
    for kernel in kernels(reports, case=case, names=("partial_moments", "apply")):
        copies, stores = kernel["accesses"]["copy"], kernel["accesses"]["st"]
        if kernel["tiled"]:  # whose loop also copies `shift` and `delta`
            assert 16 in copies
        elif (case, kernel["name"]) == ("channels-last float16", "apply"):
            assert copies in ([16], [8])  # Triton 3.6 copies four halves, to match its float32 operand
        else:
            assert copies == [16]
        assert stores == [16] or kernel["name"] == "partial_moments"


@pytest.mark.parametrize(("case", "element"), [("7 x 7", 4), ("7 x 7 bfloat16", 2)])
def test_rows_of_odd_length_are_stored_one_element_at_a_time(reports, case, element):
    """`activations._locate` declares such samples contiguous in pairs, which may only choose a layout."""
    (kernel,) = kernels(reports, 90, case, ["apply"])
    assert kernel["accesses"]["st"] == [element]


def test_a_new_batch_size_compiles_nothing(reports):
    assert reports["batches"]
    for case, batches in reports["batches"].items():
        for size, hashes in batches.items():
            assert hashes == reports["cases"]["90"][case], (case, size)


def test_on_sm_90_every_kernel_waits_for_the_one_before_it_touches_memory(reports):
    assert {kernel["first_memory_instruction"] for kernel in kernels(reports, 90)} == {"griddepcontrol.wait"}
