"""How fast this hardware copies and multiplies, and the least time that implies for a layer."""

from __future__ import annotations

from typing import NamedTuple

import torch

from . import timing
from .cases import Case
from .rows import Figure, Row

PASSES = 8  # The forward reads X twice and writes Y. The backward reads X and dY twice each, and writes dX.


class Ceilings(NamedTuple):
    """Each is a rate for one second."""

    copied_bytes: float
    operations: float  # in a product of float32 accuracy
    half_operations: float  # in a product with a 16-bit activation

    @classmethod
    def measure(cls, device: torch.device, *, quick: bool = False) -> Ceilings:
        on_gpu = device.type == "cuda"
        elements, side = (2**16, 64) if quick else (2**28, 8192) if on_gpu else (2**26, 1536)

        def best_time(work: timing.Work) -> float:
            work()
            return min(timing.interleave({"work": work}, device, seconds=0 if quick else 0.3)["work"])

        def product_rate(dtype: torch.dtype) -> float:
            a, b, out = torch.randn(3, side, side, device=device, dtype=dtype)
            return 2 * side**3 / best_time(lambda: torch.mm(a, b, out=out))

        source, copy = torch.rand(2, elements, device=device)
        copied, plain = 2 * source.nbytes / best_time(lambda: copy.copy_(source)), product_rate(torch.float32)
        if not on_gpu:  # Half-precision input is multiplied in float32 here.
            return cls(copied, plain, plain)
        half = product_rate(torch.float16)
        # Tensor cores take TF32 at half that rate, and three such products make one of float32 accuracy.
        return cls(copied, max(plain, half / 6), half)

    def floor(self, layer: str, case: Case) -> float:
        """The longer of the times for the passes over the activation and for the products with it.

        A product with a symmetric result counts half. The solve is left out: its length depends on the data.
        """
        width = case.features // case.groups
        side = width if layer == "swbn" else min(width, case.samples)
        operations = (7 if layer == "swbn" else 9) * case.samples * case.features * side
        rate = self.operations if case.dtype == torch.float32 else self.half_operations
        return max(PASSES * case.nbytes / self.copied_bytes, operations / rate)

    def row(self) -> Row:
        titles = "Copy, GB/s", "Float32 product, GFLOP/s", "16-bit product, GFLOP/s"
        figures = {title: Figure(rate / 1e9) for title, rate in zip(titles, self, strict=True)}
        return Row("ceilings", {"Ceilings": "measured"}, figures)
