"""Everything that lies between two matrix products, in one pass over memory.

GELU is in its tanh form, which is within 5e-4 of the exact one: less than bf16 rounds away from a
value near 1. cuBLAS offers no other, and the exact form takes longer to compute than to read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aminoflow.models.kernels.fused.jit import from_the_end, jit

# gelu(x) = x * sigmoid(LINEAR * x + CUBIC * x^3)
LINEAR, CUBIC = tl.constexpr(1.5957691216), tl.constexpr(0.0713548163)
STEEPEST_GELU = 1.13
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Rows and columns of a tile, tiles that a program takes one below the other, and its warps.
PLAIN, SUMMING, TRANSPOSING = (8, 256, 1, 4), (8, 128, 16, 4), (64, 64, 1, 4)


def note_column_sums(gradient_td: Tensor, sums_d: Tensor) -> None:
    """For a backward pass that has them at no cost. Autograd hands the tensor on as it is."""
    vars(gradient_td)["column_sums"] = sums_d, gradient_td._version


def column_sums(gradient_td: Tensor) -> Tensor | None:
    sums_d, version = vars(gradient_td).get("column_sums", (None, None))
    return (
        sums_d if version == gradient_td._version else convert(gradient_td, None, sum_columns=True)
    )


def convert(
    x_td: Tensor,
    out_td: Tensor | None,
    *,
    gelu: bool = False,
    back_through_gelu_of: Tensor | None = None,
    sum_columns: bool = False,
    scale: Tensor | None = None,
    out_dt: Tensor | None = None,
) -> Tensor | None:
    """Apply the options in their order here, and return the columns' sums if they are asked for.

    `scale` divides. `out_dt` gets the transpose, and zeros in up to 15 further columns.
    """
    tokens, width = x_td.shape
    *tile, warps = TRANSPOSING if out_dt is not None else SUMMING if sum_columns else PLAIN
    bands = -(-tokens // (tile[0] * tile[2]))
    sums = x_td.new_empty(bands, width, dtype=torch.float32) if sum_columns else None
    padded = 0 if out_dt is None else out_dt.shape[1]
    _kernel[bands * -(-width // tile[1]),](
        *(x_td.contiguous(), back_through_gelu_of, scale, out_td, out_dt, sums),
        *(tokens, padded, gelu, width, *tile),
        num_warps=warps,
    )
    return None if sums is None else sums.sum(0)


@jit
def gelu_gate(x: tl.tensor) -> tl.tensor:
    half = x * (LINEAR / 2 + CUBIC / 2 * x * x)
    if INTERPRETED:
        gate = tl.sigmoid(2 * half)
    else:
        # One instruction, where a sigmoid would make these passes slower than memory.
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [half], half.dtype, True, 1
        )
        gate = 0.5 + 0.5 * tanh
    return gate


@jit
def _kernel(
    source: tl.tensor,
    product: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    transposed: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    band = (from_the_end() // across).to(tl.int64)
    columns = from_the_end() % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        rows = (band * TILES + tile) * ROWS + tl.arange(0, ROWS)
        at = rows[:, None] * WIDTH + columns[None, :]
        inside = (rows < tokens)[:, None] & (columns < WIDTH)[None, :]
        y = tl.load(source + at, inside, 0.0).to(tl.float32)
        if GELU:
            y *= gelu_gate(y)
        if product is not None:
            x = tl.load(product + at, inside, 0.0).to(tl.float32)
            gate = gelu_gate(x)
            y *= gate + x * gate * (1 - gate) * (LINEAR + 3 * CUBIC * x * x)
        total += y
        if scale is not None:
            y *= 1 / tl.load(scale)
        if out is not None:
            tl.store(out + at, y, inside)
        if transposed is not None:
            at = columns.to(tl.int64)[:, None] * padded + rows[None, :]
            inside = (columns < WIDTH)[:, None] & (rows < padded)[None, :]
            # Pairing rows makes the threads trade fp16, and round to FP8 afterwards. Left to trade
            # FP8 bytes, they get every other one wrong with ptxas 12.8.
            even, odd = tl.split(tl.reshape(tl.trans(y.to(tl.float16)), (COLUMNS, ROWS // 2, 2)))
            tl.store(transposed + at, tl.reshape(tl.join(even, odd), (COLUMNS, ROWS)), inside)
    if sums is not None:
        tl.store(sums + band * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
