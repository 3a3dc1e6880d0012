"""A matrix product that applies GELU and rounds to FP8 as it writes, which cuBLAS cannot do."""

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from aminoflow.models.kernels.fused.elementwise import gelu_gate
from aminoflow.models.kernels.fused.jit import jit

# Two such programs fit a multiprocessor, so one multiplies while the other applies GELU.
TILE, STAGES = 128, 3


def gelu_product(
    x_td: Tensor, weight_fd: Tensor, bias: Tensor, scale: float, gain: float
) -> Tensor:
    """gelu(scale * x @ weight.T + bias) * gain, in the type of `x_td`."""
    (tokens, width), features = x_td.shape, len(weight_fd)
    out = torch.empty(tokens, features, dtype=x_td.dtype, device=x_td.device)
    _kernel[-(-tokens // TILE) * -(-features // TILE),](
        *(TensorDescriptor.from_tensor(each, [TILE, TILE]) for each in (x_td, weight_fd, out)),
        *(bias, scale, gain, width, features, TILE),
        num_stages=STAGES,
    )
    return out


@jit
def _kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    D: tl.constexpr,
    F: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Descriptors read zeros past a tensor's edges, and write nothing there."""
    across: tl.constexpr = (F + TILE - 1) // TILE
    row, column = tl.program_id(0) // across * TILE, tl.program_id(0) % across * TILE
    y = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, D, TILE):
        y = tl.dot(x.load([row, start]), weight.load([column, start]).T, y)
    columns = column + tl.arange(0, TILE)
    y = y * scale + tl.load(bias + columns, columns < F, 0.0).to(tl.float32)[None, :]
    out.store([row, column], (y * gain * gelu_gate(y)).to(out.dtype))
