"""What nvcc makes of the CUDA source for an H100."""

import re
import subprocess
import sys

import cuda_on_cpu
import pytest
from cuda_on_cpu.build import CSRC, ROOT

pytestmark = [pytest.mark.slow, cuda_on_cpu.needs_source]

REPORT = re.compile(
    r"Function properties for (\w+)\s+"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)


@pytest.fixture(scope="module")
def nvcc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(ROOT)])
        from buildtools.cuda import find_toolkit
    toolkit = find_toolkit()
    return toolkit.nvcc if toolkit else pytest.skip("needs a CUDA toolkit")


def test_no_spills_no_atomics_and_wide_accesses_on_sm_90(nvcc, tmp_path):
    # One translation unit, so that CUDA's headers are read once.
    (tmp_path / "all.cu").write_text("".join(f'#include "{path}"\n' for path in sorted(CSRC.glob("*.cu"))))
    command = [nvcc, "-std=c++17", "-O3", "-arch=sm_90", "-cubin", "--keep", "-Xptxas=-v", "all.cu"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "warning" not in run.stderr

    entries = (tmp_path / "all.ptx").read_text().split(".entry ")[1:]
    kernels = dict(entry.split("(", 1) for entry in entries)
    local_bytes = {name: sum(map(int, sizes)) for name, *sizes in REPORT.findall(run.stderr)}
    assert local_bytes == dict.fromkeys(kernels, 0)

    emulated = cuda_on_cpu.compiled_kernels(cuda_on_cpu.load()).values()
    assert len(kernels) == len(emulated) + 1  # the tests know every kernel; the one more is the empty probe

    streaming = {
        name: code for name, code in kernels.items() if re.search(r"\d(gate|moments|apply)_kernel", name)
    }
    assert len(streaming) == 18  # three steps, three dtypes, two orientations
    for name, code in streaming.items():
        assert "ld.global.cg.v4" in code and "mma.sync" in code, name
    for name, code in kernels.items():
        first_access = re.search(r"griddepcontrol\.wait|(ld|st)\.global|cp\.async", code)
        assert first_access is None or first_access[0] == "griddepcontrol.wait", name
        assert not re.search(r"\b(atom|red)\.|\bld\.global(\.cg)?\.[ub]8\b", code), name
