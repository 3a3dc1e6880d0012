"""Attention within each window of a packed batch, from torch's own kernels.

Each function takes the queries, keys and values of T tokens, [T, 3, H, D], and gives [T, H, D].
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

TILE_TOKENS = 64


@dataclass(frozen=True)
class Layout:
    """What attention needs to know about a batch. It is the same for every block."""

    window_offsets: Tensor
    window_lengths: tuple[int, ...]
    longest: int
    """A bound that no batch passes, rather than this batch's own, which would force a recompile."""
    cos_tf: Tensor | None
    sin_tf: Tensor | None
    """The rotary angle of each token at each frequency, for models with rotary positions."""

    @cached_property
    def rotations_tdd(self) -> Tensor | None:
        """The same as a matrix for each token, to multiply its heads by."""
        if self.cos_tf is None or self.sin_tf is None:
            return None
        cos, sin = self.cos_tf.diag_embed(), self.sin_tf.diag_embed()
        return torch.cat((torch.cat((cos, sin), 2), torch.cat((-sin, cos), 2)), 1)

    @cached_property
    def tile_windows(self) -> Tensor:
        """The window of each tile that our own kernels work on.

        Window w's tiles start at number `offset // TILE_TOKENS + w`. That leaves some unused, but
        their count follows from the batch's shape alone, as a CUDA graph needs.
        """
        windows, device = len(self.window_offsets) - 1, self.window_offsets.device
        tiles = torch.arange(sum(self.window_lengths) // TILE_TOKENS + windows, device=device)
        firsts = self.window_offsets[1:-1] // TILE_TOKENS + tiles[1:windows]
        return torch.searchsorted(firsts, tiles, out_int32=True, right=True)


def portable(qkv_t3hd: Tensor, layout: Layout) -> Tensor:
    # Neighbours of one length, such as the variants of a scan, share a call.
    runs = [(len(list(run)), length) for length, run in groupby(layout.window_lengths)]
    sizes = [count * length for count, length in runs]
    whole = (_for_cpu if qkv_t3hd.is_cpu else _rotated)(qkv_t3hd, layout)
    attended = []
    for run, *qkv in zip(runs, *(x.split(sizes) for x in whole), strict=True):
        q, k, v = (x.unflatten(0, run).transpose(1, 2) for x in qkv)
        attended.append(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2))
    return torch.cat([x.flatten(0, 1) for x in attended])


def flash(qkv_t3hd: Tensor, layout: Layout) -> Tensor:
    # The public `varlen_attn` wraps this operator, but picks another kernel from one torch release
    # to the next and adds Python overhead to every call.
    offsets, longest = layout.window_offsets, layout.longest
    attended: Tensor = torch.ops.aten._flash_attention_forward(
        *_rotated(qkv_t3hd, layout), offsets, offsets, longest, longest, 0.0, False, False
    )[0]
    return attended


def _for_cpu(qkv_t3hd: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """As `_rotated`, whose loops over half a head are too short for a CPU's vector units."""
    query, key, value = qkv_t3hd.unbind(1)
    if (rotations_tdd := layout.rotations_tdd) is not None:
        with torch.autocast("cpu", enabled=False):
            both = torch.bmm(qkv_t3hd[:, :2].flatten(1, 2).float(), rotations_tdd)
        query, key = both.to(value.dtype).chunk(2, dim=1)
    # Attention reads a head's keys and values many times, and is faster with them side by side.
    key, value = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (key, value))
    return query, key, value


def _rotated(qkv_t3hd: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = qkv_t3hd.unbind(1)
    if layout.cos_tf is None or layout.sin_tf is None:
        return query, key, value
    cos, sin = layout.cos_tf[:, None], layout.sin_tf[:, None]

    def rotate(x_thd: Tensor) -> Tensor:
        low, high = x_thd.chunk(2, dim=-1)
        return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(x_thd.dtype)

    return rotate(query), rotate(key), value
