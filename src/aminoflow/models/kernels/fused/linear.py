"""Linear layers in bf16, whose bias gradients ride on passes that are made anyway."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from aminoflow.models.kernels.fused.elementwise import column_sums, convert


def linear(layer: nn.Module, x_td: Tensor) -> Tensor:
    return _apply(layer, x_td, False)


def feed_forward(up: nn.Module, down: nn.Module, x_td: Tensor) -> Tensor:
    wide_tf = _apply(up, x_td, True)
    if torch.is_grad_enabled() or not isinstance(down, nn.Linear):
        return _apply(down, wide_tf, False)
    # This is the peak of a pass's memory, so the result takes the input's place.
    return torch.addmm(down.bias.to(x_td.dtype), wide_tf, down.weight.to(x_td.dtype).t(), out=x_td)


def _apply(layer: nn.Module, x_td: Tensor, gelu: bool) -> Tensor:
    if not isinstance(layer, nn.Linear):
        y: Tensor = layer(x_td)
        return functional.gelu(y, approximate="tanh") if gelu else y
    if torch.is_grad_enabled():
        tracked: Tensor = _Linear.apply(x_td, layer.weight, layer.bias, gelu)
        return tracked
    weight, bias = layer.weight.to(x_td.dtype), layer.bias.to(x_td.dtype)
    if gelu:
        # With no need to keep the product, cuBLAS applies GELU as it writes it.
        return torch._addmm_activation(bias, x_td, weight.t(), use_gelu=True)
    return functional.linear(x_td, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> Tensor:
        ctx.weight_dtype, weight = weight.dtype, weight.to(x.dtype)
        product = functional.linear(x, weight, bias.to(x.dtype))
        ctx.save_for_backward(x, weight, product if gelu else None)
        if not gelu:
            return product
        y = torch.empty_like(product)
        convert(product, y, gelu=True)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, product = ctx.saved_tensors
        if product is None:
            d_bias = column_sums(d_y)
        else:
            d_gelu, d_y = d_y, torch.empty_like(product)
            d_bias = convert(d_gelu, d_y, back_through_gelu_of=product, sum_columns=True)
        if x.is_cuda and ctx.weight_dtype != x.dtype:
            d_weight = torch.mm(d_y.t(), x, ctx.weight_dtype)
        else:
            d_weight = d_y.t() @ x
        return d_y @ weight, d_weight, d_bias, None
