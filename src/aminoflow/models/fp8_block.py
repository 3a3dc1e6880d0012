"""A block in FP8, for weights that no longer change. Importing this needs Triton.

A norm's output has a known length, so the weights alone bound everything that is rounded. The
scales are therefore fixed: there is no calibration, no input can overflow, and a protein's result
does not depend on the others in its batch.
"""

import math
from copy import deepcopy
from typing import cast

import torch
from torch import Tensor, nn

from aminoflow.models.esm import Block, Esm
from aminoflow.models.kernels import fp8
from aminoflow.models.kernels.attention import Layout
from aminoflow.models.kernels.fused.attention import attend_as
from aminoflow.models.kernels.fused.gelu_product import gelu_product
from aminoflow.models.kernels.operations import Operations


@torch.no_grad()
def round_blocks(esm: Esm) -> None:
    for index, block in enumerate(esm.blocks):
        esm.blocks[index] = Fp8Block(cast(Block, block))


class Fp8Linear(nn.Module):
    """It takes FP8 inputs that have been divided by `input_scale`."""

    def __init__(self, layer: nn.Module, input_bound: Tensor) -> None:
        super().__init__()
        weight, bias = _weight_and_bias(layer)
        self.input_scale = _scale_for(input_bound)
        self.weight_scale = _scale_for(weight.abs().amax())
        self.weight, self.bias = (weight / self.weight_scale).to(fp8.VALUES), bias.bfloat16()

    def forward(self, x_td: Tensor) -> Tensor:
        factors = x_td, self.input_scale, self.weight, self.weight_scale
        return fp8.multiply(*factors, self.bias.dtype, self.bias)


class Fp8Block(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.heads = block.heads
        self.attention_norm, self.qkv, qkv_bounds = _after_norm(block.attention_norm, block.qkv)
        # Attention gives a weighted mean of the values.
        self.out = Fp8Linear(block.out, qkv_bounds.chunk(3)[2].amax())
        self.attention_gain = 1 / float(self.out.input_scale)
        self.mlp_norm, self.up, up_bounds = _after_norm(block.mlp_norm, block.up)
        self.down = Fp8Linear(block.down, up_bounds.amax())
        self.up_scale = float(self.up.input_scale * self.up.weight_scale)
        self.gelu_gain = 1 / float(self.down.input_scale)

    def forward(
        self,
        stream_td: Tensor,
        update_td: Tensor,
        layout: Layout,
        ops: Operations,
        rows: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        stream_td, x = ops.add_norm(stream_td, update_td, self.attention_norm, fp8.VALUES)
        x = self.attend(self.qkv(x).unflatten(1, (3, self.heads, -1)), layout)
        x = self.out(x.flatten(1))
        if rows is not None:
            stream_td, x = stream_td.index_select(0, rows), x.index_select(0, rows)
        stream_td, x = ops.add_norm(stream_td, x, self.mlp_norm, fp8.VALUES)
        return stream_td, self.down(self.widen(x))

    def attend(self, qkv_t3hd: Tensor, layout: Layout) -> Tensor:
        return attend_as(qkv_t3hd, layout, fp8.VALUES, self.attention_gain)

    def widen(self, x_td: Tensor) -> Tensor:
        return gelu_product(x_td, self.up.weight, self.up.bias, self.up_scale, self.gelu_gain)


def _after_norm(norm: nn.LayerNorm, layer: nn.Module) -> tuple[nn.LayerNorm, Fp8Linear, Tensor]:
    """A norm that gives the layer's scaled input, the layer, and a bound on each of its outputs."""
    weight, bias = _weight_and_bias(layer)
    length = math.sqrt(len(norm.weight))
    rounded = Fp8Linear(layer, (length * norm.weight.abs() + norm.bias.abs()).amax())
    bounds = length * (weight * norm.weight).norm(dim=1) + (weight @ norm.bias + bias).abs()
    scaled = deepcopy(norm)
    for parameter in scaled.parameters():
        parameter.div_(rounded.input_scale)
    return scaled, rounded, bounds


def _scale_for(bound: Tensor) -> Tensor:
    return (bound * fp8.scale_a_bound(fp8.VALUES)).clamp_min(fp8.LEAST_SCALE)


def _weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor]:
    assert isinstance(layer, nn.Linear)
    return layer.weight.float(), layer.bias.float()
