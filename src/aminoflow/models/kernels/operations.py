"""The steps of a block that have more than one implementation, and the choice among them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from aminoflow.models.kernels import attention
from aminoflow.models.kernels.attention import Layout

FUSED_HEAD_WIDTHS = (16, 24, 32, 64, 128)


@dataclass(frozen=True)
class Operations:
    """Without gradients, each may overwrite the tensors that it is given."""

    attend: Callable[[Tensor, Layout], Tensor]
    """[T, H, D] from [T, 3, H, D], which it may overwrite."""
    start: Callable[[Tensor], Tensor]
    """The residual stream, in whatever form `add` and `add_norm` keep it, from fp32."""
    add: Callable[[Tensor, Tensor], Tensor]
    """The sum of the stream and an update, in fp32."""
    add_norm: Callable[[Tensor, Tensor, nn.LayerNorm, torch.dtype], tuple[Tensor, Tensor]]
    """The sum of the stream and an update, and the sum's norm in the given type."""
    linear: Callable[[nn.Module, Tensor], Tensor]
    feed_forward: Callable[[nn.Module, nn.Module, Tensor], Tensor]
    """Two linear layers with GELU between them."""
    replayable: bool = False
    """Whether a pass suits a CUDA graph: nothing on the host depends on the windows' lengths."""


def _start(embedded_td: Tensor) -> Tensor:
    return embedded_td


def _add_norm(
    stream_td: Tensor, update_td: Tensor, norm: nn.LayerNorm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    stream_td = stream_td + update_td
    # FSDP gathers a block's weights in bf16, its norms' among them.
    weight, bias = norm.weight.float(), norm.bias.float()
    normed_td = functional.layer_norm(stream_td, weight.shape, weight, bias, norm.eps)
    return stream_td, normed_td.to(dtype)


def _linear(layer: nn.Module, x_td: Tensor) -> Tensor:
    y: Tensor = layer(x_td)
    return y


def _feed_forward(up: nn.Module, down: nn.Module, x_td: Tensor) -> Tensor:
    return _linear(down, functional.gelu(up(x_td)))


PORTABLE = Operations(attention.portable, _start, torch.add, _add_norm, _linear, _feed_forward)
FLASH = Operations(attention.flash, _start, torch.add, _add_norm, _linear, _feed_forward)


def fused(fp8: bool = False) -> Operations:
    """`fp8` is for passes with gradients. `Fp8Block` serves weights that no longer change."""
    from aminoflow.models.kernels.fused import fp8_training, linear
    from aminoflow.models.kernels.fused.add_norm import add, add_norm, start
    from aminoflow.models.kernels.fused.attention import attend

    products = fp8_training if fp8 else linear
    return Operations(
        attend, start, add, add_norm, products.linear, products.feed_forward, replayable=True
    )


def has_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and head_width % 8 == 0
        and head_width <= 128
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
    )


def has_fused(device: torch.device, head_width: int) -> bool:
    """Where flash attention runs, whether our own kernels are tuned and tested there too."""
    hopper = torch.cuda.get_device_capability(device)[0] == 9 and torch.version.hip is None
    return hopper and head_width in FUSED_HEAD_WIDTHS
