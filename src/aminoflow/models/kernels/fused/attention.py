"""Attention with rotary positions as one differentiable step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from aminoflow.models.kernels.attention import TILE_TOKENS, Layout
from aminoflow.models.kernels.fused import attention_kernels as kernels


class Tiling(NamedTuple):
    STEP: int
    num_stages: int
    maxnreg: int | None = None


# Tuned on an H200 for heads 16 to 64 wide; `benchmarks/attention.py --sweep` tries others. The last
# kernel reads whole steps of what the others wrote for each tile, so its STEP must divide a tile.
FORWARD = Tiling(64, 3)
QUERY_GRADIENT = Tiling(64, 3)
KEY_VALUE_GRADIENT = Tiling(32, 3)


def attend(qkv_t3hd: Tensor, layout: Layout) -> Tensor:
    """Overwrites the queries and keys with their rotations, which saves a tenth of the memory."""
    if torch.is_grad_enabled() and qkv_t3hd.requires_grad:
        attended: Tensor = _Attention.apply(qkv_t3hd.contiguous(), layout)
        return attended
    return attend_as(qkv_t3hd.contiguous(), layout, qkv_t3hd.dtype)


def attend_as(
    qkv: Tensor,
    layout: Layout,
    dtype: torch.dtype,
    gain: float = 1.0,
    log_sums: Tensor | None = None,
) -> Tensor:
    """The forward pass alone. Its result is multiplied by `gain` and rounded to `dtype`."""
    tokens, _, heads, width = qkv.shape
    if layout.cos_tf is not None:
        kernels.rotate_keys[-(-tokens // TILE_TOKENS) * heads,](
            qkv, layout.cos_tf, layout.sin_tf, tokens, heads, width, next_power_of_2(width)
        )
    out = qkv.new_empty(tokens, heads, width, dtype=dtype)
    _launch(kernels.forward, FORWARD, qkv, layout, out, log_sums, gain)
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, layout: Layout) -> Tensor:
        figures = len(layout.tile_windows) * TILE_TOKENS * qkv.shape[2]
        log_sums = qkv.new_empty(figures, dtype=torch.float32)
        out = attend_as(qkv, layout, qkv.dtype, log_sums=log_sums)
        ctx.save_for_backward(qkv, out, log_sums)
        ctx.layout = layout
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        qkv, out, log_sums = ctx.saved_tensors
        d_qkv = torch.empty_like(qkv)
        shared = d_out.contiguous(), log_sums, torch.empty_like(log_sums), d_qkv
        _launch(kernels.query_gradient, QUERY_GRADIENT, qkv, ctx.layout, out, *shared)
        _launch(kernels.key_value_gradient, KEY_VALUE_GRADIENT, qkv, ctx.layout, *shared)
        return d_qkv, None


def _launch(kernel: Any, tiling: Tiling, qkv: Tensor, layout: Layout, *arguments: object) -> None:
    """Start a program for each head of each tile."""
    heads, width = qkv.shape[2:]
    kernel[len(layout.tile_windows) * heads,](
        *(qkv, layout.cos_tf, layout.sin_tf, layout.window_offsets, layout.tile_windows),
        *(*arguments, heads, width, next_power_of_2(width)),
        **tiling._asdict(),
    )
