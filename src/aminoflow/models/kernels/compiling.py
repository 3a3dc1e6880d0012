"""Whether compiling the blocks will repay the time that it takes."""

import importlib.util
import logging
import os
import shutil

import torch

from aminoflow.errors import InputError
from aminoflow.models.architecture import Architecture
from aminoflow.models.kernels import fp8
from aminoflow.models.kernels.operations import FUSED_HEAD_WIDTHS, has_flash, has_fused

log = logging.getLogger(__name__)

# Compiling saves passes over memory, so its gain follows tokens x layers x width. At this size it
# equals a cold compile of our own kernels on an H200, in training and in inference alike.
# torch.compile takes about three times as long, but serves slower cards, where the gain is larger.
BREAK_EVEN = 6e10


def repays_compiling(
    architecture: Architecture, device: torch.device, dtype: torch.dtype, tokens: float
) -> bool:
    """`tokens` is the work ahead on this device. AMINOFLOW_COMPILE=0 or 1 overrides the choice."""
    wanted = os.environ.get("AMINOFLOW_COMPILE", "")
    if wanted not in ("", "0", "1"):
        raise InputError(f"AMINOFLOW_COMPILE is {wanted!r}", fix="Set it to 0 or 1, or unset it.")
    # The portable attention loops over lengths on the host, so each batch would be a new graph.
    if wanted == "0" or not has_flash(device, dtype, architecture.head_width):
        return False
    size = tokens * architecture.layers * architecture.width
    if not wanted and size < BREAK_EVEN:
        return False
    if not _can_compile():
        log.warning("running uncompiled, which is slower; install Triton and gcc for full speed")
        return False
    log.info("Compiling the model; later runs reuse the result")
    return True


def require_fp8(architecture: Architecture, device: torch.device) -> None:
    """FP8 has no uncompiled path."""
    if not _can_compile() or os.environ.get("AMINOFLOW_COMPILE") == "0":
        raise InputError(
            "--precision fp8 needs compiled kernels",
            fix="Install Triton and gcc and unset AMINOFLOW_COMPILE, or use --precision bf16.",
        )
    uneven = architecture.width % fp8.MULTIPLE or architecture.feed_forward % fp8.MULTIPLE
    if uneven or not has_fused(device, architecture.head_width):
        raise InputError(
            f"--precision fp8 has no kernels for {architecture}: its widths must be multiples of "
            f"{fp8.MULTIPLE}, and each head's one of {FUSED_HEAD_WIDTHS}",
            fix="Use --precision bf16.",
        )


def _can_compile() -> bool:
    compilers = (os.environ.get("CC", "gcc"), "clang")
    return importlib.util.find_spec("triton") is not None and any(map(shutil.which, compilers))
