"""Fixtures that run a test once on each path."""

import hypothesis
import pytest
import torch
from paths import HAS_GPU, entered

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

CPU = ["portable", "native"]  # without the CPU extension, and with it
KERNELS = ["kernels", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    interpreted = {item for item in items if _path_of(item) == "kernels"}
    for item in interpreted:
        if item.get_closest_marker("slow_if_interpreted"):
            item.add_marker(pytest.mark.slow)
    left_out = {item for item in interpreted if item.get_closest_marker("not_interpreted")}
    items[:] = [item for item in items if item not in left_out]


def _path_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return next((value for name, value in parameters.items() if name.endswith("path")), None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _path_fixture(names, poison=True):
    @pytest.fixture(params=names)
    def fixture(request):
        with entered(request.param, poison) as path:
            yield path

    return fixture


path = _path_fixture(["reference", *CPU, *KERNELS])
fused_path = _path_fixture([*CPU, *KERNELS])
kernel_path = _path_fixture(KERNELS)
torch_path = _path_fixture(["reference", *CPU])
float64_path = _path_fixture(["reference", "portable"])  # no kernel takes float64
# Without the NaN fill, for tests that trace PyTorch's allocators or allocate more than they touch.
bare_path = _path_fixture(["reference", *CPU, *KERNELS], poison=False)
bare_kernel_path = _path_fixture(KERNELS, poison=False)
