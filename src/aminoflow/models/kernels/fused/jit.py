"""Compiling a kernel once for all batch shapes."""

from collections.abc import Callable
from typing import Any

import triton


def jit(kernel: Callable[..., Any]) -> Any:
    # Triton would otherwise compile again when the count is 1 or a multiple of 16.
    return triton.jit(kernel, do_not_specialize=["tokens"])
