"""A residual sum and the layer norm after it, in one pass over memory each way."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor, nn

from aminoflow.models.kernels.fused.elementwise import note_column_sums
from aminoflow.models.kernels.fused.jit import from_the_end, jit

# Each program of the backward pass sums the norm's own gradients over its rows, so there are only
# enough of them to fill the GPU.
BACKWARD_PROGRAMS, BACKWARD_STAGES = 264, 3
COLUMNS_A_WARP = 512
# Without gradients. It has three more bits than the bf16 that each sum is rounded to for the next
# product, and saves a third of the traffic. In this unit it holds 4 million; 650M needs 1,200.
STREAM_DTYPE, STREAM_UNIT = torch.float16, tl.constexpr(64.0)


def start(embedded_td: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return embedded_td
    return embedded_td.div_(STREAM_UNIT.value).to(STREAM_DTYPE)


def add(stream_td: Tensor, update_td: Tensor) -> Tensor:
    unit = STREAM_UNIT.value if stream_td.dtype == STREAM_DTYPE else 1.0
    return update_td.float().add(stream_td, alpha=unit)


def add_norm(
    stream_td: Tensor, update_td: Tensor, norm: nn.LayerNorm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    stream, update = stream_td.contiguous(), update_td.contiguous()
    arguments = stream, update, norm.weight, norm.bias, norm.eps
    if torch.is_grad_enabled():
        both: tuple[Tensor, Tensor] = _AddNorm.apply(*arguments, dtype)
        return both
    total, normed = _reusing(stream, STREAM_DTYPE), _reusing(update, dtype)
    _forward_kernel[len(stream),](*arguments, total, normed, None, None, **_constants(normed))
    return total, normed


def _reusing(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else torch.empty_like(tensor, dtype=dtype)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        update: Tensor,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        total, normed = torch.empty_like(stream), torch.empty_like(stream, dtype=dtype)
        # The standardised sum takes half the memory that the sum itself would.
        units, scales = torch.empty_like(update), stream.new_empty(len(stream))
        _forward_kernel[len(stream),](
            *(stream, update, weight, bias, epsilon, total, normed, units, scales),
            **_constants(stream),
        )
        ctx.save_for_backward(units, weight, scales)
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        units, weight, scales = ctx.saved_tensors
        tokens, width = units.shape
        d_stream, d_update = d_total.new_empty(tokens, width), torch.empty_like(units)
        sums = scales.new_empty(min(tokens, BACKWARD_PROGRAMS), 3, width)
        _backward_kernel[len(sums),](
            *(units, weight, scales, d_total.contiguous(), d_normed.contiguous()),
            *(d_stream, d_update, sums, tokens, BACKWARD_STAGES),
            **_constants(units),
        )
        d_weight, d_bias, d_update_sums = sums.sum(0)
        note_column_sums(d_update, d_update_sums)
        return d_stream, d_update, d_weight, d_bias, None, None


def _constants(x_td: Tensor) -> dict[str, int]:
    width = x_td.shape[1]
    block = 1 << (width - 1).bit_length()
    warps = block // (COLUMNS_A_WARP // 2 if x_td.element_size() == 1 else COLUMNS_A_WARP)
    return {"D": width, "BLOCK": block, "num_warps": min(max(warps, 1), 16)}


@jit
def _unit(stream: tl.tensor) -> tl.tensor:
    return 1.0 if stream.dtype.element_ty == tl.float32 else STREAM_UNIT


@jit
def _forward_kernel(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    units: tl.tensor,
    scales: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = from_the_end().to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * D + columns, columns < D
    x = tl.load(stream + at, inside, 0.0).to(tl.float32) * _unit(stream)
    x += tl.load(update + at, inside, 0.0)
    tl.store(total + at, x * (1 / _unit(total)), inside)
    mean = tl.sum(x) / D
    centred = tl.where(inside, x - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / D + epsilon)
    y = centred * scale * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    tl.store(normed + at, y, inside)
    if units is not None:
        tl.store(units + at, centred * scale, inside)
        tl.store(scales + row, scale)


@jit
def _backward_kernel(
    units: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    d_total: tl.tensor,
    d_normed: tl.tensor,
    d_stream: tl.tensor,
    d_update: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    STAGES: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < D
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    d_weight, d_bias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    d_x_sum = tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(program, tokens, tl.num_programs(0), num_stages=STAGES):
        at = tl.cast(row, tl.int64) * D + columns
        scale, unit = tl.load(scales + row), tl.load(units + at, inside, 0.0).to(tl.float32)
        d_y = tl.load(d_normed + at, inside, 0.0).to(tl.float32)
        d_x = tl.load(d_total + at, inside, 0.0)
        d_unit = d_y * gain
        d_x += (d_unit - (tl.sum(d_unit) + unit * tl.sum(d_unit * unit)) / D) * scale
        tl.store(d_stream + at, d_x, inside)
        tl.store(d_update + at, d_x, inside)
        d_weight += d_y * unit
        d_bias += d_y
        d_x_sum += d_x
    sums += program * 3 * D + columns
    tl.store(sums, d_weight, inside)
    tl.store(sums + D, d_bias, inside)
    tl.store(sums + 2 * D, d_x_sum, inside)
