"""Linear layers whose three products are in FP8: E4M3 for values and E5M2 for gradients.

Each tensor has one scale, from a bound on its elements in this very pass. So nothing overflows, and
no history of scales goes into a checkpoint. The bound is the largest norm of a row, since the
product of two such bounds is one for the layer's result, which then needs no pass of its own.
"""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor, nn

from aminoflow.models.kernels import fp8
from aminoflow.models.kernels.fused import linear as bf16
from aminoflow.models.kernels.fused.elementwise import STEEPEST_GELU, convert
from aminoflow.models.kernels.fused.jit import jit

MEASURED_ROWS, MEASURED_COLUMNS = 8, 256
_BOUND_A_SCALE = 1 / fp8.scale_a_bound(fp8.VALUES)


def linear(layer: nn.Module, x_td: Tensor) -> Tensor:
    """Validation is in bf16, as the trained model will most often be run."""
    if not torch.is_grad_enabled():
        return bf16.linear(layer, x_td)
    y: Tensor = _Linear.apply(x_td, layer.weight, layer.bias)
    return y


def feed_forward(up: nn.Module, down: nn.Module, x_td: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return bf16.feed_forward(up, down, x_td)
    y: Tensor = _FeedForward.apply(x_td, up.weight, up.bias, down.weight, down.bias)
    return y


class _Rounded(NamedTuple):
    """FP8 products sum along memory only, so each operand is needed both ways round."""

    plain: Tensor
    transposed: Tensor
    scale: Tensor
    column_sums: Tensor | None


def _round(x: Tensor, dtype: torch.dtype, scale: Tensor | None = None, **options: Any) -> _Rounded:
    scale = _measure(x, dtype) if scale is None else scale
    rows, columns = x.shape
    plain = x.new_empty(rows, columns, dtype=dtype)
    transposed = x.new_empty(columns, -(-rows // fp8.MULTIPLE) * fp8.MULTIPLE, dtype=dtype)
    sums = convert(x, plain, scale=scale, out_dt=transposed, **options)
    return _Rounded(plain, transposed, scale, sums)


def _measure(x: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = x.shape
    scale = x.new_full((), fp8.LEAST_SCALE, dtype=torch.float32)
    _measure_kernel[-(-rows // MEASURED_ROWS),](
        *(x.contiguous(), scale, fp8.scale_a_bound(dtype), rows, columns),
        *(MEASURED_ROWS, MEASURED_COLUMNS),
    )
    return scale


@jit
def _measure_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    scale_a_bound: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.static_range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH), 0.0)
        squares += values.to(tl.float32) * values.to(tl.float32)
    tl.atomic_max(scale, tl.sqrt(tl.max(tl.sum(squares, 1))) * scale_a_bound, sem="relaxed")


def _forward(
    x: _Rounded, weight: _Rounded, bias: Tensor, dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """The result, and what `_backward` needs."""
    y = fp8.multiply(x.plain, x.scale, weight.plain, weight.scale, dtype, bias.to(dtype))
    return y, [x.transposed, x.scale, weight.transposed, weight.scale]


def _backward(ctx: Any, d_y: _Rounded, kept: list[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
    x_dt, x_scale, weight_transposed, weight_scale = kept
    d_weight = fp8.multiply(
        d_y.transposed, d_y.scale, x_dt, x_scale, ctx.weight_dtype, long_sums=True
    )
    d_x = fp8.multiply(d_y.plain, d_y.scale, weight_transposed, weight_scale, ctx.dtype)
    return d_x, d_weight, d_y.column_sums


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y, kept = _forward(_round(x, fp8.VALUES), _round(weight, fp8.VALUES), bias, x.dtype)
        ctx.save_for_backward(*kept)
        ctx.dtype, ctx.weight_dtype = x.dtype, weight.dtype
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, _round(d_y, fp8.GRADIENTS, sum_columns=True), ctx.saved_tensors)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor
    ) -> Tensor:
        x8, up8, down8 = (_round(tensor, fp8.VALUES) for tensor in (x, up, down))
        product, kept_up = _forward(x8, up8, up_bias, x.dtype)
        scale = _measure(up_bias[None], fp8.VALUES).addcmul(
            x8.scale, up8.scale, value=_BOUND_A_SCALE
        )
        wide8 = _round(product, fp8.VALUES, scale, gelu=True)
        y, kept_down = _forward(wide8, down8, down_bias, x.dtype)
        ctx.save_for_backward(product, down8.scale, *kept_up, *kept_down)
        ctx.dtype, ctx.weight_dtype = x.dtype, up.dtype
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        product, down_scale, *kept = ctx.saved_tensors
        d_y8 = _round(d_y, fp8.GRADIENTS, sum_columns=True)
        d_wide, *d_down = _backward(ctx, d_y8, kept[4:])
        # A column of the weight has no element above the bound. E5M2 has range to spare for that.
        scale = d_y8.scale * down_scale * (_BOUND_A_SCALE * STEEPEST_GELU * math.sqrt(d_y.shape[1]))
        d_product8 = _round(
            d_wide, fp8.GRADIENTS, scale, back_through_gelu_of=product, sum_columns=True
        )
        return *_backward(ctx, d_product8, kept[:4]), *d_down
