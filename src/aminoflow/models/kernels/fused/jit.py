"""What all the kernels share: one compile for every batch shape, and an order of work."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def jit(kernel: Callable[..., Any]) -> Any:
    # Triton would otherwise compile again when the count is 1 or a multiple of 16.
    return triton.jit(kernel, do_not_specialize=["tokens"])


@jit
def from_the_end() -> tl.tensor:
    """This program's number, for a pass between two matrix products.

    The first leaves its last rows in the L2 cache, and the second starts on the rows written last.
    """
    return tl.num_programs(0) - 1 - tl.program_id(0)
