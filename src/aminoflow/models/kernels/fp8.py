"""FP8 with one scale a tensor, taken from a bound on its elements.

FP8 is a floating-point format, so a bound that is a hundred times too high costs next to nothing.
"""

import torch
from torch import Tensor

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
# Of each dimension that a product sums over, and of a weight's other one.
MULTIPLE = 16
# A bound on a product is worked out from its two factors before they are rounded, perhaps upwards.
_ROUNDING_ROOM = 1.15
LEAST_SCALE = 1e-30


def scale_a_bound(dtype: torch.dtype) -> float:
    """Divided by this times its bound, a tensor fits `dtype`."""
    return _ROUNDING_ROOM / torch.finfo(dtype).max


def multiply(
    a_mk: Tensor,
    a_scale: Tensor,
    b_nk: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    long_sums: bool = False,
) -> Tensor:
    """Tensor cores sum in about 14 bits. That is too few only for a sum over a batch's tokens."""
    return torch._scaled_mm(
        a_mk, b_nk.t(), a_scale, b_scale, bias, out_dtype=dtype, use_fast_accum=not long_sums
    )
