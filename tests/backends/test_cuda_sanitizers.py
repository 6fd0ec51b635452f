"""The CUDA source under AddressSanitizer and ThreadSanitizer, through the layers and their launch code."""

import cuda_on_cpu
import pytest
from cuda_on_cpu import build, scenarios

pytestmark = [pytest.mark.slow, cuda_on_cpu.needs_source]


@pytest.mark.parametrize(
    ("sanitizer", "expected"), [("address", scenarios.SCENARIOS), ("thread", scenarios.FOR_RACES)]
)
def test_scenarios_are_clean(sanitizer, expected):
    build.build(sanitizer)
    printed = build.lines_printed_by("cuda_on_cpu.scenarios", sanitizer, env=build.environment(sanitizer))
    assert printed == [f"passed: {name}" for name in expected]
